"""A response that is truncated, empty, not the provider's, or too slow never ends the built-in agent's turn."""

import pytest

from kit_core.errors import TransientError
from kit_simulator.model import (
    call_tool,
    combine_replies,
    exceed_context_window,
    exceed_output_limit,
    fail_generation,
    reply_with_error,
    reply_with_text,
    send_keep_alives,
    truncate_response,
)
from kit_worker.agent.interface import BudgetExceededError
from tests.support.agent import ALL_PROTOCOLS, CLAUDE_MODEL, FAILED_REPLIES, AgentHarness

VERDICT_REPLY = call_tool("mr_set_status", status="approved")


@pytest.fixture
def agent_harness(fake_model):
    """A harness without a sandbox, which no tool in this module needs."""
    return AgentHarness(fake_model, None)


@ALL_PROTOCOLS
@pytest.mark.parametrize("failure_name", [*FAILED_REPLIES, "empty message"])
async def test_a_failed_response_is_retried_counted_and_reported(agent_harness, model_name, failure_name):
    agent_harness.model.script = lambda _: FAILED_REPLIES.get(failure_name, reply_with_text(" "))
    with pytest.raises(TransientError, match="is unavailable"):
        await agent_harness.run_turn(model=model_name)
    assert len(agent_harness.model.requests) == 3
    assert agent_harness.usage_limiter.usage_total.requests == 3
    assert len(agent_harness.list_transcript_texts("notice")) == 2
    assert not agent_harness.verdicts
    assert not agent_harness.transcript.sessions


@ALL_PROTOCOLS
async def test_the_reported_tokens_of_a_failed_response_are_recorded(agent_harness, model_name):
    agent_harness.enqueue_replies(fail_generation(reply_with_text("word " * 1000)), reply_with_text("Done."))
    assert await agent_harness.run_turn(model=model_name) == "Done."
    billed_usage = agent_harness.model.requests[0].usage
    usage = agent_harness.usage_limiter.usages[0]
    assert usage.input_tokens == billed_usage.input
    assert usage.output_tokens == pytest.approx(billed_usage.output, abs=1)


async def test_an_endless_failure_reaches_the_budget_and_an_html_page_costs_no_tokens(agent_harness):
    agent_harness.set_request_limit(4)
    agent_harness.model.script = lambda _: FAILED_REPLIES["HTML page"]
    with pytest.raises(TransientError):
        await agent_harness.run_turn()
    with pytest.raises(BudgetExceededError, match="4 model requests"):
        await agent_harness.run_turn()
    assert agent_harness.usage_limiter.usage_total.tokens == 0


async def test_an_unavailable_provider_uses_no_budget(agent_harness):
    agent_harness.model.script = lambda _: reply_with_error(503)
    with pytest.raises(TransientError):
        await agent_harness.run_turn()
    assert agent_harness.usage_limiter.usages == []


@ALL_PROTOCOLS
@pytest.mark.parametrize("prefix", [None, reply_with_text("Let me look at")])
async def test_keep_alives_do_not_extend_the_timeout(agent_harness, monkeypatch, model_name, prefix):
    # The first turn imports the provider's SDK, which must not count as part of the timeout.
    await agent_harness.run_turn("0", model=model_name)
    monkeypatch.setenv("KIT_MODEL_TIMEOUT_SECONDS", "0.2")
    agent_harness.model.script = lambda _: send_keep_alives(prefix)
    with pytest.raises(TransientError, match=r"timed out after 0\.2 seconds"):
        await agent_harness.run_turn(model=model_name)
    assert len(agent_harness.usage_limiter.usages) == 4
    assert all(usage.input_tokens > 0 for usage in agent_harness.usage_limiter.usages)


@pytest.mark.parametrize(
    "summary_reply", [truncate_response(reply_with_text("Half a summ")), reply_with_text(""), send_keep_alives()]
)
async def test_a_failed_summary_keeps_the_session(agent_harness, monkeypatch, summary_reply):
    await agent_harness.run_turn("0")
    session = agent_harness.transcript.sessions["developer"]
    monkeypatch.setenv("KIT_MODEL_TIMEOUT_SECONDS", "0.5")
    agent_harness.model.script = lambda conversation: exceed_context_window() if conversation.tools else summary_reply
    with pytest.raises(TransientError):
        await agent_harness.run_turn()
    assert agent_harness.transcript.sessions["developer"] == session


async def test_a_summary_at_the_output_limit_is_marked_as_incomplete(agent_harness):
    agent_harness.enqueue_replies(
        reply_with_text("First answer."),
        exceed_context_window(),
        exceed_output_limit(reply_with_text("Half a summ")),
        reply_with_text("Done."),
    )
    await agent_harness.run_turn("0")
    await agent_harness.run_turn()
    for expected_text in ("Half a summ", "summary is incomplete", "First answer."):
        assert expected_text in agent_harness.last_conversation.prompt


@ALL_PROTOCOLS
async def test_no_call_of_a_response_at_the_output_limit_runs(agent_harness, model_name):
    truncated_calls = exceed_output_limit(combine_replies(VERDICT_REPLY, call_tool("mr_set_status")))
    agent_harness.enqueue_replies(truncated_calls, call_tool("mr_set_status", status="developing"))
    await agent_harness.run_turn(model=model_name)
    assert agent_harness.verdicts == ["developing"]
    first_call, second_call = agent_harness.last_conversation.tool_calls
    assert "none of its calls ran" in first_call.result
    assert "none of its calls ran" in second_call.result


async def test_an_answer_that_spans_responses_is_returned_whole(agent_harness):
    agent_harness.enqueue_replies(
        exceed_output_limit(reply_with_text("The first half,")),
        reply_with_text(""),
        reply_with_text(" and the second."),
    )
    assert await agent_harness.run_turn(model=CLAUDE_MODEL) == "The first half, and the second."
    assert "response was empty" in agent_harness.last_conversation.prompt
