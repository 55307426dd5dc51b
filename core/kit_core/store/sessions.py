"""Agents' sessions, stored by lane so that any worker can continue one. Only a lane's running job may save."""

from datetime import datetime

from sqlalchemy import delete, select

from kit_core.domain.jobs import Job
from kit_core.store import queue
from kit_core.store.db import Connection
from kit_core.store.schema import sessions

_UPSERT_SESSION = queue.build_fenced_statement("""
    INSERT INTO sessions (project_id, lane, name, target, turn, data, at)
    SELECT :project_id, :lane, :name, :target, :turn, :data, :now FROM owned
    ON CONFLICT (project_id, lane, name) DO UPDATE
        SET target = excluded.target, turn = excluded.turn, data = excluded.data, at = excluded.at
""")


async def load_session(conn: Connection, project_id: int, lane: str, name: str) -> tuple[str, str, bytes] | None:
    """Return the session's target, the key of the invocation that saved it, and its data."""
    columns = select(sessions.c.target, sessions.c.turn, sessions.c.data)
    row = (await conn.execute(columns.filter_by(project_id=project_id, lane=lane, name=name))).first()
    return (row.target, row.turn, row.data) if row else None


async def save_session(
    conn: Connection, job: Job, name: str, target: str, turn: str, data: bytes, now: datetime
) -> None:
    identity = {"project_id": job.project_id, "lane": job.lane, "name": name}
    await queue.assert_job_ownership(
        conn, job, _UPSERT_SESSION, **identity, target=target, turn=turn, data=data, now=now
    )


async def delete_lane_sessions(conn: Connection, project_id: int, lane: str) -> None:
    await conn.execute(delete(sessions).filter_by(project_id=project_id, lane=lane))
