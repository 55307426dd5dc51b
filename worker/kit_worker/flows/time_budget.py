"""Applies the job's `budget.job.minutes` to work other than an agent's turn, which enforces the deadline itself.

An interrupted command has to start again, so the next attempt gets its lost time in addition to the job's minutes.
Without that, a command that takes longer than the budget would never finish, whatever the number of grants.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kit_worker.agent.interface import TimeBudgetExceededError, UsageLimiter
from kit_worker.flows.context import FlowContext

_ADJUSTMENT_PREFIX = "time-adjustment:"


@asynccontextmanager
async def enforce_deadline(usage_limiter: UsageLimiter) -> AsyncIterator[None]:
    """Cancel the block and raise TimeBudgetExceededError at the job's deadline, or at once if that has passed."""
    if not (remaining_seconds := usage_limiter.get_remaining_seconds()):
        raise usage_limiter.build_time_budget_error()
    try:
        async with asyncio.timeout(remaining_seconds) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise usage_limiter.build_time_budget_error() from None


@asynccontextmanager
async def carry_over_time(context: FlowContext) -> AsyncIterator[None]:
    """Apply the job's last recorded adjustment to `context.usage_limiter`, and record the next if time runs out."""
    if (count := _count_adjustments(context)) and (step := context.step_log.get_step(f"{_ADJUSTMENT_PREFIX}{count}")):
        context.usage_limiter.adjustment_seconds = step[1]
    try:
        yield
    except TimeBudgetExceededError:
        await _record_adjustment(context, context.usage_limiter.get_seconds_since_progress())
        raise


async def charge_elapsed_time(context: FlowContext) -> None:
    """Make the job's next context continue from the remaining time of this one."""
    usage_limiter = context.usage_limiter
    await _record_adjustment(context, usage_limiter.adjustment_seconds - usage_limiter.get_elapsed_seconds())


def _count_adjustments(context: FlowContext) -> int:
    return sum(key.startswith(_ADJUSTMENT_PREFIX) for key in context.step_log.list_step_keys())


async def _record_adjustment(context: FlowContext, seconds: float) -> None:
    # A new step of the kind `stage` each time: the note about a wait is posted again only if their count has changed.
    await context.step_log.record_step(f"{_ADJUSTMENT_PREFIX}{_count_adjustments(context) + 1}", "done", seconds)
