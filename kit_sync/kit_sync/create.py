"""Creates a work item's branch, issue and merge request. A repeated call creates no duplicates."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import replace

from kit_core.domain.status import Kind, Status
from kit_core.domain.work_item import MAX_WORK_ITEM_TITLE_LENGTH, WorkItem, get_work_item_kind
from kit_core.errors import KitError
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.formats.work_item import parse_work_item, render_work_item
from kit_core.text.markers import Marker
from kit_core.text.redaction import has_credential, redact_credentials
from kit_sync.apply import SyncApplier, SyncReport, list_branch_diagnostics
from kit_sync.context import SyncContext
from kit_sync.index import IndexEntry, WorkItemIndex
from kit_sync.loader import build_work_item_index, load_work_item_index, read_branch_tips, read_trailer_options
from kit_sync.plan import INITIAL_STATUSES
from kit_sync.trees import append_item_trailer


class WorkItemConflictError(KitError):
    """The id or the branch is used by other work, or the item can no longer be changed."""


def redact_item(item: WorkItem, secrets: Collection[str]) -> WorkItem:
    """Return `item` without credentials in its title and body, and with the title truncated to its maximum length."""
    title = redact_credentials(item.title, secrets)[:MAX_WORK_ITEM_TITLE_LENGTH]
    return replace(item, title=title, body=redact_credentials(item.body, secrets))


async def create_work_item(
    context: SyncContext,
    files: Mapping[str, bytes],
    *,
    status: Status | None = None,
    marker: Marker | None = None,
    issue_iid: int | None = None,
    should_update: bool = False,
    known_ids: Collection[str] = (),
) -> tuple[IndexEntry, SyncReport]:
    """Commit `files`, which contain exactly one work item, to the item's branch, and open its issue and merge request.

    `status` overrides the initial status, `marker` adds keys to the merge request's marker, and `issue_iid` names an
    existing issue to use. `known_ids` may be referenced as blockers although they do not exist yet. Credentials in the
    item's title and body are redacted before the commit.

    An existing item at the same path is returned unchanged, unless `should_update` is set. Then `files` are committed
    to its branch or, for a merged spec or epic, to a new merge request.

    Raises `InvalidFilesError` or `WorkItemConflictError`. The files and the id are checked before the first write.
    """
    items = [parse_work_item(path, data) for path, data in files.items() if get_work_item_kind(path)]
    if len(items) != 1:
        raise KitError(f"`files` must contain exactly one work item, not {len(items)}")
    if status not in (None, *INITIAL_STATUSES):
        raise KitError(f"a merge request cannot start in {status}")
    item, notices = items[0], []
    if await asyncio.to_thread(has_credential, files[item.path].decode(errors="replace"), context.api.secrets):
        # Render the file again, because a textual replacement could make the front matter invalid YAML.
        files = {**files, item.path: render_work_item(redact_item(item, context.api.secrets)).encode()}
        notices.append(f"A credential was left out of `{item.path}`. If it is real, revoke it.")

    branch = context.config.branch_prefix + item.id
    index = await load_work_item_index(context, [branch])
    entry = index.get_entry(item.id)
    if entry and entry.path != item.path:
        raise WorkItemConflictError(f'the id "{item.id}" belongs to {entry.path}')
    is_update = bool(entry and (entry.item or entry.merge_requests))
    if entry and is_update:
        if not should_update or _has_same_files(index, entry, files):
            report = SyncReport(index, {}, notices=notices)
            if entry.branch and not list_branch_diagnostics(index, entry.branch):
                await SyncApplier(context, report, [entry.branch]).apply_plan()  # Completes an interrupted attempt.
            return entry, report
        _check_updatable(entry, context.default_branch)

    merge_request = entry.open_merge_request if entry else None
    message = f"{'Update' if is_update else 'Add'} the {item.kind} {item.id}"
    if merge_request:
        branch = merge_request.source_branch
    else:
        options = {**(marker or {}), "item": item.id, "status": status or "", "issue": str(issue_iid or "")}
        message = append_item_trailer(message, {name: value for name, value in options.items() if value})
    remote_head = tip.sha if (tip := index.trees.branches.get(branch)) else None
    # Restart from the default branch if the branch's head belongs to a merge request that was merged or closed.
    is_branch_finished = not merge_request and any(
        previous.sha == remote_head for previous in index.merge_requests_by_branch.get(branch, ())
    )
    parent_sha = remote_head if remote_head and not is_branch_finished else index.trees.sha
    sha = await context.repo.commit_files(parent_sha, files, message)

    index = await _rebuild_index(context, index, branch, sha)
    if diagnostics := await asyncio.to_thread(list_branch_diagnostics, index, branch, known_ids):
        raise InvalidFilesError(diagnostics)
    if (entry := index.get_entry(item.id)) and entry.is_confidential:
        raise WorkItemConflictError(f'the issue of "{item.id}" is confidential')

    report = SyncReport(index, {}, notices=notices)
    if merge_request:
        await context.repo.push_commit(sha, branch, expected=remote_head)
        report.write_summaries.append(f"commit to {merge_request.reference} for {item.id}")
    # A new branch is pushed after its issue is created. The push can trigger another sync, which would create one too.
    unpushed_branches = {} if merge_request else {branch: remote_head}
    await SyncApplier(context, report, [branch], unpushed_branches=unpushed_branches).apply_plan()
    entry = index.get_entry(item.id)
    if entry is None or entry.open_merge_request is None:
        raise WorkItemConflictError(f'the branch {branch} is in use for other work; give "{item.id}" another id')
    return entry, report


def _has_same_files(index: WorkItemIndex, entry: IndexEntry, files: Mapping[str, bytes]) -> bool:
    """Return whether the branch that owns `entry` already contains `files`."""
    current_files = index.trees.get_merged_files(entry.branch or index.trees.default_branch)
    return all(path in current_files and current_files[path].data == data for path, data in files.items())


def _check_updatable(entry: IndexEntry, default_branch: str) -> None:
    """Raise `WorkItemConflictError` unless `entry` is in progress, or is a spec or an epic on the default branch."""
    if entry.open_merge_request or entry.branch or (entry.kind is not Kind.TASK and entry.is_on_default_branch):
        return
    if merge_request := entry.merge_request:
        message = f'"{entry.id}" was {merge_request.state} in {merge_request.reference}; give the new work another id'
    else:
        message = f'"{entry.id}" is on {default_branch} with no merge request; edit {entry.path} there'
    raise WorkItemConflictError(message)


async def _rebuild_index(context: SyncContext, index: WorkItemIndex, branch: str, sha: str) -> WorkItemIndex:
    """Return `index` as it would be with the local commit `sha` as the head of `branch`."""
    tip = (await read_branch_tips(context.repo, index.trees.sha, {branch: sha}))[branch]
    tip = replace(tip, trailer_options=await read_trailer_options(context.repo, tip))
    trees = replace(index.trees, branches={**index.trees.branches, branch: tip})
    return await build_work_item_index(context, trees, index.records)
