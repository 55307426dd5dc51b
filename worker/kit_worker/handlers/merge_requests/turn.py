"""Runs a role's turn on a merge request: validates its causes, checks admission, runs its flow, applies the result."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from pydantic import TypeAdapter

from kit_core.domain.causes import STATUS_TURN, NotePayload, TurnPayload
from kit_core.domain.merge_request_state import TurnSnapshot
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import EXAMINED_STATUSES, Status
from kit_core.domain.waits import WaitCondition
from kit_core.domain.work_item import WorkItem
from kit_core.errors import KitError, TransientError
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.git import GitError
from kit_core.messages.merge_requests import format_conflict_instructions
from kit_core.messages.notes import format_failure, format_wait_note
from kit_core.policy.turn_result import build_turn_snapshot
from kit_core.store.steps import START_STEP_NAME
from kit_core.text.markdown import join_paragraphs
from kit_worker.agent.interface import BudgetExceededError
from kit_worker.async_tasks import run_in_background
from kit_worker.flows.context import UncertainEffectError
from kit_worker.flows.engine import run_flow
from kit_worker.flows.models import FlowInput, FlowResult
from kit_worker.flows.turn_input import build_turn_input
from kit_worker.handlers.merge_requests.relations import WorkItemRelations, load_relations
from kit_worker.handlers.merge_requests.turn_causes import TurnCause, TurnCauses
from kit_worker.jobs.admission import (
    build_uncertain_effect_wait,
    check_job_admission,
    get_wait_note_key,
    record_budget_stop,
)
from kit_worker.jobs.authorization import is_authorized
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition, load_causes
from kit_worker.jobs.flow_runner import load_job_flow, open_flow_context
from kit_worker.jobs.steps import StepKey
from kit_worker.merge_requests.confidential import stop_if_issue_is_confidential
from kit_worker.merge_requests.labels import block_merge_request
from kit_worker.merge_requests.push import NotPushedError, merge_target_branch, push_turn_commits
from kit_worker.merge_requests.reconciler import apply_external_changes, publish_state, reconcile_merge_request
from kit_worker.merge_requests.repair import list_conflicts
from kit_worker.merge_requests.results import apply_flow_result
from kit_worker.merge_requests.snapshot import BranchDeletedError, MergeRequestSnapshot
from kit_worker.merge_requests.task import read_turn_task, read_work_item
from kit_worker.merge_requests.threads import post_role_note
from kit_worker.runtime.results import Completed, Deferred, JobResult

_TURN_STEP = StepKey(START_STEP_NAME, TurnSnapshot)
_FLOW_FINISHED_STEP = "concluding"  # the flow has ended, so a retry only applies its result
_PAYLOAD_ADAPTER = TypeAdapter[NotePayload | TurnPayload](NotePayload | TurnPayload)


class NonRetryableError(KitError):
    """The turn cannot run, and a retry would not change that."""


async def handle_turn_job(context: JobContext, causes: Sequence[TurnCause]) -> JobResult:
    snapshot = await MergeRequestSnapshot.load_snapshot(context, should_fetch=True)
    turn_causes = TurnCauses(snapshot, causes)
    if not snapshot.is_open or snapshot.merge_request.is_from_fork:
        return await reconcile_merge_request(snapshot, turn_causes.note_causes)
    try:
        async with AsyncExitStack() as exit_stack:
            return await _run_turn(snapshot, turn_causes, exit_stack)
    except (BranchDeletedError, InvalidFilesError, NonRetryableError) as error:
        return await _fail_turn(snapshot, turn_causes, str(error))


async def _report_final_failure(context: JobContext) -> None:
    snapshot, job = await MergeRequestSnapshot.load_snapshot(context), context.job
    turn_causes = TurnCauses(snapshot, await load_causes(context, _PAYLOAD_ADAPTER))
    await _fail_turn(snapshot, turn_causes, f"its job failed {job.failures} times. The last time: {job.error}")
    await snapshot.save_state()


async def _fail_turn(snapshot: MergeRequestSnapshot, causes: TurnCauses, failure: str) -> Completed:
    """Reply to each mention with `failure`, and block the merge request if this was the turn of its status."""
    context, role = snapshot.context, snapshot.context.job.role
    explanation = format_failure(f"The {role} could not do its work: {failure}")
    for note in causes.list_mention_notes():
        if await is_authorized(context, note.author):
            await post_role_note(snapshot, f"reply.{note.discussion_id}", explanation, note.discussion_id)
    if snapshot.is_managed and snapshot.labels.role == role and STATUS_TURN in causes.payloads:
        await block_merge_request(snapshot, explanation)
    await publish_state(snapshot)
    return snapshot.complete_job(Reason.from_text(failure), has_failed=True)


async def _run_turn(snapshot: MergeRequestSnapshot, causes: TurnCauses, exit_stack: AsyncExitStack) -> JobResult:
    context, steps = snapshot.context, snapshot.context.steps
    await snapshot.get_branch_heads()
    await context.project.try_refresh_definitions()  # admission turns invalid files into a wait
    await apply_external_changes(snapshot, should_read_ci=context.config.test == "pipeline")
    recorded_turn = steps.get_fact(_TURN_STEP)
    turn = await (_resume_turn(snapshot, causes, recorded_turn) if recorded_turn else _prepare_turn(snapshot, causes))
    if isinstance(turn, Reason):
        await publish_state(snapshot)
        return snapshot.complete_job(turn)

    work_item = await read_work_item(snapshot, turn.head, turn.target_sha)
    starts_development = not recorded_turn and turn.status is Status.DEVELOPING and bool(turn.allowed_statuses)
    relations = await load_relations(context, work_item, should_check_blockers=starts_development)
    if (relations.open_blockers or relations.closed_blockers) and not turn.requires_verdict:
        turn.allowed_statuses = ()  # a mention is answered, but cannot advance a blocked task
    if _FLOW_FINISHED_STEP not in steps and (wait := await _check_turn_admission(snapshot, turn, relations)):
        await causes.acknowledge_causes(causes.causes)
        return await _defer_turn(snapshot, causes, wait)
    if not recorded_turn:
        if turn.requires_verdict and relations.has_blockers:  # the task starts on top of its merged blockers
            turn.head, turn.target_sha = await merge_target_branch(snapshot)
        await steps.record_fact(_TURN_STEP, turn)
    await snapshot.save_state()

    try:
        flow_input, result = await _run_turn_flow(snapshot, causes, turn, work_item, relations, exit_stack)
    except UncertainEffectError as error:
        return await _defer_turn(snapshot, causes, build_uncertain_effect_wait(context, error))
    except TransientError as error:
        with suppress(TransientError):
            await publish_state(snapshot, job_wait=WaitCondition(Reason(ReasonCode.TRANSIENT_ERROR, error=str(error))))
            await snapshot.save_state()
        raise

    await snapshot.refresh_snapshot(should_read_notes=result.verdict is Status.APPROVED)
    if not snapshot.is_open:
        await exit_stack.aclose()  # the checkout is about to be deleted
        return await reconcile_merge_request(snapshot)
    return await _finish_turn(snapshot, causes, turn, flow_input, result)


async def _prepare_turn(snapshot: MergeRequestSnapshot, causes: TurnCauses) -> TurnSnapshot | Reason:
    """Return the snapshot for a new turn, or why it does not run."""
    await causes.validate_new_turn()
    if not causes.causes:
        return Reason(ReasonCode.NOT_RUN, reason=causes.rejection_reason)
    head, target_sha = await snapshot.get_branch_heads()
    turn = build_turn_snapshot(
        snapshot.state,
        snapshot.labels if snapshot.is_managed else replace(snapshot.labels, status=None),
        role=snapshot.context.job.role,
        head=head,
        target_sha=target_sha,
        payloads=causes.payloads,
        cause_keys=await causes.select_first_prompt_keys(),
    )
    if turn.requires_verdict and turn.status in EXAMINED_STATUSES and not turn.patch_id:
        raise NonRetryableError(f"the merge request changes nothing in `{snapshot.merge_request.target_branch}`")
    return turn


async def _resume_turn(snapshot: MergeRequestSnapshot, causes: TurnCauses, turn: TurnSnapshot) -> TurnSnapshot | Reason:
    """Return the `turn` that an earlier attempt started, or why it is obsolete."""
    for sha in (turn.head, turn.target_sha):  # on another host, after a force-push, no branch contains them
        with suppress(GitError):
            await snapshot.context.repo.fetch_commit(sha)
    await causes.validate_resumed_turn(turn)
    if (
        _FLOW_FINISHED_STEP not in snapshot.context.steps
        and turn.turn_key != snapshot.turn_key
        and not causes.note_causes
    ):
        return Reason(ReasonCode.TURN_SUPERSEDED_WHILE_WAITING)
    return turn


async def _check_turn_admission(
    snapshot: MergeRequestSnapshot, turn: TurnSnapshot, relations: WorkItemRelations
) -> WaitCondition | None:
    awaits_pipeline = (
        turn.requires_verdict and turn.status in EXAMINED_STATUSES and snapshot.context.config.test == "pipeline"
    )
    return await check_job_admission(
        snapshot.context,
        spec_id=relations.spec_id,
        head=turn.head,
        open_blockers=relations.open_blockers if turn.requires_verdict else (),
        closed_blockers=relations.closed_blockers if turn.requires_verdict else (),
        awaited_ci_state=snapshot.state.ci_state if awaits_pipeline else None,
    )


async def _defer_turn(snapshot: MergeRequestSnapshot, causes: TurnCauses, wait: WaitCondition) -> Deferred:
    """Park the job. A note explains `wait` if a user must act, or is waiting for the reply to a mention."""
    context, mention = snapshot.context, next(reversed(causes.list_mention_notes()), None)
    if wait.requires_human or mention:
        username = mention.author.username if mention and mention.author else snapshot.state.requester
        await context.effects.post_note(
            await get_wait_note_key(context, wait),
            snapshot.reference,
            format_wait_note(username, f"the {context.job.role}", wait.reason),
            thread_id=mention.discussion_id if mention else None,
        )
    await publish_state(snapshot, job_wait=wait)
    await snapshot.save_state()
    return Deferred.from_wait(wait)


async def _build_flow_input(
    snapshot: MergeRequestSnapshot,
    causes: TurnCauses,
    turn: TurnSnapshot,
    work_item: WorkItem | None,
    relations: WorkItemRelations,
) -> FlowInput:
    context, role = snapshot.context, snapshot.context.job.role
    if (role_definition := (await context.project.refresh_definitions()).roles.get(role)) is None:
        raise NonRetryableError(f"the default branch no longer defines the role {role}")
    causes.begin_delivery(turn)
    deferred_note_ids = {cause.payload.note_id for cause in causes.pending_causes}
    task = await read_turn_task(
        snapshot,
        work_item,
        triggering_note_ids={cause.payload.note_id for cause in causes.note_causes} - deferred_note_ids,
        deferred_note_ids=deferred_note_ids,
        known_work_item_ids=relations.known_work_item_ids,
    )
    return await build_turn_input(
        context.repo,
        snapshot.state,
        turn,
        task,
        role=role,
        default_sha=await context.project.get_default_sha(),
        should_keep_commits=role_definition.should_commit and task.branch != context.project.default_branch,
    )


async def _run_turn_flow(
    snapshot: MergeRequestSnapshot,
    causes: TurnCauses,
    turn: TurnSnapshot,
    work_item: WorkItem | None,
    relations: WorkItemRelations,
    exit_stack: AsyncExitStack,
) -> tuple[FlowInput, FlowResult]:
    """Run the role's flow. Its sandbox stops while the result is applied, and `exit_stack` waits for that."""
    context, role = snapshot.context, snapshot.context.job.role
    flow_input = await _build_flow_input(snapshot, causes, turn, work_item, relations)
    item_flow_name = work_item.flow if work_item and role == work_item.kind.author_role else None
    flow = await load_job_flow(context, item_flow_name or context.job.flow)
    conflicts = await list_conflicts(snapshot) if flow_input.should_keep_commits and turn.requires_verdict else []
    if conflicts:
        instructions = format_conflict_instructions(flow_input.target_branch, conflicts)
        flow_input = replace(flow_input, repair_reason=join_paragraphs(flow_input.repair_reason, instructions))

    async def announce_turn() -> None:
        if _FLOW_FINISHED_STEP not in context.steps:
            await causes.acknowledge_causes(causes.causes)
            await publish_state(snapshot, is_working=True)
            await snapshot.save_state()

    # A task's author must not rewrite the criteria that it is judged by, or choose its reviewer's model.
    protected_path = work_item.path if work_item and role != "scaffolder" else None
    flow_context = await exit_stack.enter_async_context(
        open_flow_context(
            context, flow_input, target_sha=turn.target_sha, spec_id=relations.spec_id, protected_path=protected_path
        )
    )
    if conflicts and not context.steps.count_stages():
        await flow_context.checkout.wait_until_ready()
        await flow_context.checkout.merge_target_branch()
    # The first model request does not wait for the writes to GitLab.
    async with run_in_background(announce_turn()) as (announcement,):
        try:
            result = await run_flow(flow, replace(flow_context, fetch_new_comments=causes.take_next_batch))
        finally:
            flow_context.checkout.close()
        await announcement
    return flow_input, result


async def _finish_turn(
    snapshot: MergeRequestSnapshot, causes: TurnCauses, turn: TurnSnapshot, flow_input: FlowInput, result: FlowResult
) -> JobResult:
    if await stop_if_issue_is_confidential(snapshot):
        await publish_state(snapshot)
        return snapshot.complete_job(Reason(ReasonCode.ISSUE_CONFIDENTIAL))
    if isinstance(result.stop_error, BudgetExceededError):
        if result.head != turn.head:
            with suppress(NotPushedError):  # the checkpoint keeps the commits
                await push_turn_commits(snapshot, turn.head, result.head, is_final=False)
        await apply_external_changes(snapshot)
        return await _defer_turn(snapshot, causes, await record_budget_stop(snapshot.context, result.stop_error))
    if result.stop_error is None:
        await snapshot.context.steps.record_flag(_FLOW_FINISHED_STEP)
    causes.requeue_undelivered_notes(turn)
    return await apply_flow_result(snapshot, turn, flow_input, result, causes.note_causes)


TURN_JOB = JobDefinition(_PAYLOAD_ADAPTER, handle_turn_job, _report_final_failure)
