"""Model usage, and its limits. Each limit is in dollars and in tokens, so it also applies to an unpriced model."""

from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from typing import Annotated, Literal
from uuid import uuid4

from pydantic import BaseModel, Field

from kit_core.domain.reasons import Reason

type BudgetScope = Literal["job", "merge_request", "spec", "project_day", "installation_day"]
type UsageMeasure = Literal["usd", "tokens", "requests"]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]


class BudgetCeilings(BaseModel):
    """The operator's limits. Token counts include input, cached and output tokens."""

    budget_job_usd: Amount = Field(10, description="The most that one job may spend, in US dollars.")
    budget_job_tokens: Count = Field(15_000_000, description="The most tokens that one job may use.")
    budget_job_requests: Count = Field(300, description="The most model requests that one job may make.")
    budget_job_minutes: Amount = Field(90, description="How long one run of a job may take, including setup and tests.")
    budget_merge_request_usd: Amount = Field(30, description="The most for all jobs of one merge request.")
    budget_merge_request_tokens: Count = Field(50_000_000, description="The most tokens for one merge request.")
    budget_spec_usd: Amount = Field(300, description="The most for a spec and all that was split from it.")
    budget_spec_tokens: Count = Field(500_000_000, description="The most tokens for a spec and its parts.")
    budget_project_day_usd: Amount = Field(100, description="The most for one project in a day (UTC).")
    budget_project_day_tokens: Count = Field(150_000_000, description="The most tokens for one project in a day.")
    budget_installation_day_usd: Amount = Field(300, description="The most for all projects in a day (UTC).")
    budget_installation_day_tokens: Count = Field(450_000_000, description="The most tokens for all in a day.")


def format_usd(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 0.01 or not usd else f"${usd:.4f}"


@dataclass(frozen=True, slots=True)
class UsageTotal:
    usd: float = 0
    tokens: int = 0
    has_unpriced_tokens: bool = False  # so `usd` is a lower bound
    requests: int = 0

    def __add__(self, other: UsageTotal) -> UsageTotal:
        return UsageTotal(
            self.usd + other.usd,
            self.tokens + other.tokens,
            self.has_unpriced_tokens or other.has_unpriced_tokens,
            self.requests + other.requests,
        )

    def __str__(self) -> str:
        tokens = f"{self.tokens:,} tokens"
        if self.has_unpriced_tokens and not self.usd:
            return f"{tokens} (no known price)"
        return f"{'at least ' if self.has_unpriced_tokens else ''}{format_usd(self.usd)} and {tokens}"


@dataclass(frozen=True, slots=True)
class UsageLimit:
    usd: float
    tokens: float
    requests: float = inf
    grant_id: str = field(default="", compare=False)

    def find_reached_measure(self, usage: UsageTotal) -> UsageMeasure | None:
        """Return the first measure in which `usage` has reached this limit, or None."""
        if usage.usd >= self.usd:
            return "usd"
        if usage.tokens >= self.tokens:
            return "tokens"
        return "requests" if usage.requests >= self.requests else None

    def format_measure(self, measure: UsageMeasure) -> str:
        amounts = {"tokens": f"{self.tokens:,.0f} tokens", "requests": f"{self.requests:,.0f} model requests"}
        return amounts.get(measure) or format_usd(self.usd)

    def add_usage(self, usage: UsageTotal) -> UsageLimit:
        """Return the limit that granting this amount sets for a lane that has already spent `usage`.

        A job that ran out of time resumes when the stored limit changes. Tests and proofs spend nothing, so only
        `grant_id` may distinguish two consecutive grants.
        """
        return UsageLimit(usage.usd + self.usd, usage.tokens + self.tokens, usage.requests + self.requests, uuid4().hex)


@dataclass(frozen=True, slots=True)
class LimitViolation:
    scope: BudgetScope
    reason: Reason
    until: datetime | None = None  # when a daily limit resets
