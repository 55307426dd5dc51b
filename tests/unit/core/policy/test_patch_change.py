"""A change of the patch, the criteria or the test command voids the verdicts. A plain rebase keeps them."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from kit_core.domain.gitlab import LabelEvent
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import CheckResult, MergeRequestState, Proof, Verdict
from kit_core.domain.status import Kind, Status
from kit_core.policy.patch_change import Patch, apply_patch_change, is_review_required

NOW = datetime(2030, 1, 1, tzinfo=UTC)
ENTERED_EVENT_ID = 7
UNCHANGED = Patch("head-1", "base-1", "patch-1", "basis-1")
REBASE = Patch("head-2", "base-2", "patch-1", "basis-1")
NEW_CONTENT = Patch("head-2", "base-1", "patch-2", "basis-1", is_content_changed=True)
NEW_BASIS = Patch("head-1", "base-1", "patch-2", "basis-2", is_basis_changed=True)


def build_verified_state(**fields) -> MergeRequestState:
    verdict = Verdict(patch="patch-1", passed=True)
    state = MergeRequestState(
        head="head-1",
        base="base-1",
        patch_id="patch-1",
        verdict_basis="basis-1",
        entered_event_id=ENTERED_EVENT_ID,
        verdicts={Status.REVIEW: verdict, Status.TESTING: verdict},
        proofs=[Proof(criterion="Adds")],
        check=CheckResult(sha="head-1", command="make", passed=True),
        ci_state="passed",
        own_gate_state="success",
        is_gate_required=True,
    )
    return state.model_copy(update=fields)


def build_labels(status: Status | None, *, is_set_by_user=False, event_id=ENTERED_EVENT_ID) -> LabelState:
    event = LabelEvent(event_id, status and status.label, True, None, NOW)
    return LabelState(status=status, status_event=event, is_set_by_user=is_set_by_user)


@pytest.mark.parametrize("status", [None, *Status])
@pytest.mark.parametrize("patch", [NEW_CONTENT, NEW_BASIS])
def test_voiding_change_returns_only_testing_and_approved_to_review(status, patch):
    is_required = is_review_required(build_verified_state(), patch, build_labels(status), is_user_design=False)
    assert is_required is (status in (Status.TESTING, Status.APPROVED))


@pytest.mark.parametrize("status", Status)
@pytest.mark.parametrize("patch", [UNCHANGED, REBASE])
def test_same_patch_requires_no_review(status, patch):
    assert not is_review_required(build_verified_state(), patch, build_labels(status), is_user_design=True)


@pytest.mark.parametrize("status", [Status.TESTING, Status.APPROVED])
@pytest.mark.parametrize(
    ("is_set_by_user", "event_id", "expected"),
    [(True, ENTERED_EVENT_ID + 1, False), (True, ENTERED_EVENT_ID, True), (False, ENTERED_EVENT_ID + 1, True)],
)
def test_only_a_new_user_status_covers_an_earlier_change(status, is_set_by_user, event_id, expected):
    labels = build_labels(status, is_set_by_user=is_set_by_user, event_id=event_id)
    assert is_review_required(build_verified_state(), NEW_CONTENT, labels, is_user_design=False) is expected


@pytest.mark.parametrize(
    ("status", "patch", "expected"),
    [
        (Status.CHANGES_REQUESTED, NEW_CONTENT, True),
        (Status.CHANGES_REQUESTED, NEW_BASIS, False),
        (Status.BLOCKED, NEW_CONTENT, False),
    ],
)
def test_push_to_a_user_design_answers_the_change_request(status, patch, expected):
    assert is_review_required(build_verified_state(), patch, build_labels(status), is_user_design=True) is expected


@pytest.mark.parametrize("status", [None, *Status])
@pytest.mark.parametrize("patch", [NEW_CONTENT, NEW_BASIS])
def test_change_voids_verdicts_and_proofs_in_every_status(status, patch):
    state = apply_patch_change(build_verified_state(), patch, status, NOW)
    assert not state.has_passed(Status.REVIEW)
    assert not state.has_passed(Status.TESTING)
    assert state.proofs == []


def test_restored_patch_identifier_does_not_restore_verdicts():
    state = apply_patch_change(build_verified_state(), NEW_CONTENT, Status.REVIEW, NOW)
    assert not apply_patch_change(state, UNCHANGED, Status.REVIEW, NOW).has_passed(Status.REVIEW)


def test_voided_verdict_does_not_match_an_empty_patch():
    state = apply_patch_change(build_verified_state(), replace(NEW_CONTENT, patch_id=""), Status.REVIEW, NOW)
    assert not state.has_passed(Status.REVIEW)


def test_rebase_keeps_verdicts_and_repeats_tests_and_gate():
    state = apply_patch_change(build_verified_state(), REBASE, Status.APPROVED, NOW)
    assert state.has_all_verdicts(Kind.TASK)
    assert state.proofs != []
    assert state.turn_index == 0
    assert not state.has_passed_check
    assert state.own_gate_state is None
    assert state.is_gate_required is None
    assert state.head_seen_at == NOW


def test_unchanged_patch_changes_nothing():
    assert apply_patch_change(build_verified_state(), UNCHANGED, Status.APPROVED, NOW) == build_verified_state()


@pytest.mark.parametrize(("previous", "expected"), [("none", "none"), ("passed", "running"), ("failed", "running")])
def test_new_head_expects_a_pipeline_if_the_previous_head_had_one(previous, expected):
    assert apply_patch_change(build_verified_state(ci_state=previous), REBASE, None, NOW).ci_state == expected


@pytest.mark.parametrize(
    ("status", "has_entered_review", "expected"),
    [
        (Status.REVIEW, False, 1),
        (Status.TESTING, False, 1),
        (Status.APPROVED, False, 1),
        (Status.REVIEW, True, 0),
        (Status.DEVELOPING, False, 0),
        (Status.CHANGES_REQUESTED, False, 0),
    ],
)
def test_change_within_an_examined_status_starts_a_new_turn(status, has_entered_review, expected):
    state = apply_patch_change(build_verified_state(), NEW_CONTENT, status, NOW, has_entered_review=has_entered_review)
    assert state.turn_index == expected


@pytest.mark.parametrize(
    ("fields", "patch", "expected"),
    [
        ({}, NEW_BASIS, True),
        ({}, replace(NEW_BASIS, is_content_changed=True), False),
        ({"verdicts": {}}, NEW_BASIS, False),
    ],
)
def test_basis_change_is_reported_only_if_it_alone_voided_a_pass(fields, patch, expected):
    assert apply_patch_change(build_verified_state(**fields), patch, Status.REVIEW, NOW).is_basis_changed is expected


@pytest.mark.parametrize(
    ("fields", "status", "expected"),
    [
        ({}, Status.CHANGES_REQUESTED, True),
        ({}, Status.REVIEW, False),
        ({"verdicts": {}}, Status.DEVELOPING, False),
        ({"has_unreviewed_work": True}, Status.REVIEW, True),
    ],
)
def test_push_after_a_verdict_counts_as_unreviewed_work(fields, status, expected):
    state = apply_patch_change(build_verified_state(**fields), NEW_CONTENT, status, NOW)
    assert state.has_unreviewed_work is expected


def test_input_state_is_not_mutated():
    state = build_verified_state()
    apply_patch_change(state, NEW_CONTENT, Status.APPROVED, NOW)
    assert state == build_verified_state()
