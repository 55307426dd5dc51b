"""Has an agent propose tasks for an idle project. The worker opens a few, and none that repeats an earlier one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, Payload
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind
from kit_core.domain.waits import WaitCondition
from kit_core.domain.work_item import WorkItem, get_work_item_kind
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.formats.work_item import parse_work_item, render_work_item
from kit_core.git import Repository
from kit_core.policy.modes import IDLE_PREFIX, count_proposal_capacity, get_initial_status, select_new_proposals
from kit_core.store.automation import list_open_tasks
from kit_core.store.steps import START_STEP_NAME
from kit_core.text.gitlab_text import strip_draft_prefix
from kit_core.text.markdown import join_paragraphs
from kit_sync.apply import list_branch_diagnostics
from kit_sync.create import WorkItemConflictError
from kit_sync.index import WorkItemIndex
from kit_sync.loader import load_work_item_index
from kit_worker.jobs.admission import check_job_admission
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.default_branch import build_default_branch_input, run_default_branch_flow
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.steps import StepKey
from kit_worker.jobs.work_items import build_sync_context, open_task
from kit_worker.runtime.results import Completed, Deferred, Failed, JobResult

MAX_LISTED_TASK_COUNT = 200
_HEAD_STEP = StepKey(START_STEP_NAME, str)
_PROPOSALS_STEP = StepKey("proposals", dict[str, str])  # each task file's text by its path


async def handle_idle_job(context: JobContext, _causes: Sequence[Cause]) -> JobResult:
    if (proposals := context.steps.get_fact(_PROPOSALS_STEP)) is None:
        result = await _collect_proposals(context)
        if not isinstance(result, dict):
            return result
        proposals = await context.steps.record_fact(_PROPOSALS_STEP, result)
    references = []
    for path, text in proposals.items():
        task = parse_work_item(path, text.encode())
        with suppress(WorkItemConflictError):
            if merge_request := await open_task(context, task, get_initial_status(task.risk, context.config.modes)):
                references.append(str(merge_request.reference))
    return Completed(
        Reason(ReasonCode.PROPOSED, references=", ".join(references))
        if references
        else Reason(ReasonCode.NOTHING_TO_PROPOSE)
    )


async def _collect_proposals(context: JobContext) -> dict[str, str] | JobResult:
    """Run the flow, and return the text of each new task by its path, or the result that ends this attempt."""
    wait = await check_job_admission(context)
    async with context.begin_read() as conn:
        capacity = count_proposal_capacity(await list_open_tasks(conn, context.project.id), context.config.modes)
    if not (context.config.modes.idle and capacity):
        return Completed(Reason(ReasonCode.NO_PROPOSAL_CAPACITY))
    if wait:
        return Deferred.from_wait(wait)
    index = await load_work_item_index(await build_sync_context(context))
    if diagnostics := list_branch_diagnostics(index, context.project.default_branch):  # the agent's check would fail
        return Failed(Reason(ReasonCode.INVALID_WORK_ITEM, error=str(diagnostics[0])))

    head = context.steps.get_fact(_HEAD_STEP) or await context.steps.record_fact(
        _HEAD_STEP, await context.project.get_default_sha()
    )
    earlier_tasks, known_ids = _list_earlier_tasks(index), frozenset(entry.id for entry in index)
    task_list = "\n".join(f"- {title} ({state})" for title, state in earlier_tasks[-MAX_LISTED_TASK_COUNT:])
    task = join_paragraphs(f"Propose {capacity} at most.", task_list and f"The project has had these:\n\n{task_list}")
    flow_input = await build_default_branch_input(context, head, title="Look for work worth proposing", task=task)
    result = await run_default_branch_flow(
        context, replace(flow_input, known_work_item_ids=known_ids), session_scope=str(context.job.id)
    )
    # No user requested this work, so none is asked to resolve a wait or a failure.
    if isinstance(result, WaitCondition):
        return (
            Deferred.from_wait(result) if result.until else Failed(Reason(ReasonCode.WOULD_NEED, reason=result.reason))
        )
    if result.failure:
        return Failed(Reason.from_text(result.failure))
    drafts = await _read_added_tasks(context.repo, head, result.head)
    proposals = select_new_proposals(drafts, known_ids, (title for title, _ in earlier_tasks))[:capacity]
    return {proposal.path: render_work_item(proposal) for proposal in proposals}


def _list_earlier_tasks(index: WorkItemIndex) -> list[tuple[str, str]]:
    """Return each task's title and state, proposals last. A declined task has no file, but has its merge request."""
    entries = (entry for entry in index if entry.kind is Kind.TASK and not entry.is_confidential)
    return [
        (strip_draft_prefix(source.title), {"closed": "declined", "merged": "done"}.get(entry.state, "open"))
        for entry in sorted(entries, key=lambda entry: entry.id.startswith(IDLE_PREFIX))
        if (source := entry.item or entry.merge_request or entry.issue)
    ]


async def _read_added_tasks(repo: Repository, base: str, head: str) -> list[WorkItem]:
    tasks = []
    for change in await repo.list_changes(base, head):
        if change.status == "added" and get_work_item_kind(change.path) is Kind.TASK:
            with suppress(InvalidFilesError):
                tasks.append(parse_work_item(change.path, await repo.read_file(head, change.path) or b""))
    return tasks


IDLE_JOB = JobDefinition(TypeAdapter(Payload), handle_idle_job)
