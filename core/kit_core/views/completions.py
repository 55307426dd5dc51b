"""Queries the references that shell completion suggests: projects, open merge requests and recent jobs."""

from typing import NamedTuple

from sqlalchemy import func, select, union_all

from kit_core.store.db import Connection, sanitize_for_postgres
from kit_core.store.schema import jobs, merge_requests, projects

_MAX_COMPLETION_COUNT_PER_TABLE = 100
_RECENT_JOB_COUNT = 1000


class ReferenceCompletion(NamedTuple):
    reference: str
    description: str  # untrusted: it can be a merge request's title


async def list_reference_completions(conn: Connection, prefix: str) -> list[ReferenceCompletion]:
    """Return the projects, open merge requests with a status, and recent agent jobs that start with `prefix`."""
    project_query = select(projects.c.path, func.concat("project"))
    merge_request_query = (
        select(func.concat(projects.c.path, "!", merge_requests.c.iid), merge_requests.c.title)
        .join_from(merge_requests, projects, projects.c.id == merge_requests.c.project_id)
        .where(merge_requests.c.state == "opened", merge_requests.c.status.is_not(None))
    )
    job_columns = (
        jobs.c.id.label("id"),
        jobs.c.lane.label("lane"),
        jobs.c.role.label("role"),
        jobs.c.state.label("state"),
    )
    recent_jobs = select(*job_columns).order_by(jobs.c.id.desc()).limit(_RECENT_JOB_COUNT).subquery()
    job_description = func.concat_ws(" ", recent_jobs.c.lane, recent_jobs.c.role, recent_jobs.c.state)
    job_query = select(func.concat(recent_jobs.c.id), job_description).where(recent_jobs.c.role != "")

    prefix = sanitize_for_postgres(prefix)
    filtered_queries = [
        query.where(func.starts_with(query.selected_columns[0], prefix)).limit(_MAX_COMPLETION_COUNT_PER_TABLE)
        for query in (project_query, merge_request_query, job_query)
    ]
    return [ReferenceCompletion(*row) for row in await conn.execute(union_all(*filtered_queries))]
