"""Dispatches a finished pipeline to the merge requests that it concerns, and to healing."""

from collections.abc import Sequence

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, PipelinePayload
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.references import IssuableReference
from kit_core.policy.job_requests import build_healing_requests, build_reconcile_request
from kit_core.store.merge_requests import list_active_merge_requests
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition
from kit_worker.runtime.results import Completed, JobResult


async def handle_pipeline_job(context: JobContext, causes: Sequence[Cause[PipelinePayload]]) -> JobResult:
    project = context.project
    keys_by_sha: dict[str | None, str] = {cause.payload.sha: cause.key for cause in causes}
    keys_by_ref: dict[str | None, str] = {cause.payload.ref: cause.key for cause in causes}

    def find_cause_key(state: MergeRequestState) -> str | None:
        # A merge request with a failed pipeline may be waiting for its target branch to be fixed.
        target_key = keys_by_ref.get(state.target_branch) if state.ci_state == "failed" else None
        return keys_by_sha.get(state.head) or keys_by_ref.get(state.source_branch) or target_key

    async with context.begin_read() as conn:
        rows = await list_active_merge_requests(conn, project.id)
    requests = [
        build_reconcile_request(project.id, IssuableReference("!", row.iid), key)
        for row in rows
        if (key := find_cause_key(row.workflow_state))
    ]
    reason = Reason(ReasonCode.PIPELINE_DISPATCHED, count=len(requests))
    for cause in causes:
        if cause.payload.has_failed and cause.payload.ref == project.default_branch:
            requests += build_healing_requests(project.id, cause.payload.sha, project.config, "pipeline")
    return Completed(reason, successor_jobs=requests)


PIPELINE_JOB = JobDefinition(TypeAdapter(PipelinePayload), handle_pipeline_job)
