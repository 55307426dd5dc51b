"""The HTTP server of the scripted model: validates each request, calls the script and counts tokens."""

import asyncio
import json
import secrets
import time
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from http.client import responses as status_phrases
from typing import Self

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from kit_simulator.model import anthropic, chat, responses
from kit_simulator.model.cache import PromptCache
from kit_simulator.model.provider import (
    Json,
    ParsedRequest,
    ProviderApi,
    RequestError,
    TokenUsage,
    estimate_token_count,
)
from kit_simulator.model.script import Conversation, Reply, Script
from kit_simulator.serving import serve_in_thread

_PROVIDERS_BY_PATH: frozendict[str, ProviderApi] = frozendict(
    {"/v1/messages": anthropic, "/v1/chat/completions": chat, "/v1/responses": responses}
)


@dataclass(slots=True)
class RecordedRequest:
    """A request that reached the script. `usage` is set only if the response was billed."""

    path: str
    headers: dict[str, str]
    body: Json
    conversation: Conversation
    received_at: float  # time.monotonic()
    reply: Reply | None = None
    usage: TokenUsage | None = None


class ScriptedModel:
    """A model server, used as a context manager, that answers each request with the reply of `script`.

    `seconds` is the monotonic clock by which prompt cache entries expire.
    """

    def __init__(
        self,
        script: Script,
        *,
        context_window: int = 1_000_000,
        seconds: Callable[[], float] = time.monotonic,
        port: int = 0,
    ) -> None:
        self.script = script
        self.context_window = context_window
        self.api_key = "scripted-" + secrets.token_hex(12)
        self.url = ""
        self.requests: list[RecordedRequest] = []
        self.rejections: list[str] = []  # error messages of requests that failed validation
        self._cache = PromptCache(seconds)
        self._port = port
        self._exit_stack = ExitStack()
        self._executor = ThreadPoolExecutor(256, "script")  # scripts may block, each holding a thread
        self._is_closing = False

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that point the Anthropic and OpenAI clients at this server."""
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": self.api_key,
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": self.api_key,
        }

    def __enter__(self) -> Self:
        routes = [
            Route(path, partial(self._handle_request, provider), methods=["POST"])
            for path, provider in _PROVIDERS_BY_PATH.items()
        ]
        routes.append(Route("/v1/messages/count_tokens", partial(self._handle_request, anthropic), methods=["POST"]))
        self.url = self._exit_stack.enter_context(serve_in_thread(Starlette(routes=routes), port=self._port))
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        self._exit_stack.close()
        self._executor.shutdown(wait=False, cancel_futures=True)

    async def _handle_request(self, provider: ProviderApi, request: Request) -> Response:
        try:
            body, parsed_request, conversation = await self._parse_request(provider, request)
        except RequestError as error:
            self.rejections.append(str(error))
            return _build_error_response(provider, error)
        input_token_count = sum(estimate_token_count(block.text) for block in parsed_request.blocks)
        if request.url.path.endswith("/count_tokens"):
            return JSONResponse({"input_tokens": input_token_count})
        if input_token_count > self.context_window:
            return _build_error_response(
                provider, provider.build_context_length_error(input_token_count, self.context_window)
            )

        recorded = RecordedRequest(request.url.path, dict(request.headers), body, conversation, time.monotonic())
        self.requests.append(recorded)
        try:
            reply = await asyncio.get_running_loop().run_in_executor(self._executor, self.script, conversation)
        except Exception:
            # Status 400, because clients silently retry a 500.
            return _build_error_response(provider, RequestError(f"The script failed: {traceback.format_exc(limit=-2)}"))
        recorded.reply = reply
        if reply.finish_reason == "hang":
            while not self._is_closing and not await request.is_disconnected():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            return _build_error_response(provider, RequestError("Gateway Timeout", 504))
        if reply.content_type is not None:
            return Response(reply.text, media_type=reply.content_type)
        if reply.finish_reason == "overflow":
            return _build_error_response(
                provider, provider.build_context_length_error(input_token_count, input_token_count - 1)
            )
        if reply.status != 200:
            message = (
                f"model: {parsed_request.model}"
                if reply.status == 404
                else status_phrases.get(reply.status, "Overloaded")
            )
            return _build_error_response(
                provider, RequestError(reply.text or message, reply.status, reply.code), reply.retry_after
            )

        cached_count, written_count = self._cache.record_request(
            parsed_request.model, parsed_request.blocks, lookback_block_count=parsed_request.lookback_block_count
        )
        output_token_count = 1 + estimate_token_count(
            reply.text + "".join(call.name + call.raw_arguments for call in reply.tool_calls)
        )
        ttl_seconds = next((block.ttl_seconds for block in reversed(parsed_request.blocks) if block.ttl_seconds), None)
        recorded.usage = usage = TokenUsage(
            input_token_count, cached_count, written_count, output_token_count, ttl_seconds
        )
        media_type = "text/event-stream" if body.get("stream") else "application/json"
        if reply.finish_reason != "keep_alive":
            return StreamingResponse([_format_body(provider, body, reply, usage)], media_type=media_type)
        has_content = bool(reply.text or reply.tool_calls)
        prefix = _format_body(provider, body, replace(reply, finish_reason="truncated"), usage) if has_content else ""
        keep_alive = ": keep-alive\n\n" if body.get("stream") else " "
        return StreamingResponse(self._iterate_keep_alives(prefix, keep_alive), media_type=media_type)

    async def _iterate_keep_alives(self, prefix: str, keep_alive: str) -> AsyncIterator[str]:
        yield prefix
        while not self._is_closing:
            yield keep_alive
            await asyncio.sleep(0.05)

    async def _parse_request(self, provider: ProviderApi, request: Request) -> tuple[Json, ParsedRequest, Conversation]:
        """Authenticate and parse `request`. Raise `RequestError` if it is invalid."""
        api_keys = [request.headers.get("authorization", "").removeprefix("Bearer ")]
        if provider is anthropic:
            api_keys.append(request.headers.get("x-api-key", ""))
        if self.api_key not in api_keys:
            raise RequestError("Incorrect API key provided.", 401)
        if provider is anthropic and "anthropic-version" not in request.headers:
            raise RequestError("anthropic-version: header is required")
        try:
            body = await request.json()
            if request.url.path == "/v1/messages" and "max_tokens" not in body:
                raise RequestError("max_tokens: Field required")
            parsed_request = provider.parse_request(body)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise RequestError(f"The request is malformed: {error!r}") from None
        return body, parsed_request, parsed_request.build_conversation()


def _format_body(provider: ProviderApi, request_body: Json, reply: Reply, usage: TokenUsage) -> str:
    if request_body.get("stream"):
        return "".join(
            (f"event: {name}\n" if name else "") + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
            for name, data in provider.stream_response(request_body, reply, usage)
        )
    if provider is anthropic and reply.finish_reason == "error":  # a non-streaming message has no error field
        return json.dumps(provider.serialize_error(RequestError("Overloaded", 529)))
    text = json.dumps(provider.build_response(request_body, reply, usage))
    return text[: len(text) // 2] if reply.finish_reason == "truncated" else text


def _build_error_response(provider: ProviderApi, error: RequestError, retry_after: float | None = None) -> Response:
    headers = {} if retry_after is None else {"retry-after": f"{retry_after:g}"}
    return JSONResponse(provider.serialize_error(error), error.status, headers)
