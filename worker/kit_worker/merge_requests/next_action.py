"""Enqueues the job that a merge request needs next, or returns what it waits for."""

from collections.abc import Sequence

from kit_core.domain.causes import STATUS_TURN, Cause, MergePayload, Payload
from kit_core.domain.jobs import OPEN_JOB_STATES, CauseOwner, JobKind, JobRequest
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.waits import WaitCondition
from kit_core.messages.notes import format_failure, format_wait_note
from kit_core.messages.reasons import format_reason
from kit_core.policy.job_requests import MERGE_TRAIN_LANE, build_turn_request
from kit_core.policy.merge_gate import STALLED_CI_REASONS
from kit_core.policy.next_action import Block, EnqueueTurn, plan_approved_action, plan_next_action
from kit_core.store.causes import get_cause_owner
from kit_core.store.job_control import find_cancelled_turn
from kit_worker.merge_requests.labels import block_merge_request
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot

MAX_FOLLOW_UP_JOB_COUNT = 5  # of one kind, for one approval of one head


async def request_turn(snapshot: MergeRequestSnapshot) -> WaitCondition | None:
    """Enqueue the turn of the current status, unless a job has it. Returns why no turn runs, or None."""
    action = plan_next_action(
        snapshot.state,
        snapshot.labels,
        await _find_turn_owner(snapshot),
        is_user_design=snapshot.is_user_design,
        is_awaiting_user=snapshot.row.requires_human,
    )
    if isinstance(action, Block):
        await block_merge_request(snapshot, format_failure(format_reason(action.reason)))
        return await request_turn(snapshot)
    if isinstance(action, EnqueueTurn):
        if action.is_restart:
            snapshot.state.restart_count += 1
            snapshot.state.turn_index += 1
        cause = Cause(snapshot.turn_key, STATUS_TURN)
        snapshot.successor_jobs.append(
            build_turn_request(snapshot.row.project_id, snapshot.reference, action.role, cause)
        )
        return None
    return action


async def _find_turn_owner(snapshot: MergeRequestSnapshot) -> CauseOwner | None:
    project_id, lane = snapshot.row.project_id, str(snapshot.reference)
    if (role := snapshot.labels.role) is None:
        return None
    user_label_times = [event.at for event in snapshot.label_events if event.id in snapshot.state.user_label_event_ids]
    async with snapshot.context.begin_read() as conn:
        owner = await get_cause_owner(conn, project_id, lane, snapshot.turn_key)
        if owner is None and user_label_times:  # a job that was cancelled before it started never claimed the turn
            owner = await find_cancelled_turn(conn, project_id, lane, role, max(user_label_times))
    return owner


async def request_merge(
    snapshot: MergeRequestSnapshot, gate_blocker_iids: Sequence[int], *, is_job_ending: bool
) -> WaitCondition:
    """Enqueue the test run or the merge that an approved merge request needs. Returns what it waits for."""
    action = plan_approved_action(
        snapshot.state, snapshot.labels.kind, snapshot.context.config, gate_blocker_iids=gate_blocker_iids
    )
    if isinstance(action, WaitCondition):
        if action.reason.code in STALLED_CI_REASONS.values():
            await _notify_requester(snapshot, action.reason)
        return action
    is_check = action is JobKind.CHECK
    if await _request_follow_up_job(snapshot, action, is_job_ending=is_job_ending):
        return WaitCondition(Reason(ReasonCode.TEST_RUN if is_check else ReasonCode.MERGE_TRAIN))
    reason = Reason(
        ReasonCode.TEST_RESULT_MISSING if is_check else ReasonCode.MERGE_AFTER_TRAIN, job_count=MAX_FOLLOW_UP_JOB_COUNT
    )
    await _notify_requester(snapshot, reason)
    return WaitCondition(reason, requires_human=True)


async def _request_follow_up_job(snapshot: MergeRequestSnapshot, kind: JobKind, *, is_job_ending: bool) -> bool:
    """Enqueue a job of `kind` unless one is open. Returns False once `MAX_FOLLOW_UP_JOB_COUNT` of them have ended."""
    context, state, reference = snapshot.context, snapshot.state, snapshot.reference
    lane, payload = (
        (str(reference), Payload()) if kind is JobKind.CHECK else (MERGE_TRAIN_LANE, MergePayload(iid=reference.iid))
    )
    # A change of the default branch can require another test run, and ends the train's job.
    key_prefix = f"{reference}:{snapshot.labels.status_event_id}:{state.head}:{state.default_sha}"
    for key in (f"{key_prefix}:{index}" for index in range(MAX_FOLLOW_UP_JOB_COUNT)):
        async with context.begin_read() as conn:
            owner = await get_cause_owner(conn, context.project.id, lane, key)
        if owner is None:
            snapshot.successor_jobs.append(JobRequest(context.project.id, kind, lane, (Cause(key, payload),)))
            return True
        if owner.state in OPEN_JOB_STATES and not (is_job_ending and owner.job_id == context.job.id):
            return True
    return False


async def _notify_requester(snapshot: MergeRequestSnapshot, reason: Reason) -> None:
    """Post `reason` once for each head. An edit of the status note notifies nobody."""
    state = snapshot.state
    if state.reported_wait != (identity := f"{state.head}:{reason.code}"):
        text = format_wait_note(state.requester, "this is approved, and", reason)
        await snapshot.context.effects.post_note(f"approved-wait.{identity}", snapshot.reference, text)
        state.reported_wait = identity
