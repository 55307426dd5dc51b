"""Jobs: their kinds and states, and the requests that create them."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from enum import StrEnum, auto
from typing import Any, Literal, NamedTuple

from kit_core.domain.causes import Cause
from kit_core.domain.reasons import Reason

type JobControlAction = Literal["pause", "resume", "cancel", "retry"]


class JobKind(StrEnum):
    """Selects a job's handler. The value is also the flow name of a job that runs no flow."""

    # Merge requests
    TURN = auto()
    RECONCILE = auto()
    CHECK = auto()
    HALT = auto()
    PIPELINE = auto()
    MERGE = auto()
    COMMAND = auto()
    # Work items
    RECONCILE_ISSUE = auto()
    ISSUE_TO_TASK = auto()
    SYNC = auto()
    NOTES = auto()
    SPLIT = auto()
    DEFAULT_BRANCH_UPDATE = auto()
    # Automation
    DOCS = auto()
    HEALING = auto()
    IDLE = auto()
    SCHEDULE = auto()
    WATCH = auto()
    FLOW_RUN = auto()


class JobState(StrEnum):
    WAITING = auto()
    RUNNING = auto()
    PARKED = auto()  # waits for a condition, and does not hold its lane
    PAUSED = auto()
    DONE = auto()
    FAILED = auto()
    CANCELLED = auto()


OPEN_JOB_STATES = (JobState.WAITING, JobState.RUNNING, JobState.PARKED, JobState.PAUSED)


@dataclass(frozen=True, slots=True)
class JobRequest:
    """A request to enqueue. Requests with the same lane, role and flow merge into one job until that job starts."""

    project_id: int
    kind: JobKind
    lane: str
    causes: tuple[Cause[Any], ...] = ()
    _: KW_ONLY
    role: str = ""  # empty for a job that runs no agent
    flow: str = ""  # defaults to `kind`
    delay_seconds: float = 0  # debounces; a request with a shorter delay starts the merged job earlier
    is_mention: bool = False  # a user asked directly, so the job precedes background work

    def __post_init__(self) -> None:
        if not self.flow:
            object.__setattr__(self, "flow", self.kind.value)


@dataclass(frozen=True, slots=True)
class Job:
    """One attempt at a job, as it was claimed. Each field is a column of `jobs`."""

    id: int
    kind: JobKind
    project_id: int
    lane: str
    role: str
    flow: str
    attempt: int
    failures: int
    mention: bool
    definition: dict[str, Any] | None  # the flow that the first attempt started with
    created_at: datetime
    started_at: datetime
    pool: str = "agent"
    backoff_count: int = 0
    error: str = ""

    @property
    def unique_key(self) -> str:
        """Identifies the job outside the database, where a rebuilt database can repeat its `id`."""
        return f"{self.id}.{self.created_at.timestamp():.0f}"

    def build_successor(self, causes: Iterable[Cause[Any]], *, is_mention: bool = False) -> JobRequest:
        """Return a request for another job of the same kind, lane, role and flow."""
        return JobRequest(
            self.project_id, self.kind, self.lane, tuple(causes), role=self.role, flow=self.flow, is_mention=is_mention
        )


class JobScope(NamedTuple):
    """Selects a job, a lane, a project or, with no field set, every job."""

    job_id: int | None = None
    project_id: int | None = None
    lane: str | None = None


@dataclass(frozen=True, slots=True)
class CauseOwner:
    """The job that a cause belongs to."""

    job_id: int
    state: JobState
    reason: str  # the stored message


@dataclass(frozen=True, slots=True)
class Routing:
    """The jobs that an event requests, and the reason, which may be why it requests none."""

    reason: Reason
    jobs: tuple[JobRequest, ...] = ()
    # Prefixes of cause keys, in the event's lane, that may run again. A webhook identifies a label's addition only by
    # a timestamp that GitLab updates once a minute, so removing the label must allow the same key again.
    expired_key_prefixes: tuple[str, ...] = ()
