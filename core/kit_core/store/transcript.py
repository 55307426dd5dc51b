"""The ordered record of a job's prompts, tool calls and commands. Compacting a session does not shorten it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import select

from kit_core.domain.jobs import Job
from kit_core.store import queue
from kit_core.store.db import Connection, to_json
from kit_core.store.schema import transcript

_INSERT_ENTRY = queue.build_fenced_statement("""
    INSERT INTO transcript (job_id, step, kind, text, data, at)
    SELECT id, :step, :kind, :text, CAST(:data AS jsonb), :now FROM owned
""")


@dataclass(frozen=True, slots=True)
class TranscriptRow:
    id: int
    job_id: int
    step: str
    kind: str
    text: str
    data: Mapping[str, Any]
    at: datetime


async def add_transcript_entry(
    conn: Connection, job: Job, step: str, kind: str, text: str, data: Mapping[str, Any], now: datetime
) -> None:
    # The fence also makes a job's entries commit in the order of their ids, so a reader that follows misses none.
    await queue.assert_job_ownership(
        conn, job, _INSERT_ENTRY, step=step, kind=kind, text=text, data=to_json(data), now=now
    )


async def list_transcript_entries(
    conn: Connection, job_id: int, *, after: int = 0, limit: int | None = None
) -> list[TranscriptRow]:
    """Return the entries with an id above `after`, oldest first."""
    query = select(transcript).where(transcript.c.job_id == job_id, transcript.c.id > after)
    return [
        TranscriptRow(**row) for row in (await conn.execute(query.order_by(transcript.c.id).limit(limit))).mappings()
    ]
