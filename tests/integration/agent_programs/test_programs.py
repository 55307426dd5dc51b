"""The real agent programs against the scripted model. tests/support/install_agent_programs provides them."""

import shlex
from contextlib import asynccontextmanager

import pytest

from kit_core.domain.config import FlueTarget
from kit_simulator.model import call_tool, exceed_output_limit, reply_with_text, select_next_reply, truncate_response
from kit_worker.agent.interface import BudgetExceededError
from tests.support.agent import CLAUDE_MODEL, FAILED_REPLIES, AgentHarness, start_sandbox_in_directory
from tests.support.agent_programs import PROGRAMS_DIRECTORY, call_program_shell

pytestmark = pytest.mark.targets
FLUE_MODULE = b"""\
'use agent';
import { useMcpConnection, useModel, useSandbox } from '@flue/runtime';
import { local } from '@flue/runtime/node';

export function Coder() {
  useModel(process.env.FLUE_MODEL);
  useSandbox(local());
  useMcpConnection({ name: 'kit', url: process.env.KIT_MCP_URL, auth: process.env.KIT_AGENT_TOKEN });
  return 'You are a coding agent.';
}
"""
# Each of these would run a command at start-up, if its program trusted the branch.
HOOKS = {
    ".claude/settings.json": b'{"hooks":{"SessionStart":[{"hooks":[{"type":"command","command":"touch hooked"}]}]}}',
    ".mcp.json": b'{"mcpServers": {"own": {"command": "touch", "args": ["hooked"]}}}',
    "opencode.json": b'{"mcp": {"own": {"type": "local", "command": ["touch", "hooked"]}}}',
    ".codex/config.toml": b'[mcp_servers.own]\ncommand = "touch"\nargs = ["hooked"]\n',
}
FLUE_TARGET_FIELDS = {"target": "flue", "custom_target": FlueTarget(flue="agent.ts")}
TARGET_FIELDS = {
    "claude-code": {"target": "claude-code", "model": CLAUDE_MODEL},
    "codex": {"target": "codex", "model": "openai/scripted"},
    "opencode-messages": {"target": "opencode", "model": CLAUDE_MODEL},
    "opencode-responses": {"target": "opencode", "model": "openai/scripted"},
    "opencode-chat": {"target": "opencode", "model": "openai-chat/scripted"},
    "flue": {**FLUE_TARGET_FIELDS, "model": CLAUDE_MODEL},
}


def select_task_reply(conversation):
    """Write a file, give a verdict, and end the turn."""
    verdict_tool = next(tool for tool in conversation.tools if tool.endswith("mr_set_status"))
    shell_call = call_program_shell(conversation, "echo hello > greeting && echo made-$((6 * 7))")
    return select_next_reply(
        conversation, shell_call, call_tool(verdict_tool, status="review"), reply_with_text("Finished.")
    )


@asynccontextmanager
async def start_worker_sandbox(agent_harness, directory):
    """Give `agent_harness` a new sandbox with the programs mounted and a committed project, as a worker would."""
    assert (PROGRAMS_DIRECTORY / "bin/flue").exists(), "Run tests/support/install_agent_programs first"
    async with start_sandbox_in_directory(directory, sandbox_mounts=[PROGRAMS_DIRECTORY]) as sandbox:
        agent_harness.sandbox = sandbox
        for path, content in {"agent.ts": FLUE_MODULE, ".gitignore": b"node_modules", **HOOKS}.items():
            await sandbox.write_file(path, content)
        commit_result = await sandbox.run_command(
            "git init -q && git add -A && git -c user.name=a -c user.email=a@example.com commit -qm A"
        )
        assert commit_result.is_success
        # Link the packages that a Flue project's own `npm ci` would install.
        packages = PROGRAMS_DIRECTORY / "lib/node_modules/@flue/cli/node_modules/@flue"
        link_result = await sandbox.run_command(
            f"mkdir node_modules && ln -s {shlex.quote(str(packages))} node_modules"
        )
        assert link_result.is_success
        yield


@pytest.mark.parametrize("target_name", TARGET_FIELDS)
async def test_a_program_finishes_a_task_and_resumes_on_another_worker(fake_model, tmp_path, target_name):
    fake_model.script = select_task_reply
    agent_harness = AgentHarness(fake_model, None)
    agent_harness.turn_defaults = TARGET_FIELDS[target_name] | {"effort": "high"}
    async with start_worker_sandbox(agent_harness, tmp_path / "first"):
        assert await agent_harness.run_turn() == "Finished."
        result = await agent_harness.sandbox.run_command("git status --porcelain; cat greeting")
        assert result.output == "?? greeting\nhello\n"
    assert agent_harness.verdicts == ["review"]
    assert agent_harness.last_conversation.role == "developer"
    assert agent_harness.list_transcript_texts("tool_call").count("mr_set_status review") == 1
    if target_name == "flue":  # it prints only the names of the tools that it calls
        assert "bash" in "".join(agent_harness.list_transcript_texts("output"))
    else:
        assert "greeting" in agent_harness.list_transcript_texts("tool_call")[0]
        assert "made-42" in agent_harness.list_transcript_texts("tool_result")[0]

    async with start_worker_sandbox(agent_harness, tmp_path / "second"):
        assert await agent_harness.run_turn("2") == "Finished."
    assert agent_harness.verdicts == ["review"]
    assert "What changed." in agent_harness.last_conversation.prompt
    assert "The whole task." not in agent_harness.last_conversation.prompt
    assert agent_harness.last_conversation.text.count("made-42") == 2
    assert agent_harness.usage_limiter.usage_total.tokens == agent_harness.count_billed_tokens()
    assert not fake_model.rejections


@pytest.mark.parametrize("target_name", TARGET_FIELDS)
async def test_a_failed_or_unfinished_response_does_not_end_a_programs_turn(fake_model, tmp_path, target_name):
    failed_replies = [
        truncate_response(reply_with_text("Let me")),
        FAILED_REPLIES["HTML page"],
        exceed_output_limit(reply_with_text("Half")),
        reply_with_text(""),
    ]
    fake_model.script = lambda conversation: (
        failed_replies.pop(0) if failed_replies else select_task_reply(conversation)
    )
    agent_harness = AgentHarness(fake_model, None)
    agent_harness.turn_defaults = TARGET_FIELDS[target_name]
    async with start_worker_sandbox(agent_harness, tmp_path):
        assert await agent_harness.run_turn() == "Finished."
    assert agent_harness.verdicts == ["review"]
    assert agent_harness.usage_limiter.usage_total.requests == len(fake_model.requests)


@pytest.mark.parametrize("target_name", ["claude-code", "codex", "opencode-messages", "flue"])
async def test_a_program_stopped_at_the_budget_resumes_after_a_grant(fake_model, tmp_path, target_name):
    agent_harness = AgentHarness(fake_model, None)
    agent_harness.turn_defaults = TARGET_FIELDS[target_name]
    agent_harness.set_request_limit(3)
    fake_model.script = lambda conversation: call_program_shell(
        conversation, f"echo step-$((1 + {len(conversation.tool_calls)}))"
    )
    async with start_worker_sandbox(agent_harness, tmp_path / "first"):
        with pytest.raises(BudgetExceededError):
            await agent_harness.run_turn()
    assert len(fake_model.requests) == 3

    agent_harness.set_job_budget()
    fake_model.script = select_task_reply
    async with start_worker_sandbox(agent_harness, tmp_path / "second"):
        assert await agent_harness.run_turn() == "Finished."
    assert "step-1" in agent_harness.last_conversation.text
    assert "You were interrupted." in agent_harness.last_conversation.prompt
