"""Tests of the simulator's merge requests: labels, reviews, discussions, quick actions and merging."""

import pytest

MR_PATH = "merge_requests/1"
REQUEST_CHANGES_MUTATION = """mutation($path: ID!, $iid: String!) {
  mergeRequestRequestChanges(input: {projectPath: $path, iid: $iid}) { errors }
}"""


def request_changes(gitlab_simulator, simulated_project, client):
    """Request changes through GraphQL as the user of `client`, and return the mutation's errors."""
    parameters = {"query": REQUEST_CHANGES_MUTATION, "variables": {"path": simulated_project.project.path, "iid": "1"}}
    response = client.post(f"{gitlab_simulator.url}/api/graphql", json=parameters)
    return response.json()["data"]["mergeRequestRequestChanges"]["errors"]


def list_note_bodies(simulated_project):
    return [note["body"] for note in simulated_project.maintainer.get(f"{MR_PATH}/notes?sort=asc").json()]


def test_a_second_merge_request_for_the_branches_is_a_conflict(simulated_project):
    simulated_project.open_merge_request()
    parameters = {"source_branch": "feature", "target_branch": "main", "title": "Again"}
    response = simulated_project.bot.post("merge_requests", json=parameters)
    assert response.status_code == 409
    assert response.json()["message"] == ["Another open merge request already exists for this source branch: !1"]
    assert simulated_project.bot.post("merge_requests", json=parameters | {"source_branch": "main"}).status_code == 422
    assert simulated_project.guest.post("merge_requests", json=parameters).status_code == 403


@pytest.mark.parametrize(("premium", "expected_labels"), [(False, ["status::a", "status::b"]), (True, ["status::b"])])
def test_scoped_labels_exclude_each_other_only_on_premium(
    gitlab_simulator, simulated_project, premium, expected_labels
):
    gitlab_simulator.settings.premium = premium
    simulated_project.open_merge_request(labels="status::a")
    assert simulated_project.bot.put(MR_PATH, json={"add_labels": "status::b"}).json()["labels"] == expected_labels


def test_label_events_are_paginated_oldest_first_and_remain_after_label_deletion(simulated_project):
    simulated_project.open_merge_request(labels="l0")
    for index in range(10):
        simulated_project.bot.put(MR_PATH, data={"add_labels": f"l{index + 1}", "remove_labels": f"l{index}"})
    simulated_project.maintainer.delete("labels/l1")

    first_page = simulated_project.bot.get(f"{MR_PATH}/resource_label_events")
    events = [(event["action"], event["label"] and event["label"]["name"]) for event in first_page.json()]
    assert events[:4] == [("add", "l0"), ("add", None), ("remove", "l0"), ("add", "l2")]
    assert len(events) == 20
    assert first_page.headers["X-Total"] == "21"
    assert first_page.headers["X-Next-Page"] == "2"
    assert len(simulated_project.bot.get(first_page.links["next"]["url"]).json()) == 1


def test_an_author_without_access_gets_200_and_no_labels(simulated_project):
    simulated_project.guest.post("issues", json={"title": "Broken"})
    edited = simulated_project.guest.put("issues/1", json={"add_labels": "x", "title": "Renamed"})
    assert edited.status_code == 200
    assert edited.json()["labels"] == []
    assert edited.json()["title"] == "Renamed"


def test_approval_endpoints_return_gitlabs_error_statuses(simulated_project):
    sha = simulated_project.open_merge_request()["sha"]
    assert simulated_project.bot.post(f"{MR_PATH}/unapprove").status_code == 404
    assert simulated_project.bot.post(f"{MR_PATH}/approve", json={"sha": "1" * 40}).status_code == 409
    assert simulated_project.bot.post(f"{MR_PATH}/approve", json={"sha": sha}).status_code == 201
    assert simulated_project.bot.post(f"{MR_PATH}/approve").status_code == 401
    assert simulated_project.guest.post(f"{MR_PATH}/approve").status_code == 401
    simulated_project.commit_files("feature", {"more": "x"})
    approvals = simulated_project.bot.get(f"{MR_PATH}/approvals").json()["approved_by"]
    assert [approval["user"]["username"] for approval in approvals] == ["bot"]
    assert list_note_bodies(simulated_project)[0] == "approved this merge request"


def test_premium_can_forbid_the_authors_approval(gitlab_simulator, simulated_project):
    gitlab_simulator.settings.premium = True
    simulated_project.open_merge_request(client=simulated_project.bot)
    simulated_project.maintainer.post("approvals", json={"merge_requests_author_approval": False})
    assert simulated_project.bot.post(f"{MR_PATH}/approve").status_code == 401
    assert simulated_project.maintainer.post(f"{MR_PATH}/approve").status_code == 201


def test_an_author_requests_changes_only_from_the_one_reviewer_slot(gitlab_simulator, simulated_project):
    simulated_project.open_merge_request(client=simulated_project.bot)
    simulated_project.bot.post(f"{MR_PATH}/approve")
    assert request_changes(gitlab_simulator, simulated_project, simulated_project.bot) == ["Reviewer not found"]
    assert list_note_bodies(simulated_project)[-1] == "requested changes"

    simulated_project.bot.put(
        MR_PATH, json={"reviewer_ids": [simulated_project.users.bot.id, simulated_project.users.maintainer.id]}
    )
    assert request_changes(gitlab_simulator, simulated_project, simulated_project.bot) == []
    assert request_changes(gitlab_simulator, simulated_project, simulated_project.maintainer) == ["Reviewer not found"]
    [reviewer] = simulated_project.bot.get(f"{MR_PATH}/reviewers").json()
    assert reviewer["user"]["username"] == "bot"
    assert reviewer["state"] == "requested_changes"
    assert simulated_project.bot.get(f"{MR_PATH}/approvals").json()["approved_by"] == []


@pytest.mark.parametrize(("version", "expected_states"), [("19.1.0", []), ("19.3.0", ["requested_changes"])])
def test_bulk_publish_creates_threads_and_newer_versions_set_the_reviewer_state(
    gitlab_simulator, simulated_project, version, expected_states
):
    gitlab_simulator.settings.version = version
    simulated_project.open_merge_request(client=simulated_project.bot)
    for text in ("First", "Second"):
        simulated_project.maintainer.post(f"{MR_PATH}/draft_notes", json={"note": text})
    assert simulated_project.bot.get(f"{MR_PATH}/draft_notes").json() == []
    simulated_project.maintainer.post(
        f"{MR_PATH}/draft_notes/bulk_publish", json={"reviewer_state": "requested_changes"}
    )
    note_events = simulated_project.consume_events("note")
    assert [event["object_attributes"]["note"] for event in note_events] == ["First", "Second"]
    assert [row["state"] for row in simulated_project.bot.get(f"{MR_PATH}/reviewers").json()] == expected_states


def test_quick_actions_run_and_are_removed_from_the_text(simulated_project):
    simulated_project.open_merge_request(title="Draft: A feature", labels="old", description="Text\n\n/assign me\n")
    simulated_project.maintainer.post("labels", json={"name": "two words", "color": "#123456"})
    note = simulated_project.bot.post(
        f"{MR_PATH}/notes", json={"body": 'Done\r\n/READY\r\n/relabel ~"two words"\r\n/usr/bin\r\n/approve'}
    )
    assert note.json()["body"] == "Done\n/usr/bin"
    mr = simulated_project.get_merge_request()
    assert mr["draft"] is False
    assert mr["labels"] == ["two words"]
    assert mr["description"] == "Text"
    assert mr["assignee"]["username"] == "maintainer"
    assert simulated_project.bot.get(f"{MR_PATH}/approvals").json()["user_has_approved"]

    assert simulated_project.guest.post(f"{MR_PATH}/notes", json={"body": "/close"}).status_code == 400
    assert simulated_project.maintainer.post(f"{MR_PATH}/notes", json={"body": "/merge"}).status_code == 400
    assert simulated_project.bot.post(f"{MR_PATH}/notes", json={"body": "/close"}).status_code == 202
    assert simulated_project.get_merge_request()["state"] == "closed"
    assert simulated_project.get_merge_request()["user_notes_count"] == 1


@pytest.mark.parametrize(
    "body", ["```\n/close\n```", "> a\n/close", "- a\n/close", "\\/close", " /close", "<div>\n/close"]
)
def test_a_command_outside_a_plain_paragraph_is_text(simulated_project, body):
    simulated_project.maintainer.post("issues", json={"title": "Open"})
    assert simulated_project.maintainer.post("issues/1/notes", json={"body": body}).json()["body"] == body
    assert simulated_project.maintainer.get("issues/1").json()["state"] == "opened"


def test_a_note_or_a_repeated_label_change_moves_updated_at_at_most_once_a_minute(simulator_harness, simulated_project):
    def list_updated_now():
        parameters = {"updated_after": simulator_harness.clock.now.isoformat()}
        return simulated_project.bot.get("merge_requests", params=parameters).json()

    simulated_project.open_merge_request()
    initial_updated_at = simulated_project.bot.put(MR_PATH, json={"add_labels": "a"}).json()["updated_at"]
    simulator_harness.clock.advance(seconds=50)
    simulated_project.bot.post(f"{MR_PATH}/notes", json={"body": "Early"})
    simulated_project.bot.put(MR_PATH, json={"add_labels": "b"})
    assert list_updated_now() == []
    assert simulated_project.get_merge_request()["updated_at"] == initial_updated_at
    simulator_harness.clock.advance(seconds=11)
    simulated_project.bot.post(f"{MR_PATH}/notes", json={"body": "Late"})
    assert len(list_updated_now()) == 1


def test_a_diff_note_must_name_a_line_of_the_diff(simulated_project):
    refs = simulated_project.open_merge_request(files={"README.md": "one\n2\nthree\n"})["diff_refs"]

    def post_diff_note(**lines):
        position = {"position_type": "text", "old_path": "README.md", "new_path": "README.md", **refs, **lines}
        form = {f"position[{key}]": value for key, value in position.items()}
        return simulated_project.bot.post(f"{MR_PATH}/discussions", data={"body": "Here", **form})

    assert post_diff_note(new_line=2).json()["notes"][0]["position"]["new_line"] == 2
    assert post_diff_note(old_line=2).status_code == 201
    assert post_diff_note(old_line=3, new_line=3).status_code == 201
    assert post_diff_note(new_line=3).status_code == 400
    assert post_diff_note(new_line=2, head_sha="1" * 40).status_code == 400
    assert "line_code" in post_diff_note(new_line=9).text


def test_a_reply_makes_a_thread_that_blocks_merging_until_resolved(simulated_project):
    simulated_project.maintainer.put(
        f"../{simulated_project.project.id}", json={"only_allow_merge_if_all_discussions_are_resolved": True}
    )
    simulated_project.open_merge_request()
    simulated_project.bot.post(f"{MR_PATH}/notes", json={"body": "Status"})
    thread = f"{MR_PATH}/discussions/{simulated_project.bot.get(f'{MR_PATH}/discussions').json()[0]['id']}"
    assert simulated_project.bot.put(thread, json={"resolved": True}).status_code == 403

    simulated_project.guest.post(f"{thread}/notes", json={"body": "Why?"})
    assert simulated_project.bot.get(thread).json()["individual_note"] is False
    assert simulated_project.get_merge_request()["detailed_merge_status"] == "discussions_not_resolved"
    simulated_project.consume_events()
    simulated_project.bot.put(thread, json={"resolved": True})
    assert simulated_project.get_merge_request()["detailed_merge_status"] == "mergeable"
    assert [event["changes"] for event in simulated_project.consume_events()] == [{}]


def test_a_repeated_emoji_is_404(simulated_project):
    simulated_project.open_merge_request()
    assert [simulated_project.bot.post(f"{MR_PATH}/award_emoji?name=eyes").status_code for _ in range(2)] == [201, 404]
    assert [event["event_type"] for event in simulated_project.consume_events("emoji")] == ["award"]


@pytest.mark.parametrize("hook_first", [False, True])
@pytest.mark.parametrize(
    ("method", "squash", "sha_field", "parent_count"),
    [
        ("merge", False, "merge_commit_sha", 2),
        ("rebase_merge", True, "merge_commit_sha", 2),
        ("ff", True, "squash_commit_sha", 1),
        ("ff", False, "sha", 1),
    ],
)
def test_every_merge_method_updates_the_target_and_sends_both_webhooks(
    gitlab_simulator, simulated_project, method, squash, sha_field, parent_count, hook_first
):
    gitlab_simulator.settings.merge_hook_first = hook_first
    simulated_project.project.options["merge_method"] = method
    simulated_project.open_merge_request()
    simulated_project.commit_files("main", {"other.txt": "moved on\n"})
    if method != "merge":
        assert simulated_project.get_merge_request()["detailed_merge_status"] == "need_rebase"
        assert simulated_project.bot.put(f"{MR_PATH}/rebase").status_code == 202
    simulated_project.consume_events()

    merged = simulated_project.maintainer.put(f"{MR_PATH}/merge", json={"squash": squash}).json()
    target_head = simulated_project.bot.get("repository/commits/main").json()
    assert merged["state"] == "merged"
    assert merged[sha_field] == target_head["id"]
    assert len(target_head["parent_ids"]) == parent_count
    assert gitlab_simulator.read_file(simulated_project.project, "feature.txt") == b"new\n"
    assert gitlab_simulator.read_file(simulated_project.project, "other.txt") == b"moved on\n"
    kinds = [event["object_kind"] for event in simulated_project.consume_events()]
    assert kinds == (["merge_request", "push"] if hook_first else ["push", "merge_request"])
    merge_requests = simulated_project.bot.get(f"repository/commits/{target_head['id']}/merge_requests").json()
    assert [mr["iid"] for mr in merge_requests] == [1]


def test_merge_is_rejected_for_missing_permission_stale_sha_draft_or_conflict(simulated_project):
    simulated_project.open_merge_request(files={"README.md": "ours\n"})
    assert simulated_project.bot.put(f"{MR_PATH}/merge").status_code == 401
    assert simulated_project.maintainer.put(f"{MR_PATH}/merge", json={"sha": "1" * 40}).status_code == 409
    simulated_project.commit_files("feature", {"x": "1"}, "fixup! Change files")
    assert simulated_project.maintainer.put(f"{MR_PATH}/merge").status_code == 405
    simulated_project.maintainer.put(MR_PATH, json={"title": "Ready"})
    simulated_project.commit_files("main", {"README.md": "theirs\n"})
    assert simulated_project.bot.get("merge_requests").json()[0]["detailed_merge_status"] == "unchecked"
    assert simulated_project.get_merge_request()["has_conflicts"] is True
    assert simulated_project.get_merge_request()["detailed_merge_status"] == "conflict"
    assert simulated_project.maintainer.put(f"{MR_PATH}/merge").status_code == 405
    simulated_project.bot.put(f"{MR_PATH}/rebase")
    assert simulated_project.get_merge_request()["merge_error"].startswith("Rebase failed")


def test_merging_closes_the_issues_named_and_removes_the_branch(simulated_project):
    for title in "abc":
        simulated_project.guest.post("issues", json={"title": title})
    simulated_project.open_merge_request(description="Closes #1 and #3. See #2.", remove_source_branch=True)
    assert [issue["iid"] for issue in simulated_project.bot.get(f"{MR_PATH}/closes_issues").json()] == [1, 3]
    simulated_project.maintainer.put(f"{MR_PATH}/merge")
    assert [issue["iid"] for issue in simulated_project.bot.get("issues?state=opened").json()] == [2]
    assert simulated_project.bot.get("repository/branches/feature").status_code == 404


def test_auto_merge_waits_for_the_pipeline_that_a_status_joins(gitlab_simulator, simulated_project):
    simulated_project.project.options["only_allow_merge_if_pipeline_succeeds"] = True
    sha = simulated_project.open_merge_request()["sha"]
    assert simulated_project.get_merge_request()["detailed_merge_status"] == "ci_must_pass"
    pipeline = gitlab_simulator.add_pipeline(simulated_project.project, "feature", sha, {"test": "running"})
    gate = {"name": "gate", "state": "pending"}
    assert simulated_project.bot.post(f"statuses/{sha}", json=gate).json()["pipeline_id"] == pipeline.id
    assert simulated_project.bot.post(f"statuses/{sha}", json=gate).status_code == 400
    assert simulated_project.maintainer.put(f"{MR_PATH}/merge", json={"auto_merge": True}).json()["state"] == "opened"

    gitlab_simulator.finish_pipeline(pipeline)
    assert simulated_project.get_merge_request()["detailed_merge_status"] == "ci_still_running"
    simulated_project.bot.post(f"statuses/{sha}", json=gate | {"state": "success"})
    assert simulated_project.get_merge_request()["state"] == "merged"
    pipeline_events = simulated_project.consume_events("pipeline")
    assert [event["object_attributes"]["status"] for event in pipeline_events] == ["running", "success"]


def test_single_successful_commit_status_satisfies_pipeline_must_succeed(simulated_project):
    simulated_project.project.options["only_allow_merge_if_pipeline_succeeds"] = True
    simulated_project.bot.post(f"statuses/{simulated_project.open_merge_request()['sha']}", json={"state": "success"})
    assert simulated_project.get_merge_request()["head_pipeline"]["source"] == "external"
    assert simulated_project.get_merge_request()["detailed_merge_status"] == "mergeable"


def test_ci_runs_on_each_push_unless_skipped(gitlab_simulator, simulated_project):
    gitlab_simulator.run_ci(simulated_project.project, {"test": lambda ref, sha: ("failed", f"broken on {ref}")})
    simulated_project.open_merge_request()
    gitlab_simulator.wait_for_hooks()
    pipeline_id = simulated_project.get_merge_request()["head_pipeline"]["id"]
    [job] = simulated_project.bot.get(f"pipelines/{pipeline_id}/jobs?scope[]=failed").json()
    assert simulated_project.bot.get(f"jobs/{job['id']}/trace").text == "broken on feature"
    simulated_project.commit_files("feature", {"x": "1"}, "Notes [skip ci]")
    assert [pipeline["status"] for pipeline in simulated_project.bot.get(f"{MR_PATH}/pipelines").json()] == [
        "skipped",
        "failed",
    ]


def test_fork_opens_a_merge_request_in_its_upstream_project(gitlab_simulator, simulated_project):
    fork = gitlab_simulator.state.projects[simulated_project.guest.post("fork").json()["id"]]
    gitlab_simulator.commit(fork, simulated_project.users.guest, "patch", {"fix": "1"})
    parameters = {
        "source_branch": "patch",
        "target_branch": "main",
        "title": "Fix",
        "target_project_id": simulated_project.project.id,
    }
    mr = simulated_project.guest.post(f"../{fork.id}/merge_requests", json=parameters).json()
    assert mr["source_project_id"] == fork.id
    gitlab_simulator.commit(fork, simulated_project.users.guest, "patch", {"fix": "2"})
    simulated_project.maintainer.put(f"{MR_PATH}/merge")
    assert gitlab_simulator.read_file(simulated_project.project, "fix") == b"2"


def test_reading_merge_requests_starts_no_git(simulated_project, monkeypatch):
    simulated_project.open_merge_request()
    monkeypatch.setattr(simulated_project.project.repository, "run_git", None)
    for path in (
        "merge_requests",
        MR_PATH,
        f"{MR_PATH}/diffs",
        f"{MR_PATH}/commits",
        f"{MR_PATH}/discussions",
        f"{MR_PATH}/versions",
    ):
        assert simulated_project.bot.get(path).status_code == 200
