"""Rebuilds a project's stored state from GitLab and git, after the database is lost.

Answered requests are stored as known causes, unanswered ones are enqueued, and waits for a user are restored. All of it
is one transaction, and an existing row is kept, so a second run changes nothing.
"""

import asyncio
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from kit_core.domain.causes import STATUS_TURN, Cause
from kit_core.domain.events import Event
from kit_core.domain.gitlab import Issue, MergeRequest
from kit_core.domain.jobs import Job, JobKind, JobRequest, JobScope, Routing
from kit_core.domain.label_state import LabelState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import KINDS_BY_LABEL, STATUSES_BY_LABEL, Kind
from kit_core.messages.merge_requests import RESTORED_WAIT_DESCRIPTIONS
from kit_core.operations.ownership import claim_project
from kit_core.policy.discussion import Discussion
from kit_core.policy.job_requests import (
    SPLIT_FLOWS,
    build_default_branch_request,
    build_reconcile_request,
    build_sync_request,
    build_turn_request,
)
from kit_core.policy.routing import route_event
from kit_core.store.causes import NO_JOB_ID, insert_completed_causes
from kit_core.store.db import Connection
from kit_core.store.events import RoutedEvent, record_events
from kit_core.store.job_control import cancel_jobs, pause_jobs
from kit_core.store.key_value import get_value, put_value
from kit_core.store.keys import SPLITS_KEY, SWEEP_KEY, SweepCursor
from kit_core.store.lanes import lock_projects
from kit_core.store.merge_requests import MergeRequestRow, get_merge_request_row, save_merge_request_row
from kit_core.store.projects import update_project
from kit_core.store.queue import enqueue_jobs
from kit_core.text.markers import parse_marker
from kit_sync.index import WorkItemIndex
from kit_sync.loader import load_work_item_index
from kit_worker.jobs.authorization import is_authorized
from kit_worker.jobs.context import JobContext, load_job_context
from kit_worker.jobs.dependencies import WorkerDependencies
from kit_worker.jobs.note_events import build_note_events
from kit_worker.jobs.work_items import build_sync_context, save_work_item_summaries
from kit_worker.merge_requests.recovery import restore_from_status_note, restore_read_position
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot

_CONCURRENT_READ_COUNT = 4


@dataclass
class ReindexResult:
    project: str
    merge_requests: int = 0  # the number of restored rows
    findings: list[str] = field(default_factory=list)
    error: str | None = None

    def to_json(self) -> dict[str, object]:
        """Return the object that `kit reindex --json` prints, whose keys are a public interface."""
        return {
            "project": self.project,
            "merge_requests": self.merge_requests,
            "found": self.findings,
            "error": self.error,
        }


@dataclass
class _ReindexPlan:
    since: datetime  # an unanswered request that is older is ignored
    connected_at: datetime  # no later than the oldest request that is enqueued
    # Each merge request's snapshot, and the code of the wait for a user that is restored with it.
    snapshots: list[tuple[MergeRequestSnapshot, ReasonCode | None]] = field(default_factory=list)
    pending_requests: list[JobRequest] = field(default_factory=list)
    answered_requests: list[JobRequest] = field(default_factory=list)
    unsplit_paths: dict[str, str] = field(default_factory=dict)  # to the base commit of the merge that changed each
    findings: list[str] = field(default_factory=list)

    def add_pending_work(self, requested_at: datetime, finding: str, *requests: JobRequest) -> None:
        self.connected_at = min(self.connected_at, requested_at)
        self.pending_requests += requests
        self.findings.append(finding)


async def reindex_project(dependencies: WorkerDependencies, project_id: int, window: timedelta) -> ReindexResult:
    """Take over `project_id` and restore its state. Unanswered requests from the last `window` are enqueued."""
    now, gitlab = dependencies.clock(), dependencies.gitlab
    await claim_project(dependencies.db, gitlab, await gitlab.find_project(project_id), should_take_over=True)
    context = await load_job_context(dependencies, _build_placeholder_job(project_id, now))
    plan = _ReindexPlan(since=now - window, connected_at=context.project.row.connected_at)
    semaphore = asyncio.Semaphore(_CONCURRENT_READ_COUNT)
    index = await _read_work_items(context, plan) if context.project.default_branch else None

    async def read_issuable(issuable: MergeRequest | Issue) -> None:
        async with semaphore:
            lane_context = replace(context, job=replace(context.job, lane=str(issuable.reference)))
            if isinstance(issuable, Issue):
                await _read_issue(lane_context, issuable, plan)
            else:
                await _read_merge_request(lane_context, plan)

    recent_merge_requests, old_merged_rows = [], []
    for merge_request in await context.gitlab.list_merge_requests():
        is_labeled = not (KINDS_BY_LABEL.keys() | STATUSES_BY_LABEL.keys()).isdisjoint(merge_request.labels)
        if merge_request.updated_at >= plan.since or (merge_request.state == "opened" and is_labeled):
            if not merge_request.is_from_fork:
                recent_merge_requests.append(merge_request)
        elif merge_request.state == "merged" and is_labeled:
            old_merged_rows.append((_build_merged_row(project_id, merge_request), merge_request.updated_at))
    issues = await context.gitlab.list_issues(updated_after=plan.since)
    await asyncio.gather(*map(read_issuable, recent_merge_requests), *map(read_issuable, issues))

    async with dependencies.db.begin() as conn:
        row_count = await _store_plan(conn, context, plan, old_merged_rows, now)
        if index is not None:
            await save_work_item_summaries(conn, context, index)
    return ReindexResult(context.project.metadata.path, row_count, sorted(plan.findings))


def _build_placeholder_job(project_id: int, now: datetime) -> Job:
    """Return a job for the JobContext that reads GitLab. It is not stored, so every fenced write would be refused."""
    return Job(
        id=NO_JOB_ID,
        kind=JobKind.RECONCILE,
        project_id=project_id,
        lane="reindex",
        role="",
        flow="reindex",
        attempt=0,
        failures=0,
        mention=False,
        definition=None,
        created_at=now,
        started_at=now,
    )


async def _read_work_items(context: JobContext, plan: _ReindexPlan) -> WorkItemIndex:
    """Load the work items. A spec or epic that was merged recently and has no children has lost its split."""
    project, index = context.project, await load_work_item_index(await build_sync_context(context))
    for entry in index:
        merge_request = entry.merge_request
        is_unsplit = entry.kind in SPLIT_FLOWS and entry.is_on_default_branch and not index.list_children(entry)
        if is_unsplit and merge_request and merge_request.merged_at and merge_request.merged_at >= plan.since:
            diff_refs = (await context.gitlab.get_merge_request(merge_request.iid)).diff_refs
            if diff_refs:
                plan.unsplit_paths[entry.path] = diff_refs.base_sha
    key = f"reindex:{await project.get_default_sha()}"
    plan.pending_requests.append(build_default_branch_request(project.id, Cause(key)))
    # A project with no issue was never synced, and only a push starts the first sync.
    if any(entry.issue for entry in index) or not project.metadata.issues_enabled:
        plan.pending_requests.append(build_sync_request(project.id, project.default_branch, key))
    return index


async def _read_merge_request(context: JobContext, plan: _ReindexPlan) -> None:
    """Add the lane's merge request to `plan`, with its restored state and its requests."""
    snapshot, wait_code = await MergeRequestSnapshot.load_snapshot(context), None
    label_event = snapshot.labels.status_event or snapshot.labels.pending_event
    if status_note := snapshot.discussion.status_note:
        if wait_code := restore_from_status_note(snapshot, status_note):
            plan.findings.append(f"{snapshot.reference} still waits for {RESTORED_WAIT_DESCRIPTIONS[wait_code]}")
    elif label_event and label_event.at >= plan.since and snapshot.is_open:
        plan.add_pending_work(label_event.at, f"{snapshot.reference} was labelled, and work had not begun")
    else:
        snapshot.labels = LabelState()  # its labels may be older than the connection
    unread_notes = restore_read_position(snapshot, plan.since)
    plan.connected_at = min([plan.connected_at, *(note.created_at for note in unread_notes)])
    await _read_requests(context, snapshot.discussion, plan, is_open=snapshot.is_open)
    plan.snapshots.append((snapshot, wait_code))


async def _read_requests(context: JobContext, discussion: Discussion, plan: _ReindexPlan, *, is_open: bool) -> None:
    """Classify each mention, command and reply to an agent by whether the bot answered later in its thread."""
    last_answer_ids = {
        note.discussion_id: note.id
        for note in discussion.notes
        if discussion.is_own_note(note) and ".wait." not in discussion.get_marker(note).get("key", "")
    }
    preceding_roles = discussion.get_preceding_roles()
    notes = [
        note
        for note in discussion.conversation_notes
        if note.created_at >= plan.since and not discussion.is_own_note(note)
    ]
    for note, event in zip(notes, await build_note_events(context, notes), strict=True):
        routing = route_event(replace(event, thread_role=preceding_roles[note.id][0]), context.project.routing_config)
        if not routing.jobs:
            continue
        if (
            last_answer_ids.get(note.discussion_id, 0) > note.id
            or not is_open
            or not await is_authorized(context, note.author)
        ):
            plan.answered_requests += routing.jobs
        else:
            plan.add_pending_work(
                note.created_at, f"{context.issuable} has a comment with no answer (note {note.id})", *routing.jobs
            )


async def _read_issue(context: JobContext, issue: Issue, plan: _ReindexPlan) -> None:
    """Add the requests in the notes of `issue` to `plan`, and a `kit::task` label that has produced no task."""
    reference, label, is_open = issue.reference, Kind.TASK.label, issue.state == "opened"
    await _read_requests(context, await context.load_discussion(), plan, is_open=is_open)
    if not is_open or label not in issue.labels or issue.confidential or "item" in parse_marker(issue.description):
        return
    additions = [
        event for event in await context.gitlab.list_label_events(reference) if event.added and event.label == label
    ]
    if additions and additions[-1].at >= plan.since and await is_authorized(context, additions[-1].user):
        cause = Cause(f"label:{label}:{additions[-1].id}")
        request = JobRequest(context.project.id, JobKind.ISSUE_TO_TASK, str(reference), (cause,))
        plan.add_pending_work(additions[-1].at, f"{reference} was labelled, and has no merge request", request)


def _build_merged_row(project_id: int, merge_request: MergeRequest) -> MergeRequestRow:
    return MergeRequestRow(
        project_id,
        merge_request.iid,
        merge_request.title,
        merge_request.web_url,
        merge_request.state,
        kind=next(filter(None, map(KINDS_BY_LABEL.get, merge_request.labels)), Kind.TASK),
        status=next(filter(None, map(STATUSES_BY_LABEL.get, merge_request.labels)), None),
        work_item=parse_marker(merge_request.description).get("item"),
    )


async def _store_plan(
    conn: Connection,
    context: JobContext,
    plan: _ReindexPlan,
    merged_rows: list[tuple[MergeRequestRow, datetime]],
    now: datetime,
) -> int:
    """Store `plan`, and return the number of merge request rows that were restored."""
    project_id, row_count = context.project.id, 0
    await lock_projects(conn, [project_id])
    await update_project(conn, project_id, connected_at=plan.connected_at)
    # Without a cursor, the first sweep would read everything since `connected_at`.
    await put_value(conn, project_id, SWEEP_KEY, SweepCursor(now), should_overwrite=False)
    split_shas = await get_value(conn, project_id, SPLITS_KEY) or {}
    plan.findings += [f"{path} was merged, and not split" for path in plan.unsplit_paths.keys() - split_shas.keys()]
    await put_value(conn, project_id, SPLITS_KEY, plan.unsplit_paths | split_shas)
    await insert_completed_causes(conn, plan.answered_requests, now)
    await enqueue_jobs(conn, plan.pending_requests, now)
    for row, updated_at in merged_rows:
        if not await get_merge_request_row(conn, project_id, row.iid):
            await save_merge_request_row(conn, row, updated_at, context.secrets)
            row_count += 1
    for snapshot, wait_code in plan.snapshots:
        if not await get_merge_request_row(conn, project_id, snapshot.reference.iid):
            await _store_merge_request(conn, snapshot, wait_code, now)
            row_count += 1
    return row_count


async def _store_merge_request(
    conn: Connection, snapshot: MergeRequestSnapshot, wait_code: ReasonCode | None, now: datetime
) -> None:
    """Store the row of `snapshot`. If it is open, enqueue its reconciliation and restore a stop or a pause."""
    project_id, reference = snapshot.row.project_id, snapshot.reference
    snapshot.row.state = snapshot.merge_request.state
    await snapshot.write_row(conn)
    if not snapshot.is_open:
        return
    if wait_code is ReasonCode.RETRY and (role := snapshot.labels.role):  # a cancelled job, for `@kit retry` to find
        [job_id] = await enqueue_jobs(
            conn, [build_turn_request(project_id, reference, role, Cause(snapshot.turn_key, STATUS_TURN))], now
        )
        if job_id:
            await cancel_jobs(
                conn,
                JobScope(job_id),
                Reason(ReasonCode.CANCELLED_BY_USER, username="a person before the reindex"),
                now,
            )
    event = Event(summary=f"{reference} was read again by `kit reindex`", project_id=project_id, lane=str(reference))
    routing = Routing(
        Reason(ReasonCode.REINDEXED), (build_reconcile_request(project_id, reference, "reindex", should_fetch=True),)
    )
    await record_events(conn, [RoutedEvent(event, routing, "person")], now)
    if wait_code is ReasonCode.RESUME:
        await pause_jobs(
            conn, JobScope(project_id=project_id, lane=str(reference)), Reason(ReasonCode.PAUSED_BEFORE_REINDEX), now
        )
