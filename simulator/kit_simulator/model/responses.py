"""OpenAI's Responses API, without stored responses."""

import time
from collections.abc import Iterator

from kit_simulator.model import chat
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

serialize_error = chat.serialize_error
build_context_length_error = chat.build_context_length_error


def parse_request(body: Json) -> ParsedRequest:
    if body.get("previous_response_id"):
        raise RequestError("Previous response not found.", code="previous_response_not_found")
    request = ParsedRequest(body["model"])
    for tool in body.get("tools") or []:
        request.add_block(tool)
        if tool["type"] == "namespace":
            request.tools += [f"{tool['name']}.{nested_tool['name']}" for nested_tool in tool["tools"]]
        else:
            request.tools.append(tool.get("name", tool["type"]))
    if instructions := body.get("instructions"):
        request.add_block(instructions)
        request.system.append(instructions)
    items: list[Json] = (
        [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    )
    for item in items:
        request.add_block(item)
        kind = item.get("type", "message")
        role = item.get("role")
        if kind == "function_call":
            request.add_assistant_message("", [ToolCall(item["name"], item["arguments"], item["call_id"])])
        elif kind == "function_call_output":
            request.add_tool_result(item["call_id"], extract_text(item["output"]))
        elif role == "user":
            request.add_user_message(extract_text(item["content"]))
        elif role == "assistant":
            request.add_assistant_message(extract_text(item["content"]), [])
        elif kind == "message":
            request.system.append(extract_text(item["content"]))
    return chat.apply_cache_options(request, body)


def build_response(body: Json, reply: Reply, usage: TokenUsage) -> Json:
    output: list[Json] = []
    if reply.text:
        part: Json = {"type": "output_text", "text": reply.text, "annotations": []}
        if reply.finish_reason == "refusal":
            part = {"type": "refusal", "refusal": reply.text}
        output.append({"type": "message", "id": generate_id("msg_"), "role": "assistant", "content": [part]})
    for call in reply.tool_calls:
        namespace, _, name = call.name.rpartition(".")
        call_item = {"type": "function_call", "id": generate_id("fc_"), "call_id": generate_id("call_"), "name": name}
        output.append(call_item | {"arguments": call.raw_arguments} | ({"namespace": namespace} if namespace else {}))
    is_incomplete = reply.finish_reason == "length"
    has_failed = reply.finish_reason == "error"
    return {
        "id": generate_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": body["model"],
        "status": "incomplete" if is_incomplete else "failed" if has_failed else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_incomplete else None,
        "error": {"code": "server_error", "message": "The model failed to generate a response."}
        if has_failed
        else None,
        "output": [item | {"status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": usage.input,
            "input_tokens_details": chat.serialize_cache_usage(usage),
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.input + usage.output,
        },
    }


def _iter_item_events(index: int, item: Json) -> Iterator[tuple[str, Json]]:
    location = {"item_id": item["id"], "output_index": index}
    empty_content: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
    yield "output_item.added", {"output_index": index, "item": item | empty_content | {"status": "in_progress"}}
    if item["type"] == "function_call":
        yield from (
            ("function_call_arguments.delta", location | {"delta": chunk})
            for chunk in split_into_chunks(item["arguments"])
        )
        yield "function_call_arguments.done", location | {"name": item["name"], "arguments": item["arguments"]}
    else:
        part = item["content"][0]
        key = "refusal" if part["type"] == "refusal" else "text"
        location |= {"content_index": 0}
        yield "content_part.added", location | {"part": part | {key: ""}}
        yield from (
            (f"{part['type']}.delta", location | {"delta": chunk, "logprobs": []})
            for chunk in split_into_chunks(part[key])
        )
        yield f"{part['type']}.done", location | {key: part[key], "logprobs": []}
        yield "content_part.done", location | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}


def stream_response(body: Json, reply: Reply, usage: TokenUsage) -> ServerSentEvents:
    response = build_response(body, reply, usage)
    initial_fields: Json = {
        "response": response
        | {"status": "in_progress", "output": [], "usage": None}
        | dict.fromkeys(("incomplete_details", "error"))
    }
    events: list[tuple[str, Json]] = [("created", initial_fields), ("in_progress", initial_fields)]
    for index, item in enumerate(response["output"]):
        events += _iter_item_events(index, item)
    if reply.finish_reason != "truncated":
        events.append((response["status"], {"response": response}))
    for sequence_number, (kind, fields) in enumerate(events):
        yield f"response.{kind}", {"type": f"response.{kind}", "sequence_number": sequence_number, **fields}
