"""The turn, job or wait that a merge request needs next."""

import pytest

from kit_core.domain.config import Config
from kit_core.domain.jobs import CauseOwner, JobKind, JobState
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import CheckResult, MergeRequestState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind, Status
from kit_core.domain.waits import WaitCondition
from kit_core.policy.next_action import Block, EnqueueTurn, plan_approved_action, plan_next_action

REVIEW = LabelState(status=Status.REVIEW)
TURN_KEY = MergeRequestState().get_turn_key(REVIEW)
TRAIN_CONFIG = Config(test="make", train=[Kind.TASK])


def build_user_wait(code: ReasonCode, **parameters) -> WaitCondition:
    return WaitCondition(Reason(code, **parameters), requires_human=True)


def build_mergeable_state(**fields) -> MergeRequestState:
    check = CheckResult(sha="head", command="make", passed=True)
    return MergeRequestState(
        **{"head": "head", "check": check, "ci_state": "passed", "own_gate_state": "success"} | fields
    )


@pytest.mark.parametrize(
    ("status", "fields", "expected"),
    [
        (Status.PLANNING, {}, EnqueueTurn("planner")),
        (Status.CHANGES_REQUESTED, {}, EnqueueTurn("developer")),
        (Status.PROPOSED, {}, build_user_wait(ReasonCode.PROMOTION)),
        (Status.BLOCKED, {"block_reason": "Cause\nLog"}, build_user_wait(ReasonCode.UNBLOCK, block_reason="Cause")),
        (Status.BLOCKED, {"block_reason": "a" * 400}, build_user_wait(ReasonCode.UNBLOCK, block_reason="a" * 300)),
        (Status.REVIEW, {"question_turn_key": TURN_KEY}, build_user_wait(ReasonCode.ANSWER, role="reviewer")),
        (Status.REVIEW, {"question_turn_key": TURN_KEY, "turn_index": 1}, EnqueueTurn("reviewer")),
        (Status.PLANNING, {"design_turn_key": TURN_KEY}, build_user_wait(ReasonCode.DESIGN_APPROVAL)),
        (Status.PLANNING, {"design_turn_key": TURN_KEY, "turn_index": 1}, EnqueueTurn("planner")),
    ],
)
def test_action_for_a_turn_without_a_job(status, fields, expected):
    assert plan_next_action(MergeRequestState(**fields), LabelState(status=status), None) == expected


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (Status.CHANGES_REQUESTED, build_user_wait(ReasonCode.AUTHOR_CHANGES, role="scaffolder")),
        (Status.REVIEW, EnqueueTurn("reviewer")),
    ],
)
def test_user_design_is_reviewed_but_not_edited(status, expected):
    labels = LabelState(kind=Kind.SPEC, status=status)
    assert plan_next_action(MergeRequestState(), labels, None, is_user_design=True) == expected


@pytest.mark.parametrize(
    ("job_state", "restart_count", "expected"),
    [
        (JobState.WAITING, 3, None),
        (JobState.RUNNING, 3, None),
        (JobState.CANCELLED, 0, build_user_wait(ReasonCode.RETRY)),
        (JobState.PAUSED, 0, build_user_wait(ReasonCode.RESUME)),
        (JobState.DONE, 2, EnqueueTurn("reviewer", is_restart=True)),
        (JobState.FAILED, 0, EnqueueTurn("reviewer", is_restart=True)),
        (JobState.DONE, 3, Block(Reason(ReasonCode.RESTART_LIMIT, role="reviewer", last_reason="Stored"))),
        (JobState.FAILED, 3, Block(Reason(ReasonCode.RESTART_LIMIT, role="reviewer", last_reason="Stored"))),
    ],
)
def test_action_follows_the_state_of_the_owning_job(job_state, restart_count, expected):
    state = MergeRequestState(restart_count=restart_count)
    assert plan_next_action(state, REVIEW, CauseOwner(1, job_state, "Stored")) == expected


@pytest.mark.parametrize("is_awaiting_user", [False, True])
def test_parked_job_reports_its_stored_wait(is_awaiting_user):
    owner = CauseOwner(1, JobState.PARKED, "Stored")
    action = plan_next_action(MergeRequestState(), REVIEW, owner, is_awaiting_user=is_awaiting_user)
    assert action == WaitCondition(Reason.from_text("Stored"), requires_human=is_awaiting_user)


def test_unanswered_question_is_not_a_restart():
    state = MergeRequestState(question_turn_key=TURN_KEY, restart_count=3)
    action = plan_next_action(state, REVIEW, CauseOwner(1, JobState.DONE, ""))
    assert action == build_user_wait(ReasonCode.ANSWER, role="reviewer")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, JobKind.MERGE),
        ({"ci_state": "none"}, JobKind.MERGE),
        ({"own_gate_state": "skipped"}, build_user_wait(ReasonCode.MERGE_WITHOUT_GATE)),
        ({"own_gate_state": "skipped", "check": None}, build_user_wait(ReasonCode.MERGE_WITHOUT_GATE)),
        ({"check": None}, JobKind.CHECK),
        ({"head": "newer"}, JobKind.CHECK),
        ({"check": CheckResult(sha="head", command="make", passed=False)}, JobKind.CHECK),
        (
            {"ci_state": "failed", "target_branch": "main"},
            build_user_wait(ReasonCode.PIPELINE_FAILED, target_branch="main"),
        ),
        ({"own_gate_state": "pending", "ci_state": "running"}, WaitCondition(Reason(ReasonCode.PIPELINE_RUNNING))),
        ({"own_gate_state": None}, WaitCondition(Reason(ReasonCode.PIPELINE_RUNNING))),
    ],
)
def test_train_is_requested_only_with_passed_tests_and_a_successful_gate(fields, expected):
    assert plan_approved_action(build_mergeable_state(**fields), Kind.TASK, TRAIN_CONFIG) == expected


@pytest.mark.parametrize("ci_state", ["canceled", "manual", "skipped", "invalid", "missing"])
def test_stalled_pipeline_waits_for_a_user(ci_state):
    state = build_mergeable_state(own_gate_state="pending", ci_state=ci_state)
    assert plan_approved_action(state, Kind.TASK, TRAIN_CONFIG) == build_user_wait(ReasonCode(f"pipeline_{ci_state}"))


@pytest.mark.parametrize("test_setting", [None, "pipeline"])
def test_project_without_a_test_command_gets_no_check_job(test_setting):
    state = build_mergeable_state(check=None, own_gate_state="pending", ci_state="running")
    action = plan_approved_action(state, Kind.TASK, Config(test=test_setting))
    assert action == WaitCondition(Reason(ReasonCode.PIPELINE_RUNNING))


def test_shared_gate_prevents_the_merge():
    action = plan_approved_action(build_mergeable_state(), Kind.TASK, TRAIN_CONFIG, gate_blocker_iids=[4, 5])
    assert action == WaitCondition(Reason(ReasonCode.SHARED_GATE, iid=4))


@pytest.mark.parametrize(
    ("kind", "config", "is_approval_refused", "expected"),
    [
        (Kind.TASK, Config(), False, ReasonCode.MERGE),
        (Kind.SPEC, TRAIN_CONFIG, False, ReasonCode.MERGE),
        (Kind.TASK, Config(), True, ReasonCode.MERGE_WITHOUT_APPROVAL),
    ],
)
def test_user_merges_a_kind_outside_the_train(kind, config, is_approval_refused, expected):
    state = build_mergeable_state(is_approval_refused=is_approval_refused)
    assert plan_approved_action(state, kind, config) == build_user_wait(expected)
