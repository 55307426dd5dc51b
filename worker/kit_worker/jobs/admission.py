"""Gathers the input of the admission policy, and converts a flow's interruption to a wait."""

from collections.abc import Sequence

from pydantic import BaseModel

from kit_core.domain.merge_request_state import CiState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.usage import LimitViolation, UsageLimit
from kit_core.domain.waits import WaitCondition
from kit_core.policy.admission import AdmissionInput, build_budget_wait, check_admission
from kit_core.policy.budget import build_time_violation, get_time_limit_minutes
from kit_core.store.keys import GRANT_KEYS
from kit_core.store.spend import find_limit_violation, get_usage_total
from kit_worker.agent.interface import BudgetExceededError
from kit_worker.flows.context import UncertainEffectError
from kit_worker.jobs.ci_variables import requires_variable_check
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.steps import StepKey


class TimeAllowance(BaseModel):
    """The time limit that a job exhausted. The job stays parked until the limit or the lane's grant changes."""

    minutes: float
    grant: UsageLimit | None

    def has_changed(self, other: TimeAllowance) -> bool:
        return self.model_dump() != other.model_dump()  # `==` ignores a grant's id


OUT_OF_TIME_STEP = StepKey("out-of-time", TimeAllowance)


async def _get_time_allowance(context: JobContext) -> TimeAllowance:
    return TimeAllowance(
        minutes=get_time_limit_minutes(context.dependencies.budgets, context.config.budget),
        grant=await context.get_value(GRANT_KEYS.add_suffix(context.job.lane)),
    )


async def check_job_admission(
    context: JobContext,
    *,
    spec_id: str | None = None,
    head: str | None = None,
    should_apply_hours: bool = True,
    open_blockers: Sequence[str] = (),
    closed_blockers: Sequence[str] = (),
    awaited_ci_state: CiState | None = None,
) -> WaitCondition | None:
    """Return what the job must wait for before it runs a flow on `head`, or None. Its usage counts for `spec_id`."""
    job = context.job
    definitions = await context.project.try_refresh_definitions()
    role = definitions.roles.get(job.role) if definitions else None
    return check_admission(
        AdmissionInput(
            now=context.now,
            is_mention=job.mention,
            has_started=context.steps.has_started,
            config_error=context.project.row.config_error,
            hours=context.config.hours if should_apply_hours else None,
            limit_violation=await _find_violation(context, spec_id),
            open_blockers=open_blockers,
            closed_blockers=closed_blockers,
            awaited_ci_state=awaited_ci_state,
            requires_variable_check=role is not None
            and role.should_commit
            and await requires_variable_check(context, head),
        )
    )


async def _find_violation(context: JobContext, spec_id: str | None) -> LimitViolation | None:
    job, exhausted = context.job, context.steps.get_fact(OUT_OF_TIME_STEP)
    if exhausted and not exhausted.has_changed(await _get_time_allowance(context)):
        return build_time_violation(exhausted.minutes)
    if not job.role:  # a job with no agent uses only time
        return None
    async with context.begin_read() as conn:
        return await find_limit_violation(
            conn,
            job.project_id,
            job.lane,
            context.now,
            context.dependencies.budgets,
            context.config.budget,
            job_id=job.id,
            spec=spec_id,
        )


async def record_budget_stop(context: JobContext, error: BudgetExceededError) -> WaitCondition:
    """Return the wait for `error`. An exhausted time limit is recorded, since the next attempt would reset it."""
    allowance = await _get_time_allowance(context)
    if error.violation == build_time_violation(allowance.minutes):  # or the limit has been raised meanwhile
        await context.steps.record_fact(OUT_OF_TIME_STEP, allowance)
    return build_budget_wait(error.violation)


def build_uncertain_effect_wait(context: JobContext, error: UncertainEffectError) -> WaitCondition:
    return WaitCondition(
        Reason(ReasonCode.UNCERTAIN_EFFECT, error=str(error), job_id=context.job.id), requires_human=True
    )


async def get_wait_note_key(context: JobContext, wait: WaitCondition) -> str:
    """Return the effect key of a note on `wait`. It is the same for each reason code until the job makes progress."""
    async with context.begin_read() as conn:
        usage = await get_usage_total(conn, job_id=context.job.id)
    return f"wait.{wait.reason.code}.{context.steps.count_stages()}.{usage.requests}"
