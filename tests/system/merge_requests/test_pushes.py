"""An agent's commits reach the source branch or another branch, and never overwrite a user's."""

import pytest

from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from tests.support.merge_request_scenarios import (
    DEVELOPING_LABELS,
    ask_question,
    block_role,
    build_script,
    open_with_blocked_developer,
    run_in_user_clone,
    send_project_request,
)
from tests.support.system_harness import MergeRequestClient, call_git_commit, call_set_status, respond_with_approval


def test_force_push_during_turn_is_preserved(system, tmp_path):
    mr, developer_turn = open_with_blocked_developer(system, files={"secret.txt": "Pushed by mistake."})
    with developer_turn:
        script = f"echo x > kept.txt; git add -A; git commit -qm Clean; git push -qf origin HEAD:{mr.branch}"
        run_in_user_clone(system, tmp_path, script)
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.read_file("secret.txt") is None
    assert mr.read_file("kept.txt") == "x\n"
    assert "kit/saved/" in mr.bot_notes[0]


def test_source_branch_deleted_during_turn_is_not_recreated(system):
    mr, developer_turn = open_with_blocked_developer(system)
    branch = mr.branch
    with developer_turn:
        send_project_request(system, "DELETE", f"/repository/branches/{branch}")
    system.drain_queue()
    assert branch not in system.project.repository.branches
    assert mr.get_json()["state"] == "closed" or "no longer exists" in mr.bot_notes[-1]


def test_amending_pushed_commit_preserves_that_commit(system):
    amend_call = call_tool("shell", command="echo x > added; git add -A; git commit --amend -m Rewritten")
    system.role_scripts["developer"] = build_script(amend_call, call_set_status("review"))
    mr = system.open_merge_request(files={"user_file": "x"})
    user_sha = mr.head_sha
    mr.update_labels("status::developing")
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.read_file("added") == "x\n"
    assert user_sha in [commit["id"] for commit in mr.get_json("/commits")]


@pytest.mark.parametrize(
    ("is_protected", "expected_reason", "expected_location"),
    [(True, "protected", "The commits are in !2"), (False, "name a ticket", "kit/saved/")],
    ids=["protected branch", "server hook"],
)
def test_rejected_push_blocks_and_saves_commits(system, is_protected, expected_reason, expected_location):
    mr, developer_turn = open_with_blocked_developer(system)
    with developer_turn:
        if is_protected:
            send_project_request(system, "POST", "/protected_branches", name=mr.branch)
        else:
            system.gitlab.faults.refuse_pushes("Commits must name a ticket", branch=mr.branch)
    system.drain_queue()
    assert mr.status == "blocked"
    assert expected_location in mr.bot_notes[-1]
    assert expected_reason in mr.bot_notes[-1]


def test_uncommitted_changes_return_to_agent_before_question_is_posted(system):
    def commit_after_reminder(conversation):
        if "not committed" in conversation.prompt:
            tool_call = call_tool("shell", command="git add -A; git commit -m Draft")
        else:
            tool_call = call_tool("write", path="draft", content="x")
        return select_next_reply(conversation, tool_call, ask_question(conversation))

    system.role_scripts["developer"] = commit_after_reminder
    mr = system.open_merge_request(DEVELOPING_LABELS)
    system.drain_queue()
    assert mr.read_file("draft") == "x"
    assert len(mr.bot_notes) == 1
    assert mr.status == "developing"


def protect_branches(system, pattern):
    """Protect the branches that match `pattern`, with access levels that would let the bot push."""
    send_project_request(
        system, "POST", "/protected_branches", name=pattern, push_access_level=30, merge_access_level=30
    )


def test_commits_for_protected_source_branch_are_offered_in_merge_request(system):
    mr = system.open_merge_request()
    head = mr.head_sha
    protect_branches(system, mr.branch)
    system.role_scripts["developer"] = build_script(call_git_commit("src/a", "agent"), reply_with_text("Done."))
    mr.post_note("@kit-developer Add the file.")
    system.drain_queue()
    offer = MergeRequestClient(system, mr.iid + 1)
    assert mr.head_sha == head
    assert offer.get_json()["target_branch"] == mr.branch
    assert offer.read_file("src/a") == "agent\n"
    assert f"!{offer.iid}" in mr.bot_notes[-1]


def test_agent_creates_no_branch_that_wildcard_protects(system):
    protect_branches(system, "*")
    mr = system.open_merge_request(DEVELOPING_LABELS)
    branches = dict(system.project.repository.branches)
    system.drain_queue()
    assert mr.status == "blocked"
    assert system.project.repository.branches == branches


def test_user_push_during_turn_is_merged_with_agent_commits(system):
    developer_turn = block_role(
        system, "developer", build_script(call_git_commit("src/agent", "a"), call_set_status("review"))
    )
    mr = system.open_merge_request(DEVELOPING_LABELS)
    with developer_turn:
        mr.push_files({"src/user": "u"})
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.read_file("src/agent") == "a\n"
    assert mr.read_file("src/user") == "u"


def test_conflicting_user_push_is_kept_and_agent_commits_are_saved(system):
    def conflict_in_first_turn(conversation):
        if conversation.prompts[1:]:
            return respond_with_approval(conversation)
        return select_next_reply(conversation, call_git_commit("src/a", "agent"), call_set_status("review"))

    developer_turn = block_role(system, "developer", conflict_in_first_turn)
    mr = system.open_merge_request(DEVELOPING_LABELS)
    with developer_turn:
        mr.push_files({"src/a": "user"})
    system.drain_queue()
    [saved_branch] = [name for name in system.project.repository.branches if name.startswith("kit/saved/")]
    assert mr.status == "approved"
    assert mr.read_file("src/a") == "user"
    assert saved_branch in mr.bot_notes[0]
    assert system.gitlab.read_file(system.project, "src/a", saved_branch) == b"agent\n"
