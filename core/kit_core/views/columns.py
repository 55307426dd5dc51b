"""For each table, the columns that views select and the `--json` key of each.

Every keyword below is a documented key. To rename a column, change only the expression on the right.
"""

from typing import Any

from sqlalchemy import ColumnElement, Label, Table, case, func, select

from kit_core.store.schema import (
    causes,
    events,
    jobs,
    merge_requests,
    periodic_tasks,
    projects,
    spend,
    steps,
    transcript,
)
from kit_core.views import types


def _label_columns(view_type: Any, /, **columns: ColumnElement[Any]) -> tuple[Label[Any], ...]:
    """Label `columns` with their keywords, which must be exactly the keys of the TypedDict `view_type`."""
    if mismatched_keys := columns.keys() ^ view_type.__required_keys__:
        raise TypeError(f"`columns` and {view_type.__name__} differ in the keys {sorted(mismatched_keys)}")
    return tuple(column.label(key) for key, column in columns.items())


def _select_project_path(table: Table) -> ColumnElement[str]:
    return select(projects.c.path).where(projects.c.id == table.c.project_id).scalar_subquery()


def _select_job_title() -> ColumnElement[str]:
    """Return a subquery for the title of the merge request whose reference ends the job's lane."""
    lane_iid = func.substring(jobs.c.lane, r"!(\d{1,18})$").cast(merge_requests.c.iid.type)
    query = select(merge_requests.c.title).where(
        merge_requests.c.project_id == jobs.c.project_id, merge_requests.c.iid == lane_iid
    )
    return query.scalar_subquery()


# A flow that a user or a watch started (a `run:` lane) may have no agent, but it is not housekeeping.
IS_HOUSEKEEPING_JOB = (jobs.c.role == "") & jobs.c.definition.is_(None) & ~jobs.c.lane.startswith("run:")

JOB_COLUMNS = _label_columns(
    types.JobRow,
    id=jobs.c.id,
    project_id=jobs.c.project_id,
    lane=jobs.c.lane,
    role=jobs.c.role,
    flow=jobs.c.flow,
    state=jobs.c.state,
    reason=jobs.c.reason,
    stop=jobs.c.stop,
    attempt=jobs.c.attempt,
    failures=jobs.c.failures,
    error=jobs.c.error,
    pauses=jobs.c.pauses,
    retried_as=jobs.c.retried_as,
    created_at=jobs.c.created_at,
    started_at=jobs.c.started_at,
    finished_at=jobs.c.finished_at,
    project=_select_project_path(jobs),
    title=_select_job_title(),
    housekeeping=IS_HOUSEKEEPING_JOB,
)

STEP_COLUMNS = _label_columns(
    types.StepView,
    key=steps.c.key,
    kind=steps.c.kind,
    state=steps.c.state,
    started_at=steps.c.started_at,
    finished_at=steps.c.finished_at,
    # The result of a `fact` step is data for resuming the job, such as whole files, and is not displayed.
    result=case((steps.c.kind != "fact", steps.c.result)),
)

CAUSE_COLUMNS = _label_columns(
    types.CauseView,
    key=causes.c.key,
    data=causes.c.data,
    dropped=causes.c.dropped,
    at=causes.c.at,
)

DROPPED_CAUSE_COLUMNS = _label_columns(
    types.LaneDroppedCauseView,
    key=causes.c.key,
    role=causes.c.role,
    flow=causes.c.flow,
    job_id=causes.c.job_id,
    dropped=causes.c.dropped,
    at=causes.c.at,
)

EVENT_COLUMNS = _label_columns(
    types.EventView,
    id=events.c.id,
    delivery=events.c.delivery,
    project_id=events.c.project_id,
    lane=events.c.lane,
    source=events.c.source,
    summary=events.c.summary,
    actor=events.c.actor,
    outcome=events.c.outcome,
    reason=events.c.reason,
    jobs=events.c.jobs,
    at=events.c.at,
    is_internal=events.c.is_internal,
    project=_select_project_path(events),
)

MERGE_REQUEST_COLUMNS = _label_columns(
    types.MergeRequestView,
    project_id=merge_requests.c.project_id,
    iid=merge_requests.c.iid,
    title=merge_requests.c.title,
    web_url=merge_requests.c.web_url,
    state=merge_requests.c.state,
    kind=merge_requests.c.kind,
    status=merge_requests.c.status,
    cycles=merge_requests.c.cycles,
    waiting=merge_requests.c.waiting,
    needs_person=merge_requests.c.requires_human,
    work_item=merge_requests.c.work_item,
    updated_at=merge_requests.c.updated_at,
    project=_select_project_path(merge_requests),
)

PROJECT_COLUMNS = _label_columns(
    types.ProjectRowView,
    id=projects.c.id,
    path=projects.c.path,
    web_url=projects.c.web_url,
    default_branch=projects.c.default_branch,
    paused=projects.c.paused,
    active=projects.c.active,
    config_sha=projects.c.config_sha,
    config_error=projects.c.config_error,
)

PERIODIC_TASK_FAILURE_COLUMNS = _label_columns(
    types.PeriodicTaskFailureView,
    name=periodic_tasks.c.name,
    error=periodic_tasks.c.error,
)

# The arguments of `costs.build_cost_view`, in order.
USAGE_SUM_COLUMNS = (
    func.coalesce(func.sum(spend.c.usd), 0).label("usd"),
    func.coalesce(func.sum(spend.c.input_tokens + spend.c.output_tokens), 0).label("token_count"),
    func.count(spend.c.usd).label("priced_request_count"),
    func.count().label("request_count"),
)


def build_transcript_columns(max_text_length: int | None) -> tuple[Label[Any], ...]:
    """Return the columns of a transcript entry, with the text truncated to `max_text_length` unless that is None."""
    return _label_columns(
        types.TranscriptEntryView,
        id=transcript.c.id,
        step=transcript.c.step,
        kind=transcript.c.kind,
        data=transcript.c.data,
        at=transcript.c.at,
        text=transcript.c.text if max_text_length is None else func.left(transcript.c.text, max_text_length),
        length=func.length(transcript.c.text),
    )
