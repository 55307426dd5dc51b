"""Runs the tests again on an approved merge request that has no result for its head, as after a rebase."""

from collections.abc import Sequence

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, Payload
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Status
from kit_core.domain.waits import WaitCondition
from kit_core.messages.notes import format_wait_note
from kit_core.store.steps import START_STEP_NAME
from kit_worker.agent.interface import BudgetExceededError
from kit_worker.flows.engine import run_flow
from kit_worker.flows.models import FlowInput, FlowResult
from kit_worker.jobs.admission import check_job_admission, get_wait_note_key, record_budget_stop
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition, post_failure_note
from kit_worker.jobs.flow_runner import load_job_flow, open_flow_context
from kit_worker.jobs.steps import StepKey
from kit_worker.merge_requests.reconciler import apply_external_changes, publish_state, reconcile_merge_request
from kit_worker.merge_requests.repair import request_repair
from kit_worker.merge_requests.results import record_check_result
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot
from kit_worker.runtime.results import Deferred, JobResult

_HEAD_STEP = StepKey(START_STEP_NAME, str)
_BASIS_STEP = StepKey("check-basis", str)  # the configuration under which the recorded stages ran


async def handle_check_job(context: JobContext, _causes: Sequence[Cause]) -> JobResult:
    snapshot, steps = await MergeRequestSnapshot.load_snapshot(context, should_fetch=True), context.steps
    if not snapshot.is_open:
        return await reconcile_merge_request(snapshot)
    await apply_external_changes(snapshot)
    head, target_sha = await snapshot.get_branch_heads()
    is_needed = snapshot.labels.status is Status.APPROVED and not snapshot.state.has_passed_check
    if not is_needed or steps.get_fact(_HEAD_STEP) not in (None, head):
        await publish_state(snapshot)
        return snapshot.complete_job(Reason(ReasonCode.NOTHING_TO_CHECK))
    if wait := await check_job_admission(context, should_apply_hours=False):
        return await _defer_check(snapshot, wait)
    check_basis = await steps.record_fact(_BASIS_STEP, steps.get_fact(_BASIS_STEP) or snapshot.state.check_basis or "")
    await steps.record_fact(_HEAD_STEP, head)

    result = await _run_check_flow(snapshot, head, target_sha)
    record_check_result(snapshot, result.last_check, check_basis)
    await snapshot.refresh_snapshot(should_read_notes=True)
    if not snapshot.is_open:
        return await reconcile_merge_request(snapshot)
    await apply_external_changes(snapshot)
    if isinstance(result.stop_error, BudgetExceededError):
        wait = await record_budget_stop(context, result.stop_error)
        text = format_wait_note(snapshot.state.requester, "the test run", wait.reason)
        await context.effects.post_note(await get_wait_note_key(context, wait), snapshot.reference, text)
        return await _defer_check(snapshot, wait)

    failure = f"The tests did not finish. {result.stop_error}" if result.stop_error else result.failure
    is_current = (snapshot.state.head, snapshot.state.check_basis) == (head, check_basis)
    if failure and is_current and snapshot.labels.status is Status.APPROVED:
        await request_repair(snapshot, failure)
    await publish_state(snapshot)
    problem = failure.partition("\n")[0] or "; ".join(result.unverified_reasons)
    return snapshot.complete_job(Reason.from_text(problem) if problem else Reason(ReasonCode.TESTS_PASSED))


async def _run_check_flow(snapshot: MergeRequestSnapshot, head: str, target_sha: str) -> FlowResult:
    context, merge_request = snapshot.context, snapshot.merge_request
    flow_input = FlowInput(
        role="",
        title=merge_request.title,
        task="",
        branch=merge_request.source_branch,
        target_branch=merge_request.target_branch,
        base=await context.repo.find_merge_base(target_sha, head) or target_sha,
        head=head,
        requires_verdict=True,
    )
    flow = await load_job_flow(context, "check")
    async with open_flow_context(context, flow_input, target_sha=target_sha) as flow_context:
        return await run_flow(flow, flow_context)


async def _defer_check(snapshot: MergeRequestSnapshot, wait: WaitCondition) -> Deferred:
    await publish_state(snapshot, job_wait=wait)
    return Deferred.from_wait(wait, on_commit=snapshot.write_row)


CHECK_JOB = JobDefinition(TypeAdapter(Payload), handle_check_job, post_failure_note)
