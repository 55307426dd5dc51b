"""Measures the throughput of 5,000 empty jobs in 500 lanes.

Each contender is one worker process with the same concurrency, which runs a lane's jobs serially and in order.
"""

import asyncio
import os
import tempfile
from collections.abc import Callable, Coroutine
from contextlib import redirect_stderr
from functools import partial

import psycopg
lazy from dbos import DBOS, SetEnqueueOptions
lazy from procrastinate import App, PsycopgConnector

from benchmarks import harness
lazy import kit_migrations
lazy from kit_core import clock, logs
lazy from kit_core.domain.causes import Cause
lazy from kit_core.domain.jobs import Job, JobKind, JobRequest
lazy from kit_core.domain.reasons import Reason
lazy from kit_core.store import queue
lazy from kit_core.store.db import Database
lazy from kit_worker.runtime.results import Completed
lazy from kit_worker.runtime.worker import Worker, WorkerSettings

JOB_COUNT = 5000
LANE_COUNT = 500
LANE_JOBS = [(f"!{index % LANE_COUNT}", index) for index in range(JOB_COUNT)]


def build_sample(timing: harness.Timing, completed_indexes: list[int]) -> harness.Sample:
    by_lane = sorted(completed_indexes, key=lambda index: index % LANE_COUNT)
    assert by_lane == sorted(range(JOB_COUNT), key=lambda index: index % LANE_COUNT), (
        "A job was lost, repeated or out of order"
    )
    return {"Jobs/s": JOB_COUNT / timing.seconds, "CPU ms per operation": 1000 * timing.cpu_seconds / JOB_COUNT}


async def measure_kit(url: str, postgres_pid: int, concurrency: int) -> harness.Sample:
    completed_indexes: list[int] = []
    stop = asyncio.Event()

    async def run_job(job: Job) -> Completed:
        completed_indexes.append(indexes_by_job_id[job.id])
        if len(completed_indexes) == JOB_COUNT:
            stop.set()
        return Completed(Reason.from_text("done"))

    async def report_final_failure(job: Job) -> None:
        raise AssertionError(f"Job {job.id} failed: {job.error}")

    kit_migrations.upgrade_database(url)
    db = Database(url)
    async with db.begin() as conn:
        # Each job of a lane needs its own flow name, or the requests would merge into one job.
        requests = [
            JobRequest(
                1, JobKind.TURN, lane, (Cause(str(index)),), role="developer", flow=f"flow-{index // LANE_COUNT}"
            )
            for lane, index in LANE_JOBS
        ]
        indexes_by_job_id = {
            job_id: index
            for index, job_id in enumerate(await queue.enqueue_jobs(conn, requests, clock.get_current_time()))
        }
    with tempfile.TemporaryFile("w") as log_file, redirect_stderr(log_file):
        logs.configure_logging()
        with harness.measure_time(os.getpid(), postgres_pid) as timing:
            await Worker(
                db,
                clock.get_current_time,
                WorkerSettings(concurrency=concurrency),
                run_job=run_job,
                report_final_failure=report_final_failure,
            ).serve_jobs(stop)
    await db.close()
    assert harness.query_count(url, "SELECT count(*) FROM jobs WHERE state = 'done'") == JOB_COUNT
    return build_sample(timing, completed_indexes)


async def measure_procrastinate(url: str, postgres_pid: int, concurrency: int) -> harness.Sample:
    completed_indexes: list[int] = []
    drained = asyncio.Event()
    app = App(connector=PsycopgConnector(conninfo=url, max_size=10))

    @app.task(name="empty")
    async def record_job(index: int) -> None:
        completed_indexes.append(index)
        if len(completed_indexes) == JOB_COUNT:
            drained.set()

    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await app.job_manager.batch_defer_jobs_async(
            [record_job.configure(lock=lane).make_new_job(index=index) for lane, index in LANE_JOBS]
        )
        await app.connector.execute_query_async("ANALYZE")
        with harness.measure_time(os.getpid(), postgres_pid) as timing:
            options = {"concurrency": concurrency, "fetch_job_polling_interval": 0.05, "install_signal_handlers": False}
            worker = asyncio.create_task(app.run_worker_async(**options))
            await drained.wait()
        worker.cancel()
        await asyncio.wait([worker])
    return build_sample(timing, completed_indexes)


async def measure_dbos(url: str, postgres_pid: int, concurrency: int) -> harness.Sample:
    completed_indexes: list[int] = []
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.workflow()
    async def record_job(index: int) -> None:
        completed_indexes.append(index)

    DBOS.launch()
    # The jobs are enqueued for another application version, so that none starts before the measurement.
    limits = {"partition_concurrency": 1, "polling_interval_sec": 0.01}
    lane_queue = await DBOS.register_queue_async("lanes", worker_concurrency=concurrency, **limits)
    for lane, index in LANE_JOBS:
        with SetEnqueueOptions(queue_partition_key=lane, app_version="held"):
            await lane_queue.enqueue_async(record_job, index)
    with psycopg.connect(url) as conn:
        conn.execute("UPDATE dbos.workflow_status SET application_version = %s", [DBOS.application_version])
        conn.execute("ANALYZE")
    with harness.measure_time(os.getpid(), postgres_pid) as timing:
        while len(completed_indexes) < JOB_COUNT:  # noqa: ASYNC110 (its workflows run on another thread's loop)
            await asyncio.sleep(0.02)
    await asyncio.to_thread(DBOS.destroy)
    return build_sample(timing, completed_indexes)


type Contender = Callable[[str, int, int], Coroutine[None, None, harness.Sample]]


def run_contender(postgres: harness.PostgresServer, concurrency: int, contender: Contender) -> harness.Sample:
    with postgres.create_database() as url:
        return asyncio.run(contender(url, postgres.pid, concurrency))


def main(round_count: int = 5, *concurrencies: int) -> None:
    """Compare the contenders at each of `concurrencies`. dbos takes a minute, so it runs once, at the first."""
    with harness.run_postgres() as postgres:
        for index, concurrency in enumerate(concurrencies or (32, 4)):
            measure_in_process = partial(harness.run_in_new_process, run_contender, postgres, concurrency)
            contenders = {
                "Kit Agency": partial(measure_in_process, measure_kit),
                "procrastinate": partial(measure_in_process, measure_procrastinate),
            }
            results = harness.run_interleaved(contenders, round_count)
            if index == 0:
                results["dbos"] = [measure_in_process(measure_dbos)]
            print(harness.format_table(f"Drain, {concurrency} at once", results))
            print(harness.format_comparison(results, "Jobs/s", goal=3, is_higher_better=True), end="\n\n")
