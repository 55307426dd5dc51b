"""Responds to a broken default branch once, with a bounded fix or an issue.

A job with no role detects the breakage. Its successor, with the planner's role, detects it again and triages it.
"""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel, TypeAdapter

from kit_core.domain.causes import Cause, CommitPayload
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind, Status
from kit_core.domain.waits import WaitCondition
from kit_core.domain.work_item import WorkItem
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.messages.automation import format_breakage_issue, format_fix_task
from kit_core.messages.reasons import format_reason
from kit_core.policy.healing import (
    ALREADY_FIXED,
    HEALING_TASK_DIRECTORY,
    TEST_CHECK_NAME,
    Breakage,
    HealingState,
    Triage,
    build_bound_marker,
    build_breakage_topic,
    get_fix_refusal,
    parse_triage,
)
from kit_core.store.job_queries import find_parked_lane
from kit_core.store.keys import HEALING_KEY
from kit_core.store.steps import START_STEP_NAME
from kit_core.text.markdown import format_code, format_code_block, format_code_list, join_paragraphs, truncate_middle
from kit_core.text.redaction import redact_credentials
from kit_sync.create import WorkItemConflictError
from kit_worker.agent.interface import TimeBudgetExceededError
from kit_worker.flows.models import FlowResult
from kit_worker.handlers.automation.breakage import BreakageDetector
from kit_worker.jobs.admission import OUT_OF_TIME_STEP, check_job_admission, record_budget_stop
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.default_branch import build_default_branch_input, run_default_branch_flow
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.escalation import defer_with_issue, open_escalation_issue
from kit_worker.jobs.steps import StepKey
from kit_worker.jobs.work_items import open_task
from kit_worker.runtime.results import Completed, Deferred, JobResult

MAX_LOG_EXCERPT_LENGTH = 6000
MAX_DIAGNOSIS_LENGTH = 8000
MAX_HEALING_TITLE_LENGTH = 200
_TRIAGE_FLOW = "triage"


class TriageInput(BaseModel):
    head: str
    breakage: Breakage


_INPUT_STEP = StepKey(START_STEP_NAME, TriageInput)
_ANSWER_STEP = StepKey("answer", str)


async def handle_healing_job(context: JobContext, causes: Sequence[Cause[CommitPayload]]) -> JobResult:
    steps, state = context.steps, await context.get_value(HEALING_KEY) or HealingState()
    if (context.job.role or OUT_OF_TIME_STEP in steps) and _ANSWER_STEP not in steps:
        wait = await check_job_admission(context)
        if wait and (wait.until or not steps.has_started):  # a started triage that needs a user is escalated
            return Deferred.from_wait(wait)
    if triage_input := steps.get_fact(_INPUT_STEP):
        return await _triage_breakage(context, state, triage_input)
    try:
        assessment = await BreakageDetector(context, state).assess_default_branch(
            [cause.payload.sha for cause in reversed(causes)]
        )
    except TimeBudgetExceededError as error:
        return await defer_with_issue(context, await record_budget_stop(context, error))
    if isinstance(assessment, Reason):
        return Completed(assessment)
    triage_input = TriageInput(head=await context.project.get_default_sha(), breakage=assessment.breakage)
    if assessment.triage_refusal:
        return await _escalate_breakage(context, state, triage_input, assessment.triage_refusal)
    if not context.job.role:
        return await _request_triage(context, assessment.breakage, causes)
    return await _triage_breakage(context, state, await steps.record_fact(_INPUT_STEP, triage_input))


async def _request_triage(context: JobContext, breakage: Breakage, causes: Sequence[Cause[CommitPayload]]) -> Completed:
    """Complete the detection with a successor that triages `breakage`, unless a triage is parked already."""
    async with context.begin_read() as conn:
        if await find_parked_lane(conn, context.project.id, _TRIAGE_FLOW):
            return Completed(Reason(ReasonCode.COVERED_BY_EARLIER_JOB, activity="triage"))
    request = replace(context.job.build_successor(causes), role="planner", flow=_TRIAGE_FLOW)
    return Completed(
        Reason(ReasonCode.BREAKAGE_FOUND, checks=", ".join(breakage.logs), sha=breakage.sha), successor_jobs=[request]
    )


async def _triage_breakage(context: JobContext, state: HealingState, triage_input: TriageInput) -> JobResult:
    """Have the planner classify the breakage, and open a fix if its answer allows one, else an issue."""
    if (answer := context.steps.get_fact(_ANSWER_STEP)) is None:
        result = await _run_triage_flow(context, state, triage_input)
        if isinstance(result, WaitCondition) and result.until:
            return Deferred.from_wait(result)
        if isinstance(result, WaitCondition) or result.failure:
            detail = (
                Reason(ReasonCode.WOULD_NEED, reason=result.reason)
                if isinstance(result, WaitCondition)
                else result.failure
            )
            return await _escalate_breakage(
                context, state, triage_input, Reason(ReasonCode.TRIAGE_UNFINISHED, reason=detail)
            )
        answer = await context.steps.record_fact(_ANSWER_STEP, result.text)
    if (triage := parse_triage(answer)) is None:
        return await _escalate_breakage(context, state, triage_input, Reason(ReasonCode.TRIAGE_WITHOUT_KIND), answer)
    if triage.kind == ALREADY_FIXED and triage_input.head != triage_input.breakage.sha:
        return Completed(Reason(ReasonCode.ALREADY_FIXED))  # if not, that commit's own pipeline reports it
    if (refusal := get_fix_refusal(triage, context.config.healing)) is None:
        try:
            return await _open_fix(context, state, triage_input, triage)
        except (InvalidFilesError, WorkItemConflictError) as error:
            refusal = Reason(ReasonCode.FIX_NOT_OPENED, error=str(error))
    return await _escalate_breakage(context, state, triage_input, refusal, triage.diagnosis)


async def _run_triage_flow(
    context: JobContext, state: HealingState, triage_input: TriageInput
) -> FlowResult | WaitCondition:
    """Run the triage flow. It counts toward the daily limit once per job, however many attempts it takes."""
    job, limits, head, breakage = context.job, context.config.healing, triage_input.head, triage_input.breakage
    if job.started_at not in state.triage_times:
        state.triage_times = [*state.list_recent_triages(context.now), job.started_at]
        await context.put_value(HEALING_KEY, state)
    task = join_paragraphs(
        f"The kinds that get a fix here: {format_code_list(limits.kinds, 100) or 'none'}. "
        f"A fix may change {limits.max_files} files and {limits.max_lines} lines, added and removed together.",
        f"The branch has moved since. If the cause is gone, the kind is `{ALREADY_FIXED}`."
        if head != breakage.sha
        else None,
        _format_evidence(context, breakage, should_include_ci_logs=True),
    )
    flow_input = await build_default_branch_input(context, head, title="Triage a failure", task=task)
    return await run_default_branch_flow(context, flow_input, session_scope=str(job.id))


def _build_excerpt(context: JobContext, text: str, max_length: int) -> str:
    """Redact `text`, then truncate it to `max_length`: a truncated credential would not be detected later."""
    return truncate_middle(redact_credentials(text, context.secrets), max_length)


def _format_evidence(context: JobContext, breakage: Breakage, *, should_include_ci_logs: bool = False) -> str:
    """Describe `breakage`. A project may show its CI logs to fewer users than its issues, so those get only a link."""
    commit_link = f"[{breakage.sha[:12]}]({context.project.metadata.web_url}/-/commit/{breakage.sha}/pipelines)"
    logs = (
        f"{format_code(name)}:\n\n{format_code_block(_build_excerpt(context, log, MAX_LOG_EXCERPT_LENGTH))}"
        for name, log in breakage.logs.items()
        if log and (should_include_ci_logs or name == TEST_CHECK_NAME)
    )
    branch = format_code(context.project.default_branch)
    return join_paragraphs(f"On {branch}, {format_code_list(breakage.logs)} failed at {commit_link}.", *logs)


async def _open_fix(context: JobContext, state: HealingState, triage_input: TriageInput, triage: Triage) -> Completed:
    breakage, task_id = triage_input.breakage, f"heal-{triage_input.head[:8]}-{context.job.id}"
    diagnosis = _build_excerpt(context, triage.diagnosis, MAX_DIAGNOSIS_LENGTH)
    body = format_fix_task(
        triage, breakage.logs, diagnosis, _format_evidence(context, breakage), context.config.healing.max_lines
    )
    title = " ".join(triage.title.split()) or f"Fix {', '.join(breakage.logs)}"[:MAX_HEALING_TITLE_LENGTH]
    task = WorkItem(Kind.TASK, task_id, f"{HEALING_TASK_DIRECTORY}/{task_id}/TASK.md", title, body, risk="low")
    fix = await open_task(context, task, Status.PLANNING, build_bound_marker(triage.files))
    await _record_handled(context, state, triage_input, fix.iid if fix else None)
    reason = Reason(ReasonCode.FIX_OPENED, kind=triage.kind, reference=fix.reference if fix else task_id)
    return Completed(reason, {"merge_request": fix and fix.iid})


async def _escalate_breakage(
    context: JobContext, state: HealingState, triage_input: TriageInput, reason: Reason, diagnosis: str = ""
) -> Completed:
    breakage = triage_input.breakage
    title = f"{context.project.default_branch} is broken: {', '.join(breakage.logs)}"[:MAX_HEALING_TITLE_LENGTH]
    description = format_breakage_issue(
        reason, _build_excerpt(context, diagnosis, MAX_DIAGNOSIS_LENGTH), _format_evidence(context, breakage)
    )
    await open_escalation_issue(context, build_breakage_topic(breakage.logs), title, description)
    await _record_handled(context, state, triage_input, None)
    return Completed(Reason(ReasonCode.ESCALATED, reason=format_reason(reason).partition("\n")[0]))


async def _record_handled(
    context: JobContext, state: HealingState, triage_input: TriageInput, fix_iid: int | None
) -> None:
    state.handled_sha, state.failed_checks, state.fix_iid = triage_input.head, list(triage_input.breakage.logs), fix_iid
    await context.put_value(HEALING_KEY, state)


HEALING_JOB = JobDefinition(TypeAdapter(CommitPayload), handle_healing_job)
