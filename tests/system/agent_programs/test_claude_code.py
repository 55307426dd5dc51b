"""Runs the real Claude Code in a worker. `tests/support/install_agent_programs` installs it."""

import pytest

from kit_simulator.model import call_tool
from tests.support.agent_programs import PROGRAMS_DIRECTORY, call_program_shell
from tests.support.scenarios import assert_approval_across_data_loss

pytestmark = [pytest.mark.targets, pytest.mark.timeout(900)]

CONFIG_SOURCE = """export default {
  test: "test -s src/work",
  agents: {
    planner: { target: "claude-code" }, developer: { target: "claude-code" },
    reviewer: { target: "claude-code" }, tester: { target: "claude-code" },
  },
}"""


def call_mcp_set_status(_conversation, status):
    return call_tool("mcp__kit__mr_set_status", status=status, summary="Done.")


def test_claude_code_reaches_approval_and_resumes_session_from_postgres(create_system):
    assert (PROGRAMS_DIRECTORY / "bin/claude").exists(), "Run tests/support/install_agent_programs first"
    system = create_system({".slopkit/config.ts": CONFIG_SOURCE}, start=False, KIT_SANDBOX_MOUNTS=PROGRAMS_DIRECTORY)
    last_request = assert_approval_across_data_loss(system, call_program_shell, call_mcp_set_status)
    assert last_request.text.count("made-42") == 2
    assert "<task>" not in last_request.prompt
    assert all("Bash" in conversation.tools for conversation in system.conversations)
