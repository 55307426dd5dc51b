"""Sums of model usage."""

from typing import Any

from sqlalchemy import ColumnElement, select

from kit_core.domain.usage import UsageTotal
from kit_core.store.db import Connection
from kit_core.views.columns import USAGE_SUM_COLUMNS
from kit_core.views.types import CostView


def build_cost_view(
    usd: float = 0, token_count: float = 0, priced_request_count: int = 0, request_count: int = 0
) -> CostView:
    """Build a view from the values of `USAGE_SUM_COLUMNS`."""
    has_unpriced_tokens = priced_request_count < request_count
    return {
        "usd": usd,
        "tokens": int(token_count),
        "unpriced": has_unpriced_tokens,
        "requests": request_count,
        "text": str(UsageTotal(usd, int(token_count), has_unpriced_tokens, request_count)),
    }


async def get_total_cost(conn: Connection, *conditions: ColumnElement[bool]) -> CostView:
    """Sum the `spend` rows that match `conditions`."""
    result = await conn.execute(select(*USAGE_SUM_COLUMNS).where(*conditions))
    return build_cost_view(*result.one())


async def get_grouped_costs(
    conn: Connection, group_column: ColumnElement[Any], *conditions: ColumnElement[bool]
) -> dict[Any, CostView]:
    """Sum the `spend` rows that match `conditions`, for each value of `group_column`."""
    query = select(group_column, *USAGE_SUM_COLUMNS).where(*conditions).group_by(group_column)
    return {group: build_cost_view(*sums) for group, *sums in await conn.execute(query)}
