"""Creates, edits and resolves notes, discussions and draft notes."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from kit_simulator.gitlab.actions import edits, quick_actions
from kit_simulator.gitlab.actions.edits import Edit
from kit_simulator.gitlab.actions.timeline import (
    add_system_note,
    send_issuable_event,
    send_note_event,
    store_note,
    update_timestamp,
)
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error, build_not_found_error
from kit_simulator.gitlab.model import DraftNote, Issuable, MergeRequest, Note
from kit_simulator.gitlab.users import DEVELOPER, GUEST, MAINTAINER, PLANNER, User

MAX_NOTE_COUNT = 5000


@dataclass(frozen=True)
class PostResult:
    """The stored note, which is None if the body had only quick actions, and the names of the applied ones."""

    note: Note | None
    commands: list[str]


def _build_validation_error(field: str, message: str) -> Refusal:
    return Refusal(400, f'400 Bad request - Note {{:{field}=>["{message}"]}}')


def _parse_note_body(
    issuable: Issuable, user: User, body: str, head_sha: str | None = None
) -> tuple[str, Edit, list[str]]:
    """Return `body` without its quick actions, the edit that they request, and the names of those that apply."""
    if len(body.encode()) > edits.MAX_TEXT_BYTES:
        raise _build_validation_error("note", "is too long. The maximum size is 1 MiB.")
    text, commands = quick_actions.extract_quick_actions(body)
    edit = Edit()
    applied_names = quick_actions.apply_commands(issuable, user, commands, edit, head_sha)
    if not text and not applied_names:
        if commands:
            raise _build_validation_error("commands_only", "Failed to apply commands.")
        raise _build_validation_error("note", "can't be blank")
    edits.validate_edit(edit)
    if "submit_review" in applied_names and isinstance(issuable, MergeRequest):
        mr = issuable
        edit.deferred_actions.insert(0, lambda: publish_drafts(mr, user))
    return text, edit, applied_names


def _apply_quick_actions(issuable: Issuable, user: User, edit: Edit) -> None:
    if replace(edit, deferred_actions=[]) != Edit():
        with suppress(Refusal):
            edits.apply_edit(issuable, user, edit)
    edits.run_deferred_actions(edit)


def post_note(
    issuable: Issuable,
    user: User,
    body: str,
    *,
    internal: bool = False,
    thread: bool = False,
    position: Json | None = None,
    reply_to: str | None = None,
    head_sha: str | None = None,
) -> PostResult:
    """Store a note, run its quick actions and send its webhook.

    `thread` starts a resolvable discussion, `position` attaches it to a diff line, and `reply_to` is the ID of an
    existing discussion. `/merge` applies only if `head_sha` is the head of the merge request.
    """
    access_level = issuable.project.get_access_level(user)
    if (
        issuable.project.archived
        or (issuable.discussion_locked and access_level < GUEST)
        or (internal and access_level < PLANNER)
    ):
        raise build_forbidden_error()
    first_note = get_discussion(issuable, reply_to, user)[0] if reply_to else None
    if first_note and first_note.system:
        raise Refusal(400, "400 Bad request - Replies to system notes are not allowed")
    if len(issuable.notes) >= MAX_NOTE_COUNT:
        raise _build_validation_error("base", "Maximum number of comments exceeded")
    position = normalize_position(issuable, position) if position else None
    issuable.instance.enforce_rate_limit(("notes", user), issuable.instance.settings.notes_per_minute)
    text, edit, applied_names = _parse_note_body(issuable, user, body, head_sha)
    note = None
    if text:
        note = store_note(issuable, user, text, reply_to)
        if first_note:
            first_note.type = first_note.type or "DiscussionNote"
            note.type, note.internal, note.position = first_note.type, first_note.internal, first_note.position
            note.resolved_by, note.resolved_at = first_note.resolved_by, first_note.resolved_at
        else:
            note.type = "DiffNote" if position else "DiscussionNote" if thread else None
            note.internal, note.position = internal, position
    _apply_quick_actions(issuable, user, edit)
    if note:
        send_note_event(note, "create")
    return PostResult(note, applied_names)


def _require_note_permission(note: Note, user: User) -> None:
    if note.system or (user is not note.author and note.item.project.get_access_level(user) < MAINTAINER):
        raise build_forbidden_error()


def update_note(note: Note, user: User, body: str) -> None:
    """Replace the body of `note` and run its quick actions. A body with only quick actions deletes the note."""
    _require_note_permission(note, user)
    text, edit, _ = _parse_note_body(note.item, user, body)
    _apply_quick_actions(note.item, user, edit)
    if not text:
        delete_note(note, user)
    elif text != note.body:
        note.body, note.updated_at = text, note.item.instance.get_time()
        update_timestamp(note.item)
        send_note_event(note, "update")


def delete_note(note: Note, user: User) -> None:
    _require_note_permission(note, user)
    issuable = note.item
    del issuable.notes[note.id]
    issuable.discussions[note.discussion_id].remove(note)
    if not issuable.discussions[note.discussion_id]:
        del issuable.discussions[note.discussion_id]


def get_discussion(issuable: Issuable, discussion_id: str, user: User | None) -> list[Note]:
    notes = issuable.discussions.get(discussion_id)
    if not notes or not notes[0].is_visible_to(user):
        raise build_not_found_error("Discussion")
    return notes


def set_resolved(notes: list[Note], user: User, is_resolved: bool) -> None:
    issuable = notes[0].item
    is_allowed = issuable.project.get_access_level(user) >= DEVELOPER or user in (issuable.author, notes[0].author)
    if not notes[0].resolvable or not is_allowed:
        raise build_forbidden_error()
    now = issuable.instance.get_time()
    were_all_resolved = issuable.are_threads_resolved
    for note in notes:
        if bool(note.resolved_at) != is_resolved:
            note.resolved_by, note.resolved_at = (user, now) if is_resolved else (None, None)
            note.updated_at = now
    if isinstance(issuable, MergeRequest) and issuable.are_threads_resolved and not were_all_resolved:
        add_system_note(issuable, user, "resolved all threads")
        send_issuable_event(issuable, user, "update")


def publish_draft(mr: MergeRequest, draft: DraftNote) -> None:
    del mr.drafts[draft.id]
    post_note(mr, draft.author, draft.body, thread=True, position=draft.position, reply_to=draft.discussion_id)
    if draft.discussion_id and draft.resolve_discussion:
        set_resolved(mr.discussions[draft.discussion_id], draft.author, True)


def publish_drafts(mr: MergeRequest, user: User) -> None:
    while draft := next((draft for draft in mr.drafts.values() if draft.author is user), None):
        publish_draft(mr, draft)


def normalize_position(issuable: Issuable, position: Json) -> Json:
    """Return `position` as GitLab stores it. Raise `Refusal` unless it names a file or line of a diff version."""
    shas = {key: position.get(key) for key in ("base_sha", "start_sha", "head_sha")}
    if missing := [f"position[{key}] is missing" for key in (*shas, "position_type") if not position.get(key)]:
        raise Refusal(400, ", ".join(missing), key="error")
    lines = {}
    for key in ("old_line", "new_line"):
        if not re.fullmatch(r"\d{0,9}", value := str(position.get(key) or "")):
            raise Refusal(400, f"position[{key}] is invalid", key="error")
        lines[key] = int(value) if value else None
    versions = issuable.versions if isinstance(issuable, MergeRequest) else []
    diffs = [
        diff
        for version in versions
        if (version.base, version.head) == (shas["base_sha"], shas["head_sha"])
        for diff in version.diffs
    ]
    path = position.get("new_path") or position.get("old_path")
    diff = next((diff for diff in diffs if path in (diff.new_path, diff.old_path)), None)
    is_file_position = position["position_type"] == "file"
    if diff is None or not (
        is_file_position or (lines["old_line"], lines["new_line"]) in _list_patch_lines(diff.patch)
    ):
        raise _build_validation_error("line_code", 'can\'t be blank", "must be a valid line code')
    paths = {"old_path": diff.old_path, "new_path": diff.new_path, "position_type": position["position_type"]}
    return shas | paths | ({} if is_file_position else {**lines, "line_range": position.get("line_range")})


def _list_patch_lines(patch: str) -> set[tuple[int | None, int | None]]:
    """Return the old and new line number of each line in `patch`. An added or removed line has None for one."""
    line_numbers: set[tuple[int | None, int | None]] = set()
    old_line = new_line = 0
    for line in patch.split("\n"):
        if hunk := re.match(r"@@ -(\d+)\S* \+(\d+)", line):
            old_line = int(hunk[1])
            new_line = int(hunk[2])
        elif line[:1] in ("+", "-", " "):
            is_added = line[0] == "+"
            is_removed = line[0] == "-"
            line_numbers.add((None if is_added else old_line, None if is_removed else new_line))
            old_line += not is_added
            new_line += not is_removed
    return line_numbers
