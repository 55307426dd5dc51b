"""Measures a claim that finds no job while 50,000 jobs wait behind 5 busy lanes.

Kit Agency's claim includes its lock and its commit, and is also measured with a million finished jobs. For the last
column, one job is enqueued in a free lane before each claim.
"""

import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from itertools import count

import psycopg
from procrastinate import App, PsycopgConnector

import kit_migrations
from benchmarks import harness
from kit_core import clock
from kit_core.domain.jobs import JobKind, JobRequest
from kit_core.policy.scheduling import POOLS, SchedulingLimits
from kit_core.store import claims, queue
from kit_core.store.db import Database

BACKLOG_JOB_COUNT = 50_000
LANE_COUNT = 5
FINISHED_JOB_COUNT = 1_000_000
# A function that enqueues a job in a lane, and one that claims jobs and returns their count.
type Contender = tuple[Callable[[str], Awaitable[object]], Callable[[], Awaitable[int]]]
_INSERT_FINISHED_JOBS = """
    INSERT INTO jobs (project_id, kind, lane, role, flow, state, attempt, created_at, finished_at)
    SELECT 1, 'turn', '!' || n %% 1000, 'developer', 'develop', 'done', 1, now(), now()
    FROM generate_series(1, %s) AS n
"""
_free_lane_ids = count()


def analyze_database(url: str) -> None:
    with psycopg.connect(url, autocommit=True) as conn:
        conn.execute("VACUUM ANALYZE")


async def prepare_kit(url: str, exit_stack: AsyncExitStack, finished_count: int) -> Contender:
    kit_migrations.upgrade_database(url)
    with psycopg.connect(url) as conn:
        conn.execute(_INSERT_FINISHED_JOBS, [finished_count])
    db = Database(url)
    exit_stack.push_async_callback(db.close)

    async def enqueue_in_lanes(*lanes: str) -> None:
        async with db.begin() as conn:
            requests = [
                JobRequest(1, JobKind.TURN, lane, role="developer", flow=f"flow-{index}")
                for index, lane in enumerate(lanes)
            ]
            await queue.enqueue_jobs(conn, requests, clock.get_current_time())

    async def claim_jobs() -> int:
        async with db.begin() as conn:
            slots = dict.fromkeys(POOLS, 8)
            return len(
                await claims.claim_jobs(
                    conn,
                    clock.get_current_time(),
                    worker="w",
                    slots=slots,
                    lease_seconds=3600,
                    sharing=SchedulingLimits(),
                )
            )

    await enqueue_in_lanes(*(f"!{index % LANE_COUNT}" for index in range(BACKLOG_JOB_COUNT + LANE_COUNT)))
    assert await claim_jobs() == LANE_COUNT
    return enqueue_in_lanes, claim_jobs


async def prepare_procrastinate(url: str, exit_stack: AsyncExitStack) -> Contender:
    app = await exit_stack.enter_async_context(App(connector=PsycopgConnector(conninfo=url)).open_async())
    await app.schema_manager.apply_schema_async()
    worker = await app.job_manager.register_worker()

    async def enqueue_in_lanes(*lanes: str) -> None:
        jobs = [app.configure_task("empty", lock=lane).make_new_job() for lane in lanes]
        await app.job_manager.batch_defer_jobs_async(jobs)

    async def claim_jobs() -> int:
        return int(await app.job_manager.fetch_job(None, worker) is not None)

    await enqueue_in_lanes(*(f"!{index}" for index in range(LANE_COUNT)))
    assert sum([await claim_jobs() for _ in range(LANE_COUNT)]) == LANE_COUNT
    await enqueue_in_lanes(*(f"!{index % LANE_COUNT}" for index in range(BACKLOG_JOB_COUNT)))
    return enqueue_in_lanes, claim_jobs


async def measure_claims(contender: Contender, postgres_pid: int) -> harness.Sample:
    enqueue_in_lanes, claim_jobs = contender

    async def measure_claim_ms(expected_count: int) -> float:
        start_time = time.perf_counter()
        assert await claim_jobs() == expected_count
        return 1000 * (time.perf_counter() - start_time)

    empty_claims_ms, successful_claims_ms = [], []
    with harness.measure_time(os.getpid(), postgres_pid) as timing:
        while len(empty_claims_ms) < 3 or sum(empty_claims_ms) < 1000:
            empty_claims_ms.append(await measure_claim_ms(0))
    for _ in range(3):
        await enqueue_in_lanes(f"free-{next(_free_lane_ids)}")
        successful_claims_ms.append(await measure_claim_ms(1))
    return {
        "Empty claim ms": statistics.median(empty_claims_ms),
        "CPU ms per operation": 1000 * timing.cpu_seconds / len(empty_claims_ms),
        "Claim of one ms": statistics.median(successful_claims_ms),
    }


def main(round_count: int = 3) -> None:
    with harness.run_postgres() as postgres, ExitStack() as databases, asyncio.Runner() as runner:
        urls, exit_stack = [databases.enter_context(postgres.create_database()) for _ in range(3)], AsyncExitStack()
        prepared = {
            "Kit Agency": runner.run(prepare_kit(urls[0], exit_stack, 0)),
            "Kit Agency, a million finished": runner.run(prepare_kit(urls[1], exit_stack, FINISHED_JOB_COUNT)),
            "procrastinate": runner.run(prepare_procrastinate(urls[2], exit_stack)),
        }
        for url in urls:
            analyze_database(url)
        contenders = {
            name: lambda contender=contender: runner.run(measure_claims(contender, postgres.pid))
            for name, contender in prepared.items()
        }
        results = harness.run_interleaved(contenders, round_count)
        runner.run(exit_stack.aclose())
    print(harness.format_table("Claim behind a backlog", results))
    for subject in list(prepared)[:2]:
        print(harness.format_comparison(results, "Empty claim ms", goal=100, is_higher_better=False, subject=subject))
