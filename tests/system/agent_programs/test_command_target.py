"""Runs a project's own agent program, which `targets` defines as a command, in a worker."""

import json
from pathlib import Path

from kit_simulator.model import call_tool
from tests.support.scenarios import assert_approval_across_data_loss

PROJECT_FILES = {
    "agent.py": (Path(__file__).parents[2] / "support/small_agent.py").read_text(),
    ".slopkit/config.ts": """export default {
      model: "openai-chat/local-model",
      test: "test -s src/work",
      targets: { mine: { command: ["python3", "agent.py", "{model}", "{prompt}"] } },
      agents: {
        planner: { target: "mine" }, developer: { target: "mine" },
        reviewer: { target: "mine" }, tester: { target: "mine" },
      },
    }""",
}


def call_shell(_conversation, command):
    return call_tool("shell", command=command)


def call_shell_set_status(conversation, status):
    return call_shell(conversation, f"kit-tool mr_set_status '{json.dumps({'status': status, 'summary': 'Done.'})}'")


def test_command_target_reaches_approval_and_resumes_session_from_postgres(create_system):
    system = create_system(PROJECT_FILES, start=False)
    last_request = assert_approval_across_data_loss(system, call_shell, call_shell_set_status)
    assert last_request.text.count("made-42") == 2
    assert "<task>" not in last_request.prompt
    assert not any(conversation.tools for conversation in system.conversations)  # the built-in agent would offer some
