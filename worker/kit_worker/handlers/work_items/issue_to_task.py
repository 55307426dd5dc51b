"""Converts an issue that a user labeled, or mentioned a role on, to a task whose merge request closes it."""

from collections.abc import Sequence

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, NotePayload, Payload
from kit_core.domain.gitlab import Issue, MergeRequest, Note, User
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind
from kit_core.domain.work_item import WorkItem
from kit_core.formats.work_item import render_work_item
from kit_core.messages.work_items import CONFIDENTIAL_ISSUE_REPLY, format_work_location
from kit_core.policy.job_requests import build_reconcile_request, build_sync_request
from kit_core.text.markdown import join_paragraphs
from kit_core.text.markers import parse_marker, strip_marker
from kit_sync.create import WorkItemConflictError, create_work_item
from kit_sync.description import SyncedDescription
from kit_sync.loader import load_work_item_index
from kit_worker.jobs.authorization import get_authorization_failure, record_rejection, validate_note_cause
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition, post_failure_note
from kit_worker.jobs.effects import ACKNOWLEDGEMENT_EMOJI
from kit_worker.jobs.work_items import build_sync_context
from kit_worker.runtime.results import Completed, JobResult


async def handle_issue_to_task_job(context: JobContext, causes: Sequence[Cause[NotePayload | Payload]]) -> JobResult:
    issue, discussion = await context.gitlab.get_issue(context.issuable.iid), await context.load_discussion()
    request_notes: list[Note] = []
    requester, last_rejection = None, Reason(ReasonCode.NO_CAUSE_LEFT)
    for cause in causes:
        note = None
        if isinstance(cause.payload, NotePayload):
            note = discussion.notes_by_id.get(cause.payload.note_id)
            user, rejection = note.author if note else None, await validate_note_cause(context, note)
        else:
            user, rejection = await _validate_label_cause(context, issue)
        if rejection or issue.state != "opened":
            last_rejection = rejection or Reason(ReasonCode.ISSUE_CLOSED)
            await record_rejection(context, cause, last_rejection)
            continue
        requester = user
        request_notes += [note] if note else []
        await context.gitlab.award_emoji(issue.reference, ACKNOWLEDGEMENT_EMOJI, note.id if note else None)
    if requester is None:
        return Completed(Reason(ReasonCode.NOT_RUN, reason=last_rejection))

    reply = (
        CONFIDENTIAL_ISSUE_REPLY
        if issue.confidential
        else await _open_issue_task(context, issue, request_notes, requester)
    )
    for note in request_notes:
        await context.effects.post_note(
            f"reply.{note.discussion_id}", issue.reference, reply, thread_id=note.discussion_id
        )
    has_reply = any(discussion.get_marker(note) and strip_marker(note.body) == reply for note in discussion.notes)
    if not request_notes and not has_reply:
        await context.effects.post_note("reply", issue.reference, reply)
    return Completed(Reason.from_text(reply))


async def _validate_label_cause(context: JobContext, issue: Issue) -> tuple[User | None, Reason | None]:
    """Return the user who last added `kit::task`, and why that starts no work, if it does not."""
    label = Kind.TASK.label
    additions = [
        event
        for event in await context.gitlab.list_label_events(issue.reference)
        if event.added and event.label == label
    ]
    if label not in issue.labels or not additions or additions[-1].at < context.project.row.connected_at:
        return None, Reason(ReasonCode.NO_NEW_LABEL)
    return additions[-1].user, await get_authorization_failure(context, additions[-1].user)


async def _open_issue_task(context: JobContext, issue: Issue, request_notes: Sequence[Note], requester: User) -> str:
    """Open the task of `issue`, unless it is a work item already. Returns the reply."""
    sync_context = await build_sync_context(context)
    task_id, description = f"issue-{issue.iid}", strip_marker(issue.description)
    if "item" in parse_marker(issue.description):
        index = await load_work_item_index(sync_context)
        entry = next((entry for entry in index if entry.issue and entry.issue.iid == issue.iid), None)
        if entry and entry.id == task_id and not entry.merge_requests and not entry.is_on_default_branch:
            # An earlier attempt marked the issue, and stopped before it opened the merge request.
            parts = SyncedDescription.parse(issue.description)
            description = join_paragraphs(parts.above, parts.below)
        elif entry and entry.open_merge_request:
            return await _start_work(context, entry.open_merge_request)
        elif entry:
            return f"This follows `{entry.path}`. Edit that file to change the work."

    requests = (f"## Asked by {note.author.username}\n\n{note.body}" for note in request_notes if note.author)
    path = f"{SLOPKIT_DIRECTORY}/plans/issues/tasks/{task_id}/TASK.md"
    task = WorkItem(Kind.TASK, task_id, path, issue.title, join_paragraphs(description or issue.title, *requests))
    try:
        async with context.effects.record_effect(f"open.{context.job.attempt}"):
            entry, report = await create_work_item(
                sync_context,
                {path: render_work_item(task).encode()},
                issue_iid=issue.iid,
                marker={"for": requester.username},
            )
    except WorkItemConflictError as error:
        return f"No merge request was opened: {error}."
    if entry.open_merge_request is None:
        return f"`{task_id}` has had its merge request already. Open a new issue for more work."
    return join_paragraphs(await _start_work(context, entry.open_merge_request), *report.notices)


async def _start_work(context: JobContext, merge_request: MergeRequest) -> str:
    """Enqueue the first jobs of `merge_request`, and return the reply that refers to it."""
    project_id = context.project.id
    await context.enqueue_jobs(
        [
            build_reconcile_request(project_id, merge_request.reference, "opened"),
            build_sync_request(project_id, merge_request.source_branch, "opened"),
        ]
    )
    return format_work_location(merge_request)


ISSUE_TO_TASK_JOB = JobDefinition(
    TypeAdapter[NotePayload | Payload](NotePayload | Payload), handle_issue_to_task_job, post_failure_note
)
