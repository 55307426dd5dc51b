"""A failed pipeline, a failed test or a conflict sends a merge request back to its author."""

from kit_simulator.model import call_tool, select_next_reply
from tests.support.merge_request_scenarios import (
    DEVELOPING_LABELS,
    NO_AUTOMATION_CONFIG,
    REVIEW_LABELS,
    build_script,
    open_mergeable_with_blocked_tester,
    open_with_blocked_tester,
)
from tests.support.system_harness import call_git_commit, call_set_status


def run_ci(system, is_passing):
    """Run a CI job on each push, which succeeds if `is_passing(sha)`."""
    log = "Installing\nE   AssertionError: 3 != 4\nUploading artifacts\nnoise"
    system.gitlab.run_ci(system.project, {"unit": lambda _, sha: "success" if is_passing(sha) else ("failed", log)})


def test_failed_child_pipeline_requests_repair_with_log(system):
    mr, tester_turn = open_with_blocked_tester(system, NO_AUTOMATION_CONFIG)
    with tester_turn:
        parent = system.gitlab.add_pipeline(system.project, mr.branch, jobs={"lint": "running"})
        child = system.gitlab.add_child_pipeline(parent, "tests", {"unit": "running"})
        system.gitlab.finish_pipeline(parent)
    system.drain_queue()
    assert parent.status == "success"
    assert mr.status == "approved"
    assert mr.get_gate_status() is None
    system.gitlab.finish_pipeline(child, {"unit": ("failed", "AssertionError: 3 != 4")})
    system.drain_queue(skip=system.SHORT_SKIP_INTERVAL)
    assert "3 != 4" in system.list_turns("developer")[0].prompt


def test_failed_pipeline_requests_repair_with_log_excerpt(system):
    def fix_after_failure(conversation):
        path = "src/fix" if "3 != 4" in conversation.prompt else None
        return select_next_reply(conversation, call_git_commit(path), call_set_status("review"))

    run_ci(system, lambda sha: system.gitlab.read_file(system.project, "src/fix", sha) is not None)
    system.role_scripts["developer"] = fix_after_failure
    mr = system.open_merge_request(DEVELOPING_LABELS)
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_gate_status() == "success"
    assert mr.status_history.count("changes-requested") == 1
    assert "noise" not in system.list_turns("developer")[1].prompt


def test_repair_limit_blocks_and_later_push_does_not_unblock(system):
    run_ci(system, lambda sha: system.gitlab.read_file(system.project, "bad", sha) is None)
    system.commit_config(f"repairLimit: 1, {NO_AUTOMATION_CONFIG}")
    mr = system.open_merge_request(DEVELOPING_LABELS, files={"bad": "x"})
    system.drain_queue()
    assert mr.status == "blocked"
    assert len(system.list_turns("developer")) == 2
    assert "repairLimit" in mr.bot_notes[-1]
    mr.push_files({"src/b": "more"})
    system.drain_queue()
    assert mr.status == "blocked"
    assert len(system.list_turns("developer")) == 2


def test_conflict_with_target_is_resolved_and_reviewed_again(system):
    command = "grep -q '<<<<' README.md && echo Both. > README.md && git commit -am Merge"
    system.role_scripts["developer"] = build_script(call_tool("shell", command=command), call_set_status("review"))
    mr = system.open_merge_request(REVIEW_LABELS, files={"README.md": "Ours.\n"})
    system.drain_queue()
    system.commit_to_default_branch({"README.md": "Theirs.\n"})
    system.drain_queue()
    assert mr.status_history[3:] == ["changes-requested", "review", "testing", "approved"]
    assert mr.read_file("README.md") == "Both.\n"
    assert mr.merge()["state"] == "merged"


def test_approved_label_after_failed_check_reruns_tests(system):
    config = f"""{NO_AUTOMATION_CONFIG}, test: '! test -f a -a -f b -a -z "$LENIENT"'"""
    mr, tester_turn = open_mergeable_with_blocked_tester(system, config)
    with tester_turn:
        system.commit_to_default_branch({"b": "x"})
    system.drain_queue()
    system.api.put(f"{mr.url}/rebase").raise_for_status()
    system.drain_queue()
    assert mr.status == "changes-requested"
    system.commit_config(config + ", env: { LENIENT: '1' }")
    mr.update_labels("status::approved")
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_gate_status() == "success"


def test_failure_shared_with_default_branch_is_repaired_only_after_that_passes(system):
    mr, tester_turn = open_mergeable_with_blocked_tester(system, NO_AUTOMATION_CONFIG)
    with tester_turn:
        for branch in ("main", mr.branch):
            system.gitlab.add_pipeline(system.project, branch, jobs={"unit": "failed"})
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_gate_status() is None
    system.commit_to_default_branch({"fix": "x"})
    system.gitlab.add_pipeline(system.project, "main", jobs={"unit": "success"})
    system.drain_queue()
    assert mr.status == "changes-requested"
    assert "merge origin/main in" in system.list_turns("developer")[0].prompt
