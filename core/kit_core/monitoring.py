"""Serves `/metrics` and `/healthz` on a port of their own, from a thread, so they answer while the loop is busy."""

import asyncio
import socket
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, CollectorRegistry, Gauge, generate_latest
from pydantic import Field

from kit_core.clock import Clock
from kit_core.domain.jobs import OPEN_JOB_STATES
from kit_core.errors import KitError, TransientError
from kit_core.settings import Settings
from kit_core.store.db import Database
from kit_core.store.queue_metrics import QueueMetrics, measure_queue

_SCRAPE_SECONDS = 5


class MetricsSettings(Settings):
    metrics_port: int | None = Field(None, ge=1, le=65535, description="Serve `/metrics` and `/healthz` on this port.")
    metrics_host: str = Field("0.0.0.0", description="The address that the metrics port listens on.")


def _register_queue_gauges(metrics: QueueMetrics, registry: CollectorRegistry) -> None:
    job_gauge = Gauge("kit_jobs", "Jobs that have not finished.", ["state"], registry=registry)
    for state in OPEN_JOB_STATES:
        job_gauge.labels(state).set(metrics.job_counts.get(state, 0))
    for name, description, value in (
        ("kit_jobs_claimable", "Jobs that lack only a free worker.", metrics.claimable_count),
        ("kit_queue_age_seconds", "The longest that a claimable job has waited.", metrics.queue_age_seconds),
        ("kit_workers_alive", "1 if any worker sent a heartbeat in the last minute.", metrics.has_worker),
        ("kit_duties_failing", "Periodic tasks whose last run failed.", metrics.failing_task_count),
        ("kit_spend_day_usd", "What priced models cost in the last 24 hours.", metrics.daily_usd),
        ("kit_spend_day_tokens", "Tokens used in the last 24 hours.", metrics.daily_token_count),
    ):
        Gauge(name, description, registry=registry).set(value)


async def scrape_metrics(db: Database, clock: Clock) -> bytes:
    """Return this process's metrics and the installation's, in Prometheus's text format."""
    registry = CollectorRegistry()
    database_gauge = Gauge("kit_database_up", "1 if Postgres answered this scrape.", registry=registry)
    try:
        async with asyncio.timeout(_SCRAPE_SECONDS), db.begin() as conn:
            _register_queue_gauges(await measure_queue(conn, clock()), registry)
        database_gauge.set(1)
    except TransientError, TimeoutError:
        database_gauge.set(0)
    return generate_latest(REGISTRY) + generate_latest(registry)


@asynccontextmanager
async def serve_metrics(
    db: Database, clock: Clock, settings: MetricsSettings, is_alive: Callable[[], bool] = lambda: True
) -> AsyncIterator[None]:
    """Serve until the block ends, if a port is set. `/healthz` ignores Postgres, which a restart would not repair."""
    if settings.metrics_port is None:
        yield
        return
    loop = asyncio.get_running_loop()

    class Handler(BaseHTTPRequestHandler):
        timeout = 2 * _SCRAPE_SECONDS

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    status, body = (
                        200,
                        asyncio.run_coroutine_threadsafe(scrape_metrics(db, clock), loop).result(self.timeout),
                    )
                case "/healthz":
                    status, body = (200, b"ok\n") if is_alive() else (503, b"The event loop is stuck\n")
                case _:
                    status, body = 404, b"Try /metrics or /healthz\n"
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_LATEST)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Do not log probes and scrapes."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in settings.metrics_host else socket.AF_INET

    try:
        server = Server((settings.metrics_host, settings.metrics_port), Handler)
    except OSError as error:
        raise KitError(f"Cannot listen on KIT_METRICS_PORT {settings.metrics_port}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield
        finally:
            await asyncio.to_thread(server.shutdown)
