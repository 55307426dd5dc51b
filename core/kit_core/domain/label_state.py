"""The kind and status of a merge request, as derived from its label events."""

from dataclasses import dataclass

from kit_core.domain.gitlab import LabelEvent, User
from kit_core.domain.status import Kind, Status, get_responsible_role


@dataclass(frozen=True, slots=True)
class LabelState:
    kind: Kind = Kind.TASK
    has_kind: bool = False  # a `kit::` label is present
    status: Status | None = None
    status_event: LabelEvent | None = None  # the addition that set `status`
    is_set_by_user: bool = False
    pending_status: Status | None = None  # for the worker to set: a kind's first status, or the one before `blocked`
    pending_event: LabelEvent | None = None
    cycle_count: int = 0  # additions of `review` or of `testing`, whichever count is larger
    is_design_approved: bool = False
    requester: User | None = None  # the user who last requested work with a label
    present_statuses: frozenset[Status] = frozenset()  # every status label that is present, whoever added it
    visited_statuses: frozenset[Status] = frozenset()

    @property
    def role(self) -> str | None:
        return get_responsible_role(self.kind, self.status)

    @property
    def status_event_id(self) -> int:
        """Changes whenever the bot or an authorized user sets the status. It is 0 without a status."""
        return self.status_event.id if self.status_event else 0
