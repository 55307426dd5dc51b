"""Opens one task for a schedule's tick, with no model. The tick's time is in the task's id, so it is opened once."""

import re
from collections.abc import Sequence

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, TickPayload
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind
from kit_core.domain.work_item import WorkItem
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.messages.notes import format_failure
from kit_core.policy.modes import get_initial_status
from kit_core.store.automation import list_open_tasks
from kit_sync.create import WorkItemConflictError
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.escalation import open_escalation_issue
from kit_worker.jobs.work_items import open_task
from kit_worker.runtime.results import Completed, Failed, JobResult

MAX_OPEN_TASK_COUNT = 20


async def handle_schedule_job(context: JobContext, causes: Sequence[Cause[TickPayload]]) -> JobResult:
    await context.project.try_refresh_definitions()
    schedule_id = context.job.lane.partition(":")[2]
    schedule = next((schedule for schedule in context.config.schedules if schedule.id == schedule_id), None)
    if schedule is None:
        return Completed(Reason(ReasonCode.SCHEDULE_REMOVED, schedule_id=schedule_id))
    async with context.begin_read() as conn:
        open_tasks = await list_open_tasks(conn, context.project.id)
    task_id_pattern = re.compile(rf"{re.escape(schedule_id)}-\d{{8}}-\d{{4}}")
    open_count = sum(bool(task_id_pattern.fullmatch(task.work_item or "")) for task in open_tasks)
    if not len(context.steps) and open_count >= MAX_OPEN_TASK_COUNT:  # a retry may have opened the last one itself
        return await _skip_tick(
            context, schedule_id, f"{MAX_OPEN_TASK_COUNT} of its tasks are still open. Merge or close some."
        )

    task_id = f"{schedule_id}-{max(cause.payload.tick_at for cause in causes):%Y%m%d-%H%M}"
    path = f"{SLOPKIT_DIRECTORY}/plans/schedules/tasks/{task_id}/TASK.md"
    task = WorkItem(Kind.TASK, task_id, path, schedule.title, schedule.prompt, flow=schedule.flow, risk=schedule.risk)
    try:
        merge_request = await open_task(context, task, get_initial_status(schedule.risk, context.config.modes))
    except (InvalidFilesError, WorkItemConflictError) as error:
        return await _skip_tick(context, schedule_id, f"Its task cannot be opened.\n{error}")
    reason = Reason(ReasonCode.OPENED, reference=merge_request.reference if merge_request else task_id)
    return Completed(reason, {"merge_request": merge_request and merge_request.iid})


async def _skip_tick(context: JobContext, schedule_id: str, failure: str) -> Failed:
    await open_escalation_issue(
        context, context.job.lane, f"The schedule `{schedule_id}` skips its ticks", format_failure(failure)
    )
    return Failed(Reason(ReasonCode.TICK_SKIPPED, reason=failure))


SCHEDULE_JOB = JobDefinition(TypeAdapter(TickPayload), handle_schedule_job)
