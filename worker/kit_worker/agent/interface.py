"""Defines the input, the dependencies and the errors of an agent's turn. They are the same for every target."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Protocol, Self

import orjson
from pydantic import BaseModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from kit_core.domain.config import CommandTarget, FlueTarget
from kit_core.domain.usage import LimitViolation
from kit_core.domain.values import Effort
from kit_core.errors import KitError
from kit_core.messages.reasons import format_reason
from kit_worker.sandbox.interface import Sandbox

type TranscriptEntryKind = Literal["prompt", "thinking", "text", "tool_call", "tool_result", "output", "diff", "notice"]


class ToolError(Exception):
    """A tool call failed. The message is returned to the agent, which may retry."""


class AgentError(KitError):
    """The turn failed and a retry would fail too, for example on an invalid key, a refusal or an unknown model."""


class BudgetExceededError(KitError):
    """A limit on cost, tokens, requests or time was reached. The message names the limit, the usage and the remedy."""

    def __init__(self, violation: LimitViolation) -> None:
        super().__init__(format_reason(violation.reason))
        self.violation = violation


class TimeBudgetExceededError(BudgetExceededError):
    """The job reached its time limit, `budget.job.minutes`."""


class _ToolSchemaGenerator(GenerateJsonSchema):
    """Omits `maxLength` and `pattern` from the schemas of strings.

    llama.cpp compiles a schema into a grammar, and rejects the whole request if a string has a large bound.
    """

    def str_schema(self, schema: Any) -> dict[str, Any]:
        return {key: value for key, value in super().str_schema(schema).items() if key not in ("maxLength", "pattern")}


@lru_cache(maxsize=64)
def _serialize_schema(arguments_type: type[BaseModel]) -> bytes:
    """Return the JSON schema of `arguments_type`. It is cached as bytes so that every tool parses its own copy."""
    return orjson.dumps(arguments_type.model_json_schema(schema_generator=_ToolSchemaGenerator))


@dataclass(frozen=True, slots=True)
class AgentTool:
    """A tool that both the built-in loop and the MCP server offer. A call may be repeated after a crash."""

    name: str
    description: str
    schema: Mapping[str, Any]
    handler: Callable[[Mapping[str, Any]], Awaitable[str]]

    @classmethod
    def from_model[ArgumentsT: BaseModel](
        cls, name: str, arguments_type: type[ArgumentsT], handler: Callable[[ArgumentsT], Awaitable[str]]
    ) -> Self:
        """Build a tool that validates its arguments as `arguments_type` and passes them to `handler`.

        The docstring of `arguments_type` becomes the tool's description, so the model reads it.
        """

        async def validate_and_call(values: Mapping[str, Any]) -> str:
            try:
                arguments = arguments_type.model_validate(values)
            except ValidationError as error:
                messages = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
                raise ToolError("; ".join(messages)) from None
            return await handler(arguments)

        schema = orjson.loads(_serialize_schema(arguments_type))
        return cls(name, schema.pop("description"), schema, validate_and_call)


@dataclass(frozen=True, slots=True)
class AgentSession:
    """An agent's saved conversation. The format of `data` depends on `target`."""

    target: str
    invocation_key: str  # the `AgentInvocation.key` of the turn that saved the session
    data: bytes


@dataclass(frozen=True, slots=True)
class ModelUsage:
    """The token counts and the price of one model request."""

    input_tokens: int = 0  # includes `cached_tokens`
    cached_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None  # None if the model has no known price


class TranscriptWriter(Protocol):
    """Stores a lane's sessions and a job's transcript, with secrets redacted."""

    def redact_secrets(self, text: str) -> str:
        """Apply the transcript's redaction to `text`, for example before it is sent to a model."""

    async def load_session(self, session: str) -> AgentSession | None:
        """Return the session that was saved under the key `session`, if any."""

    async def save_session(self, session: str, state: AgentSession) -> None:
        """Save `state` under the key `session`, replacing the previous value."""

    async def write_entry(
        self, step: str, kind: TranscriptEntryKind, text: str, data: Mapping[str, Any] | None = None
    ) -> None:
        """Append an entry to the transcript. `step` is the key of the step that produced it."""


class UsageLimiter(Protocol):
    """Enforces a job's budgets. Every target calls `check_limits` before a model request, and `record_usage` after."""

    adjustment_seconds: float  # added to the job's time limit; negative for time that the job has already used

    async def check_limits(self, model: str) -> None:
        """Raise BudgetExceededError at a limit, or TransientError while the provider of `model` is paused."""

    async def record_usage(self, role: str, model: str, usage: ModelUsage) -> None: ...

    async def record_rate_limit(self, model: str, seconds: float) -> None:
        """Pause the provider of `model` on every worker for `seconds`."""

    def get_remaining_seconds(self) -> float: ...

    def get_elapsed_seconds(self) -> float: ...

    def record_progress(self) -> None:
        """Record that the work so far is saved, so that a later attempt will not repeat it."""

    def get_seconds_since_progress(self) -> float: ...

    def build_time_budget_error(self) -> TimeBudgetExceededError:
        """Return the error to raise when no time remains."""


@dataclass(frozen=True, slots=True)
class AgentInvocation:
    """The prompts, tools and dependencies of one turn of an agent."""

    key: str  # unique in a lane; a session saved under this key belongs to an interrupted run of the same turn
    step_key: str  # labels the turn's transcript entries
    session_key: str
    role: str
    model: str  # provider/model
    effort: Effort | None
    target: str
    custom_target: CommandTarget | FlueTarget | None  # the project's definition of `target`, if it has one
    system_prompt: str  # identical in every turn of a session, so that providers can cache it
    initial_prompt: str  # the full context, for a session that is new or cannot be restored
    update_prompt: str  # the changes since the previous turn, for a restored session
    resume_prompt: str  # for a session that was interrupted during this turn
    tools: Sequence[AgentTool]  # the worker's tools; the target adds its own for files and the shell
    sandbox: Sandbox
    transcript_writer: TranscriptWriter
    usage_limiter: UsageLimiter
    # Awaited before the first use of `sandbox`. Model requests do not wait for it.
    wait_until_ready: Callable[[], Awaitable[None]]
    # True once the agent has given a verdict or asked a question, so that no further request is needed.
    is_finished: Callable[[], bool]
    # The prompt to send, once, if the agent stops without a required verdict.
    get_reminder: Callable[[], str | None]
    # Text that arrived during the turn, such as users' comments, to add to the next request.
    fetch_new_input: Callable[[], Awaitable[str | None]]

    async def write_entry(self, kind: TranscriptEntryKind, text: str, data: Mapping[str, Any] | None = None) -> None:
        """Append an entry for this turn's step to the transcript."""
        await self.transcript_writer.write_entry(self.step_key, kind, text, data)

    async def save_session(self, data: bytes) -> None:
        """Save `data` as the session's state, marked as written by this turn."""
        await self.transcript_writer.save_session(self.session_key, AgentSession(self.target, self.key, data))

    def redact_secrets(self, text: str) -> str:
        return self.transcript_writer.redact_secrets(text)
