"""The worker's loop: claims jobs, runs each as a cancellable task, and records how each attempt ended.

It survives any outage of Postgres. On shutdown it releases its jobs at once, and counts no failure for them.
"""

import asyncio
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import structlog

from kit_core.clock import Clock
from kit_core.disk import translate_full_disk
from kit_core.domain.jobs import Job, JobState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.errors import KitError, LeaseLostError, TransientError
from kit_core.messages.reasons import format_reason
from kit_core.metrics import JOB_SECONDS
from kit_core.monitoring import serve_metrics
from kit_core.policy.scheduling import AGENT_POOL, POOLS, SchedulingLimits
from kit_core.settings import get_known_secrets
from kit_core.stalls import current_tracker
from kit_core.store.claims import AttemptEnd, claim_jobs, end_attempts, lock_expired_jobs
from kit_core.store.db import Connection, Database
from kit_core.store.group_commit import GroupCommit
from kit_core.store.lanes import JOBS_CHANNEL
from kit_core.store.queue import wake_parked_jobs
from kit_core.store.waits import HEARTBEAT_SECONDS, record_worker_heartbeat
from kit_core.text.markdown import truncate_middle
from kit_core.text.redaction import redact_secrets
from kit_worker.runtime.leases import Lease, LeaseKeeper
from kit_worker.runtime.periodic import PeriodicScheduler, PeriodicTask
from kit_worker.runtime.results import Deferred, Failed, JobResult
from kit_worker.runtime.settings import WorkerSettings
from kit_worker.runtime.slots import Slot, SlotPool

log = structlog.get_logger()

_MIN_SYSTEM_SLOT_COUNT = 4
_MAX_STALLED_JOBS_PER_PROJECT = 8
_MAX_BACKOFF_SECONDS = 300
_MAX_REASON_LENGTH = 4000
_SHUTDOWN_TIMEOUT_SECONDS = 20  # under the 30 that Kubernetes allows by default


class _ClaimedJob(NamedTuple):
    job: Job
    requested_at: float  # on the monotonic clock, before the claim


class _CommitResult(NamedTuple):
    was_owned: bool
    next_job: _ClaimedJob | None = None  # takes over the slot


class Worker:
    """Runs `run_job` for each claimed job, and `report_final_failure` for a job that has no retry left."""

    def __init__(
        self,
        db: Database,
        clock: Clock,
        settings: WorkerSettings,
        *,
        run_job: Callable[[Job], Awaitable[JobResult]],
        report_final_failure: Callable[[Job], Awaitable[None]],
        periodic_tasks: Sequence[PeriodicTask] = (),
    ) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
        self._db, self._clock, self._settings = db, clock, settings
        self._run_job, self._report_final_failure = run_job, report_final_failure
        self._limits = SchedulingLimits(settings.sharing, settings.parallel_jobs, settings.project_parallel_jobs)
        self._secrets = get_known_secrets()
        self._pools = {name: SlotPool(max(settings.concurrency, _MIN_SYSTEM_SLOT_COUNT)) for name in POOLS}
        # `concurrency` bounds the memory of agents' sandboxes, which a stalled job still holds.
        self._pools[AGENT_POOL] = SlotPool(settings.concurrency, max_stalled_count=0)
        self._lease_keeper = LeaseKeeper(db, settings.lease_seconds)
        self._scheduler = PeriodicScheduler(db, clock, periodic_tasks, self._describe_error)
        self._end_commits: GroupCommit[AttemptEnd, _CommitResult] = GroupCommit(db, self._end_and_claim)
        self._slot_tasks: set[asyncio.Task[None]] = set()
        self._claim_requested, self._closing = asyncio.Event(), asyncio.Event()
        self._heartbeat_at = self._database_outage_at = float("-inf")

    async def serve_jobs(self, stop: asyncio.Event) -> None:
        """Run jobs and periodic tasks until `stop` is set."""
        async with (
            serve_metrics(self._db, self._clock, self._settings, self._lease_keeper.is_event_loop_alive),
            self._lease_keeper.run_renewals(),
            self._db.listen(JOBS_CHANNEL, self._has_free_slot) as self._claim_requested,
        ):
            log.info("The worker started", worker=self.name)
            loops = [
                asyncio.create_task(self._poll(self._fill_slots, self._claim_requested)),
                asyncio.create_task(self._poll(self._recover_jobs, self._closing)),
                asyncio.create_task(self._poll(self._scheduler.start_due_tasks, self._scheduler.slot_released)),
            ]
            try:
                await stop.wait()
            finally:
                await self._shut_down(loops)
        log.info("The worker stopped", worker=self.name)

    def _has_free_slot(self, pool_name: str) -> bool:
        """An empty `pool_name` stands for any pool."""
        return pool_name not in self._pools or self._pools[pool_name].count_free() > 0

    async def _shut_down(self, loops: list[asyncio.Task[None]]) -> None:
        for event in (self._closing, self._claim_requested, self._scheduler.slot_released):
            event.set()
        for lease in self._lease_keeper.leases:
            lease.stop_job(ReasonCode.WORKER_SHUTDOWN)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS):
                # A claim in progress must commit first, or its jobs would wait until their leases expire.
                for tasks in (loops, self._slot_tasks):
                    if tasks:
                        await asyncio.wait(tasks)
                await self._scheduler.cancel_tasks()
        for task in (*loops, *self._slot_tasks):
            task.cancel()

    async def _poll(self, action: Callable[[], Awaitable[None]], trigger: asyncio.Event) -> None:
        """Run `action` at the poll interval, and whenever `trigger` is set. A repeated error is logged once."""
        last_message = None
        while not self._closing.is_set():
            trigger.clear()
            try:
                await action()
                last_message = None
            except Exception as error:
                is_transient = isinstance(error, TransientError)
                if is_transient:
                    self._database_outage_at = time.monotonic()
                if (message := self._describe_error(error)) != last_message:
                    log.warning("The worker will try again", error=message, exc_info=not is_transient)
                last_message = message
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.poll_seconds):
                    await trigger.wait()

    async def _claim_jobs(
        self, conn: Connection, slot_counts: Mapping[str, int], *, is_after_end: bool = False
    ) -> list[_ClaimedJob]:
        requested_at = time.monotonic()
        jobs = await claim_jobs(
            conn,
            self._clock(),
            worker=self.name,
            slots=slot_counts,
            lease_seconds=self._settings.lease_seconds,
            sharing=self._limits,
            is_after_end=is_after_end,
        )
        return [_ClaimedJob(job, requested_at) for job in jobs]

    async def _fill_slots(self) -> None:
        async with self._db.begin() as conn:
            free_counts = {name: max(0, pool.count_free()) for name, pool in self._pools.items()}
            claimed_jobs = await self._claim_jobs(conn, free_counts)
        for claimed in claimed_jobs:
            slot = self._pools[claimed.job.pool].acquire_slot(claimed.job.project_id)
            task = asyncio.create_task(self._run_slot(slot, claimed))
            self._slot_tasks.add(task)
            task.add_done_callback(self._slot_tasks.discard)

    async def _end_and_claim(self, conn: Connection, ends: Sequence[AttemptEnd]) -> list[_CommitResult]:
        """End attempts and refill their slots in one transaction, so a successor tends to stay with its checkout."""
        ownerships = await end_attempts(conn, ends, self._clock())
        freed_counts = Counter(end.job.pool for end in ends)
        # A pool that exceeds its size shrinks first.
        free_counts = {
            name: max(0, count + min(0, self._pools[name].count_free())) for name, count in freed_counts.items()
        }
        claimed_jobs = [] if self._closing.is_set() else await self._claim_jobs(conn, free_counts, is_after_end=True)
        jobs_by_pool = {
            name: iter([claimed for claimed in claimed_jobs if claimed.job.pool == name]) for name in freed_counts
        }
        return [
            _CommitResult(was_owned, next(jobs_by_pool[end.job.pool], None))
            for end, was_owned in zip(ends, ownerships, strict=True)
        ]

    async def _recover_jobs(self) -> None:
        """Requeue the jobs with expired leases and the parked jobs that are due, and send the heartbeat."""
        async with self._db.begin() as conn:
            if expired_jobs := await lock_expired_jobs(conn):
                # While Postgres cannot write, as on a full disk, a healthy worker cannot renew its leases either.
                is_failure = time.monotonic() - self._database_outage_at > self._settings.lease_seconds
                reason = Reason(ReasonCode.WORKER_UNRESPONSIVE)
                ends = [self._schedule_retry(job, reason, is_failure=is_failure) for job in expired_jobs]
                await end_attempts(conn, ends, self._clock())
                log.warning("Recovered jobs whose leases expired", job_ids=[job.id for job in expired_jobs])
        async with self._db.begin() as conn:
            await wake_parked_jobs(conn, self._clock(), is_due_only=True)
            if time.monotonic() - self._heartbeat_at > HEARTBEAT_SECONDS:
                await record_worker_heartbeat(conn, self._limits)
                self._heartbeat_at = time.monotonic()

    async def _run_slot(self, slot: Slot, first_job: _ClaimedJob) -> None:
        """Run jobs in `slot` for as long as the end of one claims another."""
        claimed: _ClaimedJob | None = first_job
        current_tracker.set(slot.tracker)
        try:
            while claimed:
                slot.project_id = claimed.job.project_id
                claimed = await self._run_attempt(self._lease_keeper.add_lease(*claimed))
        finally:
            self._pools[first_job.job.pool].release_slot(slot)
            self._claim_requested.set()

    async def _run_attempt(self, lease: Lease) -> _ClaimedJob | None:
        """Run the job of `lease` and commit its end. Returns the next job for the slot."""
        job, started_at = lease.job, time.monotonic()
        structlog.contextvars.bind_contextvars(job_id=job.id, project_id=job.project_id, lane=job.lane)
        if self._closing.is_set():
            lease.stop_job(ReasonCode.WORKER_SHUTDOWN)
        try:
            end = await self._run_cancellable(lease)
            try:
                commit = await self._commit_end(end, lease)
            except Exception as error:
                end = self._handle_error(job, error)
                commit = await self._commit_end(end, lease)
            outcome = end.state.value if commit.was_owned else "lost"
            JOB_SECONDS.labels(job.role, job.flow, outcome).observe(time.monotonic() - started_at)
            log.info("A job's attempt ended", role=job.role, flow=job.flow, outcome=outcome, reason=end.reason)
            return commit.next_job
        finally:
            self._lease_keeper.leases.discard(lease)

    async def _run_cancellable(self, lease: Lease) -> AttemptEnd:
        job = lease.job
        try:
            if lease.stop_reason is None:
                lease.task = task = asyncio.create_task(self._call_handler(job))
                return await task
        except (asyncio.CancelledError, Exception) as error:
            # After a stop request, an exception is not the job's failure.
            if lease.stop_reason is None and not isinstance(error, LeaseLostError):
                return self._handle_error(job, error)
        reason = lease.stop_reason or Reason(ReasonCode.LEASE_LOST)
        return self._build_end(job, JobState.WAITING, reason, backoff_count=job.backoff_count)

    async def _call_handler(self, job: Job) -> AttemptEnd:
        if (stalled_count := self._pools[job.pool].count_stalled(job.project_id)) >= _MAX_STALLED_JOBS_PER_PROJECT:
            raise TransientError(
                f"GitLab has not yet answered the requests of {stalled_count} other jobs of this project"
            )
        has_retry_left = job.failures <= self._settings.job_retries
        result = await (self._run_job(job) if has_retry_left else self._fail_permanently(job))
        if isinstance(result, Deferred):
            return self._build_end(job, JobState.PARKED, result.reason, run_at=result.until, on_commit=result.on_commit)
        return self._build_end(
            job,
            JobState.FAILED if isinstance(result, Failed) else JobState.DONE,
            result.reason,
            result=result.result,
            successor_jobs=result.successor_jobs,
            on_commit=result.on_commit,
        )

    async def _fail_permanently(self, job: Job) -> Failed:
        try:
            await self._report_final_failure(job)
        except TransientError, LeaseLostError:
            raise
        except Exception:
            log.exception("A job's failure could not be reported")
        return Failed(Reason.from_text(job.error))

    async def _commit_end(self, end: AttemptEnd, lease: Lease) -> _CommitResult:
        """Commit `end`, with retries while `lease` is valid, so that a restart of Postgres repeats no finished work."""
        deadline = lease.safe_until
        while True:
            try:
                return await self._end_commits.submit_item(end)
            except TransientError:
                self._database_outage_at = time.monotonic()
                if time.monotonic() > lease.safe_until:
                    return _CommitResult(was_owned=False)
                # The lease was renewed meanwhile, so Postgres is available and `on_commit` is what fails.
                if time.monotonic() > deadline and end.on_commit:
                    raise
                await asyncio.sleep(min(self._settings.poll_seconds, 0.25))

    def _handle_error(self, job: Job, error: BaseException) -> AttemptEnd:
        error = translate_full_disk(error)
        message = self._describe_error(error)
        if isinstance(error, TransientError):
            return self._schedule_retry(
                job, Reason.from_text(message), is_failure=False, min_seconds=error.retry_after or 0
            )
        log.error("A job failed", error=message, exc_info=None if isinstance(error, KitError) else error)
        return self._schedule_retry(job, Reason.from_text(message), is_failure=True)

    def _schedule_retry(self, job: Job, reason: Reason, *, is_failure: bool, min_seconds: float = 0) -> AttemptEnd:
        backoff_seconds = min(_MAX_BACKOFF_SECONDS, self._settings.backoff_seconds * 2 ** min(job.backoff_count, 20))
        is_last_failure = is_failure and job.failures >= self._settings.job_retries  # the next attempt only reports it
        run_at = self._clock() + timedelta(seconds=0 if is_last_failure else max(min_seconds, backoff_seconds))
        return self._build_end(
            job, JobState.WAITING, reason, run_at=run_at, is_failure=is_failure, backoff_count=job.backoff_count + 1
        )

    def _build_end(self, job: Job, state: JobState, reason: Reason, **end_fields: Any) -> AttemptEnd:
        return AttemptEnd(
            job, state, self._sanitize_message(format_reason(reason)), reason_code=reason.code, **end_fields
        )

    def _describe_error(self, error: BaseException) -> str:
        return self._sanitize_message(str(error) if isinstance(error, KitError) else f"{type(error).__name__}: {error}")

    def _sanitize_message(self, message: str) -> str:
        return message and truncate_middle(redact_secrets(message, self._secrets), _MAX_REASON_LENGTH)
