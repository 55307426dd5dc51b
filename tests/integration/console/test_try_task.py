"""`kit try FILE` runs a task in a local clone against the scripted model."""

import json
import os
import pty
import signal
import sys
import threading
from pathlib import Path

import pytest

from kit_console.local_run import task_runner
from kit_simulator.model import (
    call_tool,
    combine_replies,
    hang_request,
    reply_with_error,
    reply_with_text,
    select_next_reply,
)
from kit_worker.agent import providers
from tests.support.local_clone import LOCAL_TASK_SOURCE
from tests.support.system_harness import call_git_commit, call_set_status, respond_with_approval


@pytest.fixture
def send_keys(monkeypatch):
    """A function that writes keystrokes to a pseudoterminal, which replaces standard input."""
    controller_fd, terminal_fd = pty.openpty()
    with open(terminal_fd) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        yield lambda keys: os.write(controller_fd, keys.encode())
    os.close(controller_fd)


def test_task_with_review_cycle_creates_branch_and_evidence(local_clone):
    def respond_as_reviewer(conversation):
        if "<finding" in conversation.prompt:
            return select_next_reply(
                conversation, call_tool("resolve_finding", id=1), call_set_status("testing", "Now it is right.")
            )
        finding = call_tool("report_finding", severity="blocking", title="It is too small", path="src/thing", line=1)
        return select_next_reply(conversation, finding, call_set_status("changes-requested", "Not yet."))

    def respond_as_developer(conversation):
        return select_next_reply(
            conversation,
            call_git_commit("src/thing", "large" if "It is too small" in conversation.prompt else "small"),
            call_set_status("review"),
        )

    proof = call_tool("prove_criterion", criterion="1", test="exists", command="test -f src/thing")
    local_clone.role_scripts = {
        "planner": lambda conversation: select_next_reply(
            conversation, call_set_status("developing", "Write src/thing.")
        ),
        "developer": respond_as_developer,
        "reviewer": respond_as_reviewer,
        "tester": lambda conversation: select_next_reply(conversation, proof, call_set_status("approved")),
    }
    local_clone.write_files({"README.md": "Staged.\n"})
    local_clone.run_git("add", "README.md")
    local_clone.write_files({"README.md": "Not staged.\n"})
    files_before = local_clone.read_all_files()

    result = local_clone.run_cli("try", "thing.md")

    assert result.exit_code == 0, result.stderr
    assert local_clone.run_git("show", "kit/thing:src/thing") == "large"
    assert local_clone.run_git("diff", "--name-only", "trunk", "kit/thing") == "src/thing"
    files_after = local_clone.read_all_files()
    assert {path: files_after[path] for path in files_before} == files_before
    new_paths = {path for path in files_after.keys() - files_before.keys() if not path.startswith(".git/objects/")}
    assert new_paths == {".git/refs/heads/kit/thing", ".git/logs/refs/heads/kit/thing"}

    assert "Write src/thing." in local_clone.list_turns("developer")[0].prompt
    second_review = local_clone.list_turns("reviewer")[1]
    assert "It is too small" in second_review.prompt
    assert "-small\n+large" in second_review.prompt
    assert len(second_review.prompts) == 2
    for expected_line in ("uncommitted changes are left out", "status: changes-requested", "blocking: It is too small"):
        assert expected_line in result.stderr
    output_directory = Path(result.stderr.split()[-1])
    evidence = (output_directory / "evidence.md").read_text()
    assert "| The thing exists | `exists (test -f src/thing)` | failed | passed | proven |" in evidence
    assert f"on a clean checkout of {local_clone.run_git('rev-parse', 'kit/thing')[:8]}: passed" in evidence
    assert "**Review: passed**\n\n> Now it is right." in evidence
    assert result.stdout == evidence
    assert "Add the thing: approved" in result.stdout
    entries = [json.loads(line) for line in (output_directory / "transcript.jsonl").read_text().splitlines()]
    assert {entry["role"] for entry in entries} == {"planner", "developer", "reviewer", "tester"}
    assert {path.name[0] for path in (output_directory.parents[1] / "sandboxes").iterdir()} == {"."}


def test_options_select_flow_and_model_and_existing_branches_are_kept(local_clone, tmp_path):
    flow = "stages:\n  - {name: build, action: agent, prompt: Be brief., result_check: {builtin: commits}}\n"
    local_clone.write_files({".slopkit/flows/brief.yaml": flow})
    local_clone.run_git("branch", "kit/thing")
    local_clone.run_git("update-ref", "refs/remotes/origin/kit/thing-2", "HEAD")
    (tmp_path / "Thing.md").write_bytes(b"\xef\xbb\xbf" + LOCAL_TASK_SOURCE.replace("\n", "\r\n").encode())
    result = local_clone.run_cli(
        "try", str(tmp_path / "Thing.md"), "--flow", "brief", "--model", "anthropic/other", "--json"
    )
    assert result.exit_code == 0
    assert result.json["result"] == "approved"
    assert result.json["branch"].lower() == "kit/thing-3"
    assert local_clone.run_git("rev-parse", "kit/thing", result.json["branch"]).split() == [
        result.json["base"],
        result.json["head"],
    ]
    assert {conversation.model for conversation in local_clone.conversations} == {"other"}
    assert "Be brief." in local_clone.list_turns("developer")[0].prompt
    assert result.json["check"]["passed"]
    assert [(proof["criterion"], proof["proves"]) for proof in result.json["proofs"]] == [("The thing exists", False)]


def test_repeated_change_requests_block_at_cycle_limit(local_clone):
    local_clone.write_config("cycleLimit: 2")
    local_clone.run_git("branch", "kit")
    local_clone.role_scripts["reviewer"] = lambda conversation: select_next_reply(
        conversation, call_set_status("changes-requested", "Never good enough")
    )
    result = local_clone.run_cli("try", "thing.md", "--json")
    assert result.exit_code == 1
    assert result.json["branch"] == "kit-thing"
    assert len(result.json["commits"]) == 2
    assert result.json["history"] == ["planning", "developing", "review", "changes-requested", "review", "blocked"]
    assert "2 is the limit" in result.json["reason"]
    assert "- blocking: Never good enough" in result.json["reason"]


def test_report_omits_void_verdict_when_patch_is_empty(local_clone):
    def respond_as_developer(conversation):
        if not local_clone.list_turns("reviewer"):
            return respond_with_approval(conversation)
        revert = call_tool("shell", command="git revert --no-edit HEAD")
        return select_next_reply(conversation, revert, call_set_status("blocked"))

    local_clone.role_scripts = {
        "developer": respond_as_developer,
        "tester": lambda conversation: select_next_reply(conversation, call_set_status("changes-requested")),
    }
    result = local_clone.run_cli("try", "thing.md")
    assert "Revert" in result.stdout
    assert "Review: passed" not in result.stdout


def test_failing_check_overrides_agent_claim_and_output_is_escaped(local_clone):
    claim = reply_with_text("\x1b]0;title\x07\x1b[2J[bold]All tests pass.")
    local_clone.role_scripts["developer"] = lambda conversation: select_next_reply(
        conversation, combine_replies(claim, call_git_commit("src/a", "BUG")), call_set_status("review", "&#27;[2J")
    )
    result = local_clone.run_cli("try", "thing.md")
    assert result.exit_code == 1
    assert local_clone.list_turns("reviewer") == []
    assert "Add the thing: blocked" in result.stdout
    assert "src/a:BUG" in result.stdout
    assert "[bold]All tests pass." in result.stderr
    assert "\x1b" not in result.stdout + result.stderr


def test_developer_cannot_edit_task_file(local_clone):
    local_clone.commit_files({"tasks/[a] thing.md": LOCAL_TASK_SOURCE})
    (local_clone.root / "link.md").symlink_to("tasks/[a] thing.md")
    edit = call_tool("shell", command="sed -i /exists/d tasks/*; git commit -am Work")
    local_clone.role_scripts["developer"] = lambda conversation: select_next_reply(
        conversation, edit, call_set_status("review")
    )
    result = local_clone.run_cli("try", "link.md", "--json")
    assert result.exit_code == 1
    assert result.json["branch"] is None
    assert "may not change `tasks/[a] thing.md`" in result.json["reason"]


def test_skipped_directories_are_reported_and_second_run_reuses_no_result(local_clone):
    local_clone.commit_files({"src/a": "", "web/a": ""})
    local_clone.write_config('test: { src: "true", web: "false" }, testDependencies: { web: [] }')
    result = local_clone.run_cli("try", "thing.md")
    assert result.exit_code == 0
    assert "**Skipped:** the tests of `web`" in result.stdout
    assert "the tests of `web` were skipped" in result.stderr

    local_clone.write_config('test: { src: "true", web: "false" }')
    local_clone.write_files({"thing.md": LOCAL_TASK_SOURCE.replace("exists", "is blue")})
    result = local_clone.run_cli("try", "thing.md", "--json")
    assert result.exit_code == 1
    assert result.json["check"]["passed"] is False
    assert result.json["proofs"] == []
    assert "The thing is blue" in local_clone.list_turns("planner")[-1].prompt


def test_budget_spans_turns_and_commits_are_kept(local_clone, monkeypatch):
    monkeypatch.setenv("KIT_BUDGET_JOB_REQUESTS", "1")
    result = local_clone.run_cli("try", "thing.md", "--json")
    assert result.exit_code == 1
    assert len(result.json["commits"]) == 1
    assert result.json["spent"]["requests"] == 2
    assert result.json["reason"].startswith("This turn reached its budget of 1 model requests")
    assert "KIT_BUDGET_JOB_" in result.json["reason"]
    assert "@kit" not in result.json["reason"]

    local_clone.write_config("budget: { mergeRequest: { tokens: 10 } }")
    result = local_clone.run_cli("try", "thing.md", "--json")
    assert result.exit_code == 1
    assert result.json["branch"] is None
    assert result.json["history"] == ["planning", "developing", "blocked"]
    assert result.json["reason"].startswith("This task reached its budget of 10 tokens")


def respond_with_question(conversation):
    if "Blue, s’il vous plaît" in conversation.text:
        return respond_with_approval(conversation)
    return call_tool("ask_human", question="Which colour?")


def test_question_and_plan_approval_prompt_user_on_terminal(local_clone, send_keys):
    local_clone.write_config("approvePlans: true")
    local_clone.role_scripts["planner"] = respond_with_question
    send_keys("\nBlue, s’il vous plaît\nMake it shorter\n\n")
    result = local_clone.run_cli("try", "thing.md", "--json")
    assert result.exit_code == 0
    assert "Which colour?" in result.stderr
    _, answered_turn, revised_turn = local_clone.list_turns("planner")
    assert "Blue, s’il vous plaît" in answered_turn.prompt
    assert "Make it shorter" in revised_turn.prompt


def test_question_without_terminal_blocks_task(local_clone):
    local_clone.role_scripts["planner"] = respond_with_question
    result = local_clone.run_cli("try", "thing.md", "--json")
    assert result.exit_code == 1
    assert result.json["branch"] is None
    assert "> Which colour?" in result.json["reason"]


def test_sigint_keeps_commits_of_unfinished_turn(local_clone):
    def respond_as_developer(conversation):
        if not conversation.tool_calls:
            return call_git_commit("src/half", "done")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return hang_request()

    local_clone.role_scripts["developer"] = respond_as_developer
    result = local_clone.run_cli("try", "thing.md", "--json")
    assert result.exit_code == 130
    assert result.json["result"] == "stopped"
    assert result.json["check"] is None
    assert local_clone.run_git("show", "kit/thing:src/half") == "done"


@pytest.mark.parametrize(("failure_count", "expected_exit_code"), [(1, 0), (2, 2)])
def test_transient_error_is_retried_and_commits_are_kept(local_clone, monkeypatch, failure_count, expected_exit_code):
    monkeypatch.setattr(providers, "MODEL_RETRY_DELAYS_SECONDS", ())
    monkeypatch.setattr(task_runner, "TRANSIENT_RETRY_DELAYS_SECONDS", (0,))
    errors = [reply_with_error(503)] * failure_count

    def respond_as_developer(conversation):
        if not any(expected_message.tool_calls for expected_message in conversation.messages):
            return call_git_commit("src/a", "kept")
        return errors.pop() if errors else call_set_status("review")

    local_clone.role_scripts["developer"] = respond_as_developer
    result = local_clone.run_cli("try", "thing.md")
    assert result.exit_code == expected_exit_code
    assert local_clone.run_git("show", "kit/thing:src/a") == "kept"
    assert "is gone" not in local_clone.conversations[-1].text
    assert ("kit: The model anthropic/claude-sonnet-4-6 is unavailable" in result.stderr) == bool(expected_exit_code)


def test_rejected_key_error_mentions_no_worker_or_operator(local_clone, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-the-right-key")
    result = local_clone.run_cli("try", "thing.md")
    assert result.exit_code == 2
    assert result.stdout == ""
    assert result.stderr.endswith("kit: The provider anthropic refused the key for claude-sonnet-4-6.\n")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["thing.md"], "The model openai/gpt-5 needs OPENAI_API_KEY, which is not set."),
        (["thing.md", "--model", "sonnet"], "--model: "),
        (["thing.md", "--flow", "develp"], "develop"),
        (["other.md"], "Cannot read other.md: No such file"),
        (["thing.md", "--repo", ".."], "is not in a git repository"),
        (["thing.md", "--check"], "takes no file"),
        ([], "Name a task's file"),
    ],
)
def test_invalid_input_prints_one_line_before_any_model_request(local_clone, monkeypatch, arguments, expected_message):
    local_clone.write_config('agents: { tester: { model: "openai/gpt-5" } }')
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    result = local_clone.run_cli("try", *arguments)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert local_clone.conversations == []
    assert expected_message in result.stderr
    assert result.stderr.count("\n") == 1
