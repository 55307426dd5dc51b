"""The acceptor's ASGI application. It has no GitLab token, and acknowledges a webhook only after storing it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import orjson
import structlog
from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

from kit_acceptor.ingest import EventIngester
from kit_acceptor.settings import AcceptorSettings
from kit_acceptor.sync_endpoint import create_sync_router
from kit_acceptor.webhook import WebhookRejectedError, WebhookVerifier, get_delivery_id, parse_webhook_body
from kit_core import metrics
from kit_core.clock import Clock
from kit_core.errors import TransientError
from kit_core.gitlab.webhook import parse_webhook
from kit_core.store.db import Database
from kit_core.store.events import check_events_table

log = structlog.get_logger()
_WEBHOOK_PATH = "/webhook"
_READINESS_TIMEOUT_SECONDS = 3
# A database error's message contains the host name, so it is only logged, and clients get this text.
_UNAVAILABLE_REASON = "The database is unavailable or not migrated"


def _build_json_response(status_code: int, **content: Any) -> Response:
    return Response(orjson.dumps(content), status_code, media_type="application/json")


def _respond_to_delivery(status_code: int, outcome: str, reason: str, jobs: list[dict[str, str]]) -> Response:
    """Count the delivery's `outcome` in the metrics, and return the response."""
    metrics.DELIVERIES.labels(outcome).inc()
    return _build_json_response(status_code, outcome=outcome, reason=reason, jobs=jobs)


class _AcceptorApp(FastAPI):
    """Bypasses routing and middleware for webhooks, whose handler reads raw bytes and handles its own errors."""

    handle_webhook: Callable[[Request], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == _WEBHOOK_PATH and scope.get("method") == "POST":
            response = await self.handle_webhook(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)


def create_acceptor_app(db: Database, settings: AcceptorSettings, clock: Clock) -> FastAPI:
    verifier, ingester = WebhookVerifier(settings), EventIngester(db, clock)

    @asynccontextmanager
    async def drain_on_shutdown(_: FastAPI) -> AsyncIterator[None]:
        yield
        await ingester.drain()

    async def handle_webhook(request: Request) -> Response:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in request.scope["headers"]}
        try:
            body = await verifier.read_verified_body(request, headers)
            event = parse_webhook(parse_webhook_body(body))
            delivery_id = get_delivery_id(headers, body)
        except WebhookRejectedError as error:
            log.warning("Webhook rejected", reason=str(error))
            return _respond_to_delivery(error.status_code, error.outcome, str(error), [])
        try:
            result = await ingester.ingest_event(event, delivery_id)
        except TransientError as error:
            log.error("Webhook not stored", delivery=delivery_id, error=str(error))
            return _respond_to_delivery(503, "unavailable", _UNAVAILABLE_REASON, [])
        log.info(
            "Webhook received",
            delivery=delivery_id,
            project_id=event.project_id,
            lane=event.lane,
            outcome=result.outcome,
            reason=result.reason,
            job_ids=result.job_ids,
        )
        jobs = [{"role": job.role, "flow": job.flow} for job in result.requests if job.role]
        return _respond_to_delivery(200, result.outcome, result.reason, jobs)

    app = _AcceptorApp(title="Kit Agency", openapi_url=None, lifespan=drain_on_shutdown)
    app.handle_webhook = handle_webhook
    # The route responds with 405 to other methods, and serves webhooks when the app is mounted under a prefix.
    app.add_route(_WEBHOOK_PATH, handle_webhook, methods=["POST"])
    app.include_router(create_sync_router(db, clock))

    @app.get("/healthz")
    async def check_liveness() -> Response:
        return _build_json_response(200, status="ok")

    @app.get("/readyz")
    async def check_readiness() -> Response:
        try:
            async with asyncio.timeout(_READINESS_TIMEOUT_SECONDS), db.begin() as connection:
                await check_events_table(connection)
        except (TransientError, TimeoutError) as error:
            log.warning("Readiness check failed", error=str(error) or "The Postgres query timed out")
            return _build_json_response(503, status="unavailable", reason=_UNAVAILABLE_REASON)
        return _build_json_response(200, status="ok")

    return app
