"""The SDKs of providers with protocols of their own, against a local server that sends fixed bodies."""

import asyncio
import json
import struct
import zlib
from importlib import import_module

import pytest
from starlette.responses import StreamingResponse

from kit_core.errors import TransientError
from kit_simulator.serving import serve_in_thread
from kit_worker.agent import providers
from tests.support.agent import AgentHarness

pytestmark = pytest.mark.slow  # importing these SDKs takes half a minute


def encode_sse(event):
    return f"data: {json.dumps(event)}\n\n".encode()


def encode_chat_chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": finish_reason}
    return encode_sse({"id": "1", "created": 1, "model": "m", "object": "chat.completion.chunk", "choices": [choice]})


def encode_gemini_chunk(text, **fields):
    return encode_sse({"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **fields}]})


def encode_aws_event(event_type, payload):
    headers = b"".join(
        bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value
        for name, value in ((b":message-type", b"event"), (b":event-type", event_type.encode()))
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


SSE_COMMENT = b": keep-alive\n\n"
CHAT_STREAM = (
    encode_chat_chunk({"content": "Hello."}),
    encode_chat_chunk({}, "stop"),
    encode_chat_chunk({}, "error"),
    SSE_COMMENT,
)
# By provider: a stream's content, its last event on success, its last event on failure, and a keep-alive.
STREAMS = {
    "groq": CHAT_STREAM,
    "huggingface": CHAT_STREAM,
    "mistral": CHAT_STREAM,
    "openrouter": CHAT_STREAM,
    "google": (
        encode_gemini_chunk("Hello."),
        encode_gemini_chunk("", finishReason="STOP"),
        encode_gemini_chunk("", finishReason="MALFORMED_FUNCTION_CALL"),
        b"\n",
    ),
    "cohere": (
        encode_sse({"type": "message-start", "id": "1"})
        + encode_sse({"type": "content-delta", "index": 0, "delta": {"message": {"content": {"text": "Hello."}}}}),
        encode_sse({"type": "message-end", "delta": {"finish_reason": "COMPLETE"}}),
        encode_sse({"type": "message-end", "delta": {"finish_reason": "ERROR"}}),
        SSE_COMMENT,
    ),
    "bedrock": (
        encode_aws_event("messageStart", {"role": "assistant"})
        + encode_aws_event("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Hello."}}),
        encode_aws_event("messageStop", {"stopReason": "end_turn"}),
        encode_aws_event("messageStop", {"stopReason": "malformed_model_output"}),
        encode_aws_event("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": ""}}),
    ),
}


def build_provider(name, url):
    module = import_module(f"pydantic_ai.providers.{name}")
    match name:
        case "bedrock":
            credentials = {"aws_access_key_id": "id", "aws_secret_access_key": "key"}
            return module.BedrockProvider(base_url=url, region_name="us-east-1", **credentials)
        case "openrouter":
            return module.OpenRouterProvider(
                openai_client=import_module("openai").AsyncOpenAI(base_url=url, api_key="key")
            )
        case "huggingface":
            return module.HuggingFaceProvider(base_url=url, api_key="key")
    return getattr(module, f"{name.capitalize()}Provider")(base_url=url, api_key="key")


class FixedResponseServer:
    def __init__(self):
        self.status = 200
        self.headers = {}
        self.body = b""
        self.keep_alive = b""  # if set, repeated after `body` until it is cleared

    async def iter_body(self):
        yield self.body
        while self.keep_alive:
            yield self.keep_alive
            await asyncio.sleep(0.05)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            await StreamingResponse(self.iter_body(), self.status, self.headers)(scope, receive, send)


@pytest.mark.parametrize("provider_name", STREAMS)
async def test_only_a_complete_response_ends_the_turn(monkeypatch, provider_name):
    content, success_event, failure_event, keep_alive = STREAMS[provider_name]
    stream_headers = {"content-type": "text/event-stream"}
    error_headers = {"content-type": "application/json", "x-amzn-errortype": "ModelErrorException"}
    failures = {
        "truncated": (200, stream_headers, content, b""),
        "cut inside an event": (200, stream_headers, content + success_event[:20], b""),
        "empty": (200, stream_headers, b"", b""),
        "HTML": (200, {"content-type": "text/html"}, b"<html><body>Down for maintenance</body></html>", b""),
        "failed": (200, stream_headers, content + failure_event, b""),
        "424": (424, error_headers, b'{"message": "The model failed", "originalStatusCode": 400}', b""),
        "499": (499, error_headers, b'{"error": {"code": 499, "message": "Cancelled", "status": "CANCELLED"}}', b""),
        "keep-alives": (200, stream_headers, content, keep_alive),
    }
    server = FixedResponseServer()
    monkeypatch.setattr(providers, "MODEL_RETRY_DELAYS_SECONDS", ())
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serve_in_thread(server) as url:
        monkeypatch.setattr(providers, "_get_provider", lambda *_: build_provider(provider_name, url))
        model_name = f"{provider_name}/acme/large"
        server.headers = stream_headers
        server.body = content + success_event
        assert await AgentHarness(None, None).run_turn(model=model_name) == "Hello."

        monkeypatch.setenv("KIT_MODEL_TIMEOUT_SECONDS", "2")
        outcomes, request_counts = {}, {}
        for name, response in failures.items():
            server.status, server.headers, server.body, server.keep_alive = response
            agent_harness = AgentHarness(None, None)
            [result] = await asyncio.gather(agent_harness.run_turn(model=model_name), return_exceptions=True)
            outcomes[name] = TransientError if isinstance(result, TransientError) else result
            request_counts[name] = agent_harness.usage_limiter.usage_total.requests
        server.keep_alive = b""
    assert outcomes == dict.fromkeys(failures, TransientError)
    assert request_counts == dict.fromkeys(failures, 1)
