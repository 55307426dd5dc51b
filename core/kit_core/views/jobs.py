"""Views of one job and of lists of jobs."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import Select, func, select, union_all

from kit_core.domain.jobs import OPEN_JOB_STATES
from kit_core.store.db import Connection
from kit_core.store.queue import build_scope_condition, build_state_condition
from kit_core.store.schema import causes, jobs, spend, steps
from kit_core.views import documents
from kit_core.views.columns import CAUSE_COLUMNS, IS_HOUSEKEEPING_JOB, STEP_COLUMNS
from kit_core.views.costs import get_grouped_costs
from kit_core.views.errors import JobNotFoundError
from kit_core.views.flows import build_flow_view
from kit_core.views.rows import (
    DEFAULT_ROW_LIMIT,
    IS_RECENT_JOB,
    ProjectFilter,
    build_job_query,
    build_page,
    build_project_condition,
    fetch_job_views,
    fetch_row_views,
)
from kit_core.views.types import JobDetailView, JobRow, JobView, OpenJobsView, Page, StepView

_MAX_STEP_COUNT = 1000


class LaneProgress(NamedTuple):
    next_agent_job_id: int | None
    has_active_job: bool  # a job of the lane is waiting or running


async def get_job_project_id(conn: Connection, job_id: int) -> int:
    """Return the id of the job's project. Raises JobNotFoundError."""
    project_id: int | None = await conn.scalar(select(jobs.c.project_id).where(jobs.c.id == job_id))
    if project_id is None:
        raise JobNotFoundError(job_id)
    return project_id


async def get_job_view(conn: Connection, job_id: int, now: datetime) -> JobDetailView:
    """Return the job with its causes, steps, flow and cost per model. Raises JobNotFoundError."""
    job_views = await list_job_views(conn, [job_id], now)
    detail_query = select(jobs.c.definition, jobs.c.result, jobs.c.worker).where(jobs.c.id == job_id)
    details = (await conn.execute(detail_query)).first()
    if not job_views or details is None:
        raise JobNotFoundError(job_id)
    [job] = job_views
    definition, result, worker = details
    is_open = job["state"] in OPEN_JOB_STATES

    step_views = await _list_step_views(conn, job_id)
    if definition is None and is_open and not job["housekeeping"]:
        # A job stores its flow definition when it starts. Until then, show the default branch's.
        definition = (await documents.get_flow_definitions(conn, job["project_id"])).get(job["flow"])
    flow = None
    if definition:
        flow = build_flow_view(job["flow"], definition, role=job["role"], steps=step_views, job_state=job["state"])
    cause_query = select(*CAUSE_COLUMNS).where(causes.c.job_id == job_id).order_by(causes.c.position)
    return {
        **job,
        "result": result,
        "worker": worker,
        "steps": step_views,
        "uncertain": [step for step in step_views if is_open and step["state"] == "uncertain"],
        "causes": await fetch_row_views(conn, cause_query.limit(DEFAULT_ROW_LIMIT)),
        "models": await get_grouped_costs(conn, spend.c.model, spend.c.job_id == job_id),
        "graph": flow,
    }


async def _list_step_views(conn: Connection, job_id: int) -> list[StepView]:
    query = select(*STEP_COLUMNS).where(steps.c.job_id == job_id).order_by(steps.c.id).limit(_MAX_STEP_COUNT)
    step_views: list[StepView] = await fetch_row_views(conn, query)
    for step in step_views:
        if step["kind"] == "stage":
            step["result"] = documents.build_stage_result_view(step["state"], step["result"])
    return step_views


async def list_job_views(conn: Connection, job_ids: Collection[int], now: datetime) -> list[JobView]:
    """Return the jobs among `job_ids` that exist, ordered by id."""
    return await fetch_job_views(conn, build_job_query(jobs.c.id.in_(job_ids)).order_by(jobs.c.id), now)


async def list_lane_job_rows(conn: Connection, project_id: int, lane: str, *states: str) -> list[JobRow]:
    """Return the jobs of `lane` that are in one of `states`, ordered by id."""
    query = build_job_query(build_scope_condition(None, project_id, lane), build_state_condition(*states))
    return await fetch_row_views(conn, query.order_by(jobs.c.id))


async def get_open_jobs_view(
    conn: Connection, now: datetime, project_ids: ProjectFilter = None, *, limit: int = DEFAULT_ROW_LIMIT
) -> OpenJobsView:
    """Return the open jobs of `project_ids`. `limit` applies separately to running, parked and other jobs."""
    # Each group of states is read in the order of its partial index, so Postgres never sorts a large backlog.
    index_orders = {
        ("running",): (jobs.c.project_id,),
        ("parked",): (jobs.c.run_at,),
        ("paused", "waiting"): (jobs.c.project_id, jobs.c.lane, jobs.c.state, jobs.c.id),
    }
    is_in_projects = build_project_condition(jobs, project_ids)
    queries = (
        build_job_query(build_state_condition(*states), is_in_projects).order_by(*order).limit(limit + 1)
        for states, order in index_orders.items()
    )
    open_jobs = sorted(await fetch_job_views(conn, union_all(*queries), now), key=lambda job: job["id"])
    flow_jobs = [job for job in open_jobs if not job["housekeeping"]]
    return {
        "running": [job for job in flow_jobs if job["state"] == "running"],
        "waiting": [job for job in flow_jobs if job["state"] != "running"],
        "housekeeping": [job for job in open_jobs if job["housekeeping"]],
        "more_open": any(sum(job["state"] in states for job in open_jobs) > limit for states in index_orders),
    }


def _build_finished_job_query(project_ids: ProjectFilter) -> Select[Any]:
    query = build_job_query(build_project_condition(jobs, project_ids), jobs.c.finished_at.is_not(None))
    return query.order_by(jobs.c.id.desc())


async def list_recently_finished_jobs(
    conn: Connection, now: datetime, project_ids: ProjectFilter, *, limit: int
) -> list[JobView]:
    """Return up to `limit` recent finished jobs, newest first and without housekeeping."""
    query = _build_finished_job_query(project_ids).where(~IS_HOUSEKEEPING_JOB, IS_RECENT_JOB)
    return await fetch_job_views(conn, query.limit(limit), now)


async def get_job_history_page(
    conn: Connection,
    now: datetime,
    project_ids: ProjectFilter = None,
    *,
    before: int | None = None,
    should_include_housekeeping: bool = False,
    limit: int = DEFAULT_ROW_LIMIT,
) -> Page[JobView]:
    """Return the finished jobs whose id is less than `before`, newest first."""
    query = _build_finished_job_query(project_ids)
    if not should_include_housekeeping:
        query = query.where(~IS_HOUSEKEEPING_JOB)
    if before is not None:
        query = query.where(jobs.c.id < before)
    return build_page(await fetch_job_views(conn, query.limit(limit + 1), now), limit)


async def find_latest_agent_job_id(conn: Connection, project_id: int, lane: str) -> int | None:
    """Return the id of the lane's running agent job, else of the newest that has started, else of the newest."""
    query = (
        select(jobs.c.id)
        .where(build_scope_condition(None, project_id, lane), jobs.c.role != "")
        .order_by((jobs.c.state == "running").desc(), jobs.c.definition.is_not(None).desc(), jobs.c.id.desc())
    )
    job_id: int | None = await conn.scalar(query.limit(1))
    return job_id


async def get_lane_progress(conn: Connection, project_id: int, lane: str, after_job_id: int) -> LaneProgress:
    """Return the lane's first agent job after `after_job_id`, and whether the lane has a waiting or running job."""
    query = select(
        func.min(jobs.c.id).filter(jobs.c.role != "", jobs.c.id > after_job_id),
        func.bool_or(build_state_condition("waiting", "running")),
    ).where(build_scope_condition(None, project_id, lane))
    next_job_id, has_active_job = (await conn.execute(query)).one()
    return LaneProgress(next_job_id, bool(has_active_job))
