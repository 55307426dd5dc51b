"""Holds the messages of a built-in agent's session.

Until compaction, messages are only appended. Every request therefore has the previous one as a cacheable prefix.
"""

import hashlib
from collections.abc import Iterator
from typing import Literal, Self

from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from kit_core.text.markdown import truncate_middle
from kit_worker.agent.providers import CHARACTERS_PER_TOKEN

_INTERRUPTED_CALL_RESULT = (
    "The run was interrupted. This call may or may not have taken effect, so look before you repeat it."
)


def _serialize_message(message: ModelMessage) -> bytes:
    return ModelMessagesTypeAdapter.dump_json([message])[1:-1]  # without the brackets of the list


class MessageHistory:
    def __init__(self, messages: list[ModelMessage] | None = None) -> None:
        self.messages = messages or []
        self._serialized_messages: list[bytes] = []  # caches all but the last message, which may still change

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        """Parse `data`, or raise ValueError.

        Providers require a result for every tool call, so a call that a crash left without one gets an error result.
        """
        history = cls(ModelMessagesTypeAdapter.validate_json(data))
        completed_call_ids = {
            part.tool_call_id for part in history._list_pending_parts() if isinstance(part, ToolReturnPart)
        }
        if responses := history.list_responses():
            for call in responses[-1].tool_calls:
                if call.tool_call_id not in completed_call_ids:
                    history.add_tool_result(call, _INTERRUPTED_CALL_RESULT, is_error=True)
        return history

    def to_json(self) -> bytes:
        self._serialized_messages += map(_serialize_message, self.messages[len(self._serialized_messages) : -1])
        return b"[%b]" % b",".join([*self._serialized_messages, *map(_serialize_message, self.messages[-1:])])

    def compute_cache_key(self) -> str:
        """Return a digest of the first message, which identifies the session until it is compacted."""
        return hashlib.sha256(_serialize_message(self.messages[0])).hexdigest()[:32]

    def list_responses(self) -> list[ModelResponse]:
        return [message for message in self.messages if isinstance(message, ModelResponse)]

    def add_user_prompt(self, text: str) -> None:
        self._add_request_part(UserPromptPart(text))

    def add_tool_result(self, call: ToolCallPart, text: str, *, is_error: bool) -> None:
        outcome: Literal["failed", "success"] = "failed" if is_error else "success"
        self._add_request_part(ToolReturnPart(call.tool_name, text, call.tool_call_id, outcome=outcome))

    def _list_pending_parts(self) -> list[ModelRequestPart]:
        """Return the parts that were added after the last response."""
        last_message = self.messages[-1] if self.messages else None
        return list(last_message.parts) if isinstance(last_message, ModelRequest) else []

    def _add_request_part(self, part: ModelRequestPart) -> None:
        # Some providers require user and assistant messages to alternate, so consecutive parts share one message.
        if unsent_parts := self._list_pending_parts():
            self.messages.pop()
        self.messages.append(ModelRequest([*unsent_parts, part]))

    def estimate_token_count(self) -> int:
        """Return the last response's input and output tokens, plus an estimate for the parts that were added since."""
        responses = self.list_responses()
        reported_count = responses[-1].usage.input_tokens + responses[-1].usage.output_tokens if responses else 0
        unsent_length = sum(len(str(getattr(part, "content", ""))) for part in self._list_pending_parts())
        return reported_count + unsent_length // CHARACTERS_PER_TOKEN

    def estimate_token_growth(self) -> int:
        """Return the number of tokens added since the first request, which is what compaction can save."""
        responses = self.list_responses()
        return self.estimate_token_count() - responses[0].usage.input_tokens if responses else 0

    def format_outline(self) -> str:
        """Return the session as plain text, with long parts truncated, for a model to summarize."""
        return "\n\n".join(self._iter_outline_paragraphs())

    def _iter_outline_paragraphs(self) -> Iterator[str]:
        for message in self.messages:
            for part in message.parts:
                if isinstance(part, UserPromptPart):
                    yield f"User: {truncate_middle(str(part.content), 20_000)}"
                elif isinstance(part, TextPart):
                    yield f"Agent: {truncate_middle(part.content, 6_000)}"
                elif isinstance(part, ToolCallPart):
                    yield f"Agent calls {part.tool_name}: {truncate_middle(part.args_as_json_str(), 1_500)}"
                elif isinstance(part, ToolReturnPart):
                    yield f"Result: {truncate_middle(str(part.content), 1_500)}"
