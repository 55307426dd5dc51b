"""The hung git and API requests of some projects do not delay the work of the others."""

import asyncio
from collections import Counter

import pytest

from kit_core.errors import TransientError
from kit_core.git import Repository
from kit_core.store import schema
from kit_worker.runtime.periodic import PeriodicTask
from kit_worker.runtime.results import Completed
from kit_worker.runtime.slots import SlotPool
from tests.support.hosted_project import serve_hosted_project
from tests.support.job_queue import (
    NOW,
    build_job_request,
    connect_projects,
    enqueue_jobs,
    fetch_rows,
    get_time_after,
    wait_until_async,
)
from tests.support.worker import SUCCESS_REASON, BlockingHandler, FixedClock, run_worker, wait_for_job_state

HEALTHY_PROJECT_ID = 99


@pytest.fixture(autouse=True)
def shorten_stall_threshold(monkeypatch):
    monkeypatch.setattr("kit_core.stalls.STALL_SECONDS", 0.05)


@pytest.fixture
def hosted_project(tmp_path):
    with serve_hosted_project(tmp_path) as hosted_project:
        yield hosted_project
        hosted_project.server.faults.clear()


@pytest.fixture(params=["git", "api"])
async def send_hung_request(request, hosted_project, tmp_path):
    remote = hosted_project.gitlab.build_git_remote(await hosted_project.gitlab.find_project(hosted_project.project.id))
    repository = await Repository.open_bare(tmp_path / "own.git", remote)
    hosted_project.server.faults.hang("GET", "/info/refs|/labels", times=None)
    return repository.list_remote_branches if request.param == "git" else hosted_project.api.list_labels


async def test_stalled_sweeps_release_periodic_slots(db, send_hung_request):
    started_ids, ended_ids = [], []

    async def sweep_project(project_id):
        started_ids.append(project_id)
        try:
            if project_id != HEALTHY_PROJECT_ID:
                await send_hung_request()
        finally:
            ended_ids.append(project_id)

    await connect_projects(db, range(1, 7))
    async with run_worker(db, periodic_tasks=[PeriodicTask("sweep", 60, sweep_project)]):
        await wait_until_async(lambda: len(started_ids) >= 4)
        await connect_projects(db, [HEALTHY_PROJECT_ID])
        await wait_until_async(lambda: ended_ids)
        assert ended_ids == [HEALTHY_PROJECT_ID]


async def test_capacity_is_reserved_for_projects_without_failed_sweep(db, hosted_project, monkeypatch):
    monkeypatch.setattr("kit_worker.runtime.periodic.MAX_STALLED_COUNT", 4)
    hosted_project.server.faults.hang("GET", "/labels", times=None)
    clock, started_ids = FixedClock(), []

    async def sweep_project(project_id):
        if clock() == NOW:
            raise TransientError("GitLab timed out")
        started_ids.append(project_id)
        if project_id != HEALTHY_PROJECT_ID:
            await hosted_project.api.list_labels()

    async def have_all_failed():
        return sum(bool(row.error) for row in await fetch_rows(db, schema.periodic_tasks)) == 12

    await connect_projects(db, range(1, 13))
    async with run_worker(db, clock=clock, periodic_tasks=[PeriodicTask("sweep", 60, sweep_project)]):
        await wait_until_async(have_all_failed)
        clock.now = get_time_after(60)
        await wait_until_async(lambda: len(started_ids) >= 4)
        for index in range(3):
            await connect_projects(db, [HEALTHY_PROJECT_ID + index])
            await wait_until_async(lambda index=index: HEALTHY_PROJECT_ID + index in started_ids)
        assert sum(project_id < HEALTHY_PROJECT_ID for project_id in started_ids) <= 5


@pytest.mark.parametrize("lane_prefix", ["!", "commands!"])
async def test_stalled_jobs_without_role_release_slots(db, send_hung_request, lane_prefix):
    started_ids = []

    async def run_job(job):
        if job.project_id != HEALTHY_PROJECT_ID:
            started_ids.append(job.id)
            await send_hung_request()
        return Completed(SUCCESS_REASON)

    await enqueue_jobs(db, *(build_job_request(f"{lane_prefix}{index}", "") for index in range(20)))
    async with run_worker(db, run_job, backoff_seconds=600):
        await wait_until_async(lambda: len(started_ids) >= 4)
        [job_id] = await enqueue_jobs(db, build_job_request(f"{lane_prefix}1", "", project=HEALTHY_PROJECT_ID))
        await wait_for_job_state(db, job_id, state="done")

        async def are_all_claimed():
            return all(job.state == "running" or job.backoff_count for job in await fetch_rows(db) if job.id != job_id)

        # Past its limit of stalled jobs, the project's other jobs back off without running.
        await wait_until_async(are_all_claimed)
        assert 8 <= len(started_ids) < 12
        assert {job.failures for job in await fetch_rows(db)} == {0}


async def test_pool_shrinks_to_configured_size_after_stalled_jobs_resume(db, hosted_project):
    hang, handler, started_ids = hosted_project.server.faults.hang("GET", "/labels", times=None), BlockingHandler(), []
    finish_events = [asyncio.Event() for _ in range(8)]

    async def run_job(job):
        started_ids.append(job.id)
        if job.project_id == 1:
            await hosted_project.api.list_labels()
            await handler(job)
        else:
            await finish_events[int(job.lane)].wait()
        return Completed(SUCCESS_REASON)

    await enqueue_jobs(db, *(build_job_request(str(index), "") for index in range(4)))
    async with run_worker(db, run_job):
        await wait_until_async(lambda: len(started_ids) == 4)
        await enqueue_jobs(db, *(build_job_request(str(index), "", project=2) for index in range(8)))
        await wait_until_async(lambda: len(started_ids) == 8)
        hang.cancel()
        await wait_until_async(lambda: len(handler.started) == 4)
        for event in finish_events:
            event.set()
        for job_id in started_ids[4:8]:
            await wait_for_job_state(db, job_id, state="done")
        assert Counter(job.state for job in await fetch_rows(db)) == {"running": 4, "done": 4, "waiting": 4}


@pytest.mark.parametrize(("max_stalled_count", "expected_free_count"), [(0, -1), (2, 1), (64, 2)])
def test_max_stalled_count_bounds_released_slots(max_stalled_count, expected_free_count):
    pool = SlotPool(4, max_stalled_count)
    for slot in [pool.acquire_slot(1) for _ in range(5)][:3]:
        slot.tracker.start_times.append(float("-inf"))
    assert pool.count_free() == expected_free_count


async def test_hung_api_requests_of_one_project_do_not_exhaust_threads(hosted_project):
    other_project = hosted_project.server.add_project(
        "group/other", files={"README.md": "Other.\n"}, members={hosted_project.bot: 30}
    )
    hang = hosted_project.server.faults.hang("GET", f"/projects/{hosted_project.project.id}/labels", times=None)
    tasks = [asyncio.create_task(hosted_project.api.list_labels()) for _ in range(40)]
    await wait_until_async(lambda: hang.hits >= 8)
    for task in tasks[:8]:  # their threads stay blocked, so no waiting request may start
        task.cancel()
    assert await asyncio.wait_for(hosted_project.gitlab.get_project_api(other_project.id).list_labels(), 30) == {}
    assert hang.hits == 8
    hang.cancel()
    assert await asyncio.gather(*tasks[8:]) == [{}] * 32
