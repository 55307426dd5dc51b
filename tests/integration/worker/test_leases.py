"""How a worker renews, loses and recovers the leases of jobs."""

import asyncio
import time
from contextlib import ExitStack

import psycopg
from sqlalchemy import text

import kit_migrations
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.errors import LeaseLostError
from kit_core.messages.reasons import format_reason
from kit_core.store import queue
from kit_core.store.db import Database
from kit_core.store.embedded import run_embedded_postgres
from kit_worker.runtime.results import Completed
from tests.support.job_queue import build_job_request, claim_jobs, enqueue_jobs, fetch_job_row, wait_until_async
from tests.support.worker import SUCCESS_REASON, BlockingHandler, run_worker, wait_for_job_state


async def test_expired_lease_is_recovered_and_counts_as_failure(db):
    [job_id] = await enqueue_jobs(db, build_job_request())
    await claim_jobs(db, lease=0.1)
    async with run_worker(db):
        row = await wait_for_job_state(db, job_id, state="done", attempt=2, failures=1)
    assert row.error == format_reason(Reason(ReasonCode.WORKER_UNRESPONSIVE))


async def test_attempt_superseded_by_other_worker_is_cancelled_and_writes_nothing(db):
    handler = BlockingHandler()
    [job_id] = await enqueue_jobs(db, build_job_request())
    async with run_worker(db, handler):
        await wait_until_async(lambda: handler.started)
        async with db.begin() as conn:
            await conn.execute(text("UPDATE jobs SET attempt = 2, worker = 'another'"))
        await wait_until_async(lambda: handler.cancelled)
    await wait_for_job_state(db, job_id, state="running", worker="another")


async def test_lease_lost_error_counts_no_failure(db):
    async def run_job(job):
        if job.attempt == 1:
            raise LeaseLostError
        return Completed(SUCCESS_REASON)

    [job_id] = await enqueue_jobs(db, build_job_request())
    async with run_worker(db, run_job):
        await wait_for_job_state(db, job_id, state="done", attempt=2, failures=0)


async def test_lease_is_renewed_while_job_exhausts_connection_pool_and_blocks_event_loop(db, database_url):
    def block_until_renewed():
        """Return the number of distinct lease expiries, which is 2 after a renewal."""
        with psycopg.connect(database_url, autocommit=True) as conn:
            expiries, deadline = set(), time.monotonic() + 60
            while len(expiries) < 2 and time.monotonic() < deadline:
                expiries.add(conn.execute("SELECT lease_until FROM jobs").fetchone())
                time.sleep(0.05)
            return len(expiries)

    async def run_job(job):
        async with single_connection_db.begin() as conn:
            await queue.assert_job_ownership(conn, job)
            return Completed(SUCCESS_REASON, result=block_until_renewed())

    single_connection_db = Database(database_url, pool_size=1)
    [job_id] = await enqueue_jobs(db, build_job_request())
    async with run_worker(single_connection_db, run_job, lease_seconds=4):
        assert (await wait_for_job_state(db, job_id, state="done", attempt=1)).result == 2
    await single_connection_db.close()


async def test_job_is_stopped_before_unrenewable_lease_expires(db):
    handler = BlockingHandler()
    [job_id] = await enqueue_jobs(db, build_job_request())
    async with run_worker(db, handler, lease_seconds=4), db.begin() as conn:
        await wait_until_async(lambda: handler.started)
        await conn.execute(text("SELECT FROM jobs FOR UPDATE"))
        await wait_until_async(lambda: handler.cancelled)
        assert await conn.scalar(text("SELECT lease_until > clock_timestamp() FROM jobs"))
    assert (await fetch_job_row(db, job_id)).failures == 0


async def test_job_completed_during_postgres_restart_is_not_repeated(tmp_path):
    handler = BlockingHandler()
    with ExitStack() as server:
        url = server.enter_context(run_embedded_postgres(tmp_path, is_durable=False))
        kit_migrations.upgrade_database(url)
        db = Database(url)
        [job_id] = await enqueue_jobs(db, build_job_request())
        async with run_worker(db, handler, poll_seconds=3600):
            await wait_until_async(lambda: handler.started)
            await asyncio.to_thread(server.close)
            handler.release.set()
            await asyncio.to_thread(server.enter_context, run_embedded_postgres(tmp_path, is_durable=False))
            await wait_for_job_state(db, job_id, state="done", attempt=1)
            [later_id] = await enqueue_jobs(db, build_job_request())
            await wait_for_job_state(db, later_id, state="done")
        await db.close()
