"""Converts notes from GitLab's API to the events that their webhooks would have been."""

from collections.abc import Sequence

from kit_core.domain.events import NoteWritten, format_note_summary
from kit_core.domain.gitlab import Note
from kit_core.store.events import find_edited_note_ids
from kit_worker.jobs.context import JobContext


async def build_note_events(context: JobContext, notes: Sequence[Note]) -> list[NoteWritten]:
    """Return an event for each of `notes`.

    The API shows only a note's current text, so a note whose edit a webhook reported is not treated as new.
    """
    issuable = context.issuable
    async with context.begin_read() as conn:
        edited_ids = await find_edited_note_ids(conn, context.project.id, str(issuable), [note.id for note in notes])
    return [
        NoteWritten(
            summary=format_note_summary(note.id, issuable),
            project_id=context.project.id,
            lane=str(issuable),
            issuable=issuable,
            actor=note.author,
            note_id=note.id,
            body=note.body,
            is_edit=note.id in edited_ids,
            is_internal=note.internal,
            is_from_api=True,
        )
        for note in notes
    ]
