"""Creates or edits the status note. Its marker holds enough state to restore the verdicts without the database."""

from functools import partial

from kit_core.domain.gitlab import Note
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.reasons import ReasonCode
from kit_core.messages.status_note import format_status_note
from kit_core.store.job_queries import list_turn_links
from kit_core.store.spend import get_usage_total
from kit_core.text.gitlab_text import sanitize_for_gitlab
from kit_core.text.markers import add_marker
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot

_EFFECT_NAME = "status-note"


async def write_status_note(snapshot: MergeRequestSnapshot, activity: str, wait_code: ReasonCode | None = None) -> None:
    """Write the note with the Markdown `activity`, unless GitLab already shows that text."""
    context, reference = snapshot.context, snapshot.reference
    async with context.begin_read() as conn:
        usage = await get_usage_total(conn, project_id=context.project.id, lane=str(reference))
        turns = await list_turn_links(conn, context.project.id, str(reference))
    text = format_status_note(
        snapshot.labels,
        snapshot.state,
        context.config,
        activity=activity,
        usage=usage,
        turns=turns,
        console_url=context.dependencies.settings.console_url,
    )
    marker = _build_marker(snapshot.state, wait_code)

    async def add_note() -> None:
        snapshot.discussion.notes.append(await context.gitlab.add_note(reference, text, marker))

    if (note := await _find_single_note(snapshot)) is None:
        await context.effects.apply_change(_EFFECT_NAME, add_note)
    elif (body := add_marker(sanitize_for_gitlab(text, context.secrets), marker)) != (
        snapshot.edited_status_note or note.body
    ):
        await context.effects.apply_change(
            _EFFECT_NAME, lambda: context.gitlab.edit_note(reference, note.id, text, marker)
        )
        snapshot.edited_status_note = body


def _build_marker(state: MergeRequestState, wait_code: ReasonCode | None) -> dict[str, str]:
    return {
        "note": "status",
        "patch": state.patch_id or "",
        "passed": ",".join(status for status in state.verdicts if state.has_passed(status)),
        "entered": str(state.entered_event_id),
        "head": state.head or "",
        "base": state.base or "",
        "basis": state.verdict_basis or "",
        "wait": wait_code or "none",
    }


async def _find_single_note(snapshot: MergeRequestSnapshot) -> Note | None:
    """Return the status note that the bot can edit, and delete any other that it can."""
    context = snapshot.context

    def list_editable_notes() -> list[Note]:
        return list(filter(snapshot.discussion.is_editable, snapshot.discussion.status_notes))

    if not list_editable_notes() and context.steps.count_with_prefix(_EFFECT_NAME):
        # This job has sent one already, whose response was lost or arrived while the notes were being read again.
        await snapshot.refresh_notes()
    notes = list_editable_notes()
    # GitLab takes no idempotency key, so a request that outlived its attempt can have added another.
    for duplicate in notes[1:]:
        await context.effects.apply_change(
            "delete-status-note", partial(context.gitlab.delete_note, snapshot.reference, duplicate.id)
        )
        snapshot.discussion.notes = [note for note in snapshot.discussion.notes if note.id != duplicate.id]
    return notes[0] if notes else None
