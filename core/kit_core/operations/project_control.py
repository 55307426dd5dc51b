"""Pauses the scheduling of a project's jobs."""

from datetime import datetime

from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.messages.reasons import format_reason
from kit_core.store.db import Connection
from kit_core.store.events import record_user_action
from kit_core.store.job_control import set_paused_flag


async def pause_project_scheduling(conn: Connection, actor: str, now: datetime, project_id: int | None) -> None:
    """Keep agents from starting in the project. Unlike `kit pause`, this lets its running jobs finish."""
    await set_paused_flag(conn, project_id, True)
    await record_user_action(
        conn,
        actor,
        now,
        "Pause the project",
        format_reason(Reason(ReasonCode.PAUSED_BY_USER, username=actor)),
        project_id=project_id,
    )
