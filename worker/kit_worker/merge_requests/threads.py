"""Posts an agent's replies, question and findings. Each mention gets one reply."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from kit_core.domain.causes import Cause, NotePayload
from kit_core.domain.findings import Finding
from kit_core.domain.status import Status
from kit_core.gitlab.errors import InvalidRequestError, NotFoundError
from kit_core.messages.merge_requests import DUPLICATE_REPLY, EMPTY_REPLY, STOPPED_REPLY, format_finding
from kit_core.messages.notes import format_failure, prefix_mention, sign_as_role
from kit_core.policy.review import plan_finding_changes
from kit_core.text.diffs import find_diff_position
from kit_core.text.markdown import join_paragraphs
from kit_core.text.markers import Marker
from kit_worker.flows.models import FlowInput, FlowResult
from kit_worker.flows.prompts import NO_REPLY_SENTINEL
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot


async def post_role_note(snapshot: MergeRequestSnapshot, key: str, text: str, thread_id: str | None = None) -> None:
    """Post `text` once, signed by the job's role, in `thread_id` if that thread still exists."""
    role = snapshot.context.job.role
    post_note = partial(
        snapshot.context.effects.post_note, issuable=snapshot.reference, text=sign_as_role(role, text), role=role
    )
    try:
        await post_note(key, thread_id=thread_id or None)
    except InvalidRequestError, NotFoundError:  # the thread takes no replies, or was deleted
        if not thread_id:
            raise
        await post_note(f"{key}.apart")


async def post_replies(
    snapshot: MergeRequestSnapshot,
    result: FlowResult,
    causes: Sequence[Cause[NotePayload]],
    *,
    failure: str,
    is_blocked: bool,
) -> None:
    """Reply to the notes of `causes`. The worker's `failure` is appended, unless a note on the block reports it."""
    report, notes_by_id = result.report, snapshot.discussion.notes_by_id
    payloads = [cause.payload for cause in causes if cause.payload.note_id in notes_by_id]
    last_note = notes_by_id[payloads[-1].note_id] if payloads else None
    final_text = "" if result.text.strip(" .`") == NO_REPLY_SENTINEL else result.text
    replies = {reply.thread: reply.text for reply in report.replies}  # by thread id; "" starts a new thread

    required_thread_ids = [notes_by_id[payload.note_id].discussion_id for payload in payloads if payload.is_direct]
    if last_note and not required_thread_ids and not replies and not result.verdict and (final_text or failure):
        required_thread_ids = [last_note.discussion_id]
    if report.question:
        thread_id = last_note.discussion_id if last_note else ""
        username = last_note.author.username if last_note and last_note.author else snapshot.state.requester
        replies[thread_id] = join_paragraphs(replies.get(thread_id), prefix_mention(username, report.question))
    for thread_id in required_thread_ids:
        replies.setdefault(thread_id, final_text or (STOPPED_REPLY if is_blocked else "" if failure else EMPTY_REPLY))
    if failure and not is_blocked:
        thread_id = next(reversed(replies), "")
        replies[thread_id] = join_paragraphs(replies.get(thread_id), f"**From the worker:** {format_failure(failure)}")

    for thread_id, text in replies.items():
        await post_role_note(snapshot, f"reply.{thread_id}", text or DUPLICATE_REPLY, thread_id)


async def publish_findings(
    snapshot: MergeRequestSnapshot, flow_input: FlowInput, result: FlowResult, *, is_current: bool
) -> list[Finding]:
    """Open and resolve threads, and return the findings that stay open. A pass counts only if `is_current`."""
    effects, report = snapshot.context.effects, result.report
    has_passed = is_current and result.verdict in (Status.TESTING, Status.APPROVED)
    changes = plan_finding_changes(
        snapshot.discussion.findings, report.findings, report.resolved, has_passed=has_passed
    )
    for index, finding in enumerate(report.findings):
        if finding in changes.new:
            marker = {"role": finding.role, "severity": finding.severity, "title": finding.title}
            marker |= {"path": finding.path} if finding.path else {}
            open_thread = partial(_open_thread, snapshot, flow_input, finding, should_resolve=has_passed)
            await effects.create_note_once(f"finding.{index}", snapshot.reference, open_thread, marker)
    for finding in changes.resolved:
        await effects.apply_once(f"resolve.{finding.id}", partial(_resolve_thread, snapshot, finding.thread))
    return changes.remaining


async def _open_thread(
    snapshot: MergeRequestSnapshot, flow_input: FlowInput, finding: Finding, marker: Marker, *, should_resolve: bool
) -> None:
    """Open the thread of `finding`: on its line if GitLab's diff is that of the reviewed commit and shows the line."""
    context, merge_request, position = snapshot.context, snapshot.merge_request, None
    if finding.path and finding.line:
        diff = await context.repo.get_diff(flow_input.base, flow_input.head, paths=[finding.path])
        position = find_diff_position(diff, finding.path, finding.line)
    is_diff_current = merge_request.diff_refs is not None and merge_request.diff_refs.head_sha == flow_input.head
    note = await context.gitlab.add_thread(
        merge_request if position and is_diff_current else replace(merge_request, diff_refs=None),
        format_finding(finding),
        marker,
        path=finding.path,
        line=finding.line,
        old_path=position and position.old_path,
        old_line=position and position.old_line,
    )
    if should_resolve:  # it does not block, so it must not prevent a merge that requires resolved threads
        await _resolve_thread(snapshot, note.discussion_id)


async def _resolve_thread(snapshot: MergeRequestSnapshot, thread_id: str) -> None:
    with suppress(NotFoundError):
        await snapshot.context.gitlab.resolve_thread(snapshot.reference.iid, thread_id)
