"""The stored state of schedules, watches and modes. A project that uses none of them is never loaded."""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal

from sqlalchemy import Text, cast, exists, func, select
from sqlalchemy.dialects.postgresql import insert

from kit_core.domain.config import Config
from kit_core.domain.jobs import OPEN_JOB_STATES, JobKind, JobState
from kit_core.domain.status import Kind
from kit_core.policy.modes import PLAN_CAUSE, OpenJob, OpenTask, ProjectActivity
from kit_core.policy.watches import WatchProgress
from kit_core.store.db import Connection
from kit_core.store.key_value import get_value, put_value
from kit_core.store.keys import IDLE_KEY, SEEN_EVENT_KEYS, WATCH_KEYS
from kit_core.store.lanes import lock_projects
from kit_core.store.merge_requests import build_active_condition
from kit_core.store.projects import ProjectRow
from kit_core.store.queue import build_state_condition
from kit_core.store.schema import causes, jobs, key_values, merge_requests, projects
from kit_core.store.waits import explain_waits

MAX_ACTIVITY_JOB_COUNT = 100


@lru_cache(maxsize=4096)
def _parse_partial_config(key: str, value_json: str) -> Config:
    return Config.model_validate_json(f'{{"{key}": {value_json}}}')


async def list_configs_with_key(conn: Connection, key: Literal["schedules", "watches", "modes"]) -> dict[int, Config]:
    """Map the id of each project that sets `key` to a configuration with only that key."""
    query = select(projects.c.id, cast(projects.c.config[key], Text)).where(projects.c.config.has_key(key))
    return {project_id: _parse_partial_config(key, value) for project_id, value in await conn.execute(query)}


async def list_open_tasks(conn: Connection, project_id: int) -> list[OpenTask]:
    columns = merge_requests.c
    is_plan_requested = exists().where(
        causes.c.project_id == project_id,
        causes.c.lane == func.concat("!", columns.iid),
        causes.c.key == PLAN_CAUSE.key,
    )
    is_task = func.coalesce(columns.kind, Kind.TASK.value) == Kind.TASK.value
    is_plannable = is_task & ~columns.workflow_state.has_key("plan") & ~is_plan_requested
    query = select(*columns["iid", "title", "status", "work_item"], is_plannable.label("is_plannable")).where(
        build_active_condition(project_id)
    )
    return [OpenTask(**row._mapping) for row in await conn.execute(query.order_by(columns.iid))]


async def load_project_activity(
    conn: Connection, project: ProjectRow, now: datetime, *, should_explain: bool = False
) -> ProjectActivity:
    """Load the input of `choose_next_work`. `should_explain` adds why each waiting job has not been claimed."""
    columns = jobs.c
    query = select(*columns["id", "lane", "role", "flow", "state", "reason"]).where(
        columns.project_id == project.id, build_state_condition(*OPEN_JOB_STATES), columns.kind != JobKind.WATCH
    )
    query = query.order_by(
        columns.state != JobState.RUNNING,
        columns.state != JobState.WAITING,
        columns.role == "",
        ~columns.head,
        ~columns.mention,
        columns.id,
    )
    open_jobs = [OpenJob(*row) for row in await conn.execute(query.limit(MAX_ACTIVITY_JOB_COUNT))]
    if should_explain:
        messages = await explain_waits(conn, [job.id for job in open_jobs if job.state == JobState.WAITING], now)
        open_jobs = [replace(job, reason=messages.get(job.id, job.reason)) for job in open_jobs]
    return ProjectActivity(
        project_id=project.id,
        now=now,
        config=project.config,
        head=project.config_sha,
        pause_scopes=project.pause_scopes,
        config_error=project.config_error,
        jobs=open_jobs,
        tasks=await list_open_tasks(conn, project.id),
        last_idle_run=await get_value(conn, project.id, IDLE_KEY),
    )


async def get_watch_progress(conn: Connection, project_id: int, watch_id: str) -> WatchProgress:
    return await get_value(conn, project_id, WATCH_KEYS.add_suffix(watch_id)) or WatchProgress()


async def save_watch_progress(conn: Connection, project_id: int, watch_id: str, **changes: Any) -> None:
    """Apply `changes` under the project's lock, so that a poll and a user's pause do not overwrite each other."""
    await lock_projects(conn, [project_id])
    progress = await get_watch_progress(conn, project_id, watch_id)
    await put_value(conn, project_id, WATCH_KEYS.add_suffix(watch_id), progress.model_copy(update=changes))


async def find_seen_events(conn: Connection, project_id: int, event_keys: Collection[str]) -> set[str]:
    """Return those of a watch's `event_keys` that an earlier poll returned."""
    names = [SEEN_EVENT_KEYS.add_suffix(event_key).name for event_key in event_keys]
    query = select(key_values.c.name).where(key_values.c.project_id == project_id, key_values.c.name.in_(names))
    return {name.removeprefix(SEEN_EVENT_KEYS.name) for name in await conn.scalars(query)}


async def record_seen_events(conn: Connection, project_id: int, event_keys: Collection[str]) -> None:
    rows = [
        {"project_id": project_id, "name": SEEN_EVENT_KEYS.add_suffix(key).name, "value": True} for key in event_keys
    ]
    if rows:
        await conn.execute(insert(key_values).on_conflict_do_nothing(), rows)
