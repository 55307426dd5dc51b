"""Decides whether a claimed job may start."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from kit_core.domain.config import Hours
from kit_core.domain.merge_request_state import CiState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.usage import LimitViolation
from kit_core.domain.waits import WaitCondition
from kit_core.policy.hours import get_next_opening
from kit_core.policy.merge_gate import build_pipeline_wait

# The event that ends a wait also resumes the job. This interval covers a lost webhook.
RECHECK_INTERVAL = timedelta(minutes=10)


@dataclass(frozen=True, slots=True)
class AdmissionInput:
    now: datetime
    is_mention: bool = False
    has_started: bool = False  # an earlier attempt began the flow, and a started job may finish
    config_error: str | None = None
    hours: Hours | None = None
    limit_violation: LimitViolation | None = None
    open_blockers: Sequence[str] = ()
    closed_blockers: Sequence[str] = ()
    awaited_ci_state: CiState | None = None  # the state of a pipeline that must pass first
    requires_variable_check: bool = False  # the job would push, and no Maintainer has checked the CI variables


def build_budget_wait(violation: LimitViolation) -> WaitCondition:
    reason = Reason(ReasonCode.BUDGET, violation=violation.reason)
    return WaitCondition(reason, violation.until, requires_human=violation.until is None)


def check_admission(job: AdmissionInput) -> WaitCondition | None:
    """Return the first condition that `job` must wait for, or None if it may start."""
    recheck_at = job.now + RECHECK_INTERVAL
    if job.config_error:
        reason = Reason(ReasonCode.INVALID_CONFIG, error=job.config_error.partition("\n")[0])
        return WaitCondition(reason, recheck_at, requires_human=True)
    if job.limit_violation:
        return build_budget_wait(job.limit_violation)
    if job.requires_variable_check:
        return WaitCondition(Reason(ReasonCode.VARIABLE_CHECK), recheck_at, requires_human=True)
    if job.has_started:
        return None
    if job.closed_blockers:
        reason = Reason(ReasonCode.CLOSED_BLOCKERS, blockers=", ".join(job.closed_blockers))
        return WaitCondition(reason, recheck_at, requires_human=True)
    if job.open_blockers:
        return WaitCondition(Reason(ReasonCode.OPEN_BLOCKERS, blockers=", ".join(job.open_blockers)), recheck_at)
    hours = job.hours
    if hours and (hours.mentions_wait or not job.is_mention) and (opens_at := get_next_opening(hours, job.now)):
        local_time = opens_at.astimezone(ZoneInfo(hours.timezone))
        return WaitCondition(Reason(ReasonCode.RUNNING_HOURS, opens_at=local_time, timezone=hours.timezone), opens_at)
    if job.awaited_ci_state and job.awaited_ci_state != "passed":
        return replace(build_pipeline_wait(job.awaited_ci_state), until=recheck_at)
    return None
