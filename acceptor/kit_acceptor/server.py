"""Runs the acceptor under uvicorn. Shutdown is graceful: requests in progress are completed first."""

import asyncio
import gc
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import structlog
import uvicorn
import uvloop

from kit_acceptor.app import create_acceptor_app
from kit_acceptor.settings import AcceptorSettings
from kit_core import logs, monitoring
from kit_core.clock import Clock, get_current_time
from kit_core.errors import KitError
from kit_core.monitoring import MetricsSettings
from kit_core.settings import load_settings
from kit_core.store.db import Database, get_database_url

log = structlog.get_logger()
# Longer than a typical load balancer's idle timeout, so that it never reuses a connection that is being closed.
_KEEP_ALIVE_TIMEOUT_SECONDS = 75
_SHUTDOWN_TIMEOUT_SECONDS = 15


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers. The caller owns them, because the process may also run a worker."""
        yield


@asynccontextmanager
async def serve_acceptor(
    db: Database, settings: AcceptorSettings, clock: Clock, host: str, port: int
) -> AsyncIterator[str]:
    """Serve on the running event loop and yield the base URL. A `port` of 0 selects a free port."""
    config = uvicorn.Config(
        create_acceptor_app(db, settings, clock),
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    is_ipv6 = ":" in host
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise KitError(f"Cannot listen on {host}:{port}: {error.strerror}") from None
    with listener:
        # Accepted sockets inherit this. Without it, a response written in two parts waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"
        server = _EmbeddedServer(config)
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            while not (server.started or server_task.done()):
                await asyncio.wait([server_task], timeout=0.005)
            yield url
        finally:
            server.should_exit = True
            await server_task


def run_acceptor(host: str, port: int) -> None:
    """Serve the acceptor and its metrics until SIGTERM or SIGINT."""
    settings = load_settings(AcceptorSettings)
    metrics_settings = load_settings(MetricsSettings)
    db = Database(get_database_url(), pool_size=4)
    logs.configure_logging()

    async def serve_until_signal() -> None:
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        async with (
            monitoring.serve_metrics(db, get_current_time, metrics_settings),
            serve_acceptor(db, settings, get_current_time, host, port) as url,
        ):
            log.info("The acceptor is listening", url=url)
            gc.freeze()  # Otherwise each full collection scans every imported module, which delays webhooks.
            await stop_event.wait()
        await db.close()

    uvloop.run(serve_until_signal())
