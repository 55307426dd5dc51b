"""The built-in agent: sessions, compaction, provider errors and budgets."""

import asyncio
import secrets
from itertools import pairwise

import pytest

from kit_core.domain.usage import UsageTotal
from kit_core.errors import LeaseLostError, TransientError
from kit_simulator.model import (
    call_tool,
    call_tool_with_raw_arguments,
    combine_replies,
    exceed_context_window,
    exceed_output_limit,
    hang_request,
    reply_with_error,
    reply_with_refusal,
    reply_with_text,
    select_next_reply,
)
from kit_worker.agent.interface import AgentError, AgentSession, AgentTool, BudgetExceededError
from tests.support.agent import ALL_PROTOCOLS, CLAUDE_MODEL, PROTOCOL_MODELS

VERDICT_REPLY = call_tool("mr_set_status", status="review")


@ALL_PROTOCOLS
async def test_tools_run_and_a_verdict_ends_the_turn(agent_harness, model_name):
    agent_harness.set_replies(
        call_tool("write", path="a/b.txt", content="café"), combine_replies(reply_with_text("Finished."), VERDICT_REPLY)
    )
    assert await agent_harness.run_turn(model=model_name, effort="high") == "Finished."
    assert await agent_harness.sandbox.read_file("a/b.txt") == "café".encode()
    assert agent_harness.verdicts == ["review"]
    assert agent_harness.last_conversation.role == "developer"
    assert agent_harness.last_conversation.tools == ("read", "search", "edit", "write", "shell", "mr_set_status")
    billed_tokens = [(request.usage.input, request.usage.output) for request in agent_harness.model.requests]
    assert [(usage.input_tokens, usage.output_tokens) for usage in agent_harness.usage_limiter.usages] == billed_tokens
    assert len(billed_tokens) == 2
    assert agent_harness.usage_limiter.usage_total.has_unpriced_tokens == model_name.endswith("local-model")
    expected_kinds = ["prompt", "tool_call", "tool_result", "text", "tool_call", "tool_result"]
    assert [entry.kind for entry in agent_harness.transcript.entries] == expected_kinds


async def test_effort_is_sent_to_the_provider(agent_harness):
    await agent_harness.run_turn(model="openai/gpt-6.1-sol", effort="low")
    assert agent_harness.model.requests[0].body["reasoning"]["effort"] == "low"


@ALL_PROTOCOLS
async def test_later_turns_continue_the_session_and_hit_the_prompt_cache(agent_harness, model_name):
    initial_prompt = secrets.token_hex(8) + " A line of the task.\n" * 1000
    agent_harness.set_replies(call_tool("shell", command="seq 500"), VERDICT_REPLY)
    for key in "123":
        await agent_harness.run_turn(key, model=model_name, initial_prompt=initial_prompt)
    first_prompt, *later_prompts = agent_harness.last_conversation.prompts
    assert first_prompt.startswith(initial_prompt[:16])
    assert later_prompts == ["What changed.", "What changed."]
    billed_usages = [request.usage for request in agent_harness.model.requests]
    assert all(later.cached > earlier.input - 128 for earlier, later in pairwise(billed_usages))
    assert [usage.cached_tokens for usage in agent_harness.usage_limiter.usages] == [
        usage.cached for usage in billed_usages
    ]


async def test_openai_gets_one_cache_key_per_session(agent_harness):
    agent_harness.set_replies(call_tool("shell", command="true"), VERDICT_REPLY)
    for key in "12":
        await agent_harness.run_turn(key, model="openai/gpt-6.1-sol")
    agent_harness.transcript.sessions.clear()
    await agent_harness.run_turn("3", model="openai/gpt-6.1-sol", initial_prompt="Another task.")
    cache_keys = [request.body["prompt_cache_key"] for request in agent_harness.model.requests]
    assert cache_keys == [cache_keys[0]] * 4 + [cache_keys[-1]] * 2
    assert cache_keys[0] != cache_keys[-1]


async def test_session_is_valid_after_a_change_of_provider(agent_harness):
    agent_harness.set_replies(call_tool("shell", command="true"), VERDICT_REPLY)
    for key, model_name in enumerate([*PROTOCOL_MODELS, CLAUDE_MODEL]):
        await agent_harness.run_turn(str(key), model=model_name)
    assert len(agent_harness.last_conversation.prompts) == 4
    assert not agent_harness.model.rejections


@ALL_PROTOCOLS
async def test_crashed_turn_resumes_after_its_last_saved_step(agent_harness, model_name):
    async def raise_lease_lost(_):
        raise LeaseLostError

    tools = [AgentTool("crash", "Crash.", {"type": "object", "properties": {}}, raise_lease_lost)]
    agent_harness.set_replies(combine_replies(call_tool("shell", command="echo first"), call_tool("crash")))
    with pytest.raises(LeaseLostError):
        await agent_harness.run_turn(model=model_name, tools=tools)
    agent_harness.set_replies(reply_with_text("Back."))
    assert await agent_harness.run_turn(model=model_name, tools=tools) == "Back."
    assert agent_harness.last_conversation.prompts == ["The whole task.", "You were interrupted."]
    messages = agent_harness.last_conversation.messages
    completed_call, interrupted_call = (call for message in messages for call in message.tool_calls)
    assert "first" in completed_call.result
    assert "may or may not" in interrupted_call.result


async def test_resumed_turn_that_was_finished_sends_no_request(agent_harness):
    agent_harness.set_replies(VERDICT_REPLY)
    await agent_harness.run_turn()
    await agent_harness.run_turn(is_finished=lambda: True)
    assert len(agent_harness.model.requests) == 1


@pytest.mark.parametrize("session", [AgentSession("builtin", "0", b"{broken"), AgentSession("codex", "0", b"[]")])
async def test_unusable_session_is_replaced_by_a_new_one(agent_harness, session):
    await agent_harness.transcript.save_session("developer", session)
    await agent_harness.run_turn()
    assert agent_harness.last_conversation.prompts == ["The whole task."]


async def test_reminder_is_sent_once(agent_harness):
    await agent_harness.run_turn(get_reminder=lambda: "You owe a verdict.")
    assert agent_harness.last_conversation.prompts == ["The whole task.", "You owe a verdict."]


async def test_new_input_is_added_to_the_next_request(agent_harness):
    def select_reply(conversation):
        if not conversation.tool_calls and len(conversation.prompts) == 1:
            agent_harness.pending_inputs.append("Use tabs.")
            return call_tool("shell", command="true")
        return reply_with_text(conversation.prompt)

    agent_harness.model.script = select_reply
    assert await agent_harness.run_turn() == "Use tabs."


@ALL_PROTOCOLS
async def test_invalid_tool_calls_return_errors_to_the_model(agent_harness, model_name):
    invalid_replies = [
        call_tool_with_raw_arguments("read"),
        call_tool_with_raw_arguments("read", "[1]"),
        call_tool("teleport"),
        call_tool("read", file="x"),
        exceed_output_limit(call_tool_with_raw_arguments("write")),
    ]
    agent_harness.set_replies(*invalid_replies, VERDICT_REPLY)
    await agent_harness.run_turn(model=model_name)
    expected_messages = ["not a valid JSON", "not a valid JSON", "no tool teleport", "path: Field required", "cut off"]
    for expected_message, call in zip(expected_messages, agent_harness.last_conversation.tool_calls, strict=True):
        assert expected_message in call.result
    assert agent_harness.verdicts == ["review"]


@ALL_PROTOCOLS
@pytest.mark.parametrize(
    "reply", [reply_with_text(""), reply_with_text(" \n"), exceed_output_limit(reply_with_text("Half a"))]
)
async def test_session_is_valid_after_an_empty_or_truncated_response(agent_harness, model_name, reply):
    agent_harness.model.script = lambda _: reply if len(agent_harness.model.requests) == 1 else VERDICT_REPLY
    await agent_harness.run_turn(model=model_name, get_reminder=lambda: "You owe a verdict.")
    assert agent_harness.verdicts == ["review"]
    assert not agent_harness.model.rejections


def set_long_session_script(agent_harness, call_count):
    """Make `call_count` calls with long results before the verdict. Answer a request for a summary with SUMMARY."""

    def select_reply(conversation):
        if not conversation.tools:
            return reply_with_text("SUMMARY")
        if len(agent_harness.list_transcript_texts("tool_call")) < call_count:
            return call_tool("shell", command="seq 2000")
        return VERDICT_REPLY

    agent_harness.model.script = select_reply


async def test_compaction_shortens_the_session_but_not_the_transcript(agent_harness, monkeypatch):
    monkeypatch.setenv("KIT_COMPACT_TOKENS", "8000")
    agent_harness.pending_inputs.append("Use tabs.")
    set_long_session_script(agent_harness, call_count=8)
    await agent_harness.run_turn()
    assert max(request.usage.input for request in agent_harness.model.requests) < 9000
    for expected_text in ("The whole task.", "SUMMARY", "Use tabs."):
        assert expected_text in agent_harness.last_conversation.prompts[0]
    assert len(agent_harness.list_transcript_texts("tool_result")) == 9
    assert len(agent_harness.usage_limiter.usages) == len(agent_harness.model.requests)


@ALL_PROTOCOLS
async def test_context_overflow_triggers_compaction(agent_harness, model_name):
    agent_harness.model.context_window = 8000
    set_long_session_script(agent_harness, call_count=4)
    await agent_harness.run_turn(model=model_name)
    assert agent_harness.verdicts == ["review"]
    assert "no longer fits" in agent_harness.list_transcript_texts("notice")[0]


async def test_rejected_saved_message_triggers_compaction(agent_harness):
    agent_harness.set_replies(reply_with_text("Poison."))
    await agent_harness.run_turn()
    agent_harness.model.script = lambda conversation: (
        reply_with_error(400) if conversation.tools and "Poison." in conversation.text else reply_with_text("Fine.")
    )
    assert await agent_harness.run_turn("2") == "Fine."


@ALL_PROTOCOLS
@pytest.mark.parametrize(
    ("reply", "expected_message"),
    [
        (reply_with_refusal(), "refused to continue"),
        (reply_with_error(404), "has no model"),
        (exceed_context_window(), "do not fit"),
        (reply_with_error(400), "rejected"),
    ],
)
async def test_permanent_failure_is_reported_without_a_retry(agent_harness, model_name, reply, expected_message):
    agent_harness.set_replies(reply)
    with pytest.raises(AgentError, match=expected_message):
        await agent_harness.run_turn(model=model_name)
    assert len(agent_harness.model.requests) == 1


@pytest.mark.parametrize(
    ("model_name", "variable"), [(CLAUDE_MODEL, "ANTHROPIC_API_KEY"), ("openai/gpt-6.1-sol", "OPENAI_API_KEY")]
)
async def test_invalid_api_key_is_reported(agent_harness, monkeypatch, model_name, variable):
    monkeypatch.setenv(variable, "not-the-key")
    with pytest.raises(AgentError, match="refused the worker's key"):
        await agent_harness.run_turn(model=model_name)


async def test_missing_api_key_and_unknown_provider_are_named_in_the_error(agent_harness, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with pytest.raises(AgentError, match="needs ANTHROPIC_API_KEY"):
        await agent_harness.run_turn()
    with pytest.raises(AgentError, match="unknown provider, acme"):
        await agent_harness.run_turn(model="acme/large")


@ALL_PROTOCOLS
async def test_transient_errors_are_retried(agent_harness, model_name):
    agent_harness.enqueue_replies(reply_with_error(529), reply_with_error(429, retry_after=0), reply_with_text("Back."))
    assert await agent_harness.run_turn(model=model_name) == "Back."


@pytest.mark.parametrize("reply", [reply_with_error(500), hang_request()])
async def test_exhausted_retries_raise_a_transient_error_and_save_no_session(agent_harness, monkeypatch, reply):
    monkeypatch.setenv("KIT_MODEL_TIMEOUT_SECONDS", "0.3")
    agent_harness.set_replies(reply)
    with pytest.raises(TransientError, match="is unavailable"):
        await agent_harness.run_turn()
    assert len(agent_harness.list_transcript_texts("notice")) == 2
    assert not agent_harness.transcript.sessions


async def test_rate_limit_pauses_only_that_provider(agent_harness):
    agent_harness.model.script = lambda conversation: (
        reply_with_error(429, retry_after=120) if "claude" in conversation.model else reply_with_text("Fine.")
    )
    for _ in range(2):
        with pytest.raises(TransientError, match="limiting our rate") as error_info:
            await agent_harness.run_turn()
        assert 60 < error_info.value.retry_after <= 120
    assert len(agent_harness.model.requests) == 1
    assert await agent_harness.run_turn(model="openai/gpt-6.1-sol") == "Fine."


async def test_default_token_budget_stops_an_endless_agent_on_an_unpriced_model(agent_harness):
    agent_harness.model.script = lambda conversation: (
        call_tool("read", path="big") if conversation.tools else reply_with_text("SUMMARY")
    )
    await agent_harness.sandbox.write_file("big", b"x" * 1500 + b"\n")
    # Start near the default budget, to keep the test short.
    agent_harness.usage_limiter.usage_total += UsageTotal(tokens=14_990_000, has_unpriced_tokens=True)
    with pytest.raises(BudgetExceededError, match=r"budget of 15,000,000 tokens.*no known price.*@kit grant"):
        await agent_harness.run_turn(model="openai-chat/local-model")


@pytest.mark.slow
async def test_default_request_budget_stops_an_endless_agent(agent_harness):
    agent_harness.model.script = lambda _: call_tool("shell", command="true")
    with pytest.raises(BudgetExceededError, match="300 model requests"):
        await agent_harness.run_turn(model="openai-chat/local-model")
    assert len(agent_harness.model.requests) == 300


async def test_time_limit_cancels_a_long_command(agent_harness):
    await agent_harness.run_turn("0")
    agent_harness.set_replies(call_tool("shell", command="sleep 200"))
    agent_harness.set_job_budget(minutes=0.01)
    with pytest.raises(BudgetExceededError, match=r"0\.01 minutes") as error_info:
        await agent_harness.run_turn()
    assert error_info.value.violation.scope == "job"
    assert error_info.value.violation.until is None


async def test_tools_wait_for_the_checkout_and_model_requests_do_not(agent_harness):
    request_received_event = asyncio.Event()
    loop = asyncio.get_running_loop()

    async def wait_until_ready():
        await request_received_event.wait()
        await agent_harness.sandbox.write_file("late", b"arrived")

    def select_reply(conversation):
        loop.call_soon_threadsafe(request_received_event.set)
        return select_next_reply(conversation, call_tool("read", path="late"))

    agent_harness.model.script = select_reply
    await agent_harness.run_turn(wait_until_ready=wait_until_ready)
    assert agent_harness.last_conversation.tool_calls[0].result == "1\tarrived"


async def test_secret_is_redacted_from_prompts_transcript_and_session(agent_harness):
    key = agent_harness.model.api_key
    await agent_harness.sandbox.write_file("leak", key.encode())
    agent_harness.set_replies(call_tool("shell", command="cat leak"), call_tool("read", path="leak"))
    await agent_harness.run_turn(initial_prompt=f"Someone pasted {key}.", system_prompt=f"And {key}.")
    assert agent_harness.last_conversation.text.count("[redacted]") == 4
    assert key not in agent_harness.last_conversation.text
    assert key not in str(agent_harness.transcript.entries)
    assert key not in str(agent_harness.transcript.sessions)
