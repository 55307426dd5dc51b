"""Classification of providers' documented errors whose HTTP status alone is misleading."""

import json

import httpx
import pytest
from pydantic_ai import exceptions as errors

from kit_core.errors import TransientError
from kit_simulator.model import reply_with_error
from kit_worker.agent import providers
from kit_worker.agent.interface import AgentError
from tests.support.agent import CLAUDE_MODEL, AgentHarness

CHAT_MODEL = "openai-chat/local-model"
INVOCATION = AgentHarness(None, None).build_invocation(model="acme/large")
WORKSPACE_LIMIT_MESSAGE = "You have reached your specified workspace API usage limits."


@pytest.mark.parametrize(
    ("model_name", "reply", "expected_message"),
    [
        (CLAUDE_MODEL, reply_with_error(429, code="enforced_spend_limit_reached"), "no credit or quota"),
        (CLAUDE_MODEL, reply_with_error(400, message=WORKSPACE_LIMIT_MESSAGE), "no credit or quota"),
        (CHAT_MODEL, reply_with_error(429, code="project_spend_limit_exceeded"), "no credit or quota"),
        (CHAT_MODEL, reply_with_error(429, code="organization_usage_limit_exceeded"), "no credit or quota"),
        (CHAT_MODEL, reply_with_error(429, code="credit_balance_exhausted"), "no credit or quota"),
        (
            CHAT_MODEL,
            reply_with_error(429, message="Request too large for gpt on tokens per min (TPM)"),
            "limit of tokens per minute",
        ),
    ],
)
async def test_quota_errors_are_not_retried(agent_harness, model_name, reply, expected_message):
    agent_harness.set_replies(reply)
    with pytest.raises(AgentError, match=expected_message):
        await agent_harness.run_turn(model=model_name)
    [request] = agent_harness.model.requests

    # An agent program's gateway has only the status and the text.
    headers = {header: value for header, value in request.headers.items() if header != "content-length"}
    async with httpx.AsyncClient(base_url=agent_harness.model.url, trust_env=False) as client:
        response = await client.post(request.path, json=request.body, headers=headers)
    error = await providers.classify_provider_failure(INVOCATION, response.status_code, response.text)
    assert expected_message in str(error)


@pytest.mark.parametrize(
    ("category", "status", "expected_type", "expected_message"),
    [
        (errors.ModelAuthenticationError, 400, providers.ProviderCredentialError, "refused the worker's key"),  # Google
        (errors.ModelAuthenticationError, 403, providers.ProviderCredentialError, "may not use"),
        # Bedrock, while it subscribes to a model
        (errors.ModelUnavailableError, 403, TransientError, "is unavailable"),
        (errors.ModelNotFoundError, 400, AgentError, "has no model"),
    ],
)
async def test_error_category_takes_precedence_over_http_status(category, status, expected_type, expected_message):
    error = errors.ModelHTTPError.for_category(category, status_code=status, model_name="large", body="No.")
    translated_error = await providers.translate_model_error(INVOCATION, error)
    assert type(translated_error) is expected_type
    assert expected_message in str(translated_error)


async def test_tool_schemas_omit_keywords_that_llama_cpp_cannot_compile(agent_harness):
    await agent_harness.run_turn(model=CHAT_MODEL)
    tools = json.dumps(agent_harness.model.requests[0].body["tools"])
    assert '"minLength": 1' in tools
    assert '"maxLength"' not in tools
    assert '"pattern": "' not in tools
