"""Applies a user's pause, resume, cancel or retry, and records it as an event. The caller checks the user's access."""

from datetime import datetime
from uuid import uuid4

from kit_core.domain.causes import Cause
from kit_core.domain.jobs import JobControlAction, JobKind, JobRequest, JobScope
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.references import IssuableReference
from kit_core.errors import KitError
from kit_core.messages.commands import RETRY_BLOCKED_MESSAGE
from kit_core.messages.reasons import format_reason
from kit_core.policy.job_requests import build_reconcile_request
from kit_core.store.db import Connection
from kit_core.store.events import record_user_action
from kit_core.store.job_control import (
    cancel_jobs,
    is_retry_blocked,
    list_retryable_job_ids,
    pause_jobs,
    resume_jobs,
    retry_job,
)
from kit_core.store.job_queries import list_job_locations, list_paused_lanes, require_job_location
from kit_core.store.queue import enqueue_jobs

_ACTION_REASON_CODES = frozendict(
    pause=ReasonCode.PAUSED_BY_USER,
    resume=ReasonCode.RESUMED_BY_USER,
    cancel=ReasonCode.CANCELLED_BY_USER,
    retry=ReasonCode.RETRIED_BY_USER,
)


async def apply_user_action(
    conn: Connection,
    action: JobControlAction,
    actor: str,
    now: datetime,
    *,
    job_id: int | None = None,
    project_id: int | None = None,
    lane: str | None = None,
) -> list[int]:
    """Apply the `action` of the user `actor` to a job, a lane, a project or everything.

    Returns the ids of the jobs that changed or, for a retry, were created. Raises KitError for an unknown `job_id`,
    and for the retry of a blocked merge request.
    """
    if job_id is not None:
        _, project_id, lane, _ = await require_job_location(conn, job_id)
    scope, reason = JobScope(job_id, project_id, lane), Reason(_ACTION_REASON_CODES[action], username=actor)
    match action:
        case "retry":
            return await _retry_jobs(conn, scope, actor, reason, now)
        case "cancel":
            job_ids = await cancel_jobs(conn, scope, reason, now)
        case "resume":
            job_ids = await resume_jobs(conn, scope, now)
        case "pause":
            await _ensure_lane_head(conn, scope, now)
            job_ids = await pause_jobs(conn, scope, reason, now)
    await _record_action(conn, action, scope, actor, reason, job_ids, now)
    if action != "cancel":
        await _request_pause_notes(conn, job_ids, now)
    return job_ids


async def _retry_jobs(conn: Connection, scope: JobScope, actor: str, reason: Reason, now: datetime) -> list[int]:
    if await is_retry_blocked(conn, scope):
        raise KitError(RETRY_BLOCKED_MESSAGE)
    retry_ids = []
    for job in await list_job_locations(conn, await list_retryable_job_ids(conn, scope)):
        if retry_id := await retry_job(conn, job.id, now):
            await _record_action(
                conn, "retry", JobScope(job.id, job.project_id, job.lane), actor, reason, [retry_id], now
            )
            retry_ids.append(retry_id)
    if not retry_ids:
        message = format_reason(Reason(ReasonCode.NOTHING_TO_DO, action="retry"))
        await record_user_action(
            conn, actor, now, "Retry", message, project_id=scope.project_id, lane=scope.lane, is_applied=False
        )
    return retry_ids


async def _ensure_lane_head(conn: Connection, scope: JobScope, now: datetime) -> None:
    """Enqueue a job to pause in a merge request's lane. As the lane's head, a paused job holds all later ones."""
    issuable = IssuableReference.from_lane(scope.lane or "")
    if scope.project_id and scope.job_id is None and issuable and issuable.is_merge_request:
        await enqueue_jobs(conn, [build_reconcile_request(scope.project_id, issuable, f"pause:{uuid4().hex}")], now)


async def _record_action(
    conn: Connection,
    action: JobControlAction,
    scope: JobScope,
    actor: str,
    reason: Reason,
    job_ids: list[int],
    now: datetime,
) -> None:
    """Record an event in `scope` and in each lane of `job_ids`, and request the update of their status notes."""
    ids_by_lane: dict[tuple[int | None, str | None], list[int]] = {(scope.project_id, scope.lane): job_ids}
    requests = {}
    for job in await list_job_locations(conn, job_ids):
        if scope.lane is None:
            ids_by_lane.setdefault((job.project_id, job.lane), []).append(job.id)
        if job.role and (issuable := IssuableReference.from_lane(job.lane)) and issuable.is_merge_request:
            requests[job.project_id, issuable] = build_reconcile_request(
                job.project_id, issuable, f"control:{uuid4().hex}"
            )
    await enqueue_jobs(conn, list(requests.values()), now)

    affects_later_jobs = scope.lane is None and action in ("pause", "resume")
    target = (
        f"job {scope.job_id}" if scope.job_id else scope.lane or ("the project" if scope.project_id else "everything")
    )
    for (project_id, lane), lane_job_ids in ids_by_lane.items():
        is_applied = bool(lane_job_ids) or affects_later_jobs
        await record_user_action(
            conn,
            actor,
            now,
            f"{action.capitalize()} {target}",
            format_reason(reason if is_applied else Reason(ReasonCode.NOTHING_TO_DO, action=action)),
            project_id=project_id,
            lane=lane,
            job_ids=lane_job_ids,
            is_applied=is_applied,
        )


async def _request_pause_notes(conn: Connection, job_ids: list[int], now: datetime) -> None:
    """Have the command lane update the status note of each paused merge request, since its own lane runs nothing."""
    causes = (Cause(f"paused:{uuid4().hex}"),)
    requests = [
        JobRequest(project_id, JobKind.COMMAND, issuable.command_lane, causes)
        for project_id, lane in sorted(await list_paused_lanes(conn, job_ids))
        if (issuable := IssuableReference.from_lane(lane)) and issuable.is_merge_request and lane == str(issuable)
    ]
    await enqueue_jobs(conn, requests, now)
