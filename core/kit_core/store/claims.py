"""Claims jobs, renews their leases and ends their attempts. Only the attempt that owns a job can end it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from sqlalchemy import text

from kit_core.domain.jobs import Job, JobKind, JobRequest, JobState
from kit_core.domain.reasons import ReasonCode
from kit_core.errors import LeaseLostError
from kit_core.policy.pauses import list_project_pause_scopes
from kit_core.policy.scheduling import AGENT_POOL, PoolDemand, SchedulingLimits, select_jobs_to_claim
from kit_core.store.db import Connection, Statement, to_json
from kit_core.store.job_control import add_pause, cancel_matching_jobs
from kit_core.store.key_value import INSTALLATION_SCOPE
from kit_core.store.keys import INSTALLATION_PAUSED_KEY
from kit_core.store.lanes import CLAIM_LOCK, acquire_locks, lock_projects, try_acquire_lock, update_lane_heads
from kit_core.store.queue import assert_job_ownership, build_scope_condition, insert_jobs

CommitCallback = Callable[[Connection], Awaitable[object]]
_JOB_COLUMNS = ", ".join(f"jobs.{field.name}" for field in fields(Job))

# `waiting` hops through the index from one pool and project to the next, so it never reads a project's backlog.
_SELECT_DEMANDS = Statement(f"""
    WITH RECURSIVE waiting AS (
        (SELECT pool, project_id FROM jobs WHERE head AND state = 'waiting' ORDER BY pool, project_id LIMIT 1)
        UNION ALL
        SELECT next.* FROM waiting, LATERAL (
            SELECT pool, project_id FROM jobs
            WHERE head AND state = 'waiting' AND (pool, project_id) > (waiting.pool, waiting.project_id)
            ORDER BY pool, project_id LIMIT 1
        ) next
    ), busy AS (
        SELECT pool, project_id, sum(running) AS running FROM (
            SELECT pool, project_id, 0 AS running FROM waiting
            UNION ALL
            SELECT pool, project_id, 1 FROM jobs WHERE state = 'running' AND EXISTS (SELECT FROM waiting)
        ) both_kinds GROUP BY pool, project_id
    )
    SELECT pool, project_id, paused IS TRUE,
        EXISTS (
            SELECT FROM key_values
            WHERE key_values.project_id = {INSTALLATION_SCOPE} AND name = '{INSTALLATION_PAUSED_KEY.name}'
        ),
        active IS TRUE,
        CAST(coalesce(config ->> 'parallelJobs', config ->> 'parallel_jobs') AS numeric), running,
        coalesce((SELECT sequence FROM claim_order WHERE claim_order.project_id = busy.project_id), 0),
        to_json(ARRAY(
            SELECT json_build_array(id, mention) FROM jobs
            WHERE head AND state = 'waiting' AND pool = busy.pool AND project_id = busy.project_id AND run_at <= :now
            ORDER BY mention DESC, id LIMIT greatest(1, CAST(CAST(:slots AS jsonb) ->> busy.pool AS int))
        ))
    FROM busy LEFT JOIN projects ON projects.id = project_id
""")

# A locked row is being merged into, paused or cancelled, and that transaction's NOTIFY triggers another claim.
_START_JOBS = Statement(f"""
    WITH chosen AS MATERIALIZED (
        SELECT free.id, position
        FROM jsonb_array_elements_text(CAST(:ids AS jsonb)) WITH ORDINALITY AS requested(id, position),
        LATERAL (
            SELECT id, head, state FROM jobs WHERE id = CAST(requested.id AS bigint)
            LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
        ) free WHERE free.head AND free.state = 'waiting'
    ), started AS (
        UPDATE jobs SET state = 'running', attempt = attempt + 1, reason = '', is_wake_pending = false,
            worker = :worker, started_at = coalesce(started_at, :now),
            lease_until = clock_timestamp() + make_interval(secs => :lease)
        FROM chosen WHERE jobs.id = chosen.id RETURNING {_JOB_COLUMNS}, position
    ), served AS (
        INSERT INTO claim_order
        SELECT project_id, max(position) + (SELECT coalesce(max(sequence), 0) FROM claim_order)
        FROM started WHERE pool = '{AGENT_POOL}' GROUP BY project_id
        ON CONFLICT (project_id) DO UPDATE SET sequence = excluded.sequence
    )
    SELECT {_JOB_COLUMNS} FROM started AS jobs ORDER BY position
""")

# A user's pause or cancellation overrides any result but a completion, whose effects have happened already.
_END_ATTEMPTS = Statement("""
    UPDATE jobs SET (state, reason, reason_code, pauses, finished_at, run_at) = (
            SELECT next, CASE WHEN next IN ('paused', 'cancelled') THEN jobs.reason ELSE e.reason END,
                CASE WHEN next IN ('paused', 'cancelled') THEN jobs.reason_code ELSE e.reason_code END,
                CASE WHEN next = 'paused' THEN jobs.pauses ELSE '{}' END,
                CASE WHEN next IN ('done', 'failed', 'cancelled') THEN :now END,
                CASE WHEN next = e.state THEN e.run_at ELSE :now END
            FROM (SELECT CASE
                WHEN e.state IN ('done', 'failed') THEN e.state
                WHEN jobs.stop = 'cancel' THEN 'cancelled'
                WHEN jobs.stop = 'pause' THEN 'paused'
                WHEN e.state = 'parked' AND jobs.is_wake_pending THEN 'waiting'
                ELSE e.state END AS next) decided
        ),
        head = false, stop = NULL, lease_until = NULL, result = e.result, backoff_count = e.backoff_count,
        failures = jobs.failures + CAST(e.failure AS int), error = CASE WHEN e.failure THEN e.reason ELSE error END
    FROM jsonb_to_recordset(CAST(:ends AS jsonb)) AS e(
        id bigint, attempt int, state text, reason text, reason_code text, run_at timestamptz, result jsonb,
        failure boolean, backoff_count int
    ), LATERAL (SELECT id, attempt, state, stop, reason, reason_code, pauses FROM jobs WHERE id = e.id LIMIT 1) before
    WHERE jobs.id = before.id AND before.attempt = e.attempt AND before.state = 'running'
    RETURNING jobs.id, jobs.attempt, before.stop, before.reason, before.reason_code, before.pauses
""")

_SELECT_EXPIRED = f"SELECT {_JOB_COLUMNS} FROM jobs WHERE state = 'running' AND lease_until < now()"

# Runs on psycopg directly, on a worker's dedicated connection. It skips a locked row so that the other leases are
# not delayed, and writes only once a third of a lease has elapsed.
RENEW_LEASES_SQL = """
    WITH held AS MATERIALIZED (
        SELECT job.* FROM jsonb_to_recordset(%(held)s::jsonb) AS claimed(id bigint, attempt int),
        LATERAL (SELECT id, attempt, state, stop, lease_until FROM jobs WHERE id = claimed.id LIMIT 1) job
        WHERE job.attempt = claimed.attempt AND job.state = 'running'
    ), due AS MATERIALIZED (
        SELECT job.id FROM held, LATERAL (
            SELECT id, attempt, state FROM jobs WHERE id = held.id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
        ) job
        WHERE held.lease_until < now() + make_interval(secs => %(lease)s * 2 / 3)
            AND job.attempt = held.attempt AND job.state = 'running'
    ), renewed AS (
        UPDATE jobs SET lease_until = now() + make_interval(secs => %(lease)s)
        WHERE id = ANY(ARRAY(SELECT id FROM due)) RETURNING id, lease_until
    )
    SELECT id, attempt, stop, extract(epoch FROM coalesce(renewed.lease_until, held.lease_until) - now())::float
    FROM held LEFT JOIN renewed USING (id)
"""


@dataclass(frozen=True, slots=True)
class AttemptEnd:
    """How one attempt at `job` ends. `state` is done, failed, parked or waiting."""

    job: Job
    state: JobState
    reason: str = ""  # rendered and redacted
    run_at: datetime | None = None  # when a waiting or parked job runs again
    result: Any = None
    is_failure: bool = False  # counts against the retries
    backoff_count: int = 0
    successor_jobs: Sequence[JobRequest] = ()
    on_commit: CommitCallback | None = None
    reason_code: ReasonCode | None = None


def _build_job(row: Sequence[Any]) -> Job:
    job_id, kind, *other_columns = row
    return Job(job_id, JobKind(kind), *other_columns)


async def list_demands(conn: Connection, now: datetime, slot_counts: Mapping[str, int]) -> list[PoolDemand]:
    """Return each project's running jobs, and enough ready heads to fill `slot_counts`. Empty if no head waits."""
    rows = await _SELECT_DEMANDS(conn, now=now, slots=to_json(slot_counts))
    return [
        PoolDemand(
            pool,
            project_id,
            list_project_pause_scopes(*paused_flags),
            is_active,
            limit and int(limit),
            running_count,
            claim_sequence,
            ready_jobs,
        )
        for pool, project_id, *paused_flags, is_active, limit, running_count, claim_sequence, ready_jobs in rows
    ]


async def claim_jobs(
    conn: Connection,
    now: datetime,
    *,
    worker: str,
    slots: Mapping[str, int],
    lease_seconds: float,
    sharing: SchedulingLimits,
    is_after_end: bool = False,
) -> list[Job]:
    """Start as many ready heads as each pool has free `slots`, within the `sharing` limits.

    With `is_after_end`, the transaction already holds project locks, so it starts nothing rather than wait for another
    claim.
    """
    # Claims are serialized, or two workers could each start the last job that a limit allows.
    if not is_after_end:
        await acquire_locks(conn, [CLAIM_LOCK])
    elif not await try_acquire_lock(conn, CLAIM_LOCK):
        return []
    if not (job_ids := select_jobs_to_claim(await list_demands(conn, now, slots), slots, sharing)):
        return []
    rows = await _START_JOBS(conn, ids=to_json(job_ids), now=now, worker=worker, lease=float(lease_seconds))
    return list(map(_build_job, rows))


async def end_attempts(conn: Connection, ends: Sequence[AttemptEnd], now: datetime) -> list[bool]:
    """End attempts, run their `on_commit` and enqueue their successors.

    Returns, for each of `ends`, whether the attempt still owned its job. Nothing is written for one that did not.
    """
    successor_project_ids = [request.project_id for end in ends for request in end.successor_jobs]
    await lock_projects(conn, [end.job.project_id for end in ends] + successor_project_ids)
    for end in ends:
        if end.on_commit:
            try:
                await assert_job_ownership(conn, end.job)
            except LeaseLostError:
                continue
            await end.on_commit(conn)
    end_rows = [
        {
            "id": end.job.id,
            "attempt": end.job.attempt,
            "state": end.state,
            "reason": end.reason,
            "reason_code": end.reason_code,
            "run_at": end.run_at or (now if end.state == JobState.WAITING else None),
            "result": end.result,
            "failure": end.is_failure,
            "backoff_count": end.backoff_count,
        }
        for end in ends
    ]
    stop_requests = {row[:2]: row[2:] for row in await _END_ATTEMPTS(conn, ends=to_json(end_rows), now=now)}
    owned_ends = [end for end in ends if (end.job.id, end.job.attempt) in stop_requests]
    successors = [(end.job, request) for end in owned_ends for request in end.successor_jobs]
    successor_ids, changed_lanes = await insert_jobs(conn, [request for _, request in successors], now)
    for (job, request), successor_id in zip(successors, successor_ids, strict=True):
        stop, message, reason_code, pauses = stop_requests[job.id, job.attempt]
        # The job completed before its worker saw the stop request, so the request passes to its successor in the lane.
        if stop and successor_id and (request.project_id, request.lane) == (job.project_id, job.lane):
            is_successor = build_scope_condition(successor_id, None, None)
            if stop == "cancel":
                await cancel_matching_jobs(conn, is_successor, message, reason_code, now)
            for pause_scope, pause_message in pauses.items():
                await add_pause(conn, is_successor, pause_scope, pause_message, now)
    await update_lane_heads(conn, [(end.job.project_id, end.job.lane) for end in owned_ends] + changed_lanes, now)
    return [(end.job.id, end.job.attempt) in stop_requests for end in ends]


async def lock_expired_jobs(conn: Connection) -> list[Job]:
    """Lock and return the jobs whose leases have expired. A job with a fenced write in progress is skipped."""
    project_ids = {row.project_id for row in await conn.execute(text(_SELECT_EXPIRED))}
    if not project_ids:
        return []
    await lock_projects(conn, project_ids)
    query = text(f"{_SELECT_EXPIRED} AND project_id = ANY(:project_ids) FOR UPDATE SKIP LOCKED")
    return list(map(_build_job, await conn.execute(query, {"project_ids": list(project_ids)})))
