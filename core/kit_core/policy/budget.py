"""Decides whether another model request is within the budgets, and parses the amount of a grant."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from math import inf

from kit_core.domain.config import Budget, Limit
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.usage import (
    BudgetCeilings,
    BudgetScope,
    LimitViolation,
    UsageLimit,
    UsageMeasure,
    UsageTotal,
    format_usd,
)
from kit_core.errors import KitError

# In reporting order: a limit that only a user can lift precedes one that resets at midnight.
_SCOPES: tuple[BudgetScope, ...] = ("spec", "merge_request", "job", "installation_day", "project_day")
_SUBJECTS = frozendict(spec="The spec that this work belongs to", merge_request="This merge request", job="This job")
_NUMBER = r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,12})(\.\d{1,6})?"
_USD_AMOUNT = re.compile(rf"\$?\s*{_NUMBER}\s*(?:\$|usd|dollars?)?")
_TOKEN_AMOUNT = re.compile(rf"{_NUMBER}\s*([km]?)\s*tokens")
_MULTIPLIERS = frozendict({"": 1, "k": 1e3, "m": 1e6})


def get_day_start(now: datetime) -> datetime:
    return now.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)


def get_usage_limit(scope: BudgetScope, ceilings: BudgetCeilings, budget: Budget) -> UsageLimit:
    """Return the lower of the operator's `ceilings` and the project's `budget` for `scope`."""
    limits = {"job": budget.job, "merge_request": budget.merge_request, "spec": budget.spec, "project_day": budget.day}
    limit = limits.get(scope, Limit())
    return UsageLimit(
        min(getattr(ceilings, f"budget_{scope}_usd"), limit.usd or inf),
        min(getattr(ceilings, f"budget_{scope}_tokens"), limit.tokens or inf),
        ceilings.budget_job_requests if scope == "job" else inf,
    )


def get_time_limit_minutes(ceilings: BudgetCeilings, budget: Budget) -> float:
    return min(ceilings.budget_job_minutes, budget.job.minutes or inf)


def build_time_violation(limit_minutes: float) -> LimitViolation:
    return LimitViolation("job", Reason(ReasonCode.TIME_LIMIT, minutes=limit_minutes))


def check_budgets(
    usage_by_scope: Mapping[BudgetScope, UsageTotal],
    ceilings: BudgetCeilings,
    budget: Budget,
    now: datetime,
    *,
    has_grant: bool = False,
) -> LimitViolation | None:
    """Return the limit that forbids another request, or None. With `has_grant`, only the installation's applies."""
    for scope in _SCOPES:
        if scope not in usage_by_scope or (has_grant and scope != "installation_day"):
            continue
        limit, usage = get_usage_limit(scope, ceilings, budget), usage_by_scope[scope]
        if measure := limit.find_reached_measure(usage):
            return _build_violation(scope, measure, limit.format_measure(measure), usage, now)
    return None


def _build_violation(
    scope: BudgetScope, measure: UsageMeasure, limit: str, usage: UsageTotal, now: datetime
) -> LimitViolation:
    if scope in _SUBJECTS:
        return LimitViolation(scope, Reason(ReasonCode.USAGE_LIMIT, subject=_SUBJECTS[scope], limit=limit, usage=usage))
    resets_at = get_day_start(now) + timedelta(days=1)
    if scope == "project_day":
        reason = Reason(ReasonCode.PROJECT_DAILY_LIMIT, limit=limit, resets_at=resets_at, usage=usage)
    else:  # the usage includes other projects, so it is not disclosed
        variable = f"KIT_BUDGET_{scope}_{measure}".upper()
        reason = Reason(ReasonCode.INSTALLATION_DAILY_LIMIT, limit=limit, resets_at=resets_at, variable=variable)
    return LimitViolation(scope, reason, resets_at)


def parse_grant(amount: str, ceilings: BudgetCeilings, budget: Budget) -> UsageLimit:
    """Parse `$10`, `5M tokens`, or an empty `amount` for one job's budget. Raises KitError for anything else.

    The measures that `amount` does not name are scaled in the proportion of `ceilings`.
    """
    text = amount.strip().rstrip(".!").lower()
    if not text:
        return get_usage_limit("job", ceilings, budget)
    job_limit = get_usage_limit("job", ceilings, Budget())
    max_grant = get_usage_limit("merge_request", ceilings, Budget())
    if match := _USD_AMOUNT.fullmatch(text):
        usd = _parse_number(match)
        ratio, is_too_large = usd / job_limit.usd, usd > max_grant.usd
    elif match := _TOKEN_AMOUNT.fullmatch(text):
        token_count = _parse_number(match) * _MULTIPLIERS[match[3]]
        ratio, is_too_large = token_count / job_limit.tokens, round(token_count) > max_grant.tokens
    else:
        ratio, is_too_large = 0, False
    if not ratio:
        raise KitError("A grant is an amount above zero, such as `$10` or `5M tokens`, or no amount for one more job.")
    if is_too_large:
        raise KitError(f"One grant can be {format_usd(max_grant.usd)} or {max_grant.tokens:,.0f} tokens at most.")
    return UsageLimit(job_limit.usd * ratio, job_limit.tokens * ratio, max(1, job_limit.requests * ratio))


def _parse_number(match: re.Match[str]) -> float:
    return float(match[1].replace(",", "") + (match[2] or ""))
