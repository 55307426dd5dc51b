"""Reads the stored state of each connected project that `kit doctor` checks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import select

from kit_core.store.db import Connection
from kit_core.store.key_value import get_value
from kit_core.store.keys import ACCEPTED_VARIABLES_KEY
from kit_core.store.projects import ProjectRow, list_project_rows
from kit_core.store.schema import events, periodic_tasks
from kit_core.views.documents import get_flow_definitions


@dataclass(frozen=True, slots=True)
class ProjectHealth:
    row: ProjectRow
    flows: Mapping[str, Any]  # flow definitions as JSON, by flow name
    last_webhook_at: datetime | None
    accepted_variables: Sequence[str] | None  # None until a Maintainer has checked the CI variables
    periodic_task_errors: Mapping[str, str]  # by task name


async def list_project_health(conn: Connection) -> list[ProjectHealth]:
    """Return one `ProjectHealth` per connected project."""
    errors_by_project = await _get_periodic_task_errors(conn)
    return [
        ProjectHealth(
            row=row,
            flows=await get_flow_definitions(conn, row.id),
            last_webhook_at=await _get_last_webhook_time(conn, row.id),
            accepted_variables=await get_value(conn, row.id, ACCEPTED_VARIABLES_KEY),
            periodic_task_errors=errors_by_project.get(row.id, {}),
        )
        for row in await list_project_rows(conn)
    ]


async def _get_periodic_task_errors(conn: Connection) -> dict[int, dict[str, str]]:
    """Return the error of each failing periodic task, by project id and task name."""
    errors_by_project: dict[int, dict[str, str]] = defaultdict(dict)
    query = select(periodic_tasks.c.project_id, periodic_tasks.c.name, periodic_tasks.c.error).where(
        periodic_tasks.c.error.is_not(None)
    )
    for project_id, task_name, error in await conn.execute(query):
        errors_by_project[project_id][task_name] = error
    return errors_by_project


async def _get_last_webhook_time(conn: Connection, project_id: int) -> datetime | None:
    query = select(events.c.at).where(events.c.project_id == project_id, events.c.source == "webhook")
    received_at: datetime | None = await conn.scalar(query.order_by(events.c.id.desc()).limit(1))
    return received_at
