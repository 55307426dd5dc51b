"""The sweep: polls GitLab for the changes that no webhook reported, so that a lost webhook only delays work.

An idle project costs the same few requests at any size: two lists of what changed, and git's list of branches.
"""

import asyncio
from collections.abc import Sequence
from datetime import datetime, timedelta

from kit_core.domain.causes import Cause, IssueScanPayload
from kit_core.domain.events import BranchPushed, Event, IssuableChanged
from kit_core.domain.gitlab import Issue, MergeRequest, Project
from kit_core.domain.jobs import JobKind, JobRequest
from kit_core.domain.references import IssuableReference
from kit_core.domain.status import Kind
from kit_core.policy.job_requests import (
    build_default_branch_request,
    build_halt_request,
    build_notes_request,
    build_reconcile_request,
)
from kit_core.policy.routing import route_event
from kit_core.store.db import Connection
from kit_core.store.events import RoutedEvent, record_events
from kit_core.store.job_queries import has_agent_job
from kit_core.store.key_value import get_value, put_value
from kit_core.store.keys import SWEEP_KEY, SweepCursor
from kit_core.store.merge_requests import get_merge_request_row, list_active_merge_requests, list_stalled_merge_requests
from kit_core.store.projects import get_project_row, get_routing_config
from kit_core.store.queue import enqueue_jobs
from kit_core.text.markers import parse_marker
from kit_worker.jobs.dependencies import WorkerDependencies
from kit_worker.periodic_tasks.polling import MergeRequestPoller

# A note updates its issuable's `updated_at` at most once a minute, so each sweep rereads the previous minute.
# The remainder allows for a difference between GitLab's clock and ours.
SWEEP_OVERLAP = timedelta(seconds=75)
_ENDED_STATES = ("merged", "closed")


async def sweep_project(dependencies: WorkerDependencies, project_id: int) -> None:
    """Enqueue jobs for what changed in GitLab since the last sweep, and advance the cursor in the same transaction.

    Also poll each active merge request, and reconcile stalled ones. An archived project is skipped.
    """
    started_at = dependencies.clock()
    await dependencies.get_bot_user()  # routing needs its stored id
    project, gitlab = await dependencies.load_project(project_id), dependencies.gitlab.get_project_api(project_id)
    if project.archived:
        return
    async with dependencies.db.begin() as conn:
        project_row, cursor = await get_project_row(conn, project_id), await get_value(conn, project_id, SWEEP_KEY)
        active_rows = {row.iid: row for row in await list_active_merge_requests(conn, project_id)}
    assert project_row
    since = (cursor.at if cursor else project_row.connected_at) - SWEEP_OVERLAP
    repo = await dependencies.open_repository(project)
    merge_requests, issues, branches = await asyncio.gather(
        gitlab.list_merge_requests(updated_after=since),
        gitlab.list_issues(updated_after=since),
        repo.list_remote_branches(),
    )

    key = f"sweep:{started_at.timestamp():.0f}"
    ended_merge_requests = [merge_request for merge_request in merge_requests if merge_request.state in _ENDED_STATES]
    pushes = _build_push_events(project, cursor.branches if cursor else None, branches)
    events = [
        *(_build_end_event(project, ended) for ended in ended_merge_requests if ended.iid in active_rows),
        *pushes,
    ]
    requests = _build_issuable_requests(project_id, merge_requests, issues, key, since)
    poller = MergeRequestPoller(
        dependencies, project, project_row.config, key, issues, [push.branch for push in pushes]
    )
    requests += filter(None, [await poller.poll_merge_request(row) for row in active_rows.values()])
    if project.default_branch in branches and (not cursor or project_row.config_sha is None):
        requests.append(build_default_branch_request(project_id, Cause(f"config:{branches[project.default_branch]}")))

    async with dependencies.db.begin() as conn:
        for row in await list_stalled_merge_requests(conn, project_id):
            requests.append(build_reconcile_request(project_id, IssuableReference("!", row.iid), key))
        for ended in ended_merge_requests:
            if await _has_leftover_checkout(conn, project_id, ended):
                requests.append(
                    build_halt_request(project_id, ended.reference, f"{ended.state}:{ended.updated_at.isoformat()}")
                )
        routing_config = await get_routing_config(conn, project_id)
        await record_events(
            conn, [RoutedEvent(event, route_event(event, routing_config), "sweep") for event in events], started_at
        )
        await enqueue_jobs(conn, requests, started_at)
        await put_value(conn, project_id, SWEEP_KEY, SweepCursor(started_at, branches))


def _build_issuable_requests(
    project_id: int, merge_requests: Sequence[MergeRequest], issues: Sequence[Issue], key: str, since: datetime
) -> list[JobRequest]:
    """Return the jobs that read the updated `merge_requests` and `issues` again."""
    requests = [
        build_reconcile_request(project_id, merge_request.reference, key)
        for merge_request in merge_requests
        if merge_request.state == "opened"
    ]
    scan_causes = (Cause(key, IssueScanPayload(since=since)),)
    requests += [
        JobRequest(project_id, JobKind.RECONCILE_ISSUE, str(issue.reference), scan_causes)
        for issue in issues
        if _may_contain_work_request(issue)
    ]
    issuables: list[MergeRequest | Issue] = [*merge_requests, *issues]
    # No webhook reports a deleted note, so the comments of each work item are exported again.
    return requests + [
        build_notes_request(project_id, issuable.reference, key) for issuable in issuables if _is_work_item(issuable)
    ]


def _is_work_item(issuable: MergeRequest | Issue) -> bool:
    return "item" in parse_marker(issuable.description)


def _may_contain_work_request(issue: Issue) -> bool:
    return issue.notes_count > 0 or (Kind.TASK.label in issue.labels and not _is_work_item(issue))


async def _has_leftover_checkout(conn: Connection, project_id: int, ended: MergeRequest) -> bool:
    """Return whether an agent worked on `ended` with no clean-up since, as after a mention without a status."""
    row = await get_merge_request_row(conn, project_id, ended.iid)
    return row is not None and row.state == "opened" and await has_agent_job(conn, project_id, str(ended.reference))


def _build_end_event(project: Project, merge_request: MergeRequest) -> Event:
    return IssuableChanged(
        summary=f"{merge_request.reference} {merge_request.state}",
        project_id=project.id,
        lane=str(merge_request.reference),
        issuable=merge_request.reference,
        action="merge" if merge_request.state == "merged" else "close",
        labels=merge_request.labels,
        is_open=False,
        timestamp=merge_request.updated_at.isoformat(),
        target_branch=merge_request.target_branch,
        default_branch=project.default_branch,
        merged_sha=merge_request.merged_sha,
    )


def _build_push_events(project: Project, old_heads: dict[str, str] | None, heads: dict[str, str]) -> list[BranchPushed]:
    """Return an event for each new or moved branch. The first sweep has no `old_heads`, and replays no history."""
    return [
        BranchPushed(
            summary=f"{branch} moved to {sha[:8]}",
            project_id=project.id,
            branch=branch,
            sha=sha,
            before_sha=old_heads.get(branch),
            default_branch=project.default_branch,
        )
        for branch, sha in heads.items()
        if old_heads is not None and old_heads.get(branch) != sha
    ]
