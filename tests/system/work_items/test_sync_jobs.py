"""The sync and notes jobs, through the acceptor and a worker."""

import pytest

from kit_core.domain.reasons import ReasonCode
from kit_core.store.keys import WORK_ITEMS_KEY
from kit_sync.trees import get_notes_path
from tests.support.automation import list_project_resources, list_reason_codes
from tests.support.hosted_project import list_note_bodies
from tests.support.sync_project import SHOP_SPEC_PATH, build_spec_files, build_task_files, build_task_path
from tests.support.system_harness import MergeRequestClient
from tests.support.work_item_jobs import stop_tasks_at_planning


def push_and_drain(system, branch, files):
    sha = system.gitlab.commit(system.project, system.maintainer, branch, files)
    system.drain_queue()
    return sha


def capture_activity(system):
    """Return a snapshot that changes with any push, note or model request."""
    issuables = [*system.project.issues.values(), *system.project.merge_requests.values()]
    return {
        "branches": dict(system.project.repository.branches),
        "notes": [list_note_bodies(issuable) for issuable in issuables],
        "model_request_count": len(system.conversations),
    }


def list_work_item_summaries(system):
    return system.execute_sql("SELECT value FROM key_values WHERE name = %s", WORK_ITEMS_KEY.name)[0]["value"]


def advance_and_sweep(system):
    system.clock.advance(minutes=2)  # longer than the overlap of two sweeps
    system.run_sweep()


def test_pushed_task_is_built_comments_are_exported_and_sweeps_converge(system):
    push_and_drain(system, "mine", build_task_files("a", "A"))
    merge_request, issue = MergeRequestClient(system, 1), system.project.issues[1]
    assert merge_request.status == "approved"
    assert merge_request.get_gate_status() == "success"
    status_history, approved_sha = merge_request.status_history, merge_request.head_sha
    request_count = len(system.conversations)

    system.gitlab.add_note(issue, system.maintainer, "Only for the team.", internal=True)
    for body in ("Mind the accents.", "And the case."):
        system.gitlab.add_note(issue, system.maintainer, body)
    system.drain_queue()
    notes = merge_request.read_file(get_notes_path(build_task_path("a")))
    assert "> Mind the accents." in notes
    assert "> And the case." in notes
    assert "Only for" not in notes
    assert merge_request.get_json("/commits")[1]["id"] == approved_sha
    assert merge_request.status_history == status_history
    assert merge_request.approvers == ["agency"]
    assert merge_request.get_gate_status() == "success"
    assert len(system.conversations) == request_count

    activity = capture_activity(system)
    for _ in range(2):
        advance_and_sweep(system)
    jobs = system.execute_sql("SELECT id FROM jobs ORDER BY id")
    advance_and_sweep(system)
    assert capture_activity(system) == activity
    assert system.execute_sql("SELECT id FROM jobs ORDER BY id") == jobs

    merge_request.merge()
    system.drain_queue()
    assert issue.state == "closed"
    assert len(system.project.merge_requests) == 1
    [summary] = list_work_item_summaries(system)
    assert summary["id"] == "a"
    assert summary["state"] == "merged"
    assert summary["issue"] == 1
    assert summary["merge_request"] == 1


@pytest.mark.slow
def test_task_pushed_to_default_branch_is_built_and_completed_by_merge(system):
    system.api.put(f"/projects/{system.project.id}", json={"autoclose_referenced_issues": False})
    push_and_drain(system, "main", build_task_files("a", "A"))
    merge_request = MergeRequestClient(system, 1)
    assert merge_request.branch == "kit/a"
    assert merge_request.status == "approved"

    merge_request.merge()
    system.drain_queue()
    assert system.project.issues[1].state == "closed"
    assert len(system.project.merge_requests) == 1


def test_invalid_file_is_reported_once(system):
    first_sha = push_and_drain(system, "mine", {SHOP_SPEC_PATH: "# No body\n"})
    second_sha = push_and_drain(system, "mine", {".slopkit/README.md": "More.\n"})
    [comment] = list_project_resources(system, f"repository/commits/{first_sha}/comments")
    assert f"{SHOP_SPEC_PATH}:1: the body is empty" in comment["note"]
    assert list_project_resources(system, f"repository/commits/{second_sha}/comments") == []
    assert not system.project.issues


def test_push_without_slopkit_change_reads_no_issue(system):
    system.commit_config('docs: "off"', **build_spec_files("Shop"))
    system.drain_queue()
    request_count = len(system.gitlab.requests)
    push_and_drain(system, "main", {"README.md": "Changed.\n"})
    assert list_reason_codes(system, "sync")[-1] == ReasonCode.SLOPKIT_UNCHANGED
    assert not [request for request in list(system.gitlab.requests)[request_count:] if "/issues" in request.path]


@pytest.mark.slow
def test_rejected_push_is_escalated_and_next_sync_completes(system):
    fault = system.gitlab.faults.refuse_pushes("No bots on Fridays", None, user=system.bot)
    system.commit_config('docs: "off", splitLimit: 1', **build_task_files("a", "a"), **build_task_files("b", "b"))
    system.drain_queue()
    assert "No bots on Fridays" in system.project.issues[2].description
    assert not system.project.merge_requests

    fault.cancel()
    push_and_drain(system, "main", {"README.md": "Changed.\n"})
    merge_requests = system.project.merge_requests.values()
    assert [merge_request.source_branch for merge_request in merge_requests] == ["kit/a", "kit/b"]


def test_pushed_task_is_only_proposed_if_min_access_exceeds_developer(create_system):
    system = create_system(KIT_MIN_ACCESS=40)
    message = "Add a task\n\nKit-Item: item=a&status=planning"
    system.gitlab.commit(system.project, system.maintainer, "mine", build_task_files("a", "A"), message)
    system.drain_queue()
    assert MergeRequestClient(system, 1).status == "proposed"
    assert system.conversations == []


def test_console_and_sync_follow_issue_confidentiality(system):
    def set_confidential(is_confidential):
        system.clock.advance(minutes=2)
        system.api.put(f"/projects/{system.project.id}/issues/1", json={"confidential": is_confidential})
        system.run_sweep()

    system.commit_config('docs: "off", notes: "off"')
    stop_tasks_at_planning(system)
    push_and_drain(system, "mine", build_task_files("a", "A hole"))
    set_confidential(True)
    assert list_work_item_summaries(system)[0]["title"] == "(confidential)"
    push_and_drain(system, "mine", build_task_files("a", "A fixed hole"))
    assert system.project.issues[1].title == "A hole"

    set_confidential(False)
    assert list_work_item_summaries(system)[0]["title"] == "A fixed hole"
    assert system.project.issues[1].title == "A fixed hole"
