"""A project's own command as the target of a turn."""

import asyncio
import json
from pathlib import Path

import pytest

from kit_core.domain.config import CommandTarget
from kit_core.errors import LeaseLostError, TransientError
from kit_simulator.model import call_tool, exceed_output_limit, reply_with_error, reply_with_text
from kit_worker.agent.interface import AgentError, AgentSession, AgentTool, BudgetExceededError
from tests.support.agent import start_sandbox_in_directory

SMALL_AGENT_SOURCE = (Path(__file__).parents[2] / "support/small_agent.py").read_text()
VERDICT_REPLY = call_tool("shell", command="""kit-tool mr_set_status '{"status": "review"}'""")


def build_target_fields(*argv):
    """Return the AgentInvocation fields that select the command `argv` as the target."""
    return {"target": "mine", "custom_target": CommandTarget(command=list(argv))}


@pytest.fixture(autouse=True)
def use_small_agent(agent_harness):
    target_fields = build_target_fields(
        *agent_harness.sandbox.python_argv, "-c", SMALL_AGENT_SOURCE, "{model}", "{prompt}"
    )
    agent_harness.turn_defaults = {"model": "openai-chat/local-model", **target_fields}


async def test_command_completes_a_task_and_resumes_on_another_worker(agent_harness, tmp_path):
    agent_harness.set_replies(
        call_tool("shell", command="echo hello > greeting"), VERDICT_REPLY, reply_with_text("Finished.")
    )
    assert await agent_harness.run_turn() == "Finished."
    assert await agent_harness.sandbox.read_file("greeting") == b"hello\n"
    assert agent_harness.verdicts == ["review"]
    assert agent_harness.last_conversation.role == "developer"
    assert agent_harness.usage_limiter.usage_total.tokens == agent_harness.count_billed_tokens()
    assert agent_harness.list_transcript_texts("output") == ["Finished."]
    assert agent_harness.list_transcript_texts("tool_call") == ["mr_set_status review"]

    async with start_sandbox_in_directory(tmp_path / "other") as agent_harness.sandbox:
        await agent_harness.run_turn("2")
    assert agent_harness.last_conversation.prompts[0].endswith("The whole task.")
    assert agent_harness.last_conversation.prompts[1:] == ["What changed."]


async def test_command_runs_again_after_an_unfinished_response(agent_harness):
    agent_harness.enqueue_replies(
        exceed_output_limit(reply_with_text("Half")), reply_with_text(" "), reply_with_text("Finished.")
    )
    assert await agent_harness.run_turn() == "Finished."
    assert "cut off" in agent_harness.last_conversation.prompts[1]
    assert "was empty" in agent_harness.last_conversation.prompts[2]
    agent_harness.model.script = lambda _: reply_with_text(" ")
    with pytest.raises(TransientError, match="did not finish its turn in 3 runs"):
        await agent_harness.run_turn("2")


async def test_cancelled_command_resumes_from_its_saved_files(agent_harness):
    agent_harness.set_replies(call_tool("shell", command="echo first"), call_tool("shell", command="sleep 100"))
    turn_task = asyncio.create_task(agent_harness.run_turn())
    while not agent_harness.transcript.sessions:
        assert not turn_task.done()
        await asyncio.sleep(0.02)
    turn_task.cancel()
    await asyncio.wait([turn_task])
    agent_harness.set_replies(reply_with_text("Back."))
    await agent_harness.run_turn()
    assert agent_harness.last_conversation.prompt == "You were interrupted."
    assert agent_harness.last_conversation.messages[1].tool_calls[0].result == "first"


async def test_corrupt_session_is_replaced_by_a_new_one(agent_harness):
    await agent_harness.transcript.save_session("developer", AgentSession("mine", "0", b"kept\nno archive"))
    await agent_harness.run_turn()
    assert "The whole task." in agent_harness.last_conversation.prompt


async def test_command_without_a_session_gets_the_initial_prompt_with_its_reminder(agent_harness):
    last_text = await agent_harness.run_turn(**build_target_fields("cat"), get_reminder=lambda: "You owe a verdict.")
    assert last_text.startswith("# Role: developer")
    assert last_text.endswith("The whole task.\n\nYou owe a verdict.")


async def test_placeholders_are_substituted_once_and_not_evaluated(agent_harness):
    initial_prompt = "$(touch pwned) {model} `id`"
    last_text = await agent_harness.run_turn(
        **build_target_fields("printf", "%s|", "m={model}", "{effort}", "{prompt}"),
        initial_prompt=initial_prompt,
        effort="low",
    )
    assert last_text.startswith("m=openai-chat/local-model|low|")
    assert last_text.endswith(initial_prompt + "|")


async def test_prompt_too_long_for_an_argument_is_passed_in_a_file(agent_harness):
    target_fields = build_target_fields("sh", "-c", 'echo "$0"; wc -c < "$KIT_PROMPT_FILE"', "{prompt}")
    argument, file_size = (await agent_harness.run_turn(**target_fields, initial_prompt="x" * 300_000)).splitlines()
    assert "prompt.md" in argument
    assert int(file_size) > 300_000


async def test_kit_tool_lists_tools_and_reports_errors(agent_harness):
    script = """kit-tool; kit-tool mr_set_status '{'; echo $?
        echo '{"status": "é"}' | env -i $(which kit-tool) mr_set_status -"""
    output = await agent_harness.run_turn(**build_target_fields("sh", "-c", script))
    listing, error, exit_code, success_result = output.splitlines()
    assert [tool["name"] for tool in json.loads(listing)] == ["mr_set_status"]
    assert "not a valid JSON" in error
    assert exit_code == "1"
    assert success_result == "Recorded."
    assert agent_harness.verdicts == ["é"]


async def test_exception_in_a_tool_handler_stops_the_program(agent_harness):
    async def raise_lease_lost(_):
        raise LeaseLostError

    with pytest.raises(LeaseLostError):
        await agent_harness.run_turn(
            **build_target_fields("sh", "-c", "kit-tool lost; sleep 200"),
            tools=[AgentTool("lost", "", {}, raise_lease_lost)],
        )


async def test_token_budget_stops_an_endless_command(agent_harness):
    agent_harness.set_job_budget(tokens=1000)
    agent_harness.model.script = lambda _: call_tool("shell", command="true")
    with pytest.raises(BudgetExceededError, match="1,000 tokens"):
        await agent_harness.run_turn()
    last_usage = agent_harness.usage_limiter.usages[-1]
    assert agent_harness.usage_limiter.usage_total.tokens - last_usage.input_tokens - last_usage.output_tokens < 1000
    assert agent_harness.transcript.sessions


async def test_time_limit_stops_a_command_that_sends_no_request(agent_harness):
    agent_harness.set_job_budget(minutes=0.02)
    with pytest.raises(BudgetExceededError, match="minutes"):
        await agent_harness.run_turn(**build_target_fields("sleep", "200"))


@pytest.mark.parametrize(
    ("reply", "expected_type", "expected_message"),
    [
        (reply_with_error(429, retry_after=120), TransientError, "limiting our rate"),
        (reply_with_error(503), TransientError, "unavailable"),
        (reply_with_error(401), AgentError, "refused the worker's key"),
        (reply_with_error(404), AgentError, "has no model"),
    ],
)
async def test_provider_errors_are_classified_as_for_the_builtin_agent(
    agent_harness, reply, expected_type, expected_message
):
    agent_harness.set_replies(reply)
    with pytest.raises(expected_type, match=expected_message):
        await agent_harness.run_turn()


@pytest.mark.parametrize(
    ("target_fields", "expected_message"),
    [
        (build_target_fields("sh", "-c", "echo broken >&2; exit 3"), "exit code 3: broken"),
        (build_target_fields("no-such-program"), "not in the sandbox.*KIT_SANDBOX_MOUNTS"),
        ({"target": "aider", "custom_target": None}, "no target aider"),
        ({"target": "claude-code", "custom_target": None}, "supports only Anthropic's"),
    ],
)
async def test_unusable_target_raises_an_agent_error(agent_harness, target_fields, expected_message):
    with pytest.raises(AgentError, match=expected_message):
        await agent_harness.run_turn(**target_fields)


async def test_provider_api_key_is_not_in_the_sandbox(agent_harness):
    await agent_harness.run_turn(
        **build_target_fields("sh", "-c", "env > seen; cat /proc/*/environ $HOME/.kit/agents/*/bin/* >> seen; true")
    )
    sandbox_data = await agent_harness.sandbox.read_file("seen")
    assert b"OPENAI_API_KEY=kit-" in sandbox_data
    assert agent_harness.model.api_key.encode() not in sandbox_data
