"""Measures the queue and the spend for `/metrics`. The figures are the same from every process."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import func, select, text

from kit_core.policy.scheduling import POOLS, select_jobs_to_claim
from kit_core.store.claims import list_demands
from kit_core.store.db import Connection
from kit_core.store.schema import periodic_tasks, spend
from kit_core.store.waits import get_worker_status

MAX_CLAIMABLE_COUNT = 10_000
# One branch for each partial index, so that finished jobs are never read.
_COUNT_OPEN_JOBS = text("""
    SELECT state, count(*) FROM jobs WHERE state IN ('paused', 'waiting') GROUP BY state
    UNION ALL SELECT 'running', count(*) FROM jobs WHERE state = 'running'
    UNION ALL SELECT 'parked', count(*) FROM jobs WHERE state = 'parked'
""")
_SELECT_OLDEST_RUN_AT = text("SELECT min(run_at) FROM jobs WHERE id = ANY(:ids)")


@dataclass(frozen=True, slots=True)
class QueueMetrics:
    job_counts: Mapping[str, int]  # by open state
    claimable_count: int
    queue_age_seconds: float
    has_worker: bool
    failing_task_count: int
    daily_usd: float
    daily_token_count: int


async def measure_queue(conn: Connection, now: datetime) -> QueueMetrics:
    slot_counts = dict.fromkeys(POOLS, MAX_CLAIMABLE_COUNT)
    has_worker, limits = await get_worker_status(conn)
    claimable_ids = select_jobs_to_claim(await list_demands(conn, now, slot_counts), slot_counts, limits)
    oldest_run_at = await conn.scalar(_SELECT_OLDEST_RUN_AT, {"ids": claimable_ids}) or now
    spend_query = select(func.sum(spend.c.usd), func.sum(spend.c.input_tokens + spend.c.output_tokens))
    usd, token_count = (await conn.execute(spend_query.where(spend.c.at > now - timedelta(days=1)))).one()
    return QueueMetrics(
        job_counts={row[0]: row[1] for row in await conn.execute(_COUNT_OPEN_JOBS)},
        claimable_count=len(claimable_ids),
        queue_age_seconds=(now - oldest_run_at).total_seconds(),
        has_worker=has_worker,
        failing_task_count=await conn.scalar(select(func.count(periodic_tasks.c.error))) or 0,
        daily_usd=usd or 0,
        daily_token_count=token_count or 0,
    )
