"""Maintains the head of each lane: the one job in it that may run next.

A transaction that changes a lane calls `lock_projects` first and `update_lane_heads` last. Without the lock, a
completion and an enqueue would each miss the other's uncommitted row, and leave the lane with no head.
"""

from collections.abc import Iterable
from datetime import datetime

from sqlalchemy import text

from kit_core.policy.scheduling import AGENT_POOL
from kit_core.store.db import Connection, Statement, to_json

Lane = tuple[int, str]
JOBS_CHANNEL = "kit_jobs"  # the payload names the one pool that may have work now, or is empty if any may

# The lock covers a project, not a lane, so a transaction may go on to any lane of its project with no risk of
# deadlock. Projects share a bounded number of locks because Postgres's lock table is small.
_PROJECT_LOCK_COUNT = 1024
CLAIM_LOCK = _PROJECT_LOCK_COUNT
PERIODIC_TASK_LOCK = CLAIM_LOCK + 1
LOCK_SPACE = 0x6B6974

# The queue's statistics are always stale, and a plan that was prepared while it was empty would scan a backlog.
# Each statement here is a few index probes, so rule out other plans until the transaction ends.
_ACQUIRE_LOCKS = Statement(f"""
    SELECT count(pg_advisory_xact_lock({LOCK_SPACE}, CAST(key AS int))),
        set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
        set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true),
        set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_generic_plan', true)
    FROM jsonb_array_elements_text(CAST(:keys AS jsonb)) AS key
""")
_TRY_LOCK = Statement(f"SELECT pg_try_advisory_xact_lock({LOCK_SPACE}, CAST(:key AS int))")

# The head is the running job, else a paused one ('paused' sorts before 'waiting'), else whichever can start first of:
# the oldest that waits, not counting delayed jobs with no role; such a job that is older still; and any mention.
# A claim takes no project's lock, so it may start the old head meanwhile: `demoted` then finds it running, and nothing
# is promoted.
_UPDATE_HEADS = Statement(f"""
    WITH heads AS MATERIALIZED (
        SELECT held.id AS old, held.state, best.id AS new, best.pool
        FROM jsonb_to_recordset(CAST(:lanes AS jsonb)) AS l(project_id bigint, lane text)
        LEFT JOIN LATERAL (
            SELECT id, state FROM jobs WHERE project_id = l.project_id AND lane = l.lane AND head LIMIT 1
        ) held ON true
        LEFT JOIN LATERAL (
            SELECT id, pool, CASE state WHEN 'paused' THEN '-infinity' ELSE greatest(run_at, :now) END AS start
            FROM jobs WHERE project_id = l.project_id AND lane = l.lane AND state IN ('paused', 'waiting')
                AND (state = 'paused' OR role <> '' OR run_at <= :now)
            ORDER BY state, id LIMIT 1
        ) oldest ON true
        CROSS JOIN LATERAL (
            SELECT oldest.id, oldest.pool, oldest.start WHERE oldest.id IS NOT NULL
            UNION ALL
            (SELECT id, pool, run_at
             FROM jobs WHERE project_id = l.project_id AND lane = l.lane AND role = '' AND state = 'waiting'
                AND run_at > :now AND (oldest.id IS NULL OR id < oldest.id)
             ORDER BY run_at, id LIMIT 1)
            UNION ALL
            (SELECT id, pool, greatest(run_at, :now)
             FROM jobs WHERE project_id = l.project_id AND lane = l.lane AND mention AND state = 'waiting')
            ORDER BY start, id LIMIT 1
        ) best
    ), moves AS (
        SELECT old, new FROM heads WHERE old IS NULL OR (state <> 'running' AND old <> new)
    ), demoted AS (
        UPDATE jobs SET head = false WHERE id = ANY(ARRAY(SELECT old FROM moves)) AND state <> 'running' RETURNING id
    ), promoted AS (
        UPDATE jobs SET head = true
        WHERE id = ANY(ARRAY(SELECT new FROM moves WHERE old IS NULL OR old IN (SELECT id FROM demoted)))
    )
    SELECT pg_notify(
        '{JOBS_CHANNEL}',
        CASE WHEN EXISTS (SELECT FROM heads WHERE pool <> '{AGENT_POOL}') THEN '' ELSE '{AGENT_POOL}' END
    )
""")


async def acquire_locks(conn: Connection, keys: Iterable[int]) -> None:
    """Hold the advisory locks `keys` until the transaction ends. They are acquired in order, to prevent deadlock."""
    await _ACQUIRE_LOCKS(conn, keys=to_json(sorted(set(keys))))


async def try_acquire_lock(conn: Connection, key: int) -> bool:
    """Acquire the lock `key` if it is free, for a transaction that must not wait while it holds other locks."""
    return await _TRY_LOCK(conn, key=key) == [(True,)]


async def lock_projects(conn: Connection, project_ids: Iterable[int]) -> None:
    """Lock the lanes of `project_ids`. A transaction that changes several projects must name all in one call."""
    await acquire_locks(conn, (project_id % _PROJECT_LOCK_COUNT for project_id in project_ids))


async def update_lane_heads(conn: Connection, lanes: Iterable[Lane], now: datetime) -> None:
    """Choose the head of each of `lanes`, and notify the workers once the transaction commits."""
    if rows := [{"project_id": project_id, "lane": lane} for project_id, lane in set(lanes)]:
        await _UPDATE_HEADS(conn, lanes=to_json(rows), now=now)


async def notify_workers(conn: Connection) -> None:
    await conn.execute(text(f"NOTIFY {JOBS_CHANNEL}"))
