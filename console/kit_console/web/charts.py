"""Computes the geometry of the flow graph and of the stacked bar chart. Templates render it as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import floor, log10
from typing import NamedTuple

from kit_core.views.types import StageView

MAX_CHART_SERIES_COUNT = 7  # if there are more, the last series is the sum of the rest

# Lengths in the flow graph, in pixels.
_NODE_WIDTH = 176
_NODE_HEIGHT = 58
_COLUMN_GAP = 48
_ROW_GAP = 12
_MARGIN = 14
_GROUP_PADDING = 10
_GROUP_CAPTION_HEIGHT = 24
_BACK_EDGE_SPACING = 16
_BACK_EDGE_OFFSET = 28  # from the horizontal center of a node

_AXIS_MULTIPLIERS = (1, 1.6, 2, 3, 4, 6, 8, 10)
_BAR_WIDTH_RATIO = 0.7


class Point(NamedTuple):
    x: float
    y: float


@dataclass(frozen=True, slots=True)
class StageBox:
    stage: StageView
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True, slots=True)
class Edge:
    path: str  # SVG path data, including the arrowhead
    is_back_edge: bool
    is_traversed: bool


@dataclass(slots=True)
class FlowGraphLayout:
    nodes: list[StageBox] = field(default_factory=list)
    groups: list[StageBox] = field(default_factory=list)  # the frames around the members of parallel stages
    edges: list[Edge] = field(default_factory=list)
    width: float = 0
    height: float = 0


def compute_flow_graph_layout(stages: Sequence[StageView]) -> FlowGraphLayout:
    """Lay out `stages` from left to right.

    The members of a parallel stage are stacked in one column. Each `return_to` edge has its own row below the nodes.
    """
    has_groups = any(stage["parallel"] for stage in stages)
    max_column_height = max(_compute_column_height(stage) for stage in stages)
    top = _MARGIN + (_GROUP_CAPTION_HEIGHT if has_groups else 0)
    center_y = top + max_column_height / 2
    bottom = top + max_column_height + (_MARGIN if has_groups else 0) + 6
    right = 0.0
    bottom_centers: dict[str, Point] = {}
    layout = FlowGraphLayout()
    for index, stage in enumerate(stages):
        column_height = _compute_column_height(stage)
        x = _MARGIN + index * (_NODE_WIDTH + _COLUMN_GAP)
        y = center_y - column_height / 2
        padding = _GROUP_PADDING if stage["parallel"] else 0
        for row, member in enumerate(stage["parallel"] or [stage]):
            layout.nodes.append(StageBox(member, x, y + row * (_NODE_HEIGHT + _ROW_GAP), _NODE_WIDTH, _NODE_HEIGHT))
        if stage["parallel"]:
            group_y = y - padding - _GROUP_CAPTION_HEIGHT
            group_height = column_height + 2 * padding + _GROUP_CAPTION_HEIGHT
            layout.groups.append(StageBox(stage, x - padding, group_y, _NODE_WIDTH + 2 * padding, group_height))
        if index > 0:
            path = f"M{right} {center_y}H{x - padding - 2}m-6 -5l6 5l-6 5"
            layout.edges.append(Edge(path, is_back_edge=False, is_traversed=bool(stage["runs"])))
        right = x + _NODE_WIDTH + padding
        bottom_centers[stage["name"]] = Point(x + _NODE_WIDTH / 2, y + column_height + padding)
        if stage["return_to"]:
            bottom += _BACK_EDGE_SPACING
            path = _build_back_edge_path(bottom_centers[stage["name"]], bottom_centers[stage["return_to"]], bottom)
            has_failed = any(run["state"] == "failed" for run in stage["runs"])
            layout.edges.append(Edge(path, is_back_edge=True, is_traversed=has_failed))
    layout.width, layout.height = right + _MARGIN, bottom + _MARGIN
    return layout


def _compute_column_height(stage: StageView) -> int:
    row_count = len(stage["parallel"]) or 1
    return row_count * (_NODE_HEIGHT + _ROW_GAP) - _ROW_GAP


def _build_back_edge_path(source: Point, target: Point, row_y: float) -> str:
    """Return a path that runs down from `source` to `row_y`, then left, then up to `target`."""
    shift = _BACK_EDGE_OFFSET if source == target else 0  # keeps a self-loop from overlapping longer edges
    start_x = source.x + shift + _BACK_EDGE_OFFSET
    corner_x = target.x + shift * 1.6 - 32
    return f"M{start_x} {source.y}V{row_y - 8}q0 8 -8 8H{corner_x}q-8 0 -8 -8V{target.y + 2}m-5 6l5 -6l5 6"


class Series(NamedTuple):
    name: str
    daily_values: Sequence[float]


@dataclass(frozen=True, slots=True)
class BarSegment:
    """One segment of a stacked bar. Lengths are percentages of the plot, so it resizes without scaling its text."""

    series_name: str
    series_index: int
    day: str
    value: float
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True, slots=True)
class StackedChartLayout:
    bars: list[BarSegment]
    axis_maximum: float
    legend: list[str]


def compute_stacked_chart_layout(days: Sequence[str], all_series: Sequence[Series]) -> StackedChartLayout:
    """Lay out one stacked bar for each of `days`, which must not be empty. Excess series become `others`."""
    all_series = _merge_excess_series(all_series)
    max_total = max(sum(series.daily_values[index] for series in all_series) for index in range(len(days))) or 1
    magnitude = 10 ** floor(log10(max_total))
    axis_maximum = next(factor * magnitude for factor in _AXIS_MULTIPLIERS if factor * magnitude >= max_total)
    day_width = 100 / len(days)
    bars = []
    for day_index, day in enumerate(days):
        x = (day_index + (1 - _BAR_WIDTH_RATIO) / 2) * day_width
        y = 100.0
        for series_index, series in enumerate(all_series):
            value = series.daily_values[day_index]
            if height := value / axis_maximum * 100:
                y -= height
                bars.append(
                    BarSegment(series.name, series_index, day, value, x, y, _BAR_WIDTH_RATIO * day_width, height)
                )
    return StackedChartLayout(bars, axis_maximum, [series.name for series in all_series])


def _merge_excess_series(all_series: Sequence[Series]) -> Sequence[Series]:
    if len(all_series) <= MAX_CHART_SERIES_COUNT:
        return all_series
    kept_count = MAX_CHART_SERIES_COUNT - 1
    excess_values = (series.daily_values for series in all_series[kept_count:])
    daily_sums = [sum(values) for values in zip(*excess_values, strict=True)]
    return [*all_series[:kept_count], Series("others", daily_sums)]
