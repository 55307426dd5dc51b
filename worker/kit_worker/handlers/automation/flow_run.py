"""Runs a flow that a user or a watch started. Its commits become a merge request, also if it fails."""

import json
from collections.abc import Sequence
from dataclasses import replace

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, FlowRunPayload
from kit_core.domain.diagnostics import format_unknown_name
from kit_core.domain.flow import Flow
from kit_core.domain.gitlab import MergeRequest
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind, Status
from kit_core.domain.waits import WaitCondition
from kit_core.messages.automation import format_run_description, format_run_failure_issue
from kit_core.store.steps import START_STEP_NAME
from kit_core.text.markdown import truncate_middle
from kit_core.text.redaction import redact_credentials, redact_json
from kit_worker.agent.interface import TimeBudgetExceededError
from kit_worker.agent.tools.project_tools import find_schema_violation
from kit_worker.flows.models import FlowInput, FlowResult
from kit_worker.flows.preflight import has_program_stages, list_model_problems, list_program_problems
from kit_worker.flows.time_budget import carry_over_time, charge_elapsed_time, enforce_deadline
from kit_worker.jobs.admission import check_job_admission, record_budget_stop
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.default_branch import build_default_branch_input, open_command_context, run_default_branch_flow
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.escalation import defer_with_issue, open_escalation_issue
from kit_worker.jobs.flow_runner import load_job_flow
from kit_worker.jobs.publishing import create_draft_merge_request
from kit_worker.jobs.steps import StepKey
from kit_worker.runtime.results import Completed, Failed, JobResult

MAX_INPUT_EXCERPT_LENGTH = 4000
MAX_RUN_TITLE_LENGTH = 200
_HEAD_STEP = StepKey(START_STEP_NAME, str)


async def handle_flow_run_job(context: JobContext, causes: Sequence[Cause[FlowRunPayload]]) -> JobResult:
    job, payload = context.job, causes[0].payload
    if wait := await check_job_admission(context):
        return await defer_with_issue(context, wait, payload.username)
    flows = (await context.project.refresh_definitions()).flows
    if not job.definition and job.flow not in flows:
        return await _complete_run(context, payload, format_unknown_name("flow", job.flow, flows))
    flow = await load_job_flow(context, job.flow)
    if (head := context.steps.get_fact(_HEAD_STEP)) is None:
        try:
            problems = await _list_preflight_problems(context, flow, payload)
        except TimeBudgetExceededError as error:
            return await defer_with_issue(context, await record_budget_stop(context, error), payload.username)
        if problems:
            return await _complete_run(context, payload, "\n".join(problems))
        head = await context.steps.record_fact(_HEAD_STEP, await context.project.get_default_sha())

    task = flow.description or f"Carry out the flow `{job.flow}`."
    flow_input = await build_default_branch_input(context, head, title=job.flow, task=task)
    flow_input = replace(flow_input, input=payload.input, should_keep_commits=True, should_always_test=True)
    result = await run_default_branch_flow(context, flow_input, session_scope="")
    if isinstance(result, WaitCondition):
        return await defer_with_issue(context, result, payload.username)
    has_commits = bool(await context.repo.list_changes(head, result.head))
    merge_request = await _open_run_merge_request(context, payload, flow_input, result) if has_commits else None
    failure = result.failure or (
        f"Every stage was skipped: {'; '.join(result.unverified_reasons)}." if result.is_skipped else ""
    )
    output = None if result.output == payload.input else result.output  # a flow with no tool passes its input through
    return await _complete_run(
        context, payload, failure, merge_request, result.unverified_reasons, output=output, text=result.text
    )


async def _list_preflight_problems(context: JobContext, flow: Flow, payload: FlowRunPayload) -> list[str]:
    """Return why `flow` cannot run: an invalid input, a missing API key or a missing program."""
    job, config = context.job, context.config
    if violation := find_schema_violation(payload.input, flow.input or {}):
        return [f"The input of the flow {job.flow} does not fit its schema at {violation}"]
    problems = await list_model_problems(flow, config, job.role, context.dependencies.default_model)
    if has_program_stages(flow, config):
        async with open_command_context(context, await context.project.get_default_sha()) as flow_context:
            async with carry_over_time(flow_context), enforce_deadline(flow_context.usage_limiter):
                problems += await list_program_problems(flow, config, flow_context.checkout)
            if not problems:
                await charge_elapsed_time(flow_context)
    return problems


async def _open_run_merge_request(
    context: JobContext, payload: FlowRunPayload, flow_input: FlowInput, result: FlowResult
) -> MergeRequest:
    """Open a merge request for review or, after a failure, as a proposal, on which nothing more is spent."""
    job = context.job
    input_json = redact_credentials(json.dumps(payload.input, indent=2, ensure_ascii=False), context.secrets)
    commits = await context.repo.list_commits(flow_input.head, result.head)
    return await create_draft_merge_request(
        context,
        result.head,
        f"{context.config.branch_prefix}run-{job.id}-{result.head[:8]}",
        title=f"{job.flow}: {commits[0].subject}"[:MAX_RUN_TITLE_LENGTH],
        description=format_run_description(
            job,
            payload,
            task=flow_input.task,
            summary=result.text,
            failure=result.failure,
            unverified_reasons=result.unverified_reasons,
            input_json=truncate_middle(input_json, MAX_INPUT_EXCERPT_LENGTH),
        ),
        kind=Kind.TASK,
        status=Status.PROPOSED if result.failure else Status.REVIEW,
    )


async def _complete_run(
    context: JobContext,
    payload: FlowRunPayload,
    failure: str,
    merge_request: MergeRequest | None = None,
    unverified_reasons: Sequence[str] = (),
    **result_fields: object,
) -> Completed:
    """Delete the checkout and return the job's result, which is `Failed` unless `failure` is empty."""
    job = context.job
    if failure and payload.watch_id and not merge_request:  # no user is at a terminal to see it
        description = format_run_failure_issue(payload.watch_id, job.id, failure)
        await open_escalation_issue(context, f"failed:{job.flow}", f"A run of `{job.flow}` failed", description)
    await context.delete_checkout()
    result_fields |= {
        "merge_request": merge_request and merge_request.iid,
        "url": merge_request and merge_request.web_url,
        "unverified": list(unverified_reasons),
    }
    result = redact_json(result_fields, context.secrets)
    if failure:
        return Failed(Reason.from_text(failure), result)
    opened = Reason(ReasonCode.OPENED, reference=merge_request.reference) if merge_request else None
    if unverified_reasons:
        return Completed(
            Reason(ReasonCode.FLOW_UNVERIFIED, outcome=opened or "finished", clauses="; ".join(unverified_reasons)),
            result,
        )
    return Completed(opened or Reason(ReasonCode.FLOW_PASSED), result)


FLOW_RUN_JOB = JobDefinition(TypeAdapter(FlowRunPayload), handle_flow_run_job)
