"""A failed response never reaches an agent program as the end of its turn."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import Request

from kit_core.errors import TransientError
from kit_simulator.model import (
    call_tool,
    exceed_output_limit,
    fail_generation,
    reply_with_refusal,
    reply_with_text,
    send_body,
    send_keep_alives,
    truncate_response,
)
from kit_worker.agent.gateway import proxy
from kit_worker.agent.gateway.proxy import ModelGateway
from kit_worker.agent.gateway.response_monitor import ResponseMonitor
from kit_worker.agent.providers import load_model
from tests.support.agent import CLAUDE_MODEL, FAILED_REPLIES, AgentHarness

MESSAGES = [{"role": "user", "content": "Hello"}]
REQUESTS = {
    "messages": (CLAUDE_MODEL, {"max_tokens": 10, "messages": MESSAGES}),
    "chat/completions": ("openai/gpt-6.1-sol", {"messages": MESSAGES}),
    "responses": ("openai/gpt-6.1-sol", {"input": "Hello"}),
}
ALL_ENDPOINTS = pytest.mark.parametrize("endpoint", REQUESTS)
WITH_AND_WITHOUT_STREAMING = pytest.mark.parametrize("is_stream", [True, False])


@pytest.fixture
def agent_harness(fake_model):
    return AgentHarness(fake_model, None)


async def post_to_gateway(agent_harness, endpoint, is_stream, timeout_seconds=60):
    """Return the text that a program would receive, the errors that would stop it, and the unfinished reason."""
    model_name, body = REQUESTS[endpoint]
    invocation = agent_harness.build_invocation(model=model_name)

    async def receive():
        return {"type": "http.request", "body": json.dumps(body | {"model": model_name, "stream": is_stream}).encode()}

    scope = {"type": "http", "path_params": {"endpoint": endpoint}, "headers": [(b"anthropic-version", b"2023-06-01")]}
    errors = []
    async with ModelGateway(invocation, await load_model(model_name), timeout_seconds, errors.append) as gateway:
        response = await gateway.handle_request(Request(scope, receive))
        chunks = [chunk async for chunk in response.body_iterator] if response.status_code == 200 else []
    return SimpleNamespace(text=b"".join(chunks).decode(), errors=errors, unfinished_reason=gateway.unfinished_reason)


@ALL_ENDPOINTS
@WITH_AND_WITHOUT_STREAMING
async def test_a_failed_response_is_retried_and_never_forwarded(agent_harness, endpoint, is_stream):
    for name, reply in FAILED_REPLIES.items():
        agent_harness.usage_limiter.usages.clear()
        agent_harness.enqueue_replies(reply, reply_with_text("XXXX"))
        result = await post_to_gateway(agent_harness, endpoint, is_stream)
        assert "XX" in result.text, name
        assert "mr_set_status" not in result.text, name
        assert not result.errors, name
        assert len(agent_harness.usage_limiter.usages) == 2, name
        assert result.unfinished_reason is None, name


@ALL_ENDPOINTS
async def test_a_persistent_failure_stops_the_program_and_its_tokens_are_recorded(agent_harness, endpoint):
    agent_harness.model.script = lambda _: fail_generation(reply_with_text("Half"))
    result = await post_to_gateway(agent_harness, endpoint, is_stream=True)
    assert result.text == ""
    assert [type(error) for error in result.errors] == [TransientError]
    billed_tokens = [request.usage.input for request in agent_harness.model.requests]
    assert [usage.input_tokens for usage in agent_harness.usage_limiter.usages] == billed_tokens
    assert len(billed_tokens) == 3


@ALL_ENDPOINTS
@WITH_AND_WITHOUT_STREAMING
async def test_keep_alives_do_not_extend_the_timeout(agent_harness, endpoint, is_stream):
    agent_harness.model.script = lambda _: send_keep_alives()
    [error] = (await post_to_gateway(agent_harness, endpoint, is_stream, timeout_seconds=0.2)).errors
    assert isinstance(error, TransientError)
    assert "timed out after 0.2 seconds" in str(error)


@ALL_ENDPOINTS
async def test_a_slow_stream_is_forwarded_and_its_failure_stops_the_program(agent_harness, monkeypatch, endpoint):
    monkeypatch.setattr(proxy, "MAX_BUFFER_SECONDS", 0)
    agent_harness.enqueue_replies(truncate_response(reply_with_text("XXXX")), reply_with_text("Unused."))
    result = await post_to_gateway(agent_harness, endpoint, is_stream=True)
    assert "XX" in result.text
    assert [type(error) for error in result.errors] == [TransientError]
    assert len(agent_harness.model.requests) == 1
    assert len(agent_harness.usage_limiter.usages) == 1


async def test_an_overflow_inside_a_stream_reaches_the_program(agent_harness):
    event = {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded", "message": "Long"}}}
    body = f"event: response.failed\ndata: {json.dumps(event)}\n\n"
    agent_harness.enqueue_replies(send_body("text/event-stream", body))
    result = await post_to_gateway(agent_harness, "responses", is_stream=True)
    assert result.text == body
    assert not result.errors


@ALL_ENDPOINTS
@WITH_AND_WITHOUT_STREAMING
async def test_an_empty_response_and_one_at_the_output_limit_are_unfinished(agent_harness, endpoint, is_stream):
    for reply, expected_reason in (
        (reply_with_text(""), "empty"),
        (exceed_output_limit(reply_with_text("Half")), "length"),
        (call_tool("shell"), None),
        (reply_with_refusal(), None),
    ):
        agent_harness.enqueue_replies(reply)
        assert (await post_to_gateway(agent_harness, endpoint, is_stream)).unfinished_reason == expected_reason


KEYS = "type message response usage error code delta stop_reason content text choices finish_reason output item status"
JSON_VALUES = st.recursive(
    st.sampled_from([None, 0, 429, True, "", "error", "message", "message_stop", "response.completed"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), values, max_size=4),
)


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(list(REQUESTS)), st.booleans(), JSON_VALUES, st.binary(max_size=8), st.integers(1, 50))
def test_the_monitor_accepts_any_body_in_any_chunks(endpoint, is_stream, value, suffix, chunk_size):
    body = b"data: " * is_stream + json.dumps(value).encode() + b"\n" + suffix * is_stream
    results = []
    for size in (chunk_size, len(body)):
        monitor = ResponseMonitor(endpoint, is_stream=is_stream)
        for start in range(0, len(body), size):
            monitor.add_chunk(body[start : start + size])
        monitor.close()
        assert monitor.has_ended or monitor.failure
        results.append((monitor.failure, monitor.usage, monitor.get_unfinished_reason()))
    assert results[0] == results[1]
