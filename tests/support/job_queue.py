"""Drives the job queue from a test, with one transaction for each call."""

import asyncio
import inspect
import itertools
from datetime import UTC, datetime, timedelta

from sqlalchemy import select

from kit_core.domain.causes import Cause
from kit_core.domain.gitlab import Project
from kit_core.domain.jobs import JobKind, JobRequest, JobScope, JobState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.policy.scheduling import POOLS, SchedulingLimits
from kit_core.store import causes, claims, job_control, projects, queue
from kit_core.store.schema import jobs

NOW = datetime(2030, 1, 1, tzinfo=UTC)
PAUSE_REASON = Reason(ReasonCode.PAUSED_BY_USER, username="maintainer")
CANCEL_REASON = Reason(ReasonCode.CANCELLED_BY_USER, username="maintainer")
_WAIT_TIMEOUT_SECONDS = 60
_cause_numbers = itertools.count()


def get_time_after(seconds):
    return NOW + timedelta(seconds=seconds)


def build_job_request(lane="!1", role="developer", *keys, project=1, flow="flow", **options):
    """Return a request with one cause for each of `keys`, or with one unique cause. `options` go to `JobRequest`."""
    request_causes = tuple(Cause(key) for key in keys or [f"cause:{next(_cause_numbers)}"])
    kind = options.pop("kind", JobKind.TURN if role else JobKind.RECONCILE)
    return JobRequest(project, kind, lane, request_causes, role=role, flow=flow, **options)


async def run_in_transaction(db, function, *args, **options):
    async with db.begin() as conn:
        return await function(conn, *args, **options)


async def connect_projects(db, project_ids):
    for project_id in project_ids:
        project = Project(project_id, f"demo/{project_id}", "", "main")
        await run_in_transaction(db, projects.upsert_project, project, NOW)


async def enqueue_jobs(db, *requests, now=NOW):
    return await run_in_transaction(db, queue.enqueue_jobs, requests, now)


async def claim_jobs(db, slots=100, *, now=NOW, lease=600, **sharing):
    """Claim up to `slots` jobs in each pool for `lease` seconds. `sharing` goes to `SchedulingLimits`."""
    slot_counts, limits = dict.fromkeys(POOLS, slots), SchedulingLimits(**sharing)
    return await run_in_transaction(
        db, claims.claim_jobs, now, worker="test", slots=slot_counts, lease_seconds=lease, sharing=limits
    )


async def claim_job_ids(db, *args, **options):
    return [job.id for job in await claim_jobs(db, *args, **options)]


async def end_job(db, job, state="done", *, now=NOW, **options):
    """End the attempt `job`, and return whether it still owned the job. `options` go to `AttemptEnd`."""
    end = claims.AttemptEnd(job, JobState(state), **options)
    [was_owned] = await run_in_transaction(db, claims.end_attempts, [end], now)
    return was_owned


async def create_running_job(db, *args, **options):
    """Enqueue and claim a job, so that the test can make fenced writes."""
    await enqueue_jobs(db, build_job_request(*args, **options))
    [job] = await claim_jobs(db)
    return job


async def pause_jobs(db, **scope):
    return await run_in_transaction(db, job_control.pause_jobs, JobScope(**scope), PAUSE_REASON, NOW)


async def resume_jobs(db, **scope):
    return await run_in_transaction(db, job_control.resume_jobs, JobScope(**scope), NOW)


async def cancel_jobs(db, **scope):
    return await run_in_transaction(db, job_control.cancel_jobs, JobScope(**scope), CANCEL_REASON, NOW)


async def list_cause_keys(db, job_id):
    return [key for key, _ in await run_in_transaction(db, causes.list_job_causes, job_id)]


async def fetch_rows(db, table=jobs):
    async with db.begin() as conn:
        return (await conn.execute(select(table).order_by(*table.primary_key))).all()


async def fetch_job_row(db, job_id):
    async with db.begin() as conn:
        return (await conn.execute(select(jobs).where(jobs.c.id == job_id))).one()


async def wait_until_async(condition):
    """Poll `condition`, which may return an awaitable, and return its first truthy result."""
    async with asyncio.timeout(_WAIT_TIMEOUT_SECONDS):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await asyncio.sleep(0.02)
