"""Pauses, resumes or stops a watch. Neither its cursor nor the runs that it has started are affected."""

from datetime import datetime

from kit_core.domain.jobs import JobKind, JobScope
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.policy.watches import WatchState, build_poll_request, get_watch_lane
from kit_core.store.automation import save_watch_progress
from kit_core.store.db import Connection
from kit_core.store.events import record_user_action
from kit_core.store.job_control import cancel_jobs
from kit_core.store.job_queries import list_open_lanes
from kit_core.store.queue import enqueue_jobs, wake_parked_jobs


async def set_watch_state(
    conn: Connection, actor: str, now: datetime, project_id: int, watch_id: str, state: WatchState
) -> None:
    """Store `state`, then cancel, wake or enqueue the watch's polling job so that the state takes effect."""
    lane = get_watch_lane(watch_id)
    if state == "stopped":
        await save_watch_progress(conn, project_id, watch_id, state=state, error="", failures=0)
        await cancel_jobs(conn, JobScope(None, project_id, lane), Reason(ReasonCode.WATCH_INACTIVE, state=state), now)
    else:
        await save_watch_progress(conn, project_id, watch_id, state=state)
        if (project_id, lane) in await list_open_lanes(conn, JobKind.WATCH):
            await wake_parked_jobs(conn, now, project_id=project_id, lane=lane)
        elif state == "running":
            await enqueue_jobs(conn, [build_poll_request(project_id, watch_id)], now)
    await record_user_action(
        conn, actor, now, f"Set the watch {watch_id}", f"It is {state}", project_id=project_id, lane=lane
    )
