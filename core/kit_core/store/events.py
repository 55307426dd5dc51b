"""Records each event with its outcome. An event and its jobs are stored in one transaction."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert

from kit_core.domain.events import Event, NoteWritten
from kit_core.domain.jobs import JobRequest, Routing
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.messages.reasons import format_reason
from kit_core.store.db import Connection, Statement, sanitize_for_postgres, to_json
from kit_core.store.lanes import Lane, lock_projects, update_lane_heads
from kit_core.store.queue import insert_jobs
from kit_core.store.schema import events
from kit_core.text.redaction import redact_secrets

MAX_EVENT_TEXT_LENGTH = 1000

_SELECT_KNOWN_DELIVERIES = Statement("""
    SELECT requested FROM jsonb_array_elements_text(CAST(:deliveries AS jsonb)) AS requested,
    LATERAL (SELECT FROM events WHERE delivery = requested LIMIT 1) known
""")
_DELETE_EXPIRED_CAUSES = Statement("""
    DELETE FROM causes WHERE ctid = ANY(ARRAY(
        SELECT unnest(ARRAY(
            SELECT ctid FROM causes WHERE project_id = f.project_id AND lane = f.lane AND starts_with(key, f.prefix)
        )) FROM jsonb_to_recordset(CAST(:prefixes AS jsonb)) AS f(project_id bigint, lane text, prefix text)
    ))
""")
_INSERT_EVENTS = Statement("""
    INSERT INTO events (
        delivery, project_id, lane, source, summary, actor, outcome, reason, jobs, is_internal, edited_note_id, at
    )
    SELECT *, :now FROM jsonb_to_recordset(CAST(:events AS jsonb)) AS e(
        delivery text, project_id bigint, lane text, source text, summary text, actor text, outcome text, reason text,
        jobs bigint[], is_internal boolean, edited_note_id bigint
    )
""")


@dataclass(frozen=True, slots=True)
class RoutedEvent:
    event: Event
    routing: Routing
    source: str
    delivery: str | None = None  # identifies a repeated delivery


@dataclass(frozen=True, slots=True)
class IngestResult:
    outcome: Literal["queued", "ignored", "duplicate"]
    reason: str
    job_ids: tuple[int, ...] = ()
    requests: tuple[JobRequest, ...] = ()  # those that created or joined the jobs


_DUPLICATE_DELIVERY = IngestResult("duplicate", format_reason(Reason(ReasonCode.DUPLICATE_DELIVERY)))


async def record_events(conn: Connection, batch: Sequence[RoutedEvent], now: datetime) -> list[IngestResult]:
    """Store the events of `batch` and enqueue their jobs, with the same result as one transaction for each."""
    if not batch:
        return []
    # The lock also serializes two copies of one delivery, on any acceptors.
    project_ids = {routed.event.project_id or 0 for routed in batch}
    await lock_projects(conn, project_ids.union(job.project_id for routed in batch for job in routed.routing.jobs))
    new_events = await _select_new_events(conn, batch)

    job_ids: list[int | None] = []
    changed_lanes: list[Lane] = []
    for group in _split_at_expirations(new_events.values()):
        prefixes = [
            {"project_id": routed.event.project_id, "lane": routed.event.lane, "prefix": prefix}
            for routed in group
            for prefix in routed.routing.expired_key_prefixes
        ]
        if prefixes:
            await _DELETE_EXPIRED_CAUSES(conn, prefixes=to_json(prefixes))
        group_job_ids, group_lanes = await insert_jobs(
            conn, [job for routed in group for job in routed.routing.jobs], now
        )
        job_ids += group_job_ids
        changed_lanes += group_lanes
    await update_lane_heads(conn, changed_lanes, now)

    remaining_ids = iter(job_ids)
    results = [
        _build_result(routed.routing, [next(remaining_ids) for _ in routed.routing.jobs])
        if index in new_events
        else _DUPLICATE_DELIVERY
        for index, routed in enumerate(batch)
    ]
    rows = [
        _build_row(routed, result)
        for routed, result in zip(batch, results, strict=True)
        # The sweep finds nearly every webhook's cause again, and those duplicates are not worth storing.
        if not (routed.source == "sweep" and result.outcome == "duplicate")
    ]
    await _INSERT_EVENTS(conn, events=to_json(rows), now=now)
    return results


async def _select_new_events(conn: Connection, batch: Sequence[RoutedEvent]) -> dict[int, RoutedEvent]:
    """Return the events of `batch` that repeat no delivery, by index."""
    deliveries = [routed.delivery for routed in batch if routed.delivery]
    known = (
        {row[0] for row in await _SELECT_KNOWN_DELIVERIES(conn, deliveries=to_json(deliveries))}
        if deliveries
        else set()
    )
    new_events = {}
    for index, routed in enumerate(batch):
        if not routed.delivery or routed.delivery not in known:
            known.add(routed.delivery)
            new_events[index] = routed
    return new_events


def _split_at_expirations(batch: Iterable[RoutedEvent]) -> list[list[RoutedEvent]]:
    """Split `batch` before each event that expires causes in a lane to which an earlier event adds one.

    Within a group, causes are deleted first and enqueued second.
    """
    groups: list[list[RoutedEvent]] = [[]]
    lanes: set[tuple[int | None, str | None]] = set()
    for routed in batch:
        if routed.routing.expired_key_prefixes and (routed.event.project_id, routed.event.lane) in lanes:
            groups.append([])
            lanes.clear()
        groups[-1].append(routed)
        lanes.update((request.project_id, request.lane) for request in routed.routing.jobs)
    return groups


def _build_result(routing: Routing, job_ids: list[int | None]) -> IngestResult:
    if not routing.jobs:
        return IngestResult("ignored", format_reason(routing.reason))
    if not any(job_ids):
        return IngestResult("duplicate", format_reason(Reason(ReasonCode.DUPLICATE_CAUSE, reason=routing.reason)))
    requests = tuple(request for request, job_id in zip(routing.jobs, job_ids, strict=True) if job_id)
    return IngestResult("queued", format_reason(routing.reason), tuple(dict.fromkeys(filter(None, job_ids))), requests)


def _build_row(routed: RoutedEvent, result: IngestResult) -> dict[str, object]:
    event = routed.event
    return {
        "delivery": None if result is _DUPLICATE_DELIVERY else routed.delivery or None,
        "project_id": event.project_id,
        "lane": event.lane,
        "source": routed.source,
        "summary": redact_secrets(event.summary, ())[:MAX_EVENT_TEXT_LENGTH],
        "actor": event.actor.username[:MAX_EVENT_TEXT_LENGTH] if event.actor else None,
        "outcome": result.outcome,
        "reason": result.reason[:MAX_EVENT_TEXT_LENGTH],
        "jobs": result.job_ids,
        "is_internal": isinstance(event, NoteWritten) and event.is_internal,
        "edited_note_id": event.note_id if isinstance(event, NoteWritten) and event.is_edit else None,
    }


async def record_user_action(
    conn: Connection,
    actor: str,
    now: datetime,
    summary: str,
    reason: str,
    *,
    project_id: int | None,
    lane: str | None = None,
    job_ids: Sequence[int] = (),
    is_applied: bool = True,
) -> None:
    """Record that the user `actor` did what `summary` says, with the result `reason`."""
    row = sanitize_for_postgres(
        {"project_id": project_id, "lane": lane, "actor": actor, "summary": summary, "reason": reason}
    )
    outcome = "applied" if is_applied else "ignored"
    await conn.execute(
        insert(events), {**row, "source": "person", "outcome": outcome, "jobs": list(job_ids), "at": now}
    )


async def find_edited_note_ids(conn: Connection, project_id: int, lane: str, note_ids: Collection[int]) -> set[int]:
    """Return those of `note_ids` for which a webhook has reported an edit."""
    query = select(events.c.edited_note_id).filter_by(project_id=project_id, lane=lane)
    return set(await conn.scalars(query.where(events.c.edited_note_id.in_(note_ids))))


async def check_events_table(conn: Connection) -> None:
    """Raise TransientError unless the table has every column that ingestion writes."""
    await conn.execute(select(events).limit(0))
