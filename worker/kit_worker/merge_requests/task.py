"""Reads a merge request's task and comments for a prompt. Only the text of authorized users and agents is included."""

import asyncio
import re
from collections.abc import Collection, Sequence

from kit_core.domain.config import AgentChoice
from kit_core.domain.gitlab import Note
from kit_core.domain.work_item import WorkItem, get_work_item_kind
from kit_core.formats.work_item import parse_work_item
from kit_core.policy.commands import is_bare_command
from kit_core.text.gitlab_text import strip_draft_prefix
from kit_core.text.markers import strip_marker
from kit_core.text.redaction import redact_credentials
from kit_worker.flows.models import PromptComment
from kit_worker.flows.turn_input import TurnTask
from kit_worker.jobs.authorization import is_authorized
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot

MAX_CLOSED_ISSUE_COUNT = 3
_CLOSING_PATTERN = re.compile(
    r"\b(?:clos(?:e[sd]?|ing)|fix(?:e[sd]|ing)?|resolv(?:e[sd]?|ing)|implement(?:s|ed|ing)?):? +#(\d{1,9})",
    re.IGNORECASE,
)


async def read_work_item(snapshot: MergeRequestSnapshot, head: str, target_sha: str) -> WorkItem | None:
    """Return the merge request's work item: the branch's version if it changed the file, else the target's.

    Raises InvalidFilesError.
    """
    path, repo = snapshot.marker.get("path", ""), snapshot.context.repo
    if not get_work_item_kind(path):
        return None
    data, target_data = await asyncio.gather(repo.read_file(head, path), repo.read_file(target_sha, path))
    if target_data not in (None, data) and (base := await repo.find_merge_base(target_sha, head)):
        data = target_data if data == await repo.read_file(base, path) else data
    return None if data is None else parse_work_item(path, data)


async def read_description(snapshot: MergeRequestSnapshot) -> str:
    """Return the description with the issues that it closes, which often hold the real task."""
    context, description = snapshot.context, strip_marker(snapshot.merge_request.description)
    sections = [description]
    for iid in map(int, list(dict.fromkeys(_CLOSING_PATTERN.findall(description)))[:MAX_CLOSED_ISSUE_COUNT]):
        issue = await snapshot.get_issue(iid)
        if issue is None or issue.confidential:
            continue
        issue_text = strip_marker(issue.description)
        if issue_text not in description and await is_authorized(context, issue.author):
            sections.append(f"## Issue #{iid}: {issue.title}\n\n{issue_text}")
            snapshot.state.issue_iids = sorted({*snapshot.state.issue_iids, iid})
    return redact_credentials("\n\n".join(sections), context.secrets)  # or an agent could commit one


async def build_prompt_comments(snapshot: MergeRequestSnapshot, notes: Sequence[Note]) -> list[PromptComment]:
    """Convert those of `notes` that an agent or an authorized user wrote."""
    context, discussion = snapshot.context, snapshot.discussion
    authors = list({note.author for note in notes if not discussion.is_own_note(note)})
    results = await asyncio.gather(*(is_authorized(context, author) for author in authors))
    is_author_authorized = dict(zip(authors, results, strict=True))
    return [
        PromptComment(
            note.id,
            note.discussion_id,
            f"kit-{discussion.get_role(note)}" if discussion.is_own_note(note) else note.author.username,
            redact_credentials(strip_marker(note.body), context.secrets),
            f"{note.path}:{note.line or ''}" if note.path else "",
        )
        for note in notes
        if note.author and (discussion.is_own_note(note) or is_author_authorized[note.author])
    ]


async def read_turn_task(
    snapshot: MergeRequestSnapshot,
    work_item: WorkItem | None,
    *,
    triggering_note_ids: Collection[int],
    deferred_note_ids: Collection[int],
    known_work_item_ids: frozenset[str],
) -> TurnTask:
    """Return the task and the open discussion. The notes `deferred_note_ids` are left to a later prompt."""
    discussion, merge_request = snapshot.discussion, snapshot.merge_request
    findings = discussion.findings
    command_ids = (note.id for note in discussion.notes if is_bare_command(note.body))
    excluded_ids = {*deferred_note_ids, *command_ids, *(finding.id for finding in findings)}
    # The bot resolves a user's thread only to keep its reply from preventing the merge, so that thread is still open.
    closed_thread_ids = {
        note.discussion_id
        for note in discussion.first_notes.values()
        if discussion.is_resolved_by_user(note) or (note.resolved and discussion.is_own_note(note))
    }
    notes = [
        note
        for note in discussion.conversation_notes
        if note.id in triggering_note_ids or not (note.discussion_id in closed_thread_ids or note.id in excluded_ids)
    ]
    comments, text = await asyncio.gather(
        build_prompt_comments(snapshot, notes),
        asyncio.sleep(0, work_item.body) if work_item else read_description(snapshot),
    )
    return TurnTask(
        title=work_item.title if work_item else strip_draft_prefix(merge_request.title),
        text=text,
        branch=merge_request.source_branch,
        target_branch=merge_request.target_branch,
        agent_choice=work_item.agent_choice if work_item else AgentChoice(),
        comments=comments,
        triggering_comment_ids=triggering_note_ids,
        findings=findings,
        known_work_item_ids=known_work_item_ids,
    )
