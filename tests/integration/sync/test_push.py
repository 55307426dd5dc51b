"""Syncing work item files to issues and merge requests, against the GitLab simulator."""

import asyncio
from dataclasses import replace

import pytest

from kit_core.errors import TransientError
from kit_core.text.markers import add_marker, parse_marker
from kit_sync import sync_branches
from tests.support.hosted_project import list_note_bodies, list_write_requests
from tests.support.sync_project import (
    CART_EPIC_PATH,
    SHOP_SPEC_PATH,
    SyncHarness,
    build_spec_files,
    build_task_files,
    build_task_path,
    build_work_item_source,
    filter_by_item_marker,
)


async def test_pushed_task_gets_an_issue_and_a_draft_merge_request_that_closes_it(sync_harness):
    report = await sync_harness.push_and_sync(
        "search", build_task_files("search", "Add search", "/close\n\nFind @all things.")
    )
    issue, merge_request = sync_harness.get_issue("search"), sync_harness.get_merge_request("search")
    assert issue.title == "Add search"
    assert issue.label_names == ["kit::task"]
    assert issue.state == "opened"
    assert merge_request.title == "Draft: Add search"
    assert merge_request.source_branch == "search"
    assert merge_request.label_names == ["kit::task", "status::planning"]
    assert parse_marker(merge_request.description)["path"] == build_task_path("search")
    assert [opened.iid for opened in report.opened_merge_requests] == [merge_request.iid]
    sync_harness.mark_ready_and_merge(merge_request)
    assert issue.state == "closed"
    await sync_harness.run_sync()
    assert await sync_harness.get_item_states() == {"search": "merged"}
    assert len(sync_harness.project.merge_requests) == 1


async def test_file_edit_keeps_the_draft_state_and_the_labels(sync_harness):
    await sync_harness.push_and_sync("spec", build_spec_files("A shop"))
    issue, merge_request = sync_harness.get_issue("shop"), sync_harness.get_merge_request("shop")
    assert merge_request.label_names == ["kit::spec", "status::review"]
    await sync_harness.push_and_sync("spec", build_spec_files("A better shop", "Sell more."))
    assert issue.title == "A better shop"
    assert merge_request.title == "Draft: A better shop"
    sync_harness.update_issuable(
        merge_request, title="My own title", add_labels="status::blocked", remove_labels="status::review"
    )
    await sync_harness.push_and_sync("spec", build_spec_files("A better shop", "Sell it all."))
    assert merge_request.title == "My own title"
    assert merge_request.label_names == ["kit::spec", "status::blocked"]
    for issuable in (issue, merge_request):
        assert "Sell it all." in issuable.description
        assert "Sell more" not in issuable.description
    assert list_note_bodies(issue) == list_note_bodies(merge_request) == []


async def test_change_of_encoding_or_line_endings_writes_nothing(sync_harness):
    source = build_work_item_source("Café", "Première ligne.\n\nSeconde.", id="cafe")
    await sync_harness.push_and_sync("main", {SHOP_SPEC_PATH: source})
    report = await sync_harness.push_and_sync("main", {SHOP_SPEC_PATH: "\ufeff\r\n" + source.replace("\n", "\r\n")})
    assert report.write_summaries == []


async def test_user_text_in_a_description_is_never_lost(sync_harness):
    await sync_harness.push_and_sync("main", build_spec_files("A shop", "First version."))
    issue = sync_harness.get_issue("shop")
    edited = issue.description.replace("First version.", "First version, with my remark.") + "\r\n\r\nMy own footnote."
    sync_harness.update_issuable(issue, description=edited)
    assert (await sync_harness.run_sync()).write_summaries == []
    await sync_harness.push_and_sync("main", {CART_EPIC_PATH: build_work_item_source("Cart", spec="shop")})
    assert "with my remark" in issue.description
    assert "0 of 1 epics" in issue.description

    sync_harness.push_files("main", build_spec_files("A shop", "Second version."))
    sync_harness.server.faults.lose_reply("POST", "/notes")
    with pytest.raises(TransientError):
        await sync_harness.run_sync()
    await sync_harness.run_sync()
    assert "Second version." in issue.description
    assert issue.description.endswith("My own footnote.")
    [saved] = list_note_bodies(issue)
    assert "First version, with my remark." in saved


async def test_concurrent_description_edit_is_kept(sync_harness):
    await sync_harness.push_and_sync("main", build_spec_files("A shop"))
    issue = sync_harness.get_issue("shop")
    sync_harness.server.faults.before(
        "GET", "info/refs", lambda: sync_harness.update_issuable(issue, description=issue.description + "\n\nLate.")
    )
    await sync_harness.push_and_sync("main", build_spec_files("A shop", "New."))
    assert "New." in issue.description
    assert issue.description.endswith("Late.")


async def test_moved_file_keeps_its_issue_and_deleted_file_closes_it(sync_harness):
    await sync_harness.push_and_sync("main", build_spec_files("A shop"))
    issue, moved = sync_harness.get_issue("shop"), ".slopkit/specs/store/SPEC.md"
    await sync_harness.push_and_sync("main", {SHOP_SPEC_PATH: None, moved: build_work_item_source("A shop", id="shop")})
    assert parse_marker(issue.description)["path"] == moved
    assert len(sync_harness.project.issues) == 1
    await sync_harness.push_and_sync("main", {moved: None})
    [note] = list_note_bodies(issue)
    assert issue.state == "closed"
    assert "is gone" in note
    await sync_harness.push_and_sync("main", build_spec_files("A shop"))
    assert sync_harness.get_issue("shop") == issue
    assert issue.state == "opened"


async def test_task_on_the_default_branch_gets_exactly_one_merge_request(sync_harness):
    await sync_harness.push_and_sync("main", build_task_files("search", "Add search"))
    merge_request = sync_harness.get_merge_request("search")
    assert merge_request.source_branch == "kit/search"
    assert len(merge_request.commits) == 1
    assert merge_request.diffs == []
    await sync_harness.push_and_sync("main", build_task_files("search", "Add search", "And filters."))
    assert "And filters." in merge_request.description
    sync_harness.push_files("kit/search", {"search.py": "pass\n"})
    sync_harness.mark_ready_and_merge(merge_request, should_remove_source_branch=True)
    await sync_harness.run_sync()
    await sync_harness.push_and_sync("main", build_task_files("search", "Add search", "A typo fixed."))
    await sync_harness.push_and_sync("typo", build_task_files("search", "Add search", "Another typo fixed."))
    assert len(sync_harness.project.merge_requests) == 1
    assert sync_harness.get_issue("search").state == "closed"


@pytest.mark.parametrize("change", [{"state_event": "close"}, {"labels": ""}, {"description": "Mine now."}])
async def test_user_change_to_a_merge_request_creates_no_duplicate(sync_harness, change):
    await sync_harness.push_and_sync("main", build_task_files("landed", "Landed"))
    await sync_harness.push_and_sync("mine", build_task_files("pushed", "Pushed"))
    merge_requests = list(sync_harness.project.merge_requests.values())
    for merge_request in merge_requests:
        sync_harness.update_issuable(merge_request, **change)
    labels = [merge_request.label_names for merge_request in merge_requests]
    sync_harness.push_files("mine", {"more.txt": "more"})
    await sync_harness.run_sync("main", "mine")
    assert list(sync_harness.project.merge_requests.values()) == merge_requests
    assert [merge_request.label_names for merge_request in merge_requests] == labels
    assert len(sync_harness.project.issues) == 2
    assert all(change.get("description", "") in merge_request.description for merge_request in merge_requests)


async def test_closing_a_merge_request_closes_its_issue_until_it_is_reopened(sync_harness):
    await sync_harness.push_and_sync("mine", build_task_files("a", "A"))
    issue, merge_request = sync_harness.get_issue("a"), sync_harness.get_merge_request("a")
    sync_harness.update_issuable(merge_request, state_event="close")
    await sync_harness.run_sync()
    assert issue.state == "closed"
    assert await sync_harness.get_item_states() == {"a": "closed"}
    assert "closed without merging" in list_note_bodies(issue)[0]
    sync_harness.update_issuable(merge_request, state_event="reopen")
    await sync_harness.run_sync("mine")
    assert issue.state == "opened"
    assert await sync_harness.get_item_states() == {"a": "open"}


async def test_deleting_an_unimplemented_task_closes_its_merge_request(sync_harness):
    await sync_harness.push_and_sync("main", build_task_files("a", "A"))
    await sync_harness.push_and_sync("main", {build_task_path("a"): None})
    assert sync_harness.get_issue("a").state == "closed"
    assert sync_harness.get_merge_request("a").state == "closed"


async def test_plan_on_one_branch_gets_one_merge_request_and_its_tasks_start_after_the_merge(sync_harness):
    files = {
        SHOP_SPEC_PATH: build_work_item_source("Shop"),
        CART_EPIC_PATH: build_work_item_source("Cart", spec="shop"),
        build_task_path("z-add", "cart"): build_work_item_source("Add"),
    }
    report = await sync_harness.push_and_sync(
        "plan", files | {build_task_path("a-pay", "cart"): build_work_item_source("Pay", blocked_by="z-add")}
    )
    assert [merge_request.labels for merge_request in report.opened_merge_requests] == [("kit::spec", "status::review")]
    spec, epic, add, pay = map(sync_harness.get_issue, ("shop", "cart", "z-add", "a-pay"))
    assert f"Part of #{epic.iid}+ · Blocked by #{add.iid}+" in pay.description
    sync_harness.mark_ready_and_merge(sync_harness.get_merge_request("shop"))
    report = await sync_harness.run_sync()
    assert sorted(opened.source_branch for opened in report.opened_merge_requests) == ["kit/a-pay", "kit/z-add"]

    for name, progress, state in (("z-add", "1 of 2", "opened"), ("a-pay", "2 of 2", "closed")):
        sync_harness.push_files(f"kit/{name}", {f"{name}.py": "pass\n"})
        sync_harness.mark_ready_and_merge(sync_harness.get_merge_request(name))
        await sync_harness.run_sync()
        assert f"{progress} tasks done" in epic.description
        assert f"- [x] #{add.iid}+" in epic.description
        assert epic.state == spec.state == state
    await sync_harness.push_and_sync("more", {build_task_path("refund", "cart"): build_work_item_source("Refund")})
    assert epic.state == spec.state == "opened"


async def test_unblocked_task_is_the_primary_item_of_its_branch(sync_harness):
    await sync_harness.push_and_sync(
        "two",
        {
            build_task_path("a"): build_work_item_source("A", blocked_by="b"),
            build_task_path("b"): build_work_item_source("B"),
        },
    )
    [merge_request] = sync_harness.project.merge_requests.values()
    assert parse_marker(merge_request.description)["item"] == "b"
    sync_harness.mark_ready_and_merge(sync_harness.get_merge_request("b"))
    await sync_harness.run_sync()
    assert await sync_harness.get_item_states() == {"a": "open", "b": "merged"}
    assert sync_harness.get_merge_request("a").source_branch == "kit/a"


async def test_existing_merge_request_is_linked_and_keeps_its_text(sync_harness):
    sync_harness.push_files("mine", build_task_files("a", "A"))
    merge_request = sync_harness.server.add_merge_request(
        sync_harness.project, sync_harness.maintainer, "mine", "My title", description="My words."
    )
    assert len((await sync_harness.run_sync("mine")).opened_merge_requests) == 1
    assert sync_harness.get_merge_request("a") == merge_request
    assert merge_request.title == "My title"
    assert merge_request.label_names == ["kit::task", "status::planning"]
    assert "My words." in merge_request.description
    assert f"Closes #{sync_harness.get_issue('a').iid}" in merge_request.description


async def test_only_the_owning_branch_updates_an_item(sync_harness):
    await sync_harness.push_and_sync("main", build_spec_files("Shop", "One."))
    report = await sync_harness.push_and_sync(
        "feature", {SHOP_SPEC_PATH: build_work_item_source("Shop", "In passing."), "app.py": "pass\n"}
    )
    assert report.write_summaries == []
    await sync_harness.push_and_sync("edit", build_spec_files("Shop", "Two."))
    report = await sync_harness.push_and_sync("main", build_spec_files("Shop", "Three."))
    assert report.write_summaries == []
    assert "Two." in sync_harness.get_issue("shop").description
    sync_harness.update_issuable(sync_harness.get_merge_request("shop"), state_event="close")
    await sync_harness.run_sync()
    assert "Three." in sync_harness.get_issue("shop").description
    assert sync_harness.get_issue("shop").state == "opened"


async def test_branch_created_from_another_does_not_claim_its_item(sync_harness):
    await sync_harness.push_and_sync("first", build_task_files("a", "A"))
    sync_harness.send_request("POST", "/repository/branches", branch="second", ref="first")
    await sync_harness.push_and_sync("second", build_task_files("b", "B", blocked_by="a"))
    assert sync_harness.get_merge_request("a").source_branch == "first"
    assert sync_harness.get_merge_request("b").source_branch == "second"
    report = await sync_harness.push_and_sync("third", build_task_files("other", "Other", id="A"))
    assert "duplicate id" in str(report.diagnostics_by_branch["third"][0])
    assert report.write_summaries == []


async def test_branch_that_merged_the_default_branch_claims_only_its_own_item(sync_harness):
    await sync_harness.push_and_sync("mine", build_task_files("a", "A"))
    await sync_harness.push_and_sync("main", build_spec_files("Shop", "One."))
    heads = await sync_harness.sync_context.repo.fetch_branches("main", "mine")
    merged = await sync_harness.sync_context.repo.merge_commits(heads["mine"], heads["main"], "Merge")
    await sync_harness.sync_context.repo.push_commit(merged.sha, "mine", expected=heads["mine"])
    sync_harness.push_files("main", build_spec_files("Shop", "Two."))
    report = await sync_harness.run_sync("main", "mine")
    assert list(report.index.trees.branches["mine"].changes) == [build_task_path("a")]
    assert "Two." in sync_harness.get_issue("shop").description


async def test_protected_branch_gets_no_merge_request(sync_harness):
    sync_harness.push_files("release", build_task_files("a", "A"))
    sync_harness.send_request("POST", "/protected_branches", name="release")
    assert (await sync_harness.run_sync("release")).write_summaries == []


async def test_invalid_file_blocks_only_its_own_branch(sync_harness):
    await sync_harness.push_and_sync("main", build_spec_files("Shop"))
    sync_harness.push_files("good", build_task_files("good", "Good"))
    sync_harness.push_files(
        "main",
        {
            SHOP_SPEC_PATH: None,
            build_task_path("fine"): build_work_item_source("Fine"),
            build_task_path("bad"): build_work_item_source("Bad", blocked_by="nothing"),
        },
    )
    report = await sync_harness.run_sync("main", "good")
    [diagnostic] = report.diagnostics_by_branch["main"]
    assert diagnostic.path == build_task_path("bad")
    assert diagnostic.line == 2
    assert {parse_marker(issue.description)["item"]: issue.state for issue in sync_harness.project.issues.values()} == {
        "shop": "opened",
        "good": "opened",
    }
    report = await sync_harness.push_and_sync("good", {".slopkit/config.ts": "export default { x: 1 }"})
    assert "config.ts" in str(report.diagnostics_by_branch)


async def test_marker_in_a_guest_issue_is_ignored(sync_harness):
    forged = add_marker("Mine.", {"item": "shop", "path": SHOP_SPEC_PATH})
    guest_issue = sync_harness.server.add_issue(sync_harness.project, sync_harness.guest, "Mine", description=forged)
    sync_harness.server.set_labels(guest_issue, sync_harness.maintainer, add=["kit::spec"])
    await sync_harness.push_and_sync("main", build_spec_files("Shop"))
    assert guest_issue.description == forged
    assert guest_issue.state == "opened"
    assert len(sync_harness.project.issues) == 2


async def test_issues_stay_linked_after_bot_replacement_and_label_removal(sync_harness):
    await sync_harness.push_and_sync(
        "main", {SHOP_SPEC_PATH: build_work_item_source("Shop"), build_task_path("a"): build_work_item_source("A")}
    )
    sync_harness.update_issuable(sync_harness.get_issue("a"), labels="")
    successor = sync_harness.server.add_user("successor", bot=True)
    sync_harness.project.members[successor] = 30
    sync_harness.server.delete_user(sync_harness.bot)
    sync_harness.hosted_project.gitlab = sync_harness.create_gitlab_client(successor.token)
    new_harness = await SyncHarness.create(sync_harness.hosted_project, sync_harness.sync_context.repo.path.parent)
    await new_harness.run_sync()
    assert len(sync_harness.project.issues) == 2
    assert sync_harness.get_issue("a").label_names == ["kit::task"]


@pytest.mark.parametrize("path", ["/issues", "git-receive-pack", "/merge_requests"])
async def test_lost_response_creates_no_duplicate(sync_harness, path):
    sync_harness.push_files("main", build_task_files("a", "A"))
    fault = sync_harness.server.faults.lose_reply("POST", f"{path}$", status=502)
    await asyncio.gather(sync_harness.run_sync(), return_exceptions=True)
    await sync_harness.run_sync()
    assert fault.hits == 1
    assert len(sync_harness.project.issues) == 1
    assert len(sync_harness.project.merge_requests) == 1
    assert len(sync_harness.get_merge_request("a").commits) == 1


async def test_concurrent_syncs_converge_on_one_open_issue(sync_harness):
    sync_harness.push_files("mine", build_task_files("a", "A"))
    hang = sync_harness.server.faults.hang("POST", "/issues")
    first_sync = asyncio.create_task(sync_branches(sync_harness.sync_context, ["mine"]))
    await asyncio.to_thread(hang.wait)
    await sync_branches(sync_harness.sync_context, ["mine"])
    hang.cancel()
    await first_sync
    await sync_harness.run_sync("mine")
    [open_issue] = [
        issue for issue in filter_by_item_marker(sync_harness.project.issues, "a") if issue.state == "opened"
    ]
    assert len(sync_harness.project.issues) == 2
    assert f"Closes #{open_issue.iid}" in sync_harness.get_merge_request("a").description


async def test_dry_run_reports_the_planned_writes(sync_harness):
    sync_harness.push_files("main", build_task_files("a", "A"))
    with sync_harness.record_requests() as requests:
        report = await sync_harness.run_sync(is_dry_run=True)
    assert report.write_summaries == ["open the issue for a", "open the merge request for a"]
    assert list_write_requests(requests) == []
    assert list(sync_harness.project.repository.branches) == ["main"]


async def test_tasks_beyond_the_split_limit_start_as_proposed(sync_harness):
    sync_harness.set_config(split_limit=2)
    report = await sync_harness.push_and_sync(
        "main", {build_task_path(name): build_work_item_source(name) for name in "abc"}
    )
    assert [merge_request.labels for merge_request in report.opened_merge_requests] == [
        ("kit::task", "status::proposed")
    ] * 3
    assert "splitLimit" in report.notices[0]


async def set_issues_enabled(sync_harness, is_enabled, *, should_reload=True):
    sync_harness.send_request("PUT", issues_enabled=is_enabled)
    if should_reload:
        project = await sync_harness.gitlab.find_project(sync_harness.project.id)
        sync_harness.sync_context = replace(sync_harness.sync_context, project=project)


@pytest.mark.parametrize("should_reload", [True, False], ids=["known", "stale project cache"])
async def test_project_without_issues_still_gets_merge_requests(sync_harness, should_reload):
    await set_issues_enabled(sync_harness, False, should_reload=should_reload)
    sync_harness.push_files(
        "main",
        {
            SHOP_SPEC_PATH: build_work_item_source("Shop"),
            build_task_path("a"): build_work_item_source("A"),
            build_task_path("b"): build_work_item_source("B", blocked_by="a"),
        },
    )
    report = await sync_harness.run_sync()
    assert [merge_request.source_branch for merge_request in report.opened_merge_requests] == ["kit/a", "kit/b"]
    assert "Closes" not in sync_harness.get_merge_request("a").description
    assert "Blocked by `a`" in sync_harness.get_merge_request("b").description


async def test_without_issues_an_unlabelled_closed_merge_request_is_not_reopened(sync_harness):
    await set_issues_enabled(sync_harness, False)
    await sync_harness.push_and_sync("main", build_task_files("a", "A"))
    sync_harness.update_issuable(sync_harness.get_merge_request("a"), labels="", state_event="close")
    assert (await sync_harness.run_sync()).write_summaries == []


async def test_issue_stays_linked_while_issues_are_disabled(sync_harness):
    await sync_harness.push_and_sync("mine", build_task_files("a", "A"))
    sync_harness.update_issuable(sync_harness.get_issue("a"), labels="")
    await set_issues_enabled(sync_harness, False)
    assert await sync_harness.api.list_issues() == []
    await sync_harness.run_sync("mine")
    await set_issues_enabled(sync_harness, True)
    await sync_harness.run_sync("mine")
    assert len(sync_harness.project.issues) == 1
    assert "Closes #1" in sync_harness.get_merge_request("a").description


async def test_confidential_issue_is_not_synced_until_it_is_visible_again(sync_harness):
    await sync_harness.push_and_sync("mine", build_task_files("a", "A"))
    issue, merge_request = sync_harness.get_issue("a"), sync_harness.get_merge_request("a")
    sync_harness.update_issuable(issue, confidential=True)
    report = await sync_harness.push_and_sync("mine", build_task_files("a", "New title", "New body."))
    assert report.write_summaries == []
    assert report.notices == ["a is not synced while its issue is confidential"]
    sync_harness.update_issuable(merge_request, description="Removed.")
    assert (await sync_harness.run_sync("mine")).write_summaries == []
    assert merge_request.description == "Removed."
    sync_harness.update_issuable(issue, confidential=False)
    await sync_harness.run_sync("mine")
    assert issue.title == "New title"
    assert "New body." in merge_request.description
    assert len(sync_harness.project.issues) == 1


@pytest.mark.parametrize("task_count", [5, pytest.param(490, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])])
async def test_edit_among_500_items_writes_only_to_that_item(sync_harness, task_count):
    files = {
        f".slopkit/plans/epics/e{index}/EPIC.md": build_work_item_source(f"Epic {index}", spec="shop")
        for index in range(499 - task_count)
    }
    files |= {
        build_task_path(f"t{index}", "e0"): build_work_item_source(f"Task {index}") for index in range(task_count)
    }
    await sync_harness.push_and_sync("main", files | build_spec_files("Shop"))
    assert len(sync_harness.project.issues) == 500
    sync_harness.push_files("main", {build_task_path("t3", "e0"): build_work_item_source("Task three", "Changed.")})
    git_request_count = len(sync_harness.server.git_requests)
    with sync_harness.record_requests() as requests:
        await sync_branches(sync_harness.sync_context, ["main"])
    assert list_write_requests(requests) == [
        f"PUT issues/{sync_harness.get_issue('t3').iid}",
        f"PUT merge_requests/{sync_harness.get_merge_request('t3').iid}",
    ]
    assert len(requests) <= 20
    assert len(sync_harness.server.git_requests) - git_request_count <= 8
