"""Derives the GitLab writes for a work item index. No I/O.

The marker in a description records what the sync last wrote:

- `item`, `path` and `branch`: the work item's id and location. `branch` is absent for the default branch.
- `title`, `links` and `file`: the digests of the title and of the two generated sections.
- `issue`: in a merge request, the iid of the item's issue.
- `is`: in an issue, "done" or "gone" (deleted or rejected) if the sync considers it closed.

A section is written only if its new digest differs from the marker's. So a repeated sync writes nothing, and a user's
edit remains until the file changes. The edited text is then saved in a note before it is overwritten.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from urllib.parse import quote

from kit_core.domain.gitlab import Issue, MergeRequest
from kit_core.domain.status import KINDS_BY_LABEL, STATUSES_BY_LABEL, Kind, Status
from kit_core.domain.work_item import WorkItem
from kit_core.gitlab.project import sanitize_title
from kit_core.text.gitlab_text import Unredacted
from kit_core.text.markdown import format_code_block
from kit_core.text.markers import Marker, parse_marker
from kit_sync.description import SyncedDescription, compute_text_digest, normalize_description_part
from kit_sync.index import IndexEntry, WorkItemIndex

INITIAL_STATUSES = (Status.PROPOSED, Status.PLANNING, Status.REVIEW)
_MAX_LISTED_CHILD_COUNT = 1000
# Notes are deduplicated by their digest, so rewording this can repeat a note after an upgrade.
_OVERWRITTEN_EDIT_NOTICE = (
    "This description follows a file, and has just been brought up to date. Someone had edited this part of it:"
)


@dataclass(frozen=True)
class PlannedWrite:
    """A request that updates `existing`, or else creates an issue or a merge request. None leaves a field unchanged."""

    summary: str
    existing: Issue | MergeRequest | None
    title: str | None = None
    description: str | None = None
    marker: Marker = field(default_factory=dict)
    add_labels: tuple[str, ...] = ()
    remove_labels: tuple[str, ...] = ()
    state_event: str | None = None
    notes: tuple[str, ...] = ()  # Posted before the update.
    source_branch: str | None = None  # Set only to create a merge request.


@dataclass(frozen=True)
class SyncPlanner:
    index: WorkItemIndex
    branches: Collection[str]  # The requested branches that are valid. Only their files are synced.
    web_url: str
    secrets: Collection[str]

    def list_entries(self) -> list[IndexEntry]:
        """Return the entries that `branches` own. Parents and blockers come first, so that links can use their iids."""
        entries_by_id = {
            entry.id: entry for entry in sorted(self.index, key=lambda entry: entry.path) if self._is_in_scope(entry)
        }
        dependencies = {
            item_id: [entry.item.parent or "", *entry.item.blocked_by] if entry.item else []
            for item_id, entry in entries_by_id.items()
        }
        try:
            sorted_ids = list(TopologicalSorter(dependencies).static_order())
        except CycleError:  # Branches that are each valid can form a cycle together.
            return list(entries_by_id.values())
        return [entries_by_id[item_id] for item_id in sorted_ids if item_id in entries_by_id]

    def list_ancestors(self, entries: Collection[IndexEntry]) -> list[IndexEntry]:
        """Return the epics and specs above `entries`, whose issues show the progress of their children."""
        ancestors_by_id: dict[str, IndexEntry] = {}
        for entry in entries:
            while entry.item and (parent := self.index.get_entry(entry.item.parent)):
                ancestors_by_id[parent.id] = parent
                entry = parent
        return list(ancestors_by_id.values())

    def should_create_branch(self, entry: IndexEntry) -> bool:
        """Return whether `entry` is a task that reached the default branch without being implemented."""
        is_unstarted = entry.state == "open" and not entry.branch and not entry.open_merge_request
        return entry.kind is Kind.TASK and is_unstarted and not entry.is_confidential

    def plan_issue_write(self, entry: IndexEntry) -> PlannedWrite | None:
        """Return the write that creates, updates, closes or reopens the issue of `entry`, or None if none is needed."""
        issue, item = entry.issue, entry.item
        if entry.is_confidential:
            return None
        if issue is None and (self.index.records.issues is None or item is None or entry.state == "closed"):
            return None
        old_marker = parse_marker(issue.description) if issue else {}
        is_done = self.index.is_done(entry)
        if not self._is_in_scope(entry):
            # An ancestor that another branch owns: update only its links and its progress.
            if not (issue and item and "path" in old_marker):
                return None
            sections = {"links": self._format_issue_links(entry, old_marker["path"], old_marker.get("branch"))}
            write = self._build_write(entry, issue, sections, {"is": "done" if is_done else ""})
        elif item is None:
            write = self._build_write(entry, issue, {}, {"item": entry.id, "is": "done" if is_done else "gone"})
        else:
            sections = {"links": self._format_issue_links(entry, item.path, entry.branch), "file": item.body}
            marker_fields = {"is": "done" if is_done and issue else "", **_build_identity_fields(entry, item)}
            write = self._build_write(entry, issue, sections, marker_fields, title=item.title)
            labels = issue.labels if issue else ()
            if item.kind.label not in labels:  # The next sync finds the issue by this label.
                other_kind_labels = tuple(label for label in labels if label in KINDS_BY_LABEL)
                write = replace(write, add_labels=(item.kind.label,), remove_labels=other_kind_labels)
        # Change the state only when the marker changes, so that a user's own close or reopen is not reverted.
        close_reason = write.marker.get("is")
        if issue and close_reason != old_marker.get("is") and (issue.state == "opened") == bool(close_reason):
            notes = (*write.notes, _format_closing_note(entry)) if close_reason == "gone" else write.notes
            state_event = "close" if close_reason else "reopen"
            summary = f"{state_event} {issue.reference} for {entry.id}"
            write = replace(write, summary=summary, state_event=state_event, notes=notes)
        return write if write.description is not None or write.add_labels else None

    def plan_duplicate_closures(self, entry: IndexEntry) -> list[PlannedWrite]:
        """Return the writes that close the duplicate issues of `entry`, which concurrent syncs can create."""
        original = entry.issue.reference if entry.issue else ""
        return [
            PlannedWrite(
                f"close {issue.reference}, a duplicate of {original}",
                issue,
                state_event="close",
                notes=(f"Duplicate of {original}.",),
            )
            for issue in entry.duplicate_issues
            if issue.state == "opened" and not issue.confidential
        ]

    def plan_merge_request_write(self, entry: IndexEntry, *, should_propose: bool = False) -> PlannedWrite | None:
        """Return the write that creates, updates or closes the merge request of `entry`, or None if none is needed."""
        item, merge_request = entry.item, entry.own_open_merge_request
        item_branch = self.index.branch_prefix + entry.id
        if item is None:
            # Close only a merge request that the sync opened for a task on the default branch.
            if (
                merge_request is None
                or merge_request.source_branch != item_branch
                or "branch" in parse_marker(merge_request.description)
            ):
                return None
            summary = f"close {merge_request.reference} for {entry.id}"
            return PlannedWrite(summary, merge_request, state_event="close", notes=(_format_closing_note(entry),))
        # The file may be a copy of the confidential issue, so it is not written to a merge request either.
        if entry.is_confidential or not (merge_request or entry.is_primary_item or self.should_create_branch(entry)):
            return None

        links = self._format_links(entry, item.path, entry.branch)
        if entry.issue:
            links += f"\n\n{'Closes' if item.kind is Kind.TASK else 'Its issue is'} {entry.issue.reference}"
        options = {} if merge_request else entry.trailer_options
        marker_fields = {name: value for name, value in options.items() if name != "status"}
        marker_fields |= _build_identity_fields(entry, item)
        if self.index.records.issues is not None:  # While issues are disabled, the marker keeps the old iid.
            marker_fields["issue"] = str(entry.issue.iid) if entry.issue else ""
        sections = {"links": links, "file": item.body}
        write = self._build_write(
            entry, merge_request, sections, marker_fields, title=item.title, issuable_type="merge request"
        )

        status = _choose_initial_status(entry, item, should_propose)
        if merge_request is None:
            labels = (item.kind.label, status.label)
            return replace(
                write, title=f"Draft: {write.title}", add_labels=labels, source_branch=entry.branch or item_branch
            )
        # Labels are added only in the first sync. A user who removes them later has opted out of the agents.
        if "item" not in parse_marker(merge_request.description) and not KINDS_BY_LABEL.keys() & merge_request.labels:
            should_keep_status = STATUSES_BY_LABEL.keys() & merge_request.labels and not should_propose
            status_labels = () if should_keep_status else (status.label,)
            write = replace(write, add_labels=(item.kind.label, *status_labels))
        if write.title and merge_request.draft:
            write = replace(write, title=f"Draft: {write.title}")
        return write if write.description is not None else None

    def _is_in_scope(self, entry: IndexEntry) -> bool:
        """Return whether one of `branches` owns `entry`. For an item without a file, its marker names the owner."""
        default_branch = self.index.trees.default_branch
        if entry.item:
            return (entry.branch or default_branch) in self.branches
        issuable = entry.issue or entry.merge_request
        if not (branch := parse_marker(issuable.description if issuable else "").get("branch")):
            return default_branch in self.branches
        if self.index.find_open_merge_request(branch):
            return branch in self.branches
        if not self.index.merge_requests_by_branch.get(branch):
            return False  # `create_work_item` may have created the issue and not yet pushed the branch.
        return default_branch in self.branches or branch in self.branches

    def _build_write(
        self,
        entry: IndexEntry,
        existing: Issue | MergeRequest | None,
        sections: Mapping[str, str],
        marker_fields: Marker,
        *,
        title: str | None = None,
        issuable_type: str = "issue",
    ) -> PlannedWrite:
        """Return the write that sets `sections`, `marker_fields` and `title`. An empty marker field is removed.

        The write's `description` is None if the marker shows that nothing has changed.
        """
        old_marker = parse_marker(existing.description) if existing else {}
        sections = {name: normalize_description_part(text, self.secrets) for name, text in sections.items()}
        digests = {name: compute_text_digest(text) for name, text in sections.items()}
        if title is not None:
            digests["title"] = self._compute_title_digest(title)
        marker = {name: value for name, value in {**old_marker, **marker_fields, **digests}.items() if value}
        action = f"update {existing.reference}" if existing else f"open the {issuable_type}"
        summary = f"{action} for {entry.id}"
        if marker == old_marker:
            return PlannedWrite(summary, existing, marker=marker)

        description = SyncedDescription.parse(existing.description if existing else "")
        has_sections = bool(description.links)
        changes = {
            name: text for name, text in sections.items() if digests[name] != old_marker.get(name) or not has_sections
        }
        if isinstance(existing, Issue) and not has_sections and "file" not in old_marker:
            changes.pop("file", None)  # The task was created from this issue, so the issue already has its text.
        overwritten_edits = [
            text
            for name in changes
            if (text := getattr(description, name))
            and compute_text_digest(text) not in (old_marker.get(name), digests[name])
        ]
        # A title that differs from the file's only by redaction is the user's original, and is kept.
        has_new_title = existing is None or digests.get("title") not in (
            old_marker.get("title", digests.get("title")),
            self._compute_title_digest(existing.title),
        )
        return PlannedWrite(
            summary,
            existing,
            title=title if has_new_title else None,
            # `changes` is already redacted, and the rest is user-written text that must stay as it is.
            description=Unredacted(replace(description, **changes)),
            marker=marker,
            notes=tuple(
                f"{_OVERWRITTEN_EDIT_NOTICE}\n\n{format_code_block(text, 'markdown')}" for text in overwritten_edits
            ),
        )

    def _compute_title_digest(self, title: str) -> str:
        return compute_text_digest(sanitize_title(title, self.secrets))

    def _format_links(self, entry: IndexEntry, path: str, branch: str | None) -> str:
        """Return a line that links to the file `path` on `branch`, and to the parent and the blockers of `entry`."""
        url = f"{self.web_url}/-/blob/{quote(branch or self.index.trees.default_branch)}/{quote(path)}"
        parts = [f"**{entry.kind.title()}** `{entry.id}`, from [{path.rpartition('/')[2]}]({url})"]
        if entry.item and entry.item.parent:
            parts.append(f"Part of {self._format_reference(entry.item.parent)}")
        if entry.item and entry.item.blocked_by:
            parts.append(f"Blocked by {', '.join(map(self._format_reference, entry.item.blocked_by))}")
        return " · ".join(parts)

    def _format_issue_links(self, entry: IndexEntry, path: str, branch: str | None) -> str:
        """Return the result of `_format_links`, followed by a checklist of the children of `entry`."""
        links = self._format_links(entry, path, branch)
        if not (children := self.index.list_children(entry)):
            return links
        checkboxes = list(map(self._format_checkbox, children))
        rows = [
            f"- [{checkbox}] {self._format_reference(child.id)}"
            for checkbox, child in zip(checkboxes, children, strict=True)
        ]
        progress = f"{checkboxes.count('x')} of {len(checkboxes) - checkboxes.count('~')} {children[0].kind}s done:"
        return "\n".join([links, "", progress, "", *rows[:_MAX_LISTED_CHILD_COUNT]])

    def _format_checkbox(self, entry: IndexEntry) -> str:
        if self.index.is_done(entry):
            return "x"
        return "~" if entry.state == "closed" else " "  # GitLab renders "~" as inapplicable.

    def _format_reference(self, item_id: str) -> str:
        """Return `#iid+` if the item has an issue. GitLab expands it to the title, so a rename needs no other write."""
        entry = self.index.get_entry(item_id)
        return f"{entry.issue.reference}+" if entry and entry.issue else f"`{item_id}`"


def _build_identity_fields(entry: IndexEntry, item: WorkItem) -> dict[str, str]:
    return {"item": item.id, "path": item.path, "branch": entry.branch or ""}


def _choose_initial_status(entry: IndexEntry, item: WorkItem, should_propose: bool) -> Status:
    requested_status = Status.PROPOSED if should_propose else entry.trailer_options.get("status")
    default_status = Status.PLANNING if item.kind is Kind.TASK else Status.REVIEW
    return next((status for status in INITIAL_STATUSES if status == requested_status), default_status)


def _format_closing_note(entry: IndexEntry) -> str:
    merge_request = entry.merge_request
    if merge_request and merge_request.state == "closed" and "branch" in parse_marker(merge_request.description):
        return f"Closed, because {merge_request.reference} was closed without merging."
    return f"Closed, because the file of `{entry.id}` is gone from the repository."
