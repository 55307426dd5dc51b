"""Executes and logs an agent's tool calls, for every target. Every result is redacted and limited in length."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kit_core.text.markdown import truncate_middle
from kit_worker.agent.interface import AgentInvocation, AgentTool, ToolError

MAX_TOOL_RESULT_LENGTH = 60_000
_MAX_CALL_SUMMARY_LENGTH = 200
# The first of these arguments that a call has is shown beside the tool's name in the transcript.
_SUMMARY_ARGUMENT_NAMES = ("command", "pattern", "path", "file_path", "status")


@dataclass(frozen=True, slots=True)
class ToolResult:
    text: str
    is_error: bool


def parse_json_object(source: str | bytes | Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Return `source` as a mapping, which is empty for an empty `source`. Return None if it is not a JSON object."""
    if isinstance(source, Mapping):
        return source
    try:
        value = json.loads(source or "{}")
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) else None


async def log_tool_call(invocation: AgentInvocation, name: str, arguments: Mapping[str, Any]) -> None:
    main_argument = next((arguments[key] for key in _SUMMARY_ARGUMENT_NAMES if key in arguments), "")
    # Redact before truncating: a truncated secret would no longer be recognized.
    summary = " ".join(invocation.redact_secrets(f"{name} {main_argument}").split())[:_MAX_CALL_SUMMARY_LENGTH]
    await invocation.write_entry("tool_call", summary, {"name": name, "arguments": arguments})


async def log_tool_result(invocation: AgentInvocation, name: str, text: str, *, is_error: bool) -> None:
    await invocation.write_entry("tool_result", text, {"name": name, "failed": is_error})


async def execute_tool_call(
    invocation: AgentInvocation, tools: Sequence[AgentTool], name: str, arguments: Mapping[str, Any] | None
) -> ToolResult:
    """Call the tool `name`, and write the call and its result to the transcript.

    `arguments` is None if the agent sent invalid JSON. That, an unknown `name` and a ToolError give an error result.
    """
    await log_tool_call(invocation, name, arguments or {})
    tool = next((tool for tool in tools if tool.name == name), None)
    try:
        if tool is None:
            raise ToolError(f"There is no tool {name}. The tools are: {', '.join(tool.name for tool in tools)}.")
        if arguments is None:
            raise ToolError("The arguments are not a valid JSON object. If they were cut off, send less in one call.")
        text, is_error = await tool.handler(arguments), False
    except ToolError as error:
        text, is_error = f"Error: {error}", True
    text = truncate_middle(invocation.redact_secrets(text), MAX_TOOL_RESULT_LENGTH)
    if not text.strip():
        text = "(no output)"
    await log_tool_result(invocation, name, text, is_error=is_error)
    return ToolResult(text, is_error)
