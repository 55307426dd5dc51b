"""A scripted language model behind the providers' HTTP APIs, so that real clients run against it unchanged.

Example:
    def script(conversation):
        return select_next_reply(conversation, call_tool("shell", command="ls"), reply_with_text("Done."))

    with ScriptedModel(script) as model:
        os.environ.update(model.env)
"""

from kit_simulator.model.script import (
    Conversation,
    Message,
    Reply,
    Script,
    ToolCall,
    call_tool,
    call_tool_with_raw_arguments,
    combine_replies,
    exceed_context_window,
    exceed_output_limit,
    fail_generation,
    hang_request,
    reply_with_error,
    reply_with_refusal,
    reply_with_text,
    select_next_reply,
    send_body,
    send_keep_alives,
    truncate_response,
)
from kit_simulator.model.server import RecordedRequest, ScriptedModel

__all__ = [
    "Conversation",
    "Message",
    "RecordedRequest",
    "Reply",
    "Script",
    "ScriptedModel",
    "ToolCall",
    "call_tool",
    "call_tool_with_raw_arguments",
    "combine_replies",
    "exceed_context_window",
    "exceed_output_limit",
    "fail_generation",
    "hang_request",
    "reply_with_error",
    "reply_with_refusal",
    "reply_with_text",
    "select_next_reply",
    "send_body",
    "send_keep_alives",
    "truncate_response",
]
