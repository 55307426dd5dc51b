"""Defines the adapter for an agent program, which builds its command line and parses its output."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from kit_core.domain.values import Effort

type JsonMapping = Mapping[str, Any]
type ModelProtocol = Literal["messages", "responses", "chat"]

TOOL_TIMEOUT_SECONDS = 7200  # some of the worker's tools run a project's tests, which exceed the programs' defaults


@dataclass(frozen=True, slots=True)
class LaunchOptions:
    """The settings of one run of a program."""

    session_directory: str  # outside the checkout, and different for every session
    base_url: str  # of the `ProgramServer`
    token: str  # for the `ProgramServer`
    provider: str
    model: str  # without the provider prefix
    protocol: ModelProtocol
    context_window: int  # in tokens
    effort: Effort | None
    system_prompt: str
    prompt: str
    session_id: str | None  # of the session to resume
    tool_guide: str  # a prompt section on how to call the worker's tools without MCP

    @property
    def mcp_url(self) -> str:
        return f"{self.base_url}/mcp"


@dataclass(frozen=True, slots=True)
class ProgramCommand:
    """The process to start, and the files to write before it starts."""

    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # contents, by path relative to the session directory
    stdin: str = ""


@dataclass(frozen=True, slots=True)
class ProgramEvent:
    """An event in a program's output, in a form that is common to all programs."""

    kind: Literal["session", "thinking", "text", "tool_call", "tool_result", "error"]
    text: str = ""  # the session ID, if `kind` is "session"
    tool: str = ""
    arguments: JsonMapping = field(default_factory=dict)
    is_error: bool = False


class AgentProgram(Protocol):
    state_subdirectory: str  # the part of the session directory that is saved between runs
    protocols: tuple[str, ...]  # the `ModelProtocol` values that the program supports

    def build_command(self, options: LaunchOptions) -> ProgramCommand: ...

    def parse_events(self, record: JsonMapping) -> Iterator[ProgramEvent] | None:
        """Return the events in `record`, one JSON line of output, or None if the program's output is plain text.

        Calls of the worker's tools are omitted, since the worker records those itself.
        """
