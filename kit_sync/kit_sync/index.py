"""The work item index: each item with the branch that owns it, its issue and its merge requests. No I/O.

An item is owned by the active branch that adds it or exists to change it, and otherwise by the default branch.
A merge request has one primary item. Other new items on its branch get their own merge requests after it is merged.
Dictionaries here use case-folded ids, called keys, because ids that differ only in case are the same id.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from kit_core.domain.gitlab import Issue, MergeRequest
from kit_core.domain.status import KINDS_BY_LABEL, Kind
from kit_core.domain.work_item import WorkItem, get_work_item_kind
from kit_core.formats.work_item import get_epic_directory, parse_partial_work_item
from kit_core.git import GitFile
from kit_core.text.markers import Marker, parse_marker
from kit_sync.trees import BranchTip, BranchTrees

WORK_ITEM_KINDS = (Kind.SPEC, Kind.EPIC, Kind.TASK)  # Parents before children.

type WorkItemState = Literal["open", "merged", "closed"]


@dataclass(frozen=True)
class GitLabRecords:
    """The merge requests and issues that an index is built from."""

    merge_requests: Sequence[MergeRequest]  # Excludes forks, so every author had push access.
    issues: Sequence[Issue] | None  # None if the project has issues disabled.
    trusted_issue_iids: frozenset[int]  # The issues whose marker is accepted because of their author.


@dataclass
class IndexEntry:
    id: str
    kind: Kind
    path: str
    item: WorkItem | None = None  # None if the file was deleted, or exists only in a closed merge request.
    branch: str | None = None  # The branch that `item` was read from. None for the default branch.
    is_on_default_branch: bool = False  # Whether the default branch has any version of the item.
    is_primary_item: bool = False  # Whether the current or future merge request of `branch` is for this item.
    containing_merge_request: MergeRequest | None = None  # Another item's open merge request that adds this one.
    merge_requests: list[MergeRequest] = field(default_factory=list)  # Oldest first.
    is_rejected: bool = False  # Whether a merge request from the branch `<prefix><id>` was closed.
    issue: Issue | None = None
    duplicate_issues: list[Issue] = field(default_factory=list)
    trailer_options: Marker = field(default_factory=dict)

    @property
    def merge_request(self) -> MergeRequest | None:
        """The open merge request, else the newest merged one, else the newest closed one."""
        return max(
            self.merge_requests,
            key=lambda candidate: (is_merge_request_open(candidate), candidate.state == "merged", candidate.iid),
            default=None,
        )

    @property
    def own_open_merge_request(self) -> MergeRequest | None:
        """The open merge request whose primary item this is."""
        merge_request = self.merge_request
        return merge_request if merge_request and is_merge_request_open(merge_request) else None

    @property
    def open_merge_request(self) -> MergeRequest | None:
        """The item's own open merge request, else the one that contains it."""
        return self.own_open_merge_request or self.containing_merge_request

    @property
    def is_confidential(self) -> bool:
        """Whether the issue is confidential, in which case nothing is mirrored to or from it."""
        return self.issue is not None and self.issue.confidential

    @property
    def state(self) -> WorkItemState:
        """A task is merged when its merge request is. A spec or an epic is merged when it is on the default branch."""
        if self.item and (self.branch or self.own_open_merge_request):
            return "open"
        if self.kind is not Kind.TASK:
            return "merged" if self.is_on_default_branch else "closed"
        if (merge_request := self.merge_request) and merge_request.state == "merged":
            return "merged"
        # The sync sets the marker key "is" when it closes an issue.
        is_closed_by_user = (
            self.issue and self.issue.state == "closed" and "is" not in parse_marker(self.issue.description)
        )
        return "closed" if not self.item or self.is_rejected or is_closed_by_user else "open"


class WorkItemIndex:
    """An iterable of `IndexEntry`, built by matching the files in `trees` with the GitLab `records`."""

    def __init__(self, trees: BranchTrees, records: GitLabRecords, branch_prefix: str) -> None:
        self.trees = trees
        self.records = records
        self.branch_prefix = branch_prefix
        self.merge_requests_by_branch: dict[str, list[MergeRequest]] = defaultdict(list)
        for merge_request in records.merge_requests:
            self.merge_requests_by_branch[merge_request.source_branch].append(merge_request)
        # Each item that a branch changes although another branch owns it, paired with the owner's entry.
        self.conflicts_by_branch: dict[str, list[tuple[WorkItem, IndexEntry]]] = defaultdict(list)
        self._entries = {
            key: IndexEntry(item.id, item.kind, item.path, item, is_on_default_branch=True)
            for key, item in _parse_work_items(trees.files).items()
        }
        self._children: dict[str, list[IndexEntry]] = defaultdict(list)
        primary_entries_by_iid = self._assign_items_to_branches()
        self._link_merge_requests(primary_entries_by_iid)
        self._link_issues()
        self._resolve_references()

    def __iter__(self) -> Iterator[IndexEntry]:
        return iter(self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def get_entry(self, item_id: str | None) -> IndexEntry | None:
        return self._entries.get((item_id or "").casefold())

    def list_children(self, entry: IndexEntry) -> list[IndexEntry]:
        return self._children.get(entry.id.casefold(), [])

    def is_done(self, entry: IndexEntry) -> bool:
        """Return whether `entry` is merged and, for a spec or an epic, has unclosed children that are all done."""
        if entry.state != "merged" or entry.kind is Kind.TASK:
            return entry.state == "merged"
        children = [child for child in self.list_children(entry) if child.state != "closed"]
        return bool(children) and all(map(self.is_done, children))

    def find_open_merge_request(self, branch: str) -> MergeRequest | None:
        return next(filter(is_merge_request_open, self.merge_requests_by_branch.get(branch, ())), None)

    def _assign_items_to_branches(self) -> dict[int, IndexEntry]:
        """Add the entries that active branches own, and return the primary entry of each open merge request by iid."""
        items_by_branch = self._parse_active_branches()
        primary_entries: dict[str, IndexEntry] = {}
        claimed_keys: set[str] = set()

        def claim_item(branch: str, key: str, *, is_primary: bool) -> None:
            if item := items_by_branch[branch].get(key):
                options = self.trees.branches[branch].trailer_options
                self._entries[key] = IndexEntry(
                    item.id,
                    item.kind,
                    item.path,
                    item,
                    branch=branch,
                    is_on_default_branch=key in self._entries,
                    is_primary_item=is_primary,
                    containing_merge_request=None if is_primary else self.find_open_merge_request(branch),
                    trailer_options=options if options.get("item") == item.id else {},
                )
            claimed_keys.add(key)
            if is_primary:
                primary_entries[branch] = self._entries[key]

        branches = sorted(items_by_branch, key=self._get_branch_sort_key)
        # A branch created from another also contains that one's items. So branches that declare an item claim first.
        for branch in branches:
            merge_request, tip = self.find_open_merge_request(branch), self.trees.branches[branch]
            if merge_request:
                key = self._get_declared_key(merge_request)
            else:
                key = tip.trailer_options.get("item", "").casefold()
            is_on_default_branch = key in self._entries and self._entries[key].is_on_default_branch
            if key not in claimed_keys and (key in items_by_branch[branch] or (merge_request and is_on_default_branch)):
                claim_item(branch, key, is_primary=True)
        for branch in branches:
            unclaimed_items = {key: item for key, item in items_by_branch[branch].items() if key not in claimed_keys}
            if branch not in primary_entries and (primary_key := self._choose_primary_key(branch, unclaimed_items)):
                claim_item(branch, primary_key, is_primary=True)
            for key, item in items_by_branch[branch].items():
                if key not in self._entries:
                    claim_item(branch, key, is_primary=False)
                elif self._entries[key].branch not in (None, branch):
                    self.conflicts_by_branch[branch].append((item, self._entries[key]))
        return {
            merge_request.iid: entry
            for branch, entry in primary_entries.items()
            if (merge_request := self.find_open_merge_request(branch))
        }

    def _parse_active_branches(self) -> dict[str, dict[str, WorkItem]]:
        """Return the items that differ from the default branch, by branch and key, omitting finished branches."""
        items_by_branch = {}
        for branch, tip in self.trees.branches.items():
            changes = {path: file for path, file in tip.changes.items() if file != self.trees.files.get(path)}
            items = _parse_work_items(changes)
            if self.find_open_merge_request(branch) or not self._is_branch_finished(branch, tip, items):
                items_by_branch[branch] = items
        return items_by_branch

    def _get_branch_sort_key(self, branch: str) -> tuple[float, str]:
        """Order branches by the age of their open merge request, with those that have none last."""
        merge_request = self.find_open_merge_request(branch)
        return merge_request.iid if merge_request else math.inf, branch

    def _is_branch_finished(self, branch: str, tip: BranchTip, items: Mapping[str, WorkItem]) -> bool:
        """Return whether a merge request of `branch` ended at `tip`, or was closed for one of `items`.

        New commits do not reactivate a branch with a closed merge request. A user must reopen it.
        """
        return any(
            merge_request.sha == tip.sha
            or (merge_request.state == "closed" and self._get_declared_key(merge_request) in items)
            for merge_request in self.merge_requests_by_branch.get(branch, ())
        )

    def _choose_primary_key(self, branch: str, candidates: Mapping[str, WorkItem]) -> str | None:
        """Return the key of the best primary item: parents first, then unblocked items, then by path."""
        merge_request = self.find_open_merge_request(branch)
        labels = merge_request.labels if merge_request else ()
        labelled_kinds = [KINDS_BY_LABEL[label] for label in labels if label in KINDS_BY_LABEL]
        # Editing an existing task starts no work. Nor does editing a spec or an epic on a branch that changes code,
        # unless the merge request has a kind label.
        can_select_existing = bool(labelled_kinds) or not self.trees.branches[branch].has_changes_outside_slopkit
        eligible_keys = [
            key
            for key, item in candidates.items()
            if item.kind in (labelled_kinds or WORK_ITEM_KINDS)
            and (key not in self._entries or (can_select_existing and item.kind is not Kind.TASK))
        ]

        def get_rank(key: str) -> tuple[int, bool, str]:
            item = candidates[key]
            is_blocked = any(blocker.casefold() in candidates for blocker in item.blocked_by)
            return WORK_ITEM_KINDS.index(item.kind), is_blocked, item.path

        return min(eligible_keys, key=get_rank, default=None)

    def _get_declared_key(self, merge_request: MergeRequest) -> str:
        """Return the item key from the marker, or from the branch name if a user has replaced the description."""
        branch = merge_request.source_branch
        id_from_branch = branch.removeprefix(self.branch_prefix) if branch.startswith(self.branch_prefix) else ""
        return parse_marker(merge_request.description).get("item", id_from_branch).casefold()

    def _link_merge_requests(self, primary_entries_by_iid: Mapping[int, IndexEntry]) -> None:
        for merge_request in self.records.merge_requests:
            entry = primary_entries_by_iid.get(merge_request.iid)
            if entry is None:
                entry = self.get_entry(self._get_declared_key(merge_request))
                entry = entry or self._add_deleted_entry(parse_marker(merge_request.description))
                if entry and entry.item and is_merge_request_open(merge_request) and entry.open_merge_request:
                    continue  # An item has at most one open merge request.
            if entry:
                entry.merge_requests.append(merge_request)
                is_item_branch = merge_request.source_branch == self.branch_prefix + entry.id
                entry.is_rejected |= is_item_branch and merge_request.state == "closed"

    def _link_issues(self) -> None:
        unlinked_issues = {issue.iid: issue for issue in self.records.issues or ()}
        # Markers in merge requests and commits take precedence. They need push access, while anyone can open an issue.
        for entry in self:
            markers = [parse_marker(merge_request.description) for merge_request in reversed(entry.merge_requests)]
            iids = (
                parse_issue_iid(marker)
                for marker in (*markers, entry.trailer_options)
                if marker.get("item", "").casefold() == entry.id.casefold()
            )
            entry.issue = next((unlinked_issues.pop(iid) for iid in iids if iid in unlinked_issues), None)
        for iid in sorted(unlinked_issues.keys() & self.records.trusted_issue_iids):
            issue = unlinked_issues[iid]
            marker = parse_marker(issue.description)
            if owner := self.get_entry(marker.get("item")) or self._add_deleted_entry(marker):
                if owner.issue:
                    owner.duplicate_issues.append(issue)
                else:
                    owner.issue = issue

    def _add_deleted_entry(self, marker: Marker) -> IndexEntry | None:
        """Add and return the entry of an item that has no file, or return None if `marker` names no valid item."""
        if not (marker.get("item") and (kind := get_work_item_kind(marker.get("path", "")))):
            return None
        return self._entries.setdefault(marker["item"].casefold(), IndexEntry(marker["item"], kind, marker["path"]))

    def _resolve_references(self) -> None:
        """Replace each item's parent and blockers with exact ids, and record the children of each entry."""
        epics_by_directory = {
            entry.path.rpartition("/")[0]: entry for entry in self if entry.item and entry.kind is Kind.EPIC
        }
        for entry in sorted(self, key=lambda entry: entry.path):
            if not (item := entry.item):
                continue
            if item.kind is Kind.TASK:
                parent = epics_by_directory.get(get_epic_directory(item.path))
            else:
                parent = spec if (spec := self.get_entry(item.parent)) and spec.kind is Kind.SPEC else None
            blocker_ids = tuple(blocker.id if (blocker := self.get_entry(name)) else name for name in item.blocked_by)
            entry.item = replace(item, parent=parent.id if parent else None, blocked_by=blocker_ids)
            if parent:
                self._children[parent.id.casefold()].append(entry)


def is_merge_request_open(merge_request: MergeRequest) -> bool:
    return merge_request.state in ("opened", "locked")  # The state is "locked" while GitLab performs the merge.


def parse_issue_iid(marker: Marker) -> int:
    """Return the issue iid in `marker`, or 0 if it has no valid one."""
    text = marker.get("issue", "")
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _parse_work_items(files: Mapping[str, GitFile | None]) -> dict[str, WorkItem]:
    """Return the items in `files` by key, ignoring errors. A branch is validated only before it is synced."""
    items = (_parse_work_item(path, file.data) for path, file in files.items() if file and get_work_item_kind(path))
    return {item.id.casefold(): item for item in items if item}


@lru_cache(maxsize=8192)
def _parse_work_item(path: str, data: bytes) -> WorkItem | None:
    return parse_partial_work_item(path, data, None, [])
