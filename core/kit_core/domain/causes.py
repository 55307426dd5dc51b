"""Causes: the requests that a job serves, with their typed payloads."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class Payload(BaseModel):
    """The data of a cause. This base class is the payload of a cause that has none."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class NotePayload(Payload):
    note_id: int
    is_direct: bool = False  # the note mentions the role or replies in its thread, so it must be answered


class TurnPayload(Payload):
    """A turn that the status selects, or the planning of a proposed task."""

    trigger: Literal["status", "plan"]


class ReconcilePayload(Payload):
    should_fetch: bool = False  # a branch has moved, and GitLab's API may not show it yet


class IssueScanPayload(Payload):
    since: datetime


class HaltPayload(Payload):
    confidential_issue_iid: int | None = None


class PipelinePayload(Payload):
    sha: str
    ref: str
    has_failed: bool


class CommitPayload(Payload):
    """A commit of the default branch, and the branch's previous head if a push names it."""

    sha: str
    before_sha: str | None = None


class BranchPayload(Payload):
    branch: str


class WorkItemPayload(Payload):
    work_item_id: str


class MergePayload(Payload):
    iid: int


class TickPayload(Payload):
    tick_at: datetime


class FlowRunPayload(Payload):
    input: Any
    username: str  # empty if a watch started the run
    watch_id: str | None = None

    def to_json(self) -> dict[str, Any]:
        # The fields are JSON values already, and the JSON mode raises on a lone surrogate in a key of `input`.
        return self.model_dump(exclude_defaults=True)


STATUS_TURN = TurnPayload(trigger="status")
PLANNING_TURN = TurnPayload(trigger="plan")
_EMPTY_PAYLOAD: Any = Payload()


@dataclass(frozen=True, slots=True)
class Cause[PayloadT: Payload = Payload]:
    """One request for work. A `key` runs once per lane, role and flow, however often it arrives."""

    key: str
    payload: PayloadT = _EMPTY_PAYLOAD


def filter_causes[PayloadT: Payload](
    causes: Iterable[Cause[Any]], payload_type: type[PayloadT]
) -> list[Cause[PayloadT]]:
    return [cause for cause in causes if isinstance(cause.payload, payload_type)]


def copy_causes(causes: Iterable[Cause[Any]], job_id: int) -> tuple[Cause, ...]:
    """Return `causes` under new keys, for a successor that repeats the work of the job `job_id`."""
    return tuple(Cause(f"{cause.key.partition('+')[0]}+{job_id}", cause.payload) for cause in causes)
