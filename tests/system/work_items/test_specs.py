"""The path from a spec to merged tasks, in the order of their dependencies."""

from kit_simulator.model import call_tool, select_next_reply
from kit_simulator.sample import FILES, SPEC, SPEC_PATH, generate_reply
from tests.support.automation import commit_and_drain, list_failed_jobs, list_project_resources
from tests.support.work_item_jobs import NO_DOCS_FILES, build_task_source, index_merge_requests


def test_spec_becomes_merged_tasks_in_dependency_order_and_docs_merge_request(create_system):
    system = create_system(FILES)
    roles = ("scaffolder", "planner", "developer", "reviewer", "tester", "documenter")
    system.role_scripts = dict.fromkeys(roles, generate_reply)
    system.gitlab.commit(system.project, system.maintainer, "spec", {SPEC_PATH: SPEC})
    for expected_ids in (["checkout"], ["pricing", "receipts"], ["money", "shipping", "tax"], ["receipt"]):
        system.drain_queue()
        merge_requests = index_merge_requests(system, state="opened")
        approved_ids = [
            item_id
            for item_id, merge_request in merge_requests.items()
            if merge_request.status == "approved" and "kit::docs" not in merge_request.labels
        ]
        assert sorted(approved_ids) == expected_ids
        if "money" in expected_ids:
            assert "Waits for its blockers to be merged: `money`" in merge_requests["receipt"].status_note
        for item_id in expected_ids:
            merge_requests[item_id].merge()
    system.drain_queue()
    assert list_project_resources(system, "issues", state="opened") == []
    [docs_merge_request] = index_merge_requests(system, state="opened").values()
    assert docs_merge_request.labels == ["kit::docs", "status::approved"]
    assert docs_merge_request.approvers == ["agency"]
    assert list_failed_jobs(system) == []

    request_count, merge_request_count = len(system.conversations), len(list_project_resources(system))
    system.run_sweep()
    assert len(system.conversations) == request_count
    assert len(list_project_resources(system)) == merge_request_count


def test_user_spec_is_not_edited_without_mention(system):
    system.role_scripts["reviewer"] = lambda conversation: select_next_reply(
        conversation, call_tool("mr_set_status", status="changes-requested", summary="Vague.")
    )
    system.gitlab.commit(system.project, system.maintainer, "spec", {SPEC_PATH: SPEC})
    system.drain_queue()
    [merge_request] = index_merge_requests(system).values()
    assert merge_request.status == "changes-requested"
    assert system.list_turns("scaffolder") == []

    del system.role_scripts["reviewer"]
    merge_request.push_files({SPEC_PATH: SPEC + "\nMore detail.\n"})
    system.drain_queue()
    assert merge_request.status == "approved"


def test_blocker_closed_without_merge_is_reported(create_system):
    system = create_system(NO_DOCS_FILES)
    files = {
        ".slopkit/plans/tasks/first/TASK.md": build_task_source(),
        ".slopkit/plans/tasks/second/TASK.md": build_task_source(blocked_by="first"),
    }
    commit_and_drain(system, files)
    merge_requests = index_merge_requests(system)
    merge_requests["first"].update(state_event="close")
    system.drain_queue()
    assert "closed without merging" in merge_requests["second"].bot_notes[-1]
    assert merge_requests["second"].status == "developing"
