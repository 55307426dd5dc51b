"""Views of the work that starts without a user: schedules, watches and modes."""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim
from pydantic_core import to_jsonable_python

from kit_core.domain.config import Schedule, Watch
from kit_core.messages.reasons import format_reason
from kit_core.policy.modes import choose_next_work
from kit_core.policy.watches import WatchProgress
from kit_core.store.automation import load_project_activity
from kit_core.store.db import Connection
from kit_core.store.projects import ProjectRow
from kit_core.views import documents
from kit_core.views.types import NextWorkView, ScheduleView, WatchStatusView, WatchView


async def get_schedule_view(conn: Connection, project_id: int, schedule: Schedule, now: datetime) -> ScheduleView:
    next_time = next(CronSim(schedule.cron, now.astimezone(ZoneInfo(schedule.timezone))), None)
    return {
        "id": schedule.id,
        "cron": schedule.cron,
        "timezone": schedule.timezone,
        "title": schedule.title,
        "prompt": schedule.prompt,
        "flow": schedule.flow,
        "risk": schedule.risk,
        "last": await documents.get_last_schedule_time(conn, project_id, schedule.id),
        "next": next_time.isoformat() if next_time else None,
    }


async def get_watch_view(conn: Connection, project_id: int, watch: Watch) -> WatchView:
    """Return `watch` as a project view lists it."""
    view: WatchView = {
        "id": watch.id,
        "command": list(watch.command),
        "interval_seconds": watch.interval_seconds,
        "flow": watch.flow,
        "state": "running",
        "cursor": None,
        "polled_at": None,
        "error": None,
    }
    progress = await documents.find_watch_progress(conn, project_id, watch.id)
    if progress is None:
        return view
    # `kit show --json` writes this time with the suffix "Z", and `kit watch --json` with "+00:00".
    polled_at: str | None = to_jsonable_python(progress.polled_at)
    return {**view, **documents.build_watch_progress_view(progress), "polled_at": polled_at}


async def get_watch_status_view(conn: Connection, project: ProjectRow, watch: Watch) -> WatchStatusView:
    """Return `watch` as `kit watch` lists it."""
    progress = await documents.find_watch_progress(conn, project.id, watch.id) or WatchProgress()
    return {
        "project": project.path,
        "id": watch.id,
        "flow": watch.flow,
        "interval_seconds": watch.interval_seconds,
        "pause_scopes": list(project.pause_scopes),
        **documents.build_watch_progress_view(progress),
    }


async def get_next_work_view(conn: Connection, project: ProjectRow, now: datetime) -> NextWorkView:
    """Return what `project` will work on next, as decided by the policy function that workers use."""
    work = choose_next_work(await load_project_activity(conn, project, now, should_explain=True))
    return {
        "project": project.path,
        "mode": work.mode,
        "role": work.role,
        "task": work.task,
        "reason": format_reason(work.reason),
    }
