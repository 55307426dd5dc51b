"""The status machine: decides which status follows from an agent's request."""

from dataclasses import dataclass

from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import EXAMINED_STATUSES, Status, get_next_statuses


@dataclass(frozen=True, slots=True)
class TransitionRequest:
    role: str
    status: Status
    status_event_id: int  # of the status under which the role's job started


@dataclass(frozen=True, slots=True)
class Transition:
    status: Status | None  # None leaves the labels unchanged
    reason: Reason | None = None  # why `status` is not the requested one

    @property
    def is_awaiting_design(self) -> bool:
        return self.reason is not None and self.reason.code is ReasonCode.PLAN_NOT_APPROVED


def resolve_transition(
    labels: LabelState, request: TransitionRequest, *, cycle_limit: int, approve_plans: bool = False
) -> Transition:
    """Return the transition for `request`, given the merge request's `labels` when the role's job ends."""
    if labels.status is None:
        return Transition(None, Reason(ReasonCode.NO_STATUS))
    if labels.status_event_id != request.status_event_id:
        return Transition(None, Reason(ReasonCode.STATUS_CHANGED, status=labels.status, role=request.role))
    if labels.status is Status.BLOCKED:
        return Transition(None, Reason(ReasonCode.BLOCKED_NEEDS_USER))
    if request.status is Status.BLOCKED:
        return Transition(Status.BLOCKED)
    if request.role != labels.role or request.status not in get_next_statuses(labels.kind, labels.status):
        reason = Reason(
            ReasonCode.TRANSITION_NOT_ALLOWED, role=request.role, status=labels.status, requested_status=request.status
        )
        return Transition(None, reason)
    if labels.cycle_count >= cycle_limit:
        return Transition(
            Status.BLOCKED, Reason(ReasonCode.CYCLE_LIMIT, cycle_count=labels.cycle_count, limit=cycle_limit)
        )
    if request.status is Status.DEVELOPING and approve_plans and not labels.is_design_approved:
        return Transition(None, Reason(ReasonCode.PLAN_NOT_APPROVED))
    return Transition(request.status)


def get_corrected_status(labels: LabelState, state: MergeRequestState) -> Status | None:
    """Return the status that the worker must set without a turn, or None."""
    if labels.pending_status:
        is_review_stale = Status.REVIEW in state.verdicts and not state.has_passed(Status.REVIEW)
        return (
            Status.REVIEW if labels.pending_status in EXAMINED_STATUSES and is_review_stale else labels.pending_status
        )
    # The bot set `approved`, and no verdict for this patch is stored, as after a restored backup.
    if labels.status is Status.APPROVED and not labels.is_set_by_user and not state.has_final_verdict(labels.kind):
        return Status.REVIEW
    return None


def apply_status_entry(state: MergeRequestState, status: Status) -> MergeRequestState:
    """Return `state` with the fields reset that belong to the status before `status`."""
    state = state.model_copy()
    state.restart_count, state.is_approval_refused = 0, False
    if status is Status.REVIEW:
        state.has_unreviewed_work, state.repair_reason = False, ""
    if status is Status.BLOCKED:
        state.repair_count = 0
    else:
        state.block_reason = ""
    return state
