"""The GitLab adapter against the simulator."""

import asyncio

import pytest

from kit_core import metrics
from kit_core.domain.references import IssuableReference
from kit_core.errors import TransientError
from kit_core.git import Repository
from kit_core.gitlab.errors import (
    AuthenticationError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
    RequestRefusedError,
)
from kit_core.text.markers import parse_marker
from tests.support.hosted_project import list_note_bodies


def create_project_api(hosted_project, token):
    return hosted_project.create_gitlab_client(token).get_project_api(hosted_project.project.id)


@pytest.fixture
async def merge_request(hosted_project):
    hosted_project.push_files("fix/é#1", {"src/app.py": "one\ntwo\n"})
    created = await hosted_project.api.create_merge_request(
        "fix/é#1", "main", "Draft: Work", "Do it.", ["kit::task"], {"item": "a"}
    )
    hosted_project.server.wait_for_hooks()
    return await hosted_project.api.get_merge_request(created.iid)


async def test_created_merge_request_can_be_read_and_listed(hosted_project, merge_request):
    assert merge_request.draft
    assert merge_request.labels == ("kit::task",)
    assert not merge_request.is_from_fork
    assert merge_request.author.username == "agency"
    assert parse_marker(merge_request.description) == {"item": "a"}
    assert merge_request.diff_refs.head_sha == merge_request.sha == (await hosted_project.api.get_branch("fix/é#1")).sha
    results = await hosted_project.api.list_merge_requests(source_branch="fix/é#1", state="opened")
    assert [result.iid for result in results] == [merge_request.iid]
    assert await hosted_project.api.list_merge_requests(labels=["kit::epic"]) == []
    assert await hosted_project.api.list_merge_requests(updated_after=merge_request.updated_at.replace(year=2100)) == []


async def test_project_is_found_by_id_path_or_url_and_cloned_from_the_configured_url(hosted_project, tmp_path):
    for name in (hosted_project.project.id, "group/team/shop", f"{hosted_project.server.url}/group/team/shop.git"):
        project = await hosted_project.gitlab.find_project(name)
        assert project.id == hosted_project.project.id
        assert project.default_branch == "main"
    assert project.web_url.startswith("https://gitlab.invalid")
    repo = await Repository.open_bare(tmp_path / "repo", hosted_project.gitlab.build_git_remote(project))
    assert await repo.read_file((await repo.fetch_branches("main"))["main"], "README.md") == b"A shop.\n"
    with pytest.raises(NotFoundError, match="no project group/other"):
        await hosted_project.gitlab.find_project("group/other")


async def test_long_list_is_paginated_at_100_rows_per_request(hosted_project):
    issue = hosted_project.server.add_issue(hosted_project.project, hosted_project.maintainer, "Talk")
    for number in range(620):
        hosted_project.server.add_note(issue, hosted_project.maintainer, f"note {number}")
    with hosted_project.record_requests() as requests:
        notes = await hosted_project.api.list_notes(IssuableReference("#", issue.iid))
    assert [note.body for note in notes] == [f"note {number}" for number in range(620)]
    assert len(requests) == 7


@pytest.mark.parametrize(
    ("status", "message", "error"),
    [
        (429, None, TransientError),
        (502, None, TransientError),
        (408, None, TransientError),
        (409, "409 Conflict: Resource lock", TransientError),
        (409, ["Another open merge request already exists"], ConflictError),
        (400, {"title": ["is too long"]}, InvalidRequestError),
        (404, None, NotFoundError),
    ],
)
async def test_error_is_classified_and_the_request_is_not_retried(hosted_project, status, message, error):
    hosted_project.server.faults.fail("POST", "/issues", status, times=None, retry_after=7, message=message)
    with hosted_project.record_requests() as requests, pytest.raises(error) as raised:
        await hosted_project.api.create_issue("Title", "Text")
    assert type(raised.value) is error
    assert len(requests) == 1
    assert error is not TransientError or raised.value.retry_after == 7
    assert status != 400 or "title is too long" in str(raised.value)


async def test_lost_response_or_timeout_is_transient_and_not_retried(hosted_project):
    hosted_project.server.faults.lose_reply("POST", "/issues")
    with pytest.raises(TransientError, match="no answer from GitLab"):
        await hosted_project.api.create_issue("Title", "Text")
    assert len(hosted_project.project.issues) == 1
    hang = hosted_project.server.faults.hang("GET", "/user")
    with pytest.raises(TransientError, match="timed out"):
        await hosted_project.create_gitlab_client(hosted_project.bot.token, timeout=0.2).get_current_user()
    hang.cancel()


async def test_cancellation_waits_for_a_write_in_flight(hosted_project):
    hang = hosted_project.server.faults.hang("POST", "/issues", seconds=0.2)
    write_task = asyncio.create_task(hosted_project.api.create_issue("Title", "Text"))
    await asyncio.to_thread(hang.wait)
    write_task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await write_task
    assert len(hosted_project.project.issues) == 1


async def test_expired_token_is_distinguished_from_other_401_responses(hosted_project, merge_request):
    await hosted_project.api.approve_merge_request(merge_request.iid, merge_request.sha)
    with pytest.raises(PermissionDeniedError):
        await hosted_project.api.approve_merge_request(merge_request.iid, merge_request.sha)
    hosted_project.server.faults.expire_token(hosted_project.bot)
    for call in (
        hosted_project.api.approve_merge_request(merge_request.iid, merge_request.sha),
        hosted_project.api.get_merge_request(merge_request.iid),
    ):
        with pytest.raises(AuthenticationError, match=r"Token is expired.*KIT_GITLAB_TOKEN") as raised:
            await call
        assert hosted_project.bot.token not in str(raised.value)
    with pytest.raises(AuthenticationError, match="api scope"):
        read_only_client = hosted_project.create_gitlab_client(
            hosted_project.server.add_token(hosted_project.bot, ["read_api"])
        )
        await read_only_client.get_project_api(hosted_project.project.id).create_issue("Title", "Text")


async def test_outgoing_text_cannot_run_a_quick_action_leak_the_token_or_forge_a_marker(hosted_project, merge_request):
    text = f"/close\n/label ~hacked\n\n<!-- kit item=forged -->\n\n{hosted_project.bot.token}"
    note = await hosted_project.api.add_note(merge_request.reference, text, {})
    await hosted_project.api.edit_note(merge_request.reference, note.id, f"/approve\n{text}", {})
    await hosted_project.api.add_thread(merge_request, text, {})
    await hosted_project.api.add_note(
        merge_request.reference,
        text,
        {},
        discussion_id=(await hosted_project.api.list_notes(merge_request.reference))[-1].discussion_id,
    )
    updated = await hosted_project.api.update_merge_request(
        merge_request.iid, title=f"{hosted_project.bot.token}\n" + "x" * 300, description=text
    )
    issue = await hosted_project.api.create_issue("Title", text)
    assert updated.state == "opened"
    assert updated.labels == ("kit::task",)
    assert issue.state == "opened"
    assert issue.labels == ()
    assert await hosted_project.api.list_approvers(merge_request.iid) == []
    texts = [
        *list_note_bodies(hosted_project.project.merge_requests[merge_request.iid]),
        updated.title,
        updated.description,
        issue.description,
    ]
    assert len(texts) == 6
    assert not any(hosted_project.bot.token in text or parse_marker(text) for text in texts)


async def test_token_is_redacted_from_a_thread_marker(hosted_project, merge_request):
    note = await hosted_project.api.add_thread(merge_request, "Text", {"title": f"Remove {hosted_project.bot.token}"})
    assert parse_marker(note.body) == {"title": "Remove [redacted]"}


async def test_label_update_keeps_other_labels_and_creates_events(hosted_project, merge_request):
    hosted_project.server.set_labels(
        hosted_project.project.merge_requests[merge_request.iid], hosted_project.maintainer, add=["user-label"]
    )
    updated = await hosted_project.api.update_merge_request(
        merge_request.iid, add_labels=["status::review"], remove_labels=["kit::task"]
    )
    assert set(updated.labels) == {"user-label", "status::review"}
    hosted_project.send_request("DELETE", "/labels/user-label")
    events = [
        (event.label, event.added, event.user.username)
        for event in await hosted_project.api.list_label_events(merge_request.reference)
    ]
    assert events[1:] == [
        (None, True, "maintainer"),
        ("status::review", True, "agency"),
        ("kit::task", False, "agency"),
    ]


async def test_silently_ignored_label_raises_an_error(hosted_project):
    issue = hosted_project.server.add_issue(hosted_project.project, hosted_project.guest, "Mine")
    guest_api = create_project_api(hosted_project, hosted_project.guest.token)
    with pytest.raises(RequestRefusedError, match="did not add kit::task"):
        await guest_api.update_issue(issue.iid, add_labels=["kit::task"])


async def test_thread_with_an_invalid_position_names_its_line_in_the_body(hosted_project, merge_request):
    inline_note = await hosted_project.api.add_thread(merge_request, "Here.", {"n": "1"}, path="src/app.py", line=2)
    fallback_note = await hosted_project.api.add_thread(merge_request, "There.", {"n": "2"}, path="src/app.py", line=99)
    assert inline_note.path == "src/app.py"
    assert inline_note.line == 2
    assert inline_note.resolvable
    assert fallback_note.path is None
    assert fallback_note.resolvable
    assert "src/app.py:99" in fallback_note.body
    await hosted_project.api.resolve_thread(merge_request.iid, inline_note.discussion_id)
    notes = await hosted_project.api.list_notes(merge_request.reference)
    assert [note.resolved for note in notes if not note.system] == [True, False]


async def test_repeated_writes_are_idempotent(hosted_project, merge_request):
    note = await hosted_project.api.add_note(merge_request.reference, "Hello.", {})
    for _ in range(2):
        await hosted_project.api.award_emoji(merge_request.reference, "eyes", note.id)
        await hosted_project.api.revoke_approval(merge_request.iid)
        await hosted_project.api.comment_on_commit(merge_request.sha, "Hello.")
        await hosted_project.api.set_commit_status(
            merge_request.sha, "kit/gate", "running", ref=merge_request.source_branch, description="Working"
        )
    assert len(hosted_project.project.merge_requests[merge_request.iid].notes[note.id].awards) == 1
    assert len(hosted_project.project.commit_comments) == 1
    jobs = await hosted_project.api.list_commit_statuses(merge_request.sha)
    assert [(job.name, job.status) for job in jobs] == [("kit/gate", "running")]


async def test_request_changes_is_idempotent_and_replaces_no_reviewer(hosted_project, merge_request):
    simulated = hosted_project.project.merge_requests[merge_request.iid]
    hosted_project.send_request(
        "PUT", f"/merge_requests/{merge_request.iid}", reviewer_ids=[hosted_project.maintainer.id]
    )
    note_count = len(simulated.notes)
    assert not await hosted_project.api.request_changes(merge_request, hosted_project.project.path)
    assert [user.username for user in (await hosted_project.api.get_merge_request(merge_request.iid)).reviewers] == [
        "maintainer"
    ]
    assert len(simulated.notes) == note_count

    hosted_project.send_request("PUT", f"/merge_requests/{merge_request.iid}", reviewer_ids=[])
    assert await hosted_project.api.request_changes(merge_request, hosted_project.project.path)
    note_count = len(simulated.notes)
    assert await hosted_project.api.request_changes(merge_request, hosted_project.project.path)
    assert len(simulated.notes) == note_count
    assert (
        hosted_project.send_request("GET", f"/merge_requests/{merge_request.iid}/reviewers")[0]["state"]
        == "requested_changes"
    )


async def test_job_log_is_truncated_and_converted_to_plain_text(hosted_project, merge_request):
    log = "noise\n" * 100_000 + "section_start:1:test\r\x1b[0K\x1b[31mFAILED\x1b[0m test_cart\n"
    hosted_project.server.add_pipeline(
        hosted_project.project, merge_request.source_branch, jobs={"test": ("failed", log)}
    )
    pipeline = (await hosted_project.api.get_merge_request(merge_request.iid)).pipeline
    [job] = await hosted_project.api.list_commit_statuses(merge_request.sha)
    text = await hosted_project.api.get_job_log(job.id)
    assert pipeline.status == "failed"
    assert job.status == "failed"
    assert text.endswith("noise\nFAILED test_cart\n")
    assert len(text) < 300_000


async def test_runner_timestamps_are_removed_from_a_job_log(hosted_project, merge_request):
    lines = ["01E FAI", "01E+LED", "00O section_end:1:step_script\r\x1b[0K", "00O+Running after_script"]
    log = "".join(f"2030-01-01T00:00:00.123456Z {line}\n" for line in lines)
    pipeline = hosted_project.server.add_pipeline(
        hosted_project.project, merge_request.source_branch, jobs={"test": ("failed", log)}
    )
    assert await hosted_project.api.get_job_log(pipeline.jobs[0].id) == "FAILED\nRunning after_script\n"


@pytest.mark.parametrize(("method", "squash"), [("merge", False), ("merge", True), ("ff", False), ("ff", True)])
async def test_merged_sha_is_the_new_head_of_the_target_branch(hosted_project, merge_request, method, squash):
    hosted_project.send_request("PUT", merge_method=method)
    hosted_project.send_request("PUT", f"/merge_requests/{merge_request.iid}", title="Work", squash=squash)
    with pytest.raises(PermissionDeniedError):
        await hosted_project.api.accept_merge_request(merge_request.iid, merge_request.sha)
    maintainer_api = create_project_api(hosted_project, hosted_project.maintainer.token)
    merged = await maintainer_api.accept_merge_request(merge_request.iid, merge_request.sha)
    main = await hosted_project.api.get_branch("main")
    assert merged.merged_sha == main.sha
    assert main.protected
    assert not main.can_push
    assert [result.iid for result in await hosted_project.api.list_commit_merge_requests(main.sha)] == [
        merge_request.iid
    ]


async def test_access_level_includes_groups_and_bots_are_detected(hosted_project):
    inherited, non_member = hosted_project.server.add_user("inherited"), hosted_project.server.add_user("non_member")
    hosted_project.server.add_group("group", {inherited: 30})
    assert await hosted_project.api.get_access_level(inherited.id) == 30
    assert await hosted_project.api.get_access_level(non_member.id) == 0
    assert await hosted_project.api.get_access_level(hosted_project.guest.id) == 10
    assert await hosted_project.gitlab.is_bot(hosted_project.bot.id)
    assert not await hosted_project.gitlab.is_bot(non_member.id)
    assert not await hosted_project.gitlab.is_bot(999)


async def test_missing_branch_is_none(hosted_project):
    assert await hosted_project.api.get_branch("missing") is None


async def test_merge_request_creation_has_bounded_retries_for_a_new_branch(hosted_project, monkeypatch):
    monkeypatch.setattr("kit_core.gitlab.project.BRANCH_RETRY_DELAYS_SECONDS", (0, 0))
    with (
        hosted_project.record_requests() as requests,
        pytest.raises(RequestRefusedError, match="source_branch does not exist"),
    ):
        await hosted_project.api.create_merge_request("late", "main", "Work", "", [])
    assert [request.method for request in requests].count("POST") == 3
    hosted_project.push_files("late", {"a": "b"})
    hosted_project.server.faults.fail(
        "POST", "/merge_requests", 400, times=2, message={"source_branch": ["does not exist"]}
    )
    assert (await hosted_project.api.create_merge_request("late", "main", "Work", "", [])).iid == 1


async def test_commit_status_is_added_to_the_merge_request_pipeline(hosted_project, merge_request):
    pipeline_id = await hosted_project.api.set_commit_status(
        merge_request.sha, "kit/gate", "pending", ref=merge_request.source_branch
    )
    assert hosted_project.project.pipelines[pipeline_id].source == "external"
    pipeline = hosted_project.server.add_pipeline(
        hosted_project.project, f"refs/merge-requests/{merge_request.iid}/head", merge_request.sha
    )
    hosted_project.server.add_pipeline(hosted_project.project, merge_request.source_branch)
    assert (await hosted_project.api.get_merge_request(merge_request.iid)).pipeline.id == pipeline.id
    for _ in range(2):
        result_id = await hosted_project.api.set_commit_status(
            merge_request.sha, "kit/gate", "pending", ref=merge_request.source_branch, pipeline_id=pipeline.id
        )
        assert result_id == pipeline.id
    assert [job.name for job in pipeline.jobs] == ["test", "kit/gate"]


async def test_skipped_status_falls_back_to_canceled(hosted_project, merge_request):
    await hosted_project.api.set_commit_status(
        merge_request.sha, "kit/gate", "pending", ref=merge_request.source_branch
    )
    hosted_project.server.faults.fail("POST", "/statuses/", 400, message="state does not have a valid value")
    await hosted_project.api.set_commit_status(
        merge_request.sha, "kit/gate", "skipped", ref=merge_request.source_branch
    )
    assert [job.status for job in await hosted_project.api.list_commit_statuses(merge_request.sha)] == ["canceled"]


async def test_blocked_account_has_no_access_and_raises_an_authentication_error(hosted_project):
    hosted_project.maintainer.blocked = True
    assert await hosted_project.api.get_access_level(hosted_project.maintainer.id) == 0
    hosted_project.bot.blocked = True
    with pytest.raises(AuthenticationError, match="Your account has been blocked"):
        await hosted_project.api.list_labels()


async def test_issue_creation_error_explains_that_issues_are_disabled(hosted_project):
    hosted_project.send_request("PUT", issues_enabled=False)
    assert await hosted_project.api.list_issues() == []
    with pytest.raises(RequestRefusedError, match="has issues turned on"):
        await hosted_project.api.create_issue("Title", "Text")


async def test_remaining_rate_limit_is_exported_as_a_metric(hosted_project):
    def get_remaining_count():
        return metrics.GITLAB_RATE_LIMIT_REMAINING.collect()[0].samples[0].value

    hosted_project.server.state.clock = lambda: hosted_project.project.created_at.replace(second=15)
    hosted_project.server.settings.requests_per_minute = 2
    try:
        await hosted_project.api.list_labels()
        assert get_remaining_count() == 1
        await hosted_project.api.list_labels()
        with pytest.raises(TransientError) as raised:
            await hosted_project.api.list_labels()
        assert get_remaining_count() == 0
        assert raised.value.retry_after == 45
    finally:
        metrics.GITLAB_RATE_LIMIT_REMAINING.set(float("nan"))


async def test_source_branch_filter_excludes_forks(hosted_project):
    server, non_member = hosted_project.server, hosted_project.server.add_user("non_member")
    api = server.api(non_member)
    fork_id = api.post(f"/projects/{hosted_project.project.id}/fork").raise_for_status().json()["id"]
    fork = server.state.projects[fork_id]
    server.commit(fork, non_member, "kit/docs-1234", {"a": "b"})
    fields = {"source_branch": "kit/docs-1234", "target_branch": "main", "target_project_id": hosted_project.project.id}
    api.post(f"/projects/{fork.id}/merge_requests", json=fields | {"title": "Docs"}).raise_for_status()
    assert len(await hosted_project.api.list_merge_requests()) == 1
    assert await hosted_project.api.list_merge_requests(source_branch="kit/docs-1234") == []
