"""Marks as uncertain the calls of project tools that a pause interrupted."""

from sqlalchemy import ColumnElement, select, update

from kit_core.domain.jobs import JobScope, JobState
from kit_core.policy.pauses import get_pause_scope
from kit_core.store.db import Connection
from kit_core.store.job_control import has_no_other_pause
from kit_core.store.projects import get_project_row
from kit_core.store.queue import build_scope_condition, build_state_condition
from kit_core.store.schema import jobs, steps


def build_resume_condition(scope: JobScope, *, should_include_other_pauses: bool) -> ColumnElement[bool]:
    """Match the jobs in `scope`.

    Unless `should_include_other_pauses`, exclude the jobs that stay paused after the pause of `scope` is lifted.
    """
    is_in_scope = build_scope_condition(*scope)
    if should_include_other_pauses:
        return is_in_scope
    return is_in_scope & has_no_other_pause(get_pause_scope(*scope))


async def mark_interrupted_tools_uncertain(
    conn: Connection, scope: JobScope, *, should_include_other_pauses: bool
) -> None:
    """Mark as uncertain the unfinished project tool calls of the paused jobs that `build_resume_condition` selects.

    A pause leaves the outcome of a tool call as unknown as a crash does, but no worker detects that before the resume.
    """
    query = (
        select(steps.c.id, steps.c.key, jobs.c.project_id)
        .join(jobs)
        .where(
            build_resume_condition(scope, should_include_other_pauses=should_include_other_pauses),
            build_state_condition(JobState.PAUSED),
            steps.c.kind == "effect",
            steps.c.state == "started",
        )
    )
    for step_id, step_key, project_id in await conn.execute(query):
        project = await get_project_row(conn, project_id)
        if project and _parse_tool_name(step_key) in project.config.tools:
            await conn.execute(update(steps).where(steps.c.id == step_id).values(state="uncertain"))


def _parse_tool_name(step_key: str) -> str | None:
    """Return the tool in a `step_key` of the form `<stage>/<tool>[:<suffix>]`, or None for any other key."""
    _, separator, tool_call = step_key.rpartition("/")
    return tool_call.partition(":")[0] if separator else None
