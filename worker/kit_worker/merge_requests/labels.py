"""Changes a merge request's status: the effects of entering it, and then its label."""

from kit_core.domain.status import Status
from kit_core.messages.merge_requests import format_blocked_note
from kit_core.policy.transitions import apply_status_entry
from kit_core.text.gitlab_text import strip_draft_prefix
from kit_worker.merge_requests.approval import ensure_approval, revoke_approval
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot


async def set_status(snapshot: MergeRequestSnapshot, status: Status) -> None:
    """Set `status`. Its effects precede its label, so that they are complete when anyone sees the label."""
    await enter_status(snapshot, status)
    await snapshot.save_state()
    await write_status_label(snapshot, status)
    if snapshot.labels.status is status:  # otherwise a user's label arrived during the write, and takes precedence
        snapshot.state.entered_event_id = snapshot.labels.status_event_id


async def block_merge_request(snapshot: MergeRequestSnapshot, explanation: str, *, role: str | None = None) -> None:
    """Post the Markdown `explanation`, whose first line is a sentence, and set `blocked`, unless that is set."""
    labels = snapshot.labels
    if labels.status is Status.BLOCKED:
        return
    snapshot.state.block_reason = explanation
    text = format_blocked_note(snapshot.notified_username, explanation, labels.status)
    marker = {"role": role} if role else {}
    await snapshot.context.effects.post_note(f"blocked.{labels.status_event_id}", snapshot.reference, text, **marker)
    await set_status(snapshot, Status.BLOCKED)


async def write_status_label(snapshot: MergeRequestSnapshot, status: Status) -> None:
    """Leave the label of `status` and no other. GitLab has no compare-and-set, so the events are read afterwards."""
    context, iid, present_statuses = snapshot.context, snapshot.reference.iid, snapshot.labels.present_statuses
    added_labels = [] if status in present_statuses else [status.label]
    removed_labels = sorted(other.label for other in present_statuses - {status})

    async def update_labels() -> None:
        snapshot.merge_request = await context.gitlab.update_merge_request(
            iid, add_labels=added_labels, remove_labels=removed_labels
        )

    if status in present_statuses and status is not snapshot.labels.status:
        # Another bot added it, and only a new addition sets the status.
        await context.effects.apply_change(
            "label", lambda: context.gitlab.update_merge_request(iid, remove_labels=[status.label])
        )
        added_labels = [status.label]
    if added_labels or removed_labels:
        await context.effects.apply_change("label", update_labels)
        await snapshot.apply_label_events(await context.gitlab.list_label_events(snapshot.reference))


async def enter_status(snapshot: MergeRequestSnapshot, status: Status) -> None:
    """Apply the effects of `status` other than its label: the approval, the draft flag and the request for changes."""
    context, merge_request = snapshot.context, snapshot.merge_request
    snapshot.state, snapshot.should_wake_lane = apply_status_entry(snapshot.state, status), True
    await (ensure_approval if status is Status.APPROVED else revoke_approval)(snapshot)
    if status is Status.REVIEW and merge_request.draft and (title := strip_draft_prefix(merge_request.title)):
        await context.effects.apply_change(
            "undraft", lambda: context.gitlab.update_merge_request(merge_request.iid, title=title)
        )
    elif status is Status.CHANGES_REQUESTED:
        project_path = context.project.metadata.path
        await context.effects.apply_change(
            "request-changes", lambda: context.gitlab.request_changes(merge_request, project_path)
        )
