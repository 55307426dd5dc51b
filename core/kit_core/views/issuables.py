"""The view of one merge request or issue: its jobs, events, evidence and cost."""

from datetime import datetime

from sqlalchemy import select, union_all

from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.reasons import ReasonCode
from kit_core.domain.references import IssuableReference
from kit_core.domain.status import DESIGN_APPROVED_LABEL
from kit_core.store.db import Connection
from kit_core.store.projects import ProjectRow
from kit_core.store.queue import build_scope_condition
from kit_core.store.schema import causes, events, jobs, merge_requests, spend
from kit_core.views.columns import DROPPED_CAUSE_COLUMNS, IS_HOUSEKEEPING_JOB
from kit_core.views.costs import get_total_cost
from kit_core.views.documents import build_evidence_view
from kit_core.views.projects import require_project_row
from kit_core.views.rows import (
    DEFAULT_ROW_LIMIT,
    build_job_query,
    build_merge_request_query,
    fetch_event_views,
    fetch_job_views,
    fetch_row_views,
)
from kit_core.views.types import EvidenceView, IssuableView, JobView, MergeRequestView


async def get_issuable_view(
    conn: Connection,
    project_id: int,
    issuable: IssuableReference,
    now: datetime,
    *,
    limit: int = DEFAULT_ROW_LIMIT,
    is_public: bool = False,
) -> IssuableView:
    """Return the view of `issuable`, with the newest `limit` rows of each list.

    If `is_public`, omit the events and causes of internal notes. Raises RecordNotFoundError for an unknown project.
    """
    project = await require_project_row(conn, project_id)
    lane = str(issuable)
    merge_request, evidence = await _get_merge_request_and_evidence(conn, project, issuable)
    flow_job_query = build_job_query(build_scope_condition(None, project_id, lane), ~IS_HOUSEKEEPING_JOB)
    flow_jobs = await fetch_job_views(conn, flow_job_query.order_by(jobs.c.id.desc()).limit(limit + 1), now)
    dropped_cause_query = (
        select(*DROPPED_CAUSE_COLUMNS)
        .where(causes.c.project_id == project_id, causes.c.lane == lane, causes.c.dropped.is_not(None))
        .order_by(causes.c.position.desc())
    )
    event_conditions = [events.c.project_id == project_id, events.c.lane == lane]
    if is_public:
        event_conditions.append(~events.c.is_internal)
        dropped_cause_query = dropped_cause_query.where(
            causes.c.dropped_code.is_distinct_from(ReasonCode.INTERNAL_NOTE)
        )
    url_segment = "merge_requests" if issuable.is_merge_request else "issues"
    return {
        "project_id": project_id,
        "project": project.path,
        "reference": lane,
        "web_url": f"{project.web_url}/-/{url_segment}/{issuable.iid}" if project.web_url else "",
        "cycle_limit": project.config.cycle_limit,
        "evidence": evidence,
        "merge_request": merge_request,
        "jobs": flow_jobs[:limit],
        "more_jobs": len(flow_jobs) > limit,
        "housekeeping": await _list_housekeeping_jobs(conn, project_id, lane, now, limit),
        "events": await fetch_event_views(conn, *event_conditions, limit=limit),
        "dropped": await fetch_row_views(conn, dropped_cause_query.limit(limit)),
        "cost": await get_total_cost(conn, spend.c.project_id == project_id, spend.c.lane == lane),
    }


async def _list_housekeeping_jobs(
    conn: Connection, project_id: int, lane: str, now: datetime, limit: int
) -> list[JobView]:
    """Return the newest `limit` jobs among the housekeeping jobs of `lane` and the jobs of its `@kit` commands."""
    queries = (
        build_job_query(build_scope_condition(None, project_id, lane), IS_HOUSEKEEPING_JOB),
        build_job_query(build_scope_condition(None, project_id, f"commands{lane}")),
    )
    union = union_all(*(query.order_by(jobs.c.id.desc()).limit(limit) for query in queries))
    return sorted(await fetch_job_views(conn, union, now), key=lambda job: job["id"], reverse=True)[:limit]


async def _get_merge_request_and_evidence(
    conn: Connection, project: ProjectRow, issuable: IssuableReference
) -> tuple[MergeRequestView, EvidenceView] | tuple[None, None]:
    if not issuable.is_merge_request:
        return None, None
    query = build_merge_request_query(merge_requests.c.project_id == project.id, merge_requests.c.iid == issuable.iid)
    rows = await fetch_row_views(conn, query.add_columns(merge_requests.c.workflow_state.label("stored_state")))
    if not rows:
        return None, None
    state = MergeRequestState.model_validate(rows[0].pop("stored_state"))
    merge_request: MergeRequestView = rows[0]
    design = _describe_design_approval(merge_request, state, requires_plan_approval=project.config.approve_plans)
    return merge_request, build_evidence_view(state, design)


def _describe_design_approval(
    merge_request: MergeRequestView, state: MergeRequestState, *, requires_plan_approval: bool
) -> str | None:
    """Describe how the design of `merge_request` is approved, or return None if it needs no approval."""
    if merge_request["kind"] in ("spec", "epic"):
        return "Approved by the merge" if merge_request["state"] == "merged" else "Merging it approves the design"
    if merge_request["kind"] != "task" or not requires_plan_approval:
        return None
    if merge_request["status"] == "planning" and state.design_turn_key:
        return f"The plan waits for {DESIGN_APPROVED_LABEL}"
    return f"A plan needs {DESIGN_APPROVED_LABEL}"
