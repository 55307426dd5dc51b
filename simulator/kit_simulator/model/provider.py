"""What the provider APIs share: their interface, the parsed request, and the pairing of tool calls and results."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from kit_simulator.model.script import Conversation, Message, Reply, ToolCall

type Json = dict[str, Any]
type ServerSentEvents = Iterator[tuple[str | None, Json | str]]  # the name and data of each server-sent event


class RequestError(Exception):
    """An error response with the HTTP `status` and the provider's error `code`."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True, slots=True)
class Block:
    """The unit in which a prompt is counted and cached."""

    text: str
    ttl_seconds: float | None = None  # set if the block is a cache breakpoint


@dataclass(frozen=True, slots=True)
class TokenUsage:
    input: int  # includes `cached` and `cache_written`
    cached: int
    cache_written: int
    output: int
    cache_ttl_seconds: float | None = None  # a longer TTL has a higher price


def estimate_token_count(text: str) -> int:
    return (len(text) + 3) // 4


def generate_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def split_into_chunks(text: str) -> list[str]:
    """Split `text` in the middle, so that a streaming client has to concatenate the chunks."""
    return [chunk for chunk in (text[: len(text) // 2], text[len(text) // 2 :]) if chunk]


def extract_text(content: str | list[Json] | None) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if "text" in part)
    return content or ""


@dataclass(slots=True)
class ParsedRequest:
    """A provider-independent request. `blocks` is in cache prefix order: tools, system text, messages."""

    model: str
    tools: list[str] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    pending_calls: dict[str, ToolCall] = field(default_factory=dict)
    # How many blocks before a breakpoint a cache hit may end. None if caching is automatic.
    lookback_block_count: int | None = None

    def add_block(self, value: object, ttl_seconds: float | None = None) -> None:
        self.blocks.append(Block(json.dumps(value, ensure_ascii=False), ttl_seconds))

    def add_user_message(self, text: str) -> None:
        self.require_tool_results()
        self.messages.append(Message("user", text))

    def add_assistant_message(self, text: str, calls: list[ToolCall]) -> None:
        self.pending_calls.update({call.id: call for call in calls})
        self.messages.append(Message("assistant", text, tuple(calls)))

    def add_tool_result(self, call_id: str, text: str) -> None:
        if call_id not in self.pending_calls:
            raise RequestError(f"The tool result {call_id} answers no tool call of the message before it.")
        self.pending_calls.pop(call_id).result = text

    def require_tool_results(self) -> None:
        """Raise `RequestError` if a tool call has no result."""
        if self.pending_calls:
            raise RequestError(f"Tool calls have no result right after them: {', '.join(self.pending_calls)}.")

    def build_conversation(self) -> Conversation:
        self.require_tool_results()
        if not self.messages:
            raise RequestError("At least one message is required.")
        return Conversation(self.model, "\n".join(self.system), tuple(self.tools), tuple(self.messages))


class ProviderApi(Protocol):
    """The interface that the modules `anthropic`, `chat` and `responses` implement."""

    def parse_request(self, body: Json) -> ParsedRequest: ...

    def serialize_error(self, error: RequestError) -> Json: ...

    def build_context_length_error(self, token_count: int, context_window: int) -> RequestError: ...

    def build_response(self, body: Json, reply: Reply, usage: TokenUsage) -> Json: ...

    def stream_response(self, body: Json, reply: Reply, usage: TokenUsage) -> ServerSentEvents: ...
