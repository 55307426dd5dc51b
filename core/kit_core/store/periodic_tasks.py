"""The schedule of periodic tasks. The worker that advances a task's `due_at` runs it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import text, tuple_, update

from kit_core.store.db import Connection, to_json
from kit_core.store.lanes import LOCK_SPACE, PERIODIC_TASK_LOCK
from kit_core.store.schema import periodic_tasks

_CLAIM_DUE = text(f"""
    INSERT INTO periodic_tasks (project_id, name, due_at)
    SELECT owner.id, task.name, :now + make_interval(secs => task.interval_seconds)
    FROM jsonb_to_recordset(CAST(:tasks AS jsonb)) AS task(name text, interval_seconds float, is_per_project boolean)
    JOIN (SELECT id, true AS is_project FROM projects UNION ALL SELECT 0, false) owner ON is_project = is_per_project
    LEFT JOIN periodic_tasks stored ON stored.project_id = owner.id AND stored.name = task.name
    WHERE (SELECT pg_try_advisory_xact_lock({LOCK_SPACE}, {PERIODIC_TASK_LOCK}))
        AND (stored.due_at IS NULL OR stored.due_at <= :now)
        AND (:should_include_failed OR stored.error IS NULL OR NOT is_per_project)
    ORDER BY stored.due_at NULLS FIRST LIMIT :max_count
    ON CONFLICT (project_id, name) DO UPDATE SET due_at = excluded.due_at WHERE periodic_tasks.due_at <= :now
    RETURNING project_id, name
""")


@dataclass(frozen=True, slots=True)
class TaskSchedule:
    name: str
    interval_seconds: float
    is_per_project: bool


async def claim_due_tasks(
    conn: Connection, schedules: Sequence[TaskSchedule], now: datetime, *, max_count: int, should_include_failed: bool
) -> list[tuple[int, str]]:
    """Claim the most overdue tasks, and return the project id and name of each. A task that never ran is due.

    Unless `should_include_failed`, a project's task is skipped if its last run failed.
    """
    parameters = {
        "tasks": to_json(schedules),
        "now": now,
        "max_count": max_count,
        "should_include_failed": should_include_failed,
    }
    return [(row.project_id, row.name) for row in await conn.execute(_CLAIM_DUE, parameters)]


async def mark_tasks_due(conn: Connection, task_keys: Collection[tuple[int, str]], now: datetime) -> None:
    """Make the tasks in `task_keys`, which are project ids and names, due at `now`."""
    is_selected = tuple_(periodic_tasks.c.project_id, periodic_tasks.c.name).in_(task_keys)
    await conn.execute(update(periodic_tasks).where(is_selected).values(due_at=now))


async def record_task_error(conn: Connection, project_id: int, name: str, error: str | None) -> None:
    """Store the `error` of a task's last run, or None for a success."""
    is_changed = periodic_tasks.c.error.is_distinct_from(error)
    await conn.execute(
        update(periodic_tasks).filter_by(project_id=project_id, name=name).where(is_changed).values(error=error)
    )
