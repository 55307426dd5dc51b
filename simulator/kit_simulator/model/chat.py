"""OpenAI's Chat Completions API."""

import time

from kit_simulator.model.provider import (
    Block,
    Json,
    ParsedRequest,
    RequestError,
    ServerSentEvents,
    TokenUsage,
    extract_text,
    generate_id,
    split_into_chunks,
)
from kit_simulator.model.script import Reply, ToolCall

_CACHE_TTL_SECONDS = frozendict({"30m": 1800, "12h": 12 * 3600})
_ERROR_CODES = frozendict({401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"})


def parse_request(body: Json) -> ParsedRequest:
    request = ParsedRequest(body["model"])
    for tool in body.get("tools") or []:
        request.add_block(tool)
        request.tools.append(tool["function"]["name"])
    for message in body["messages"]:
        request.add_block(message)
        text = extract_text(message.get("content"))
        if message["role"] == "tool":
            request.add_tool_result(message["tool_call_id"], text)
        elif message["role"] == "assistant":
            request.require_tool_results()
            tool_calls = message.get("tool_calls") or []
            if message.get("content") is None and not tool_calls:
                raise RequestError("Invalid value for 'content': expected a string, got null.")
            request.add_assistant_message(
                text,
                [ToolCall(call["function"]["name"], call["function"]["arguments"], call["id"]) for call in tool_calls],
            )
        elif message["role"] == "user":
            request.add_user_message(text)
        else:
            request.system.append(text)
    return apply_cache_options(request, body)


def apply_cache_options(request: ParsedRequest, body: Json) -> ParsedRequest:
    """Mark the cache breakpoints of `request` according to `prompt_cache_options` (GPT-5.6 and later).

    Blocks with `prompt_cache_breakpoint` are breakpoints. So is the last block, unless the mode is `explicit`.
    """
    if (options := body.get("prompt_cache_options")) is None:
        return request
    ttl_seconds = _CACHE_TTL_SECONDS[options.get("ttl", "30m")]
    request.lookback_block_count = len(request.blocks)
    for index, block in enumerate(request.blocks):
        is_implicit_breakpoint = index == len(request.blocks) - 1 and options.get("mode") != "explicit"
        if is_implicit_breakpoint or '"prompt_cache_breakpoint": {' in block.text:
            request.blocks[index] = Block(block.text, ttl_seconds)
    return request


def serialize_cache_usage(usage: TokenUsage) -> Json:
    return {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_written}


def serialize_error(error: RequestError) -> Json:
    error_type = "server_error" if error.status >= 500 else "invalid_request_error"
    code = error.code or _ERROR_CODES.get(error.status)
    return {"error": {"message": str(error), "type": error_type, "param": None, "code": code}}


def build_context_length_error(token_count: int, context_window: int) -> RequestError:
    message = (
        f"This model's maximum context length is {context_window} tokens. "
        f"Your messages resulted in {token_count} tokens."
    )
    return RequestError(message, code="context_length_exceeded")


def build_response(body: Json, reply: Reply, usage: TokenUsage) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None, "refusal": None}
    if reply.finish_reason == "refusal":
        message |= {"content": None, "refusal": reply.text}
    if reply.tool_calls:
        message["tool_calls"] = [
            {
                "id": generate_id("call_"),
                "type": "function",
                "function": {"name": call.name, "arguments": call.raw_arguments},
            }
            for call in reply.tool_calls
        ]
    finish_reason: str = "tool_calls" if reply.tool_calls else "stop"
    if reply.finish_reason in ("length", "error"):
        finish_reason = reply.finish_reason
    return {
        "id": generate_id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "prompt_tokens_details": serialize_cache_usage(usage),
        },
    }


def stream_response(body: Json, reply: Reply, usage: TokenUsage) -> ServerSentEvents:
    completion = build_response(body, reply, usage)
    common_fields: Json = completion | {"object": "chat.completion.chunk", "choices": [], "usage": None}
    choice = completion["choices"][0]

    def build_chunk(delta: Json, finish_reason: str | None = None) -> tuple[None, Json]:
        return None, common_fields | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    yield build_chunk({"role": "assistant"})
    for key in ("content", "refusal"):
        yield from (build_chunk({key: fragment}) for fragment in split_into_chunks(choice["message"][key] or ""))
    for index, call in enumerate(choice["message"].get("tool_calls", [])):
        yield build_chunk({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        for fragment in split_into_chunks(call["function"]["arguments"]):
            yield build_chunk({"tool_calls": [{"index": index, "function": {"arguments": fragment}}]})
    if reply.finish_reason == "truncated":
        return
    yield build_chunk({}, choice["finish_reason"])
    if (body.get("stream_options") or {}).get("include_usage"):
        yield None, common_fields | {"usage": completion["usage"]}
    yield None, "[DONE]"
