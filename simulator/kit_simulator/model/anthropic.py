"""Anthropic's Messages API."""

import json
from dataclasses import replace

from kit_simulator.model.provider import (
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

CACHE_LOOKBACK_BLOCK_COUNT = 20
MAX_BREAKPOINT_COUNT = 4
_ERROR_TYPES = frozendict(
    {
        400: "invalid_request_error",
        401: "authentication_error",
        402: "billing_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        529: "overloaded_error",
    }
)


def _get_cache_ttl_seconds(value: Json) -> float | None:
    cache_control = value.get("cache_control")
    if not cache_control:
        return None
    return 3600 if cache_control.get("ttl") == "1h" else 300


def _add_content_blocks(request: ParsedRequest, role: str, content: str | list[Json]) -> list[Json]:
    """Add `content` to `request.blocks`, and return it as a list of content blocks."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for block in blocks:
        if block.get("type") == "text" and not block["text"].strip():
            raise RequestError("messages: text content blocks must be non-empty")
        request.add_block(
            [role, {key: value for key, value in block.items() if key != "cache_control"}],
            _get_cache_ttl_seconds(block),
        )
    return blocks


def parse_request(body: Json) -> ParsedRequest:
    request = ParsedRequest(body["model"], lookback_block_count=CACHE_LOOKBACK_BLOCK_COUNT)
    for tool in _add_content_blocks(request, "tool", body.get("tools", [])):
        request.tools.append(tool["name"])
    if len(set(request.tools)) < len(request.tools):
        raise RequestError("tools: Tool names must be unique.")
    request.system.append(extract_text(_add_content_blocks(request, "system", body.get("system") or [])))
    # Changing these parameters invalidates the cached messages, but not the cached tools and system text.
    request.add_block([body.get("thinking"), body.get("output_config"), body.get("tool_choice")])
    for message in body["messages"]:
        blocks = _add_content_blocks(request, message["role"], message["content"])
        if not blocks:
            raise RequestError("messages: all messages must have non-empty content")
        if message["role"] == "assistant":
            request.require_tool_results()
            tool_uses = [block for block in blocks if block["type"] == "tool_use"]
            if not all(isinstance(tool_use["input"], dict) for tool_use in tool_uses):
                raise RequestError("tool_use.input: Input should be a valid dictionary")
            request.add_assistant_message(
                extract_text(blocks),
                [ToolCall(tool_use["name"], json.dumps(tool_use["input"]), tool_use["id"]) for tool_use in tool_uses],
            )
        elif message["role"] == "system":
            request.system.append(extract_text(blocks))
        else:
            _add_user_blocks(request, blocks)
    if ttl_seconds := _get_cache_ttl_seconds(body):
        request.blocks[-1] = replace(request.blocks[-1], ttl_seconds=ttl_seconds)
    breakpoint_ttls = [block.ttl_seconds for block in request.blocks if block.ttl_seconds]
    if len(breakpoint_ttls) > MAX_BREAKPOINT_COUNT:
        raise RequestError(f"A maximum of 4 blocks with cache_control may be provided. Found {len(breakpoint_ttls)}.")
    if breakpoint_ttls != sorted(breakpoint_ttls, reverse=True):
        raise RequestError("cache_control: a ttl='1h' block must not come after a ttl='5m' block.")
    return request


def _add_user_blocks(request: ParsedRequest, blocks: list[Json]) -> None:
    prompt_texts = []
    for block in blocks:
        if block["type"] == "tool_result":
            request.add_tool_result(block["tool_use_id"], extract_text(block.get("content")))
        elif block["type"] == "text":
            request.require_tool_results()
            # Claude Code adds reminders to any message, so they do not count as a new prompt.
            if block["text"].lstrip().startswith("<system-reminder>"):
                request.system.append(block["text"])
            else:
                prompt_texts.append(block["text"])
    if prompt_texts:
        request.add_user_message("\n".join(prompt_texts))


def serialize_error(error: RequestError) -> Json:
    fields = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": str(error)}
    return {"type": "error", "error": fields | ({"details": {"error_code": error.code}} if error.code else {})}


def build_context_length_error(token_count: int, context_window: int) -> RequestError:
    return RequestError(f"prompt is too long: {token_count} tokens > {context_window} maximum")


def build_response(body: Json, reply: Reply, usage: TokenUsage) -> Json:
    content: list[Json] = [{"type": "text", "text": reply.text}] if reply.text else []
    content += [
        {"type": "tool_use", "id": generate_id("toolu_"), "name": call.name, "input": call.arguments}
        for call in reply.tool_calls
    ]
    default_stop_reason = "tool_use" if reply.tool_calls else "end_turn"
    return {
        "id": generate_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": content,
        "stop_reason": {"refusal": "refusal", "length": "max_tokens"}.get(reply.finish_reason, default_stop_reason),
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.input - usage.cached - usage.cache_written,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": usage.cache_written,
            "cache_creation": {
                "ephemeral_5m_input_tokens": 0 if usage.cache_ttl_seconds == 3600 else usage.cache_written,
                "ephemeral_1h_input_tokens": usage.cache_written if usage.cache_ttl_seconds == 3600 else 0,
            },
            "output_tokens": usage.output,
        },
    }


def stream_response(body: Json, reply: Reply, usage: TokenUsage) -> ServerSentEvents:
    def build_event(kind: str, **fields: object) -> tuple[str, Json]:
        return kind, {"type": kind, **fields}

    message = build_response(body, reply, usage)
    initial_usage = message["usage"] | {"output_tokens": 1}
    yield build_event("message_start", message=message | {"content": [], "stop_reason": None, "usage": initial_usage})
    yield build_event("ping")
    calls = iter(reply.tool_calls)
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty_block = block | {"text": ""}
            deltas = [{"type": "text_delta", "text": chunk} for chunk in split_into_chunks(block["text"])]
        else:
            empty_block = block | {"input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": chunk}
                for chunk in split_into_chunks(next(calls).raw_arguments)
            ]
        yield build_event("content_block_start", index=index, content_block=empty_block)
        yield from (build_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield build_event("content_block_stop", index=index)
    if reply.finish_reason == "error":
        yield "error", serialize_error(RequestError("Overloaded", 529))
    if reply.finish_reason in ("truncated", "error"):
        return
    final_delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield build_event("message_delta", delta=final_delta, usage={"output_tokens": usage.output})
    yield build_event("message_stop")
