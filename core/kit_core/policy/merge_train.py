"""Decides the merge train's next step for one merge request."""

from enum import StrEnum, auto

from kit_core.domain.gitlab import MergeRequest
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.status import STATUSES_BY_LABEL, Status

_UNSETTLED_MERGE_STATUSES = ("preparing", "unchecked", "checking", "approvals_syncing")


class TrainStep(StrEnum):
    RECONCILE = auto()  # the stored verification is outdated, so the merge request's own lane continues
    UPDATE_BRANCH = auto()
    RETRY_LATER = auto()  # GitLab has not yet processed the head
    MERGE = auto()


def plan_train_step(
    merge_request: MergeRequest,
    state: MergeRequestState,
    *,
    head: str,
    contains_target: bool,
    have_definitions_changed: bool,
) -> TrainStep:
    """Return the next step for `merge_request`, whose source branch is at `head` according to git."""
    is_approved = [label for label in merge_request.labels if label in STATUSES_BY_LABEL] == [Status.APPROVED.label]
    is_verified = (
        state.posted_gate == (head, "success")
        and state.target_branch == merge_request.target_branch
        and not have_definitions_changed  # the verdicts depend on the default branch's configuration
    )
    if merge_request.state != "opened" or not is_approved or not is_verified:
        return TrainStep.RECONCILE
    if not contains_target:
        return TrainStep.UPDATE_BRANCH
    if merge_request.sha != head or merge_request.merge_status in _UNSETTLED_MERGE_STATUSES:
        return TrainStep.RETRY_LATER
    return TrainStep.MERGE
