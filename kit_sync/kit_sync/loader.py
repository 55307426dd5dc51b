"""Loads a work item index from GitLab and git.

A typical load takes six paginated GitLab lists, one fetch, and the same few git commands for any number of branches.
"""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from urllib.parse import parse_qsl

from kit_core.domain.gitlab import DEVELOPER_ACCESS, Issue, MergeRequest, User
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.status import KINDS_BY_LABEL, Kind
from kit_core.errors import KitError
from kit_core.git import GitFile, Repository
from kit_core.gitlab.errors import NotFoundError
from kit_core.text.markers import parse_marker
from kit_sync.context import SyncContext
from kit_sync.index import WORK_ITEM_KINDS, GitLabRecords, WorkItemIndex, is_merge_request_open, parse_issue_iid
from kit_sync.trees import ITEM_TRAILER_PREFIX, BranchTip, BranchTrees, is_notes_path

_DELETED_MODE = "000000"
_SUBMODULE_MODE = "160000"
_MAX_TRAILER_COMMIT_COUNT = 100


async def load_work_item_index(context: SyncContext, branches: Collection[str] = ()) -> WorkItemIndex:
    """Return the index of the items on the default branch, on `branches` and in labelled merge requests.

    The index includes deleted items that still have an issue or a merge request. An invalid file raises nothing, and
    is parsed as far as possible.
    """
    default_branch = context.default_branch
    # Read GitLab before git. Then the files are never older than the issues, so no new item appears to be deleted.
    merge_requests, issues = await asyncio.gather(
        _list_labelled_merge_requests(context), _list_labelled_issues(context)
    )
    trusted_iids = await _find_trusted_issue_iids(context, issues or ())
    # An issue's marker leads to a merge request that a user opened without a kind label, or removed the label from.
    unlisted_branches = {
        parse_marker(issue.description).get("branch", "")
        for issue in issues or ()
        if issue.iid in trusted_iids and issue.state == "opened"
    }
    unlisted_branches -= {"", default_branch, *(merge_request.source_branch for merge_request in merge_requests)}
    requested_branches = {*branches} - {default_branch}
    merge_requests = await _add_branch_merge_requests(
        context, merge_requests, unlisted_branches | (requested_branches - _get_open_branches(merge_requests))
    )

    trees = await _read_branch_trees(
        context,
        unlisted_branches | requested_branches | _get_open_branches(merge_requests),
        unlabelled_branches=requested_branches - _get_open_branches(filter(_has_kind_label, merge_requests)),
    )
    index = await build_work_item_index(context, trees, GitLabRecords(merge_requests, issues, trusted_iids))
    if default_branch in branches:
        # Before the sync opens a merge request for a task, check whether it has one that lost its label.
        task_branches = {
            context.config.branch_prefix + entry.id
            for entry in index
            if (entry.issue or issues is None)  # A task that was synced before has an issue, unless they are disabled.
            and entry.kind is Kind.TASK
            and not entry.branch
            and not entry.merge_requests
            and entry.state == "open"
        }
        all_merge_requests = await _add_branch_merge_requests(context, merge_requests, task_branches)
        if all_merge_requests != merge_requests:
            records = replace(index.records, merge_requests=all_merge_requests)
            return await build_work_item_index(context, trees, records)
    return index


async def build_work_item_index(context: SyncContext, trees: BranchTrees, records: GitLabRecords) -> WorkItemIndex:
    """Build the index, after fetching the issues that markers or trailers reference and `records` lacks.

    Those issues have no kind label: they are being converted to a task, or a user removed the label.
    """
    if records.issues is not None:
        markers = [parse_marker(merge_request.description) for merge_request in records.merge_requests]
        trailer_options = [tip.trailer_options for tip in trees.branches.values()]
        issues = list(records.issues)
        for iid in set(map(parse_issue_iid, [*markers, *trailer_options])) - {0, *(issue.iid for issue in issues)}:
            with suppress(NotFoundError):
                issues.append(await context.api.get_issue(iid))
        records = replace(records, issues=issues)
    return await asyncio.to_thread(WorkItemIndex, trees, records, context.config.branch_prefix)


# GitLab


async def _list_labelled_merge_requests(context: SyncContext) -> list[MergeRequest]:
    results = await asyncio.gather(*(context.api.list_merge_requests(labels=[kind.label]) for kind in WORK_ITEM_KINDS))
    return _deduplicate_merge_requests(chain(*results))


async def _add_branch_merge_requests(
    context: SyncContext, merge_requests: list[MergeRequest], branches: Collection[str]
) -> list[MergeRequest]:
    """Return `merge_requests` together with all those whose source is one of `branches`."""
    results = await asyncio.gather(*(context.api.list_merge_requests(source_branch=branch) for branch in branches))
    return _deduplicate_merge_requests(chain(merge_requests, *results))


def _deduplicate_merge_requests(merge_requests: Iterable[MergeRequest]) -> list[MergeRequest]:
    """Return the last version of each of `merge_requests`, sorted by iid, without those from forks."""
    by_iid = {merge_request.iid: merge_request for merge_request in merge_requests if not merge_request.is_from_fork}
    return [by_iid[iid] for iid in sorted(by_iid)]


def _get_open_branches(merge_requests: Iterable[MergeRequest]) -> set[str]:
    return {merge_request.source_branch for merge_request in merge_requests if is_merge_request_open(merge_request)}


def _has_kind_label(merge_request: MergeRequest) -> bool:
    return bool(KINDS_BY_LABEL.keys() & merge_request.labels)


async def _list_labelled_issues(context: SyncContext) -> list[Issue] | None:
    """Return the issues that have a kind label, or None if the project has issues disabled."""
    if not context.project.issues_enabled:  # GitLab would return an empty list, and then refuse to create an issue.
        return None
    results = await asyncio.gather(*(context.api.list_issues(labels=[kind.label]) for kind in WORK_ITEM_KINDS))
    return list({issue.iid: issue for issue in chain(*results)}.values())


async def _find_trusted_issue_iids(context: SyncContext, issues: Iterable[Issue]) -> frozenset[int]:
    """Return the iids of the `issues` that have an item marker and a trusted author."""
    authors_by_iid = {
        issue.iid: issue.author for issue in issues if issue.author and "item" in parse_marker(issue.description)
    }
    trusted_authors = {author for author in set(authors_by_iid.values()) if await _is_trusted_author(context, author)}
    return frozenset(iid for iid, author in authors_by_iid.items() if author in trusted_authors)


async def _is_trusted_author(context: SyncContext, author: User) -> bool:
    if author.id is None:
        return False
    if author.id in await context.gitlab.get_own_account_ids():
        return True
    if access_level := await context.api.get_access_level(author.id):
        return access_level >= DEVELOPER_ACCESS
    # When a token is replaced, its bot leaves the project, and GitLab later reassigns its issues to the ghost user.
    return author.username == "ghost" or await context.gitlab.is_bot(author.id)


# Git


async def _read_branch_trees(context: SyncContext, branches: set[str], *, unlabelled_branches: set[str]) -> BranchTrees:
    """Fetch and read the default branch and `branches`.

    `unlabelled_branches` may be about to get a merge request, so their trailers are read and protected ones dropped.
    """
    repo, default_branch = context.repo, context.default_branch
    heads = await _fetch_existing_branches(repo, branches | {default_branch})
    if not (default_sha := heads.pop(default_branch, None)):
        raise KitError(f"the default branch {default_branch} does not exist")
    all_files = await repo.read_files(default_sha, SLOPKIT_DIRECTORY)
    files = {path: file for path, file in all_files.items() if not is_notes_path(path)}
    tips = await read_branch_tips(repo, default_sha, heads)
    for name in unlabelled_branches & tips.keys():
        if not tips[name].changes:
            continue
        if (branch := await context.api.get_branch(name)) and branch.protected:
            del tips[name]  # A release branch must get neither a merge request nor agents' commits.
        else:
            tips[name] = replace(tips[name], trailer_options=await read_trailer_options(repo, tips[name]))
    return BranchTrees(default_branch, default_sha, files, tips)


async def _fetch_existing_branches(repo: Repository, names: Collection[str]) -> dict[str, str]:
    """Return the head of each of `names` that exists on the remote, and fetch the commits that `repo` lacks.

    The remote's branches are listed first, because a name from a marker or a merge request may not be a valid branch.
    """
    heads = {name: sha for name, sha in (await repo.list_remote_branches()).items() if name in names}
    present_shas = await repo.find_present_commits(set(heads.values()))
    missing_branches = [name for name, sha in heads.items() if sha not in present_shas]
    fetched_heads = await repo.fetch_branches(*missing_branches) if missing_branches else {}
    return {name: sha for name, sha in {**heads, **fetched_heads}.items() if sha}


async def read_trailer_options(repo: Repository, tip: BranchTip) -> dict[str, str]:
    """Return the options in the last `Kit-Item:` trailer among the commits of `tip`."""
    commits = await repo.list_commits(tip.base, tip.sha, limit=_MAX_TRAILER_COMMIT_COUNT)
    lines = [line for commit in commits for line in commit.message.split("\n")]
    trailer = next((line for line in reversed(lines) if line.startswith(ITEM_TRAILER_PREFIX)), "")
    return dict(parse_qsl(trailer.removeprefix(ITEM_TRAILER_PREFIX)))


async def read_branch_tips(repo: Repository, default_sha: str, heads: Mapping[str, str]) -> dict[str, BranchTip]:
    """Return the tip of each branch in `heads`, which maps branch names to SHAs.

    Changes to `notes.md` are omitted, as is any branch that shares no history with `default_sha`.
    """
    bases_by_head = await _find_merge_bases(repo, default_sha, set(heads.values()))
    entries_by_head: dict[str, dict[str, tuple[str, str]]] = {head: {} for head in bases_by_head}
    heads_with_other_changes: set[str] = set()
    commit_pairs = "".join(f"{head} {base}\n" for head, base in bases_by_head.items() if head != base)
    output = await repo.git("diff-tree", "--stdin", "-r", "-z", "--raw", "--no-renames", stdin=commit_pairs.encode())
    # For each pair, git prints the head, then ":<old mode> <mode> <old id> <id> <status>" and the path of each change.
    fields, head = iter(output.text.split("\0")[:-1]), ""
    for header in fields:
        if not header.startswith(":"):
            head = header
        elif (path := next(fields)).partition("/")[0] != SLOPKIT_DIRECTORY:
            heads_with_other_changes.add(head)
        elif not is_notes_path(path):
            _, mode, _, object_id, _ = header.split()
            entries_by_head[head][path] = (mode, object_id)
    blob_ids = [
        object_id
        for entries in entries_by_head.values()
        for mode, object_id in entries.values()
        if mode not in (_DELETED_MODE, _SUBMODULE_MODE)
    ]
    blobs = await repo.read_objects(blob_ids)

    def build_tip(sha: str) -> BranchTip:
        changes = {
            path: None if mode == _DELETED_MODE else GitFile(mode, blobs.get(object_id, b""))
            for path, (mode, object_id) in entries_by_head[sha].items()
        }
        return BranchTip(sha, bases_by_head[sha], changes, has_changes_outside_slopkit=sha in heads_with_other_changes)

    return {branch: build_tip(sha) for branch, sha in heads.items() if sha in bases_by_head}


async def _find_merge_bases(repo: Repository, default_sha: str, heads: set[str]) -> dict[str, str]:
    """Return the merge base with `default_sha` of each of `heads` that has one.

    `git merge-base` takes one process per head. So one `rev-list` finds each head's boundary commits, at which its
    history joins the default branch. A single boundary commit is the merge base, and only other heads need a process.
    """
    revisions = "".join(f"{revision}\n" for revision in (*heads, f"^{default_sha}"))
    output = await repo.git("rev-list", "--parents", "--topo-order", "--reverse", "--stdin", stdin=revisions.encode())
    boundaries_by_commit: dict[str, set[str]] = {}
    for commit, *parents in map(str.split, output.text.splitlines()):
        boundaries_by_commit[commit] = {sha for parent in parents for sha in boundaries_by_commit.get(parent, {parent})}
    bases_by_head = {}
    for head in heads:
        boundaries = boundaries_by_commit.get(head, {head})
        base = next(iter(boundaries)) if len(boundaries) == 1 else await repo.find_merge_base(default_sha, head)
        if base:
            bases_by_head[head] = base
    return bases_by_head
