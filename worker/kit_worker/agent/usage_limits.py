"""Usage limiters, which enforce budgets and providers' rate limits before each model request."""

from abc import ABC, abstractmethod
from datetime import datetime, timedelta

from kit_core.clock import Clock
from kit_core.domain.config import Budget
from kit_core.domain.usage import BudgetCeilings, BudgetScope, LimitViolation, UsageTotal
from kit_core.errors import TransientError
from kit_core.policy.budget import build_time_violation, check_budgets, get_time_limit_minutes
from kit_core.policy.model_selection import split_model_name
from kit_worker.agent.interface import BudgetExceededError, ModelUsage, TimeBudgetExceededError

MAX_PROVIDER_PAUSE_SECONDS = 3600


class BaseUsageLimiter(ABC):
    """Measures time from the limiter's creation, so time in the queue does not count against the budget."""

    def __init__(self, ceilings: BudgetCeilings, budget: Budget, clock: Clock) -> None:
        self._ceilings, self._budget, self._clock = ceilings, budget, clock
        self._limit_minutes = get_time_limit_minutes(ceilings, budget)
        self._started_at = self._progress_at = clock()
        self.adjustment_seconds = 0.0

    def get_remaining_seconds(self) -> float:
        return max(0, self._limit_minutes * 60 + self.adjustment_seconds - self.get_elapsed_seconds())

    def get_elapsed_seconds(self) -> float:
        return (self._clock() - self._started_at).total_seconds()

    def record_progress(self) -> None:
        self._progress_at = self._clock()

    def get_seconds_since_progress(self) -> float:
        return (self._clock() - self._progress_at).total_seconds()

    def build_time_budget_error(self) -> TimeBudgetExceededError:
        return TimeBudgetExceededError(build_time_violation(self._limit_minutes))

    async def check_limits(self, model: str) -> None:
        """Raise BudgetExceededError if a budget is used up, or TransientError if `model`'s provider is paused."""
        provider, now = split_model_name(model)[0], self._clock()
        violation, paused_until = await self._load_limit_state(provider, now)
        if violation:
            raise BudgetExceededError(violation)
        if not self.get_remaining_seconds():
            raise self.build_time_budget_error()
        if paused_until and paused_until > now:
            resume_time = f"{paused_until:%H:%M:%S %Z}"
            reason = f"The provider {provider} is limiting our rate, so its models wait until {resume_time}."
            raise TransientError(reason, retry_after=(paused_until - now).total_seconds())

    async def record_rate_limit(self, model: str, seconds: float) -> None:
        """Pause the provider of `model` for `seconds`, up to `MAX_PROVIDER_PAUSE_SECONDS`."""
        await self._pause_provider(
            split_model_name(model)[0], self._clock() + timedelta(seconds=min(seconds, MAX_PROVIDER_PAUSE_SECONDS))
        )

    @abstractmethod
    async def _load_limit_state(
        self, provider: str, now: datetime
    ) -> tuple[LimitViolation | None, datetime | None]: ...

    @abstractmethod
    async def _pause_provider(self, provider: str, until: datetime) -> None: ...


class InMemoryUsageLimiter(BaseUsageLimiter):
    """Applies a job's limits to one local run, and a merge request's to that run plus the `earlier` usage."""

    def __init__(
        self, ceilings: BudgetCeilings, budget: Budget, clock: Clock, earlier: UsageTotal | None = None
    ) -> None:
        super().__init__(ceilings, budget, clock)
        self.usage_total = UsageTotal()
        self.usages: list[ModelUsage] = []
        self._earlier_usage = earlier or UsageTotal()
        self._paused_until: dict[str, datetime] = {}

    async def record_usage(self, role: str, model: str, usage: ModelUsage) -> None:
        self.record_progress()
        self.usages.append(usage)
        self.usage_total += UsageTotal(usage.usd or 0, usage.input_tokens + usage.output_tokens, usage.usd is None, 1)

    async def _load_limit_state(self, provider: str, now: datetime) -> tuple[LimitViolation | None, datetime | None]:
        usage_by_scope: dict[BudgetScope, UsageTotal] = {
            "job": self.usage_total,
            "merge_request": self._earlier_usage + self.usage_total,
        }
        return check_budgets(usage_by_scope, self._ceilings, self._budget, now), self._paused_until.get(provider)

    async def _pause_provider(self, provider: str, until: datetime) -> None:
        self._paused_until[provider] = until
