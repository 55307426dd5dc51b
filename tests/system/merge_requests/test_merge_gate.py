"""The `kit/gate` commit status, and the CI state that the head pipeline determines."""

import pytest

from tests.support.merge_request_scenarios import (
    DEVELOPING_LABELS,
    NO_AUTOMATION_CONFIG,
    REVIEW_LABELS,
    build_script,
    open_with_blocked_tester,
    require_pipelines,
    send_project_request,
)
from tests.support.system_harness import MergeRequestClient, call_set_status


def list_gate_statuses(pipeline):
    return [job.status for job in pipeline.latest_jobs if job.name == "kit/gate"]


def test_pipeline_without_jobs_stays_failed_and_is_reported_once(system):
    require_pipelines(system)
    mr, tester_turn = open_with_blocked_tester(system, NO_AUTOMATION_CONFIG)
    with tester_turn:
        pipeline = system.gitlab.add_pipeline(system.project, mr.branch, yaml_errors="Project `ci` not found")
    system.drain_queue()
    system.run_sweep()
    assert mr.status == "approved"
    assert pipeline.status == "failed"
    assert pipeline.jobs == []
    assert mr.get_json()["detailed_merge_status"] == "ci_must_pass"
    [note] = mr.bot_notes
    assert "failed with no jobs" in note


def test_canceled_head_pipeline_is_reported_and_other_pipelines_are_ignored(system):
    mr, tester_turn = open_with_blocked_tester(system, NO_AUTOMATION_CONFIG)
    with tester_turn:
        system.gitlab.add_pipeline(system.project, mr.branch, jobs={"nightly": "manual", "unit": "failed"})
        head_pipeline = system.gitlab.add_pipeline(
            system.project, f"refs/merge-requests/{mr.iid}/head", jobs={"unit": "canceled"}
        )
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_gate_status() is None
    [note] = mr.bot_notes
    assert "which was canceled" in note
    system.gitlab.faults.drop_hooks(times=None)
    system.gitlab.finish_pipeline(head_pipeline, {"unit": "success"})
    system.run_sweep()
    assert mr.get_gate_status() == "success"


def test_gate_is_posted_on_merged_results_pipeline(system):
    mr, tester_turn = open_with_blocked_tester(system, NO_AUTOMATION_CONFIG)
    with tester_turn:
        repository, author = system.project.repository, system.maintainer.signature(system.clock())
        parents = [repository.branches["main"], mr.head_sha]
        merged_sha = repository.commit_tree(repository.commit(mr.head_sha).tree, parents, "Merge", author, author)
        pipeline = system.gitlab.add_pipeline(system.project, f"refs/merge-requests/{mr.iid}/merge", merged_sha)
    system.drain_queue()
    assert mr.get_gate_status() is None
    assert mr.get_gate_status(merged_sha) is None
    system.gitlab.finish_pipeline(pipeline)
    system.drain_queue()
    assert mr.get_gate_status(merged_sha) == "success"


@pytest.mark.parametrize(
    ("is_required_later", "expected_gate_status", "expected_pipeline_status"),
    [(False, None, "success"), (True, "pending", "running")],
)
def test_pending_gate_is_posted_only_if_pipelines_must_succeed(
    system, is_required_later, expected_gate_status, expected_pipeline_status
):
    mr = system.open_merge_request(["kit::task", "status::proposed"])
    pipeline = system.gitlab.add_pipeline(system.project, mr.branch, jobs={"unit": "success"})
    system.drain_queue()
    system.clock.advance(minutes=5)
    system.run_sweep()
    if is_required_later:
        require_pipelines(system)
    system.run_sweep()
    assert mr.get_gate_status() == expected_gate_status
    assert pipeline.status == expected_pipeline_status


def test_missing_required_pipeline_is_reported(system):
    require_pipelines(system)
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    system.clock.advance(minutes=3)
    system.run_sweep()
    assert mr.status == "approved"
    assert mr.get_gate_status() == "pending"
    [note] = mr.bot_notes
    assert "One is required" in note


def test_gate_does_not_replace_required_pipeline(system):
    require_pipelines(system)
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_gate_status() == "pending"
    system.gitlab.add_pipeline(system.project, mr.branch, jobs={"kit:sync-push": "success"})
    system.drain_queue()
    assert mr.get_gate_status() == "pending"
    system.gitlab.add_pipeline(system.project, mr.branch, jobs={"unit": "success"})
    system.drain_queue()
    assert mr.get_gate_status() == "success"
    assert mr.merge()["state"] == "merged"


def test_pipeline_as_test_defers_review_until_success(system):
    system.commit_config("test: 'pipeline', docs: 'off'")
    mr = system.open_merge_request(DEVELOPING_LABELS)
    system.drain_queue()
    assert mr.status == "review"
    assert system.list_turns("reviewer") == []
    assert "Waits for the project's pipeline" in mr.status_note
    system.gitlab.add_pipeline(system.project, mr.branch, jobs={"unit": "success"})
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_gate_status() == "success"


def test_merge_requests_with_same_head_share_least_permissive_gate(system):
    require_pipelines(system)
    repository = system.project.repository
    repository.set_ref("refs/heads/release", repository.branches["main"])
    mr = system.open_merge_request(REVIEW_LABELS)
    system.gitlab.add_pipeline(system.project, mr.branch, jobs={"unit": "success"})
    system.drain_queue()
    fields = {"target_branch": "release", "labels": ["kit::task", "status::blocked"]}
    backport_iid = system.gitlab.add_merge_request(
        system.project, system.maintainer, mr.branch, "Backport", **fields
    ).iid
    backport = MergeRequestClient(system, backport_iid)
    system.drain_queue(timeout=60)
    system.run_sweep()
    assert backport.get_gate_status() == "pending"
    assert f"!{backport.iid}" in mr.status_note
    backport.update(state_event="close")
    system.drain_queue(timeout=60)
    assert mr.get_gate_status() == "success"


def test_sweep_posts_pending_gate_on_new_head_pipeline(system):
    require_pipelines(system)
    system.role_scripts["reviewer"] = build_script(call_set_status("blocked"))
    mr = system.open_merge_request(REVIEW_LABELS, title="A task")
    system.drain_queue()
    system.clock.advance(minutes=5)
    system.run_sweep()
    system.gitlab.faults.drop_hooks(times=None)
    system.gitlab.add_pipeline(system.project, mr.branch, jobs={"unit": "success"})
    system.run_sweep()
    assert mr.get_json()["detailed_merge_status"] != "mergeable"


@pytest.mark.parametrize("ref", ["work", "refs/merge-requests/1/head"])
def test_gate_moves_to_newer_pipeline_and_succeeds_after_its_jobs(system, ref):
    send_project_request(system, "PUT", only_allow_merge_if_pipeline_succeeds=True)
    mr = system.open_merge_request(["kit::task", "status::proposed"], title="A task", branch="work")
    system.drain_queue()
    [gate_pipeline] = system.project.pipelines.values()

    ci_pipeline = system.gitlab.add_pipeline(system.project, ref, mr.head_sha, {"lint": "success", "test": "running"})
    system.drain_queue()
    assert gate_pipeline.status == "skipped"
    assert list_gate_statuses(ci_pipeline) == ["pending"]

    mr.update_labels("status::review")
    system.drain_queue()
    assert mr.status == "approved"
    assert list_gate_statuses(ci_pipeline) == ["pending"]
    assert mr.get_json()["detailed_merge_status"] == "ci_still_running"

    # The pending gate keeps the pipeline running, so only the job's webhook reports the result.
    system.gitlab.finish_pipeline(ci_pipeline)
    system.drain_queue()
    assert list_gate_statuses(ci_pipeline) == ["success"]
    assert mr.get_json()["detailed_merge_status"] == "mergeable"
    assert len(system.project.pipelines) == 2
