"""Loads and caches model clients, measures and retries their requests, and classifies their errors."""

import asyncio
import os
import random
import re
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, cast

import httpx
from pydantic_ai import exceptions as errors
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, infer_model
from pydantic_ai.providers import Provider, infer_provider

from kit_core.errors import KitError, TransientError
from kit_core.policy.model_selection import split_model_name
from kit_core.text.markdown import truncate_middle
from kit_worker.agent.finish_reasons import REQUIRES_FINISH_REASON_KEY, has_finish_reasons
from kit_worker.agent.interface import AgentError, AgentInvocation, ModelUsage

MODEL_RETRY_DELAYS_SECONDS = (0.5, 2.0)
MAX_RETRY_DELAY_SECONDS = 10  # for a longer delay the job returns to the queue, where it occupies no worker
DEFAULT_RATE_LIMIT_PAUSE_SECONDS = 30
DEFAULT_CONTEXT_WINDOW_TOKENS = 128_000
CHARACTERS_PER_TOKEN = 4
# The model failed during the request: Bedrock's ModelErrorException, and Gemini's CANCELLED.
MODEL_FAILURE_STATUSES = (424, 499)
# Recorded for a failed request with no output, so that the budget of requests bounds the retries.
ZERO_USAGE = ModelUsage(usd=0.0)
# Providers send these errors with the status 400 or 429, but a retry cannot succeed.
_NO_CREDIT_PATTERN = re.compile(
    r"insufficient_quota|credit balance is too low|credit_balance_exhausted|reached your specified [a-z ]*API usage"
    r"|spend_limit_(?:reached|exceeded)|usage_limit_exceeded"
)
# OpenAI's 429 for a single request that exceeds the account's tokens per minute.
_OVERSIZED_REQUEST_PATTERN = re.compile(r"Request too large for")
# Pydantic AI's error class is more reliable than the HTTP status: Google rejects a key with 400, and Bedrock reports
# that it is unavailable with 403.
_STATUS_BY_ERROR_TYPE = frozendict(
    {
        errors.ModelQuotaExceededError: 402,
        errors.ModelRateLimitError: 429,
        errors.ModelUnavailableError: 503,
        errors.ModelNotFoundError: 404,
    }
)


class ContextOverflowError(Exception):
    """The request does not fit the model's context window."""


class RequestRejectedError(AgentError):
    """The provider rejected the content of the request as invalid."""


class ProviderCredentialError(AgentError):
    """A provider's key or URL is missing, or the provider rejected the key.

    `local_message` describes the error for a local run, which has no worker and no operator.
    """

    def __init__(self, message: str, *, local_message: str) -> None:
        super().__init__(message)
        self.local_message = local_message


@lru_cache(maxsize=32)
def _get_provider(name: str, *_cache_key: object) -> Provider[Any]:
    return infer_provider(name)


def _is_chat_completions_model(model: Model) -> bool:
    # No model is of this class unless its module is loaded, and importing it takes a second.
    module = sys.modules.get("pydantic_ai.models.openai")
    return isinstance(model, getattr(module, "OpenAIChatModel", ()))


@lru_cache(maxsize=128)
def _get_model(name: str, *cache_key: object) -> Model:
    model = infer_model(":".join(split_model_name(name)), lambda provider: _get_provider(provider, *cache_key))
    # By default Pydantic AI reports a truncated Chat Completions stream as a normal stop.
    if _is_chat_completions_model(model) and has_finish_reasons(model):
        cast(dict[str, object], model.profile)[REQUIRES_FINISH_REASON_KEY] = True
    return model


async def load_model(name: str) -> Model:
    """Return the cached client for `name`, a `provider/model`. Raise AgentError if it cannot be configured."""
    # Both are part of the cache key: a client's connections belong to one event loop, and it reads its base URL and
    # API key only once.
    event_loop = asyncio.get_running_loop()
    environment = frozenset((key, os.environ[key]) for key in os.environ if key.endswith(("_API_KEY", "_BASE_URL")))
    try:
        # The first use of a provider imports its SDK, which would block the event loop.
        return await asyncio.to_thread(_get_model, name, event_loop, environment)
    except Exception as error:  # every SDK has its own class for a missing key or region
        if variable := re.search(r"\b[A-Z][A-Z_]+_(?:KEY|TOKEN|URL)\b", str(error)):
            problem = f"The model {name} needs {variable[0]}, which is not set"
            raise ProviderCredentialError(f"{problem} on the worker.", local_message=f"{problem}.") from None
        if str(error).startswith("Unknown provider"):
            raise AgentError(f"The model {name} names an unknown provider, {split_model_name(name)[0]}.") from None
        raise AgentError(f"The model {name} cannot be used: {error}") from None


def build_empty_response(model: Model) -> ModelResponse:
    """Return a response with no parts that can be priced as one of `model`."""
    return ModelResponse([], model_name=model.model_name, provider_name=model.system, provider_url=model.base_url)


def compute_response_usage(
    response: ModelResponse, get_input_length: Callable[[], int], output_length: int, *, is_partial: bool
) -> ModelUsage:
    """Return the token counts and the price of `response`.

    A count that the provider omitted is estimated from `get_input_length()` or `output_length`, in characters, so that
    budgets still apply. If `is_partial`, the provider's count of output tokens may date from the first event, so it is
    only a lower bound.
    """
    usage = response.usage
    usage.input_tokens = usage.input_tokens or get_input_length() // CHARACTERS_PER_TOKEN
    if is_partial or not usage.output_tokens:
        usage.output_tokens = max(usage.output_tokens, output_length // CHARACTERS_PER_TOKEN)
    usage.unmeasured_requests = 0
    usd = usage.cost
    if usd is None:
        with suppress(LookupError, ValueError):
            usd = response.cost().total_price
    return ModelUsage(
        usage.input_tokens, usage.cache_read_tokens, usage.output_tokens, None if usd is None else float(usd)
    )


async def classify_provider_failure(
    invocation: AgentInvocation, status: int | None, message: str, retry_after_seconds: float | None = None
) -> KitError:
    """Return the error to raise for a provider's HTTP `status` and error `message`.

    The result is a TransientError if a retry may succeed, else an AgentError. `status` is None if the provider gave no
    usable response. A rate limit also pauses the provider on every worker.
    """
    provider, name = split_model_name(invocation.model)
    detail = truncate_middle(" ".join(invocation.redact_secrets(message).split()), 400)
    if status == 402 or _NO_CREDIT_PATTERN.search(message):
        return AgentError(f"The account at {provider} has no credit or quota left: {detail}")
    if status == 429 and _OVERSIZED_REQUEST_PATTERN.search(message):
        return AgentError(f"One request exceeds the account's limit of tokens per minute at {provider}: {detail}")
    if status == 429:
        pause_seconds = DEFAULT_RATE_LIMIT_PAUSE_SECONDS if retry_after_seconds is None else retry_after_seconds
        await invocation.usage_limiter.record_rate_limit(invocation.model, pause_seconds)
        return TransientError(f"The provider {provider} is limiting our rate.", retry_after=pause_seconds)
    if status is None or not 300 <= status < 500 or status in (408, 409, *MODEL_FAILURE_STATUSES):
        return TransientError(f"The model {invocation.model} is unavailable: {detail}", retry_after=retry_after_seconds)
    if status == 401:  # `detail` is omitted because it may quote a part of the key
        return ProviderCredentialError(
            f"The provider {provider} refused the worker's key for {name}. The operator must replace it.",
            local_message=f"The provider {provider} refused the key for {name}.",
        )
    if status == 403:
        return ProviderCredentialError(
            f"The worker's key for {provider} may not use {name}: {detail}",
            local_message=f"The key for {provider} may not use {name}: {detail}",
        )
    if status == 404:
        return AgentError(f"The provider {provider} has no model {name}. Check its name and the provider's base URL.")
    if status < 400:
        return AgentError(f"The provider {provider} responded with a redirect. Set its base URL to the final URL.")
    return RequestRejectedError(f"The provider {provider} rejected the request for {name} ({status}): {detail}")


async def translate_model_error(
    invocation: AgentInvocation, error: errors.AgentRunError | errors.UserError
) -> Exception:
    """Return the error to raise for Pydantic AI's `error`: a ContextOverflowError, AgentError or TransientError."""
    status = getattr(error, "status_code", None)
    if isinstance(error, errors.ModelContextWindowExceededError) or status == 413:
        return ContextOverflowError()
    if isinstance(error, errors.ContentFilterError):
        return build_refusal_error(invocation)
    if isinstance(error, errors.UserError):
        return AgentError(f"The model {invocation.model} cannot be used: {invocation.redact_secrets(str(error))}")
    if isinstance(error, errors.ModelAuthenticationError) and status != 403:
        status = 401
    elif isinstance(error, errors.ModelRequestRejectedError):
        status = status or 400
    for error_type, equivalent_status in _STATUS_BY_ERROR_TYPE.items():
        if isinstance(error, error_type):
            status = equivalent_status
            break
    message = str(getattr(error, "body", None) or error)
    return await classify_provider_failure(invocation, status, message, getattr(error, "retry_after", None))


@contextmanager
def translate_unread_response(model: Model) -> Iterator[None]:
    """Raise ModelHTTPError where Pydantic AI fails to read the body of Hugging Face's HTTP error to a stream."""
    try:
        yield
    except httpx.ResponseNotRead as error:
        response = getattr(error.__context__, "response", None)
        if not isinstance(response, httpx.Response):
            raise
        raise errors.ModelHTTPError(response.status_code, model.model_name, response.reason_phrase) from None


def is_model_failure(error: Exception) -> bool:
    """Return True if the provider accepted the request that raised `error`, and then gave no usable response."""
    if isinstance(error, errors.ModelConnectionError):
        return error.phase not in ("pool", "connect")
    if isinstance(error, errors.ModelHTTPError):
        return error.in_stream or error.status_code < 300 or error.status_code in MODEL_FAILURE_STATUSES
    return not isinstance(error, errors.UserError)


def build_refusal_error(invocation: AgentInvocation) -> AgentError:
    return AgentError(f"The model {invocation.model} refused to continue. Reword the task, or choose another model.")


async def send_metered_request[ResponseT](
    invocation: AgentInvocation, send_request: Callable[[], Awaitable[ResponseT]]
) -> ResponseT:
    """Check the usage limits and call `send_request`, retrying both after a TransientError.

    The error is raised once `MODEL_RETRY_DELAYS_SECONDS` is exhausted, or if its `retry_after` exceeds
    `MAX_RETRY_DELAY_SECONDS`.
    """
    retry_delays = iter(MODEL_RETRY_DELAYS_SECONDS)
    while True:
        try:
            await invocation.usage_limiter.check_limits(invocation.model)
            return await send_request()
        except TransientError as error:
            delay_seconds = next(retry_delays, None)
            retry_after_seconds = error.retry_after or 0
            if delay_seconds is None or retry_after_seconds > MAX_RETRY_DELAY_SECONDS:
                raise
            await invocation.write_entry("notice", f"{error} Trying again.")
            await asyncio.sleep(max(retry_after_seconds, delay_seconds) * random.uniform(1, 1.2))
