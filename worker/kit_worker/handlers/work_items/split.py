"""Splits a merged spec into epics, or a merged epic into tasks. Nothing is opened until all of it is valid.

Splits share one lane, so each sees the ids that the previous one used.
"""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from graphlib import TopologicalSorter

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, CommitPayload, Payload
from kit_core.domain.gitlab import MergeRequest
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind
from kit_core.domain.waits import WaitCondition
from kit_core.domain.work_item import WorkItem, get_work_item_kind
from kit_core.formats.work_item import parse_work_item
from kit_core.messages.notes import format_wait_note, sign_as_role
from kit_core.messages.work_items import format_closing_proposal, format_split_result
from kit_core.policy.job_requests import (
    DEFAULT_BRANCH_LANE,
    SPLIT_FLOWS,
    SYNC_LANE,
    build_reconcile_request,
    build_sync_request,
)
from kit_core.store.db import Connection
from kit_core.store.job_queries import has_active_job
from kit_core.store.key_value import get_value, put_value
from kit_core.store.keys import SPLITS_KEY
from kit_core.store.steps import START_STEP_NAME
from kit_core.text.markers import parse_marker
from kit_sync.apply import sync_branches
from kit_sync.context import SyncContext
from kit_sync.create import WorkItemConflictError, create_work_item
from kit_sync.index import IndexEntry, WorkItemIndex
from kit_worker.handlers.work_items.split_flow import SplitInput, SplitOutput, build_split_input, run_split_flow
from kit_worker.jobs.admission import check_job_admission, get_wait_note_key
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.default_branch import get_baseline_sha, list_predecessor_starts
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.steps import StepKey
from kit_worker.jobs.work_items import build_follow_up_requests, build_sync_context
from kit_worker.runtime.results import Completed, Deferred, Failed, JobResult

_INPUT_STEP = StepKey(START_STEP_NAME, SplitInput)
_OUTPUT_STEP = StepKey("split", SplitOutput)
_SYNC_TIMEOUT_SECONDS = 60
_SYNC_POLL_SECONDS = 0.1


async def find_unsplit_paths(context: JobContext, kind: Kind, baseline_sha: str) -> dict[str, str]:
    """Map the path of each work item of `kind` that has changed since its last split to the commit of that split."""
    repo, split_shas = context.repo, await context.get_value(SPLITS_KEY) or {}
    tree = await repo.list_tree_entries(await context.project.get_default_sha(), SLOPKIT_DIRECTORY)
    last_shas = {path: split_shas.get(path, baseline_sha) for path in tree if get_work_item_kind(path) is kind}
    old_trees = {
        sha: await repo.list_tree_entries(sha, SLOPKIT_DIRECTORY) if await repo.has_commit(sha) else tree
        for sha in set(last_shas.values())
    }
    return {path: sha for path, sha in last_shas.items() if old_trees[sha].get(path) != tree[path]}


async def handle_split_job(context: JobContext, causes: Sequence[Cause[CommitPayload | Payload]]) -> JobResult:
    """Split one changed spec or epic that no earlier job has started. A successor splits the next one."""
    if not all(predecessors := await list_predecessor_starts(context)):
        return Completed(Reason(ReasonCode.COVERED_BY_EARLIER_JOB, activity="split"))
    kind = next(kind for kind, flow in SPLIT_FLOWS.items() if flow == context.job.flow)
    unsplit_paths = await find_unsplit_paths(context, kind, await get_baseline_sha(context, causes))
    for predecessor in map(_INPUT_STEP.parse_value, predecessors):
        unsplit_paths.pop(predecessor.path, None)
    split = context.steps.get_fact(_INPUT_STEP)
    if not split and not unsplit_paths:
        return Completed(Reason(ReasonCode.NOTHING_TO_SPLIT, kind=kind))

    sync_context = await build_sync_context(context)
    await _wait_for_sync(context)
    # This sync gives the parent an issue, on which the result is posted.
    report = await sync_branches(sync_context, [sync_context.default_branch])
    await context.enqueue_jobs(await build_follow_up_requests(context, report))
    confidential_paths = {entry.path for entry in report.index if entry.is_confidential}
    unsplit_paths = {path: sha for path, sha in unsplit_paths.items() if path not in confidential_paths}
    path = split.path if split else min(unsplit_paths, default=None)
    if path is None or path in confidential_paths:
        return Completed(Reason(ReasonCode.SPLIT_CONFIDENTIAL, kind=kind))
    parent = next((entry for entry in report.index if entry.path == path and entry.is_on_default_branch), None)
    diagnostics = report.diagnostics_by_branch.get(sync_context.default_branch)
    if parent is None or (diagnostics and not split):
        reason = Reason(ReasonCode.INVALID_WORK_ITEMS, error=str(diagnostics[0]) if diagnostics else path)
        return await _defer_split(context, parent, WaitCondition(reason))

    if split is None or (output := context.steps.get_fact(_OUTPUT_STEP)) is None:
        spec_id = parent.id if kind is Kind.SPEC else parent.item.parent if parent.item else None
        if wait := await check_job_admission(context, spec_id=spec_id):
            return await _defer_split(context, parent, wait)
        split = split or await context.steps.record_fact(
            _INPUT_STEP, await build_split_input(context, report.index, parent, unsplit_paths[path])
        )
        result = await run_split_flow(context, report.index, parent, split, spec_id)
        if isinstance(result, WaitCondition):
            return await _defer_split(context, parent, result)
        output = await context.steps.record_fact(_OUTPUT_STEP, result)
    changes = [] if output.failure else await _open_children(context, sync_context, report.index, parent, output.files)
    await _post_split_note(
        context,
        parent,
        "result",
        format_split_result(_get_requester(context, parent), changes, output.summary, output.failure),
    )
    return _complete_split(
        context, parent, split, output, len(changes), has_more_work=bool(unsplit_paths.keys() - {path})
    )


def _complete_split(
    context: JobContext,
    parent: IndexEntry,
    split: SplitInput,
    output: SplitOutput,
    change_count: int,
    *,
    has_more_work: bool,
) -> Completed:
    """Record the commit at which `parent` was split, and request a successor if more work items may have changed."""
    job, project = context.job, context.project
    requests = [build_sync_request(project.id, project.default_branch, f"split:{job.id}")]  # updates the parent's issue
    if has_more_work or split.default_sha != project.default_sha:
        requests.append(job.build_successor([Cause(f"after:{job.id}")]))

    async def record_split(conn: Connection) -> None:
        # Also after a failure, or every later merge would pay for the same failure again.
        split_shas = await get_value(conn, project.id, SPLITS_KEY) or {}
        await put_value(conn, project.id, SPLITS_KEY, split_shas | {split.path: split.default_sha})

    if output.failure:
        return Failed(Reason.from_text(output.failure.partition("\n")[0]), None, requests, record_split)
    return Completed(
        Reason(ReasonCode.SPLIT_FINISHED, work_item_id=parent.id, count=change_count), None, requests, record_split
    )


async def _wait_for_sync(context: JobContext) -> None:
    """Wait for the sync that the same merge started, since two concurrent syncs would each open the parent's issue."""
    for _ in range(round(_SYNC_TIMEOUT_SECONDS / _SYNC_POLL_SECONDS)):
        async with context.begin_read() as conn:
            if not await has_active_job(conn, context.project.id, (DEFAULT_BRANCH_LANE, SYNC_LANE)):
                return
        await asyncio.sleep(_SYNC_POLL_SECONDS)


def _get_requester(context: JobContext, parent: IndexEntry) -> str | None:
    """Return the user for whom the merge request of `parent` was opened, else its author unless that is the bot."""
    if (merge_request := parent.merge_request) is None:
        return None
    author = merge_request.author
    author_name = author.username if author and author.id not in context.own_account_ids else None
    return parse_marker(merge_request.description).get("for") or author_name


async def _post_split_note(
    context: JobContext, entry: IndexEntry, key: str, text: str, preferred: MergeRequest | None = None
) -> None:
    """Post `text` on `preferred`, else on the issue or the merge request of `entry`."""
    if issuable := preferred or entry.issue or entry.merge_request:
        await context.effects.post_note(key, issuable.reference, sign_as_role(context.job.role, text))
    else:  # issues are disabled, and the file was pushed to the default branch without a merge request
        sha, comment = await context.project.get_default_sha(), sign_as_role(context.job.role, f"`{entry.id}`: {text}")
        await context.effects.apply_once(key, lambda: context.gitlab.comment_on_commit(sha, comment))


async def _defer_split(context: JobContext, parent: IndexEntry | None, wait: WaitCondition) -> Deferred:
    if parent and wait.until is None:
        text = format_wait_note(_get_requester(context, parent), "the split", wait.reason)
        await _post_split_note(context, parent, await get_wait_note_key(context, wait), text)
    return Deferred.from_wait(wait)


async def _open_children(
    context: JobContext,
    sync_context: SyncContext,
    index: WorkItemIndex,
    parent: IndexEntry,
    files: Mapping[str, str | None],
) -> list[str]:
    """Open or update a work item for each of `files`, blockers first. Returns a line for each change."""
    contents = {path: text.encode() for path, text in files.items() if text is not None}
    items = {item.id: item for item in (parse_work_item(path, data) for path, data in contents.items())}
    requester = _get_requester(context, parent)
    marker = {"by": "agent"} | ({"for": requester} if requester else {})
    changes = []

    async def open_child(item: WorkItem) -> None:
        try:
            entry, _ = await create_work_item(
                sync_context, {item.path: contents[item.path]}, marker=marker, should_update=True, known_ids=items
            )
        except WorkItemConflictError as error:
            changes.append(f"`{item.id}` was left as it is: {error}")
            return
        if merge_request := entry.open_merge_request:
            changes.append(f"{merge_request.reference} `{item.id}`")
            key = f"split:{context.job.id}"
            await context.enqueue_jobs(
                [build_reconcile_request(context.project.id, merge_request.reference, key, should_fetch=True)]
            )

    for item_id in TopologicalSorter({item.id: item.blocked_by for item in items.values()}).static_order():
        if item_id in items:
            await context.effects.apply_change(f"open.{item_id}", partial(open_child, items[item_id]))
    for child in index.list_children(parent):
        if files.get(child.path, "") is None:
            changes.append(f"`{child.id}` is proposed for closing")
            text = format_closing_proposal(requester, parent.id, child.kind)
            await _post_split_note(context, child, f"close.{child.id}", text, preferred=child.open_merge_request)
    return changes


SPLIT_JOB = JobDefinition(TypeAdapter[CommitPayload | Payload](CommitPayload | Payload), handle_split_job)
