"""Answers `@kit` commands and misspelled roles, once each and with no model, in the issuable's command lane.

A command's action commits together with its reply's text, so a retry after a crash only posts that text.
A cause with no note asks for the status note of a paused merge request.
"""

import asyncio
import re
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, NotePayload, Payload, filter_causes
from kit_core.domain.gitlab import Note
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Status
from kit_core.errors import KitError, TransientError
from kit_core.messages.commands import (
    RETRY_BLOCKED_MESSAGE,
    format_action_reply,
    format_help,
    format_role_suggestions,
    format_status_reply,
    format_why_reply,
)
from kit_core.messages.notes import format_wait
from kit_core.messages.pauses import list_job_pauses
from kit_core.messages.reasons import escape_plain_text
from kit_core.operations.grants import grant_budget
from kit_core.operations.job_control import apply_user_action
from kit_core.policy.commands import ACTIONS_BY_COMMAND, parse_command, parse_job_id
from kit_core.policy.discussion import Discussion
from kit_core.store.db import Connection
from kit_core.store.job_queries import (
    find_parked_lane,
    has_pausing_job,
    is_job_in_lane,
    list_job_locations,
    list_lane_pauses,
    list_lanes_awaiting_budget,
)
from kit_core.store.steps import save_step
from kit_core.text.markdown import join_paragraphs
from kit_core.text.markers import parse_marker
from kit_core.text.mentions import parse_mentions
from kit_core.views.explanations import explain_issuable
from kit_worker.jobs.authorization import record_rejection, validate_note_cause
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition, post_failure_note
from kit_worker.jobs.steps import StepKey
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot
from kit_worker.merge_requests.status_note import write_status_note
from kit_worker.runtime.results import Completed, Deferred, JobResult

_STOP_TIMEOUT_SECONDS = 5  # after which this job parks, so that other commands are not delayed
_STOP_POLL_SECONDS = 0.1
_STOP_RECHECK_INTERVAL = timedelta(seconds=2)
# The marker key of a note on a budget wait. Notes that were posted before migration 0004 have `more-budget`.
_BUDGET_NOTE_KEY = re.compile(rf"(?P<job_id>\d{{1,18}})\.\d+\.wait\.(?:{ReasonCode.BUDGET}|more-budget)\.")


async def handle_command_job(context: JobContext, causes: Sequence[Cause[NotePayload | Payload]]) -> JobResult:
    note_causes = filter_causes(causes, NotePayload)
    discussion = await context.load_discussion() if note_causes else context.build_discussion([])
    answered_ids = {discussion.get_marker(note).get("answers") for note in discussion.notes}
    reasons = []
    for cause in note_causes:
        note = discussion.notes_by_id.get(cause.payload.note_id)
        if rejection := await validate_note_cause(context, note):
            await record_rejection(context, cause, rejection)
            reasons.append(Reason(ReasonCode.NOT_RUN, reason=rejection))
        elif note and (str(note.id) in answered_ids or await _answer_note(context, note, discussion)):
            reasons.append(Reason(ReasonCode.NOTE_ANSWERED, note_id=note.id))
    if len(note_causes) < len(causes):
        if not await _wait_until_paused(context):
            return Deferred(Reason(ReasonCode.JOB_STOP), context.now + _STOP_RECHECK_INTERVAL)
        await _write_pause_note(context)
        reasons.append(Reason(ReasonCode.STATUS_NOTE_UPDATED))
    return Completed(
        Reason.combine_all(reasons or [Reason(ReasonCode.NOT_RUN, reason=Reason(ReasonCode.COMMAND_REMOVED))])
    )


async def _answer_note(context: JobContext, note: Note, discussion: Discussion) -> bool:
    """Run the command of `note` and reply. Returns False if the note no longer needs a reply."""
    step_key = StepKey(f"command.{note.id}", str)
    if (reply := context.steps.get_fact(step_key)) is None:
        reply = await _run_note_command(context, note, discussion, step_key)
    if reply:
        await context.effects.post_note(
            f"reply.{note.id}", context.issuable, reply, thread_id=note.discussion_id, answers=str(note.id)
        )
    return bool(reply)


async def _run_note_command(context: JobContext, note: Note, discussion: Discussion, step_key: StepKey[str]) -> str:
    roles, issuable = context.project.routing_config.all_roles, context.issuable
    mentions = parse_mentions(note.body, roles)
    command, argument = parse_command(mentions.command) if mentions.command is not None else (None, "")
    is_blocked_retry = False
    if command == "retry" and issuable.is_merge_request:  # the stored row may not have the label yet
        is_blocked_retry = Status.BLOCKED.label in (await context.gitlab.get_merge_request(issuable.iid)).labels
    async with context.begin_write() as conn:
        reply = RETRY_BLOCKED_MESSAGE if is_blocked_retry else ""
        if command is not None and not is_blocked_retry:
            try:
                reply = await _run_command(
                    context, conn, command, argument, note.author.username if note.author else "", discussion
                )
            except TransientError:
                raise
            except KitError as error:
                reply = escape_plain_text(str(error))
        reply = join_paragraphs(
            reply, "" if mentions.roles else format_role_suggestions(mentions.misspelled_roles, roles)
        )
        await save_step(conn, context.job, step_key.name, "fact", "done", reply, context.now)
    return reply


async def _run_command(
    context: JobContext, conn: Connection, command: str, argument: str, actor: str, discussion: Discussion
) -> str:
    """Run `command` for the user `actor`, and return the reply."""
    project_id, lane, now = context.project.id, str(context.issuable), context.now
    explain_state = partial(explain_issuable, conn, project_id, context.issuable, now, is_public=True)
    if command == "status":
        return format_status_reply(await explain_state())
    if command == "why":
        return format_why_reply(await explain_state())
    if command == "grant":
        lane = await _find_lane_awaiting_budget(context, conn, discussion) or lane
        return await grant_budget(conn, actor, now, project_id, lane, context.dependencies.budgets, argument)
    if (action := ACTIONS_BY_COMMAND.get(command)) is None:
        return format_help(command, context.project.routing_config.all_roles)
    job_id = parse_job_id(argument) if action == "resume" else None
    if job_id is not None and not await is_job_in_lane(conn, job_id, project_id, lane):
        return f"There is no job {job_id} here."
    job_ids = await apply_user_action(conn, action, actor, now, job_id=job_id, project_id=project_id, lane=lane)
    job_names = [f"job {job.id} ({job.role})" for job in await list_job_locations(conn, job_ids) if job.role]
    return format_action_reply(action, job_names, bool(job_ids), await explain_state())


async def _find_lane_awaiting_budget(context: JobContext, conn: Connection, discussion: Discussion) -> str | None:
    """Return the lane of a job with no merge request, such as a split, that asked for more budget on this issue."""
    if context.issuable.is_merge_request:
        return None
    for note in reversed(discussion.notes):
        if match := _BUDGET_NOTE_KEY.match(discussion.get_marker(note).get("key", "")):
            lanes = await list_lanes_awaiting_budget(conn, job_id=int(match["job_id"]), project_id=context.project.id)
            return lanes[0][1] if lanes else None
    topic = parse_marker((await context.gitlab.get_issue(context.issuable.iid)).description).get("topic", "")
    topic_type, _, flow = topic.partition(":")
    return await find_parked_lane(conn, context.project.id, flow) if topic_type == "waits" else None


async def _wait_until_paused(context: JobContext) -> bool:
    """Wait for the job that is being paused, which could still write the status note. Returns False on a timeout."""
    for _ in range(round(_STOP_TIMEOUT_SECONDS / _STOP_POLL_SECONDS)):
        async with context.begin_read() as conn:
            if not await has_pausing_job(conn, context.project.id, str(context.issuable)):
                return True
        await asyncio.sleep(_STOP_POLL_SECONDS)
    return False


async def _write_pause_note(context: JobContext) -> None:
    snapshot = await MergeRequestSnapshot.load_snapshot(context)  # not saved, since only its own lane writes its row
    async with context.begin_read() as conn:
        paused_jobs = await list_lane_pauses(conn, context.project.id, str(context.issuable))
    if paused_jobs and snapshot.is_open and (snapshot.discussion.status_note or snapshot.is_managed):
        pauses = list_job_pauses([{**job, "project": context.project.metadata.path} for job in paused_jobs])
        reason = Reason(
            ReasonCode.RESUME_COMMANDS, commands=" and ".join(pauses), reasons=". ".join(dict.fromkeys(pauses.values()))
        )
        # After a lost database, only a pause of the merge request itself is restored.
        is_own_pause = any(job["pauses"].keys() & {"job", "lane"} for job in paused_jobs)
        await write_status_note(snapshot, f"Waits for {format_wait(reason)}.", reason.code if is_own_pause else None)


COMMAND_JOB = JobDefinition(
    TypeAdapter[NotePayload | Payload](NotePayload | Payload), handle_command_job, post_failure_note
)
