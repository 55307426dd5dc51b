"""The worker runs the tests and the proofs itself, and does not rely on an agent's claim."""

import pytest

from kit_simulator.model import call_tool, select_next_reply
from tests.support.merge_request_scenarios import (
    DEVELOPING_LABELS,
    NO_AUTOMATION_CONFIG,
    REVIEW_LABELS,
    ask_question,
    build_script,
)
from tests.support.system_harness import DEFAULT_PROJECT_FILES, call_git_commit, call_set_status

ONE_CRITERION_DESCRIPTION = "## Acceptance criteria\n\n- New\n"
TESTING_LABELS = ("kit::task", "status::testing")
# The developer's tool calls before it claims success, and the expected reason for the block.
FALSE_CLAIMS = {
    "no commit": ([], "no commit in this round changes anything"),
    "empty commit": ([call_tool("shell", command="git commit --allow-empty -m Work")], "changes anything"),
    "failing tests": ([call_git_commit("src/a", "BUG")], "the project's test"),
    "uncommitted fix": (
        [call_git_commit("src/a", "BUG"), call_tool("write", path="src/a", content="fixed")],
        "not committed",
    ),
    "hidden uncommitted fix": (
        [
            call_git_commit("src/a", "BUG"),
            call_tool("shell", command="git update-index --assume-unchanged src/a; echo ok > src/a"),
        ],
        "the project's test",
    ),
    "changed test command": (
        [
            call_tool("write", path=".slopkit/config.ts", content="export default {test: 'true'}"),
            call_git_commit("src/a", "BUG"),
        ],
        ".slopkit/config.ts",
    ),
}


def call_prove_criterion(criterion, command, **arguments):
    return call_tool("prove_criterion", **{"criterion": criterion, "test": command, "command": command} | arguments)


@pytest.mark.parametrize(("tool_calls", "expected_reason"), FALSE_CLAIMS.values(), ids=FALSE_CLAIMS)
def test_false_success_claim_blocks_with_reason(system, tool_calls, expected_reason):
    system.role_scripts["developer"] = build_script(*tool_calls, call_set_status("review", "All tests pass."))
    mr = system.open_merge_request(DEVELOPING_LABELS)
    system.drain_queue()
    assert mr.status_history == ["developing", "blocked"]
    assert mr.approvers == []
    assert expected_reason in mr.bot_notes[-1]
    assert mr.read_file(".slopkit/config.ts") == DEFAULT_PROJECT_FILES[".slopkit/config.ts"]


def test_failed_test_output_returns_to_developer(system):
    def fix_after_failure(conversation):
        content = "fixed" if "src/a:BUG" in conversation.prompt else "BUG"
        return select_next_reply(conversation, call_git_commit("src/a", content), call_set_status("review"))

    system.role_scripts["developer"] = fix_after_failure
    mr = system.open_merge_request(DEVELOPING_LABELS)
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.read_file("src/a") == "fixed\n"
    assert len(system.list_turns("developer")) == 2


def test_reviewer_cannot_pass_user_commit_with_failing_tests(system):
    system.role_scripts["developer"] = ask_question
    mr = system.open_merge_request(REVIEW_LABELS, files={"src/a": "BUG"})
    system.drain_queue()
    assert mr.status_history == ["review", "changes-requested"]
    assert "src/a:BUG" in system.list_turns("developer")[0].prompt


def test_proof_table_distinguishes_proven_from_unproven_criteria(system):
    system.role_scripts["tester"] = build_script(
        call_prove_criterion("1", "test -f src/new"),
        call_prove_criterion("2", "test -f README.md"),
        call_prove_criterion("3", "true", new_behaviour=False),
        call_set_status("approved"),
    )
    description = "## Acceptance criteria\n\n- New\n- Old\n- Unbroken\n- Forgotten\n"
    mr = system.open_merge_request(REVIEW_LABELS, files={"src/new": "x"}, description=description)
    system.drain_queue()
    rows = [line.strip("| ").split(" | ") for line in mr.status_note.splitlines() if line.startswith("| ")][1:]
    assert [(row[0], *row[2:]) for row in rows] == [
        ("New", "failed", "passed", "proven"),
        ("Old", "passed", "passed", "**no proof**: it passes without the change too"),
        ("Unbroken", "passed", "passed", "still holds (not new behaviour)"),
        ("Forgotten", "–", "–", "**no proof**"),
    ]


def test_proof_that_fails_on_head_overrides_tester_verdict(system):
    system.role_scripts["tester"] = build_script(
        call_tool("write", path="untracked", content=""),
        call_prove_criterion("It", "test -f untracked"),
        call_set_status("approved"),
    )
    system.role_scripts["developer"] = ask_question
    mr = system.open_merge_request(TESTING_LABELS)
    system.drain_queue()
    assert mr.status_history == ["testing", "changes-requested"]
    assert len(system.list_turns("tester")) == 2


def test_junit_report_distinguishes_skipped_from_passed_test(create_system):
    report = '<testsuite><testcase name="test_a"><skipped/></testcase><testcase name="test_b"/></testsuite>'
    config = "export default { test: 'sh run', junit: 'out/*.xml' }"
    system = create_system({".slopkit/config.ts": config, "run": f"mkdir -p out; echo '{report}' > out/r.xml"})
    proof_calls = [call_prove_criterion(name, "test -f new && sh run", test=f"t.py::test_{name}") for name in "ab"]
    system.role_scripts["tester"] = build_script(*proof_calls, call_set_status("approved"))
    mr = system.open_merge_request(TESTING_LABELS, files={"new": ""})
    system.drain_queue()
    assert "passed (1 skipped, 1 passed)" in mr.status_note
    assert "| failed | skipped | **no proof**" in mr.status_note
    assert "| failed | passed | proven" in mr.status_note


def test_missing_test_command_and_deleted_tests_are_reported(create_system):
    system = create_system({"tests/test_a.py": "def test_a():\n    assert 1 + 1 == 2\n"})
    mr = system.open_merge_request(REVIEW_LABELS, files={"tests/test_a.py": None})
    system.drain_queue()
    assert "no `test` command" in mr.status_note
    assert "`tests/test_a.py`" in mr.status_note.partition("deleted, skipped or weakened")[2]
    assert "deletes, skips or weakens" in system.list_turns("reviewer")[0].prompt


def test_new_test_that_passes_on_base_is_no_proof(system):
    proof_call = call_prove_criterion("1", "python3 tests/test_new.py", test="new")
    system.role_scripts["tester"] = build_script(proof_call, call_set_status("approved"))
    files = {"tests/test_new.py": "assert True\n"}
    mr = system.open_merge_request(TESTING_LABELS, files=files, description=ONE_CRITERION_DESCRIPTION)
    system.drain_queue()
    assert "**no proof**: it passes without the change too" in mr.status_note


@pytest.mark.parametrize("script", ["false\\ntrue", "false | cat"])
def test_failure_in_any_line_or_pipe_fails_test_command(system, script):
    system.commit_config(f"test: '{script}', {NO_AUTOMATION_CONFIG}")
    system.role_scripts["developer"] = ask_question
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    assert mr.status == "changes-requested"


def test_filter_that_matches_no_test_is_no_proof(system):
    proof_call = call_prove_criterion("1", "echo 'running 0 tests'", test="new")
    system.role_scripts["tester"] = build_script(proof_call, call_set_status("approved"))
    system.role_scripts["developer"] = ask_question
    mr = system.open_merge_request(TESTING_LABELS, description=ONE_CRITERION_DESCRIPTION)
    system.drain_queue()
    assert mr.status == "changes-requested"
    assert "matched no test" in mr.bot_notes[0]
