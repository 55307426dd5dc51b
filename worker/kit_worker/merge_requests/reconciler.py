"""Reconciles a merge request with GitLab, with no model.

It works from GitLab's current state and not from the event that triggered it, so a lost, late or repeated webhook
changes nothing. `apply_external_changes` updates the status, and `publish_state` then writes what that status implies.
"""

from collections.abc import Sequence

from kit_core.domain.causes import Cause, NotePayload
from kit_core.domain.jobs import JobKind, JobRequest
from kit_core.domain.label_state import LabelState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Status
from kit_core.domain.waits import WaitCondition
from kit_core.messages.merge_requests import FORK_NOTE
from kit_core.messages.reasons import format_reason
from kit_core.messages.status_note import NO_STATUS_ACTIVITY, format_activity
from kit_core.policy.job_requests import build_sync_request
from kit_core.policy.transitions import get_corrected_status
from kit_core.policy.validity import is_approval_label_pending
from kit_core.store.db import Connection
from kit_core.store.queue import wake_parked_jobs
from kit_core.store.sessions import delete_lane_sessions
from kit_worker.jobs.authorization import validate_note_cause
from kit_worker.merge_requests.approval import ensure_approval, revoke_approval
from kit_worker.merge_requests.commit_status import list_siblings, publish_gate, request_sibling_reconciliation
from kit_worker.merge_requests.confidential import stop_if_issue_is_confidential
from kit_worker.merge_requests.labels import block_merge_request, enter_status, set_status, write_status_label
from kit_worker.merge_requests.new_notes import apply_objections, list_unread_notes, route_new_notes
from kit_worker.merge_requests.next_action import request_merge, request_turn
from kit_worker.merge_requests.repair import request_needed_repair
from kit_worker.merge_requests.snapshot import BranchDeletedError, MergeRequestSnapshot
from kit_worker.merge_requests.status_note import write_status_note
from kit_worker.merge_requests.validity import invalidate_stale_results
from kit_worker.runtime.results import Completed


async def reconcile_merge_request(
    snapshot: MergeRequestSnapshot, mentions: Sequence[Cause[NotePayload]] = ()
) -> Completed:
    """Reconcile a merge request in any state. `mentions` are answered with a refusal if it is from a fork."""
    if not snapshot.is_open:
        return await _finalize_merge_request(snapshot)
    if snapshot.context.project.row.config_sha is None and snapshot.is_managed:
        await snapshot.context.project.try_refresh_definitions()
    await apply_external_changes(snapshot)
    if snapshot.merge_request.is_from_fork:
        return await _reject_fork(snapshot, mentions)
    await publish_state(snapshot)
    status = snapshot.labels.status
    return snapshot.complete_job(
        Reason(ReasonCode.RECONCILED, status=status) if status else Reason(ReasonCode.RECONCILED_WITHOUT_STATUS)
    )


async def apply_external_changes(snapshot: MergeRequestSnapshot, *, should_read_ci: bool = True) -> None:
    """Respond to the pushes, labels, notes, pipelines and conflicts since the merge request was last read."""
    unread_notes = list_unread_notes(snapshot)
    if not snapshot.merge_request.is_from_fork:
        await stop_if_issue_is_confidential(snapshot)
    if snapshot.is_managed:
        try:
            await invalidate_stale_results(snapshot)
            if status := get_corrected_status(snapshot.labels, snapshot.state):
                await set_status(snapshot, status)
            await apply_objections(snapshot, unread_notes)
            if snapshot.state.design_turn_key == snapshot.turn_key and snapshot.labels.is_design_approved:
                await set_status(snapshot, Status.DEVELOPING)
            await request_needed_repair(snapshot, should_read_ci=should_read_ci)
        except BranchDeletedError as error:
            await block_merge_request(snapshot, f"Work cannot go on: {error}.")
    await route_new_notes(snapshot, unread_notes)


async def publish_state(
    snapshot: MergeRequestSnapshot, *, is_working: bool = False, job_wait: WaitCondition | None = None
) -> None:
    """Write the label, approval, gate and status note, and request the next job.

    `is_working` says that this job's agent is about to run, and `job_wait` that this job is about to wait.
    """
    if not snapshot.is_managed or snapshot.labels.status is None:
        if snapshot.row.status or snapshot.discussion.status_note:
            await _release_merge_request(snapshot, NO_STATUS_ACTIVITY)
        return
    await write_status_label(snapshot, snapshot.labels.status)
    wait = await request_turn(snapshot)
    if (status := snapshot.labels.status) is None:  # a user removed it during the write
        return
    if snapshot.state.entered_event_id != snapshot.labels.status_event_id:
        await enter_status(snapshot, status)
        snapshot.state.entered_event_id = snapshot.labels.status_event_id
    elif status is Status.APPROVED:
        await ensure_approval(snapshot)
    elif not is_approval_label_pending(snapshot.labels, snapshot.state):
        await revoke_approval(snapshot)
    gate_blocker_iids = await publish_gate(snapshot, status)
    if status is Status.APPROVED:
        wait = await request_merge(snapshot, gate_blocker_iids, is_job_ending=job_wait is None and not is_working)

    wait = job_wait or wait
    reason = wait.reason if wait else None
    snapshot.row.waiting = format_reason(reason) if reason else None
    snapshot.row.requires_human = wait is not None and wait.requires_human
    activity = format_activity(
        snapshot.labels, snapshot.state, reason, snapshot.context.job.role if is_working else None
    )
    await write_status_note(snapshot, activity, reason.code if reason else None)


async def _release_merge_request(snapshot: MergeRequestSnapshot, activity: str) -> None:
    """Remove the bot's approval and pending gate from a merge request that it no longer manages."""
    posted_gate = snapshot.state.posted_gate
    if snapshot.is_open:
        await revoke_approval(snapshot)
    if snapshot.is_open or (posted_gate and posted_gate[1] == "pending"):
        await publish_gate(snapshot, None)
    snapshot.row.waiting, snapshot.row.requires_human = None, False
    if snapshot.discussion.status_note:
        await write_status_note(snapshot, activity)


async def _reject_fork(snapshot: MergeRequestSnapshot, mentions: Sequence[Cause[NotePayload]]) -> Completed:
    context, reference = snapshot.context, snapshot.reference
    for cause in mentions:
        note = snapshot.discussion.notes_by_id.get(cause.payload.note_id)
        if note and cause.payload.is_direct and not await validate_note_cause(context, note):
            await context.effects.post_note(
                f"fork.{note.discussion_id}", reference, FORK_NOTE, thread_id=note.discussion_id, note="fork"
            )
    is_explained = snapshot.discussion.list_marked_notes("fork") or context.steps.count_with_prefix("fork.")
    if snapshot.labels.requester and not is_explained:
        await context.effects.post_note("fork", reference, FORK_NOTE, note="fork")
    snapshot.labels = LabelState()
    return snapshot.complete_job(Reason(ReasonCode.NOT_RUN, reason=Reason(ReasonCode.FORK)))


async def _finalize_merge_request(snapshot: MergeRequestSnapshot) -> Completed:
    """Clean up after a merge request that is merged or closed."""
    context, merge_request, project_id = snapshot.context, snapshot.merge_request, snapshot.row.project_id
    if merge_request.state == "locked":  # GitLab is merging it, and the merge's own event follows
        return Completed(Reason(ReasonCode.MERGE_IN_PROGRESS))
    if snapshot.row.state == "opened":
        if snapshot.row.status:
            await _release_merge_request(snapshot, f"This merge request is {merge_request.state}.")
            request_sibling_reconciliation(snapshot, await list_siblings(snapshot))
        snapshot.state.turn_index += 1  # so that reopening it starts a new turn
        if "item" in snapshot.marker:
            key = f"{merge_request.state}:{snapshot.reference}:{merge_request.updated_at.isoformat()}"
            snapshot.successor_jobs += [
                build_sync_request(project_id, context.project.default_branch or merge_request.target_branch, key),
                JobRequest(project_id, JobKind.NOTES, context.job.lane, (Cause(key),)),
            ]
    await context.delete_checkout()
    snapshot.row.state = merge_request.state

    async def commit_final_state(conn: Connection) -> None:
        await snapshot.write_row(conn)
        if merge_request.state == "merged":
            await delete_lane_sessions(conn, project_id, context.job.lane)
        await wake_parked_jobs(conn, context.now, project_id=project_id)  # it may have blocked other tasks

    reason = Reason(ReasonCode.NOT_RUN, reason=Reason(ReasonCode.MERGE_REQUEST_STATE, state=merge_request.state))
    return Completed(reason, successor_jobs=tuple(snapshot.successor_jobs), on_commit=commit_final_state)
