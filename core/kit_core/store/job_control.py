"""Pauses, resumes, cancels and retries jobs. A running job only gets a stop request, and its worker ends it."""

from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Select, Text, and_, case, exists, func, literal, or_, select, update

from kit_core.domain.jobs import OPEN_JOB_STATES, CauseOwner, JobKind, JobRequest, JobScope, JobState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Status
from kit_core.messages.reasons import format_reason
from kit_core.policy.pauses import PAUSE_SCOPES, PauseScope, get_pause_scope
from kit_core.policy.scheduling import AGENT_POOL, COMMAND_POOL
from kit_core.settings import get_known_secrets
from kit_core.store.db import Connection
from kit_core.store.key_value import INSTALLATION_SCOPE, delete_value, put_value
from kit_core.store.keys import INSTALLATION_PAUSED_KEY
from kit_core.store.lanes import lock_projects, notify_workers
from kit_core.store.queue import (
    build_running_case,
    build_scope_condition,
    build_state_condition,
    enqueue_jobs,
    update_jobs,
)
from kit_core.store.schema import Json, causes, jobs, merge_requests, projects
from kit_core.text.redaction import redact_secrets

_PAUSE_AWARE_KINDS = (JobKind.WATCH, JobKind.MERGE)  # these have no role, and park themselves in a paused project
_IS_ENDED_EARLY = build_state_condition(JobState.FAILED, JobState.CANCELLED)
_IS_CANCELLED_BY_USER = jobs.c.reason_code == ReasonCode.CANCELLED_BY_USER
_IS_STOPPABLE = and_(build_state_condition(*OPEN_JOB_STATES), jobs.c.stop.is_distinct_from("cancel"))
_IS_PAUSED = or_(
    build_state_condition(JobState.PAUSED),
    and_(build_state_condition(JobState.RUNNING), jobs.c.stop.is_not_distinct_from("pause")),
)
# Commands continue in a paused project, or nobody could comment `@kit resume`.
_IS_NOT_COMMAND = jobs.c.pool != COMMAND_POOL
# These jobs only compare GitLab with the stored state, and the next event or sweep requests them again.
_IS_RECONCILIATION = and_(
    jobs.c.kind.in_((JobKind.RECONCILE, JobKind.RECONCILE_ISSUE, JobKind.HEALING)), jobs.c.role == ""
)
_IS_LANE_OF_MERGE_REQUEST = (merge_requests.c.project_id == jobs.c.project_id) & (
    func.concat("!", merge_requests.c.iid) == jobs.c.lane
)
_IS_BLOCKED = exists().where(
    _IS_LANE_OF_MERGE_REQUEST, merge_requests.c.status == Status.BLOCKED, merge_requests.c.state == "opened"
)


def _is_project_wide(scope: JobScope) -> bool:
    return scope.job_id is None and scope.lane is None


def _format_stored_reason(reason: Reason) -> str:
    return redact_secrets(format_reason(reason), get_known_secrets())


async def pause_jobs(conn: Connection, scope: JobScope, reason: Reason, now: datetime) -> list[int]:
    """Pause the jobs in `scope`, and return the ids of those that changed. A project's pause also holds later jobs."""
    condition = build_scope_condition(*scope)
    if _is_project_wide(scope):
        condition &= jobs.c.pool == AGENT_POOL
        await set_paused_flag(conn, scope.project_id, True)
    return await add_pause(conn, condition, get_pause_scope(*scope), _format_stored_reason(reason), now)


async def add_pause(
    conn: Connection, condition: ColumnElement[bool], pause_scope: PauseScope, message: str, now: datetime
) -> list[int]:
    """Add a pause of `pause_scope` to the open jobs that match `condition`. Returns the ids of those that lacked it."""
    pauses = jobs.c.pauses.concat(literal({pause_scope: message}, Json))
    rows = await update_jobs(
        conn,
        and_(condition, _IS_STOPPABLE, ~and_(_IS_PAUSED, jobs.c.pauses.has_key(pause_scope))),
        now,
        state=build_running_case(JobState.RUNNING, JobState.PAUSED),
        stop=build_running_case("pause", None),
        pauses=pauses,
        reason=_get_narrowest_message(pauses),
    )
    return [row.id for row in rows]


async def resume_jobs(conn: Connection, scope: JobScope, now: datetime) -> list[int]:
    """Lift the pause of exactly `scope`, and return the ids of the jobs that changed. Another pause may remain."""
    condition, pause_scope = build_scope_condition(*scope), get_pause_scope(*scope)
    if _is_project_wide(scope):
        condition &= _IS_NOT_COMMAND
        await set_paused_flag(conn, scope.project_id, False)
        is_parked = and_(condition, build_state_condition(JobState.PARKED), jobs.c.kind.in_(_PAUSE_AWARE_KINDS))
        await update_jobs(conn, is_parked, now, state=JobState.WAITING, reason="", run_at=now)
    is_released, remaining_pauses = has_no_other_pause(pause_scope), _subtract_pause(pause_scope)
    rows = await update_jobs(
        conn,
        and_(condition, _IS_PAUSED, or_(jobs.c.pauses.has_key(pause_scope), is_released)),
        now,
        state=case((is_released, build_running_case(JobState.RUNNING, JobState.WAITING)), else_=jobs.c.state),
        stop=case((is_released, None), else_=jobs.c.stop),
        pauses=remaining_pauses,
        reason=_get_narrowest_message(remaining_pauses),
        run_at=now,
    )
    return [row.id for row in rows]


def _subtract_pause(pause_scope: PauseScope) -> ColumnElement[Any]:
    return jobs.c.pauses.op("-", return_type=Json)(literal(pause_scope, Text))


def has_no_other_pause(pause_scope: PauseScope) -> ColumnElement[bool]:
    """Match the jobs that have no pause left once that of `pause_scope` is lifted."""
    return _subtract_pause(pause_scope) == literal({}, Json)


def _get_narrowest_message(pauses: ColumnElement[Any]) -> ColumnElement[str]:
    return func.coalesce(*(func.jsonb_extract_path_text(pauses, pause_scope) for pause_scope in PAUSE_SCOPES), "")


async def set_paused_flag(conn: Connection, project_id: int | None, is_paused: bool) -> None:
    """Set whether agent jobs may be claimed in `project_id`, or in the installation if it is None."""
    # The lanes' locks precede a project's row lock here, as they do when a job ends.
    await lock_projects(conn, await conn.scalars(select(projects.c.id)) if project_id is None else [project_id])
    if project_id is not None:
        await conn.execute(update(projects).where(projects.c.id == project_id).values(paused=is_paused))
    elif is_paused:
        await put_value(conn, INSTALLATION_SCOPE, INSTALLATION_PAUSED_KEY, True)
    else:
        await delete_value(conn, INSTALLATION_SCOPE, INSTALLATION_PAUSED_KEY)
    await notify_workers(conn)


async def cancel_jobs(conn: Connection, scope: JobScope, reason: Reason, now: datetime) -> list[int]:
    """Cancel the open jobs in `scope`, and return their ids."""
    condition = build_scope_condition(*scope)
    if _is_project_wide(scope):
        # A lane's pause exists only in its paused jobs, so cancelling all of them would lift it.
        holds_lane_pause = and_(_IS_RECONCILIATION, jobs.c.pauses.has_key("lane"))
        condition &= _IS_NOT_COMMAND & ~holds_lane_pause
    return await cancel_matching_jobs(conn, condition, _format_stored_reason(reason), reason.code, now)


async def cancel_matching_jobs(
    conn: Connection, condition: ColumnElement[bool], message: str, reason_code: str | None, now: datetime
) -> list[int]:
    """Cancel the open jobs that match `condition`, and return their ids. The caller has redacted `message`."""
    rows = await update_jobs(
        conn,
        and_(condition, _IS_STOPPABLE),
        now,
        state=build_running_case(JobState.RUNNING, JobState.CANCELLED),
        stop=build_running_case("cancel", None),
        pauses={},
        head=jobs.c.state == JobState.RUNNING,
        finished_at=build_running_case(None, now),
        reason=message,
        reason_code=reason_code,
    )
    return [row.id for row in rows]


async def retry_job(conn: Connection, job_id: int, now: datetime) -> int | None:
    """Move the causes of the failed or cancelled `job_id` to a new job, and return its id. None if it has a retry.

    The retry is a new job, since the old job's recorded steps would only replay its failure.
    """
    job = (await conn.execute(select(jobs).where(jobs.c.id == job_id, _IS_ENDED_EARLY))).first()
    if job is None:
        return None
    await lock_projects(conn, [job.project_id])
    if await conn.scalar(select(jobs.c.retried_as).where(jobs.c.id == job_id)):
        return None
    request = JobRequest(
        job.project_id, JobKind(job.kind), job.lane, role=job.role, flow=job.flow, is_mention=job.mention
    )
    [retry_id] = await enqueue_jobs(conn, [request], now)
    await conn.execute(update(causes).where(causes.c.job_id == job_id).values(job_id=retry_id))
    await conn.execute(update(jobs).where(jobs.c.id == job_id).values(retried_as=retry_id))
    return retry_id


def _select_unretried_ids(scope: JobScope) -> Select[Any]:
    return select(jobs.c.id).where(build_scope_condition(*scope), jobs.c.retried_as.is_(None), _IS_ENDED_EARLY)


async def is_retry_blocked(conn: Connection, scope: JobScope) -> bool:
    """Return whether `scope` is the lane of a blocked merge request, or a job for the turn of one."""
    if scope.job_id is not None:
        return bool(
            await conn.scalar(_select_unretried_ids(scope).where(_IS_BLOCKED, jobs.c.role != "", ~jobs.c.mention))
        )
    query = select(jobs.c.id).where(build_scope_condition(*scope), _IS_BLOCKED).limit(1)
    return scope.lane is not None and bool(await conn.scalar(query))


async def list_retryable_job_ids(conn: Connection, scope: JobScope) -> list[int]:
    """Return the job of `scope`, or each job in it that failed or that a user cancelled, and that has no successor."""
    query = _select_unretried_ids(scope)
    if scope.job_id is None:
        later_job = jobs.alias("later_job")
        is_identical = (later_job.c[name] == jobs.c[name] for name in ("project_id", "lane", "role", "flow"))
        query = query.where(
            (jobs.c.state == JobState.FAILED) | _IS_CANCELLED_BY_USER,
            ~_IS_RECONCILIATION,
            _IS_NOT_COMMAND,
            ~exists().where(*is_identical, later_job.c.id > jobs.c.id),
            ~_IS_BLOCKED,
            ~exists().where(_IS_LANE_OF_MERGE_REQUEST, merge_requests.c.state != "opened"),
        )
    return list(await conn.scalars(query.order_by(jobs.c.id)))


async def find_cancelled_turn(
    conn: Connection, project_id: int, lane: str, role: str, since: datetime
) -> CauseOwner | None:
    """Return the lane's newest agent job if a user cancelled it, after `since`, before it claimed its status's turn."""
    newest_id = select(func.max(jobs.c.id)).where(build_scope_condition(None, project_id, lane), jobs.c.role != "")
    query = select(jobs.c.id, jobs.c.reason).where(
        jobs.c.id == newest_id.correlate(None).scalar_subquery(),
        jobs.c.state == JobState.CANCELLED,
        jobs.c.role == role,
        jobs.c.finished_at >= since,
        _IS_CANCELLED_BY_USER,
        exists().where(causes.c.job_id == jobs.c.id, causes.c.key.startswith("label:")),
    )
    row = (await conn.execute(query)).first()
    return row and CauseOwner(row.id, JobState.CANCELLED, row.reason)
