"""The API of one GitLab project. All outgoing text passes through `sanitize_for_gitlab`."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from urllib.parse import quote

from cachetools import TTLCache

from kit_core.domain.gitlab import Branch, Issue, LabelEvent, MergeRequest, Note, PipelineJob, PipelineReport, User
from kit_core.domain.references import IssuableReference
from kit_core.errors import TransientError
from kit_core.gitlab import pipelines
from kit_core.gitlab.errors import InvalidRequestError, NotFoundError, PermissionDeniedError, RequestRefusedError
from kit_core.gitlab.parsing import (
    parse_issue,
    parse_job_log,
    parse_label_event,
    parse_merge_request,
    parse_note,
    parse_project,
    parse_user,
)
from kit_core.gitlab.transport import Json, Transport
from kit_core.text.gitlab_text import sanitize_for_gitlab
from kit_core.text.markdown import escape_inline
from kit_core.text.markers import Marker, add_marker
from kit_core.text.redaction import redact_secrets

LABEL_SIGNATURE = "Kit Agency:"  # The description of every label that Kit Agency creates starts with this.
# Long enough for one job to check all the notes of a thread, and short enough to barely delay a revocation.
ACCESS_CACHE_SECONDS = 5.0
MAX_CACHED_USER_COUNT = 10_000
MAX_LOG_TAIL_BYTES = 256 * 1024
MAX_TITLE_LENGTH = 255
# GitLab registers a pushed branch, and performs a rebase, in a background job.
BRANCH_RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 30)

_NO_MARKER: Marker = frozendict()
_REQUEST_CHANGES_MUTATION = """
mutation($projectPath: ID!, $iid: String!) {
  mergeRequestRequestChanges(input: {projectPath: $projectPath, iid: $iid}) { errors }
}"""


class GitLabProject:
    """Reads and writes one project's branches, merge requests, issues, notes, reviews and pipelines."""

    def __init__(self, transport: Transport, project_id: int, get_current_user: Callable[[], Awaitable[User]]) -> None:
        self.id = project_id
        self.secrets = transport.secrets
        self._transport = transport
        self._get_current_user = get_current_user
        self._base_path = f"/projects/{project_id}"
        self._access_levels: TTLCache[int, int] = TTLCache(MAX_CACHED_USER_COUNT, ACCESS_CACHE_SECONDS)

    async def get_access_level(self, user_id: int) -> int:
        """Return the highest direct or inherited access level of `user_id`, or 0 for a non-member or blocked user."""
        level = self._access_levels.get(user_id)
        if level is None:
            try:
                member = await self._transport.get(f"{self._base_path}/members/all/{user_id}")
                level = member["access_level"] if member.get("state", "active") == "active" else 0
            except NotFoundError:
                level = 0
            self._access_levels[user_id] = level
        return level

    async def get_branch(self, name: str) -> Branch | None:
        try:
            data = await self._transport.get(f"{self._base_path}/repository/branches/{quote(name, safe='')}")
        except NotFoundError:
            return None
        return Branch(data["commit"]["id"], data["protected"], data["can_push"])

    async def is_branch_protected(self, name: str) -> bool:
        """Return whether the branch `name` is protected, or would be if it were created."""
        if branch := await self.get_branch(name):
            return branch.protected
        rules = await self._transport.get_all_pages(f"{self._base_path}/protected_branches")
        return any(re.fullmatch(re.escape(rule["name"]).replace(r"\*", ".*"), name) for rule in rules)

    async def has_file(self, path: str, ref: str) -> bool:
        try:
            await self._transport.get(f"{self._base_path}/repository/files/{quote(path, safe='')}", ref=ref)
        except NotFoundError:
            return False
        return True

    async def list_labels(self) -> dict[str, str]:
        """Return the description of each label by name, including the labels of ancestor groups."""
        rows = await self._transport.get_all_pages(f"{self._base_path}/labels")
        return {row["name"]: row.get("description") or "" for row in rows}

    async def list_foreign_status_labels(self) -> list[str]:
        """Return the `status::` labels that Kit Agency did not create, which the project uses for its own purposes."""
        return [
            name
            for name, description in (await self.list_labels()).items()
            if name.startswith("status::") and not description.startswith(LABEL_SIGNATURE)
        ]

    # Merge requests

    async def get_merge_request(self, iid: int) -> MergeRequest:
        return parse_merge_request(await self._transport.get(self._get_merge_request_path(iid)))

    async def list_merge_requests(
        self,
        *,
        state: str | None = None,
        updated_after: datetime | None = None,
        source_branch: str | None = None,
        labels: Collection[str] | None = None,
    ) -> list[MergeRequest]:
        """Return the merge requests that match every filter and have all of `labels`, oldest first.

        `source_branch` matches only this project's branch, not a fork's.
        """
        rows = await self._list_issuables(
            "merge_requests", updated_after, labels, state=state, source_branch=source_branch
        )
        merge_requests = list(map(parse_merge_request, rows))
        if source_branch:
            # GitLab filters by branch name alone, and anyone can give a fork's branch that name.
            return [merge_request for merge_request in merge_requests if not merge_request.is_from_fork]
        return merge_requests

    async def list_commit_merge_requests(self, sha: str) -> list[MergeRequest]:
        rows = await self._transport.get_all_pages(f"{self._get_commit_path(sha)}/merge_requests")
        return list(map(parse_merge_request, rows))

    async def create_merge_request(
        self,
        source_branch: str,
        target_branch: str,
        title: str,
        description: str,
        labels: Collection[str],
        marker: Marker = _NO_MARKER,
    ) -> MergeRequest:
        """Create a merge request, retrying until GitLab has registered a newly pushed `source_branch`.

        Raises `RequestRefusedError` with status 409 if one is already open between the two branches.
        """
        fields = self._build_text_fields(title, description, marker)
        fields |= {"source_branch": source_branch, "target_branch": target_branch, "labels": _join_labels(labels)}
        # GitLab's form applies these project defaults, and its API does not.
        project = parse_project(await self._transport.get(self._base_path))
        fields |= {"squash": project.squash_by_default, "remove_source_branch": project.remove_source_branch_by_default}
        delays = iter(BRANCH_RETRY_DELAYS_SECONDS)
        while True:
            try:
                return parse_merge_request(await self._transport.post(f"{self._base_path}/merge_requests", **fields))
            except RequestRefusedError as error:
                if "source_branch does not exist" not in error.reason or (delay := next(delays, None)) is None:
                    raise
            await asyncio.sleep(delay)

    async def update_merge_request(
        self,
        iid: int,
        *,
        title: str | None = None,
        description: str | None = None,
        marker: Marker = _NO_MARKER,
        add_labels: Collection[str] = (),
        remove_labels: Collection[str] = (),
        state_event: str | None = None,
    ) -> MergeRequest:
        """Update the fields that are given. `marker` is written only together with `description`."""
        fields = self._build_text_fields(title, description, marker) | {"state_event": state_event}
        data = await self._update_issuable(IssuableReference("!", iid), fields, add_labels, remove_labels)
        return parse_merge_request(data)

    async def accept_merge_request(self, iid: int, sha: str, *, squash: bool = False) -> MergeRequest:
        """Merge the merge request `iid`, provided that its head is still `sha`."""
        path = f"{self._get_merge_request_path(iid)}/merge"
        return parse_merge_request(await self._transport.put(path, sha=sha, squash=squash))

    async def rebase_merge_request(self, iid: int) -> str | None:
        """Start a server-side rebase of the source branch and wait for it. Returns GitLab's error message, if any."""
        path = self._get_merge_request_path(iid)
        await self._transport.put(f"{path}/rebase")
        for delay in BRANCH_RETRY_DELAYS_SECONDS:
            data = await self._transport.get(path, include_rebase_in_progress=True)
            if not data.get("rebase_in_progress"):
                return data.get("merge_error") or None
            await asyncio.sleep(delay)
        raise TransientError(f"GitLab has not finished rebasing !{iid}")

    # Issues

    async def get_issue(self, iid: int) -> Issue:
        return parse_issue(await self._transport.get(self._get_issuable_path(IssuableReference("#", iid))))

    async def list_issues(
        self,
        *,
        state: str | None = None,
        updated_after: datetime | None = None,
        labels: Collection[str] | None = None,
    ) -> list[Issue]:
        """Return the issues that match every filter and have all of `labels`, oldest first."""
        return list(map(parse_issue, await self._list_issuables("issues", updated_after, labels, state=state)))

    async def create_issue(
        self, title: str, description: str, labels: Collection[str] = (), marker: Marker = _NO_MARKER
    ) -> Issue:
        fields = self._build_text_fields(title, description, marker)
        try:
            data = await self._transport.post(f"{self._base_path}/issues", labels=_join_labels(labels), **fields)
        except PermissionDeniedError as error:
            hint = "Check that the project has issues turned on, under Settings > General"
            raise PermissionDeniedError(f"{error}. {hint}", error.reason) from None
        return parse_issue(data)

    async def update_issue(
        self,
        iid: int,
        *,
        title: str | None = None,
        description: str | None = None,
        marker: Marker = _NO_MARKER,
        add_labels: Collection[str] = (),
        remove_labels: Collection[str] = (),
        state_event: str | None = None,
    ) -> Issue:
        """Update the fields that are given. `marker` is written only together with `description`."""
        fields = self._build_text_fields(title, description, marker) | {"state_event": state_event}
        return parse_issue(await self._update_issuable(IssuableReference("#", iid), fields, add_labels, remove_labels))

    # Label events and notes

    async def list_label_events(self, issuable: IssuableReference) -> list[LabelEvent]:
        rows = await self._transport.get_all_pages(f"{self._get_issuable_path(issuable)}/resource_label_events")
        return sorted(map(parse_label_event, rows), key=lambda event: event.id)

    async def list_notes(self, issuable: IssuableReference) -> list[Note]:
        """Return all notes of `issuable`, including system notes, oldest first."""
        discussions = await self._transport.get_all_pages(f"{self._get_issuable_path(issuable)}/discussions")
        notes_by_id = {
            note["id"]: parse_note(note, discussion["id"]) for discussion in discussions for note in discussion["notes"]
        }
        return [notes_by_id[note_id] for note_id in sorted(notes_by_id)]

    async def add_note(
        self, issuable: IssuableReference, text: str, marker: Marker, *, discussion_id: str | None = None
    ) -> Note:
        """Post `text` as a reply in `discussion_id`, or as a top-level note.

        GitLab does not return the discussion of a top-level note, so that result has an empty `discussion_id`.
        """
        path = (
            self._get_discussion_path(issuable, discussion_id) if discussion_id else self._get_issuable_path(issuable)
        )
        data = await self._transport.post(f"{path}/notes", body=self._build_body(text, marker))
        return parse_note(data, discussion_id or "")

    async def edit_note(self, issuable: IssuableReference, note_id: int, text: str, marker: Marker) -> None:
        await self._transport.put(self._get_note_path(issuable, note_id), body=self._build_body(text, marker))

    async def delete_note(self, issuable: IssuableReference, note_id: int) -> None:
        with suppress(NotFoundError):
            await self._transport.delete(self._get_note_path(issuable, note_id))

    async def is_individual_note(self, issuable: IssuableReference, discussion_id: str) -> bool:
        """Return whether the discussion is a single comment. The first reply turns that into a resolvable thread."""
        discussion = await self._transport.get(self._get_discussion_path(issuable, discussion_id))
        return bool(discussion["individual_note"])

    async def add_thread(
        self,
        merge_request: MergeRequest,
        text: str,
        marker: Marker,
        *,
        path: str | None = None,
        old_path: str | None = None,
        line: int | None = None,
        old_line: int | None = None,
    ) -> Note:
        """Start a resolvable thread on the diff line that `path` and `line` or `old_line` identify.

        If GitLab rejects the position, the thread is not attached to the diff, and its text starts with the location.
        """
        discussions_path = f"{self._get_issuable_path(merge_request.reference)}/discussions"
        # A finding's marker contains agent-written text. Other markers are identifiers, and must not be redacted.
        marker = {name: redact_secrets(value, self.secrets) for name, value in marker.items()}
        line_number, discussion = line or old_line, None
        if path and merge_request.diff_refs and line_number:
            location = {"new_path": path, "old_path": old_path or path, "new_line": line, "old_line": old_line}
            position = {"position_type": "text", **asdict(merge_request.diff_refs)}
            position |= {name: value for name, value in location.items() if value}
            with suppress(InvalidRequestError):  # the line is not in GitLab's diff
                body = self._build_body(text, marker)
                discussion = await self._transport.post(discussions_path, body=body, position=position)
        if discussion is None:
            if path:
                line_suffix = f":{line_number}" if line_number else ""
                text = f"**{escape_inline(path)}{line_suffix}**\n\n{text}"
            discussion = await self._transport.post(discussions_path, body=self._build_body(text, marker))
        return parse_note(discussion["notes"][0], discussion["id"])

    async def resolve_thread(self, iid: int, discussion_id: str) -> None:
        await self._transport.put(self._get_discussion_path(IssuableReference("!", iid), discussion_id), resolved=True)

    async def comment_on_commit(self, sha: str, text: str) -> None:
        """Post `text` on the commit `sha`, unless it has that comment already. GitLab notifies the commit's author."""
        path, body = f"{self._get_commit_path(sha)}/comments", self._build_body(text, _NO_MARKER)
        if not any(row["note"].strip() == body.strip() for row in await self._transport.get_all_pages(path)):
            await self._transport.post(path, note=body)

    async def award_emoji(self, issuable: IssuableReference, name: str, note_id: int | None = None) -> None:
        """Add the reaction `name` to the note `note_id`, or else to `issuable`. Idempotent."""
        path = self._get_note_path(issuable, note_id) if note_id else self._get_issuable_path(issuable)
        with suppress(NotFoundError):  # GitLab responds with 404 if the reaction exists already.
            await self._transport.post(f"{path}/award_emoji", name=name)

    # Reviews

    async def list_approvers(self, iid: int) -> list[User]:
        data = await self._transport.get(f"{self._get_merge_request_path(iid)}/approvals")
        return [parse_user(approval["user"]) for approval in data.get("approved_by") or ()]

    async def approve_merge_request(self, iid: int, sha: str) -> None:
        """Approve the merge request `iid` at the head `sha`.

        Raises `RequestRefusedError` with status 401 if the token's user has approved already or may not approve, and
        with status 409 if `sha` is no longer the head.
        """
        await self._transport.post(f"{self._get_merge_request_path(iid)}/approve", sha=sha)

    async def revoke_approval(self, iid: int) -> None:
        with suppress(NotFoundError):  # GitLab responds with 404 if the token's user has not approved.
            await self._transport.post(f"{self._get_merge_request_path(iid)}/unapprove")

    async def reset_approvals(self, iid: int) -> None:
        """Remove every user's approval. Refused with 401 unless the token is a project or group access token."""
        await self._transport.put(f"{self._get_merge_request_path(iid)}/reset_approvals")

    async def request_changes(self, merge_request: MergeRequest, project_path: str) -> bool:
        """Set the review state of the token's user to "requested changes", and return whether that succeeded.

        Only a reviewer has a review state. The user is assigned as one only if that replaces no other reviewer.
        """
        current_user, path = await self._get_current_user(), self._get_issuable_path(merge_request.reference)
        try:
            review_states = {row["user"]["id"]: row["state"] for row in await self._transport.get(f"{path}/reviewers")}
            if review_states.get(current_user.id) == "requested_changes":
                return True
            reviewer_ids = set(review_states)
            if not reviewer_ids:
                data = await self._transport.put(path, reviewer_ids=[current_user.id])
                reviewer_ids = {reviewer["id"] for reviewer in data.get("reviewers") or ()}
            # GitLab posts its system note before it checks the reviewer, so a failed mutation would leave a false note.
            if current_user.id not in reviewer_ids:
                return False
            response = await self._transport.post(
                f"{self._transport.url}/api/graphql",
                query=_REQUEST_CHANGES_MUTATION,
                variables={"projectPath": project_path, "iid": str(merge_request.iid)},
            )
        except RequestRefusedError:
            return False
        result = (response.get("data") or {}).get("mergeRequestRequestChanges")
        return result is not None and not result["errors"]

    # Pipelines

    async def get_head_pipeline(self, merge_request: MergeRequest, head_sha: str) -> PipelineReport | None:
        return await pipelines.get_head_pipeline(self._transport, self.id, merge_request, head_sha)

    async def list_commit_statuses(self, sha: str) -> list[PipelineJob]:
        """Return the latest CI job or external status of each name on the commit `sha`."""
        rows = await self._transport.get_all_pages(f"{self._get_commit_path(sha)}/statuses")
        return pipelines.parse_latest_jobs(rows)

    async def set_commit_status(
        self,
        sha: str,
        name: str,
        state: str,
        *,
        ref: str,
        pipeline_id: int | None = None,
        description: str = "",
        url: str | None = None,
    ) -> int | None:
        """Set the external status `name` of the commit `sha`, and return the id of the pipeline that contains it.

        GitLab adds the status to `pipeline_id`, else to the newest pipeline on `ref`, else to a new pipeline.
        If the status already has `state`, GitLab does not report its pipeline, and `pipeline_id` is returned.
        """
        # Never send both: GitLab requires them to match, and a merge request pipeline runs on a ref of its own.
        fields: Json = {"pipeline_id": pipeline_id} if pipeline_id else {"ref": ref}
        fields |= {"name": name, "description": sanitize_title(description, self.secrets) or None, "target_url": url}
        path = f"{self._base_path}/statuses/{quote(sha, safe='')}"
        try:
            data = await self._transport.post(path, state=state, **fields)
        except RequestRefusedError as error:
            if f"from :{state}" in error.reason:
                return pipeline_id
            if state != "skipped" or "state does not have a valid value" not in error.reason:
                raise
            data = await self._transport.post(path, state="canceled", **fields)  # Older versions lack "skipped".
        actual_pipeline_id: int | None = data.get("pipeline_id", pipeline_id)
        return actual_pipeline_id

    async def get_job_log(self, job_id: int) -> str:
        """Return the last `MAX_LOG_TAIL_BYTES` of the CI job's log, as plain text with secrets redacted."""
        tail = await self._transport.get_response_tail(f"{self._base_path}/jobs/{job_id}/trace", MAX_LOG_TAIL_BYTES)
        return redact_secrets(parse_job_log(tail), self.secrets)

    # Request building

    def _get_issuable_path(self, issuable: IssuableReference) -> str:
        return f"{self._base_path}/{'merge_requests' if issuable.is_merge_request else 'issues'}/{issuable.iid}"

    def _get_merge_request_path(self, iid: int) -> str:
        return self._get_issuable_path(IssuableReference("!", iid))

    def _get_discussion_path(self, issuable: IssuableReference, discussion_id: str) -> str:
        return f"{self._get_issuable_path(issuable)}/discussions/{quote(discussion_id, safe='')}"

    def _get_note_path(self, issuable: IssuableReference, note_id: int) -> str:
        return f"{self._get_issuable_path(issuable)}/notes/{note_id}"

    def _get_commit_path(self, sha: str) -> str:
        return f"{self._base_path}/repository/commits/{quote(sha, safe='')}"

    def _build_body(self, text: str, marker: Marker) -> str:
        return add_marker(sanitize_for_gitlab(text, self.secrets), marker)

    def _build_text_fields(self, title: str | None, description: str | None, marker: Marker) -> Json:
        return {
            "title": None if title is None else sanitize_title(title, self.secrets),
            "description": None if description is None else self._build_body(description, marker),
        }

    async def _list_issuables(
        self, resource: str, updated_after: datetime | None, labels: Collection[str] | None, **query: str | None
    ) -> list[Json]:
        # In creation order, a row that is created or updated between two page requests cannot cause another to be
        # skipped. It can cause a duplicate, which is removed below.
        rows = await self._transport.get_all_pages(
            f"{self._base_path}/{resource}",
            order_by="created_at",
            sort="asc",
            updated_after=updated_after and updated_after.isoformat(),
            labels=_join_labels(labels or ()),
            **query,
        )
        return sorted({row["iid"]: row for row in rows}.values(), key=lambda row: row["iid"])

    async def _update_issuable(
        self, issuable: IssuableReference, fields: Json, add_labels: Collection[str], remove_labels: Collection[str]
    ) -> Json:
        """Apply the changes and return the updated JSON. Raises `RequestRefusedError` if GitLab ignored a label."""
        # Never send `labels`: it replaces the whole set, and would remove a label that a user added concurrently.
        fields |= {"add_labels": _join_labels(add_labels), "remove_labels": _join_labels(remove_labels)}
        changes = {name: value for name, value in fields.items() if value is not None}
        path = self._get_issuable_path(issuable)
        data: Json = await (self._transport.put(path, **changes) if changes else self._transport.get(path))
        if missing_labels := {*add_labels} - {*remove_labels} - {*data["labels"]}:
            names = ", ".join(sorted(missing_labels))
            message = f"GitLab did not add {names} to {issuable}: the token needs the Developer role"
            raise PermissionDeniedError(message)
        return data


def sanitize_title(text: str, secrets: Collection[str]) -> str:
    """Return `text` as GitLab will store it: one sanitized line of at most `MAX_TITLE_LENGTH` characters."""
    line = sanitize_for_gitlab(" ".join(text.split()), secrets)
    return line if len(line) <= MAX_TITLE_LENGTH else line[: MAX_TITLE_LENGTH - 1] + "…"


def _join_labels(labels: Collection[str]) -> str | None:
    return ",".join(labels) or None
