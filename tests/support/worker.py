"""Runs the worker's runtime with a test's own job handler."""

import asyncio
from contextlib import asynccontextmanager

from kit_core.domain.reasons import Reason
from kit_worker.runtime.results import Completed
from kit_worker.runtime.settings import WorkerSettings
from kit_worker.runtime.worker import Worker
from tests.support.job_queue import NOW, fetch_job_row, wait_until_async

SUCCESS_REASON = Reason.from_text("ok")


class FixedClock:
    """A clock that advances only when a test assigns `now`."""

    now = NOW

    def __call__(self):
        return self.now


class BlockingHandler:
    """A handler that runs until `release` is set or its task is cancelled."""

    def __init__(self):
        self.started, self.cancelled, self.release = [], [], asyncio.Event()

    async def __call__(self, job):
        self.started.append(job)
        try:
            await self.release.wait()
        except asyncio.CancelledError:
            self.cancelled.append(job)
            raise
        return Completed(SUCCESS_REASON)


async def complete_immediately(job):
    return Completed(SUCCESS_REASON)


@asynccontextmanager
async def run_worker(
    db,
    run_job=complete_immediately,
    *,
    clock=None,
    report_final_failure=complete_immediately,
    periodic_tasks=(),
    **settings,
):
    """Run a worker until the block ends, and yield it. `settings` go to `WorkerSettings`."""
    worker = Worker(
        db,
        clock or FixedClock(),
        WorkerSettings(**{"poll_seconds": 0.05, "backoff_seconds": 0, **settings}),
        run_job=run_job,
        report_final_failure=report_final_failure,
        periodic_tasks=periodic_tasks,
    )
    stop = asyncio.Event()
    worker_task = asyncio.create_task(worker.serve_jobs(stop))
    try:
        yield worker
    finally:
        stop.set()
        await worker_task


async def wait_for_job_state(db, job_id, **columns):
    """Wait until the row of `job_id` has the values in `columns`, and return that row."""

    async def fetch_matching_row():
        row = await fetch_job_row(db, job_id)
        return all(getattr(row, name) == value for name, value in columns.items()) and row

    return await wait_until_async(fetch_matching_row)
