"""`create_work_item` against the GitLab simulator."""

import asyncio

import pytest

from kit_core.domain.status import Status
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.text.markers import parse_marker
from kit_sync import WorkItemConflictError, create_work_item
from tests.support.hosted_project import list_write_requests
from tests.support.sync_project import (
    CART_EPIC_PATH,
    build_task_path,
    build_work_item_source,
)


def build_encoded_files(path, *args, **front_matter):
    return {path: build_work_item_source(*args, **front_matter).encode()}


def propose_task(sync_harness):
    return create_work_item(
        sync_harness.sync_context,
        build_encoded_files(build_task_path("a"), "A"),
        status=Status.PROPOSED,
        marker={"by": "agent"},
    )


def assert_proposed_once(sync_harness):
    merge_request = sync_harness.get_merge_request("a")
    assert len(sync_harness.project.issues) == 1
    assert len(sync_harness.project.merge_requests) == 1
    assert len(merge_request.commits) == 1
    assert merge_request.source_branch == "kit/a"
    assert merge_request.label_names == ["kit::task", "status::proposed"]
    assert parse_marker(merge_request.description)["by"] == "agent"
    assert "Closes #1" in merge_request.description


async def test_repeated_creation_writes_nothing(sync_harness):
    entry, report = await propose_task(sync_harness)
    assert entry.merge_request == report.opened_merge_requests[0]
    assert entry.issue.iid == 1
    assert entry.state == "open"
    with sync_harness.record_requests() as requests:
        repeated_entry, _ = await propose_task(sync_harness)
        await sync_harness.run_sync("main", "kit/a")
    assert repeated_entry.merge_request.iid == entry.merge_request.iid
    assert list_write_requests(requests) == []
    assert_proposed_once(sync_harness)


@pytest.mark.parametrize("fault", ["fail", "lose_reply"])
@pytest.mark.parametrize("path", ["/issues", "git-receive-pack", "/merge_requests"])
async def test_failure_at_any_write_creates_no_duplicate_even_with_a_sync_in_between(sync_harness, fault, path):
    injected_fault = getattr(sync_harness.server.faults, fault)("POST", f"{path}$", status=502)
    await asyncio.gather(propose_task(sync_harness), return_exceptions=True)
    await sync_harness.run_sync("main", "kit/a")
    await propose_task(sync_harness)
    assert injected_fault.hits == 1
    assert_proposed_once(sync_harness)
    assert sync_harness.get_issue("a").state == "opened"


async def test_sync_triggered_by_the_push_can_open_the_merge_request_first(sync_harness):
    hang = sync_harness.server.faults.hang("POST", "/merge_requests$")
    creation_task = asyncio.create_task(propose_task(sync_harness))
    await asyncio.to_thread(hang.wait)
    await sync_harness.run_sync("kit/a")
    hang.cancel()
    entry, _ = await creation_task
    assert entry.merge_request.iid == sync_harness.get_merge_request("a").iid
    assert_proposed_once(sync_harness)


async def test_invalid_item_or_duplicate_id_writes_nothing(sync_harness):
    await propose_task(sync_harness)
    with sync_harness.record_requests() as requests:
        with pytest.raises(InvalidFilesError, match="unknown blocker"):
            await create_work_item(
                sync_harness.sync_context, build_encoded_files(build_task_path("b"), "B", blocked_by="later")
            )
        with pytest.raises(WorkItemConflictError, match="belongs to"):
            await create_work_item(
                sync_harness.sync_context, build_encoded_files(build_task_path("a", "cart"), "Another A")
            )
    assert list_write_requests(requests) == []
    assert sorted(sync_harness.project.repository.branches) == ["kit/a", "main"]
    await create_work_item(
        sync_harness.sync_context,
        build_encoded_files(build_task_path("b"), "B", blocked_by="[a, later]"),
        known_ids=["later"],
    )
    assert "Blocked by #1+, `later`" in sync_harness.get_issue("b").description


async def test_update_is_committed_to_the_branch_and_rejected_after_the_merge(sync_harness):
    await propose_task(sync_harness)
    sync_harness.push_files("kit/a", {"a.py": "pass\n"})
    await create_work_item(
        sync_harness.sync_context, build_encoded_files(build_task_path("a"), "A", "More."), should_update=True
    )
    assert "More." in sync_harness.get_issue("a").description
    assert sync_harness.read_file("a.py", "kit/a")
    sync_harness.mark_ready_and_merge(sync_harness.get_merge_request("a"))
    assert (await propose_task(sync_harness))[0].state == "merged"
    with pytest.raises(WorkItemConflictError, match="was merged in !1"):
        await create_work_item(
            sync_harness.sync_context, build_encoded_files(build_task_path("a"), "A", "Even more."), should_update=True
        )


async def test_merged_epic_is_updated_in_a_new_merge_request(sync_harness):
    await create_work_item(sync_harness.sync_context, build_encoded_files(CART_EPIC_PATH, "Cart"))
    sync_harness.mark_ready_and_merge(
        sync_harness.get_merge_request("cart"), squash=True, should_remove_source_branch=False
    )
    entry, _ = await create_work_item(
        sync_harness.sync_context, build_encoded_files(CART_EPIC_PATH, "Cart", "Amended."), should_update=True
    )
    assert [merge_request.state for merge_request in entry.merge_requests] == ["merged", "opened"]
    assert len(sync_harness.project.merge_requests[2].commits) == 1
    assert "Amended." in sync_harness.get_issue("cart").description


async def test_guest_issue_can_be_converted_to_a_task(sync_harness):
    issue = sync_harness.server.add_issue(
        sync_harness.project, sync_harness.guest, "It crashes", description="On Mondays."
    )
    await create_work_item(
        sync_harness.sync_context,
        build_encoded_files(build_task_path("crash"), "Fix the crash", "On Mondays."),
        issue_iid=issue.iid,
    )
    assert sync_harness.get_issue("crash") == issue
    assert issue.title == "It crashes"
    assert issue.description.count("On Mondays.") == 1
    assert (await sync_harness.run_sync("main", "kit/crash")).write_summaries == []
    sync_harness.mark_ready_and_merge(sync_harness.get_merge_request("crash"))
    await sync_harness.run_sync()
    assert issue.state == "closed"
    assert len(sync_harness.project.issues) == 1
    assert issue.description.count("On Mondays.") == 1
