"""Enqueues, wakes and fences jobs. A cause runs once, and identical unstarted jobs merge into one with all causes."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, and_, case, or_, select, text, true, update

from kit_core.domain.jobs import Job, JobRequest, JobState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.errors import LeaseLostError
from kit_core.messages.reasons import format_reason
from kit_core.store.db import Connection, Statement, sanitize_for_postgres, to_json
from kit_core.store.lanes import JOBS_CHANNEL, Lane, lock_projects, update_lane_heads
from kit_core.store.schema import jobs

type _JobIdentity = tuple[int, str, str, str]  # project id, lane, role and flow

_DEBOUNCE_MESSAGE = format_reason(Reason(ReasonCode.DEBOUNCE))
_SELECT_KNOWN_CAUSES = Statement("""
    SELECT c.* FROM jsonb_to_recordset(CAST(:causes AS jsonb))
        AS c(project_id bigint, lane text, role text, flow text, key text),
    LATERAL (
        SELECT FROM causes
        WHERE (project_id, lane, key, role, flow) = (c.project_id, c.lane, c.key, c.role, c.flow) LIMIT 1
    ) known
""")
# If a claim starts the identical job first, the unique index no longer contains it, and the request makes a new job.
# A lane with no head has no other candidate, so its first new job becomes the head. `xmax` is 0 in an inserted row.
_INSERT_JOBS = Statement(f"""
    WITH added AS (
        INSERT INTO jobs (project_id, kind, lane, role, flow, mention, run_at, reason, created_at, head)
        SELECT project_id, kind, lane, role, flow, mention, run_at, reason, :now, is_first AND (
            SELECT id FROM jobs WHERE project_id = j.project_id AND lane = j.lane AND head LIMIT 1
        ) IS NULL
        FROM jsonb_to_recordset(CAST(:jobs AS jsonb)) AS j(
            project_id bigint, kind text, lane text, role text, flow text, mention boolean, run_at timestamptz,
            reason text, is_first boolean
        )
        ON CONFLICT (project_id, lane, role, flow) WHERE state IN ('paused', 'waiting') AND attempt = 0 DO UPDATE SET
            mention = jobs.mention OR excluded.mention,
            run_at = least(jobs.run_at, excluded.run_at),
            reason = CASE WHEN jobs.state = 'waiting' AND excluded.run_at < jobs.run_at
                THEN excluded.reason ELSE jobs.reason END
        RETURNING project_id, lane, role, flow, id, pool, head AND xmax = 0 AS is_new_head
    ), added_causes AS (
        INSERT INTO causes (project_id, lane, role, flow, job_id, key, data, at)
        SELECT project_id, lane, role, flow, id, c.key, c.data, :now FROM added, jsonb_to_recordset(
            CAST(:causes AS jsonb) -> concat_ws(' ', project_id, lane, role, flow)
        ) AS c(key text, data jsonb)
    )
    SELECT project_id, lane, role, flow, id, is_new_head, pg_notify('{JOBS_CHANNEL}', pool) FROM added
""")
# KEY SHARE blocks the recovery of an expired job, and still allows a lease renewal and a stop request.
_SELECT_OWNED = "SELECT id FROM jobs WHERE id = :id AND attempt = :attempt AND state = 'running' FOR KEY SHARE"
_CHECK_OWNERSHIP = Statement(_SELECT_OWNED)


async def enqueue_jobs(conn: Connection, requests: Sequence[JobRequest], now: datetime) -> list[int | None]:
    """Return, for each of `requests`, the id of the job that it created or joined, or None if its causes are known."""
    if requests:
        await lock_projects(conn, (request.project_id for request in requests))
    job_ids, changed_lanes = await insert_jobs(conn, requests, now)
    await update_lane_heads(conn, changed_lanes, now)
    return job_ids


async def insert_jobs(
    conn: Connection, requests: Sequence[JobRequest], now: datetime
) -> tuple[list[int | None], list[Lane]]:
    """Like `enqueue_jobs`, for a caller that holds the locks. Also returns the lanes whose heads it must update."""
    identities = [
        (request.project_id, sanitize_for_postgres(request.lane), request.role, request.flow) for request in requests
    ]
    identity_columns = [
        dict(zip(("project_id", "lane", "role", "flow"), identity, strict=True)) for identity in identities
    ]
    requested_causes = [
        {**columns, "key": cause.key}
        for columns, request in zip(identity_columns, requests, strict=True)
        for cause in request.causes
    ]
    known_causes = (
        set(await _SELECT_KNOWN_CAUSES(conn, causes=to_json(requested_causes))) if requested_causes else set()
    )

    job_rows: dict[_JobIdentity, dict[str, Any]] = {}
    cause_rows: dict[str, list[dict[str, Any]]] = {}
    accepted_identities: list[_JobIdentity | None] = []
    first_by_lane: dict[Lane, _JobIdentity] = {}
    for identity, columns, request in zip(identities, identity_columns, requests, strict=True):
        new_causes = {
            key: cause
            for cause in request.causes
            if (*identity, key := sanitize_for_postgres(cause.key)) not in known_causes
        }
        if request.causes and not new_causes:
            accepted_identities.append(None)
            continue
        accepted_identities.append(identity)
        known_causes.update((*identity, key) for key in new_causes)
        cause_rows.setdefault(" ".join(map(str, identity)), []).extend(
            {"key": key, "data": cause.payload.to_json()} for key, cause in new_causes.items()
        )
        run_at = now + timedelta(seconds=request.delay_seconds)
        is_first = first_by_lane.setdefault(identity[:2], identity) == identity
        row = job_rows.setdefault(
            identity, {**columns, "kind": request.kind, "mention": False, "run_at": run_at, "is_first": is_first}
        )
        row["mention"] |= request.is_mention
        row["run_at"] = min(row["run_at"], run_at)
        row["reason"] = _DEBOUNCE_MESSAGE if row["run_at"] > now else ""
    if not job_rows:
        return [None] * len(requests), []

    rows = await _INSERT_JOBS(conn, jobs=to_json(list(job_rows.values())), causes=to_json(cause_rows), now=now)
    ids_by_identity = {row[:4]: row[4] for row in rows}
    job_ids = [ids_by_identity[identity] if identity else None for identity in accepted_identities]
    return job_ids, [(project_id, lane) for project_id, lane, *_, is_new_head, _ in rows if not is_new_head]


def build_fenced_statement(write_sql: str) -> Statement:
    """Combine `write_sql` with the ownership check, in one round trip. It must write one row per row of `owned`."""
    return Statement(f"WITH owned AS ({_SELECT_OWNED}) {write_sql} RETURNING 1")


async def assert_job_ownership(
    conn: Connection, job: Job, statement: Statement = _CHECK_OWNERSHIP, /, **parameters: Any
) -> None:
    """Run the fenced `statement`, and raise LeaseLostError unless this attempt still owns `job`.

    The ownership then lasts until the transaction ends.
    """
    if not await statement(conn, id=job.id, attempt=job.attempt, **parameters):
        raise LeaseLostError(f"Attempt {job.attempt} no longer owns job {job.id}")


async def save_flow_definition(conn: Connection, job: Job, definition: dict[str, Any]) -> None:
    """Store the flow that `job` starts with, so that later attempts run the same one."""
    await assert_job_ownership(conn, job)
    await conn.execute(update(jobs).where(jobs.c.id == job.id).values(definition=definition))


def build_scope_condition(job_id: int | None, project_id: int | None, lane: str | None) -> ColumnElement[bool]:
    """Match the jobs that have each of the arguments that is not None."""
    filters = ((jobs.c.id, job_id), (jobs.c.project_id, project_id), (jobs.c.lane, lane))
    return and_(true(), *(column == value for column, value in filters if value is not None))


def build_state_condition(*states: str) -> ColumnElement[bool]:
    # Literals, since a prepared statement can use a partial index only if the state is not a parameter.
    return or_(*(text(f"jobs.state = '{JobState(state)}'") for state in states))


def build_running_case(if_running: Any, otherwise: Any) -> ColumnElement[Any]:
    """Return a SQL expression whose value is `if_running` for a running job, and `otherwise` for any other."""
    return case((jobs.c.state == JobState.RUNNING, if_running), else_=otherwise)


async def update_jobs(conn: Connection, condition: ColumnElement[bool], now: datetime, **values: Any) -> list[Any]:
    """Set `values` in the jobs that match `condition`, and update their lanes' heads. Returns their rows by id."""
    project_ids = (await conn.scalars(select(jobs.c.project_id).where(condition).distinct())).all()
    if not project_ids:
        return []
    await lock_projects(conn, project_ids)
    statement = update(jobs).where(condition, jobs.c.project_id.in_(project_ids)).values(values)
    rows = (await conn.execute(statement.returning(*jobs.c["id", "project_id", "lane", "state"]))).all()
    await update_lane_heads(conn, ((row.project_id, row.lane) for row in rows), now)
    return sorted(rows)


async def wake_parked_jobs(
    conn: Connection,
    now: datetime,
    *,
    project_id: int | None = None,
    lane: str | None = None,
    is_due_only: bool = False,
) -> list[int]:
    """Requeue the parked jobs in the scope, or only those whose `run_at` has passed. Returns their ids.

    A running job may be about to park because of what it read before this call, so it is flagged to run again.
    """
    if is_due_only:
        is_selected = and_(build_state_condition(JobState.PARKED), jobs.c.run_at <= now)
    else:
        is_selected = build_state_condition(JobState.PARKED, JobState.RUNNING)
    rows = await update_jobs(
        conn,
        and_(build_scope_condition(None, project_id, lane), is_selected),
        now,
        state=build_running_case(JobState.RUNNING, JobState.WAITING),
        is_wake_pending=jobs.c.state == JobState.RUNNING,
        run_at=now,
    )
    return [row.id for row in rows if row.state == JobState.WAITING]
