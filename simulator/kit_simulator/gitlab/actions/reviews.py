"""Approvals and reviewer states."""

from kit_simulator.gitlab.actions.timeline import add_system_note, send_issuable_event
from kit_simulator.gitlab.errors import build_not_found_error, build_unauthorized_error
from kit_simulator.gitlab.model import MergeRequest
from kit_simulator.gitlab.payloads import capture_snapshot
from kit_simulator.gitlab.users import DEVELOPER, User

REVIEW_NOTES = frozendict(requested_changes="requested changes", reviewed="left review comments")


def can_approve(mr: MergeRequest, user: User | None) -> bool:
    is_excluded_author = mr.instance.settings.premium and not mr.project.can_author_approve and user is mr.author
    return (
        mr.project.get_access_level(user) >= DEVELOPER
        and not mr.project.archived
        and mr.state != "merged"
        and not is_excluded_author
    )


def add_approval(mr: MergeRequest, user: User) -> None:
    if user in mr.approvals or not can_approve(mr, user):
        raise build_unauthorized_error()
    mr.approvals[user] = mr.instance.get_time()
    _record_approval_change(mr, user, "approved")


def revoke_approval(mr: MergeRequest, user: User) -> None:
    if user not in mr.approvals or mr.state == "merged":
        raise build_not_found_error()
    del mr.approvals[user]
    _record_approval_change(mr, user, "unapproved")


def _record_approval_change(mr: MergeRequest, user: User, state: str) -> None:
    if user in mr.reviewers:
        mr.reviewers[user] = state
    add_system_note(mr, user, f"{state} this merge request")
    send_issuable_event(mr, user, state)


def submit_review(mr: MergeRequest, user: User, state: str) -> str | None:
    """Set the reviewer state of `user` to `state`. Return GitLab's error message on failure, else None."""
    if not mr.can_edit(user):
        return "Invalid permissions"
    before = capture_snapshot(mr)
    # GitLab writes the note before it looks up the reviewer, so a failed attempt also leaves a note.
    add_system_note(mr, user, REVIEW_NOTES[state])
    if user not in mr.reviewers and (user is mr.author or (mr.reviewers and not mr.instance.settings.premium)):
        return "Reviewer not found"
    if state == "requested_changes" and user in mr.approvals and mr.state != "merged":
        del mr.approvals[user]
        send_issuable_event(mr, user, "unapproved")
    mr.reviewers[user] = state
    if mr.instance.settings.is_version_at_least(19, 3):
        send_issuable_event(mr, user, "update", before)
    return None
