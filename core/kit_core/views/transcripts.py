"""Reads a job's transcript in pages."""

from sqlalchemy import func, select

from kit_core.domain.jobs import OPEN_JOB_STATES
from kit_core.store.db import Connection
from kit_core.store.schema import jobs, transcript
from kit_core.views.columns import build_transcript_columns
from kit_core.views.errors import JobNotFoundError
from kit_core.views.rows import fetch_row_views
from kit_core.views.types import TranscriptEntryView, TranscriptPage

DEFAULT_PAGE_SIZE = 100


async def get_transcript_page(
    conn: Connection,
    job_id: int,
    *,
    after: int | None = None,
    before: int | None = None,
    stage: str | None = None,
    limit: int = DEFAULT_PAGE_SIZE,
    max_text_length: int | None = None,
) -> TranscriptPage:
    """Return the first `limit` entries after the entry id `after`, or the last `limit` entries if `after` is None.

    `before` is an exclusive upper bound on entry ids, `stage` selects the entries of one stage, and `max_text_length`
    truncates each text. Raises JobNotFoundError.
    """
    # The state is read before the entries, so a reader that stops when `more` and `live` are false misses no entry.
    job_state = await conn.scalar(select(jobs.c.state).where(jobs.c.id == job_id))
    if job_state is None:
        raise JobNotFoundError(job_id)

    query = select(*build_transcript_columns(max_text_length)).where(transcript.c.job_id == job_id)
    if stage is not None:
        query = query.where(func.starts_with(transcript.c.step, f"{stage}."))
    if before is not None:
        query = query.where(transcript.c.id < before)
    if after is None:
        query = query.order_by(transcript.c.id.desc())
    else:
        query = query.where(transcript.c.id > after).order_by(transcript.c.id)
    fetched_entries: list[TranscriptEntryView] = await fetch_row_views(conn, query.limit(limit + 1))

    entries = sorted(fetched_entries[:limit], key=lambda entry: entry["id"])
    return {
        "entries": entries,
        "more": len(fetched_entries) > limit,
        "last": entries[-1]["id"] if entries else after or 0,
        "live": job_state in OPEN_JOB_STATES,
    }
