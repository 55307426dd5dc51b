"""Stores a job's transcript and sessions in Postgres."""

from collections.abc import Collection, Mapping
from typing import Any

from kit_core.clock import Clock
from kit_core.domain.jobs import Job
from kit_core.store import sessions, transcript
from kit_core.store.db import Database
from kit_worker.agent.interface import AgentSession, TranscriptEntryKind
from kit_worker.agent.transcript import BaseTranscriptWriter


class PostgresTranscriptWriter(BaseTranscriptWriter):
    def __init__(self, db: Database, job: Job, clock: Clock, secrets: Collection[str]) -> None:
        super().__init__(secrets)
        self._db, self._job, self._clock = db, job, clock

    async def load_session(self, session: str) -> AgentSession | None:
        async with self._db.begin() as conn:
            row = await sessions.load_session(conn, self._job.project_id, self._job.lane, session)
        return AgentSession(*row) if row else None

    async def save_session(self, session: str, state: AgentSession) -> None:
        data = self._redact_session(state).data
        async with self._db.begin() as conn:
            await sessions.save_session(
                conn, self._job, session, state.target, state.invocation_key, data, self._clock()
            )

    async def write_entry(
        self, step: str, kind: TranscriptEntryKind, text: str, data: Mapping[str, Any] | None = None
    ) -> None:
        text, details = self._sanitize_value(text), self._sanitize_value(data or {})
        async with self._db.begin() as conn:
            await transcript.add_transcript_entry(conn, self._job, step, kind, text, details, self._clock())
