"""Flows that a project defines to replace the built-in ones."""

import pytest

from kit_simulator.model import select_next_reply
from tests.support.merge_request_scenarios import (
    DEVELOPING_LABELS,
    REVIEW_LABELS,
    ask_question,
    block_role,
    build_script,
)
from tests.support.system_harness import DEFAULT_PROJECT_FILES, call_git_commit, call_set_status

PANEL_FLOW_TEMPLATE = """
stages:
  - name: panel
    action:
      quorum: {quorum}
      parallel:
        - {{name: style, action: agent, result_check: verdict, prompt: Judge the style.}}
        - {{name: logic, action: agent, result_check: verdict, prompt: Judge the logic.}}
        - {{name: safety, action: agent, result_check: verdict, role: security, model: anthropic/careful}}
"""
LINT_FLOW = """
stages:
  - {name: build, action: agent, result_check: {builtin: commits}}
  - {name: lint, action: {exec: [test, -f, src/linted]}, fail_action: {return_to: build, attempts: 1}}
  - {name: optional, action: {exec: ["false"]}, fail_action: continue}
"""


@pytest.mark.parametrize(
    ("quorum", "expected_status", "expected_severity"),
    [(2, "testing", "suggestion"), (3, "changes-requested", "blocking")],
)
def test_parallel_reviewers_require_quorum(create_system, quorum, expected_status, expected_severity):
    files = {
        ".slopkit/flows/review.yaml": PANEL_FLOW_TEMPLATE.format(quorum=quorum),
        ".slopkit/agents/security.md": "Find holes.",
    }
    system = create_system(DEFAULT_PROJECT_FILES | files)
    system.role_scripts["security"] = build_script(call_set_status("changes-requested", "A hole."))
    system.role_scripts["developer"] = ask_question
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    assert mr.status_history[1] == expected_status
    assert system.list_turns("security")[0].model == "careful"
    assert f"Security, {expected_severity}:** A hole." in mr.bot_notes[0]


def test_project_flow_still_runs_tests_and_outlives_its_deletion(create_system):
    def fix_reported_failure(conversation):
        path, content = ("src/linted", "BUG") if "`lint` failed" in conversation.prompt else ("src/a", "fine")
        if "the project's test" in conversation.prompt:
            path, content = "src/linted", "fine"
        return select_next_reply(conversation, call_git_commit(path, content), call_set_status("review"))

    system = create_system(DEFAULT_PROJECT_FILES | {".slopkit/flows/develop.yaml": LINT_FLOW})
    developer_turn = block_role(system, "developer", fix_reported_failure)
    mr = system.open_merge_request(DEVELOPING_LABELS)
    with developer_turn:
        system.commit_to_default_branch({".slopkit/flows/develop.yaml": None})
    system.drain_queue()
    assert mr.status == "approved"
    assert len(system.list_turns("developer")) == 3
    assert mr.read_file("src/linted") == "fine\n"
