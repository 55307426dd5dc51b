"""Routes webhook events and stores them with group commit. A result is returned only after its event is committed."""

import asyncio
import time
from collections.abc import Sequence
from datetime import timedelta

import structlog

from kit_core.clock import Clock
from kit_core.domain.events import Event
from kit_core.errors import TransientError
from kit_core.policy.routing import RoutingConfig, route_event
from kit_core.store import events, projects
from kit_core.store.db import Connection, Database
from kit_core.store.events import IngestResult, RoutedEvent
from kit_core.store.group_commit import GroupCommit

log = structlog.get_logger()
MAX_PENDING_DELIVERY_COUNT = 10_000
_INGEST_TIMEOUT_SECONDS = 8  # GitLab's webhook timeout is 10 seconds.
_RETRY_WINDOW_SECONDS = 2  # GitLab never resends a delivery, so retry through a short Postgres restart.
_RETRY_DELAY_SECONDS = 0.2
# A new project's start time is backdated, so that the event that registers it is not treated as old history.
_NEW_PROJECT_BACKDATE = timedelta(minutes=1)
_DEFAULT_ROUTING_CONFIG = RoutingConfig()

type _Delivery = tuple[Event, str]  # An event and its delivery id.


class EventIngester:
    def __init__(self, db: Database, clock: Clock) -> None:
        self._clock = clock
        self._group_commit: GroupCommit[_Delivery, IngestResult] = GroupCommit(db, self._record_batch)

    async def ingest_event(self, event: Event, delivery_id: str) -> IngestResult:
        """Route and store `event`. Raises `TransientError` if Postgres is unavailable.

        After any other error a placeholder event is stored, because GitLab disables a webhook that keeps failing.
        """
        try:
            async with asyncio.timeout(_INGEST_TIMEOUT_SECONDS):
                try:
                    return await self._commit_with_retry(event, delivery_id)
                except TransientError:
                    raise
                except Exception:
                    log.exception("An event could not be routed or stored", delivery=delivery_id)
                    placeholder = Event(
                        summary="an event that could not be handled", project_id=event.project_id, lane=event.lane
                    )
                    return await self._commit_with_retry(placeholder, delivery_id)
        except TimeoutError:
            raise TransientError(f"Postgres is unavailable: no response in {_INGEST_TIMEOUT_SECONDS} s") from None

    async def drain(self) -> None:
        """Wait until no submitted event is pending."""
        await self._group_commit.wait_until_drained()

    async def _commit_with_retry(self, event: Event, delivery_id: str) -> IngestResult:
        if len(self._group_commit) >= MAX_PENDING_DELIVERY_COUNT:
            raise TransientError("Postgres is unavailable: too many deliveries are waiting for it")
        deadline = time.monotonic() + _RETRY_WINDOW_SECONDS
        while True:
            try:
                return await self._group_commit.submit_item((event, delivery_id))
            except TransientError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_RETRY_DELAY_SECONDS)

    async def _record_batch(self, connection: Connection, batch: Sequence[_Delivery]) -> list[IngestResult]:
        """Register the unknown projects in `batch`, then route and store its events."""
        now = self._clock()
        project_ids = {event.project_id for event, _ in batch if event.project_id}
        routing_configs, unknown_ids = await projects.get_routing_configs(connection, project_ids)
        paths_by_id = {event.project_id: event.project_path for event, _ in batch if event.project_path}
        for project_id in sorted(unknown_ids & paths_by_id.keys()):
            await projects.insert_webhook_project(
                connection, project_id, paths_by_id[project_id], now - _NEW_PROJECT_BACKDATE
            )
        routed_events = []
        for event, delivery_id in batch:
            config = routing_configs.get(event.project_id or 0, _DEFAULT_ROUTING_CONFIG)
            routed_events.append(RoutedEvent(event, route_event(event, config), "webhook", delivery_id))
        return await events.record_events(connection, routed_events, now)
