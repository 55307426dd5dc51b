"""Handles the notes that users have written since the merge request was last read."""

from collections.abc import Iterable
from dataclasses import replace

from kit_core.domain.gitlab import Note
from kit_core.domain.jobs import Routing
from kit_core.domain.status import Status
from kit_core.policy.routing import route_event
from kit_core.store.causes import find_known_causes
from kit_core.store.events import RoutedEvent
from kit_worker.jobs.authorization import get_authorization_failure, is_authorized
from kit_worker.jobs.note_events import build_note_events
from kit_worker.merge_requests.labels import set_status
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot


def list_unread_notes(snapshot: MergeRequestSnapshot) -> list[Note]:
    discussion, connected_at = snapshot.discussion, snapshot.context.project.row.connected_at
    return [
        note
        for note in discussion.notes
        if note.id > snapshot.state.last_read_note_id
        and note.created_at >= connected_at
        and not discussion.is_own_note(note)
    ]


async def apply_objections(snapshot: MergeRequestSnapshot, notes: Iterable[Note]) -> None:
    """Set `changes-requested` if one of `notes` is an objection by an authorized user."""
    for note in notes:
        is_objection = snapshot.discussion.is_objection(note, snapshot.labels.status)
        if is_objection and not _is_superseded(snapshot, note) and await is_authorized(snapshot.context, note.author):
            await set_status(snapshot, Status.CHANGES_REQUESTED)


def _is_superseded(snapshot: MergeRequestSnapshot, note: Note) -> bool:
    """Return whether, since `note`, a user has set the status or the work has gone back to its author.

    The latter happens after a restored backup, which has not read an objection that was addressed.
    """
    labels = snapshot.labels
    if labels.status_event and labels.is_set_by_user and note.created_at < labels.status_event.at:
        return True
    return any(
        event.added and event.label == Status.CHANGES_REQUESTED.label and event.at >= note.created_at
        for event in snapshot.label_events
    )


async def route_new_notes(snapshot: MergeRequestSnapshot, notes: Iterable[Note]) -> None:
    """Route `notes` with the roles that only the API shows, except to the jobs that their webhooks enqueued."""
    context, reference, discussion = snapshot.context, snapshot.reference, snapshot.discussion
    # Only others' notes advance the position: one that this job has added may be newer than a user's unread note.
    snapshot.state.last_read_note_id = max(
        (note.id for note in discussion.notes if not discussion.is_own_note(note)), default=0
    )
    if not (comments := [note for note in notes if not note.system]):
        return
    async with context.begin_read() as conn:
        lanes, keys = [str(reference), reference.command_lane], [f"note:{note.id}" for note in comments]
        known_causes = await find_known_causes(conn, context.project.id, lanes, keys)
    keys_with_role = {key for key, role, _ in known_causes if role}
    preceding_roles = discussion.get_preceding_roles()
    for key, event in zip(keys, await build_note_events(context, comments), strict=True):
        labels = [snapshot.labels.kind.label] if snapshot.is_managed else []
        if labels and snapshot.labels.status and key not in keys_with_role:  # or an earlier status's role has it
            labels.append(snapshot.labels.status.label)
        thread_role, previous_role = preceding_roles.get(event.note_id, (None, None))
        event = replace(event, labels=tuple(labels), thread_role=thread_role, previous_role=previous_role)
        routing = route_event(event, context.project.routing_config)
        if requests := tuple(
            request for request in routing.jobs if (key, request.role, request.flow) not in known_causes
        ):
            failure = await get_authorization_failure(context, event.actor)
            snapshot.routed_events.append(
                RoutedEvent(event, Routing(failure) if failure else replace(routing, jobs=requests), "worker")
            )
