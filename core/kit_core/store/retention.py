"""Removes old history, in short transactions.

Open jobs keep what they need. Spend and the keys of causes are kept, so nothing ever runs twice.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated, Any

from pydantic import Field
from sqlalchemy import (
    ColumnElement,
    Delete,
    Table,
    Text,
    Update,
    cast,
    delete,
    exists,
    func,
    literal,
    literal_column,
    select,
    tuple_,
    update,
)

from kit_core.domain.jobs import OPEN_JOB_STATES, JobKind
from kit_core.settings import Settings
from kit_core.store.db import Database
from kit_core.store.keys import HEALING_KEY, WATCH_KEYS
from kit_core.store.queue import build_state_condition
from kit_core.store.schema import (
    Json,
    causes,
    checkpoints,
    events,
    jobs,
    key_values,
    merge_requests,
    sessions,
    steps,
    transcript,
)

Days = Annotated[float, Field(ge=0, le=36_500)]
type _Rule = tuple[Table, ColumnElement[bool], dict[str, Any] | None]  # with no values to set, the rows are deleted
_BATCH_ROW_COUNT = 1000
# Drops every field that holds a string. Read positions stay, so that a reopened merge request answers nothing twice.
_STATE_WITHOUT_TEXT = literal_column(
    """(SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each(merge_requests.workflow_state)
        WHERE NOT jsonb_path_exists(value, 'strict $.** ? (@.type() == "string")'))""",
    Json,
)


class RetentionSettings(Settings):
    keep_events_days: Days = Field(30, description="How long events are kept. 0 keeps them for ever.")
    keep_transcripts_days: Days = Field(
        90, description="How long a finished job's transcript, and an agent's unused session, are kept. 0 is for ever."
    )
    keep_jobs_days: Days = Field(
        365, description="How long a finished job, and the text of an ended merge request, are kept. 0 is for ever."
    )


def _build_event_rules(cutoff: datetime) -> Iterator[_Rule]:
    yield events, events.c.at < cutoff, None


def _build_transcript_rules(cutoff: datetime) -> Iterator[_Rule]:
    for table in (transcript, checkpoints):
        yield table, exists().where(jobs.c.id == table.c.job_id, jobs.c.finished_at < cutoff), None
    yield transcript, _belongs_to_watch(transcript) & (transcript.c.at < cutoff), None

    # A session's turn starts with the id of the job that saved it. If its name has that id too, no other job loads it.
    saving_job_id = func.split_part(sessions.c.turn, ".", 1)
    is_shared = func.split_part(sessions.c.name, ":", 2) != saving_job_id
    is_needed = exists().where(
        jobs.c.project_id == sessions.c.project_id,
        jobs.c.lane == sessions.c.lane,
        build_state_condition(*OPEN_JOB_STATES),
        is_shared | (cast(jobs.c.id, Text) == saving_job_id),
    )
    yield sessions, (sessions.c.at < cutoff) & ~is_needed, None

    # These values quote a command's output: how the default branch's tests failed, and how a watch's poll did.
    lane_is_in_use = exists().where(
        jobs.c.project_id == key_values.c.project_id,
        jobs.c.lane == key_values.c.name,
        jobs.c.finished_at.is_(None) | (jobs.c.finished_at >= cutoff),
    )
    for has_name, key in (
        (key_values.c.name == HEALING_KEY.name, "test_result"),
        (key_values.c.name.startswith(WATCH_KEYS.name), "error"),
    ):
        value_without_key = key_values.c.value.op("-", return_type=Json)(literal(key, Text))
        yield key_values, has_name & key_values.c.value.has_key(key) & ~lane_is_in_use, {"value": value_without_key}


def _build_job_rules(cutoff: datetime) -> Iterator[_Rule]:
    yield jobs, jobs.c.finished_at < cutoff, None
    yield steps, _belongs_to_watch(steps) & (steps.c.finished_at < cutoff), None

    has_text = (causes.c.data != literal({}, Json)) | causes.c.dropped.is_not(None)
    has_job = exists().where(jobs.c.id == causes.c.job_id)
    yield causes, (causes.c.at < cutoff) & has_text & ~has_job, {"data": {}, "dropped": None}

    columns = merge_requests.c
    has_open_job = exists().where(
        jobs.c.project_id == columns.project_id,
        jobs.c.lane == func.concat("!", columns.iid),
        build_state_condition(*OPEN_JOB_STATES),
    )
    has_ended = columns.state.in_(("closed", "merged")) & (columns.updated_at < cutoff) & ~has_open_job
    yield (
        merge_requests,
        has_ended & (columns.title != ""),
        {"title": "", "waiting": None, "workflow_state": _STATE_WITHOUT_TEXT},
    )


def _belongs_to_watch(table: Table) -> ColumnElement[bool]:
    """A watch's job stays open for as long as the watch polls, so its rows expire by their own age."""
    return table.c.job_id.in_(
        select(jobs.c.id).where(build_state_condition(*OPEN_JOB_STATES), jobs.c.kind == JobKind.WATCH)
    )


async def _apply_rule(
    db: Database, table: Table, is_expired: ColumnElement[bool], values: dict[str, Any] | None
) -> int:
    """Delete the rows of `table` that match `is_expired`, or set `values` in them. Returns the row count."""
    key_columns = tuple(table.primary_key)
    statement: Delete | Update = delete(table) if values is None else update(table).values(values)
    next_keys = select(*key_columns).where(is_expired).order_by(*key_columns).limit(_BATCH_ROW_COUNT)
    query, row_count = next_keys, 0
    while True:
        async with db.begin() as conn:
            if not (keys := [tuple(row) for row in await conn.execute(query)]):
                return row_count
            # `is_expired` is checked again, since a job may have written the row meanwhile.
            row_count += (await conn.execute(statement.where(tuple_(*key_columns).in_(keys), is_expired))).rowcount
        query = next_keys.where(tuple_(*key_columns) > keys[-1])


async def prune_history(db: Database, now: datetime, settings: RetentionSettings) -> dict[str, int]:
    """Returns, by table, how many rows were deleted or had their text removed."""
    row_counts: dict[str, int] = {}
    for days, build_rules in (
        (settings.keep_events_days, _build_event_rules),
        (settings.keep_transcripts_days, _build_transcript_rules),
        (settings.keep_jobs_days, _build_job_rules),
    ):
        for table, is_expired, values in build_rules(now - timedelta(days=days)) if days else ():
            row_counts[table.name] = row_counts.get(table.name, 0) + await _apply_rule(db, table, is_expired, values)
    return row_counts
