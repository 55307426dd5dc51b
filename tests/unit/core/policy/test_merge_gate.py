"""The CI state of a pipeline, and the commit status that the gate posts."""

from datetime import timedelta

import pytest

from kit_core.domain.gitlab import Pipeline, PipelineJob, PipelineReport
from kit_core.domain.status import Status
from kit_core.policy.merge_gate import (
    combine_gate_states,
    compute_gate_state,
    evaluate_pipeline,
    plan_gate_status,
    resolve_ci_state,
)


def build_report(*statuses, status="running", source="push", gate=None, optional=(), children=(), **pipeline):
    jobs = [PipelineJob(index, f"job{index}", state, False, "") for index, state in enumerate(statuses)]
    jobs += [PipelineJob(50, "optional", state, True, "") for state in optional]
    jobs += [PipelineJob(99, "kit/gate", gate, False, "")] if gate else []
    return PipelineReport(Pipeline(1, "a" * 40, status, source, "", **pipeline), tuple(jobs), tuple(children))


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (None, "none"),
        (build_report(source="external", gate="pending"), "none"),
        (build_report("success", "skipped", gate="pending"), "passed"),
        (build_report("success", optional=["failed"]), "passed"),
        (build_report("success", optional=["manual"]), "passed"),
        (build_report(optional=["success"]), "passed"),
        (build_report(optional=["failed"]), "none"),
        (build_report("running", "failed"), "failed"),
        (build_report("manual", "running"), "running"),
        (build_report("waiting_for_resource"), "running"),
        (build_report("success", "manual", "created"), "manual"),
        (build_report("success", "canceled"), "canceled"),
        (build_report("skipped"), "skipped"),
        (build_report(status="created"), "running"),
        (build_report(status="skipped"), "skipped"),
        (build_report(status="failed"), "invalid"),
        (build_report(status="success", gate="success"), "invalid"),
        (build_report("success", status="success", has_config_error=True), "invalid"),
        (build_report("success", children=[build_report("running")]), "running"),
        (build_report("success", children=[build_report(status="failed")]), "invalid"),
        (build_report("success", children=[build_report("success", children=[build_report("failed")])]), "failed"),
    ],
)
def test_ci_state_is_derived_from_jobs_and_child_pipelines(report, expected):
    assert evaluate_pipeline(report) == expected


@pytest.mark.parametrize(
    ("previous", "minutes", "is_required", "expected"),
    [
        ("none", 0, False, "none"),
        ("running", 1, False, "running"),
        ("running", 3, False, "none"),
        ("none", 1, True, "running"),
        ("running", 3, True, "missing"),
    ],
)
def test_expected_pipeline_times_out_after_two_minutes(previous, minutes, is_required, expected):
    assert resolve_ci_state(None, previous, timedelta(minutes=minutes), is_required=is_required) == expected


@pytest.mark.parametrize(
    ("state", "current", "is_required", "is_pipeline_empty", "expected"),
    [
        ("pending", None, True, False, "pending"),
        ("pending", "pending", True, False, None),
        ("pending", "success", True, False, "pending"),
        ("pending", None, False, False, None),
        ("pending", "pending", False, False, "skipped"),
        ("pending", "success", False, False, "skipped"),
        ("success", "skipped", False, False, "success"),
        ("success", "success", True, False, None),
        ("skipped", "success", True, False, "skipped"),
        ("skipped", "canceled", True, False, None),
        ("pending", None, True, True, None),
        ("skipped", "pending", True, True, "failed"),
        ("pending", "success", False, True, "failed"),
    ],
)
def test_commit_status_is_posted_only_where_needed(state, current, is_required, is_pipeline_empty, expected):
    assert plan_gate_status(state, current, is_required=is_required, is_pipeline_empty=is_pipeline_empty) == expected


@pytest.mark.parametrize(
    ("status", "changes", "expected"),
    [
        (Status.APPROVED, {}, "success"),
        (Status.APPROVED, {"ci_state": "none"}, "success"),
        (Status.APPROVED, {"ci_state": "none", "is_ci_required": True}, "pending"),
        (Status.APPROVED, {"has_passed_tests": False}, "pending"),
        (Status.APPROVED, {"has_all_verdicts": False}, "skipped"),
        (None, {}, "skipped"),
        *[(status, {}, "pending") for status in Status if status is not Status.APPROVED],
        *[
            (Status.APPROVED, {"ci_state": ci_state}, "pending")
            for ci_state in ("running", "failed", "canceled", "manual", "skipped", "invalid", "missing")
        ],
    ],
)
def test_gate_succeeds_only_with_approval_verdicts_tests_and_ci(status, changes, expected):
    evidence = {"has_all_verdicts": True, "has_passed_tests": True, "ci_state": "passed", "is_ci_required": False}
    assert compute_gate_state(status, **evidence | changes) == expected


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ([], "skipped"),
        (["success", "success"], "success"),
        (["success", "skipped"], "skipped"),
        (["success", "skipped", "pending"], "pending"),
    ],
)
def test_shared_gate_has_the_least_permissive_state(states, expected):
    assert combine_gate_states(states) == expected
