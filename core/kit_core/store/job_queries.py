"""Read-only queries on the jobs of lanes."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, exists, select

from kit_core.domain.jobs import OPEN_JOB_STATES, Job, JobKind, JobState
from kit_core.domain.reasons import ReasonCode
from kit_core.errors import KitError
from kit_core.messages.status_note import TurnLink
from kit_core.store.db import Connection
from kit_core.store.lanes import Lane
from kit_core.store.queue import build_scope_condition, build_state_condition
from kit_core.store.schema import jobs, steps
from kit_core.store.steps import START_STEP_NAME

MAX_TURN_LINK_COUNT = 20


class JobLocation(NamedTuple):
    id: int
    project_id: int
    lane: str
    role: str


async def _has_job(conn: Connection, *conditions: ColumnElement[bool]) -> bool:
    return bool(await conn.scalar(select(exists().where(*conditions))))


async def list_job_locations(conn: Connection, job_ids: Collection[int]) -> list[JobLocation]:
    query = select(*jobs.c[JobLocation._fields]).where(jobs.c.id.in_(job_ids)).order_by(jobs.c.id)
    return [JobLocation(*row) for row in await conn.execute(query)]


async def require_job_location(conn: Connection, job_id: int) -> JobLocation:
    """Return the location of `job_id`. Raises KitError if there is no such job."""
    if not (locations := await list_job_locations(conn, [job_id])):
        raise KitError(f"There is no job {job_id}")
    return locations[0]


async def is_job_in_lane(conn: Connection, job_id: int, project_id: int, lane: str) -> bool:
    return await _has_job(conn, build_scope_condition(job_id, project_id, lane))


async def list_turn_links(conn: Connection, project_id: int, lane: str) -> list[TurnLink]:
    """Return the lane's latest jobs that started a flow, oldest first."""
    has_started = exists().where(steps.c.job_id == jobs.c.id, steps.c.key == START_STEP_NAME)
    query = select(jobs.c.id, jobs.c.role).where(build_scope_condition(None, project_id, lane), has_started)
    rows = (await conn.execute(query.order_by(jobs.c.id.desc()).limit(MAX_TURN_LINK_COUNT))).all()
    return [TurnLink(row.id, row.role or "tests") for row in reversed(rows)]


async def list_busy_lanes(conn: Connection) -> set[Lane]:
    """Return the lanes whose checkout a job is using, or has left unfinished work in."""
    is_unfinished = jobs.c.state.in_((JobState.RUNNING, JobState.WAITING, JobState.PAUSED)) & (jobs.c.attempt > 0)
    return await _list_lanes(conn, is_unfinished)


async def list_open_lanes(conn: Connection, kind: JobKind) -> set[Lane]:
    return await _list_lanes(conn, build_state_condition(*OPEN_JOB_STATES), jobs.c.kind == kind)


async def list_paused_lanes(conn: Connection, job_ids: Collection[int]) -> set[Lane]:
    """Return those lanes of `job_ids` in which a job is paused, or is being paused."""
    paused_job = jobs.alias("paused_job")
    is_paused = exists().where(
        paused_job.c.project_id == jobs.c.project_id,
        paused_job.c.lane == jobs.c.lane,
        (paused_job.c.state == JobState.PAUSED) | (paused_job.c.stop == "pause"),
    )
    return await _list_lanes(conn, jobs.c.id.in_(job_ids), is_paused)


async def list_lanes_awaiting_budget(
    conn: Connection, *, job_id: int | None = None, project_id: int | None = None
) -> list[Lane]:
    is_awaiting_budget = build_state_condition(JobState.PARKED) & (jobs.c.reason_code == ReasonCode.BUDGET)
    return sorted(await _list_lanes(conn, is_awaiting_budget, build_scope_condition(job_id, project_id, None)))


async def _list_lanes(conn: Connection, *conditions: ColumnElement[bool]) -> set[Lane]:
    return {
        (row.project_id, row.lane)
        for row in await conn.execute(select(jobs.c.project_id, jobs.c.lane).where(*conditions))
    }


async def has_active_job(conn: Connection, project_id: int, lanes: Collection[str]) -> bool:
    """Return whether a job waits or runs in any of `lanes`. One statement, so a hand-off between them is not missed."""
    is_active = jobs.c.state.in_((JobState.WAITING, JobState.RUNNING))
    return await _has_job(conn, jobs.c.project_id == project_id, jobs.c.lane.in_(lanes), is_active)


async def has_job_in_state(conn: Connection, project_id: int, lane: str, state: JobState) -> bool:
    return await _has_job(conn, build_scope_condition(None, project_id, lane), jobs.c.state == state)


async def has_pausing_job(conn: Connection, project_id: int, lane: str) -> bool:
    """Return whether a job of the lane still runs after a request to pause."""
    is_pausing = build_state_condition(JobState.RUNNING) & (jobs.c.stop == "pause")
    return await _has_job(conn, build_scope_condition(None, project_id, lane), is_pausing)


async def list_lane_pauses(conn: Connection, project_id: int, lane: str) -> list[dict[str, Any]]:
    """Return the `id`, `lane` and `pauses` of each paused job in the lane."""
    query = select(*jobs.c["id", "lane", "pauses"]).where(
        build_scope_condition(None, project_id, lane), build_state_condition(JobState.PAUSED)
    )
    return [row._asdict() for row in await conn.execute(query.order_by(jobs.c.id))]


async def has_agent_job(conn: Connection, project_id: int, lane: str) -> bool:
    """Return whether the lane has had an agent's job in any state, and so may have a checkout."""
    return await _has_job(conn, build_scope_condition(None, project_id, lane), jobs.c.role != "")


async def list_earlier_starts(conn: Connection, job: Job) -> list[Any]:
    """Return the start step's JSON of each earlier open job with the lane and flow of `job`, or None if it has none."""
    start = select(steps.c.result).where(steps.c.job_id == jobs.c.id, steps.c.key == START_STEP_NAME).scalar_subquery()
    query = (
        select(start)
        .select_from(jobs)
        .where(
            build_scope_condition(None, job.project_id, job.lane),
            jobs.c.flow == job.flow,
            jobs.c.id < job.id,
            build_state_condition(*OPEN_JOB_STATES),
        )
    )
    return list(await conn.scalars(query))


async def find_parked_lane(conn: Connection, project_id: int, flow: str) -> str | None:
    """Return the lane of the project's oldest parked job that runs `flow`."""
    query = select(jobs.c.lane).where(
        jobs.c.project_id == project_id, jobs.c.flow == flow, build_state_condition(JobState.PARKED)
    )
    lane: str | None = await conn.scalar(query.order_by(jobs.c.id).limit(1))
    return lane
