"""Lists connected projects, with their pauses and the sizes of their queues."""

from collections import Counter

from sqlalchemy import func, select

from kit_core.domain.jobs import OPEN_JOB_STATES
from kit_core.policy.pauses import list_project_pause_scopes
from kit_core.store import waits
from kit_core.store.db import Connection
from kit_core.store.projects import INSTALLATION_PAUSED, ProjectRow, get_project_row, list_project_rows
from kit_core.store.queue import build_state_condition
from kit_core.store.schema import jobs, projects
from kit_core.views.columns import PROJECT_COLUMNS
from kit_core.views.errors import RecordNotFoundError
from kit_core.views.rows import ProjectFilter, fetch_row_views
from kit_core.views.types import ProjectListView, ProjectQueueView, ProjectRowView, ProjectView


async def is_installation_paused(conn: Connection) -> bool:
    return bool(await conn.scalar(select(INSTALLATION_PAUSED)))


async def require_project_row(conn: Connection, project_id: int) -> ProjectRow:
    """Return the project `project_id`, or raise RecordNotFoundError."""
    project = await get_project_row(conn, project_id)
    if project is None:
        raise RecordNotFoundError(f"No project with the id {project_id} is connected")
    return project


async def list_project_views(conn: Connection, project_ids: ProjectFilter = None) -> list[ProjectView]:
    """Return the projects among `project_ids`, ordered by path."""
    query = select(*PROJECT_COLUMNS, INSTALLATION_PAUSED.label("is_installation_paused")).order_by(projects.c.path)
    if project_ids is not None:
        query = query.where(projects.c.id.in_(project_ids))
    project_views: list[ProjectView] = []
    for row in await fetch_row_views(conn, query):
        has_installation_pause = row.pop("is_installation_paused")
        project: ProjectRowView = row
        pause_scopes = list(list_project_pause_scopes(project["paused"], has_installation_pause))
        project_views.append({**project, "paused": bool(pause_scopes), "pause_scopes": pause_scopes})
    return project_views


async def get_project_list_view(conn: Connection, project_id: int | None) -> ProjectListView:
    """Return the project `project_id`, or every project if that is None, with its number of open jobs per state."""
    count_query = (
        select(jobs.c.project_id, jobs.c.state, func.count())
        .where(build_state_condition(*OPEN_JOB_STATES))
        .group_by(jobs.c.project_id, jobs.c.state)
    )
    job_counts = Counter({(owner_id, state): count for owner_id, state, count in await conn.execute(count_query)})
    has_live_worker, limits = await waits.get_worker_status(conn)

    def build_queue_view(project: ProjectRow) -> ProjectQueueView:
        job_limits = filter(None, (project.config.parallel_jobs, limits.per_project))
        return {
            "id": project.id,
            "path": project.path,
            "active": project.active,
            "paused": project.paused,
            "pause_scopes": list(project.pause_scopes),
            "parallel_jobs": min(job_limits, default=None),
            "config_error": project.config_error,
            "jobs": {state: job_counts[project.id, state] for state in OPEN_JOB_STATES},
        }

    selected_projects = [project for project in await list_project_rows(conn) if project_id in (None, project.id)]
    return {
        "sharing": limits.mode,
        "workers_alive": has_live_worker,
        "projects": [build_queue_view(project) for project in selected_projects],
    }
