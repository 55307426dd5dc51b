"""The merge train merges approved merge requests one at a time, each verified on top of its target."""

import pytest

from tests.support.merge_request_scenarios import (
    REVIEW_LABELS,
    TRAIN_CONFIG,
    allow_bot_to_merge,
    ask_question,
    open_mergeable_with_blocked_tester,
    update_project_settings,
)


@pytest.mark.parametrize(("merge_method", "can_push"), [("merge", True), ("ff", False)])
def test_train_merges_only_one_of_two_incompatible_changes(system, merge_method, can_push):
    system.commit_config(TRAIN_CONFIG)
    update_project_settings(system, merge_method=merge_method)
    allow_bot_to_merge(system, can_push=can_push)
    system.role_scripts["developer"] = ask_question
    mrs = [system.open_merge_request(REVIEW_LABELS, files={path: "x"}) for path in "ab"]
    system.drain_queue()
    outcomes = sorted((mr.get_json()["state"], mr.status) for mr in mrs)
    assert outcomes == [("merged", "approved"), ("opened", "changes-requested")]
    assert sum(system.gitlab.read_file(system.project, path) is not None for path in "ab") == 1


@pytest.mark.parametrize(
    ("merge_method", "squash_option", "expected_parent_counts"), [("merge", "always", [2, 1]), ("ff", "never", [1, 1])]
)
def test_train_follows_project_merge_settings(system, merge_method, squash_option, expected_parent_counts):
    update_project_settings(system, merge_method=merge_method, squash_option=squash_option)
    mr, tester_turn = open_mergeable_with_blocked_tester(system)
    allow_bot_to_merge(system, can_push=True)
    with tester_turn:
        mr.push_files({"a": "y"})
        mr.update(remove_source_branch=True)
        target_sha = system.commit_to_default_branch({"c": "x"})
    system.drain_queue()
    merged_commits = system.project.repository.list_commits(f"{target_sha}..main", "--topo-order", "--")
    assert [len(commit.parents) for commit in merged_commits] == expected_parent_counts
    assert mr.branch not in system.project.repository.branches


def test_train_reports_target_that_moved_during_merge(system):
    system.commit_config(TRAIN_CONFIG)
    allow_bot_to_merge(system)
    system.gitlab.faults.before("PUT", r"/merge$", lambda: system.commit_to_default_branch({"b": "x"}))
    mr = system.open_merge_request(REVIEW_LABELS, files={"a": "x"})
    system.drain_queue()
    assert "is not what was verified" in mr.bot_notes[-1]


def test_train_requires_verdicts_and_reports_missing_permission(system):
    system.commit_config(TRAIN_CONFIG)
    labeled_mr = system.open_merge_request(["kit::task", "status::approved"])
    reviewed_mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    assert labeled_mr.get_json()["state"] == "opened"
    assert labeled_mr.bot_notes == []
    assert reviewed_mr.get_json()["state"] == "opened"
    [note] = reviewed_mr.bot_notes
    assert "allowed to merge" in note


def test_objection_during_testing_prevents_merge(system):
    mr, tester_turn = open_mergeable_with_blocked_tester(system)
    with tester_turn:
        mr.update(reviewer_ids=[system.maintainer.id])
        arguments = f'projectPath: "group/project", iid: "{mr.iid}"'
        query = f"mutation {{ mergeRequestRequestChanges(input: {{{arguments}}}) {{ errors }} }}"
        system.api.post(f"{system.gitlab.url}/api/graphql", json={"query": query}).raise_for_status()
    system.drain_queue()
    assert mr.get_json()["state"] == "opened"
    assert mr.status_history == ["review", "testing", "changes-requested"]


def test_train_waits_for_pipeline_of_updated_head(system):
    mr, tester_turn = open_mergeable_with_blocked_tester(system)
    system.gitlab.add_pipeline(system.project, mr.branch, jobs={"unit": "success"})
    reviewed_sha = mr.head_sha
    with tester_turn:
        system.commit_to_default_branch({"c": "x"})
    system.drain_queue(skip=system.SHORT_SKIP_INTERVAL)
    assert mr.head_sha != reviewed_sha
    assert mr.get_json()["state"] == "opened"
    assert mr.get_gate_status() is None
    system.gitlab.add_pipeline(system.project, mr.branch, jobs={"unit": "success"})
    system.drain_queue()
    assert mr.get_json()["state"] == "merged"


def test_train_waits_during_invalid_config_and_project_pause(system):
    mr, tester_turn = open_mergeable_with_blocked_tester(system)
    with tester_turn:
        system.commit_config(f"{TRAIN_CONFIG}, typo: 1")
    system.drain_queue()
    system.execute_sql("UPDATE projects SET paused = true")
    system.commit_config(TRAIN_CONFIG)
    system.drain_queue()
    assert mr.get_json()["state"] == "opened"
    system.execute_sql("UPDATE projects SET paused = false")
    system.clock.advance(minutes=2)
    system.drain_queue()
    assert mr.get_json()["state"] == "merged"


def test_train_reports_repeated_merge_refusal_once(system):
    system.commit_config(TRAIN_CONFIG)
    allow_bot_to_merge(system)
    system.gitlab.faults.fail("PUT", r"/merge_requests/1/merge$", 422, times=None)
    mr = system.open_merge_request(REVIEW_LABELS)
    for _ in range(4):
        system.drain_queue(skip=system.SHORT_SKIP_INTERVAL)
        system.clock.advance(minutes=10)
    system.drain_queue(skip=system.SHORT_SKIP_INTERVAL)
    [note] = mr.bot_notes
    assert "GitLab to accept the merge" in note


def test_merges_that_change_slopkit_do_not_exhaust_train_attempts(system, monkeypatch):
    monkeypatch.setattr("kit_worker.merge_requests.next_action.MAX_FOLLOW_UP_JOB_COUNT", 1)
    allow_bot_to_merge(system)
    mrs = [system.open_merge_request(REVIEW_LABELS, files={f".slopkit/data/{index}": "x"}) for index in range(3)]
    system.drain_queue()
    system.commit_config(TRAIN_CONFIG)
    for _ in range(3):
        system.run_sweep()
        system.clock.advance(minutes=2)
    assert {mr.get_json()["state"] for mr in mrs} == {"merged"}
