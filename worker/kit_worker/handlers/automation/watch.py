"""Polls a watch. Its cursor, the event ids that it has seen and the runs that they start are committed together."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, Payload
from kit_core.domain.config import Config, ProjectTool, Watch
from kit_core.domain.flow import Flow
from kit_core.domain.jobs import JobRequest
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.errors import KitError, TransientError
from kit_core.messages.automation import format_watch_failure_issue
from kit_core.policy.admission import RECHECK_INTERVAL
from kit_core.policy.watches import (
    FAILURE_REPORT_THRESHOLD,
    POLL_TIMEOUT_SECONDS,
    WATCH_OUTPUT_SCHEMA,
    WatchProgress,
    build_watch_run_request,
    index_watch_events,
)
from kit_core.store.automation import find_seen_events, get_watch_progress, record_seen_events, save_watch_progress
from kit_core.store.db import Connection
from kit_core.store.queue import enqueue_jobs
from kit_core.text.markdown import truncate_middle
from kit_core.text.redaction import redact_json, redact_secrets
from kit_worker.agent.interface import ToolError
from kit_worker.agent.tools.project_tools import find_schema_violation, invoke_project_tool
from kit_worker.jobs.admission import check_job_admission
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.default_branch import open_command_context
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.escalation import open_escalation_issue
from kit_worker.runtime.results import Completed, Deferred, JobResult
from kit_worker.verification.command_results import format_command_result


async def handle_watch_job(context: JobContext, _causes: Sequence[Cause]) -> JobResult:
    watch_id, now = context.job.lane.partition(":")[2], context.now
    async with context.begin_read() as conn:
        progress = await get_watch_progress(conn, context.project.id, watch_id)
    if (watch := _find_watch(context.config, watch_id)) and progress.state == "running":
        if (due_at := progress.get_due_time(watch, now)) > now:
            return Deferred(Reason(ReasonCode.NEXT_POLL), due_at)
        if context.project.row.paused:
            return Deferred(
                Reason(ReasonCode.PROJECT_RESUME),
                now + min(RECHECK_INTERVAL, timedelta(seconds=watch.interval_seconds)),
            )
        # The running hours delay only the runs, since a source may discard events that are not polled.
        if wait := await check_job_admission(context, should_apply_hours=False):
            return Deferred.from_wait(wait)
        if watch := _find_watch(context.config, watch_id):  # admission has refreshed the configuration
            return await _poll_watch(context, watch, progress)
    await context.delete_checkout()
    return Completed(
        Reason(ReasonCode.WATCH_INACTIVE, state=progress.state) if watch else Reason(ReasonCode.WATCH_REMOVED)
    )


def _find_watch(config: Config, watch_id: str) -> Watch | None:
    return next((watch for watch in config.watches if watch.id == watch_id), None)


async def _poll_watch(context: JobContext, watch: Watch, progress: WatchProgress) -> Deferred:
    """Poll `watch` once, and park the job until the next poll. A failed poll keeps the cursor."""
    project_id, polled_at = context.project.id, context.now
    flow = (await context.project.refresh_definitions()).flows[watch.flow]
    try:
        output = await _run_watch_command(context, watch, progress.cursor)
        events = index_watch_events(watch, output["events"])
        async with context.begin_read() as conn:
            seen_keys = await find_seen_events(conn, project_id, events)
        new_events = {key: event for key, event in events.items() if key not in seen_keys}
        requests = _build_run_requests(context, watch, flow, new_events) if progress.has_baseline else []
        changes = {
            "cursor": output.get("cursor", progress.cursor),
            "has_baseline": True,
            "accepted": progress.accepted + len(requests),
            "error": "",
            "failures": 0,
        }
    except TransientError:
        raise
    except (ToolError, KitError) as error:
        message, new_events, requests = redact_secrets(str(error), context.secrets), {}, []
        changes = {"error": message, "failures": progress.failures + 1}
        if progress.failures + 1 == FAILURE_REPORT_THRESHOLD:
            title = f"The watch `{watch.id}` keeps failing"
            await open_escalation_issue(context, context.job.lane, title, format_watch_failure_issue(message))

    async def save_poll(conn: Connection) -> None:
        if (await get_watch_progress(conn, project_id, watch.id)).state != "stopped":
            await save_watch_progress(conn, project_id, watch.id, polled_at=polled_at, **changes)
            await record_seen_events(conn, project_id, new_events)
            await enqueue_jobs(conn, requests, context.now)

    return Deferred(Reason(ReasonCode.NEXT_POLL), polled_at + timedelta(seconds=watch.interval_seconds), save_poll)


async def _run_watch_command(context: JobContext, watch: Watch, cursor: Any) -> Any:
    # A watch runs as a project tool with our own output schema, so the tool's definition needs no validation.
    tool = ProjectTool.model_construct(
        description="", command=watch.command, output=WATCH_OUTPUT_SCHEMA, timeout_seconds=POLL_TIMEOUT_SECONDS
    )
    async with open_command_context(context, await context.project.get_default_sha()) as flow_context:
        checkout = flow_context.checkout
        await checkout.wait_until_ready()
        if checkout.setup_result and not checkout.setup_result.is_success:
            raise KitError(format_command_result("The project's `setup`", checkout.setup_result))
        return await invoke_project_tool(watch.id, tool, {"cursor": cursor}, checkout.sandbox, noun="watch")


def _build_run_requests(
    context: JobContext, watch: Watch, flow: Flow, events: dict[str, dict[str, Any]]
) -> list[JobRequest]:
    """Return a run for each of `events`. Raises KitError if any of them violates the input schema of `flow`."""
    for event in events.values():
        if violation := find_schema_violation(event, flow.input or {}):
            event_id = truncate_middle(json.dumps(event["id"]), 100)
            raise KitError(f"The event {event_id} does not fit the input of the flow {watch.flow} at {violation}")
    return [
        build_watch_run_request(context.project.id, watch, flow, key, redact_json(event, context.secrets))
        for key, event in events.items()
    ]


WATCH_JOB = JobDefinition(TypeAdapter(Payload), handle_watch_job)
