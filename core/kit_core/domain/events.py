"""Events in GitLab, as webhooks, the sweep and reconciliation all report them."""

from dataclasses import dataclass

from kit_core.domain.gitlab import User
from kit_core.domain.references import IssuableReference


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base class. A direct instance is an event that requests no work."""

    summary: str
    project_id: int | None = None
    project_path: str = ""
    lane: str | None = None
    actor: User | None = None


@dataclass(frozen=True, kw_only=True)
class IssuableEvent(Event):
    issuable: IssuableReference
    labels: tuple[str, ...] | None = None  # None where an old payload leaves them out
    is_open: bool = True
    is_work_item: bool = False  # its description carries a work item's marker


@dataclass(frozen=True, kw_only=True)
class IssuableChanged(IssuableEvent):
    action: str  # open, update, close, reopen, merge and others
    timestamp: str = ""  # distinguishes this change from an earlier one, as far as the payload allows
    added_labels: tuple[str, ...] = ()
    removed_labels: tuple[str, ...] = ()
    new_head: str | None = None
    requires_reconciliation: bool = False  # it was retargeted, reviewed or unapproved, or its description changed
    revision: str = ""  # digest of those changes, since GitLab moves `timestamp` at most once a minute
    target_branch: str | None = None
    default_branch: str | None = None
    merged_sha: str | None = None


@dataclass(frozen=True, kw_only=True)
class NoteWritten(IssuableEvent):
    note_id: int
    body: str
    author_id: int | None = None  # differs from the actor when someone presses the hook's Test button
    is_edit: bool = False
    timestamp: str = ""  # when it was last edited
    is_internal: bool = False
    is_in_thread: bool = False
    # Only the API gives the roles, so a note from a webhook is routed again during reconciliation.
    is_from_api: bool = False
    thread_role: str | None = None
    previous_role: str | None = None


@dataclass(frozen=True, kw_only=True)
class BranchPushed(Event):
    branch: str
    sha: str | None  # None when the branch is deleted
    before_sha: str | None = None
    default_branch: str | None = None
    paths: tuple[str, ...] | None = None  # None where the payload cannot list them all


@dataclass(frozen=True, kw_only=True)
class PipelineChanged(Event):
    """A pipeline, or one of its jobs, has a new status."""

    key: str
    sha: str
    ref: str
    status: str
    is_external: bool = False  # it holds only commit statuses


def format_note_summary(note_id: int, item: IssuableReference, *, edited: bool = False) -> str:
    return f"note {note_id} {'edited ' if edited else ''}on {item}"
