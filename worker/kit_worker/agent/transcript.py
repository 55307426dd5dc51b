"""The redaction and size limits that all transcript writers share, and an in-memory writer for local runs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any

from kit_core.settings import get_known_secrets
from kit_core.text.markdown import truncate_middle
from kit_core.text.redaction import redact_bytes, redact_secrets
from kit_worker.agent.interface import AgentSession, TranscriptEntryKind

MAX_TRANSCRIPT_ENTRY_LENGTH = 200_000
_MAX_NESTING_DEPTH = 16


@dataclass(frozen=True, slots=True)
class TranscriptEntry:
    step: str  # the key of the step that produced the entry
    kind: TranscriptEntryKind
    text: str
    data: Mapping[str, Any]


class BaseTranscriptWriter:
    def __init__(self, secrets: Collection[str]) -> None:
        self._secrets = frozenset(secrets)

    def redact_secrets(self, text: str) -> str:
        return redact_secrets(text, self._secrets)

    def _sanitize_value(self, value: Any, depth: int = 0) -> Any:
        """Return a copy of `value` that is valid JSON, with secrets redacted and with limited length and depth."""
        if isinstance(value, str):
            return truncate_middle(self.redact_secrets(value), MAX_TRANSCRIPT_ENTRY_LENGTH)
        if depth > _MAX_NESTING_DEPTH:
            return "…"
        if isinstance(value, Mapping):
            return {self._sanitize_value(key): self._sanitize_value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._sanitize_value(item, depth + 1) for item in value]
        return str(value) if isinstance(value, float) and not isfinite(value) else value  # JSON has no NaN

    def _redact_session(self, state: AgentSession) -> AgentSession:
        # Only known secrets are replaced, not patterns: a session may be binary, and any other change would invalidate
        # the provider's prompt cache.
        data = redact_bytes(state.data, self._secrets)
        return AgentSession(state.target, state.invocation_key, data)


class InMemoryTranscriptWriter(BaseTranscriptWriter):
    """Keeps `sessions` and `entries` in memory, and calls `on_entry` for every new entry."""

    def __init__(
        self, on_entry: Callable[[TranscriptEntry], None] | None = None, secrets: Collection[str] = ()
    ) -> None:
        super().__init__({*secrets, *get_known_secrets()})
        self.sessions: dict[str, AgentSession] = {}
        self.entries: list[TranscriptEntry] = []
        self._on_entry = on_entry

    async def load_session(self, session: str) -> AgentSession | None:
        return self.sessions.get(session)

    async def save_session(self, session: str, state: AgentSession) -> None:
        self.sessions[session] = self._redact_session(state)

    async def write_entry(
        self, step: str, kind: TranscriptEntryKind, text: str, data: Mapping[str, Any] | None = None
    ) -> None:
        entry = TranscriptEntry(step, kind, self._sanitize_value(text), self._sanitize_value(data or {}))
        self.entries.append(entry)
        if self._on_entry:
            self._on_entry(entry)
