"""Records the history of an issuable (notes, label events and state events) and sends its webhooks."""

import secrets
from datetime import timedelta

from kit_simulator.gitlab import payloads
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.model import Issuable, Label, LabelEvent, Note, StateEvent
from kit_simulator.gitlab.users import User

TOUCH_INTERVAL = timedelta(minutes=1)
# Maps a new state to the name of its state event and the `action` of its webhook.
_STATE_CHANGES = frozendict(opened=("reopened", "reopen"), closed=("closed", "close"), merged=("merged", "merge"))


def send_issuable_event(
    issuable: Issuable, user: User, action: str, before: Json | None = None, oldrev: str | None = None
) -> None:
    issuable.instance.webhooks.dispatch_event(
        issuable.project,
        payloads.get_issuable_trigger(issuable),
        lambda: payloads.build_issuable_event(issuable, user, action, before, oldrev),
    )


def send_note_event(note: Note, action: str) -> None:
    """Send the webhook for `note`. GitLab reports the author as its user, even if another user edited the note."""
    trigger = f"{payloads.get_note_event_type(note)}_events"
    note.item.instance.webhooks.dispatch_event(
        note.item.project, trigger, lambda: payloads.build_note_event(note, note.author, action)
    )


def update_timestamp(issuable: Issuable) -> None:
    """Set `issuable.updated_at` to the current time, at most once per `TOUCH_INTERVAL`."""
    now = issuable.instance.get_time()
    if now - issuable.updated_at > TOUCH_INTERVAL:
        issuable.updated_at = now


def store_note(issuable: Issuable, author: User, body: str, discussion_id: str | None = None) -> Note:
    now = issuable.instance.get_time()
    note = Note(
        issuable.instance.allocate_id("note"), issuable, author, body, discussion_id or secrets.token_hex(20), now, now
    )
    issuable.notes[note.id] = note
    issuable.discussions.setdefault(note.discussion_id, []).append(note)
    update_timestamp(issuable)
    return note


def add_system_note(issuable: Issuable, user: User, body: str) -> None:
    store_note(issuable, user, body).system = True


def set_labels(issuable: Issuable, user: User, labels: list[Label]) -> None:
    now = issuable.instance.get_time()
    changes = [(label, "add") for label in labels if label not in issuable.labels]
    changes += [(label, "remove") for label in issuable.labels if label not in labels]
    issuable.label_events += [
        LabelEvent(issuable.instance.allocate_id("label_event"), user, now, *change) for change in changes
    ]
    issuable.labels = labels


def set_state(issuable: Issuable, user: User, state: str) -> None:
    before = payloads.capture_snapshot(issuable)
    now = issuable.instance.get_time()
    issuable.state, issuable.updated_at = state, now
    issuable.closed_by, issuable.closed_at = (user, now) if state == "closed" else (None, None)
    event, action = _STATE_CHANGES[state]
    issuable.state_events.append(StateEvent(issuable.instance.allocate_id("state_event"), user, now, event))
    send_issuable_event(issuable, user, action, before)
