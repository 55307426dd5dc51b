"""Checks the GitLab adapter's assumptions against a real GitLab, with the bot's token. No model is used."""

import asyncio
import os
import secrets
from contextlib import closing

import pytest

from kit_core.git import PushRejectedError, Repository
from kit_core.gitlab.client import GitLabClient
from kit_core.gitlab.errors import AuthenticationError, ConflictError, PermissionDeniedError
from kit_core.settings import GitLabSettings
from kit_core.text.gitlab_text import MAX_NOTE_BYTES
from kit_core.text.markers import parse_marker
from tests.live.harness import DEVELOPER_ACCESS_LEVEL, wait_until

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]


def open_gitlab_client(token):
    return closing(GitLabClient(GitLabSettings(gitlab_url=os.environ["KIT_LIVE_GITLAB_URL"], gitlab_token=token)))


async def wait_for_field(live_project, path, name):
    """Return the field `name` of the resource at `path`, once GitLab has set it."""
    return await asyncio.to_thread(wait_until, lambda: live_project.get_json(path)[name], f"{name} of {path}")


async def list_user_notes(api, merge_request):
    return [note for note in await api.list_notes(merge_request.reference) if not note.system]


@pytest.fixture
def gitlab(live_project):
    with open_gitlab_client(os.environ["KIT_LIVE_BOT_TOKEN"]) as client:
        yield client


@pytest.fixture
def api(gitlab, live_project):
    return gitlab.get_project_api(live_project.id)


@pytest.fixture
async def repository(gitlab, live_project, tmp_path):
    remote = gitlab.build_git_remote(await gitlab.find_project(live_project.path))
    return await Repository.open_bare(tmp_path / "repository", remote)


@pytest.fixture
async def merge_request(live_project, api, repository):
    """A merge request that the bot opens immediately after its push, as a job does."""
    name = secrets.token_hex(4)
    branch = f"kit/é#{name}"
    sha = live_project.commit_files(f"draft-{name}", {f"{name}.txt": "one\ntwo\n"})
    await repository.fetch_branches(f"draft-{name}")
    await repository.push_commit(sha, branch, expected=None)
    created = await api.create_merge_request(branch, "main", "Draft: Work", "Text", ["first"], {"item": name})

    def has_diff():
        return (live_project.get_json(f"/merge_requests/{created.iid}")["diff_refs"] or {}).get("head_sha")

    await asyncio.to_thread(wait_until, has_diff, "the diff")
    return await api.get_merge_request(created.iid)


async def test_accounts_and_access_levels_are_read(gitlab, api, live_project):
    owner_id = live_project.http.get("/user").json()["id"]
    assert (await gitlab.get_current_user()).id == live_project.bot_id
    assert not await gitlab.is_bot(owner_id)
    assert await api.get_access_level(owner_id) >= 40
    assert await api.get_access_level(live_project.bot_id) == DEVELOPER_ACCESS_LEVEL, "the bot must be a Developer"


async def test_invalid_token_raises_authentication_error(live_project):
    with open_gitlab_client("not-a-token") as client, pytest.raises(AuthenticationError):
        await client.get_current_user()


async def test_merge_request_round_trips_with_label_events(api, merge_request, live_project):
    assert merge_request.draft
    assert not merge_request.is_from_fork
    assert merge_request.sha == merge_request.diff_refs.head_sha
    assert "item" in parse_marker(merge_request.description)
    updated = await api.update_merge_request(
        merge_request.iid, title="Work", add_labels=["second"], remove_labels=["first"]
    )
    assert not updated.draft
    assert updated.labels == ("second",)
    events = [
        (event.label, event.added, event.user.id) for event in await api.list_label_events(merge_request.reference)
    ]
    assert events[0] == ("first", True, live_project.bot_id)
    assert sorted(events[1:]) == [("first", False, live_project.bot_id), ("second", True, live_project.bot_id)]
    matches = await api.list_merge_requests(
        source_branch=merge_request.source_branch, updated_after=merge_request.created_at, labels=["second"]
    )
    assert [match.iid for match in matches] == [merge_request.iid]
    with pytest.raises(ConflictError):
        await api.create_merge_request(merge_request.source_branch, "main", "Again", "", [])


async def test_notes_keep_their_markers_and_run_no_quick_action(api, merge_request):
    reference, text = merge_request.reference, "/close\n\n```\n/label ~inside\n```\n/label ~outside"
    created_note = await api.add_note(reference, text, {"n": "1"})
    await api.edit_note(reference, created_note.id, f"/approve\n{text}", {"n": "2"})
    [stored_note] = await list_user_notes(api, merge_request)
    await api.add_note(reference, "é" * MAX_NOTE_BYTES, {"n": "3"}, discussion_id=stored_note.discussion_id)
    for _ in range(2):
        await api.award_emoji(reference, "eyes", created_note.id)
    updated = await api.update_merge_request(merge_request.iid, description=text)
    assert updated.state == "opened"
    assert updated.labels == ("first",)
    assert await api.list_approvers(merge_request.iid) == []
    notes = await list_user_notes(api, merge_request)
    assert [parse_marker(note.body) for note in notes] == [{"n": "2"}, {"n": "3"}]
    assert {note.discussion_id for note in notes} == {stored_note.discussion_id}


async def test_thread_is_positioned_on_its_line_and_can_be_resolved(api, merge_request):
    path = f"{parse_marker(merge_request.description)['item']}.txt"
    diff_note = await api.add_thread(merge_request, "On the diff.", {}, path=path, line=2)
    general_note = await api.add_thread(merge_request, "Outside the diff.", {}, path=path, line=99)
    assert (diff_note.path, diff_note.line) == (path, 2)
    assert general_note.path is None
    await api.resolve_thread(merge_request.iid, diff_note.discussion_id)
    assert [note.resolved for note in await list_user_notes(api, merge_request)] == [True, False]


async def test_bot_approves_revokes_and_requests_changes(api, live_project):
    sha = live_project.commit_files("user-branch", {"user.txt": "Text\n"})
    path = live_project.open_merge_request("user-branch", "A user's work")
    await asyncio.to_thread(wait_until, lambda: live_project.get_json(path)["sha"] == sha, "the head")
    iid = live_project.get_json(path)["iid"]
    with pytest.raises(ConflictError):
        await api.approve_merge_request(iid, "0" * 40)
    await api.approve_merge_request(iid, sha)
    with pytest.raises(PermissionDeniedError):
        await api.approve_merge_request(iid, sha)
    assert [user.id for user in await api.list_approvers(iid)] == [live_project.bot_id]
    for _ in range(2):
        await api.revoke_approval(iid)
    assert await api.list_approvers(iid) == []
    merge_request = await api.get_merge_request(iid)
    assert await api.request_changes(merge_request, live_project.path)
    assert "requested changes" in [note.body for note in await api.list_notes(merge_request.reference) if note.system]


async def test_commit_status_creates_the_head_pipeline(api, merge_request, live_project):
    sha, branch = merge_request.sha, merge_request.source_branch
    pipeline_id = await api.set_commit_status(sha, "kit/gate", "pending", ref=branch, url=merge_request.web_url)
    for state in ("pending", "success", "skipped"):
        await api.set_commit_status(sha, "kit/gate", state, ref=branch, pipeline_id=pipeline_id)
        assert [(job.name, job.status) for job in await api.list_commit_statuses(sha)] == [("kit/gate", state)]
    head_pipeline = await wait_for_field(live_project, f"/merge_requests/{merge_request.iid}", "head_pipeline")
    assert head_pipeline["id"] == pipeline_id


async def test_issues_are_created_and_closed(api):
    _, second_issue = [await api.create_issue(title, "/close", ["first"], {"item": title}) for title in "ab"]
    await api.update_issue(second_issue.iid, state_event="close")
    open_issues = await api.list_issues(state="opened", labels=["first"])
    assert [parse_marker(issue.description) for issue in open_issues] == [{"item": "a"}]


async def test_owner_can_update_the_default_branch_and_bot_cannot(api, merge_request, repository, live_project):
    default_branch = await api.get_branch("main")
    assert default_branch.protected
    assert not default_branch.can_push, "by GitLab's default, a Developer may not push to the default branch"
    with pytest.raises(PushRejectedError):
        await repository.push_commit(merge_request.sha, "main", expected=default_branch.sha)
    await api.update_merge_request(merge_request.iid, title="Work")
    with pytest.raises(PermissionDeniedError):
        await api.accept_merge_request(merge_request.iid, merge_request.sha)
    await asyncio.to_thread(live_project.merge_when_ready, f"/merge_requests/{merge_request.iid}")
    merged_sha = (await api.get_merge_request(merge_request.iid)).merged_sha
    assert merged_sha == (await repository.fetch_branches("main"))["main"]
    assert [match.iid for match in await api.list_commit_merge_requests(merged_sha)] == [merge_request.iid]
