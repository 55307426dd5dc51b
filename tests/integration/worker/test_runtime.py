"""How a worker claims jobs, fills its slots, obeys stop requests and shuts down."""

import asyncio

from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.store import claims, lanes, schema
from kit_core.store.key_value import Key, get_value, put_value
from kit_worker.runtime.results import Completed, Deferred
from tests.support.job_queue import (
    NOW,
    build_job_request,
    cancel_jobs,
    claim_jobs,
    enqueue_jobs,
    fetch_job_row,
    fetch_rows,
    get_time_after,
    pause_jobs,
    resume_jobs,
    run_in_transaction,
    wait_until_async,
)
from tests.support.worker import SUCCESS_REASON, BlockingHandler, FixedClock, run_worker, wait_for_job_state


async def test_notify_starts_job_and_successor_without_polling(db):
    async def run_job(job):
        return Completed(
            SUCCESS_REASON,
            {"role": job.role},
            successor_jobs=[build_job_request(role="reviewer")] if job.role == "developer" else [],
            on_commit=lambda conn: put_value(conn, 1, Key(job.role, bool), True),
        )

    async with run_worker(db, run_job, poll_seconds=3600):
        await wait_until_async(lambda: fetch_rows(db, schema.key_values))  # the first heartbeat
        [first_id] = await enqueue_jobs(db, build_job_request())
        await wait_until_async(lambda: run_in_transaction(db, get_value, 1, Key("reviewer", bool)))
        successor = await fetch_job_row(db, first_id + 1)
    assert successor.result == {"role": "reviewer"}
    assert successor.reason == "ok"


async def test_successors_in_other_lanes_and_pools_start_without_polling(db):
    handler = BlockingHandler()
    successors = [build_job_request("!1", "reviewer"), build_job_request("!2", "tester"), build_job_request("sync", "")]

    async def run_job(job):
        if job.role == "developer":
            return Completed(SUCCESS_REASON, successor_jobs=successors)
        return await handler(job)

    await enqueue_jobs(db, build_job_request())
    async with run_worker(db, run_job, concurrency=2, poll_seconds=3600):
        await wait_until_async(lambda: len(handler.started) == 3)
        [command_id] = await enqueue_jobs(db, build_job_request("commands!1", ""))
        await wait_for_job_state(db, command_id, state="running")


async def test_completion_does_not_wait_for_claim_lock(db):
    handler = BlockingHandler()
    first_id, second_id = await enqueue_jobs(db, build_job_request("!1"), build_job_request("!2"))
    async with run_worker(db, handler, concurrency=1):
        await wait_until_async(lambda: handler.started)
        async with db.begin() as conn:
            await lanes.acquire_locks(conn, [lanes.CLAIM_LOCK])
            handler.release.set()
            await wait_for_job_state(db, first_id, state="done")
            assert (await fetch_job_row(db, second_id)).state == "waiting"
        await wait_for_job_state(db, second_id, state="done")


async def test_job_claimed_during_shutdown_is_released(db, monkeypatch):
    claimed_event, executed_ids = asyncio.Event(), []

    async def claim_and_wait_for_shutdown(*arguments, is_after_end, **options):
        jobs = await claims.claim_jobs(*arguments, is_after_end=is_after_end, **options)
        if is_after_end:
            claimed_event.set()
            await worker._closing.wait()
        return jobs

    async def run_job(job):
        executed_ids.append(job.id)
        return Completed(SUCCESS_REASON)

    monkeypatch.setattr("kit_worker.runtime.worker.claim_jobs", claim_and_wait_for_shutdown)
    first_id, *_ = await enqueue_jobs(db, *(build_job_request(f"!{iid}") for iid in range(3)))
    async with run_worker(db, run_job, concurrency=1) as worker:
        await claimed_event.wait()
    rows = await fetch_rows(db)
    assert executed_ids == [first_id]
    assert [row.state for row in rows] == ["done", "waiting", "waiting"]
    assert [row.failures for row in rows] == [0, 0, 0]
    assert rows[1].attempt == 1


async def test_command_and_system_jobs_run_while_agent_pool_is_full(db):
    handler = BlockingHandler()
    await enqueue_jobs(
        db,
        *(build_job_request(f"!{iid}") for iid in range(3)),
        *(build_job_request(f"system{index}", "") for index in range(9)),
    )
    async with run_worker(db, handler, concurrency=2):
        await wait_until_async(lambda: len(handler.started) == 6)
        [command_id] = await enqueue_jobs(db, build_job_request("commands!1", ""))
        await wait_for_job_state(db, command_id, state="running")
        assert sum(job.role == "developer" for job in handler.started) == 2


async def test_shutdown_releases_jobs_without_failure(db):
    handler = BlockingHandler()
    await enqueue_jobs(db, build_job_request("!1"), build_job_request("!2"))
    async with run_worker(db, handler, backoff_seconds=600):
        await wait_until_async(lambda: len(handler.started) == 2)
    assert len(handler.cancelled) == 2
    jobs = await claim_jobs(db)
    assert [job.attempt for job in jobs] == [2, 2]
    assert [job.failures for job in jobs] == [0, 0]


async def test_deferred_job_runs_again_when_due(db):
    clock, due_at = FixedClock(), get_time_after(3600)

    async def run_job(job):
        if clock() < due_at:
            return Deferred(Reason.from_text("Outside running hours"), due_at)
        return Completed(SUCCESS_REASON)

    [job_id] = await enqueue_jobs(db, build_job_request())
    async with run_worker(db, run_job, clock=clock):
        await wait_for_job_state(
            db, job_id, state="parked", reason="Outside running hours", reason_code=ReasonCode.TEXT
        )
        clock.now = due_at
        await wait_for_job_state(db, job_id, state="done", attempt=2)


async def test_running_job_is_paused_resumed_and_cancelled(db):
    handler = BlockingHandler()
    [job_id] = await enqueue_jobs(db, build_job_request())
    async with run_worker(db, handler):
        await wait_for_job_state(db, job_id, state="running")
        await pause_jobs(db, job_id=job_id)
        await wait_for_job_state(db, job_id, state="paused", reason="Paused by maintainer")
        await resume_jobs(db, job_id=job_id)
        await wait_for_job_state(db, job_id, state="running")
        await cancel_jobs(db, job_id=job_id)
        await wait_for_job_state(db, job_id, state="cancelled", failures=0, finished_at=NOW)
    assert [job.attempt for job in handler.cancelled] == [1, 2]
