"""How workers schedule periodic tasks."""

from contextlib import AsyncExitStack

from kit_core.errors import TransientError
from kit_core.store import schema
from kit_worker.runtime.periodic import PeriodicTask
from tests.support.job_queue import (
    NOW,
    build_job_request,
    connect_projects,
    enqueue_jobs,
    fetch_rows,
    get_time_after,
    wait_until_async,
)
from tests.support.worker import BlockingHandler, FixedClock, complete_immediately, run_worker, wait_for_job_state


async def test_task_runs_on_one_worker_per_interval_and_records_error(db):
    clock, project_ids = FixedClock(), []

    async def run_task(project_id):
        project_ids.append(project_id)
        if project_id == 2 and clock() == NOW:
            raise TransientError("GitLab is down")

    async def has_errors(expected_errors):
        return [row.error for row in await fetch_rows(db, schema.periodic_tasks)] == expected_errors

    await connect_projects(db, (1, 2))
    tasks = [PeriodicTask("sweep", 60, run_task), PeriodicTask("retention", 600, run_task, is_per_project=False)]
    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(run_worker(db, clock=clock, periodic_tasks=tasks)) for _ in range(3)]
        await wait_until_async(lambda: len(project_ids) == 3)
        await wait_until_async(lambda: has_errors([None, None, "GitLab is down"]))
        # A worker skips an interval for a task that it is still running.
        await wait_until_async(lambda: not any(worker._scheduler._runs for worker in workers))
        clock.now = get_time_after(60)
        await wait_until_async(lambda: len(project_ids) == 5)
        await wait_until_async(lambda: has_errors([None] * 3))
    assert sorted(project_ids) == [0, 1, 1, 2, 2]


async def test_slow_task_does_not_overlap_on_one_worker_or_block_jobs(db):
    clock, handler = FixedClock(), BlockingHandler()
    task = PeriodicTask("slow", 60, handler, is_per_project=False)
    async with run_worker(db, clock=clock, periodic_tasks=[task], concurrency=1):
        await wait_until_async(lambda: handler.started)
        clock.now = get_time_after(600)

        async def is_second_interval_claimed():
            [row] = await fetch_rows(db, schema.periodic_tasks)
            return row.due_at == get_time_after(660)

        await wait_until_async(is_second_interval_claimed)
        for _ in range(5):
            [job_id] = await enqueue_jobs(db, build_job_request())
            await wait_for_job_state(db, job_id, state="done")
        assert handler.started == [0]


async def test_shutdown_makes_only_interrupted_tasks_due_again(db):
    handler = BlockingHandler()
    tasks = [
        PeriodicTask("fast", 3600, complete_immediately, is_per_project=False),
        PeriodicTask("slow", 3600, handler, is_per_project=False),
    ]
    async with run_worker(db, periodic_tasks=tasks) as worker:
        await wait_until_async(lambda: handler.started and len(worker._scheduler._runs) == 1)
    due_times = {row.name: row.due_at for row in await fetch_rows(db, schema.periodic_tasks)}
    assert due_times == {"fast": get_time_after(3600), "slow": NOW}
