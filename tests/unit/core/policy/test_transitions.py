"""The status that follows from an agent's request, and the statuses that the worker sets without one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit_core.domain.merge_request_state import MergeRequestState, Verdict
from kit_core.domain.reasons import ReasonCode
from kit_core.domain.status import Status, get_next_statuses
from kit_core.policy.transitions import (
    Transition,
    TransitionRequest,
    apply_status_entry,
    get_corrected_status,
    resolve_transition,
)
from kit_core.policy.validity import is_approval_label_pending
from tests.support.label_events import EVENT_TOKENS, replay_events

PASSED, STALE = Verdict(patch="current", passed=True), Verdict(patch="older", passed=True)
APPROVED_BY_BOT = "user+testing own+approved own-testing"


def request_status(history, role, status, status_event_id=None, **options) -> Transition:
    labels = replay_events(history)
    request = TransitionRequest(role, Status(status), status_event_id or labels.status_event_id)
    return resolve_transition(labels, request, cycle_limit=5, **options)


def test_fifth_cycle_blocks_any_request():
    assert request_status("user+review " * 4, "reviewer", "testing").status == "testing"
    assert request_status("user+review " * 5 + "user+testing", "tester", "approved").status == "blocked"


def test_plan_waits_for_design_approval():
    assert request_status("user+planning", "planner", "developing", approve_plans=True).is_awaiting_design


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("user+testing user-testing", ReasonCode.NO_STATUS),
        ("user+testing user+review", ReasonCode.STATUS_CHANGED),
        ("user+blocked", ReasonCode.BLOCKED_NEEDS_USER),
        ("user+review", ReasonCode.TRANSITION_NOT_ALLOWED),
    ],
)
def test_refused_request_has_a_reason(history, expected):
    transition = request_status(history, "tester", "approved", status_event_id=1)
    assert transition.status is None
    assert transition.reason.code is expected


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(EVENT_TOKENS, max_size=15).map(" ".join),
    st.sampled_from(["planner", "developer", "reviewer", "tester"]),
    st.sampled_from(Status),
)
def test_only_the_responsible_role_changes_an_unchanged_status(history, role, requested_status):
    labels = replay_events(history)
    new_status = request_status(history, role, requested_status).status
    if new_status not in (None, Status.BLOCKED):
        assert role == labels.role
        assert new_status is requested_status
        assert new_status in get_next_statuses(labels.kind, labels.status)
    assert request_status(history, role, requested_status, labels.status_event_id + 1).status is None


@pytest.mark.parametrize(
    ("history", "verdicts", "expected"),
    [
        ("user+task", {}, Status.PLANNING),
        ("user+review", {"review": STALE}, None),
        ("user+testing user+blocked user-blocked", {}, Status.TESTING),
        ("user+testing user+blocked user-blocked", {"review": PASSED}, Status.TESTING),
        ("user+testing user+blocked user-blocked", {"review": STALE}, Status.REVIEW),
        ("user+approved user+blocked user-blocked", {"review": STALE}, Status.REVIEW),
        ("user+developing user+blocked user-blocked", {"review": STALE}, Status.DEVELOPING),
        (APPROVED_BY_BOT, {"testing": PASSED}, None),
        (APPROVED_BY_BOT, {"review": PASSED, "testing": STALE}, Status.REVIEW),
        ("user+approved", {}, None),
    ],
)
def test_corrected_status_never_relies_on_a_stale_verdict(history, verdicts, expected):
    state = MergeRequestState(patch_id="current", verdicts=verdicts)
    assert get_corrected_status(replay_events(history), state) is expected


@pytest.mark.parametrize(
    ("history", "verdicts", "expected"),
    [
        ("user+testing", {"testing": PASSED}, True),
        ("user+testing", {"review": PASSED, "testing": STALE}, False),
        ("user+review", {"review": PASSED, "testing": PASSED}, False),
        ("user+spec user+review", {"review": PASSED}, True),
    ],
)
def test_approval_precedes_its_label_only_after_the_final_verdict(history, verdicts, expected):
    state = MergeRequestState(patch_id="current", verdicts=verdicts)
    assert is_approval_label_pending(replay_events(history), state) is expected


@pytest.mark.parametrize(
    ("status", "kept_fields"),
    [
        (Status.REVIEW, {"repair_count"}),
        (Status.BLOCKED, {"has_unreviewed_work", "repair_reason", "block_reason"}),
        (Status.CHANGES_REQUESTED, {"has_unreviewed_work", "repair_reason", "repair_count"}),
    ],
)
def test_status_entry_resets_the_fields_of_the_previous_status(status, kept_fields):
    state = MergeRequestState(
        restart_count=1,
        is_approval_refused=True,
        has_unreviewed_work=True,
        repair_reason="Conflict",
        repair_count=1,
        block_reason="Failure",
    )
    assert apply_status_entry(state, status).model_dump(exclude_defaults=True).keys() == kept_fields
