"""The model gateway and the worker's tools, called over HTTP from a program in the sandbox."""

import json

import pytest
from starlette.responses import RedirectResponse

from kit_core.domain.config import CommandTarget
from kit_simulator.model import reply_with_text
from kit_simulator.serving import serve_in_thread
from kit_worker.agent.interface import AgentError, BudgetExceededError

# Sends the requests in its argument concurrently, and prints their statuses and bodies.
CLIENT_SOURCE = """
import json, os, sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

def send_request(request):
    connection = HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    token = os.environ["KIT_AGENT_TOKEN"]
    headers = {name: value.replace("TOKEN", token) for name, value in request["headers"].items()}
    connection.request("POST", request["path"], json.dumps(request["body"]), headers)
    response = connection.getresponse()
    return [response.status, "" if request["should_disconnect"] else response.read().decode()]

print(json.dumps(list(ThreadPoolExecutor(20).map(send_request, json.loads(sys.argv[1])))))
"""
MESSAGES = [{"role": "user", "content": "Hello"}]
CLAUDE_BODY = {"model": "claude-sonnet-4-6", "max_tokens": 10, "messages": MESSAGES}
GPT_BODY = {"model": "gpt-6.1-sol"}
HEADERS = {
    "anthropic-version": "2023-06-01",
    "content-type": "application/json",
    "accept": "application/json, text/event-stream",
}


def build_request(body, path="/v1/messages", auth_headers=None, should_disconnect=False):
    """Describe a POST request for `CLIENT_SOURCE`, which replaces TOKEN in `auth_headers` with the run's token."""
    headers = HEADERS | ({"x-api-key": "TOKEN"} if auth_headers is None else auth_headers)
    return {"path": path, "body": body, "headers": headers, "should_disconnect": should_disconnect}


async def send_requests(agent_harness, *requests, **overrides):
    """Run a turn whose program sends `requests`, and return a status and a body for every request."""
    target = CommandTarget(command=[*agent_harness.sandbox.python_argv, "-c", CLIENT_SOURCE, json.dumps(requests)])
    return json.loads(await agent_harness.run_turn(target="mine", custom_target=target, **overrides))


async def test_only_the_current_token_is_accepted_in_either_header(agent_harness):
    previous_token = await agent_harness.run_turn(
        target="mine", custom_target=CommandTarget(command=["printenv", "KIT_AGENT_TOKEN"])
    )
    header_variants = [{"x-api-key": "TOKEN"}, {"authorization": "Bearer TOKEN"}, {"x-api-key": previous_token}, {}]
    replies = await send_requests(
        agent_harness,
        *(build_request(CLAUDE_BODY, auth_headers=headers) for headers in header_variants),
        build_request({}, "/mcp", {}),
        build_request({}, "/tools/x", {}),
    )
    assert [status for status, _ in replies] == [200, 200, 401, 401, 401, 401]
    assert all("kit-" not in str(request.headers) for request in agent_harness.model.requests)


async def test_other_endpoints_other_models_and_network_access_are_rejected(agent_harness):
    image = {"type": "image", "source": {"type": "url", "url": f"{agent_harness.model.url}/picture"}}
    replies = await send_requests(
        agent_harness,
        build_request(CLAUDE_BODY, "/v1/files"),
        build_request(CLAUDE_BODY, "/v1/messages/batches"),
        build_request(CLAUDE_BODY, "/v1/messages/../files"),
        build_request(CLAUDE_BODY | {"model": "claude-opus-4-6"}),
        build_request(CLAUDE_BODY | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        build_request(CLAUDE_BODY | {"mcp_servers": [{"type": "url", "url": agent_harness.model.url}]}),
        build_request(CLAUDE_BODY | {"messages": [{"role": "user", "content": [image]}]}),
        build_request(["no object"]),
    )
    assert [status for status, _ in replies] == [404] * 3 + [400] * 5
    assert not agent_harness.model.requests
    assert not agent_harness.model.rejections


@pytest.mark.parametrize("is_stream", [True, False])
@pytest.mark.parametrize(
    ("model_name", "path", "body"),
    [
        ("anthropic/claude-sonnet-4-6", "/v1/messages", CLAUDE_BODY),
        ("openai/gpt-6.1-sol", "/v1/chat/completions", GPT_BODY | {"messages": MESSAGES}),
        ("openai/gpt-6.1-sol", "/v1/responses", GPT_BODY | {"input": "Hello"}),
    ],
)
async def test_recorded_usage_equals_billed_usage(agent_harness, model_name, path, body, is_stream):
    cached_prompt_fields = (
        {"system": "Be brief. " * 1000, "cache_control": {"type": "ephemeral"}} if "claude" in model_name else {}
    )
    request = build_request(body | cached_prompt_fields | {"stream": is_stream}, path)
    await send_requests(agent_harness, request, request, model=model_name)
    billed_usages = [request.usage for request in agent_harness.model.requests]
    billed_tokens = [(usage.input, usage.cached, usage.output) for usage in billed_usages]
    recorded_usages = agent_harness.usage_limiter.usages
    assert [
        (usage.input_tokens, usage.cached_tokens, usage.output_tokens) for usage in recorded_usages
    ] == billed_tokens
    assert len(billed_tokens) == 2
    assert all(usage.usd > 0 for usage in recorded_usages)


async def test_usage_is_recorded_after_the_program_disconnects(agent_harness):
    agent_harness.set_replies(reply_with_text("word " * 200_000))
    await send_requests(agent_harness, build_request(CLAUDE_BODY | {"stream": True}, should_disconnect=True))
    assert agent_harness.usage_limiter.usages[0].output_tokens == agent_harness.model.requests[0].usage.output


async def test_concurrent_requests_exceed_the_budget_by_one_request(agent_harness):
    agent_harness.set_job_budget(tokens=5)
    with pytest.raises(BudgetExceededError):
        await send_requests(agent_harness, *[build_request(CLAUDE_BODY)] * 20)
    assert len(agent_harness.model.requests) == 1


async def test_redirect_is_not_followed(agent_harness, monkeypatch):
    with serve_in_thread(RedirectResponse(f"{agent_harness.model.url}/v1/messages")) as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        with pytest.raises(AgentError, match="redirect"):
            await send_requests(agent_harness, build_request(CLAUDE_BODY))
    assert not agent_harness.model.requests


async def test_worker_tools_are_served_over_mcp(agent_harness):
    def build_rpc_request(method, **params):
        return build_request({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, "/mcp")

    replies = await send_requests(
        agent_harness,
        build_rpc_request("tools/list"),
        build_rpc_request("tools/call", name="mr_set_status", arguments={}),
        build_rpc_request("tools/call", name="mr_set_status", arguments={"status": "review"}),
    )
    listing, invalid_call_result, valid_call_result = (json.loads(text)["result"] for _, text in replies)
    assert listing["tools"][0]["inputSchema"]["required"] == ["status"]
    assert invalid_call_result["isError"]
    assert valid_call_result["content"][0]["text"] == "Recorded."
    assert agent_harness.verdicts == ["review"]
