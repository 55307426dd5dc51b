"""Lists the interrupted stages and effects that `kit resume` checks before it resumes jobs."""

from typing import NamedTuple

from sqlalchemy import exists, func, select

from kit_core.domain.jobs import OPEN_JOB_STATES, JobScope
from kit_core.store.db import Connection
from kit_core.store.interrupted_effects import build_resume_condition
from kit_core.store.queue import build_state_condition
from kit_core.store.schema import jobs, sessions, steps, transcript


class UncertainEffect(NamedTuple):
    job_id: int
    step_key: str


class InterruptedStage(NamedTuple):
    job_id: int
    project_id: int
    lane: str
    role: str
    worker: str | None
    step_key: str
    has_session: bool  # the agent's session is stored

    @property
    def name(self) -> str:
        return self.step_key.rpartition(".")[0]


async def list_uncertain_effects(
    conn: Connection, scope: JobScope, *, should_include_other_pauses: bool
) -> list[UncertainEffect]:
    """Return the uncertain effects of the open jobs that `build_resume_condition` selects, oldest first."""
    query = (
        select(steps.c.job_id, steps.c.key)
        .join(jobs)
        .where(
            build_resume_condition(scope, should_include_other_pauses=should_include_other_pauses),
            build_state_condition(*OPEN_JOB_STATES),
            steps.c.state == "uncertain",
        )
    )
    return [UncertainEffect(*row) for row in await conn.execute(query.order_by(steps.c.id))]


async def list_interrupted_stages(conn: Connection, scope: JobScope) -> list[InterruptedStage]:
    """Return the unfinished stages of the paused jobs that resuming `scope` would release.

    A stage in which no tool call has returned is omitted, because it has no progress to lose.
    """
    has_tool_result = exists().where(
        transcript.c.job_id == jobs.c.id, transcript.c.step == steps.c.key, transcript.c.kind == "tool_result"
    )
    has_session = exists().where(
        sessions.c.project_id == jobs.c.project_id,
        sessions.c.lane == jobs.c.lane,
        sessions.c.turn.like(func.concat(jobs.c.id, ".%/", steps.c.key)),
    )
    query = (
        select(jobs.c.id, jobs.c.project_id, jobs.c.lane, jobs.c.role, jobs.c.worker, steps.c.key, has_session)
        .join_from(steps, jobs)
        .where(
            build_resume_condition(scope, should_include_other_pauses=False),
            build_state_condition("paused"),
            steps.c.kind == "stage",
            steps.c.state == "started",
            has_tool_result,
        )
    )
    return [InterruptedStage(*row) for row in await conn.execute(query.order_by(jobs.c.id))]
