"""Serves an ASGI app from the worker process on a loopback port that exists only inside a sandbox.

The client is untrusted, so requests are limited in size and concurrency. The app receives no lifespan events.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from kit_worker.async_tasks import cancel_tasks
from kit_worker.guest.helper import MAX_CONNECTION_COUNT, MEGABYTE
from kit_worker.sandbox.connections import relay_streams
from kit_worker.sandbox.interface import ConnectionHandler, Sandbox

MAX_BODY_BYTES = 64 * MEGABYTE
# Longer than clients keep an idle connection, so the server never closes one that a client is about to reuse.
_KEEP_ALIVE_SECONDS = 600


async def _reject_oversized_request(max_body_bytes: int, receive: Receive, send: Send) -> None:
    """Send status 413 immediately, then discard the request body before completing the response.

    A client whose connection is reset while it is still sending does not see the response.
    """
    response = PlainTextResponse(f"The request body exceeds the limit of {max_body_bytes} bytes\n", 413)
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.body"})


def _limit_body_size(app: ASGIApp, max_body_bytes: int) -> ASGIApp:
    """Wrap `app` so that a Content-Length over `max_body_bytes` gets 413, and a longer chunked body disconnects."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            return {"type": "http.disconnect"} if received_bytes > max_body_bytes else message

        content_length = int(dict(scope["headers"]).get(b"content-length", 0))
        with suppress(asyncio.CancelledError):  # Otherwise uvicorn logs an error when the job ends during a request.
            if content_length > max_body_bytes:
                await _reject_oversized_request(max_body_bytes, receive, send)
            else:
                await app(scope, receive_within_limit, send)

    return handle_request


@asynccontextmanager
async def open_asgi_handler(app: ASGIApp, *, max_body_bytes: int = MAX_BODY_BYTES) -> AsyncIterator[ConnectionHandler]:
    """Yield a connection handler that serves `app` over HTTP/1.1. Exiting cancels the requests in progress."""
    config = Config(
        _limit_body_size(app, max_body_bytes),
        interface="asgi3",
        http=H11Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        limit_concurrency=2 * MAX_CONNECTION_COUNT,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server_state = ServerState()

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        protocol = H11Protocol(config, server_state, {})
        protocol.access_log = False
        relay_socket, server_socket = socket.socketpair()
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, server_socket)
        with closing(transport):
            await relay_streams((reader, writer), await asyncio.open_connection(sock=relay_socket))

    try:
        yield handle_connection
    finally:
        await cancel_tasks(*server_state.tasks)


@asynccontextmanager
async def serve_asgi_app(sandbox: Sandbox, app: ASGIApp, *, max_body_bytes: int = MAX_BODY_BYTES) -> AsyncIterator[str]:
    """Serve `app` in `sandbox`, and yield the base URL that commands use, without a trailing slash."""
    async with open_asgi_handler(app, max_body_bytes=max_body_bytes) as handler, sandbox.expose_port(handler) as port:
        yield f"http://127.0.0.1:{port}"
