"""Checks a model's API key with a request that providers do not bill: a token count, or the list of models."""

import asyncio

from pydantic_ai.messages import ModelRequest
from pydantic_ai.models import Model, ModelRequestParameters

from kit_console.doctor.results import DoctorResult, build_failed_result, build_ok_result, build_warning_result
from kit_core.errors import KitError
from kit_core.policy.model_selection import split_model_name
from kit_worker.agent.providers import load_model

_REQUEST_TIMEOUT_SECONDS = 30
_MANUAL_TEST_FIX = "Mention a role on a merge request to test the key."


async def check_model_access(model_name: str) -> DoctorResult:
    """Check that the provider of `model_name` accepts the configured key and has the model."""
    check_name = f"model {model_name}"
    provider, _ = split_model_name(model_name)
    try:
        model = await load_model(model_name)
    except KitError as error:
        fix = "Set the provider's key, or choose another model with KIT_MODEL or in config.ts."
        return build_failed_result(check_name, error, fix)
    try:
        async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
            is_model_available = await _probe_model(model)
    except NotImplementedError:
        detail = f"a key is set, but {provider} has no free request to test it with"
        return build_warning_result(check_name, detail, _MANUAL_TEST_FIX)
    except Exception as error:  # each provider's SDK has its own exception classes
        return _classify_probe_error(check_name, model_name, error)
    if not is_model_available:
        detail = f"{provider} accepts the key, but does not list this model"
        return build_warning_result(check_name, detail, "Check the model's name.")
    return build_ok_result(check_name, f"{provider} accepts the key and has the model")


async def _probe_model(model: Model) -> bool:
    """Send an unbilled request, and return whether its response confirms that `model` exists."""
    client = getattr(model, "client", None)
    # Few OpenAI-compatible servers count tokens, but nearly all list their models.
    if client is not None and type(client).__module__.startswith("openai"):
        response = await client.with_options(max_retries=0).models.list()
        return any(listed_model.id == model.model_name for listed_model in response.data)
    await model.count_tokens([ModelRequest.user_text_prompt("Hello")], None, ModelRequestParameters())
    return True


def _classify_probe_error(check_name: str, model_name: str, error: Exception) -> DoctorResult:
    provider, provider_model_name = split_model_name(model_name)
    status_code = getattr(error, "status_code", None)
    if status_code in (401, 403):
        # The provider's message is omitted, because it can quote part of the key.
        fix = "Create a new key that has access to this model."
        return build_failed_result(check_name, f"{provider} rejects the key ({status_code})", fix)
    if status_code == 404 and provider_model_name in str(getattr(error, "body", "")):
        fix = "Check its name in KIT_MODEL or config.ts."
        return build_failed_result(check_name, f"{provider} has no such model", fix)
    if status_code is None or status_code >= 500:
        reason = status_code or str(error) or "the request timed out"
        fix = "Check the network and the provider's base URL."
        return build_failed_result(check_name, f"{provider} is unavailable: {reason}", fix)
    detail = f"a key is set, but {provider} returned {status_code} for the free request"
    return build_warning_result(check_name, detail, _MANUAL_TEST_FIX)
