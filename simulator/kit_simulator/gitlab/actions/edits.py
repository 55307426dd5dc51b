"""Applies an edit to an issue or merge request. Like GitLab, it ignores fields that the user cannot change."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from kit_simulator.gitlab.actions import pushes
from kit_simulator.gitlab.actions.timeline import (
    add_system_note,
    send_issuable_event,
    set_labels,
    set_state,
    update_timestamp,
)
from kit_simulator.gitlab.errors import Refusal
from kit_simulator.gitlab.model import DRAFT_PREFIX, Issuable, Label, MergeRequest
from kit_simulator.gitlab.payloads import capture_snapshot
from kit_simulator.gitlab.users import User

MAX_TITLE_LENGTH = 255
MAX_TEXT_BYTES = 1024 * 1024


@dataclass
class Edit:
    """Requested changes to an issuable. A field that is None stays unchanged."""

    title: str | None = None
    description: str | None = None
    labels: list[str] | None = None
    add_labels: list[str] = field(default_factory=list)
    remove_labels: list[str] = field(default_factory=list)
    assignees: list[User] | None = None
    reviewers: list[User] | None = None
    state_event: str | None = None
    confidential: bool | None = None
    discussion_locked: bool | None = None
    target_branch: str | None = None
    squash: bool | None = None
    remove_source_branch: bool | None = None
    # Effects of quick actions that run after the fields are saved.
    deferred_actions: list[Callable[[], object]] = field(default_factory=list)


def validate_edit(edit: Edit) -> None:
    if edit.title is not None and not edit.title.strip():
        raise Refusal(400, {"title": ["can't be blank"]})
    if len(edit.title or "") > MAX_TITLE_LENGTH:
        raise Refusal(400, {"title": [f"is too long (maximum is {MAX_TITLE_LENGTH} characters)"]})
    if len((edit.description or "").encode()) > MAX_TEXT_BYTES:
        raise Refusal(400, {"description": ["is too long. The maximum size is 1 MiB."]})


def assign_fields(issuable: Issuable, user: User, edit: Edit) -> None:
    """Copy the fields of `edit` to `issuable`, without a webhook or system notes about changed text."""
    if edit.title is not None:
        issuable.title = edit.title.strip()
    for name in ("description", "confidential", "target_branch", "squash", "remove_source_branch"):
        if getattr(edit, name) is not None and hasattr(issuable, name):
            setattr(issuable, name, getattr(edit, name))
    if not issuable.can_set_metadata(user):
        return
    if edit.discussion_locked is not None:
        issuable.discussion_locked = edit.discussion_locked
    set_labels(issuable, user, _resolve_labels(issuable, edit))
    if edit.assignees is not None:
        issuable.assignees = _record_assignment(
            issuable, user, issuable.assignees, edit.assignees, "assigned to", "unassigned"
        )
    if edit.reviewers is not None and isinstance(issuable, MergeRequest):
        note_phrases = "requested review from", "removed review request for"
        reviewers = _record_assignment(issuable, user, list(issuable.reviewers), edit.reviewers, *note_phrases)
        issuable.reviewers = {reviewer: issuable.reviewers.get(reviewer, "unreviewed") for reviewer in reviewers}


def apply_edit(issuable: Issuable, user: User, edit: Edit) -> None:
    """Validate and apply `edit`, add its system notes and send the webhooks."""
    validate_edit(edit)
    if isinstance(issuable, MergeRequest) and edit.target_branch not in (None, issuable.target_branch):
        _validate_target_change(issuable, edit)
    has_state_changed = _apply_state_event(issuable, user, edit.state_event)
    before = capture_snapshot(issuable)
    assign_fields(issuable, user, edit)
    changed_fields = {key for key, value in capture_snapshot(issuable).items() if value != before[key]}
    if changed_fields == {"labels"} and issuable.updated_by is user:
        # No column changes in this case, so GitLab only touches the row, as for a note, and omits that from `changes`.
        update_timestamp(issuable)
        before["updated_at"] = issuable.updated_at
    elif changed_fields:
        issuable.updated_at, issuable.updated_by = issuable.instance.get_time(), user
    _add_title_notes(issuable, user, before["title"])
    if (issuable.description or "") != (before["description"] or ""):
        add_system_note(issuable, user, "changed the description")
    if issuable.confidential != before.get("confidential", False):
        add_system_note(
            issuable, user, f"made the issue {'confidential' if issuable.confidential else 'visible to everyone'}"
        )
    if isinstance(issuable, MergeRequest) and issuable.target_branch != before["target_branch"]:
        add_system_note(
            issuable, user, f"changed target branch from `{before['target_branch']}` to `{issuable.target_branch}`"
        )
        pushes.build_version(issuable)
    if isinstance(issuable, MergeRequest) or not has_state_changed or capture_snapshot(issuable) != before:
        send_issuable_event(issuable, user, "update", before)


def run_deferred_actions(edit: Edit) -> None:
    for action in edit.deferred_actions:
        # A quick action that fails does not fail the request that carried it.
        with suppress(Refusal):
            action()


def find_duplicate_merge_request(mr: MergeRequest, target_branch: str) -> MergeRequest | None:
    """Return another open merge request from the source branch of `mr` to `target_branch`."""
    for other in pushes.list_open_merge_requests(mr.source_project, mr.source_branch):
        if other is not mr and other.project is mr.project and other.target_branch == target_branch:
            return other
    return None


def validate_branches(mr: MergeRequest, target_branch: str) -> None:
    if (mr.source_project, mr.source_branch) == (mr.project, target_branch):
        raise Refusal(422, ["You can't use same project/branch for source and target"])
    if other := find_duplicate_merge_request(mr, target_branch):
        raise Refusal(409, [f"Another open merge request already exists for this source branch: {other.reference}"])


def _validate_target_change(mr: MergeRequest, edit: Edit) -> None:
    """Validate `edit.target_branch`, or discard it if it is empty or `mr` is merged."""
    if mr.state == "merged" or not edit.target_branch:
        edit.target_branch = None
    else:
        validate_branches(mr, edit.target_branch)


def _apply_state_event(issuable: Issuable, user: User, event: str | None) -> bool:
    """Close or reopen `issuable` according to `event`. Return whether its state changed."""
    if (event, issuable.state) == ("close", "opened"):
        set_state(issuable, user, "closed")
        return True
    if (event, issuable.state) != ("reopen", "closed"):
        return False
    if isinstance(issuable, MergeRequest) and find_duplicate_merge_request(issuable, issuable.target_branch):
        return False
    if isinstance(issuable, MergeRequest) and issuable.source_branch_sha != issuable.sha:
        pushes.build_version(issuable)
    set_state(issuable, user, "opened")
    return True


def _resolve_labels(issuable: Issuable, edit: Edit) -> list[Label]:
    """Return the labels of `issuable` after `edit`, creating those that do not exist."""
    instance = issuable.instance
    labels_by_name = issuable.project.get_all_labels()
    for name in [*(edit.labels or []), *edit.add_labels]:
        if name not in labels_by_name:
            labels_by_name[name] = instance.add_label(issuable.project, name)
    labels = issuable.labels if edit.labels is None else [labels_by_name[name] for name in edit.labels]
    labels = [*labels, *(labels_by_name[name] for name in edit.add_labels)]
    labels = [label for label in dict.fromkeys(labels) if label.name not in edit.remove_labels]
    if instance.settings.premium:
        # Scoped labels exclude each other: the last label of each scope wins.
        return list({label.name.rpartition("::")[0] or label: label for label in labels}.values())
    return labels


def _record_assignment(
    issuable: Issuable,
    user: User,
    old_users: list[User],
    requested_users: list[User],
    added_phrase: str,
    removed_phrase: str,
) -> list[User]:
    """Return the new assignees or reviewers, and describe the change in a system note.

    Users who cannot see the project are dropped, and the Community Edition keeps only the first user.
    """
    new_users = [member for member in dict.fromkeys(requested_users) if issuable.project.is_visible_to(member)]
    new_users = new_users if issuable.instance.settings.premium else new_users[:1]
    parts = []
    if added_mentions := [f"@{member.username}" for member in new_users if member not in old_users]:
        parts.append(f"{added_phrase} {' and '.join(added_mentions)}")
    if removed_mentions := [f"@{member.username}" for member in old_users if member not in new_users]:
        parts.append(f"{removed_phrase} {' and '.join(removed_mentions)}")
    if parts:
        add_system_note(issuable, user, " and ".join(parts))
    return new_users


def _add_title_notes(issuable: Issuable, user: User, old_title: str) -> None:
    new_title = issuable.title
    if isinstance(issuable, MergeRequest):
        if issuable.draft != bool(DRAFT_PREFIX.match(old_title)):
            add_system_note(
                issuable, user, f"marked this merge request as **{'draft' if issuable.draft else 'ready'}**"
            )
        old_title = DRAFT_PREFIX.sub("", old_title)
        new_title = DRAFT_PREFIX.sub("", new_title)
    if old_title != new_title:
        add_system_note(issuable, user, f"changed title from **{old_title}** to **{new_title}**")
