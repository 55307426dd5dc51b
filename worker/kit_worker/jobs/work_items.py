"""Connects jobs to `kit_sync`: opens tasks, and stores the work items that the console shows."""

from kit_core.domain.gitlab import MergeRequest
from kit_core.domain.jobs import JobRequest
from kit_core.domain.status import Status
from kit_core.domain.work_item import WorkItem
from kit_core.formats.work_item import render_work_item
from kit_core.policy.job_requests import build_reconcile_request
from kit_core.store.db import Connection
from kit_core.store.key_value import put_value
from kit_core.store.keys import WORK_ITEMS_KEY
from kit_core.store.merge_requests import list_active_merge_requests
from kit_core.text.markers import Marker
from kit_core.text.redaction import redact_credentials, redact_json
from kit_sync.apply import SyncReport
from kit_sync.context import SyncContext
from kit_sync.create import create_work_item
from kit_sync.index import IndexEntry, WorkItemIndex
from kit_worker.jobs.context import JobContext


async def build_sync_context(context: JobContext) -> SyncContext:
    """Return the context with the last valid configuration, so that an error in `config.ts` renames no branch."""
    await context.project.try_refresh_definitions()
    return SyncContext(context.dependencies.gitlab, context.project.metadata, context.repo, context.config)


async def build_follow_up_requests(context: JobContext, report: SyncReport) -> list[JobRequest]:
    """Return a reconciliation for each merge request that a sync opened, since the bot's webhooks start no work.

    It includes those that an earlier attempt opened before it crashed.
    """
    async with context.begin_read() as conn:
        active_iids = {row.iid for row in await list_active_merge_requests(conn, context.project.id)}
    open_merge_requests = filter(None, (entry.open_merge_request for entry in report.index))
    references = {merge_request.reference for merge_request in report.opened_merge_requests}
    references |= {
        merge_request.reference for merge_request in open_merge_requests if merge_request.iid not in active_iids
    }
    return [build_reconcile_request(context.project.id, reference, "synced") for reference in references]


async def save_work_item_summaries(conn: Connection, context: JobContext, index: WorkItemIndex) -> None:
    """Store a summary of each work item for the console, which has no GitLab token."""
    summaries = [
        {
            "id": entry.id,
            "kind": entry.kind.value,
            "title": redact_credentials(_get_public_title(entry), context.secrets),
            "path": entry.path,
            "parent": entry.item.parent if entry.item else None,
            "blocked_by": list(entry.item.blocked_by if entry.item else ()),
            "state": entry.state,
            "done": index.is_done(entry),
            "issue": entry.issue.iid if entry.issue else None,
            "confidential": entry.is_confidential,
            "merge_request": latest.iid if (latest := entry.open_merge_request or entry.merge_request) else None,
        }
        for entry in index
    ]
    await put_value(conn, context.project.id, WORK_ITEMS_KEY, redact_json(summaries, context.secrets))


def _get_public_title(entry: IndexEntry) -> str:
    """The file's title is also that of its issue, so neither is shown if the issue is confidential."""
    if entry.is_confidential:
        return "(confidential)"
    source = entry.item or entry.issue
    return source.title if source else entry.id


async def open_task(
    context: JobContext, task: WorkItem, status: Status, marker: Marker | None = None
) -> MergeRequest | None:
    """Commit `task`, and return its merge request, which an earlier attempt may have opened.

    Raises InvalidFilesError or WorkItemConflictError before it writes.
    """
    files, sync_context = {task.path: render_work_item(task).encode()}, await build_sync_context(context)
    async with context.effects.record_effect(f"open.{task.id}"):
        entry, report = await create_work_item(
            sync_context, files, status=status, marker={"by": "agent", **(marker or {})}
        )
    await context.enqueue_jobs(await build_follow_up_requests(context, report))
    async with context.begin_write() as conn:
        await save_work_item_summaries(conn, context, report.index)
    return entry.open_merge_request or entry.merge_request
