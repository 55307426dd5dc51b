"""Reads and writes the stored row of each merge request."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from datetime import datetime

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.dialects.postgresql import insert

from kit_core.domain.jobs import OPEN_JOB_STATES
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.status import Status
from kit_core.store.db import Connection
from kit_core.store.schema import jobs, merge_requests
from kit_core.text.redaction import redact_json


@dataclass
class MergeRequestRow:
    project_id: int
    iid: int
    title: str = ""
    web_url: str = ""
    state: str = "opened"  # GitLab's: opened, closed or merged
    kind: str | None = None
    status: str | None = None
    cycles: int = 0
    waiting: str | None = None  # completes "waits for …"
    requires_human: bool = False
    work_item: str | None = None
    workflow_state: MergeRequestState = field(default_factory=MergeRequestState)


_COLUMN_NAMES = tuple(row_field.name for row_field in fields(MergeRequestRow))
_INSERT = insert(merge_requests)
_UPSERT = _INSERT.on_conflict_do_update(
    index_elements=["project_id", "iid"], set_={name: _INSERT.excluded[name] for name in (*_COLUMN_NAMES, "updated_at")}
)


async def _list_rows(conn: Connection, *conditions: ColumnElement[bool]) -> list[MergeRequestRow]:
    query = select(*merge_requests.c[_COLUMN_NAMES]).where(*conditions).order_by(merge_requests.c.iid)
    return [
        MergeRequestRow(**{**row._mapping, "workflow_state": MergeRequestState.model_validate(row.workflow_state)})
        for row in await conn.execute(query)
    ]


async def get_merge_request_row(conn: Connection, project_id: int, iid: int) -> MergeRequestRow | None:
    rows = await _list_rows(conn, merge_requests.c.project_id == project_id, merge_requests.c.iid == iid)
    return rows[0] if rows else None


def build_active_condition(project_id: int) -> ColumnElement[bool]:
    """Match the project's open merge requests that have a status."""
    columns = merge_requests.c
    return (columns.project_id == project_id) & (columns.state == "opened") & columns.status.is_not(None)


async def list_active_merge_requests(conn: Connection, project_id: int) -> list[MergeRequestRow]:
    return await _list_rows(conn, build_active_condition(project_id))


async def list_rows_with_same_head(conn: Connection, row: MergeRequestRow) -> list[MergeRequestRow]:
    """Return the other active merge requests whose head is that of `row`."""
    has_head = merge_requests.c.workflow_state["head"].astext == (row.workflow_state.head or "")
    return await _list_rows(conn, build_active_condition(row.project_id), merge_requests.c.iid != row.iid, has_head)


async def list_stalled_merge_requests(conn: Connection, project_id: int) -> list[MergeRequestRow]:
    """Return the active, unapproved merge requests that have no open job and do not wait for a user."""
    columns = merge_requests.c
    has_open_job = exists().where(
        jobs.c.project_id == columns.project_id,
        jobs.c.lane == func.concat("!", columns.iid),
        jobs.c.state.in_(OPEN_JOB_STATES),
    )
    is_unapproved = columns.status != Status.APPROVED
    return await _list_rows(
        conn, build_active_condition(project_id), ~columns.requires_human, is_unapproved, ~has_open_job
    )


async def save_merge_request_row(
    conn: Connection, row: MergeRequestRow, now: datetime, secrets: Collection[str]
) -> None:
    values = {name: getattr(row, name) for name in _COLUMN_NAMES}
    values["workflow_state"] = row.workflow_state.model_dump(mode="json", exclude_defaults=True)
    await conn.execute(_UPSERT, redact_json(values, secrets) | {"updated_at": now})
