"""Views of work items: a project's specs, and the tree under one work item."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select

from kit_core.clock import get_current_time
from kit_core.store.db import Connection
from kit_core.store.schema import jobs, merge_requests, spend
from kit_core.views.costs import build_cost_view, get_grouped_costs, get_total_cost
from kit_core.views.documents import list_work_item_views
from kit_core.views.errors import RecordNotFoundError
from kit_core.views.projects import require_project_row
from kit_core.views.rows import (
    DEFAULT_ROW_LIMIT,
    build_job_query,
    build_merge_request_query,
    fetch_job_views,
    fetch_row_views,
)
from kit_core.views.types import BlockerView, MergeRequestView, SpecView, WorkItemNode, WorkItemTreeView, WorkItemView

_SPLIT_LANE = "split"

type _ChildrenByParentId = dict[str | None, list[WorkItemView]]


@dataclass(frozen=True, slots=True)
class _Subtree:
    root: WorkItemView
    children: list[_Subtree]

    def iter_descendants(self) -> Iterator[WorkItemView]:
        """Yield every work item below `root`, depth first."""
        for child in self.children:
            yield child.root
            yield from child.iter_descendants()


async def list_spec_views(conn: Connection, project_id: int) -> list[SpecView]:
    """Return the specs, and the epics that have no spec, with their task counts."""
    children_by_parent_id = _group_by_parent(await list_work_item_views(conn, project_id))
    roots = [item for item in children_by_parent_id.pop(None, ()) if item["kind"] != "task"]
    return [_build_spec_view(_build_subtree(root, children_by_parent_id)) for root in roots]


async def get_work_item_tree_view(
    conn: Connection, project_id: int, work_item_id: str, now: datetime | None = None
) -> WorkItemTreeView:
    """Return the tree whose root is the work item `work_item_id`, of any kind. Raises RecordNotFoundError."""
    project = await require_project_row(conn, project_id)
    items = await list_work_item_views(conn, project_id)
    items_by_id = {item["id"]: item for item in items}
    if work_item_id not in items_by_id:
        raise RecordNotFoundError(f"{project.path} has no work item {work_item_id}")
    tree = _build_subtree(items_by_id[work_item_id], _group_by_parent(items))

    iids = [iid for item in (tree.root, *tree.iter_descendants()) if (iid := item["merge_request"])]
    merge_request_query = build_merge_request_query(
        merge_requests.c.project_id == project_id, merge_requests.c.iid.in_(iids)
    )
    merge_request_views: list[MergeRequestView] = await fetch_row_views(conn, merge_request_query)
    merge_requests_by_iid = {merge_request["iid"]: merge_request for merge_request in merge_request_views}

    lanes = [f"!{iid}" for iid in iids]
    # All splits of a project share one lane, so their spend is selected by its `spec` column.
    is_tree_spend = (
        (spend.c.project_id == project_id)
        & spend.c.lane.in_([*lanes, _SPLIT_LANE])
        & ((spend.c.lane != _SPLIT_LANE) | (spend.c.spec == work_item_id))
    )
    costs_by_lane = await get_grouped_costs(conn, spend.c.lane, is_tree_spend)
    split_job_ids = select(spend.c.job_id).where(is_tree_spend, spend.c.lane == _SPLIT_LANE)
    split_job_query = build_job_query(jobs.c.id.in_(split_job_ids)).order_by(jobs.c.id).limit(DEFAULT_ROW_LIMIT)

    def build_node(subtree: _Subtree) -> WorkItemNode:
        iid = subtree.root["merge_request"]
        merge_request = merge_requests_by_iid.get(iid) if iid else None
        return {
            **_build_spec_view(subtree),
            "children": [build_node(child) for child in subtree.children],
            "status": merge_request["status"] if merge_request else None,
            "waiting": merge_request["waiting"] if merge_request else None,
            "needs_person": merge_request["needs_person"] if merge_request else None,
            "cost": costs_by_lane.get(f"!{iid}") or build_cost_view(),
            "blockers": [_build_blocker_view(blocker_id, items_by_id) for blocker_id in subtree.root["blocked_by"]],
        }

    return {
        "project_id": project_id,
        "project": project.path,
        "web_url": project.web_url,
        "splits": await fetch_job_views(conn, split_job_query, now or get_current_time()),
        "tree": build_node(tree),
        "lanes": lanes,
        "cost": await get_total_cost(conn, is_tree_spend),
    }


def walk_work_item_tree(node: WorkItemNode) -> Iterator[WorkItemNode]:
    """Yield `node` and its descendants, depth first."""
    yield node
    for child in node["children"]:
        yield from walk_work_item_tree(child)


def _group_by_parent(items: Sequence[WorkItemView]) -> _ChildrenByParentId:
    """Group `items` by parent id. Those whose parent is not among `items` are under None."""
    item_ids = {item["id"] for item in items}
    children_by_parent_id: _ChildrenByParentId = {}
    for item in items:
        parent_id = item["parent"] if item["parent"] in item_ids else None
        children_by_parent_id.setdefault(parent_id, []).append(item)
    return children_by_parent_id


def _build_subtree(root: WorkItemView, children_by_parent_id: _ChildrenByParentId) -> _Subtree:
    # Each list of children is removed when it is used, so a cycle of parents cannot cause infinite recursion.
    children = children_by_parent_id.pop(root["id"], ())
    return _Subtree(root, [_build_subtree(child, children_by_parent_id) for child in children])


def _build_spec_view(subtree: _Subtree) -> SpecView:
    tasks = [item for item in subtree.iter_descendants() if item["kind"] == "task"]
    return {**subtree.root, "tasks": len(tasks), "tasks_done": sum(task["done"] for task in tasks)}


def _build_blocker_view(blocker_id: str, items_by_id: Mapping[str, WorkItemView]) -> BlockerView:
    if blocker := items_by_id.get(blocker_id):
        return {"id": blocker_id, "title": blocker["title"], "done": blocker["done"]}
    return {"id": blocker_id, "title": blocker_id, "done": False}
