"""Renews a worker's leases on a dedicated thread and connection.

Neither an exhausted pool nor a busy event loop can make a lease expire. A job whose lease cannot be renewed is stopped
before that lease expires, so two workers never run one job at once.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg
import structlog

from kit_core.domain.jobs import Job
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.store.claims import RENEW_LEASES_SQL
from kit_core.store.db import Database, to_json

log = structlog.get_logger()

_MAX_RENEWAL_INTERVAL_SECONDS = 0.5  # also the delay until a pause or a cancellation is seen
_STOP_MARGIN_FRACTION = 0.2  # of a lease, reserved for the job to stop in
_LOOP_TIMEOUT_SECONDS = 600  # after which an unresponsive event loop's jobs pass to other workers


@dataclass(slots=True, eq=False)
class Lease:
    job: Job
    safe_until: float  # on the monotonic clock
    task: asyncio.Task[Any] | None = field(default=None, repr=False)
    stop_reason: Reason | None = None

    def stop_job(self, code: ReasonCode) -> None:
        """Cancel the job's task only once, so that its clean-up is not interrupted."""
        if self.stop_reason is None:
            self.stop_reason = Reason(code)
            if self.task:
                self.task.cancel()


class LeaseKeeper:
    def __init__(self, db: Database, lease_seconds: float) -> None:
        self._db, self._lease_seconds = db, lease_seconds
        self._interval_seconds = min(_MAX_RENEWAL_INTERVAL_SECONDS, lease_seconds / 10)
        self._loop_seen_at = time.monotonic()
        self.leases: set[Lease] = set()

    def add_lease(self, job: Job, requested_at: float) -> Lease:
        """Start renewing the lease of `job`. `requested_at` precedes the claim, so the local deadline is earlier."""
        lease = Lease(job, requested_at + self._lease_seconds * (1 - _STOP_MARGIN_FRACTION))
        self.leases.add(lease)
        return lease

    def is_event_loop_alive(self) -> bool:
        return time.monotonic() - self._loop_seen_at < _LOOP_TIMEOUT_SECONDS

    @asynccontextmanager
    async def run_renewals(self) -> AsyncIterator[None]:
        closed = threading.Event()
        arguments = (asyncio.get_running_loop(), closed)
        threading.Thread(target=self._run_renewal_thread, args=arguments, name="leases", daemon=True).start()
        watchdog = asyncio.create_task(self._stop_unrenewed_jobs())
        try:
            yield
        finally:
            closed.set()
            watchdog.cancel()

    async def _stop_unrenewed_jobs(self) -> None:
        while True:
            self._loop_seen_at = now = time.monotonic()
            for lease in self.leases:
                if lease.safe_until < now:
                    lease.stop_job(ReasonCode.LEASE_NOT_RENEWED)
            await asyncio.sleep(self._interval_seconds)

    def _run_renewal_thread(self, loop: asyncio.AbstractEventLoop, closed: threading.Event) -> None:
        while not closed.is_set():
            try:
                with psycopg.connect(autocommit=True, **self._db.parameters) as conn:
                    while not closed.wait(self._interval_seconds):
                        if (leases := self.leases.copy()) and self.is_event_loop_alive():
                            self._renew_leases(conn, leases, loop)
            except psycopg.Error as error:
                if self.leases:
                    log.warning("Leases could not be renewed", error=str(error).partition("\n")[0])
                closed.wait(self._interval_seconds)

    def _renew_leases(self, conn: psycopg.Connection[Any], leases: set[Lease], loop: asyncio.AbstractEventLoop) -> None:
        requested_at = time.monotonic()
        attempts = to_json([{"id": lease.job.id, "attempt": lease.job.attempt} for lease in leases])
        rows = conn.execute(RENEW_LEASES_SQL, {"held": attempts, "lease": float(self._lease_seconds)})
        owned_attempts = {row[:2]: row[2:] for row in rows}
        for lease in leases:
            stop, remaining_seconds = owned_attempts.get((lease.job.id, lease.job.attempt), ("lost", 0))
            lease.safe_until = requested_at + remaining_seconds - self._lease_seconds * _STOP_MARGIN_FRACTION
            if stop:
                # This reason is stored only if the user's stop request is withdrawn before the attempt ends.
                code = ReasonCode.LEASE_LOST if stop == "lost" else ReasonCode.STOPPED_AND_RESUMED
                with suppress(RuntimeError):  # the loop has closed meanwhile
                    loop.call_soon_threadsafe(lease.stop_job, code)
