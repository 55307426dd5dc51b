"""Exports a work item's comments to its `notes.md`.

It commits to a merge request's branch only from that merge request's lane, where no agent can be running.
"""

from collections.abc import Sequence

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, Payload, WorkItemPayload, filter_causes
from kit_core.domain.gitlab import Issue
from kit_core.domain.jobs import JobKind, JobRequest
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.errors import TransientError
from kit_core.git import PushRejectedError, StaleRefError
from kit_core.policy.job_requests import build_reconcile_request, build_sync_request
from kit_core.store.keys import WORK_ITEMS_KEY
from kit_core.text.markers import parse_marker
from kit_sync.comment_export import commit_notes
from kit_sync.index import IndexEntry
from kit_sync.loader import load_work_item_index
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.work_items import build_sync_context, save_work_item_summaries
from kit_worker.runtime.results import Completed, Failed, JobResult


async def handle_notes_job(context: JobContext, causes: Sequence[Cause[WorkItemPayload | Payload]]) -> JobResult:
    reference, gitlab, job = context.issuable, context.gitlab, context.job
    forwarded_ids = {cause.payload.work_item_id for cause in filter_causes(causes, WorkItemPayload)}
    issuable = await (gitlab.get_merge_request if reference.is_merge_request else gitlab.get_issue)(reference.iid)
    if isinstance(issuable, Issue):
        await _apply_confidentiality_change(context, issuable)
    no_work_item = Reason(ReasonCode.NOT_A_WORK_ITEM, reference=reference)
    if not forwarded_ids and "item" not in parse_marker(issuable.description):
        return Completed(no_work_item)
    sync_context = await build_sync_context(context)
    if sync_context.config.notes == "off":
        return Completed(Reason(ReasonCode.NOTES_DISABLED))

    def is_affected(entry: IndexEntry) -> bool:
        return entry.id in forwarded_ids or any(
            linked and linked.reference == reference for linked in (entry.issue, *entry.merge_requests)
        )

    reasons: list[Reason] = []
    requests: list[JobRequest] = []
    index = await load_work_item_index(sync_context)
    for item_id in [entry.id for entry in index if is_affected(entry)]:
        if reasons:  # the previous export may have moved a branch
            index = await load_work_item_index(sync_context)
        if (entry := index.get_entry(item_id)) is None:
            continue
        merge_request = entry.open_merge_request
        if merge_request and merge_request.reference != reference:
            cause = Cause(f"job:{job.id}:{entry.id}", WorkItemPayload(work_item_id=entry.id))
            requests.append(JobRequest(job.project_id, JobKind.NOTES, str(merge_request.reference), (cause,)))
            reasons.append(Reason(ReasonCode.NOTES_FORWARDED, reference=merge_request.reference))
            continue
        async with context.begin_write():
            pass  # a worker that has lost the job stops here
        try:
            export = await commit_notes(sync_context, index, entry, context.dependencies.settings.min_access)
        except StaleRefError as error:
            raise TransientError(str(error), retry_after=1) from None
        except PushRejectedError as error:
            return Failed(Reason.from_text(error), successor_jobs=requests)
        reasons.append(Reason.from_text(export.message))
        # The bot's own push starts no work by webhook, and the gate must move to the new head.
        if merge_request and (head := export.head or (merge_request.sha if job.attempt > 1 else None)):
            requests.append(build_reconcile_request(job.project_id, reference, f"notes:{head}"))
    return Completed(Reason.combine_all(reasons or [no_work_item]), successor_jobs=requests)


async def _apply_confidentiality_change(context: JobContext, issue: Issue) -> None:
    """Update the console's work items if `issue.confidential` has changed, and resume the sync if it is now false."""
    summaries = await context.get_value(WORK_ITEMS_KEY) or []
    if not any(
        item["issue"] == issue.iid and item.get("confidential", False) != issue.confidential for item in summaries
    ):
        return
    sync_context = await build_sync_context(context)
    index = await load_work_item_index(sync_context)
    if not issue.confidential:
        branches = {
            entry.branch or sync_context.default_branch
            for entry in index
            if entry.issue and entry.issue.iid == issue.iid
        }
        await context.enqueue_jobs(
            [build_sync_request(context.project.id, branch, f"visible:{context.job.id}") for branch in branches]
        )
    async with context.begin_write() as conn:
        await save_work_item_summaries(conn, context, index)


NOTES_JOB = JobDefinition(
    TypeAdapter[WorkItemPayload | Payload](WorkItemPayload | Payload), handle_notes_job, report_final_failure=None
)
