"""Updates the documentation for the commits merged since the last pass. At most one docs merge request is open."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from pydantic import BaseModel, TypeAdapter

from kit_core.domain.causes import Cause, CommitPayload, Payload
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import KINDS_BY_LABEL, Kind, Status
from kit_core.domain.waits import WaitCondition
from kit_core.errors import KitError
from kit_core.git import Commit
from kit_core.messages.automation import format_docs_description
from kit_core.store.key_value import put_value
from kit_core.store.keys import DOCS_KEY, DocsCursor
from kit_core.store.steps import START_STEP_NAME
from kit_worker.jobs.admission import check_job_admission
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.default_branch import (
    build_default_branch_input,
    get_baseline_sha,
    list_predecessor_starts,
    run_default_branch_flow,
)
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.escalation import defer_with_issue
from kit_worker.jobs.publishing import create_draft_merge_request
from kit_worker.jobs.steps import StepKey
from kit_worker.runtime.results import Completed, Deferred, JobResult

MAX_COMMIT_COUNT = 200
_DAILY_INTERVAL = timedelta(days=1)
_OPEN_MERGE_REQUEST_RECHECK_INTERVAL = timedelta(hours=1)
_BOT_AUTHOR = re.compile(r"\[bot\]|(?:project|group)_\d+_bot|service_account_|\bbot\b", re.IGNORECASE)


class DocsPass(BaseModel):
    base: str
    head: str
    commit_subjects: list[str]


_PASS_STEP = StepKey(START_STEP_NAME, DocsPass)


async def handle_docs_job(context: JobContext, causes: Sequence[Cause[CommitPayload | Payload]]) -> JobResult:
    if await list_predecessor_starts(context):
        return Completed(Reason(ReasonCode.COVERED_BY_EARLIER_JOB, activity="pass"))
    cursor, wait = await context.get_value(DOCS_KEY), await check_job_admission(context)
    if (docs_pass := context.steps.get_fact(_PASS_STEP)) is None:
        head, last_pass_at = await context.project.get_default_sha(), cursor.at if cursor else None
        base = (
            cursor.sha
            if cursor and await context.repo.has_commit(cursor.sha)
            else await get_baseline_sha(context, causes)
        )
        commits = await _list_relevant_commits(context, base, head) if context.config.docs != "off" else []
        if not commits:
            return _complete_pass(context, DocsCursor(head, last_pass_at), Reason(ReasonCode.NOTHING_TO_DOCUMENT))
        if wait := await _get_pass_wait(context, last_pass_at) or wait:
            return Deferred.from_wait(wait)
        subjects = [commit.subject for commit in commits]
        docs_pass = await context.steps.record_fact(
            _PASS_STEP, DocsPass(base=base, head=head, commit_subjects=subjects)
        )
    return Deferred.from_wait(wait) if wait else await _run_pass(context, docs_pass)


async def _get_pass_wait(context: JobContext, last_pass_at: datetime | None) -> WaitCondition | None:
    """Return the wait for an open docs merge request or for the next daily pass, or None."""
    if open_merge_requests := await context.gitlab.list_merge_requests(state="opened", labels=[Kind.DOCS.label]):
        reason = Reason(ReasonCode.OPEN_DOCS_MERGE_REQUEST, reference=open_merge_requests[0].reference)
        return WaitCondition(reason, context.now + _OPEN_MERGE_REQUEST_RECHECK_INTERVAL)
    if context.config.docs == "daily" and last_pass_at and (due_at := last_pass_at + _DAILY_INTERVAL) > context.now:
        return WaitCondition(Reason(ReasonCode.NEXT_DOCS_PASS, due_at=due_at), due_at)
    return None


async def _list_relevant_commits(context: JobContext, base: str, head: str) -> list[Commit]:
    """Return the first-parent commits of `base..head` that may affect the documentation, oldest first."""
    commits_by_sha = {commit.sha: commit for commit in await context.repo.list_commits(base, head)}
    relevant_commits, sha = [], head
    for _ in range(MAX_COMMIT_COUNT):
        if (commit := commits_by_sha.get(sha)) is None or not commit.parents:
            break
        if await _is_relevant(context, commit):
            relevant_commits.append(commit)
        sha = commit.parents[0]
    return relevant_commits[::-1]


async def _is_relevant(context: JobContext, commit: Commit) -> bool:
    """Return False for the commit of a docs pass, another bot's commit, and a change to `.slopkit/` alone."""
    changes = await context.repo.list_changes(commit.parents[0], commit.sha)
    if all(change.path.startswith(f"{SLOPKIT_DIRECTORY}/") for change in changes):
        return False
    merge_requests = await context.gitlab.list_commit_merge_requests(commit.sha)
    labels = {
        label for merge_request in merge_requests if merge_request.state != "closed" for label in merge_request.labels
    }
    is_other_bot = labels.isdisjoint(KINDS_BY_LABEL) and _BOT_AUTHOR.search(f"{commit.author} {commit.email}")
    return Kind.DOCS.label not in labels and not is_other_bot


async def _run_pass(context: JobContext, docs_pass: DocsPass) -> JobResult:
    """Run the docs flow, and open a merge request for its commits. Raises KitError if it fails with no commit."""
    base, head = docs_pass.base, docs_pass.head
    commit_list = "\n".join(f"- {subject}" for subject in docs_pass.commit_subjects)
    task = f"These have landed between {base[:12]} and {head[:12]}:\n\n{commit_list}"
    flow_input = await build_default_branch_input(context, head, title="Bring the documentation up to date", task=task)
    flow_input = replace(flow_input, diff=await context.repo.get_diff(base, head))
    result = await run_default_branch_flow(context, flow_input, session_scope=str(context.job.id))
    if isinstance(result, WaitCondition):
        return await defer_with_issue(context, result)
    cursor = DocsCursor(head, context.now)
    if not await context.repo.list_changes(head, result.head):
        if result.failure:
            raise KitError(result.failure)
        return _complete_pass(context, cursor, Reason(ReasonCode.DOCS_UNCHANGED))
    merge_request = await create_draft_merge_request(
        context,
        result.head,
        f"{context.config.branch_prefix}docs-{head[:8]}",
        title=f"Update the docs for {head[:8]}",
        description=format_docs_description(context.job.role, result.text, result.failure, commit_list),
        kind=Kind.DOCS,
        status=Status.REVIEW,
    )
    reason = Reason(ReasonCode.OPENED, reference=merge_request.reference)
    return _complete_pass(context, cursor, reason, {"merge_request": merge_request.iid})


def _complete_pass(context: JobContext, cursor: DocsCursor, reason: Reason, result: object = None) -> Completed:
    """Store `cursor`. A successor covers the commits that were merged while this job waited."""
    job = context.job
    requests = [job.build_successor([Cause(f"after:{job.id}")])] if cursor.sha != context.project.default_sha else []
    return Completed(reason, result, requests, lambda conn: put_value(conn, job.project_id, DOCS_KEY, cursor))


DOCS_JOB = JobDefinition(TypeAdapter[CommitPayload | Payload](CommitPayload | Payload), handle_docs_job)
