"""Classifies how a model's response ended. The built-in agent and the gateway apply the same rules."""

from typing import Literal

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model

type UnfinishedReason = Literal["length", "empty"]

REQUIRES_FINISH_REASON_KEY = "openai_chat_streaming_requires_finish_reason"  # a key of `Model.profile`
TRUNCATED_RESPONSE_MESSAGE = "The response ended without a finish reason."
EMPTY_RESPONSE_MESSAGE = "The response was empty."
CONTINUATION_PROMPTS: frozendict[UnfinishedReason, str] = frozendict(
    {
        "length": "Your response was cut off at the limit on output. Go on, in smaller steps.",
        "empty": "Your response was empty. Go on with the task, or give your final answer if it is finished.",
    }
)
# Providers' own finish reasons, in lower case, for a generation that they aborted.
_FAILURE_REASONS = frozenset(
    {"abort", "cancelled", "error", "failed", "insufficient_system_resource", "network_error", "other", "timeout"}
)


def has_finish_reasons(model: Model) -> bool:
    """Return False for a provider whose complete streams have no finish reason, as Snowflake Cortex's for Claude."""
    return model.system != "snowflake"


def check_finish_reason(finish_reason: object) -> str | None:
    """Return an error message if the provider's `finish_reason` reports a failure, else None."""
    is_failure = str(finish_reason).lower() in _FAILURE_REASONS
    return f"The response ended with the finish reason {finish_reason}." if is_failure else None


def check_model_response(model: Model, response: ModelResponse) -> str | None:
    """Return an error message if `response`, read to the end of its stream, failed or is truncated. Else None."""
    provider_reason = (response.provider_details or {}).get("finish_reason")
    if message := check_finish_reason(provider_reason) or check_finish_reason(response.finish_reason):
        return message
    # A Chat Completions stream with no finish reason has raised already: see `providers._get_model`.
    has_finish_reason = response.finish_reason or provider_reason or model.profile.get(REQUIRES_FINISH_REASON_KEY)
    return None if has_finish_reason and response.state == "complete" else TRUNCATED_RESPONSE_MESSAGE
