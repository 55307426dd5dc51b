"""Exports the GitLab comments on a work item to its `notes.md`.

The commit is postponed whenever it could prevent a merge request from merging.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from kit_core.domain.gitlab import DEVELOPER_ACCESS, Issue, MergeRequest, Note, User
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.gitlab.errors import RequestRefusedError
from kit_core.text.markers import parse_marker, strip_marker
from kit_core.text.mentions import has_bot_name
from kit_core.text.redaction import has_credential, redact_credentials
from kit_sync.apply import get_or_create_merge_request, post_sync_note_once
from kit_sync.context import SyncContext
from kit_sync.index import IndexEntry, WorkItemIndex, is_merge_request_open
from kit_sync.loader import read_branch_tips
from kit_sync.notes import ExportedComment, is_notes_file_stale, render_notes_file
from kit_sync.trees import BranchTip, BranchTrees, get_notes_path

_MERGE_REQUEST_TITLE = "Record comments in notes.md"
_MERGE_REQUEST_DESCRIPTION = (
    "Comments on specs, epics and tasks, copied into the `notes.md` beside each. "
    "New comments are added here until you merge it. It changes no other file."
)


@dataclass(frozen=True)
class NotesCommitResult:
    message: str
    head: str | None = None  # The new head of the item's merge request, if a commit was pushed to it.


async def commit_notes(
    context: SyncContext, index: WorkItemIndex, entry: IndexEntry, min_access_level: int = DEVELOPER_ACCESS
) -> NotesCommitResult:
    """Update the `notes.md` of `entry` on the branch of its open merge request, or else for the default branch.

    Raises `StaleRefError` if the branch changed concurrently.
    """
    merge_request = entry.open_merge_request
    if entry.item is None or (entry.branch and not merge_request):
        return NotesCommitResult(f"{entry.id} has no file on the default branch or in an open merge request")
    if merge_request and context.config.notes == "merge":
        return NotesCommitResult(f"the notes of {entry.id} wait until {merge_request.reference} is merged")
    comments = await list_exported_comments(context, entry, min_access_level)
    await _report_credentials(context, comments)
    committer = _NotesCommitter(context, index.trees, entry, comments)
    if merge_request:
        return await committer.commit_to_merge_request(merge_request)
    return await committer.commit_to_default_branch()


async def list_exported_comments(
    context: SyncContext, entry: IndexEntry, min_access_level: int = DEVELOPER_ACCESS
) -> list[ExportedComment]:
    """Return the comments on the issue and the merge requests of `entry`, with credentials redacted.

    Internal notes, confidential issues and other bots' comments are excluded. A comment whose author is below
    `min_access_level` has no body.
    """
    issuables: list[Issue | MergeRequest] = [*entry.merge_requests]
    if entry.issue and not entry.is_confidential:
        issuables.append(entry.issue)
    note_lists = await asyncio.gather(*(context.api.list_notes(issuable.reference) for issuable in issuables))
    comments = [
        (issuable, note)
        for issuable, notes in zip(issuables, note_lists, strict=True)
        for note in notes
        if _is_exportable(note)
    ]
    own_ids = await context.gitlab.get_own_account_ids()

    async def is_trusted(user: User) -> bool:
        return user.id in own_ids or await context.api.get_access_level(user.id or 0) >= min_access_level

    async def is_bot(user: User) -> bool:
        return has_bot_name(user) or (user.id is not None and await context.gitlab.is_bot(user.id))

    # Each commit starts a pipeline, and a bot may post or edit a comment for each pipeline, which would loop forever.
    bots = {author for author in {note.author for _, note in comments} if author and await is_bot(author)}
    comments = [(issuable, note) for issuable, note in comments if note.author not in bots or parse_marker(note.body)]
    trusted_authors = {
        author for author in {note.author for _, note in comments} if author and await is_trusted(author)
    }
    secrets = context.api.secrets

    def build_comment(issuable: Issue | MergeRequest, note: Note) -> ExportedComment:
        body = strip_marker(note.body) if note.author in trusted_authors else None
        is_redacted = body is not None and has_credential(body, secrets)
        return ExportedComment(
            id=note.id,
            author=note.author.username if note.author else "a deleted user",
            created_at=note.created_at,
            location=f"{issuable.reference} {note.path}" if note.path else str(issuable.reference),
            url=f"{issuable.web_url}#note_{note.id}",
            body=body and redact_credentials(body, secrets),
            is_deferred=bool(parse_marker(note.body)) or body is None,
            redacted_issuable=issuable.reference if is_redacted else None,
        )

    return await asyncio.to_thread(lambda: [build_comment(issuable, note) for issuable, note in comments])


def _is_exportable(note: Note) -> bool:
    marker = parse_marker(note.body)
    return not (note.system or note.internal or marker.get("note") == "status" or "sync" in marker)


async def _report_credentials(context: SyncContext, comments: Sequence[ExportedComment]) -> None:
    """Post one note for each user's comment in `comments` from which a credential was removed."""
    for comment in comments:
        if comment.redacted_issuable and not comment.is_deferred:
            text = (
                f"[This comment]({comment.url}) appears to contain a credential, which is left out of its copy in "
                "`notes.md`. If the credential is real, revoke it and edit the comment."
            )
            with suppress(RequestRefusedError):  # A locked discussion must not prevent the commit.
                await post_sync_note_once(context.api, comment.redacted_issuable, text)


class _NotesCommitter:
    """Commits `comments` to the `notes.md` of `entry`.

    Commits that cannot go directly to the default branch are collected on the notes branch, which all items share.
    """

    def __init__(
        self, context: SyncContext, trees: BranchTrees, entry: IndexEntry, comments: Sequence[ExportedComment]
    ) -> None:
        self._context = context
        self._repo = context.repo
        self._trees = trees
        self._item_id = entry.id
        self._path = get_notes_path(entry.path)
        self._comments = comments
        self._notes_branch = f"{context.config.branch_prefix}+notes"  # No work item id contains "+".
        self._commit_subject = f"Copy the comments on {entry.id} to its notes"
        self._up_to_date_result = NotesCommitResult(f"the notes of {entry.id} are up to date")

    async def commit_to_merge_request(self, merge_request: MergeRequest) -> NotesCommitResult:
        """Push to the source branch of `merge_request`, unless that could reset an approval or cause a conflict."""
        tip, reference = self._trees.branches.get(merge_request.source_branch), merge_request.reference
        if tip is None or merge_request.state != "opened":
            return NotesCommitResult(f"{reference} is being merged or closed")
        if not (changes := await self._build_changes(tip.sha)):
            return self._up_to_date_result
        postponed_message = f"the notes wait until {reference} is merged"
        if merge_request.auto_merge or await self._has_user_approval(merge_request):
            return NotesCommitResult(f"{postponed_message}, since a push could reset a user's approval")
        _, notes_tip = await self._read_notes_branch()
        if await self._has_file_changed(tip.base, self._trees.sha) or (
            notes_tip and await self._has_file_changed(notes_tip.base, notes_tip.sha)
        ):
            return NotesCommitResult(f"{postponed_message}, since they would conflict with its target")
        # No [skip ci]: a skipped pipeline does not satisfy "pipelines must succeed".
        head = await self._repo.commit_files(tip.sha, changes, self._commit_subject)
        await self._repo.push_commit(head, merge_request.source_branch, expected=tip.sha)
        return NotesCommitResult(f"committed the notes of {self._item_id} to {reference}", head)

    async def commit_to_default_branch(self) -> NotesCommitResult:
        """Push to the default branch if that is safe, or else to the notes branch and open its merge request."""
        context, default_sha = self._context, self._trees.sha
        remote_head, notes_tip = await self._read_notes_branch()
        if not notes_tip and not await self._build_changes(default_sha):
            return self._up_to_date_result
        branch = await context.api.get_branch(context.default_branch)
        # Under the other merge methods, each commit to the default branch makes every merge request need a rebase.
        if not notes_tip and branch and not branch.protected and context.project.merge_method == "merge":
            changes = await self._build_changes(default_sha)
            head = await self._repo.commit_files(default_sha, changes, f"{self._commit_subject}\n\n[skip ci]")
            await self._repo.push_commit(head, context.default_branch, expected=default_sha)
            return NotesCommitResult(f"committed the notes of {self._item_id} to {context.default_branch}")

        head = await self._resolve_conflicts(notes_tip) if notes_tip else default_sha
        if changes := await self._build_changes(head):
            head = await self._repo.commit_files(head, changes, self._commit_subject)
        if head != remote_head:
            await self._repo.push_commit(head, self._notes_branch, expected=remote_head)
        merge_request = await get_or_create_merge_request(
            context, self._notes_branch, _MERGE_REQUEST_TITLE, _MERGE_REQUEST_DESCRIPTION
        )
        return NotesCommitResult(f"the notes of {self._item_id} are in {merge_request.reference}")

    async def _has_user_approval(self, merge_request: MergeRequest) -> bool:
        own_ids = await self._context.gitlab.get_own_account_ids()
        return any(user.id not in own_ids for user in await self._context.api.list_approvers(merge_request.iid))

    async def _has_file_changed(self, old_sha: str, new_sha: str) -> bool:
        old_entries = await self._repo.list_tree_entries(old_sha, self._path)
        return old_entries != await self._repo.list_tree_entries(new_sha, self._path)

    async def _build_changes(self, sha: str) -> dict[str, bytes | None]:
        """Return the new `notes.md` by path, or nothing if the one at `sha` is current or is not a regular file."""
        file = (await self._repo.read_files(sha, self._path)).get(self._path)
        existing = file.data if file else None
        if (file and not file.mode.startswith("100")) or not is_notes_file_stale(existing, self._comments):
            return {}
        return {self._path: render_notes_file(existing, self._comments)}

    async def _read_notes_branch(self) -> tuple[str | None, BranchTip | None]:
        """Return the remote head of the notes branch, and its tip unless that head was already merged or closed."""
        head = (await self._repo.fetch_branches(self._notes_branch))[self._notes_branch]
        if head is None:
            return None, None
        merge_requests = await self._context.api.list_merge_requests(source_branch=self._notes_branch)
        is_open = any(map(is_merge_request_open, merge_requests))
        if not is_open and any(merge_request.sha == head for merge_request in merge_requests):
            return head, None
        tips = await read_branch_tips(self._repo, self._trees.sha, {self._notes_branch: head})
        return head, tips.get(self._notes_branch)

    async def _resolve_conflicts(self, notes_tip: BranchTip) -> str:
        """Merge the default branch into `notes_tip` if they conflict or the new commit would, and return the head.

        The default branch's version of a conflicting file wins. The item's next export restores its comments.
        """
        default_sha = self._trees.sha
        tree, conflicting_paths = await self._repo.merge_trees(notes_tip.sha, default_sha)
        if not conflicting_paths and not await self._has_file_changed(notes_tip.base, default_sha):
            return notes_tip.sha
        if not all(path.startswith(f"{SLOPKIT_DIRECTORY}/") for path in conflicting_paths):
            return notes_tip.sha  # A user committed other files to the branch, and must resolve those conflicts.
        parents, subject = [notes_tip.sha, default_sha], f"Merge {self._context.default_branch}"
        sha = await self._repo.commit_tree(tree, parents, subject)
        if resolutions := {path: await self._repo.read_file(default_sha, path) for path in conflicting_paths}:
            sha = await self._repo.commit_files(sha, resolutions, subject)
        return await self._repo.commit_tree(f"{sha}^{{tree}}", parents, subject)
