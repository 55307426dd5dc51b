"""Computes the token counts and the price of a response that passed through the gateway."""

from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from kit_worker.agent.gateway.response_monitor import ResponseMonitor
from kit_worker.agent.interface import ModelUsage
from kit_worker.agent.providers import build_empty_response, compute_response_usage

# By endpoint: the fallback provider and the API flavor with which Pydantic AI parses the `usage` object.
_USAGE_FORMATS = frozendict(
    {
        "messages": ("anthropic", "default"),
        "responses": ("openai", "responses"),
        "chat/completions": ("openai", "chat"),
    }
)
_STREAM_BYTES_PER_CHARACTER = 20  # an estimate that includes the framing of events


def measure_response_usage(model: Model, monitor: ResponseMonitor, request_bytes: int) -> ModelUsage:
    """Return the usage of the response that `monitor` read. `request_bytes` serves for an estimate."""
    fallback_provider, api_flavor = _USAGE_FORMATS[monitor.endpoint]
    response = build_empty_response(model)
    if monitor.usage:
        response.usage = RequestUsage.extract(
            {"model": model.model_name, "usage": monitor.usage},
            provider=model.system,
            provider_url=model.base_url or "",
            provider_fallback=fallback_provider,
            api_flavor=api_flavor,
        )
    bytes_per_character = _STREAM_BYTES_PER_CHARACTER if monitor.is_stream else 1
    character_count = monitor.byte_count // bytes_per_character if monitor.has_started else 0
    return compute_response_usage(response, lambda: request_bytes, character_count, is_partial=not monitor.has_ended)
