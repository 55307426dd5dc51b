"""Parses a provider's response as it passes through the gateway, to find its usage, its end and any failure.

Supports the Messages, Chat Completions and Responses protocols, with and without streaming.
"""

from dataclasses import dataclass
from typing import Any

from kit_worker.agent.finish_reasons import TRUNCATED_RESPONSE_MESSAGE, UnfinishedReason, check_finish_reason
from kit_worker.agent.tools.calls import parse_json_object

_LENGTH_REASONS = ("max_tokens", "model_context_window_exceeded", "length", "incomplete")
_REFUSAL_REASONS = ("refusal", "content_filter")
# The HTTP status that is equivalent to an error's code or type, in order of precedence. Any other error is transient.
_ERROR_STATUSES = frozendict(
    {
        "rate_limit_error": 429,
        "rate_limit_exceeded": 429,
        "context_length_exceeded": 400,
        "invalid_prompt": 400,
        "invalid_request_error": 400,
        "request_too_large": 413,
    }
)


@dataclass(frozen=True, slots=True)
class ResponseFailure:
    message: str
    status: int | None = None  # None if the provider named no status


def _coerce_object(value: object) -> dict[str, Any]:
    """Return `value` if it is a JSON object, else an empty one."""
    return value if isinstance(value, dict) else {}


def _list_objects(value: object) -> list[dict[str, Any]]:
    return [_coerce_object(element) for element in value] if isinstance(value, list) else []


def _has_text(value: object) -> bool:
    return bool(value.strip() if isinstance(value, str) else value)


def _parse_error(error: object) -> ResponseFailure:
    code, error_type = _coerce_object(error).get("code"), _coerce_object(error).get("type")
    status = next((status for name, status in _ERROR_STATUSES.items() if name in (code, error_type)), None)
    return ResponseFailure(str(error), code if isinstance(code, int) and 400 <= code < 600 else status)


class ResponseMonitor:
    """Call `add_chunk` for each chunk of the body, then `close`. Malformed input does not raise."""

    def __init__(self, endpoint: str, *, is_stream: bool, should_require_finish_reason: bool = True) -> None:
        self.endpoint = endpoint
        self.is_stream = is_stream
        self.byte_count = 0
        self.usage: dict[str, Any] = {}  # the provider's own fields
        self.has_started = False  # True once an event other than a keep-alive or an error has arrived
        self.has_ended = False  # True once the protocol's terminal event has arrived
        self.failure: ResponseFailure | None = None
        self._should_require_finish_reason = should_require_finish_reason
        self._buffer = bytearray()
        self._finish_reason: object = None
        self._has_output = False

    def add_chunk(self, chunk: bytes) -> None:
        self.byte_count += len(chunk)
        self._buffer += chunk
        if self.is_stream and b"\n" in chunk:
            *lines, self._buffer = self._buffer.split(b"\n")
            for line in lines:
                self._read_line(bytes(line))

    def close(self) -> None:
        """Read what remains of the body, and set `failure` if the response is truncated."""
        if self.is_stream:
            self._read_line(bytes(self._buffer))
        elif body := parse_json_object(bytes(self._buffer)):
            self._read_event(body)
        if not self.has_ended and not self.failure:
            self.failure = ResponseFailure(
                TRUNCATED_RESPONSE_MESSAGE if self.has_started else "The body holds no response."
            )

    def get_unfinished_reason(self) -> UnfinishedReason | None:
        """Return "length" at a token limit, "empty" if there is no text, tool call or refusal, else None."""
        if self._finish_reason in _LENGTH_REASONS:
            return "length"
        return None if self._has_output or self._finish_reason in _REFUSAL_REASONS else "empty"

    def _read_line(self, line: bytes) -> None:
        field, _, data = line.partition(b":")
        if field != b"data":
            return
        if data.strip() == b"[DONE]":
            self.has_ended |= self.has_started and not self._should_require_finish_reason
        elif (event := parse_json_object(data)) and event.get("type") not in ("ping", "keepalive"):
            self._read_event(dict(event))

    def _read_event(self, event: Any) -> None:
        # A stream's event wraps the object that is the whole body of a response that is not streamed.
        body = _coerce_object(event.get("response") or event.get("message")) or event
        # Anthropic counts input in the first event and output in the last. Each count is a total so far.
        self.usage |= {name: count for name, count in _coerce_object(body.get("usage")).items() if count is not None}
        if (error := body.get("error")) or event.get("type") == "error":
            self.failure = self.failure or _parse_error(error or event)
            return
        self.has_started = True
        if self.endpoint == "responses":
            self._read_responses_event(event, body)
        elif self.endpoint == "chat/completions":
            self._read_chat_event(event)
        else:
            self._read_messages_event(event, body)
        if message := check_finish_reason(self._finish_reason):
            self.failure = self.failure or ResponseFailure(message)

    def _read_messages_event(self, event: dict[str, Any], body: dict[str, Any]) -> None:
        delta = _coerce_object(event.get("delta"))
        self._finish_reason = delta.get("stop_reason") or body.get("stop_reason") or self._finish_reason
        for block in (delta, _coerce_object(event.get("content_block")), *_list_objects(body.get("content"))):
            self._has_output |= _has_text(block.get("text")) or block.get("type") == "tool_use"
        is_last_event = not self.is_stream or event.get("type") == "message_stop"
        is_token_count = "input_tokens" in event  # the response of `count_tokens`, which has no finish reason
        self.has_ended |= (is_last_event and bool(self._finish_reason)) or is_token_count

    def _read_chat_event(self, event: dict[str, Any]) -> None:
        for choice in _list_objects(event.get("choices")):
            message = _coerce_object(choice.get("delta") or choice.get("message"))
            self._has_output |= any(_has_text(message.get(key)) for key in ("content", "tool_calls", "refusal"))
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            self.has_ended |= bool(self._finish_reason) or not self.is_stream

    def _read_responses_event(self, event: dict[str, Any], body: dict[str, Any]) -> None:
        for item in _list_objects(body.get("output")) + _list_objects([event["item"]] if "item" in event else None):
            parts = _list_objects(item.get("content")) if item.get("type") == "message" else []
            self._has_output |= item.get("type") not in ("message", "reasoning")
            self._has_output |= any(_has_text(part.get("text") or part.get("refusal")) for part in parts)
        status = str(event.get("type")).removeprefix("response.") if self.is_stream else body.get("status")
        if status in ("completed", "incomplete", "failed", "cancelled"):
            is_filtered = _coerce_object(body.get("incomplete_details")).get("reason") == "content_filter"
            self._finish_reason = "content_filter" if is_filtered else status
            self.has_ended = True
