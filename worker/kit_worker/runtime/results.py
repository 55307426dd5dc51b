"""What a job's handler returns. Successors and `on_commit` are committed in the transaction that ends the attempt."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from kit_core.domain.jobs import JobRequest
from kit_core.domain.reasons import Reason
from kit_core.domain.waits import WaitCondition
from kit_core.store.claims import CommitCallback


@dataclass(frozen=True, slots=True)
class Completed:
    reason: Reason
    result: Any = None  # JSON
    successor_jobs: Sequence[JobRequest] = ()
    on_commit: CommitCallback | None = None  # may use only the database, since a retried transaction runs it again


@dataclass(frozen=True, slots=True)
class Failed(Completed):
    """The job is complete and is not retried, but did not succeed. To have it retried, a handler raises."""


@dataclass(frozen=True, slots=True)
class Deferred:
    """Parks the job, which releases its lane. It runs again at `until`, or when it is woken."""

    reason: Reason
    until: datetime | None = None
    on_commit: CommitCallback | None = None

    @classmethod
    def from_wait(cls, wait: WaitCondition, on_commit: CommitCallback | None = None) -> Self:
        return cls(wait.reason, wait.until, on_commit)


type JobResult = Completed | Failed | Deferred
