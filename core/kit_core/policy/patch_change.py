"""Decides what a new head, or a change of the criteria or configuration, does to a merge request's results."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.status import EXAMINED_STATUSES, Status


@dataclass(frozen=True, slots=True)
class Patch:
    """The current patch, and how it differs from the stored one."""

    head: str
    base: str | None
    patch_id: str
    verdict_basis: str | None = None
    weakened_tests: Sequence[str] = ()
    is_content_changed: bool = False
    is_basis_changed: bool = False

    @property
    def voids_verdicts(self) -> bool:
        return self.is_content_changed or self.is_basis_changed


def is_review_required(state: MergeRequestState, patch: Patch, labels: LabelState, *, is_user_design: bool) -> bool:
    """Return whether `patch` sends the merge request back to `review`.

    `is_user_design` is true for a spec or epic that a user wrote, whose pushes answer the request for changes.
    """
    if not patch.voids_verdicts:
        return False
    if labels.status in (Status.TESTING, Status.APPROVED):
        # A status that a user has just set covers what changed before it.
        return not (labels.is_set_by_user and labels.status_event_id != state.entered_event_id)
    return labels.status is Status.CHANGES_REQUESTED and is_user_design and patch.is_content_changed


def apply_patch_change(
    state: MergeRequestState, patch: Patch, status: Status | None, now: datetime, *, has_entered_review: bool = False
) -> MergeRequestState:
    """Return `state` with `patch` as its patch, and without the results that `patch` voids.

    `status` is the current one. `has_entered_review` says that `patch` has just changed it, which starts a new turn.
    """
    state = state.model_copy()
    if patch.voids_verdicts:
        if status in EXAMINED_STATUSES and not has_entered_review:
            state.turn_index += 1
        state.is_basis_changed = not patch.is_content_changed and any(map(state.has_passed, state.verdicts))
        # With an empty identifier, a verdict also stays void if a later change restores the patch.
        state.verdicts = {key: verdict.model_copy(update={"patch": ""}) for key, verdict in state.verdicts.items()}
        state.proofs = []
        state.has_unreviewed_work |= bool(state.verdicts) and status is not Status.REVIEW
    if patch.head != state.head:
        state.head_seen_at, state.is_gate_required, state.own_gate_state = now, None, None
        state.ci_state = "none" if state.ci_state == "none" else "running"
    state.head, state.base, state.patch_id = patch.head, patch.base, patch.patch_id
    state.verdict_basis, state.weakened_tests = patch.verdict_basis, list(patch.weakened_tests)
    return state
