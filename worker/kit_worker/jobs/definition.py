"""The definition of a job kind, and the standard ways to report a job's final failure."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, Payload
from kit_core.messages.notes import format_final_failure
from kit_core.store.causes import list_job_causes
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.escalation import open_escalation_issue
from kit_worker.runtime.results import JobResult


async def open_failure_issue(context: JobContext) -> None:
    """Report the final failure of a job whose lane belongs to no merge request or issue."""
    flow = context.job.flow
    await open_escalation_issue(
        context, f"failed:{flow}", f"Kit Agency could not finish `{flow}`", format_final_failure(context.job)
    )


async def post_failure_note(context: JobContext) -> None:
    """Report the job's final failure on its merge request or issue."""
    await context.effects.post_note("gave-up", context.issuable, format_final_failure(context.job))


@dataclass(frozen=True)
class JobDefinition[PayloadT: Payload]:
    """How to run the jobs of one kind.

    `report_final_failure` is None for a job that the sweep repeats, whose failure needs no user.
    """

    payload_adapter: TypeAdapter[PayloadT]
    handle_job: Callable[[JobContext, Sequence[Cause[PayloadT]]], Awaitable[JobResult]]
    report_final_failure: Callable[[JobContext], Awaitable[None]] | None = open_failure_issue

    async def run_handler(self, context: JobContext) -> JobResult:
        return await self.handle_job(context, await load_causes(context, self.payload_adapter))


async def load_causes[PayloadT: Payload](context: JobContext, adapter: TypeAdapter[PayloadT]) -> list[Cause[PayloadT]]:
    async with context.begin_read() as conn:
        rows = await list_job_causes(conn, context.job.id)
    return [Cause(key, adapter.validate_python(data)) for key, data in rows]
