"""What a role may request in a turn, and which verdicts and transitions its report produces."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from kit_core.domain.causes import PLANNING_TURN, STATUS_TURN, NotePayload
from kit_core.domain.gitlab import LabelEvent
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState, Proof, TurnSnapshot, Verdict
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind, Status
from kit_core.policy.transitions import Transition
from kit_core.policy.turn_result import TurnPlan, TurnReport, build_turn_snapshot, plan_turn_effects, summarize_turn

NOTE = NotePayload(note_id=1, is_direct=True)
PASSED = Verdict(patch="patch", passed=True)
STATE = MergeRequestState(patch_id="patch")
VERIFIED_STATE = MergeRequestState(patch_id="patch", verdicts={Status.REVIEW: PASSED, Status.TESTING: PASSED})
TURN_KEY = "status:7:0"


def build_labels(status: str | None, *, event_id=7, **fields) -> LabelState:
    event = LabelEvent(event_id, f"status::{status}", True, None, datetime(2030, 1, 1, tzinfo=UTC))
    return LabelState(status=status and Status(status), status_event=event, **fields)


def start_turn(state: MergeRequestState, labels: LabelState, role: str, payload=STATUS_TURN) -> TurnSnapshot:
    return build_turn_snapshot(state, labels, role=role, head="head", target_sha="target", payloads=[payload])


def plan_turn(labels, report, state=STATE, *, payload=STATUS_TURN, approve_plans=False) -> TurnPlan:
    """Plan the effects of `report` for a turn during which nothing else changed."""
    turn = start_turn(state, labels, report.role, payload)
    return plan_turn_effects(state, labels, turn, report, cycle_limit=5, approve_plans=approve_plans)


@pytest.mark.parametrize(
    ("kind", "status", "role", "expected"),
    [
        (Kind.TASK, "planning", "planner", ("developing",)),
        (Kind.TASK, "developing", "developer", ("review",)),
        (Kind.TASK, "review", "reviewer", ("testing", "changes-requested")),
        (Kind.TASK, "testing", "tester", ("approved", "changes-requested")),
        (Kind.TASK, "changes-requested", "developer", ("review",)),
        (Kind.SPEC, "planning", "scaffolder", ("review",)),
        (Kind.EPIC, "changes-requested", "scaffolder", ("review",)),
        (Kind.DOCS, "developing", "documenter", ("review",)),
        (Kind.DOCS, "review", "reviewer", ("approved", "changes-requested")),
        (Kind.SPEC, "testing", "tester", ("approved", "changes-requested")),
        (Kind.TASK, "testing", "developer", ()),
        (Kind.SPEC, "planning", "planner", ()),
        (Kind.TASK, "proposed", "planner", ()),
        (Kind.TASK, "approved", "tester", ()),
        (Kind.TASK, "blocked", "developer", ()),
        (Kind.TASK, None, "reviewer", ()),
    ],
)
def test_only_the_responsible_role_may_request_a_status(kind, status, role, expected):
    turn = start_turn(STATE, build_labels(status, kind=kind), role)
    assert turn.allowed_statuses == expected
    assert turn.requires_verdict is bool(expected)


@pytest.mark.parametrize(("question_turn_key", "expected"), [(None, False), ("status:6:0", False), (TURN_KEY, True)])
def test_note_requires_a_verdict_only_if_it_answers_the_current_turn(question_turn_key, expected):
    state = MergeRequestState(question_turn_key=question_turn_key)
    assert start_turn(state, build_labels("review"), "reviewer", NOTE).requires_verdict is expected


@pytest.mark.parametrize(
    ("kind", "status", "role", "verdict", "has_passed", "has_final_verdict"),
    [
        (Kind.TASK, "review", "reviewer", Status.TESTING, True, False),
        (Kind.TASK, "review", "reviewer", Status.CHANGES_REQUESTED, False, False),
        (Kind.TASK, "testing", "tester", Status.APPROVED, True, True),
        (Kind.TASK, "testing", "tester", Status.CHANGES_REQUESTED, False, False),
        (Kind.SPEC, "review", "reviewer", Status.APPROVED, True, True),
    ],
)
def test_examination_records_a_verdict_for_the_patch(kind, status, role, verdict, has_passed, has_final_verdict):
    plan = plan_turn(build_labels(status, kind=kind), TurnReport(role, verdict, "Summary"))
    assert plan.transition == Transition(verdict)
    assert plan.state.verdicts == {status: Verdict(patch="patch", passed=has_passed, summary="Summary")}
    assert plan.state.has_final_verdict(kind) is has_final_verdict
    assert STATE.verdicts == {}


@pytest.mark.parametrize(
    ("status", "role", "verdict"),
    [
        ("review", "reviewer", Status.APPROVED),
        ("review", "developer", Status.TESTING),
        ("testing", "reviewer", Status.APPROVED),
        ("developing", "developer", Status.APPROVED),
    ],
)
def test_disallowed_request_records_no_verdict(status, role, verdict):
    plan = plan_turn(build_labels(status), TurnReport(role, verdict))
    assert plan.transition.status is None
    assert plan.transition.reason.code is ReasonCode.TRANSITION_NOT_ALLOWED
    assert plan.state.verdicts == {}


def test_turn_without_a_patch_records_no_verdict():
    plan = plan_turn(build_labels("testing"), TurnReport("tester", Status.APPROVED), MergeRequestState())
    assert plan.state.verdicts == {}


@pytest.mark.parametrize(("verdict", "expected"), [(Status.CHANGES_REQUESTED, False), (Status.TESTING, True)])
def test_failed_review_voids_the_earlier_test_verdict(verdict, expected):
    plan = plan_turn(build_labels("review"), TurnReport("reviewer", verdict), VERIFIED_STATE)
    assert plan.state.has_final_verdict(Kind.TASK) is expected


def test_new_plan_voids_all_verdicts():
    plan = plan_turn(build_labels("planning"), TurnReport("planner", Status.DEVELOPING, "Plan"), VERIFIED_STATE)
    assert plan.state.plan == "Plan"
    assert plan.state.verdicts == {}


def test_plan_for_a_proposal_is_stored_without_a_transition():
    plan = plan_turn(build_labels("proposed"), TurnReport("planner", Status.DEVELOPING, "Plan"), payload=PLANNING_TURN)
    assert plan.state.plan == "Plan"
    assert plan.transition.status is None


@pytest.mark.parametrize(
    ("is_design_approved", "status", "design_turn_key"), [(False, None, TURN_KEY), (True, Status.DEVELOPING, None)]
)
def test_plan_waits_for_design_approval(is_design_approved, status, design_turn_key):
    labels = build_labels("planning", is_design_approved=is_design_approved)
    plan = plan_turn(labels, TurnReport("planner", Status.DEVELOPING), approve_plans=True)
    assert plan.transition.status is status
    assert plan.state.design_turn_key == design_turn_key


@pytest.mark.parametrize(
    ("labels", "report"),
    [
        (build_labels("testing"), TurnReport("tester", Status.BLOCKED)),
        (build_labels("testing"), TurnReport("developer", Status.BLOCKED)),
        (build_labels("testing", cycle_count=5), TurnReport("tester", Status.APPROVED)),
    ],
)
def test_request_by_any_role_or_cycle_limit_blocks(labels, report):
    plan = plan_turn(labels, report)
    assert plan.transition.status is Status.BLOCKED
    assert plan.is_blocked


@pytest.mark.parametrize(
    ("state", "labels", "verdict", "is_blocked"),
    [
        (MergeRequestState(patch_id="newer", turn_index=1), build_labels("testing"), Status.APPROVED, False),
        (STATE, build_labels("testing", event_id=8), Status.APPROVED, False),
        (STATE, build_labels("review", event_id=8), Status.BLOCKED, False),
        (STATE, build_labels("blocked", event_id=8), Status.APPROVED, False),
        (STATE, build_labels("blocked", event_id=8), Status.BLOCKED, True),
        (STATE, LabelState(), Status.APPROVED, False),
    ],
)
def test_superseded_turn_changes_neither_state_nor_status(state, labels, verdict, is_blocked):
    turn = start_turn(STATE, build_labels("testing"), "tester")
    report = TurnReport("tester", verdict, proofs=[Proof(criterion="Adds")])
    plan = plan_turn_effects(state, labels, turn, report, cycle_limit=5, approve_plans=False)
    transition = Transition(None, Reason(ReasonCode.TURN_SUPERSEDED))
    assert plan == TurnPlan(state, transition, is_current=False, is_blocked=is_blocked)


@pytest.mark.parametrize(
    ("previous_key", "role", "payload", "has_question", "expected"),
    [
        (None, "reviewer", STATUS_TURN, True, TURN_KEY),
        (None, "reviewer", NOTE, True, None),
        (TURN_KEY, "reviewer", NOTE, True, TURN_KEY),
        (TURN_KEY, "reviewer", NOTE, False, None),
        (TURN_KEY, "developer", NOTE, False, TURN_KEY),
    ],
)
def test_question_suspends_only_a_turn_that_requires_a_verdict(previous_key, role, payload, has_question, expected):
    report, state = TurnReport(role, None, has_question=has_question), MergeRequestState(question_turn_key=previous_key)
    plan = plan_turn(build_labels("review"), report, state, payload=payload)
    assert plan.state.question_turn_key == expected
    assert plan.transition.status is None


@pytest.mark.parametrize(("proofs", "expected_count"), [(None, 1), ([], 0), ([Proof(criterion="New")] * 2, 2)])
def test_reported_proofs_replace_the_stored_ones(proofs, expected_count):
    state = MergeRequestState(proofs=[Proof(criterion="Old")])
    plan = plan_turn(build_labels("testing"), TurnReport("tester", None, proofs=proofs), state)
    assert len(plan.state.proofs) == expected_count


@pytest.mark.parametrize(
    ("fields", "transition", "expected"),
    [
        ({"has_question": True}, Transition(None), ReasonCode.QUESTION_ASKED),
        ({}, Transition(None), ReasonCode.ANSWERED),
        ({"verdict": Status.APPROVED}, Transition(Status.APPROVED), ReasonCode.STATUS_REQUESTED),
        ({"verdict": Status.APPROVED}, Transition(None, Reason(ReasonCode.NO_STATUS)), ReasonCode.STATUS_REFUSED),
    ],
)
def test_summary_code_describes_the_outcome(fields, transition, expected):
    assert summarize_turn(replace(TurnReport("tester", None), **fields), transition).code is expected
