"""Restores a merge request's state from its notes, after the database is lost."""

from datetime import datetime

from kit_core.domain.gitlab import Note
from kit_core.domain.reasons import ReasonCode
from kit_core.domain.status import Status
from kit_core.formats.status_note import parse_block_explanation, parse_status_note
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot


def restore_from_status_note(snapshot: MergeRequestSnapshot, status_note: Note) -> ReasonCode | None:
    """Restore the plan, the verdicts' summaries and the wait. Returns the code of a wait for a user that still holds.

    Loading the snapshot has already restored the verdicts, from the note's marker.
    """
    state, discussion, content = snapshot.state, snapshot.discussion, parse_status_note(status_note.body)
    state.plan = content.plan or state.plan
    for status, verdict in state.verdicts.items():
        verdict.summary = content.verdict_summaries.get(status, verdict.summary)
    if not snapshot.is_open:
        return None
    if content.wait_code in (ReasonCode.RESUME, ReasonCode.RESUME_COMMANDS):
        return ReasonCode.RESUME
    if state.entered_event_id != snapshot.labels.status_event_id:  # the status has been set since
        return None
    match content.wait_code:
        case ReasonCode.RETRY:
            return ReasonCode.RETRY
        case ReasonCode.ANSWER:
            state.question_turn_key = snapshot.turn_key
            return ReasonCode.ANSWER
        case ReasonCode.DESIGN_APPROVAL:
            state.design_turn_key = snapshot.turn_key
            return ReasonCode.DESIGN_APPROVAL
    if snapshot.labels.status is not Status.BLOCKED:
        return None
    block_notes = [note for note in discussion.notes if ".blocked." in discussion.get_marker(note).get("key", "")]
    state.block_reason = parse_block_explanation(block_notes[-1].body) if block_notes else ""
    return ReasonCode.UNBLOCK


def restore_read_position(snapshot: MergeRequestSnapshot, since: datetime) -> list[Note]:
    """Set the position up to which notes count as read, which is at least `since`. Returns the unread notes.

    A plain note leaves no trace of its handling. It was read if the bot wrote later, unless a question is open.
    """
    discussion, state = snapshot.discussion, snapshot.state
    own_notes = filter(discussion.is_own_note, discussion.notes)
    if state.question_turn_key:
        write_times = [note.created_at for note in own_notes if discussion.get_role(note)]
    else:
        write_times = [note.updated_at for note in own_notes]
    read_until = max([since, *write_times])
    unread_notes = [
        note for note in discussion.notes if note.created_at > read_until and not discussion.is_own_note(note)
    ]
    state.last_read_note_id = unread_notes[0].id - 1 if unread_notes else max(discussion.notes_by_id, default=0)
    return unread_notes
