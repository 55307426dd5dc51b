"""The sync redacts credentials from its copies, and never changes the user's original text."""

import pytest

from kit_core.text import redaction
from kit_sync import WorkItemConflictError, create_work_item
from kit_sync.trees import get_notes_path
from tests.support.hosted_project import list_note_bodies
from tests.support.sync_project import build_task_files, build_task_path, build_work_item_source

PASSWORD = "Rk4wN8xT2qLv"
ASSIGNMENT = f"DB_PASSWORD={PASSWORD}"
NOTES_PATH = get_notes_path(build_task_path("a"))


def disable_detector(patch):
    """Simulate a version without credential detection."""
    patch.setattr(redaction, "find_credential_spans", lambda _: [])


async def test_credential_in_a_comment_is_redacted_and_reported_once(sync_harness):
    await sync_harness.push_and_sync("mine", build_task_files("a", "A"))
    issue = sync_harness.get_issue("a")
    comment = sync_harness.server.add_note(issue, sync_harness.maintainer, f"Run it with {ASSIGNMENT} set.")
    sync_harness.server.add_note(issue, sync_harness.guest, ASSIGNMENT)
    assert (await sync_harness.commit_item_notes("a")).head
    assert (await sync_harness.commit_item_notes("a")).head is None
    assert "> Run it with DB_PASSWORD=[redacted] set." in sync_harness.read_file(NOTES_PATH, "mine")
    [warning] = [body for body in list_note_bodies(issue) if "left out" in body]
    assert comment.web_url in warning
    assert PASSWORD in comment.body


async def test_only_the_credential_changes_in_an_existing_notes_file(sync_harness, monkeypatch):
    await sync_harness.push_and_sync(
        "mine", {build_task_path("a"): build_work_item_source("A"), NOTES_PATH: "By hand.\n"}
    )
    for body in ("Before.", ASSIGNMENT, "After."):
        sync_harness.server.add_note(sync_harness.get_issue("a"), sync_harness.maintainer, body)
    with monkeypatch.context() as patch:
        disable_detector(patch)
        await sync_harness.commit_item_notes("a")
    old_lines = sync_harness.read_file(NOTES_PATH, "mine").splitlines()
    await sync_harness.commit_item_notes("a")
    new_lines = sync_harness.read_file(NOTES_PATH, "mine").splitlines()
    changes = [new for old, new in zip(old_lines, new_lines, strict=True) if old != new]
    assert [line[:9] for line in changes] == ["<!-- note", "> DB_PASS"]
    assert PASSWORD not in sync_harness.read_file(NOTES_PATH, "mine")


@pytest.mark.parametrize("is_upgrade", [False, True])
async def test_issue_converted_to_a_task_keeps_its_title_and_description(sync_harness, monkeypatch, is_upgrade):
    title, description = f"Fails: {ASSIGNMENT}", f"Connect to mysql://shop:{PASSWORD}@db/shop first."
    issue = sync_harness.server.add_issue(sync_harness.project, sync_harness.maintainer, title, description=description)
    with monkeypatch.context() as patch:
        if is_upgrade:
            disable_detector(patch)
        await create_work_item(
            sync_harness.sync_context,
            {build_task_path("a"): build_work_item_source(title, description).encode()},
            issue_iid=issue.iid,
        )
    assert bool((await sync_harness.run_sync("kit/a")).write_summaries) == is_upgrade
    assert issue.title == title
    assert description in issue.description
    assert PASSWORD not in sync_harness.get_merge_request("a").title + sync_harness.get_merge_request("a").description
    assert (PASSWORD in sync_harness.read_file(build_task_path("a"), "kit/a")) == is_upgrade


async def test_redaction_keeps_the_front_matter_valid(sync_harness):
    data = f"---\ntitle: glpat-{PASSWORD * 2} leaked\nrisk: low\n---\nRevoke it.\n".encode()
    entry, report = await create_work_item(sync_harness.sync_context, {build_task_path("a"): data})
    assert entry.item.title == "[redacted] leaked"
    assert entry.item.risk == "low"
    assert len(report.notices) == 1
    _, report = await create_work_item(sync_harness.sync_context, {build_task_path("a"): data}, should_update=True)
    assert report.write_summaries == []


async def test_nothing_is_pushed_for_a_confidential_issue(sync_harness):
    issue = sync_harness.server.add_issue(sync_harness.project, sync_harness.maintainer, "A hole", confidential=True)
    with pytest.raises(WorkItemConflictError, match="confidential"):
        await create_work_item(
            sync_harness.sync_context,
            {build_task_path("a"): build_work_item_source("A hole").encode()},
            issue_iid=issue.iid,
        )
    assert list(sync_harness.project.repository.branches) == ["main"]
