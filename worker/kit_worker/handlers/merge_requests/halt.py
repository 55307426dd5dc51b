"""Cancels the jobs of a merge request that has ended, or whose issue has become confidential."""

from collections.abc import Sequence

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, HaltPayload
from kit_core.domain.jobs import JobScope
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.policy.job_requests import build_reconcile_request
from kit_core.store.job_control import cancel_jobs
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition
from kit_worker.runtime.results import Completed, JobResult


async def handle_halt_job(context: JobContext, causes: Sequence[Cause[HaltPayload]]) -> JobResult:
    reference = context.issuable
    state = (await context.gitlab.get_merge_request(reference.iid)).state
    if state != "opened":
        reason = Reason(ReasonCode.MERGE_REQUEST_STATE, state=state)
    elif any(cause.payload.confidential_issue_iid for cause in causes):
        reason = Reason(ReasonCode.ISSUE_CONFIDENTIAL)
    else:
        return Completed(Reason(ReasonCode.REOPENED))
    async with context.begin_write() as conn:
        await cancel_jobs(conn, JobScope(project_id=context.project.id, lane=str(reference)), reason, context.now)
    return Completed(
        reason, successor_jobs=[build_reconcile_request(context.project.id, reference, f"halt:{context.job.id}")]
    )


HALT_JOB = JobDefinition(TypeAdapter(HaltPayload), handle_halt_job, report_final_failure=None)
