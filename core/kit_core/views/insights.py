"""Spend, review cycles and merge rate over a period, grouped by project, role or model.

`query_insights` reads every model request in the period, so callers cache its result and use `summarize_insights` to
restrict it to each user's projects.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from sqlalchemy import Date, Label, func, select

from kit_core.policy.budget import get_day_start
from kit_core.store.db import Connection
from kit_core.store.schema import merge_requests, projects, spend
from kit_core.views.columns import USAGE_SUM_COLUMNS
from kit_core.views.costs import build_cost_view
from kit_core.views.rows import ProjectFilter
from kit_core.views.types import CostView, InsightGroupView, InsightsView

type InsightGrouping = Literal["project", "role", "model"]

_GROUP_COLUMNS = frozendict(project=projects.c.path, role=spend.c.role, model=spend.c.model)


class DailySpend(NamedTuple):
    project_id: int
    group: str
    day: str
    usd: float
    token_count: int
    priced_request_count: int
    request_count: int


class MergeOutcomes(NamedTuple):
    """Totals over the merged and closed merge requests of one project and group."""

    project_id: int
    group: str
    ended_count: int
    merged_count: int
    cycle_count: int


@dataclass(frozen=True, slots=True)
class InsightData:
    days: list[str]
    daily_spend: list[DailySpend]
    outcomes: list[MergeOutcomes]


async def query_insights(conn: Connection, now: datetime, day_count: int, grouping: InsightGrouping) -> InsightData:
    """Read the data of every project for the last `day_count` days, including today."""
    since = get_day_start(now) - timedelta(days=day_count - 1)
    group = _GROUP_COLUMNS[grouping].label("group_name")
    return InsightData(
        days=[(since + timedelta(days=offset)).date().isoformat() for offset in range(day_count)],
        daily_spend=await _query_daily_spend(conn, since, group),
        outcomes=await _query_outcomes(conn, since, group, should_join_spend=grouping != "project"),
    )


async def _query_daily_spend(conn: Connection, since: datetime, group: Label[str]) -> list[DailySpend]:
    day_column = func.timezone("UTC", spend.c.at).cast(Date).label("day")
    query = (
        select(spend.c.project_id, group, day_column, *USAGE_SUM_COLUMNS)
        .join(projects, projects.c.id == spend.c.project_id)
        .where(spend.c.at >= since)
        .group_by(spend.c.project_id, group, day_column)
    )
    return [
        DailySpend(project_id, group_name, day.isoformat(), usd, int(token_count), priced_count, request_count)
        for project_id, group_name, day, usd, token_count, priced_count, request_count in await conn.execute(query)
    ]


async def _query_outcomes(
    conn: Connection, since: datetime, group: Label[str], *, should_join_spend: bool
) -> list[MergeOutcomes]:
    """Count each merged or closed merge request once in every group that worked on it."""
    mr = merge_requests.c
    ended_query = (
        select(mr.project_id, mr.iid, mr.state.label("state"), mr.cycles.label("cycle_count"), group)
        .distinct()
        .join_from(merge_requests, projects, projects.c.id == mr.project_id)
        .where(mr.state.in_(("merged", "closed")), mr.kind.is_not(None), mr.updated_at >= since)
    )
    if should_join_spend:
        is_same_lane = (spend.c.project_id == mr.project_id) & (spend.c.lane == func.concat("!", mr.iid))
        ended_query = ended_query.join(spend, is_same_lane)
    ended = ended_query.subquery().c
    merged_count = func.count().filter(ended.state == "merged")
    query = select(ended.project_id, ended.group_name, func.count(), merged_count, func.sum(ended.cycle_count))
    return [MergeOutcomes(*row) for row in await conn.execute(query.group_by(ended.project_id, ended.group_name))]


def summarize_insights(data: InsightData, project_ids: ProjectFilter = None) -> InsightsView:
    """Aggregate the part of `data` that belongs to `project_ids`."""
    spend_by_group: dict[str, list[DailySpend]] = defaultdict(list)
    for daily_spend in data.daily_spend:
        if project_ids is None or daily_spend.project_id in project_ids:
            spend_by_group[daily_spend.group].append(daily_spend)
    outcomes_by_group: dict[str, list[MergeOutcomes]] = defaultdict(list)
    for outcomes in data.outcomes:
        if project_ids is None or outcomes.project_id in project_ids:
            outcomes_by_group[outcomes.group].append(outcomes)

    groups = [
        _build_group_view(name, data.days, spend_by_group[name], outcomes_by_group[name])
        for name in spend_by_group.keys() | outcomes_by_group.keys()
    ]
    groups.sort(key=lambda group: (-group["cost"]["usd"], -group["cost"]["tokens"], group["name"]))
    total_cost = _sum_cost([row for spend_rows in spend_by_group.values() for row in spend_rows])
    return {"days": data.days, "groups": groups, "cost": total_cost}


def _build_group_view(
    name: str, days: Sequence[str], spend_rows: Sequence[DailySpend], outcome_rows: Sequence[MergeOutcomes]
) -> InsightGroupView:
    usd_by_day: dict[str, float] = defaultdict(float)
    tokens_by_day: dict[str, float] = defaultdict(float)
    for row in spend_rows:
        usd_by_day[row.day] += row.usd
        tokens_by_day[row.day] += row.token_count
    ended_count = sum(outcomes.ended_count for outcomes in outcome_rows)
    merged_count = sum(outcomes.merged_count for outcomes in outcome_rows)
    cycle_count = sum(outcomes.cycle_count for outcomes in outcome_rows)
    return {
        "name": name,
        "cost": _sum_cost(spend_rows),
        "daily": {"usd": [usd_by_day[day] for day in days], "tokens": [tokens_by_day[day] for day in days]},
        "ended": ended_count,
        "merged": merged_count,
        "merge_rate": merged_count / ended_count if ended_count else None,
        "cycles": cycle_count / ended_count if ended_count else None,
    }


def _sum_cost(spend_rows: Sequence[DailySpend]) -> CostView:
    return build_cost_view(
        sum(row.usd for row in spend_rows),
        sum(row.token_count for row in spend_rows),
        sum(row.priced_request_count for row in spend_rows),
        sum(row.request_count for row in spend_rows),
    )
