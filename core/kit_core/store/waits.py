"""Explains why a job is not running, from the same rows and policy that a claim uses."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Row, and_, func, select

from kit_core.domain.jobs import JobState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.messages.reasons import format_reason
from kit_core.policy.scheduling import PoolDemand, SchedulingLimits, compute_load, get_throttle_reason
from kit_core.store.claims import list_demands
from kit_core.store.db import Connection
from kit_core.store.key_value import INSTALLATION_SCOPE, get_value, put_value
from kit_core.store.keys import WORKER_HEARTBEAT_KEY, WorkerHeartbeat
from kit_core.store.schema import jobs

HEARTBEAT_SECONDS = 15
_WORKER_TIMEOUT_SECONDS = 4 * HEARTBEAT_SECONDS


async def _get_database_time(conn: Connection) -> float:
    return (await conn.execute(select(func.now()))).scalar_one().timestamp()


async def record_worker_heartbeat(conn: Connection, limits: SchedulingLimits) -> None:
    """Record that a worker is alive, and its `limits`, for processes that do not have its settings."""
    await put_value(
        conn, INSTALLATION_SCOPE, WORKER_HEARTBEAT_KEY, WorkerHeartbeat(await _get_database_time(conn), limits)
    )


async def get_worker_status(conn: Connection) -> tuple[bool, SchedulingLimits]:
    """Return whether any worker sent a heartbeat in the last minute, and the limits in the latest one."""
    if (heartbeat := await get_value(conn, INSTALLATION_SCOPE, WORKER_HEARTBEAT_KEY)) is None:
        return False, SchedulingLimits()
    return await _get_database_time(conn) - heartbeat.seen < _WORKER_TIMEOUT_SECONDS, heartbeat.sharing


async def explain_wait(conn: Connection, job_id: int, now: datetime) -> str | None:
    """Return what `job_id` waits for if it is waiting, parked or paused, else None."""
    return (await explain_waits(conn, [job_id], now)).get(job_id)


async def explain_waits(conn: Connection, job_ids: Collection[int], now: datetime) -> dict[int, str]:
    """Apply `explain_wait` to each of `job_ids`, in a constant number of queries."""
    head = jobs.alias("lane_head")
    is_lane_head = and_(head.c.project_id == jobs.c.project_id, head.c.lane == jobs.c.lane, head.c.head)
    head_columns = (head.c[name].label(f"head_{name}") for name in ("id", "state", "role", "flow"))
    query = select(*jobs.c["id", "project_id", "pool", "state", "reason", "run_at"], *head_columns)
    query = query.outerjoin(head, is_lane_head).where(
        jobs.c.id.in_(job_ids), jobs.c.state.in_((JobState.WAITING, JobState.PARKED, JobState.PAUSED))
    )
    if not (rows := (await conn.execute(query)).all()):
        return {}
    has_worker, limits = await get_worker_status(conn)
    demands = await list_demands(conn, now, {})
    load, demands_by_owner = compute_load(demands), {(demand.pool, demand.project_id): demand for demand in demands}

    def explain_unclaimed_head(job: Row[Any]) -> str:
        demand = demands_by_owner.get((job.pool, job.project_id), PoolDemand(job.pool, job.project_id))
        slot_reason = Reason(ReasonCode.NO_FREE_WORKER if has_worker else ReasonCode.NO_WORKER)
        return format_reason(get_throttle_reason(demand, load, limits) or slot_reason)

    return {job.id: _explain_wait_in_lane(job, now) or explain_unclaimed_head(job) for job in rows}


def _explain_wait_in_lane(job: Row[Any], now: datetime) -> str | None:
    """Return why `job` is not its lane's ready head, or None if it is."""
    is_delayed = job.run_at is not None and job.run_at > now
    until = f" (until {job.run_at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC)" if is_delayed else ""
    if job.state != JobState.WAITING:
        return f"{job.reason}{until if job.state == JobState.PARKED else ''}"
    if job.head_id not in (None, job.id):
        name = job.head_role or job.head_flow
        return format_reason(Reason(ReasonCode.BEHIND_LANE_HEAD, job_id=job.head_id, name=name, state=job.head_state))
    return f"{job.reason}{until}" if is_delayed and job.reason else None
