"""How projects share workers, and the explanation of each wait."""

import asyncio

import pytest

from kit_core.domain.config import Config
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.messages.reasons import format_reason
from kit_core.policy.scheduling import SchedulingLimits
from kit_core.store import projects, waits
from tests.support.job_queue import (
    NOW,
    build_job_request,
    claim_job_ids,
    claim_jobs,
    connect_projects,
    create_running_job,
    end_job,
    enqueue_jobs,
    get_time_after,
    pause_jobs,
    resume_jobs,
    run_in_transaction,
)


@pytest.fixture(autouse=True)
async def connect_three_projects(db):
    await connect_projects(db, (1, 2, 3))


async def enqueue_backlogs(db, *job_counts):
    """Enqueue `job_counts[0]` jobs in project 1, and so on, each in its own lane. Returns their ids."""
    requests = [
        build_job_request(f"!{iid}", project=project_id)
        for project_id, job_count in enumerate(job_counts, 1)
        for iid in range(job_count)
    ]
    return await enqueue_jobs(db, *requests)


async def run_jobs_serially(db, job_count, **limits):
    """Claim and complete `job_count` jobs, and return their project ids in order."""
    project_ids = []
    for _ in range(job_count):
        [job] = await claim_jobs(db, 1, **limits)
        await end_job(db, job)
        project_ids.append(job.project_id)
    return project_ids


async def explain_wait(db, job_id, now=NOW, **limits):
    """Explain the wait of `job_id` while a worker with `limits` is alive."""
    await run_in_transaction(db, waits.record_worker_heartbeat, SchedulingLimits(**limits))
    return await run_in_transaction(db, waits.explain_wait, job_id, now)


async def test_large_backlog_does_not_starve_other_projects(db):
    await enqueue_backlogs(db, 1000, 2, 1)
    await run_in_transaction(db, projects.set_active_project, 1)
    assert await run_jobs_serially(db, 7) == [1, 2, 3, 1, 2, 1, 1]


async def test_claim_distributes_slots_across_projects(db):
    await enqueue_backlogs(db, 9, 9, 1)
    assert [job.project_id for job in await claim_jobs(db, 6)] == [1, 2, 3, 1, 2, 1]
    assert [job.project_id for job in await claim_jobs(db, 1)] == [2]


async def test_priority_mode_orders_mentions_then_active_project_then_others(db):
    await enqueue_backlogs(db, 1, 2, 3)
    await enqueue_jobs(db, build_job_request("!9", project=3, is_mention=True))
    await run_in_transaction(db, projects.set_active_project, 2)
    assert [job.project_id for job in await claim_jobs(db, 4, mode="priority")] == [3, 2, 2, 1]


async def test_focus_mode_throttles_other_projects_until_active_project_is_idle(db):
    throttled_id, _ = await enqueue_backlogs(db, 1, 1)
    await run_in_transaction(db, projects.set_active_project, 2)
    [job] = await claim_jobs(db, mode="focus")
    assert job.project_id == 2
    assert await claim_jobs(db, mode="focus") == []
    message = await explain_wait(db, throttled_id, mode="focus")
    assert message == format_reason(Reason(ReasonCode.FOCUS_ON_OTHER_PROJECT))
    assert "demo/2" not in message
    await end_job(db, job, "parked")
    assert await run_jobs_serially(db, 1, mode="focus") == [1]


async def test_concurrent_claims_respect_installation_limit(db):
    job_ids = await enqueue_backlogs(db, 5, 5)
    batches = await asyncio.gather(*(claim_jobs(db, 2, overall=3) for _ in range(6)))
    assert sum(map(len, batches)) == 3
    assert "KIT_PARALLEL_JOBS" in await explain_wait(db, job_ids[-1], overall=3)


async def test_project_can_lower_but_not_raise_operator_limit(db):
    job_ids = await enqueue_backlogs(db, 5, 5)
    await run_in_transaction(db, projects.update_project, 1, config=Config(parallel_jobs=1))
    await run_in_transaction(db, projects.update_project, 2, config=Config(parallel_jobs=10**12))
    assert sorted(job.project_id for job in await claim_jobs(db, per_project=2)) == [1, 2, 2]
    assert "parallelJobs" in await explain_wait(db, job_ids[4], per_project=2)
    assert "KIT_PROJECT_PARALLEL_JOBS" in await explain_wait(db, job_ids[9], per_project=2)


async def test_project_pause_blocks_later_agent_jobs_but_not_command_or_system_jobs(db):
    await create_running_job(db, project=2)
    await pause_jobs(db, project_id=1)
    agent_id, *exempt_ids = await enqueue_jobs(
        db, build_job_request(), build_job_request("commands!1", "developer"), build_job_request("sync", "")
    )
    assert sorted(await claim_job_ids(db, overall=1)) == exempt_ids
    assert await explain_wait(db, agent_id) == format_reason(Reason(ReasonCode.PROJECT_PAUSED))
    await resume_jobs(db, project_id=1)
    assert await claim_job_ids(db) == [agent_id]


async def test_wait_is_explained_in_every_job_state(db):
    first_id, second_id = await enqueue_jobs(db, build_job_request(delay_seconds=5), build_job_request(role="reviewer"))
    assert await run_in_transaction(db, waits.explain_wait, first_id, get_time_after(5)) == "No worker is running"
    assert await explain_wait(db, first_id) == "Gathering related events into one run (until 2030-01-01 00:00:05 UTC)"
    assert await explain_wait(db, first_id, get_time_after(5)) == "Waiting for a free worker"
    [job] = await claim_jobs(db, now=get_time_after(5))
    assert await explain_wait(db, first_id) is None
    assert await explain_wait(db, second_id) == f"Behind job {first_id} (developer) in its lane, which is running"
    await end_job(db, job, "parked", reason="Waiting for an answer")
    assert await explain_wait(db, first_id) == "Waiting for an answer"
    await pause_jobs(db, job_id=first_id)
    assert await explain_wait(db, first_id) == "Paused by maintainer"
    assert (await explain_wait(db, second_id)).endswith("which is paused")
