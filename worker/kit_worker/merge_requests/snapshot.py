"""A merge request as one job knows it: GitLab's current data, the stored state, and the jobs that must follow."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from kit_core.domain.gitlab import Issue, LabelEvent, MergeRequest, PipelineReport
from kit_core.domain.jobs import JobRequest
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState, Verdict
from kit_core.domain.reasons import Reason
from kit_core.domain.references import IssuableReference
from kit_core.domain.status import DESIGN_APPROVED_LABEL, KINDS_BY_LABEL, STATUSES_BY_LABEL, Kind, Status
from kit_core.errors import KitError
from kit_core.gitlab.errors import RequestRefusedError
from kit_core.policy.discussion import Discussion
from kit_core.policy.job_requests import build_sync_request
from kit_core.policy.label_history import replay_label_history
from kit_core.store.db import Connection
from kit_core.store.events import RoutedEvent, record_events
from kit_core.store.merge_requests import MergeRequestRow, get_merge_request_row, save_merge_request_row
from kit_core.store.queue import enqueue_jobs, wake_parked_jobs
from kit_core.text.markers import parse_marker
from kit_worker.jobs.authorization import is_authorized
from kit_worker.jobs.context import JobContext
from kit_worker.runtime.results import Completed, Failed

_WORKFLOW_LABELS = frozenset({*KINDS_BY_LABEL, *STATUSES_BY_LABEL, DESIGN_APPROVED_LABEL})


class BranchDeletedError(KitError):
    """The source or the target branch no longer exists."""


@dataclass
class MergeRequestSnapshot:
    context: JobContext
    merge_request: MergeRequest
    discussion: Discussion
    row: MergeRequestRow
    labels: LabelState = field(default_factory=LabelState)
    label_events: list[LabelEvent] = field(default_factory=list)
    heads: dict[str, str | None] | None = None  # by branch, from git, which never lags behind a push as the API can
    # Committed with the row:
    successor_jobs: list[JobRequest] = field(default_factory=list)
    routed_events: list[RoutedEvent] = field(default_factory=list)
    should_wake_lane: bool = False  # a job that is parked for an earlier status or pipeline can continue
    edited_status_note: str = ""  # its body, once this job has edited it
    # Read from GitLab on first use, and again after `refresh_snapshot`:
    _approver_ids: set[int | None] | None = None
    _pipelines: dict[str, PipelineReport | None] = field(default_factory=dict)  # by head
    _issues: dict[int, Issue | None] = field(default_factory=dict)

    @classmethod
    async def load_snapshot(cls, context: JobContext, *, should_fetch: bool = False) -> Self:
        """Read the merge request of the job's lane. With `should_fetch`, also fetch its branches in parallel."""
        reference, gitlab = context.issuable, context.gitlab
        async with context.begin_read() as conn:
            stored_row = await get_merge_request_row(conn, context.project.id, reference.iid)
        row = stored_row or MergeRequestRow(context.project.id, reference.iid)
        source, target = row.workflow_state.source_branch, row.workflow_state.target_branch
        merge_request, label_events, discussion, heads = await asyncio.gather(
            gitlab.get_merge_request(reference.iid),
            gitlab.list_label_events(reference),
            context.load_discussion(),
            context.project.fetch_branches(source, target) if should_fetch and source and target else asyncio.sleep(0),
        )
        snapshot = cls(context, merge_request, discussion, row)
        snapshot._restore_from_status_note(has_row=stored_row is not None)
        if (source, target) == (merge_request.source_branch, merge_request.target_branch):
            snapshot.heads = heads
        await snapshot.apply_label_events(label_events)
        return snapshot

    @property
    def state(self) -> MergeRequestState:
        """The stored state. A change of status or patch replaces the object, so do not keep it across one."""
        return self.row.workflow_state

    @state.setter
    def state(self, state: MergeRequestState) -> None:
        self.row.workflow_state = state

    @property
    def reference(self) -> IssuableReference:
        return self.merge_request.reference

    @property
    def is_open(self) -> bool:
        return self.merge_request.state == "opened"

    @property
    def marker(self) -> dict[str, str]:
        return parse_marker(self.merge_request.description)

    @property
    def turn_key(self) -> str:
        return self.state.get_turn_key(self.labels)

    @property
    def is_managed(self) -> bool:
        """Whether it has a status or needs one, from a label that is not older than the project's connection."""
        event = self.labels.status_event or self.labels.pending_event
        if event is None or self.merge_request.is_from_fork:
            return False
        return event.at >= self.context.project.row.connected_at or bool(self.row.status or self.discussion.status_note)

    @property
    def is_user_design(self) -> bool:
        """Whether it is a spec or epic that a user wrote, which agents edit only when they are mentioned."""
        is_agent_draft = self.marker.get("by") == "agent" or Status.PLANNING in self.labels.visited_statuses
        return self.labels.kind in (Kind.SPEC, Kind.EPIC) and not is_agent_draft

    @property
    def notified_username(self) -> str | None:
        """The user who requested the work, else the merge request's author unless that is the bot."""
        author = self.merge_request.author
        return self.state.requester or (
            author.username if author and author.id not in self.context.own_account_ids else None
        )

    def _restore_from_status_note(self, *, has_row: bool) -> None:
        """Take the verdicts from the status note if it is newer than the row, as after a lost or restored database."""
        if (note := self.discussion.status_note) is None:
            return
        marker, state = self.discussion.get_marker(note), self.state
        entered_event_id = int(marker.get("entered", 0))
        if has_row and entered_event_id <= state.entered_event_id:
            return
        state.entered_event_id, state.patch_id = entered_event_id, marker.get("patch") or None
        state.head, state.base, state.verdict_basis = (marker.get(key) or None for key in ("head", "base", "basis"))
        state.head_seen_at = self.context.now
        state.target_branch = None  # so that the patch is compared with the branches again
        state.verdicts = {
            status: state.verdicts[status]
            if state.has_passed(status)
            else Verdict(patch=state.patch_id or "", passed=True)
            for status in map(Status, filter(None, marker.get("passed", "").split(",")))
        }

    async def apply_label_events(self, label_events: list[LabelEvent]) -> None:
        """Authorize the new ones among `label_events`, and derive `labels` from all of them."""
        state, own_account_ids = self.state, self.context.own_account_ids
        own_event_ids = (event.id for event in label_events if event.user and event.user.id in own_account_ids)
        state.own_label_event_ids = sorted({*state.own_label_event_ids, *own_event_ids})
        for event in label_events:
            if event.id > state.last_label_event_id:
                state.last_label_event_id = event.id
                if event.label in _WORKFLOW_LABELS and await is_authorized(self.context, event.user):
                    state.user_label_event_ids.append(event.id)
        self.label_events = label_events
        self.labels = replay_label_history(
            label_events,
            own_event_ids=set(state.own_label_event_ids),
            user_event_ids=set(state.user_label_event_ids),
            is_opened_by_bot=bool(self.marker),
            kinds_only=self.context.project.row.kinds_only,
        )
        state.requester = self.labels.requester.username if self.labels.requester else self.marker.get("for")

    async def refresh_snapshot(self, *, should_read_notes: bool) -> None:
        """Read again what a user may have changed while a flow ran. Only the notes show an objection."""
        context, merge_request = self.context, self.merge_request
        self.merge_request, label_events, self.heads = await asyncio.gather(
            context.gitlab.get_merge_request(merge_request.iid),
            context.gitlab.list_label_events(self.reference),
            context.project.fetch_branches(merge_request.source_branch, merge_request.target_branch),
        )
        self._approver_ids, self._pipelines, self._issues = None, {}, {}
        await self.apply_label_events(label_events)
        if should_read_notes:
            await self.refresh_notes()

    async def refresh_notes(self) -> None:
        self.discussion = await self.context.load_discussion()

    async def get_approver_ids(self) -> set[int | None]:
        """Return the users whose approval GitLab shows. A caller that changes an approval updates this set."""
        if self._approver_ids is None:
            self._approver_ids = {user.id for user in await self.context.gitlab.list_approvers(self.reference.iid)}
        return self._approver_ids

    async def get_head_pipeline(self, head: str) -> PipelineReport | None:
        if head not in self._pipelines:
            self._pipelines[head] = await self.context.gitlab.get_head_pipeline(self.merge_request, head)
        return self._pipelines[head]

    def invalidate_pipelines(self) -> None:
        self._pipelines = {}

    async def get_issue(self, iid: int) -> Issue | None:
        """Return the issue, or None if it does not exist or the bot may not read it."""
        if iid not in self._issues:
            issue = None
            with suppress(RequestRefusedError):
                issue = await self.context.gitlab.get_issue(iid)
            self._issues[iid] = issue
        return self._issues[iid]

    async def get_branch_heads(self) -> tuple[str, str]:
        """Return the heads of the source and the target branch. Raises BranchDeletedError."""
        source, target = self.merge_request.source_branch, self.merge_request.target_branch
        if self.heads is None or not self.heads.keys() >= {source, target}:
            self.heads = await self.context.project.fetch_branches(source, target)
        source_sha, target_sha = self.heads[source], self.heads[target]
        if source_sha is None or target_sha is None:
            raise BranchDeletedError(f"the branch `{source if source_sha is None else target}` no longer exists")
        return source_sha, target_sha

    def request_sync(self, head: str) -> None:
        """Enqueue a sync of the source branch at `head`, if the merge request belongs to a work item."""
        if "item" in self.marker:
            self.successor_jobs.append(
                build_sync_request(self.row.project_id, self.merge_request.source_branch, f"commit:{head}")
            )

    async def write_row(self, conn: Connection) -> None:
        row, labels, now = self.row, self.labels, self.context.now
        row.title, row.web_url = self.merge_request.title, self.merge_request.web_url
        if self.is_open:  # another state is recorded only by the job that cleans up after it
            row.state = self.merge_request.state
        row.status, row.cycles = labels.status if self.is_managed else None, labels.cycle_count
        row.kind = labels.kind if labels.status or labels.has_kind else None
        row.work_item = self.marker.get("item")
        await save_merge_request_row(conn, row, now, self.context.secrets)
        if self.should_wake_lane:
            await wake_parked_jobs(conn, now, project_id=row.project_id, lane=self.context.job.lane)
        await record_events(conn, self.routed_events, now)

    async def save_state(self) -> None:
        """Commit the read positions together with the jobs that they produced, so that neither is lost alone."""
        async with self.context.begin_write() as conn:
            await self.write_row(conn)
            if self.successor_jobs:
                await enqueue_jobs(conn, self.successor_jobs, self.context.now)
        self.successor_jobs, self.routed_events = [], []

    def complete_job(self, reason: Reason, *, has_failed: bool = False, result: object = None) -> Completed:
        """Return a job result that commits the row and the successors."""
        return (Failed if has_failed else Completed)(reason, result, tuple(self.successor_jobs), self.write_row)
