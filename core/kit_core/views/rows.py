"""Query builders and fetch functions for the rows that several views list: jobs, merge requests and events."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Executable, Select, Table, func, select, true

from kit_core.store import waits
from kit_core.store.db import Connection
from kit_core.store.schema import events, jobs, spend
from kit_core.views.columns import EVENT_COLUMNS, JOB_COLUMNS, MERGE_REQUEST_COLUMNS
from kit_core.views.costs import build_cost_view, get_grouped_costs
from kit_core.views.types import EventView, JobRow, JobView, Page

type ProjectFilter = Collection[int] | None  # project ids, or None for every project
type Condition = ColumnElement[bool]

DEFAULT_ROW_LIMIT = 50
_MAX_RECENT_JOB_COUNT = 5000
# No index selects failed jobs or excludes housekeeping, so queries for those scan only the newest jobs.
IS_RECENT_JOB = jobs.c.id > select(func.max(jobs.c.id) - _MAX_RECENT_JOB_COUNT).correlate(None).scalar_subquery()


def build_project_condition(table: Table, project_ids: ProjectFilter) -> Condition:
    return true() if project_ids is None else table.c.project_id.in_(project_ids)


def build_job_query(*conditions: Condition) -> Select[Any]:
    """Return a query for the `JobRow`s that match `conditions`."""
    return select(*JOB_COLUMNS).where(*conditions)


def build_merge_request_query(*conditions: Condition) -> Select[Any]:
    """Return a query for the `MergeRequestView`s that match `conditions`."""
    return select(*MERGE_REQUEST_COLUMNS).where(*conditions)


def build_page[RowT](rows: Sequence[RowT], limit: int) -> Page[RowT]:
    """Build a page from the `rows` of a query whose limit was `limit` + 1."""
    return {"rows": list(rows[:limit]), "more": len(rows) > limit}


async def fetch_row_views(conn: Connection, query: Executable) -> list[Any]:
    """Return the rows of `query` as dictionaries keyed by label, with times as ISO 8601 strings in UTC.

    The caller annotates the result with the TypedDict that `columns` pairs with the selected columns.
    """
    result = await conn.execute(query)
    return [{key: _to_json_value(value) for key, value in row.items()} for row in result.mappings()]


def _to_json_value(value: object) -> object:
    return value.astimezone(UTC).isoformat() if isinstance(value, datetime) else value


async def fetch_job_views(conn: Connection, query: Executable, now: datetime) -> list[JobView]:
    """Run `query`, which comes from `build_job_query`, and add each job's wait reason and cost."""
    job_rows: list[JobRow] = await fetch_row_views(conn, query)
    idle_ids = [job["id"] for job in job_rows if job["state"] in ("waiting", "parked", "paused")]
    wait_reasons = await waits.explain_waits(conn, idle_ids, now) if idle_ids else {}
    started_ids = [job["id"] for job in job_rows if job["attempt"]]
    costs = await get_grouped_costs(conn, spend.c.job_id, spend.c.job_id.in_(started_ids)) if started_ids else {}
    return [
        {**job, "waits_for": wait_reasons.get(job["id"]), "cost": costs.get(job["id"]) or build_cost_view()}
        for job in job_rows
    ]


async def fetch_event_views(
    conn: Connection, *conditions: Condition, limit: int = DEFAULT_ROW_LIMIT
) -> list[EventView]:
    """Return the newest `limit` events that match `conditions`, newest first."""
    query = select(*EVENT_COLUMNS).where(*conditions).order_by(events.c.id.desc()).limit(limit)
    return await fetch_row_views(conn, query)
