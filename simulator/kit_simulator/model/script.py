"""The provider-independent input (`Conversation`) and output (`Reply`) of a script, and the reply constructors."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(slots=True)
class ToolCall:
    name: str
    raw_arguments: str  # the arguments as JSON text, which a script may leave malformed
    id: str = ""
    result: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        """The parsed `raw_arguments`, or an empty dict if they are not a JSON object."""
        try:
            value = json.loads(self.raw_arguments)
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["user", "assistant"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # set on assistant messages; each call includes its result


@dataclass(frozen=True, slots=True)
class Conversation:
    model: str
    system: str
    tools: tuple[str, ...]  # tool names
    messages: tuple[Message, ...]

    @property
    def prompts(self) -> list[str]:
        return [message.text for message in self.messages if message.role == "user"]

    @property
    def prompt(self) -> str:
        """The text of the latest user message."""
        return self.prompts[-1] if self.prompts else ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tool calls since the latest user message."""
        calls: list[ToolCall] = []
        for message in self.messages:
            calls = [] if message.role == "user" else [*calls, *message.tool_calls]
        return calls

    @property
    def role(self) -> str | None:
        """The name in the first `# Role: name` line.

        User messages are searched too, because an agent program may send the role's system prompt as one.
        """
        match = re.search(r"^# Role: (\S+)", "\n".join([self.system, *self.prompts]), re.MULTILINE)
        return match[1] if match else None

    @property
    def text(self) -> str:
        """The system prompt and all messages, tool arguments and tool results, as one string."""
        parts = [self.system]
        for message in self.messages:
            parts.append(message.text)
            parts += [f"{call.raw_arguments}\n{call.result}" for call in message.tool_calls]
        return "\n".join(parts)


@dataclass(frozen=True, slots=True)
class Reply:
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: Literal["normal", "refusal", "length", "overflow", "hang", "keep_alive", "truncated", "error"] = (
        "normal"
    )
    status: int = 200
    retry_after: float | None = None
    code: str | None = None  # the provider's error code
    content_type: str | None = None  # if set, `text` is the whole HTTP body


type Script = Callable[[Conversation], Reply]


def reply_with_text(text: str) -> Reply:
    return Reply(text)


def call_tool(name: str, /, **arguments: Any) -> Reply:
    return call_tool_with_raw_arguments(name, json.dumps(arguments))


def call_tool_with_raw_arguments(name: str, raw: str = '{"path": ') -> Reply:
    """Return a call of the tool `name` with `raw` as its argument text. The default is malformed JSON."""
    return Reply(tool_calls=(ToolCall(name, raw),))


def combine_replies(*replies: Reply) -> Reply:
    """Return one reply with the text and the tool calls of all `replies`."""
    return Reply(
        "".join(reply.text for reply in replies), tuple(call for reply in replies for call in reply.tool_calls)
    )


def exceed_output_limit(reply: Reply) -> Reply:
    """Return `reply` with the finish reason for reaching the output token limit."""
    return replace(reply, finish_reason="length")


def reply_with_error(
    status: int, retry_after: float | None = None, *, message: str = "", code: str | None = None
) -> Reply:
    return Reply(message, status=status, retry_after=retry_after, code=code)


def reply_with_refusal(text: str = "I cannot help with that.") -> Reply:
    return Reply(text, finish_reason="refusal")


def exceed_context_window() -> Reply:
    """Return the provider's error for a request that exceeds the context window."""
    return Reply(finish_reason="overflow")


def hang_request() -> Reply:
    """Return a reply that sends no response until the client disconnects."""
    return Reply(finish_reason="hang")


def send_keep_alives(reply: Reply | None = None) -> Reply:
    """Send status 200 and the truncated `reply`, if any, then only keep-alives until the client disconnects."""
    return replace(reply or Reply(), finish_reason="keep_alive")


def truncate_response(reply: Reply) -> Reply:
    """Send status 200 and a body that ends, without a transport error, before the finish reason of `reply`."""
    return replace(reply, finish_reason="truncated")


def fail_generation(reply: Reply) -> Reply:
    """Send status 200 and the content and usage of `reply`, followed by the API's report of a server failure."""
    return replace(reply, finish_reason="error")


def send_body(content_type: str, body: str) -> Reply:
    """Send status 200 with exactly `body`, as a proxy in front of the provider may."""
    return Reply(body, content_type=content_type)


def select_next_reply(conversation: Conversation, *replies: Reply) -> Reply:
    """Return the first of `replies` whose tool calls are not in the conversation since the latest prompt.

    After the last of `replies`, return the text "Done." to end the turn.
    """
    remaining_call_count = len(conversation.tool_calls)
    for reply in replies:
        if remaining_call_count <= 0:
            return reply
        remaining_call_count -= max(1, len(reply.tool_calls))
    return reply_with_text("Done.")
