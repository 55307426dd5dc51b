"""Reads a merge request again, and applies what its state requires."""

from collections.abc import Sequence

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, ReconcilePayload
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition
from kit_worker.merge_requests.reconciler import reconcile_merge_request
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot
from kit_worker.runtime.results import JobResult


async def handle_reconcile_job(context: JobContext, causes: Sequence[Cause[ReconcilePayload]]) -> JobResult:
    should_fetch = any(cause.payload.should_fetch for cause in causes)
    return await reconcile_merge_request(await MergeRequestSnapshot.load_snapshot(context, should_fetch=should_fetch))


RECONCILE_JOB = JobDefinition(TypeAdapter(ReconcilePayload), handle_reconcile_job, report_final_failure=None)
