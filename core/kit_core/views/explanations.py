"""Explains why work is running, waiting or never started, for `kit why`, `@kit why` and `@kit status`.

Each reason is stored or recomputed by the code that makes the decision. This module only selects and orders them.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime

from sqlalchemy import select

from kit_core.domain.jobs import OPEN_JOB_STATES
from kit_core.domain.references import IssuableReference
from kit_core.messages.pauses import describe_project_pause, format_project_resume_commands, list_job_pauses
from kit_core.store import waits
from kit_core.store.db import Connection, sanitize_for_postgres
from kit_core.store.queue import build_scope_condition, build_state_condition
from kit_core.store.schema import causes, events, jobs
from kit_core.views.documents import get_last_sweep_time, list_work_item_views
from kit_core.views.errors import ProjectNotConnectedError
from kit_core.views.formatting import (
    describe_job_state,
    format_job_name,
    format_job_sentence,
    format_sentence,
    format_timestamp,
)
from kit_core.views.issuables import get_issuable_view
from kit_core.views.jobs import get_job_view, get_open_jobs_view, list_job_views
from kit_core.views.projects import is_installation_paused, list_project_views, require_project_row
from kit_core.views.references import ResolvedReference, resolve_reference
from kit_core.views.rows import (
    DEFAULT_ROW_LIMIT,
    build_job_query,
    build_project_condition,
    fetch_event_views,
    fetch_row_views,
)
from kit_core.views.types import (
    DroppedCauseView,
    EventView,
    ExplainedEventView,
    Explanation,
    IssuableExplanation,
    JobDroppedCauseView,
    JobRow,
    JobView,
    MergeRequestView,
)
from kit_core.views.work_items import get_work_item_tree_view

_DELIVERY_ID_PATTERN = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|sha256:[0-9a-f]{64}", re.IGNORECASE)
_MAX_DELIVERY_ID_LENGTH = 200
_MAX_OVERVIEW_EVENT_COUNT = 20
_MAX_CAUSE_KEY_COUNT = 5
_UNKNOWN_DELIVERY_ANSWER = (
    "No delivery with this id is stored.",
    "Its id is the webhook-id or Idempotency-Key header under the hook's Recent events, and not a header named UUID.",
    "A delivery that was refused, as for a wrong secret, is never stored: GitLab shows our answer to it there.",
)


async def explain_reference(conn: Connection, text: str, now: datetime) -> Explanation:
    """Explain what `text` refers to: a webhook's delivery id, or anything that `resolve_reference` accepts."""
    text = sanitize_for_postgres(text).strip()
    if len(text) <= _MAX_DELIVERY_ID_LENGTH and (matches := await fetch_event_views(conn, events.c.delivery == text)):
        return await _explain_delivery(conn, matches[0], now)
    if _DELIVERY_ID_PATTERN.fullmatch(text):
        return _build_explanation(f"delivery {text}", _UNKNOWN_DELIVERY_ANSWER)
    try:
        reference = await resolve_reference(conn, text)
    except ProjectNotConnectedError as error:
        answer = [f"{error}, and no webhook has come from it.", "`kit connect` connects a project."]
        return _build_explanation(text, answer)

    if reference.job_id is not None:
        return await _explain_job(conn, reference.job_id, now)
    if reference.project_id and reference.work_item_id:
        if issuable := await _find_work_item_issuable(conn, reference.project_id, reference.work_item_id):
            return await explain_issuable(conn, reference.project_id, issuable, now)
        return _build_explanation(str(reference), ["It has no issue or merge request yet. `kit sync push` says why."])
    if reference.project_id and reference.issuable:
        return await explain_issuable(conn, reference.project_id, reference.issuable, now)
    return await _explain_open_jobs(conn, reference, now)


async def explain_issuable(
    conn: Connection, project_id: int, issuable: IssuableReference, now: datetime, *, is_public: bool = False
) -> IssuableExplanation:
    """Explain the state of a merge request or an issue. If `is_public`, omit every trace of internal notes."""
    view = await get_issuable_view(conn, project_id, issuable, now, is_public=is_public)
    lane, merge_request = str(issuable), view["merge_request"]
    visible_events = view["events"]
    all_jobs = sorted((*view["jobs"], *view["housekeeping"]), key=lambda job: job["id"])
    pause_sentences = await describe_pauses(conn, project_id, lane)

    answer = [
        *await _describe_blockers(conn, project_id),
        *pause_sentences,
        *_describe_lane(merge_request, [job for job in all_jobs if job["lane"] == lane]),
    ]
    if not issuable.is_merge_request:
        answer += [
            f"The work on this issue is in !{item['merge_request']}."
            for item in await list_work_item_views(conn, project_id)
            if item["issue"] == issuable.iid and item["merge_request"]
        ]
    # Housekeeping jobs do not count as activity: the sweep reconciles without an event when nothing has changed.
    if not (visible_events or view["jobs"] or (merge_request and merge_request["status"])):
        answer += await _describe_missing_events(conn, project_id, issuable)
    explained_events = await _explain_events(conn, visible_events, now)
    return {
        "subject": f"{view['project']}{issuable}",
        "answer": answer or _describe_idle_lane(explained_events),
        "events": explained_events,
        "jobs": [job for job in all_jobs if not job["housekeeping"] or job["state"] != "done"],
        "dropped": view["dropped"][::-1],
        "pauses": pause_sentences,
        "merge_request": merge_request,
        "cycle_limit": view["cycle_limit"],
        "cost": view["cost"],
    }


async def describe_pauses(conn: Connection, project_id: int | None, lane: str | None = None) -> list[str]:
    """Return a sentence, with the resume command, for each pause that applies to `project_id` and `lane`.

    None stands for every project or every lane. At most `DEFAULT_ROW_LIMIT` jobs are read for their own pauses.
    """
    sentences = []
    if project_id is None and await is_installation_paused(conn):
        sentences.append("Everything is paused, so no agent starts until `kit resume --all`.")
    for project in await list_project_views(conn, None if project_id is None else [project_id]):
        scopes = project["pause_scopes"]
        if "project" in scopes or (scopes and project_id is not None):
            commands = format_project_resume_commands(scopes, project["path"])
            sentences.append(f"{describe_project_pause(scopes)}, so no agent starts until {commands}.")

    query = build_job_query(
        build_scope_condition(None, project_id, lane),
        build_state_condition("paused", "running"),
        jobs.c.pauses.has_key("job") | jobs.c.pauses.has_key("lane"),
    )
    paused_jobs: list[JobRow] = await fetch_row_views(conn, query.order_by(jobs.c.id).limit(DEFAULT_ROW_LIMIT))
    for job in paused_jobs:
        location = "here" if lane else f"in {job['project']} {job['lane']}"
        for command, reason in list_job_pauses([job], ("job", "lane")).items():
            sentences.append(f"{reason}. Nothing runs {location} until {command}.")
    return list(dict.fromkeys(sentences))


async def _explain_job(conn: Connection, job_id: int, now: datetime) -> Explanation:
    job = await get_job_view(conn, job_id, now)
    project_id = job["project_id"]
    # An event is stored under the lane of its merge request or issue, even if its job runs in another lane.
    # For a job that has neither, the search is narrowed by the times of the job's causes.
    if issuable := IssuableReference.from_lane(job["lane"]):
        is_candidate = events.c.lane == str(issuable)
    else:
        is_candidate = events.c.at.in_(select(causes.c.at).where(causes.c.job_id == job_id))
    job_events = await fetch_event_views(
        conn, events.c.project_id == project_id, is_candidate, events.c.jobs.contains([job_id])
    )

    answer = []
    if job["state"] in OPEN_JOB_STATES:
        answer += await _describe_blockers(conn, project_id)
        answer += await describe_pauses(conn, project_id, job["lane"])
    answer.append(format_job_sentence(job))
    if not job_events and job["causes"]:
        cause_keys = ", ".join(cause["key"] for cause in job["causes"][:_MAX_CAUSE_KEY_COUNT])
        answer.append(f"No stored event asked for it: another job or the sweep did, for {cause_keys}.")
    dropped_causes: list[JobDroppedCauseView] = [
        {"key": cause["key"], "data": cause["data"], "dropped": cause["dropped"], "at": cause["at"], "job_id": job_id}
        for cause in job["causes"]
        if cause["dropped"]
    ]
    subject = f"job {job_id} in {job['project']} {job['lane']}"
    return _build_explanation(subject, answer, await _explain_events(conn, job_events, now), [job], dropped_causes)


async def _explain_delivery(conn: Connection, event: EventView, now: datetime) -> Explanation:
    [explained_event] = await _explain_events(conn, [event], now)
    arrival = f"It arrived at {format_timestamp(event['at'])}, and was {event['outcome']}: {event['reason']}"
    answer = [format_sentence(clause) for clause in (arrival, *explained_event["became"])]
    if event["project"] and event["lane"]:
        answer.append(f"`kit why '{event['project']}{event['lane']}'` has the rest, with any repeat of this delivery.")
    return _build_explanation(f"delivery {event['delivery']}", answer, [explained_event])


async def _explain_open_jobs(conn: Connection, reference: ResolvedReference, now: datetime) -> Explanation:
    """Explain every open job of the project or the installation that `reference` refers to."""
    project_ids = None if reference.project_id is None else [reference.project_id]
    view = await get_open_jobs_view(conn, now, project_ids)
    open_jobs = [*view["running"], *view["waiting"]]
    job_sentences = [f"{job['project']} {job['lane']}: {format_job_sentence(job)}" for job in open_jobs]
    answer = [
        *await _describe_blockers(conn, reference.project_id),
        *await describe_pauses(conn, reference.project_id),
        *(job_sentences or ["No agent's job runs or waits."]),
    ]
    recent_events = await fetch_event_views(
        conn, build_project_condition(events, project_ids), limit=_MAX_OVERVIEW_EVENT_COUNT
    )
    return _build_explanation(str(reference), answer, await _explain_events(conn, recent_events, now), open_jobs)


def _build_explanation(
    subject: str,
    answer: Sequence[str],
    explained_events: Sequence[ExplainedEventView] = (),
    job_views: Sequence[JobView] = (),
    dropped_causes: Sequence[DroppedCauseView] = (),
) -> Explanation:
    return {
        "subject": subject,
        "answer": list(answer),
        "events": list(explained_events),
        "jobs": list(job_views),
        "dropped": list(dropped_causes),
    }


async def _find_work_item_issuable(conn: Connection, project_id: int, work_item_id: str) -> IssuableReference | None:
    """Return the merge request of the work item, else its issue, else None."""
    root = (await get_work_item_tree_view(conn, project_id, work_item_id))["tree"]
    if root["merge_request"]:
        return IssuableReference("!", root["merge_request"])
    return IssuableReference("#", root["issue"]) if root["issue"] else None


async def _explain_events(
    conn: Connection, event_views: Sequence[EventView], now: datetime
) -> list[ExplainedEventView]:
    """Return `event_views`, which are newest first, in chronological order and with the current state of their jobs."""
    job_ids = {job_id for event in event_views for job_id in event["jobs"][:DEFAULT_ROW_LIMIT]}
    jobs_by_id = {job["id"]: job for job in await list_job_views(conn, job_ids, now)}
    explained_events: list[ExplainedEventView] = []
    described_job_ids: set[int] = set()
    for event in reversed(event_views):
        clauses = []
        for job in (jobs_by_id[job_id] for job_id in event["jobs"] if job_id in jobs_by_id):
            predates_event = datetime.fromisoformat(job["created_at"]) < datetime.fromisoformat(event["at"])
            is_merged = event["outcome"] == "queued" and (predates_event or job["id"] in described_job_ids)
            described_job_ids.add(job["id"])
            subject = f"merged into {format_job_name(job)}, which" if is_merged else format_job_name(job)
            clauses.append(f"{subject} {describe_job_state(job)}")
        explained_events.append({**event, "became": clauses})
    return explained_events


async def _describe_blockers(conn: Connection, project_id: int | None) -> list[str]:
    """Return a sentence for each condition, other than a pause, that blocks all work of a project."""
    has_live_worker, _ = await waits.get_worker_status(conn)
    sentences = [] if has_live_worker else ["No worker is running, so nothing can start."]
    for project in await list_project_views(conn, None if project_id is None else [project_id]):
        if project["config_error"]:
            first_line = project["config_error"].partition("\n")[0]
            clause = f"A file under .slopkit/ on the default branch of {project['path']} is not valid: {first_line}"
            sentences.append(format_sentence(clause))
    return sentences


def _describe_lane(merge_request: MergeRequestView | None, lane_jobs: Sequence[JobView]) -> Iterator[str]:
    """Yield sentences about what runs or waits in a lane. `lane_jobs` are oldest first."""
    if merge_request and merge_request["state"] != "opened":
        yield f"The merge request is {merge_request['state']}, so no work starts on it."
    open_jobs = [job for job in lane_jobs if job["state"] in OPEN_JOB_STATES]
    if open_flow_jobs := [job for job in open_jobs if not job["housekeeping"]]:
        yield from map(format_job_sentence, open_flow_jobs)
        return
    yield from (format_job_sentence(job) for job in open_jobs if job["state"] != "paused" and job["error"])
    last_agent_job = next((job for job in reversed(lane_jobs) if job["role"]), None)
    if last_agent_job and last_agent_job["state"] in ("failed", "cancelled"):
        yield format_job_sentence(last_agent_job)
    if merge_request and merge_request["state"] == "opened" and merge_request["waiting"]:
        yield format_sentence(f"It waits for {merge_request['waiting']}")


def _describe_idle_lane(explained_events: Sequence[ExplainedEventView]) -> list[str]:
    sentences = ["No job runs or waits."]
    if explained_events:
        event = explained_events[-1]
        outcome = event["became"][-1] if event["became"] else f"{event['outcome']}: {event['reason']}"
        sentences.append(format_sentence(f"The last event, {event['summary']}: {outcome}"))
    return sentences


async def _describe_missing_events(conn: Connection, project_id: int, issuable: IssuableReference) -> list[str]:
    """Return sentences that help to diagnose why `issuable` has no stored event."""
    project = await require_project_row(conn, project_id)
    sentences = [f"No event has arrived for {issuable}, or none that is still kept."]
    webhooks = await fetch_event_views(conn, events.c.project_id == project_id, events.c.source == "webhook", limit=1)
    if webhooks:
        sentences.append(f"The project's last webhook came at {format_timestamp(webhooks[0]['at'])}.")
    else:
        sentences.append("No webhook has come from this project: `kit doctor` checks its hook.")
    if last_sweep_time := await get_last_sweep_time(conn, project_id):
        sentences.append(f"The sweep last read the project at {format_timestamp(last_sweep_time)}.")
    else:
        sentences.append("The sweep has not read the project yet.")
    return [
        *sentences,
        f"Nothing from before {project.connected_at:%Y-%m-%d %H:%M %Z}, when it was connected, starts work.",
        "To start work, add `kit::task` or mention a role such as `@kit-developer`.",
    ]
