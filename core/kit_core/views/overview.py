"""The top-level views: the installation, one project, and the board of merge requests."""

from datetime import datetime

from sqlalchemy import select, union_all

from kit_core.domain.status import Status
from kit_core.policy.budget import get_day_start
from kit_core.store import waits
from kit_core.store.db import Connection
from kit_core.store.schema import events, merge_requests, periodic_tasks, spend
from kit_core.views.attention import list_attention_items
from kit_core.views.automation import get_schedule_view, get_watch_view
from kit_core.views.columns import PERIODIC_TASK_FAILURE_COLUMNS
from kit_core.views.costs import get_total_cost
from kit_core.views.documents import get_flow_definitions
from kit_core.views.flows import build_flow_view
from kit_core.views.jobs import get_open_jobs_view, list_recently_finished_jobs
from kit_core.views.projects import is_installation_paused, list_project_views, require_project_row
from kit_core.views.rows import (
    DEFAULT_ROW_LIMIT,
    ProjectFilter,
    build_merge_request_query,
    build_page,
    build_project_condition,
    fetch_event_views,
    fetch_row_views,
)
from kit_core.views.types import ActivityView, InstallationView, MergeRequestView, Page, ProjectDetailView
from kit_core.views.work_items import list_spec_views

_MAX_RECENT_ROW_COUNT = 15


async def get_board_view(
    conn: Connection, project_ids: ProjectFilter = None, *, limit: int = DEFAULT_ROW_LIMIT
) -> dict[str, Page[MergeRequestView]]:
    """Return, for each status, the `limit` most recently updated open merge requests."""
    open_query = build_merge_request_query(
        merge_requests.c.state == "opened", build_project_condition(merge_requests, project_ids)
    ).order_by(merge_requests.c.updated_at.desc())
    queries = (open_query.where(merge_requests.c.status == status.value).limit(limit + 1) for status in Status)
    rows: list[MergeRequestView] = await fetch_row_views(conn, union_all(*queries))
    return {status.value: build_page([row for row in rows if row["status"] == status], limit) for status in Status}


async def get_installation_view(conn: Connection, now: datetime, project_ids: ProjectFilter = None) -> InstallationView:
    return {
        "paused": await is_installation_paused(conn),
        "projects": await list_project_views(conn, project_ids),
        **await _get_activity_view(conn, now, project_ids),
    }


async def get_project_view(conn: Connection, project_id: int, now: datetime) -> ProjectDetailView:
    """Return the project's activity, specs, flows, automation and latest events. Raises RecordNotFoundError."""
    config = (await require_project_row(conn, project_id)).config
    [project] = await list_project_views(conn, [project_id])
    flow_definitions = await get_flow_definitions(conn, project_id)
    failure_query = select(*PERIODIC_TASK_FAILURE_COLUMNS).where(
        periodic_tasks.c.project_id == project_id, periodic_tasks.c.error != ""
    )
    return {
        **project,
        **await _get_activity_view(conn, now, [project_id]),
        "specs": await list_spec_views(conn, project_id),
        "flows": [build_flow_view(name, definition) for name, definition in sorted(flow_definitions.items())],
        "schedules": [await get_schedule_view(conn, project_id, schedule, now) for schedule in config.schedules],
        "watches": [await get_watch_view(conn, project_id, watch) for watch in config.watches],
        "failing_duties": await fetch_row_views(conn, failure_query),
        "events": await fetch_event_views(conn, events.c.project_id == project_id, limit=_MAX_RECENT_ROW_COUNT),
    }


async def _get_activity_view(conn: Connection, now: datetime, project_ids: ProjectFilter) -> ActivityView:
    has_live_worker, limits = await waits.get_worker_status(conn)
    return {
        "workers": {
            "alive": has_live_worker,
            "sharing": {"mode": limits.mode, "overall": limits.overall, "per_project": limits.per_project},
        },
        "attention": await list_attention_items(conn, project_ids),
        **await get_open_jobs_view(conn, now, project_ids),
        "recent": await list_recently_finished_jobs(conn, now, project_ids, limit=_MAX_RECENT_ROW_COUNT),
        "today": await get_total_cost(
            conn, build_project_condition(spend, project_ids), spend.c.at >= get_day_start(now)
        ),
    }
