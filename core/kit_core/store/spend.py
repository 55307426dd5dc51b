"""Records the cost of model requests, and checks it against budgets, grants and providers' rate limits."""

from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any

from kit_core.domain.config import Budget
from kit_core.domain.jobs import Job
from kit_core.domain.references import IssuableReference
from kit_core.domain.usage import BudgetCeilings, BudgetScope, LimitViolation, UsageLimit, UsageTotal
from kit_core.policy.budget import check_budgets, get_day_start, parse_grant
from kit_core.store.db import Connection, Statement
from kit_core.store.key_value import INSTALLATION_SCOPE, get_value, put_value
from kit_core.store.keys import GRANT_KEYS, PROVIDER_PAUSE_KEYS
from kit_core.store.projects import get_project_row

_INSERT_SPEND = Statement("""
    WITH added AS (
        INSERT INTO spend (
            job_id, project_id, lane, spec, role, model, input_tokens, cached_tokens, output_tokens, usd, at
        ) VALUES (
            :job_id, :project_id, :lane, :spec, :role, :model, :input_tokens, :cached_tokens, :output_tokens, :usd, :at
        ) RETURNING *
    )
    INSERT INTO spend_days AS total (day, project_id, usd, tokens, priced, requests)
    SELECT :day, project_id, coalesce(usd, 0), input_tokens + output_tokens, num_nonnulls(usd), 1 FROM added
    ON CONFLICT (day, project_id) DO UPDATE SET
        usd = total.usd + excluded.usd, tokens = total.tokens + excluded.tokens,
        priced = total.priced + excluded.priced, requests = total.requests + 1
""")
_SUM_REQUESTS = "sum(usd), sum(input_tokens + output_tokens), count(usd), count(*) FROM spend"
_SUM_DAYS = "sum(usd), sum(tokens), sum(priced), sum(requests) FROM spend_days"
# Maps the name of each total to the columns that a row must match to be included.
type _TotalFilters = Mapping[Any, tuple[str, ...]]


async def record_spend(conn: Connection, job: Job, now: datetime, *, spec: str | None = None, **columns: Any) -> None:
    """Record one model request. It is not fenced, since the provider bills it even if the worker has lost `job`."""
    owner = {"job_id": job.id, "project_id": job.project_id, "lane": job.lane, "spec": spec}
    await _INSERT_SPEND(conn, **owner, **columns, at=now, day=get_day_start(now))


@cache
def _build_totals_statement(*filters: tuple[str, tuple[str, ...]]) -> Statement:
    return Statement(
        " UNION ALL ".join(
            f"SELECT '{name}', {_SUM_DAYS if 'day' in columns else _SUM_REQUESTS} "
            f"WHERE {' AND '.join(f'{column} = :{column}' for column in columns) or 'true'}"
            for name, columns in filters
        )
    )


async def _get_totals(conn: Connection, filters: _TotalFilters, values: Mapping[str, Any]) -> dict[Any, UsageTotal]:
    rows = await _build_totals_statement(*filters.items())(conn, **values)
    return {
        name: UsageTotal(usd or 0, int(tokens), priced_count < count, int(count)) if count else UsageTotal()
        for name, usd, tokens, priced_count, count in rows
    }


async def get_usage_total(
    conn: Connection, *, job_id: int | None = None, project_id: int | None = None, lane: str | None = None
) -> UsageTotal:
    values = {"job_id": job_id, "project_id": project_id, "lane": lane}
    columns = tuple(name for name, value in values.items() if value is not None)
    return (await _get_totals(conn, {"total": columns}, values))["total"]


async def find_limit_violation(
    conn: Connection,
    project_id: int,
    lane: str,
    now: datetime,
    ceilings: BudgetCeilings,
    budget: Budget,
    *,
    job_id: int | None = None,
    spec: str | None = None,
) -> LimitViolation | None:
    """Return the limit that stops work in `lane`, or None. It is checked before each job and each model request."""
    filters: dict[BudgetScope, tuple[str, ...]] = {
        "merge_request": ("project_id", "lane"),
        "project_day": ("project_id", "day"),
        "installation_day": ("day",),
    }
    if job_id is not None:
        filters["job"] = ("job_id",)
    if spec is not None:
        filters["spec"] = ("project_id", "spec")
    values = {"job_id": job_id, "project_id": project_id, "lane": lane, "spec": spec, "day": get_day_start(now)}
    usage_by_scope: dict[BudgetScope, UsageTotal] = await _get_totals(conn, filters, values)
    lane_usage = usage_by_scope["merge_request"]
    if IssuableReference.from_lane(lane) is None:
        # A lane such as the docs pass lasts as long as the project, so a limit on its total would stop it permanently.
        del usage_by_scope["merge_request"]
    if not (violation := check_budgets(usage_by_scope, ceilings, budget, now)):
        return None
    grant = await get_value(conn, project_id, GRANT_KEYS.add_suffix(lane))
    if grant and not grant.find_reached_measure(lane_usage):
        return check_budgets(usage_by_scope, ceilings, budget, now, has_grant=True)
    return violation


async def save_grant(
    conn: Connection, project_id: int, lane: str, ceilings: BudgetCeilings, amount: str = ""
) -> UsageLimit:
    """Allow `lane` to spend `amount` from now on, and return that limit. It replaces any earlier grant."""
    project = await get_project_row(conn, project_id)
    grant = parse_grant(amount, ceilings, project.config.budget if project else Budget())
    lane_usage = await get_usage_total(conn, project_id=project_id, lane=lane)
    await put_value(conn, project_id, GRANT_KEYS.add_suffix(lane), grant.add_usage(lane_usage))
    return grant


async def get_provider_pause(conn: Connection, provider: str) -> datetime | None:
    return await get_value(conn, INSTALLATION_SCOPE, PROVIDER_PAUSE_KEYS.add_suffix(provider))


async def pause_provider(conn: Connection, provider: str, until: datetime) -> None:
    """Make all workers wait for the rate limit of `provider`. An existing pause is never shortened."""
    until = max(until, await get_provider_pause(conn, provider) or until)
    await put_value(conn, INSTALLATION_SCOPE, PROVIDER_PAUSE_KEYS.add_suffix(provider), until)
