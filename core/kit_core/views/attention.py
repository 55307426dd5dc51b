"""Lists everything that waits for a user."""

from collections.abc import Iterator, Mapping

from sqlalchemy import exists, select

from kit_core.messages.pauses import describe_project_pause, format_project_resume_commands
from kit_core.store.db import Connection
from kit_core.store.keys import WATCH_KEYS
from kit_core.store.queue import build_state_condition
from kit_core.store.schema import jobs, key_values, merge_requests, periodic_tasks, steps
from kit_core.views.projects import list_project_views
from kit_core.views.rows import (
    DEFAULT_ROW_LIMIT,
    IS_RECENT_JOB,
    ProjectFilter,
    build_job_query,
    build_merge_request_query,
    build_project_condition,
    fetch_row_views,
)
from kit_core.views.types import AttentionItem, JobRow, MergeRequestView, ProjectView


async def list_attention_items(
    conn: Connection, project_ids: ProjectFilter = None, *, limit: int = DEFAULT_ROW_LIMIT
) -> list[AttentionItem]:
    """Return what waits for a user in `project_ids`, with up to `limit` items of each kind.

    A merge request, a failed job or a paused job is omitted if its lane is already listed.
    """
    projects_by_id = {project["id"]: project for project in await list_project_views(conn, project_ids)}
    items = [item for project in projects_by_id.values() for item in _iter_project_items(project)]
    items += await _list_failing_watches(conn, projects_by_id, limit)
    items += await _list_failing_periodic_tasks(conn, projects_by_id, limit)
    items += await _list_uncertain_jobs(conn, project_ids, limit)

    lane_items = await _list_waiting_merge_requests(conn, project_ids, limit)
    lane_items += await _list_failed_and_paused_jobs(conn, project_ids, limit)
    listed_lanes = {(item["project_id"], item["lane"]) for item in items}
    for item in lane_items:
        if (lane_key := (item["project_id"], item["lane"])) not in listed_lanes:
            listed_lanes.add(lane_key)
            items.append(item)
    return items


def _iter_project_items(project: ProjectView) -> Iterator[AttentionItem]:
    if project["config_error"]:
        yield _build_project_item("config", project, "A file under .slopkit/ is not valid", project["config_error"])
    if pause_scopes := project["pause_scopes"]:
        reason = f"No agent starts until {format_project_resume_commands(pause_scopes, project['path'])}"
        yield _build_project_item("paused", project, describe_project_pause(pause_scopes), reason)


async def _list_failing_watches(
    conn: Connection, projects_by_id: Mapping[int, ProjectView], limit: int
) -> list[AttentionItem]:
    watch_error = key_values.c.value["error"].astext
    query = select(key_values.c.project_id, key_values.c.name, watch_error).where(
        key_values.c.project_id.in_(projects_by_id), key_values.c.name.startswith(WATCH_KEYS.name), watch_error != ""
    )
    items = []
    for project_id, key, error in await conn.execute(query.limit(limit)):
        title = f"The watch {key.removeprefix(WATCH_KEYS.name)} fails"
        items.append(_build_project_item("watch", projects_by_id[project_id], title, error))
    return items


async def _list_failing_periodic_tasks(
    conn: Connection, projects_by_id: Mapping[int, ProjectView], limit: int
) -> list[AttentionItem]:
    query = select(periodic_tasks.c.project_id, periodic_tasks.c.name, periodic_tasks.c.error).where(
        periodic_tasks.c.project_id.in_(projects_by_id), periodic_tasks.c.error != ""
    )
    return [
        _build_project_item("duty", projects_by_id[project_id], f"The {name} fails", error)
        for project_id, name, error in await conn.execute(query.limit(limit))
    ]


async def _list_uncertain_jobs(conn: Connection, project_ids: ProjectFilter, limit: int) -> list[AttentionItem]:
    has_uncertain_effect = exists().where(steps.c.job_id == jobs.c.id, steps.c.state == "uncertain")
    query = build_job_query(
        build_state_condition("parked"), build_project_condition(jobs, project_ids), has_uncertain_effect
    )
    job_rows: list[JobRow] = await fetch_row_views(conn, query.limit(limit))
    return [_build_job_item("uncertain", job, job["reason"]) for job in job_rows]


async def _list_waiting_merge_requests(conn: Connection, project_ids: ProjectFilter, limit: int) -> list[AttentionItem]:
    query = build_merge_request_query(
        merge_requests.c.state == "opened",
        merge_requests.c.requires_human,
        build_project_condition(merge_requests, project_ids),
    ).order_by(merge_requests.c.updated_at)
    merge_request_views: list[MergeRequestView] = await fetch_row_views(conn, query.limit(limit))
    return [
        {
            "kind": "merge_request",
            "project_id": merge_request["project_id"],
            "project": merge_request["project"],
            "lane": f"!{merge_request['iid']}",
            "job_id": None,
            "title": merge_request["title"],
            "reason": f"Waits for {merge_request['waiting']}",
            "status": merge_request["status"],
            "since": merge_request["updated_at"],
        }
        for merge_request in merge_request_views
    ]


async def _list_failed_and_paused_jobs(conn: Connection, project_ids: ProjectFilter, limit: int) -> list[AttentionItem]:
    """List paused jobs, and failed jobs that have neither a retry nor a later job with the same lane and flow."""
    later_job = jobs.alias("later_job")
    is_superseded = exists().where(
        later_job.c.project_id == jobs.c.project_id,
        later_job.c.lane == jobs.c.lane,
        later_job.c.flow == jobs.c.flow,
        later_job.c.id > jobs.c.id,
    )
    is_unhandled_failure = (jobs.c.state == "failed") & jobs.c.retried_as.is_(None) & ~is_superseded
    query = build_job_query(
        IS_RECENT_JOB, build_project_condition(jobs, project_ids), (jobs.c.state == "paused") | is_unhandled_failure
    )
    job_rows: list[JobRow] = await fetch_row_views(conn, query.order_by(jobs.c.id.desc()).limit(limit))
    return [
        _build_job_item(job["state"], job, job["reason"] or job["error"])
        for job in job_rows
        if not _is_paused_only_with_project(job)
    ]


def _is_paused_only_with_project(job: JobRow) -> bool:
    """Return whether every pause of `job` is already reported by the item of its project."""
    return bool(job["pauses"]) and job["pauses"].keys() <= {"project", "installation"}


def _build_project_item(kind: str, project: ProjectView, title: str, reason: str) -> AttentionItem:
    return {
        "kind": kind,
        "project_id": project["id"],
        "project": project["path"],
        "lane": None,
        "job_id": None,
        "title": title,
        "reason": reason,
        "status": None,
        "since": None,
    }


def _build_job_item(kind: str, job: JobRow, reason: str) -> AttentionItem:
    return {
        "kind": kind,
        "project_id": job["project_id"],
        "project": job["project"],
        "lane": job["lane"],
        "job_id": job["id"],
        "title": job["title"] or job["flow"],
        "reason": reason,
        "status": None,
        "since": job["finished_at"],
    }
