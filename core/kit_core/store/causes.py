"""Reads the causes of jobs, and reassigns or rejects them once a worker has validated them in GitLab."""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Select, delete, select, update
from sqlalchemy.dialects.postgresql import insert

from kit_core.domain.causes import Cause, NotePayload
from kit_core.domain.jobs import CauseOwner, Job, JobRequest, JobState
from kit_core.domain.reasons import Reason
from kit_core.messages.reasons import format_reason
from kit_core.store.db import Connection
from kit_core.store.schema import causes, jobs

NO_JOB_ID = 0  # a cause whose job does not exist counts as done


def _build_lane_condition(project_id: int, lane: str) -> ColumnElement[bool]:
    return (causes.c.project_id == project_id) & (causes.c.lane == lane)


async def list_job_causes(conn: Connection, job_id: int) -> list[tuple[str, dict[str, Any]]]:
    """Return the key and the payload's JSON of each cause of `job_id` that is not rejected, oldest first."""
    query = select(causes.c.key, causes.c.data).where(causes.c.job_id == job_id, causes.c.dropped.is_(None))
    return [(row.key, row.data) for row in await conn.execute(query.order_by(causes.c.at, causes.c.position))]


def _select_cause_job(project_id: int, lane: str, key: str) -> Select[Any]:
    query = select(causes.c.job_id, *jobs.c["state", "reason", "result"]).outerjoin(jobs, jobs.c.id == causes.c.job_id)
    return query.where(_build_lane_condition(project_id, lane), causes.c.key == key)


async def get_cause_owner(conn: Connection, project_id: int, lane: str, key: str) -> CauseOwner | None:
    """Return the job that has the cause `key`. A job that retention has deleted is reported as done."""
    row = (await conn.execute(_select_cause_job(project_id, lane, key))).first()
    return row and CauseOwner(row.job_id, JobState(row.state or JobState.DONE), row.reason or "")


async def get_cause_result(conn: Connection, project_id: int, lane: str, key: str) -> Any:
    """Return the JSON result of the job that has the cause `key`, or None."""
    return await conn.scalar(_select_cause_job(project_id, lane, key).with_only_columns(jobs.c.result))


async def claim_cause(conn: Connection, job: Job, cause: Cause[Any], now: datetime) -> int:
    """Add `cause` to `job`, unless another job has it already. Returns the id of the job that has it."""
    identity = {"project_id": job.project_id, "lane": job.lane, "key": cause.key, "role": job.role, "flow": job.flow}
    statement = insert(causes).values(**identity, job_id=job.id, data=cause.payload.to_json(), at=now)
    statement = statement.on_conflict_do_update(index_elements=list(identity), set_={"job_id": causes.c.job_id})
    return int((await conn.execute(statement.returning(causes.c.job_id))).scalar_one())


async def reject_cause(conn: Connection, job: Job, key: str, reason: Reason) -> None:
    statement = update(causes).where(causes.c.job_id == job.id, causes.c.key == key)
    await conn.execute(statement.values(dropped=format_reason(reason), dropped_code=reason.code))


async def reassign_pending_causes(conn: Connection, job: Job) -> list[Cause[NotePayload]]:
    """Move to the running `job` the note causes of an unstarted job with the same lane, role and flow."""
    unstarted_job_ids = select(jobs.c.id).filter_by(
        project_id=job.project_id, lane=job.lane, state=JobState.WAITING, attempt=0
    )
    statement = update(causes).where(
        _build_lane_condition(job.project_id, job.lane),
        causes.c.role == job.role,
        causes.c.flow == job.flow,
        causes.c.data.has_key("note_id"),
        causes.c.job_id.in_(unstarted_job_ids),
    )
    rows = await conn.execute(statement.values(job_id=job.id).returning(causes.c.key, causes.c.data))
    return [Cause(row.key, NotePayload.model_validate(row.data)) for row in rows]


async def find_known_causes(
    conn: Connection, project_id: int, lanes: Collection[str], keys: Collection[str]
) -> set[tuple[str, str, str]]:
    """Return the key, role and flow of each stored cause in `lanes` that has one of `keys`."""
    query = select(causes.c.key, causes.c.role, causes.c.flow).where(
        causes.c.project_id == project_id, causes.c.lane.in_(lanes), causes.c.key.in_(keys)
    )
    return {(row.key, row.role, row.flow) for row in await conn.execute(query)}


async def insert_completed_causes(conn: Connection, requests: Iterable[JobRequest], now: datetime) -> None:
    """Store the causes of `requests` with no job, so that they never run."""
    rows = [
        {
            "project_id": request.project_id,
            "lane": request.lane,
            "role": request.role,
            "flow": request.flow,
            "key": cause.key,
        }
        for request in requests
        for cause in request.causes
    ]
    if rows:
        await conn.execute(insert(causes).values(job_id=NO_JOB_ID, at=now).on_conflict_do_nothing(), rows)


async def delete_job_causes(conn: Connection, job: Job) -> None:
    await conn.execute(delete(causes).where(causes.c.job_id == job.id))
