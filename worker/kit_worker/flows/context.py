"""Defines the dependencies of a flow. They include neither GitLab nor Postgres, so `kit try` can provide them."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from kit_core.domain.definitions import Definitions
from kit_core.errors import KitError
from kit_core.git import Repository
from kit_worker.agent.interface import TranscriptWriter, UsageLimiter
from kit_worker.checkout import Checkout
from kit_worker.flows.models import FlowInput, PromptComment


class UncertainEffectError(KitError):
    """A tool with external side effects was interrupted, and a user must report whether it took effect."""


class StepLog(Protocol):
    """Records the steps of a run, so that a retry resumes after the last finished step."""

    def get_step(self, key: str) -> tuple[str, Any] | None:
        """Return the state and the result of the step `key`, or None if it has not been recorded."""

    def list_step_keys(self) -> Iterable[str]: ...

    async def record_step(self, key: str, state: str, result: Any = None, *, kind: str = "stage") -> None: ...

    async def save_checkpoint(self, bundle: bytes) -> None:
        """Save a git `bundle` of the run's commits, from which a retry on any host restores them."""


@dataclass
class InMemoryStepLog:
    """A step log for a run that is not resumed after its process exits."""

    steps: dict[str, tuple[str, Any]] = field(default_factory=dict)

    def get_step(self, key: str) -> tuple[str, Any] | None:
        return self.steps.get(key)

    def list_step_keys(self) -> Iterable[str]:
        return list(self.steps)

    async def record_step(self, key: str, state: str, result: Any = None, *, kind: str = "stage") -> None:
        self.steps[key] = (state, result)

    async def save_checkpoint(self, bundle: bytes) -> None:
        """Discard `bundle`, since the run is never resumed."""


async def _fetch_no_comments() -> list[PromptComment]:
    return []


@dataclass(frozen=True, kw_only=True)
class FlowContext:
    """The input and the dependencies of one run of a flow."""

    run_key: str  # unique among a lane's runs
    flow_input: FlowInput
    definitions: Definitions
    default_model: str | None
    repo: Repository
    checkout: Checkout
    step_log: StepLog
    transcript_writer: TranscriptWriter
    usage_limiter: UsageLimiter
    session_scope: str = ""  # added to session keys, in a lane whose runs need separate sessions
    # Returns the comments that were posted since the previous call.
    fetch_new_comments: Callable[[], Awaitable[list[PromptComment]]] = _fetch_no_comments
    # Additional validation for the `work-items` check. Takes a commit SHA and returns error messages for the agent.
    validate_work_items: Callable[[str], Awaitable[list[str]]] | None = None
