"""Applies the result of a flow to its merge request: pushes, rereads GitLab, plans, and then writes."""

from collections.abc import Sequence

from kit_core.domain.causes import Cause, NotePayload, copy_causes
from kit_core.domain.merge_request_state import CheckResult, TurnSnapshot
from kit_core.domain.reasons import Reason
from kit_core.domain.status import Status
from kit_core.messages.merge_requests import format_block_explanation, format_plan_request
from kit_core.messages.reasons import format_reason
from kit_core.policy.healing import find_bound_violation
from kit_core.policy.job_requests import build_healing_requests
from kit_core.policy.turn_result import plan_turn_effects, summarize_turn
from kit_worker.flows.models import FlowInput, FlowResult
from kit_worker.flows.turn_input import build_turn_report, record_flow_result
from kit_worker.merge_requests.labels import block_merge_request, set_status
from kit_worker.merge_requests.push import NotPushedError, push_turn_commits
from kit_worker.merge_requests.reconciler import apply_external_changes, publish_state
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot
from kit_worker.merge_requests.threads import post_replies, post_role_note, publish_findings
from kit_worker.runtime.results import Completed


async def apply_flow_result(
    snapshot: MergeRequestSnapshot,
    turn: TurnSnapshot,
    flow_input: FlowInput,
    result: FlowResult,
    note_causes: Sequence[Cause[NotePayload]],
) -> Completed:
    """End `turn`: push its commits, post its findings and its replies to `note_causes`, and set the next status."""
    context, role, config = snapshot.context, flow_input.role, snapshot.context.config
    failure = f"The {role} could not go on: {result.stop_error}" if result.stop_error else result.failure
    verdict = Status.BLOCKED if result.stop_error and turn.requires_verdict else result.verdict
    if result.head != turn.head:
        try:
            await push_turn_commits(snapshot, turn.head, result.head)
        except NotPushedError as error:
            if error.should_repeat_turn:
                return await _repeat_turn(snapshot, turn, note_causes, str(error))
            failure, verdict = str(error), Status.BLOCKED if turn.requires_verdict else None
        snapshot.request_sync(result.head)
    if snapshot.marker and verdict in turn.allowed_statuses[:1]:
        changes = await context.repo.list_changes(flow_input.base, result.head)
        if violation := find_bound_violation(snapshot.marker, changes, config.healing):
            failure, verdict = format_reason(violation), Status.BLOCKED
    record_flow_result(snapshot.state, turn, flow_input, result)
    if result.last_check and not result.last_check.passed:
        snapshot.successor_jobs += build_healing_requests(context.project.id, flow_input.base, config)
    await apply_external_changes(snapshot, should_read_ci=verdict is Status.APPROVED)

    report, config = build_turn_report(role, result, verdict), context.config
    plan = plan_turn_effects(
        snapshot.state,
        snapshot.labels,
        turn,
        report,
        cycle_limit=config.cycle_limit,
        approve_plans=config.approve_plans,
    )
    snapshot.state, transition = plan.state, plan.transition
    open_findings = await publish_findings(snapshot, flow_input, result, is_current=plan.is_current)
    await post_replies(snapshot, result, note_causes, failure=failure, is_blocked=plan.is_blocked)
    if transition.status is Status.BLOCKED:
        await block_merge_request(
            snapshot, format_block_explanation(report, transition, failure, open_findings), role=role
        )
    elif transition.status:
        await set_status(snapshot, transition.status)
    elif transition.is_awaiting_design:
        await post_role_note(snapshot, "plan", format_plan_request(snapshot.state.requester, snapshot.state.plan))
    await publish_state(snapshot)
    reason = Reason.from_text(failure.partition("\n")[0]) if failure else summarize_turn(report, transition)
    return snapshot.complete_job(reason, has_failed=bool(failure), result={"verdict": verdict})


async def _repeat_turn(
    snapshot: MergeRequestSnapshot, turn: TurnSnapshot, note_causes: Sequence[Cause[NotePayload]], explanation: str
) -> Completed:
    """Keep the user's conflicting push, and have the role start again from it."""
    job = snapshot.context.job
    text = f"{explanation} The {job.role} starts again from the branch as it is now."
    await snapshot.context.effects.post_note("redo", snapshot.reference, text)
    await apply_external_changes(snapshot)
    if turn.requires_verdict and snapshot.turn_key == turn.turn_key:
        snapshot.state.turn_index += 1
    if note_causes:
        snapshot.successor_jobs.append(job.build_successor(copy_causes(note_causes, job.id), is_mention=job.mention))
    await publish_state(snapshot)
    return snapshot.complete_job(Reason.from_text(explanation))


def record_check_result(snapshot: MergeRequestSnapshot, check: CheckResult | None, check_basis: str | None) -> None:
    snapshot.state.check, snapshot.state.check_basis = check, check_basis
