"""Proxies an agent program's model requests: adds the API key, records the usage and enforces the budgets.

Requests are serialized, and the usage of one is recorded before the next is sent, so a job exceeds a limit by at most
one request. A response is read to its end even if the program disconnects, because the usage is in its last event.

A response is buffered until it is complete, so that a failed one is retried and the program never receives it. A stream
that lasts longer than `MAX_BUFFER_SECONDS` is forwarded as it arrives, since programs have their own timeouts. If that
stream fails, the turn ends with a TransientError.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from ssl import SSLContext
from typing import Any, Self

import httpx
import orjson
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI
from pydantic_ai.models import Model
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from kit_core.errors import TransientError
from kit_worker.agent import providers
from kit_worker.agent.finish_reasons import UnfinishedReason, has_finish_reasons
from kit_worker.agent.gateway.request_policy import find_request_violation
from kit_worker.agent.gateway.response_monitor import ResponseFailure, ResponseMonitor
from kit_worker.agent.gateway.usage import measure_response_usage
from kit_worker.agent.interface import AgentError, AgentInvocation
from kit_worker.agent.tools.calls import parse_json_object

MAX_BUFFER_SECONDS = 30.0
_FORWARDED_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta", "user-agent")
_MAX_RESPONSE_BYTES = 128 << 20
_COUNT_TOKENS_ENDPOINT = "messages/count_tokens"  # free of charge


@cache
def _get_ssl_context() -> SSLContext:
    return httpx.create_ssl_context()


def build_error_response(status: int, message: str) -> Response:
    """Return an error response in a format that both Anthropic's and OpenAI's clients parse."""
    return JSONResponse({"type": "error", "error": {"type": "invalid_request_error", "message": message}}, status)


class _ForwardedStreamError(Exception):
    """A response failed after a part of it was forwarded, so it cannot be retried."""

    def __init__(self, transient_error: TransientError) -> None:
        self.transient_error = transient_error


@dataclass(slots=True)
class _Exchange:
    """One request of the program, and the reply to it."""

    endpoint: str
    request: httpx.Request
    is_stream: bool
    has_tools: bool
    reply: asyncio.Future[Response] = field(default_factory=asyncio.Future)
    chunks: asyncio.Queue[bytes | None] = field(default_factory=asyncio.Queue)  # None ends the body

    def forward_chunks(self, chunks: list[bytes], content_type: str) -> None:
        """Move `chunks` to the body of the reply, and start the reply if it has not started."""
        if not self.reply.done():
            self.reply.set_result(StreamingResponse(self._iterate_body(), headers={"content-type": content_type}))
        self.chunks.put_nowait(b"".join(chunks))
        chunks.clear()

    async def _iterate_body(self) -> AsyncIterator[bytes]:
        while (chunk := await self.chunks.get()) is not None:
            yield chunk


class ModelGateway:
    """The proxy for one run of a program. It calls `on_fatal_error` with an error that must end the turn."""

    def __init__(
        self,
        invocation: AgentInvocation,
        model: Model,
        timeout_seconds: float,
        on_fatal_error: Callable[[Exception], None],
    ) -> None:
        client: Any = getattr(model, "client", None)
        # Not `isinstance`: the subclasses for cloud platforms sign requests and build paths differently.
        if type(client) is AsyncAnthropic:
            self.endpoints, path_prefix = ["messages", _COUNT_TOKENS_ENDPOINT], "/v1/"
        elif type(client) is AsyncOpenAI:
            self.endpoints, path_prefix = ["responses", "chat/completions"], "/"
        else:
            raise AgentError(
                f"The target {invocation.target} cannot use {invocation.model}. Programs need a provider that "
                "supports Anthropic's or OpenAI's protocol. The built-in target can use every provider."
            )
        self._invocation = invocation
        self._model = model
        self._on_fatal_error = on_fatal_error
        self._timeout_seconds = timeout_seconds
        self._http_client = httpx.AsyncClient(
            base_url=str(client.base_url).rstrip("/") + path_prefix,
            headers=client.auth_headers | {"content-type": "application/json"},
            timeout=httpx.Timeout(None, connect=10),
            verify=_get_ssl_context(),
            follow_redirects=False,
        )
        self._request_lock = asyncio.Lock()
        self._relay_tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._has_seen_tools = False
        self.unfinished_reason: UnfinishedReason | None = None  # of the agent's latest response
        self.response_count = 0
        # Set when the program sends a request other than its first: it has completed a step and waits for the model.
        self.step_completed_event = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_closed = True
        try:
            if self._relay_tasks:  # a program may exit on the last event, before its usage is recorded
                await asyncio.wait(self._relay_tasks, timeout=2)
        finally:
            for relay_task in self._relay_tasks:
                relay_task.cancel()
            await asyncio.gather(*self._relay_tasks, return_exceptions=True)
            await self._http_client.aclose()

    async def handle_request(self, request: Request) -> Response:
        """Validate the program's `request`, send it to the provider, and return the reply."""
        endpoint = request.path_params["endpoint"]
        model_name = self._model.model_name
        if endpoint not in self.endpoints:
            return build_error_response(
                404, f"For {self._invocation.model} the gateway serves only /v1/{', /v1/'.join(self.endpoints)}."
            )
        body = dict(parse_json_object(await request.body()) or {})
        allowed_model_names = (model_name, self._invocation.model)
        violation = find_request_violation(body, allowed_model_names) if body else "The body is not a JSON object."
        if violation:
            await self._invocation.write_entry("notice", f"The gateway refused a request. {violation}")
            return build_error_response(400, violation)
        body["model"] = model_name
        if endpoint == "chat/completions" and body.get("stream"):
            body["stream_options"] = {"include_usage": True}
        try:
            content = orjson.dumps(body)
        except orjson.JSONEncodeError as error:
            return build_error_response(400, f"The body is not valid JSON: {error}")
        headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
        upstream_request = self._http_client.build_request("POST", endpoint, content=content, headers=headers)
        exchange = _Exchange(
            endpoint, upstream_request, is_stream=bool(body.get("stream")), has_tools=bool(body.get("tools"))
        )
        # The relay is a separate task, so that it continues if the program disconnects.
        relay_task = asyncio.create_task(self._relay_exchange(exchange))
        self._relay_tasks.add(relay_task)
        relay_task.add_done_callback(self._relay_tasks.discard)
        return await asyncio.shield(exchange.reply)

    async def _relay_exchange(self, exchange: _Exchange) -> None:
        """Send `exchange` with retries, and always complete its reply. Any error closes the gateway."""
        try:
            async with self._request_lock:
                if self._is_closed:
                    return
                if self.response_count:
                    self.step_completed_event.set()
                await providers.send_metered_request(self._invocation, lambda: self._send_upstream(exchange))
        except Exception as error:
            self._is_closed = True
            self._on_fatal_error(error.transient_error if isinstance(error, _ForwardedStreamError) else error)
        finally:
            exchange.chunks.put_nowait(None)
            if not exchange.reply.done():
                exchange.reply.set_result(build_error_response(403, "This turn has ended."))

    async def _send_upstream(self, exchange: _Exchange) -> None:
        """Make one attempt at `exchange`, within the timeout. Raise TransientError only if it can be retried."""
        deadline = asyncio.get_running_loop().time() + self._timeout_seconds
        try:
            async with asyncio.timeout_at(deadline):
                upstream = await self._http_client.send(exchange.request, stream=True)
                if not upstream.is_success:
                    await upstream.aread()
        except (httpx.HTTPError, TimeoutError) as error:
            if not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                monitor = ResponseMonitor(exchange.endpoint, is_stream=False)
                await self._record_usage(exchange, monitor, has_timed_out=isinstance(error, TimeoutError))
            raise await providers.classify_provider_failure(
                self._invocation, None, self._describe_error(error)
            ) from None
        if upstream.is_success:
            await self._forward_response(exchange, upstream, deadline)
        else:
            await self._forward_error(exchange, upstream)

    def _describe_error(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"The request timed out after {self._timeout_seconds:g} seconds."
        return str(error) or type(error).__name__

    async def _forward_error(self, exchange: _Exchange, upstream: httpx.Response) -> None:
        """Forward an HTTP error from which the program may recover, as it does from an overflow. Raise any other."""
        if upstream.status_code in providers.MODEL_FAILURE_STATUSES:
            await self._record_usage(exchange, ResponseMonitor(exchange.endpoint, is_stream=False), has_timed_out=False)
        retry_after_seconds = None
        with suppress(ValueError):
            retry_after_seconds = float(upstream.headers.get("retry-after", ""))
        error = await providers.classify_provider_failure(
            self._invocation, upstream.status_code, upstream.text, retry_after_seconds
        )
        if not isinstance(error, providers.RequestRejectedError) and exchange.endpoint != _COUNT_TOKENS_ENDPOINT:
            raise error
        text = self._invocation.redact_secrets(upstream.text)
        exchange.reply.set_result(Response(text, upstream.status_code, media_type="application/json"))

    async def _forward_response(self, exchange: _Exchange, upstream: httpx.Response, deadline: float) -> None:
        """Read the body of `upstream` until `deadline`, record its usage, and forward it unless it failed."""
        content_type = upstream.headers.get("content-type", "application/json")
        monitor = ResponseMonitor(
            exchange.endpoint,
            is_stream="event-stream" in content_type or (exchange.is_stream and "json" not in content_type),
            should_require_finish_reason=has_finish_reasons(self._model),
        )
        buffered_chunks: list[bytes] = []
        buffer_deadline = time.monotonic() + MAX_BUFFER_SECONDS
        read_error: Exception | None = None
        try:
            async with asyncio.timeout_at(deadline):
                async for chunk in upstream.aiter_bytes():
                    monitor.add_chunk(chunk)
                    buffered_chunks.append(chunk)
                    if monitor.byte_count > _MAX_RESPONSE_BYTES:
                        break
                    if monitor.has_started and not monitor.failure and time.monotonic() >= buffer_deadline:
                        exchange.forward_chunks(buffered_chunks, content_type)
        except (httpx.HTTPError, TimeoutError) as error:
            read_error = error
        finally:
            monitor.close()
            await self._record_usage(exchange, monitor, has_timed_out=isinstance(read_error, TimeoutError))
            await upstream.aclose()
        if failure := monitor.failure:
            if read_error and not monitor.has_ended:
                failure = ResponseFailure(self._describe_error(read_error))
            await self._raise_unless_rejected(exchange, failure)
        self._update_response_state(exchange, monitor)
        exchange.forward_chunks(buffered_chunks, content_type)

    async def _raise_unless_rejected(self, exchange: _Exchange, failure: ResponseFailure) -> None:
        """Raise the error for `failure`, unless the provider rejected the request: the program may recover."""
        error = await providers.classify_provider_failure(self._invocation, failure.status, failure.message)
        if isinstance(error, TransientError) and exchange.reply.done():
            self.response_count += 1
            raise _ForwardedStreamError(error)
        if not isinstance(error, providers.RequestRejectedError):
            raise error

    def _update_response_state(self, exchange: _Exchange, monitor: ResponseMonitor) -> None:
        if exchange.endpoint == _COUNT_TOKENS_ENDPOINT:
            return
        self.response_count += 1
        self._has_seen_tools |= exchange.has_tools
        # A request without tools from an agent that has tools is auxiliary, such as a request for a title.
        if exchange.has_tools or not self._has_seen_tools:
            self.unfinished_reason = None if monitor.failure else monitor.get_unfinished_reason()

    async def _record_usage(self, exchange: _Exchange, monitor: ResponseMonitor, *, has_timed_out: bool) -> None:
        if exchange.endpoint == _COUNT_TOKENS_ENDPOINT:
            return
        usage = providers.ZERO_USAGE
        # After a timeout, the provider may have processed the prompt.
        if monitor.has_started or monitor.usage or has_timed_out:
            usage = measure_response_usage(self._model, monitor, len(exchange.request.content))
        await self._invocation.usage_limiter.record_usage(self._invocation.role, self._invocation.model, usage)
