"""Interprets the notes of a merge request or an issue: their authors, their order and the findings among them."""

from collections.abc import Collection, Mapping, Sequence
from typing import cast, get_args

from kit_core.domain.findings import Finding, Severity
from kit_core.domain.gitlab import Note
from kit_core.domain.status import EXAMINED_STATUSES, Status
from kit_core.text.markers import parse_marker, strip_marker


class Discussion:
    """The `notes` of one issuable, oldest first. `own_id` is the bot's account, and `former_ids` its earlier ones."""

    def __init__(self, notes: Sequence[Note], own_id: int | None, former_ids: Collection[int] = ()) -> None:
        self.notes = list(notes)
        self.notes_by_id = {note.id: note for note in notes}
        self.first_notes: dict[str, Note] = {}  # by thread id
        for note in notes:
            self.first_notes.setdefault(note.discussion_id, note)
        self._own_id, self._own_ids = own_id, {own_id, *former_ids}

    def is_own_note(self, note: Note) -> bool:
        """Return whether the bot wrote `note`.

        A former account may belong to a user who still uses it, so only its notes with a marker count.
        """
        if note.author is None or note.system:
            return False
        return note.author.id == self._own_id or (note.author.id in self._own_ids and bool(parse_marker(note.body)))

    def is_editable(self, note: Note) -> bool:
        return note.author is not None and note.author.id == self._own_id

    def is_resolved_by_user(self, note: Note) -> bool:
        return note.resolved and (note.resolved_by is None or note.resolved_by.id not in self._own_ids)

    def get_marker(self, note: Note) -> Mapping[str, str]:
        """Return the marker of `note` if the bot wrote it, since any user can type one."""
        return parse_marker(note.body) if self.is_own_note(note) else {}

    def get_role(self, note: Note) -> str | None:
        return self.get_marker(note).get("role")

    def list_marked_notes(self, note_type: str) -> list[Note]:
        """Return the bot's notes whose marker has `note=<note_type>`."""
        return [note for note in self.notes if self.get_marker(note).get("note") == note_type]

    @property
    def status_notes(self) -> list[Note]:
        """All status notes. There are several after a change of account, or after a frozen worker's late write."""
        return self.list_marked_notes("status")

    @property
    def status_note(self) -> Note | None:
        """The current account's first status note, else the newest one of a former account."""
        notes = self.status_notes
        return next(filter(self.is_editable, notes), notes[-1] if notes else None)

    @property
    def conversation_notes(self) -> list[Note]:
        """The comments of users and roles, without system notes, internal notes and the worker's own."""
        public_notes = (note for note in self.notes if not note.system and not note.internal)
        return [note for note in public_notes if not self.is_own_note(note) or self.get_role(note)]

    def get_preceding_roles(self) -> dict[int, tuple[str | None, str | None]]:
        """Map each comment's id to the last role that wrote in its thread, and the role of the previous comment."""
        last_role_by_thread: dict[str, str] = {}
        preceding_roles: dict[int, tuple[str | None, str | None]] = {}
        previous_role: str | None = None
        for note in self.conversation_notes:
            preceding_roles[note.id] = (last_role_by_thread.get(note.discussion_id), previous_role)
            if previous_role := self.get_role(note):
                last_role_by_thread[note.discussion_id] = previous_role
        return preceding_roles

    def is_objection(self, note: Note, status: Status | None) -> bool:
        """Return whether `note`, if an authorized user wrote it, requests changes in `status`."""
        if note.system:  # GitLab reports a reviewer's request for changes only as this system note
            return note.body == "requested changes" and status in EXAMINED_STATUSES
        opens_diff_thread = note.path is not None and self.first_notes[note.discussion_id] is note
        return status is Status.APPROVED and opens_diff_thread and not note.resolved and not note.internal

    @property
    def findings(self) -> list[Finding]:
        return [
            Finding(
                severity=cast(Severity, marker["severity"]),
                title=marker.get("title", ""),
                body=strip_marker(note.body),
                path=marker.get("path"),
                line=note.line,
                role=marker.get("role", ""),
                id=note.id,
                thread=note.discussion_id,
                resolved=note.resolved,
                dismissed=self.is_resolved_by_user(note),
            )
            for note in self.first_notes.values()
            if (marker := self.get_marker(note)).get("severity") in get_args(Severity)
        ]
