"""Serves the console on the running event loop. Without an OAuth application, it binds only to loopback addresses."""

import asyncio
import ipaddress
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

import uvicorn

from kit_console.web.app import create_console_app
from kit_console.web.settings import ConsoleSettings
from kit_core.clock import Clock, get_current_time
from kit_core.errors import KitError
from kit_core.settings import load_settings
from kit_core.store.db import Database, get_database_url

_SHUTDOWN_TIMEOUT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class ConsoleAddress:
    url: str  # safe to publish in GitLab notes
    operator_url: str  # includes the operator token, if there is one


class _EmbeddedServer(uvicorn.Server):
    """A server that installs no signal handlers, because the host process controls the order of shutdown."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


@asynccontextmanager
async def serve_console(
    db: Database, settings: ConsoleSettings, clock: Clock, host: str, port: int
) -> AsyncIterator[ConsoleAddress]:
    """Serve the console on `host` and `port` until the block exits. If `port` is 0, a free port is used."""
    uses_oauth = bool(settings.oauth_client_id)
    with await _create_listener(host, port, requires_loopback=not uses_oauth) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url_host = f"[{host}]" if ":" in host else host
        url = (settings.console_url or f"http://{url_host}:{listener.getsockname()[1]}").rstrip("/")
        operator_token = None if uses_oauth else secrets.token_urlsafe(24)
        config = uvicorn.Config(
            create_console_app(db, settings, clock, url, operator_token),
            log_config=None,
            access_log=False,  # URLs contain the operator token and OAuth codes
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        server = _EmbeddedServer(config)
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            yield ConsoleAddress(url, f"{url}/?token={operator_token}" if operator_token else url)
        finally:
            server.should_exit = True
            await server_task


async def _create_listener(host: str, port: int, *, requires_loopback: bool) -> socket.socket:
    try:
        family, *_, address = (await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM))[0]
        if requires_loopback and not ipaddress.ip_address(address[0]).is_loopback:
            raise KitError(
                f"The console listens on {host} only with sign-in: set KIT_OAUTH_CLIENT_ID, or use 127.0.0.1"
            )
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise KitError(f"The console cannot listen on {host}:{port}: {error.strerror}") from None


async def run_console_process(
    stop_event: asyncio.Event, host: str, port: int, on_listening: Callable[[str], None]
) -> None:
    """Serve the console with its own database pool until `stop_event` is set. `on_listening` gets the operator URL."""
    settings = load_settings(ConsoleSettings)
    db = Database(get_database_url(), pool_size=5)
    try:
        async with serve_console(db, settings, get_current_time, host, port) as address:
            on_listening(address.operator_url)
            await stop_event.wait()
    finally:
        await db.close()
