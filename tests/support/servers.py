"""Servers on the test process's loopback interface, which substitute for hosts outside a sandbox."""

import asyncio
from contextlib import asynccontextmanager

from kit_worker.sandbox.http import open_asgi_handler


@asynccontextmanager
async def serve_tcp(handler):
    """Pass each connection to `handler`, and yield the server's `host:port`."""
    async with await asyncio.start_server(handler, "127.0.0.1") as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@asynccontextmanager
async def serve_asgi_app(app):
    """Serve `app` over HTTP, and yield the server's `host:port`."""
    async with open_asgi_handler(app) as handler, serve_tcp(handler) as address:
        yield address
