"""Reads an issue for the labels and notes whose webhooks may have been lost."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, IssueScanPayload
from kit_core.domain.events import IssuableChanged
from kit_core.domain.gitlab import Issue
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind
from kit_core.policy.routing import route_event
from kit_core.store.events import RoutedEvent, record_events
from kit_core.text.markers import parse_marker
from kit_worker.jobs.authorization import is_authorized
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.note_events import build_note_events
from kit_worker.runtime.results import Completed, JobResult


async def handle_reconcile_issue_job(context: JobContext, causes: Sequence[Cause[IssueScanPayload]]) -> JobResult:
    """Route authorized users' notes and `kit::task` additions since the earliest cause or `connected_at`."""
    reference, project = context.issuable, context.project
    since = max(project.row.connected_at, min(cause.payload.since for cause in causes))
    issue, notes = await asyncio.gather(context.gitlab.get_issue(reference.iid), context.gitlab.list_notes(reference))
    new_notes = [note for note in notes if note.created_at >= since and not note.system]
    events = [*await build_note_events(context, new_notes), *await _build_label_events(context, issue, since)]
    routed_events = []
    for event in events:
        event = replace(event, is_open=issue.state == "opened")
        if (routing := route_event(event, project.routing_config)).jobs and await is_authorized(context, event.actor):
            routed_events.append(
                RoutedEvent(event, routing, "sweep", f"sweep:{project.id}:{routing.jobs[0].causes[0].key}")
            )
    reason = Reason(ReasonCode.ISSUE_SCANNED, count=len(routed_events))
    return Completed(reason, on_commit=lambda conn: record_events(conn, routed_events, context.now))


async def _build_label_events(context: JobContext, issue: Issue, since: datetime) -> list[IssuableChanged]:
    """Return an event per addition of `kit::task` from `since` on, unless `issue` lacks the label or is a work item."""
    label = Kind.TASK.label
    if label not in issue.labels or "item" in parse_marker(issue.description):
        return []
    return [
        IssuableChanged(
            summary=f"{issue.reference} +{label}",
            project_id=context.project.id,
            lane=str(issue.reference),
            actor=event.user,
            issuable=issue.reference,
            action="update",
            added_labels=(label,),
            timestamp=str(event.id),
        )
        for event in await context.gitlab.list_label_events(issue.reference)
        if event.added and event.label == label and event.at >= since
    ]


RECONCILE_ISSUE_JOB = JobDefinition(
    TypeAdapter(IssueScanPayload), handle_reconcile_issue_job, report_final_failure=None
)
