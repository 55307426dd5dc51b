"""The recorded steps and the checkpoint of a job. Every write is fenced."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.dialects.postgresql import insert

from kit_core.domain.jobs import OPEN_JOB_STATES, Job
from kit_core.store.db import Connection, to_json
from kit_core.store.queue import assert_job_ownership, build_fenced_statement, build_state_condition
from kit_core.store.schema import checkpoints, jobs, steps

START_STEP_NAME = "start"  # the step that holds a job's input when its flow began

_UPSERT_STEP = build_fenced_statement("""
    INSERT INTO steps (job_id, key, kind, state, result, started_at, finished_at)
    SELECT id, :key, :kind, :state, CAST(:result AS jsonb), :now, CAST(:finished AS timestamptz) FROM owned
    ON CONFLICT (job_id, key) DO UPDATE
        SET kind = excluded.kind, state = excluded.state, result = excluded.result, finished_at = excluded.finished_at
""")


@dataclass(frozen=True, slots=True)
class StepRow:
    key: str
    kind: str
    state: str
    result: Any


async def list_job_steps(conn: Connection, job_id: int) -> dict[str, StepRow]:
    """Return the steps of `job_id` by key, in the order in which they were first recorded."""
    query = select(steps.c.key, steps.c.kind, steps.c.state, steps.c.result).where(steps.c.job_id == job_id)
    return {row.key: StepRow(*row) for row in await conn.execute(query.order_by(steps.c.id))}


async def save_step(conn: Connection, job: Job, key: str, kind: str, state: str, result: Any, now: datetime) -> None:
    stored, finished = None if result is None else to_json(result), now if state == "done" else None
    await assert_job_ownership(
        conn, job, _UPSERT_STEP, key=key, kind=kind, state=state, result=stored, now=now, finished=finished
    )


async def save_checkpoint(conn: Connection, job: Job, bundle: bytes) -> None:
    await assert_job_ownership(conn, job)
    statement = insert(checkpoints).values(job_id=job.id, bundle=bundle)
    await conn.execute(
        statement.on_conflict_do_update(index_elements=["job_id"], set_={"bundle": statement.excluded.bundle})
    )


async def load_checkpoint(conn: Connection, job_id: int) -> bytes | None:
    bundle: bytes | None = await conn.scalar(select(checkpoints.c.bundle).where(checkpoints.c.job_id == job_id))
    return bundle


async def list_uncertain_step_keys(conn: Connection, job_id: int) -> list[str]:
    """Return the keys of the interrupted effects of `job_id`, if that job is open."""
    query = (
        select(steps.c.key)
        .join(jobs)
        .where(steps.c.job_id == job_id, steps.c.state == "uncertain", build_state_condition(*OPEN_JOB_STATES))
    )
    return list(await conn.scalars(query))


async def resolve_uncertain_step(
    conn: Connection, job_id: int, key: str, now: datetime, *, has_happened: bool, output: Any = None
) -> None:
    values = {"state": "done", "result": output, "finished_at": now} if has_happened else {"state": "again"}
    await conn.execute(update(steps).filter_by(job_id=job_id, key=key).values(values))
