"""Syncs work item files to GitLab by applying the writes that `plan` derives.

A sync is stateless and idempotent, so running it again after any failure completes the work.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from kit_core.domain.diagnostics import Diagnostic
from kit_core.domain.gitlab import Issue, MergeRequest
from kit_core.domain.references import IssuableReference
from kit_core.domain.status import Status
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.formats.loader import load_definitions, load_work_items
from kit_core.git import GitFile, StaleRefError
from kit_core.gitlab.errors import ConflictError, PermissionDeniedError
from kit_core.gitlab.project import GitLabProject
from kit_core.text.markers import Marker, parse_marker
from kit_sync.context import SyncContext
from kit_sync.description import compute_text_digest
from kit_sync.index import IndexEntry, WorkItemIndex, is_merge_request_open
from kit_sync.loader import load_work_item_index
from kit_sync.plan import PlannedWrite, SyncPlanner


@dataclass
class SyncReport:
    index: WorkItemIndex  # Includes the results of the sync's writes.
    diagnostics_by_branch: dict[str, list[Diagnostic]]  # The invalid branches, from which nothing was written.
    write_summaries: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # Also includes users' existing merge requests to which the sync added a kind label.
    opened_merge_requests: list[MergeRequest] = field(default_factory=list)


async def sync_branches(
    context: SyncContext, branches: Collection[str], *, is_dry_run: bool = False, should_propose: bool = False
) -> SyncReport:
    """Update GitLab from the current heads of the valid `branches`, whichever commit triggered the sync.

    With `should_propose`, the merge request of an item on a non-default branch starts in the status `proposed`.
    """
    index = await load_work_item_index(context, branches)
    report = SyncReport(index, {})
    for branch in branches:
        if diagnostics := await asyncio.to_thread(list_branch_diagnostics, index, branch):
            report.diagnostics_by_branch[branch] = diagnostics
    valid_branches = {*branches} - report.diagnostics_by_branch.keys()
    await SyncApplier(context, report, valid_branches, is_dry_run=is_dry_run).apply_plan(should_propose=should_propose)
    return report


def list_branch_diagnostics(index: WorkItemIndex, branch: str, known_ids: Collection[str] = ()) -> list[Diagnostic]:
    """Return the errors on the default branch or, for another `branch`, the errors that merging it would add.

    Items may reference any id in `index` or in `known_ids`.
    """
    trees, all_ids = index.trees, {*known_ids, *(entry.id for entry in index)}
    if branch == trees.default_branch:
        return _validate_files(trees.files, all_ids)
    if branch not in trees.branches or not (changes := trees.branches[branch].changes):
        return []
    if diagnostics := _validate_files(trees.get_merged_files(branch), all_ids):
        inherited = set(_validate_files(trees.files, all_ids))
        diagnostics = [
            diagnostic for diagnostic in diagnostics if diagnostic.path in changes or diagnostic not in inherited
        ]
    return diagnostics + [
        item.build_diagnostic("id", f'duplicate id "{item.id}", which {owner.path} has on the branch {owner.branch}')
        for item, owner in index.conflicts_by_branch.get(branch, ())
        if item.path != owner.path and not owner.is_on_default_branch
    ]


def _validate_files(files: Mapping[str, GitFile], known_ids: Collection[str]) -> list[Diagnostic]:
    diagnostics, definitions = [], None
    try:
        definitions = load_definitions(files)
    except InvalidFilesError as error:
        diagnostics += error.diagnostics
    try:
        load_work_items(files, definitions, known_ids=known_ids)
    except InvalidFilesError as error:
        diagnostics += error.diagnostics
    return diagnostics


async def post_sync_note_once(api: GitLabProject, issuable: IssuableReference, text: str) -> None:
    """Post `text` on `issuable`, unless a note's marker already has the digest of `text`."""
    digest = compute_text_digest(text)
    if not any(parse_marker(note.body).get("sync") == digest for note in await api.list_notes(issuable)):
        await api.add_note(issuable, text, {"sync": digest})


async def get_or_create_merge_request(
    context: SyncContext,
    branch: str,
    title: str,
    description: str,
    labels: Collection[str] = (),
    marker: Marker | None = None,
) -> MergeRequest:
    """Create a merge request from `branch` to the default branch, or return the one that is already open.

    GitLab allows one open merge request per pair of branches, so concurrent callers get the same one.
    """
    try:
        return await context.api.create_merge_request(
            branch, context.default_branch, title, description, labels, marker or {}
        )
    except ConflictError:
        for merge_request in await context.api.list_merge_requests(source_branch=branch):
            if is_merge_request_open(merge_request):
                return merge_request
        raise


class SyncApplier:
    """Plans and sends the writes for the items of `branches`, and records the results in `report`.

    `unpushed_branches` maps each branch whose tip exists only locally to its expected remote head, or to None if it
    must not exist. Such a branch is pushed just before its merge request is created.
    """

    def __init__(
        self,
        context: SyncContext,
        report: SyncReport,
        branches: Collection[str],
        *,
        is_dry_run: bool = False,
        unpushed_branches: Mapping[str, str | None] = frozendict(),
    ) -> None:
        self._context = context
        self._api = context.api
        self._report = report
        self._index = report.index
        self._is_dry_run = is_dry_run
        self._unpushed_branches = unpushed_branches
        self._planner = SyncPlanner(self._index, branches, context.project.web_url, context.api.secrets)

    async def apply_plan(self, *, should_propose: bool = False) -> None:
        """Sync each item's issue and merge request, then the progress lists in the issues of their ancestors."""
        planner, notices, split_limit = self._planner, self._report.notices, self._context.config.split_limit
        entries = planner.list_entries()
        notices += [
            f"{item.id} is left as the branch {owner.branch} has it"
            for branch in planner.branches
            for item, owner in self._index.conflicts_by_branch.get(branch, ())
        ]
        notices += [
            f"{entry.id} is not synced while its issue is confidential" for entry in entries if entry.is_confidential
        ]
        # Many tasks at once, as when a project is first connected, must not spend the budget without a user's consent.
        new_task_count = sum(map(planner.should_create_branch, entries))
        if exceeds_split_limit := new_task_count > split_limit:
            notices.append(
                f"{new_task_count} new tasks are more than splitLimit ({split_limit}), "
                f"so each waits in {Status.PROPOSED.label} for a user to start it"
            )
        for entry in entries:
            await self._sync_issuable(entry, planner.plan_issue_write)
            is_proposal = should_propose if entry.branch else exceeds_split_limit
            await self._sync_issuable(entry, partial(planner.plan_merge_request_write, should_propose=is_proposal))
            for write in planner.plan_duplicate_closures(entry):
                await self._apply_write(entry, write)
        for entry in planner.list_ancestors(entries):
            await self._sync_issuable(entry, planner.plan_issue_write)

    async def _sync_issuable(self, entry: IndexEntry, plan_write: Callable[[IndexEntry], PlannedWrite | None]) -> None:
        """Apply the write that `plan_write` returns for `entry`, if any, and store the result in `entry`."""
        write = plan_write(entry)
        if write is None:
            await asyncio.sleep(0)  # Thousands of unchanged entries must not block the event loop.
        elif write.existing and not self._is_dry_run:
            # The index may be minutes old, and an update replaces the whole description. So reread and plan again.
            get_issuable = self._api.get_issue if isinstance(write.existing, Issue) else self._api.get_merge_request
            _update_entry(entry, await get_issuable(write.existing.iid))
            write = plan_write(entry)
            if write and not write.existing:
                return  # The merge request was just merged or closed, and needs neither an update nor a replacement.
        if write and (issuable := await self._apply_write(entry, write)):
            _update_entry(entry, issuable)

    async def _apply_write(self, entry: IndexEntry, write: PlannedWrite) -> Issue | MergeRequest | None:
        """Send `write` and return the resulting issue or merge request, or None if nothing was written."""
        summaries = self._report.write_summaries
        if self._is_dry_run:
            if write.summary not in summaries:
                summaries.append(write.summary)
            return None
        issuable: Issue | MergeRequest
        if write.existing:
            issuable = await self._update_issuable(write.existing, write)
        elif write.source_branch:
            issuable = await self._open_merge_request(entry, write.source_branch, write)
        elif issue := await self._create_issue(write):
            issuable = issue
        else:
            return None
        summaries.append(write.summary if write.existing else f"{write.summary}: {issuable.reference}")
        if isinstance(issuable, MergeRequest) and write.add_labels:
            self._report.opened_merge_requests.append(issuable)
        return issuable

    async def _update_issuable(self, issuable: Issue | MergeRequest, write: PlannedWrite) -> Issue | MergeRequest:
        for text in write.notes:
            await post_sync_note_once(self._api, issuable.reference, text)
        update_issuable = self._api.update_issue if isinstance(issuable, Issue) else self._api.update_merge_request
        return await update_issuable(
            issuable.iid,
            title=write.title,
            description=write.description,
            marker=write.marker,
            add_labels=write.add_labels,
            remove_labels=write.remove_labels,
            state_event=write.state_event,
        )

    async def _create_issue(self, write: PlannedWrite) -> Issue | None:
        """Create the issue. Returns None if issues have been disabled since `context.project` was read."""
        try:
            return await self._api.create_issue(
                write.title or "", write.description or "", write.add_labels, write.marker
            )
        except PermissionDeniedError:
            if (await self._context.gitlab.find_project(self._api.id)).issues_enabled:
                raise
        self._index.records = replace(self._index.records, issues=None)
        return None

    async def _open_merge_request(self, entry: IndexEntry, branch: str, write: PlannedWrite) -> MergeRequest:
        """Push or create `branch` if it is not on the remote yet, and open its merge request."""
        repo, trees = self._context.repo, self._index.trees
        if branch in self._unpushed_branches:
            await repo.push_commit(trees.branches[branch].sha, branch, expected=self._unpushed_branches[branch])
        elif entry.branch is None:
            # Add an empty commit: GitLab cannot merge a branch without commits, and may mark it as already merged.
            sha = await repo.commit_tree(f"{trees.sha}^{{tree}}", [trees.sha], f"Start the task {entry.id}")
            with suppress(StaleRefError):  # An earlier attempt or a user has created the branch.
                await repo.push_commit(sha, branch, expected=None)
        return await get_or_create_merge_request(
            self._context, branch, write.title or "", write.description or "", write.add_labels, write.marker
        )


def _update_entry(entry: IndexEntry, issuable: Issue | MergeRequest) -> None:
    """Store `issuable` in `entry`, replacing its previous version."""
    if isinstance(issuable, Issue):
        entry.issue = issuable
    else:
        others = [merge_request for merge_request in entry.merge_requests if merge_request.iid != issuable.iid]
        entry.merge_requests = sorted([*others, issuable], key=lambda merge_request: merge_request.iid)
