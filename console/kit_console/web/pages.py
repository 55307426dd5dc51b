"""Handles the console's GET requests. Each page reads only the projects that the user may read."""

import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Path, Query
from starlette.responses import PlainTextResponse, Response

from kit_console.web import charts
from kit_console.web.context import NOT_FOUND_MESSAGE, CachedInsights, RequestContext
from kit_core import views
from kit_core.domain.references import IssuableReference
from kit_core.views.documents import get_flow_definitions
from kit_core.views.flows import build_flow_view
from kit_core.views.insights import InsightData, InsightGrouping, query_insights, summarize_insights
from kit_core.views.jobs import get_job_history_page, get_job_project_id, get_open_jobs_view
from kit_core.views.types import CostUnit, TranscriptPage

_MAX_ID = 2**63 - 2  # an id plus one must fit in a Postgres bigint
_MAX_ENTRY_TEXT_LENGTH = 12_000  # a longer transcript entry links to its full text
_INSIGHTS_CACHE_SECONDS = 60

PathId = Annotated[int, Path(ge=1, le=_MAX_ID)]
OptionalQueryId = Annotated[int | None, Query(ge=0, le=_MAX_ID)]
StageName = Annotated[str | None, Query(pattern=r"^[^\x00]{1,200}$")]

router = APIRouter()


@router.get("/")
async def show_overview(request: RequestContext) -> Response:
    async with request.console.db.begin() as conn:
        installation = await views.get_installation_view(conn, request.now, request.visible_project_ids)
    return request.render_template("overview.html", installation=installation)


@router.get("/go")
async def follow_reference(request: RequestContext, to: str = "") -> Response:
    """Redirect to the page of the reference `to`, which comes from the search field."""
    async with request.console.db.begin() as conn:
        reference = await views.resolve_reference(conn, to, visible_project_ids=request.visible_project_ids)
    return request.console.redirect_to_path(request.console.urls.build_reference_url(reference))


@router.get("/board")
async def show_board(request: RequestContext, project: OptionalQueryId = None) -> Response:
    async with request.console.db.begin() as conn:
        columns = await views.get_board_view(conn, request.get_project_filter(project))
    return request.render_template("board.html", columns=columns, selected_project_id=project)


@router.get("/jobs")
async def show_job_list(
    request: RequestContext, project: OptionalQueryId = None, before: OptionalQueryId = None, housekeeping: bool = False
) -> Response:
    project_ids = request.get_project_filter(project)
    async with request.console.db.begin() as conn:
        open_jobs = None if before else await get_open_jobs_view(conn, request.now, project_ids)
        history = await get_job_history_page(
            conn, request.now, project_ids, before=before, should_include_housekeeping=housekeeping
        )
    return request.render_template(
        "jobs.html",
        open_jobs=open_jobs,
        history=history,
        selected_project_id=project,
        should_show_housekeeping=housekeeping,
    )


@router.get("/insights")
async def show_insights(
    request: RequestContext,
    project: OptionalQueryId = None,
    by: InsightGrouping = "role",
    days: Literal["7", "30", "90"] = "30",
    unit: CostUnit | None = None,
) -> Response:
    project_ids = request.get_project_filter(project)
    insights = summarize_insights(await _get_insight_data(request, by, int(days)), project_ids)
    if unit is None:
        has_only_unpriced_usage = insights["cost"]["tokens"] and not insights["cost"]["usd"]
        unit = "tokens" if has_only_unpriced_usage else "usd"
    all_series = [charts.Series(group["name"], group["daily"][unit]) for group in insights["groups"]]
    return request.render_template(
        "insights.html",
        insights=insights,
        chart=charts.compute_stacked_chart_layout(insights["days"], all_series),
        selected_project_id=project,
        grouping=by,
        days=days,
        unit=unit,
    )


async def _get_insight_data(request: RequestContext, grouping: InsightGrouping, day_count: int) -> InsightData:
    """Return the data of every project, from a cache that all users share."""
    cache = request.console.insights_cache
    cached = cache.get((grouping, day_count))
    if cached and time.monotonic() < cached.expiry_time:
        return cached.data
    async with request.console.db.begin() as conn:
        data = await query_insights(conn, request.now, day_count, grouping)
    cache[grouping, day_count] = CachedInsights(time.monotonic() + _INSIGHTS_CACHE_SECONDS, data)
    return data


@router.get("/projects/{project_id}")
async def show_project(request: RequestContext, project_id: PathId) -> Response:
    request.require_read_access(project_id)
    async with request.console.db.begin() as conn:
        project = await views.get_project_view(conn, project_id, request.now)
    return request.render_template("project.html", project=project)


@router.get("/projects/{project_id}/specs/{name}")
async def show_work_item(request: RequestContext, project_id: PathId, name: str) -> Response:
    request.require_read_access(project_id)
    async with request.console.db.begin() as conn:
        work_item = await views.get_work_item_tree_view(conn, project_id, name, request.now)
    return request.render_template("work_item.html", work_item=work_item)


@router.get("/projects/{project_id}/flows/{name}")
async def show_flow(request: RequestContext, project_id: PathId, name: str, stage: StageName = None) -> Response:
    return await render_flow_page(request, project_id, name, stage=stage)


async def render_flow_page(
    request: RequestContext, project_id: int, flow_name: str, status_code: int = 200, **variables: Any
) -> Response:
    """Render the page of the flow `flow_name`, with the additional template `variables`."""
    project = request.require_read_access(project_id)
    async with request.console.db.begin() as conn:
        definitions = await get_flow_definitions(conn, project_id)
    if flow_name not in definitions:
        raise HTTPException(404, NOT_FOUND_MESSAGE)
    flow = build_flow_view(flow_name, definitions[flow_name])
    return request.render_template("flow.html", status_code, flow=flow, project=project, **variables)


@router.get("/projects/{project_id}/{issuable_type}/{iid}")
async def show_issuable(
    request: RequestContext, project_id: PathId, issuable_type: Literal["merge_requests", "issues"], iid: PathId
) -> Response:
    request.require_read_access(project_id)
    reference = IssuableReference("#" if issuable_type == "issues" else "!", iid)
    async with request.console.db.begin() as conn:
        issuable = await views.get_issuable_view(conn, project_id, reference, request.now)
    return request.render_template("issuable.html", issuable=issuable)


@router.get("/jobs/{job_id}")
async def show_job(
    request: RequestContext,
    job_id: PathId,
    stage: StageName = None,
    before: OptionalQueryId = None,
    after: OptionalQueryId = None,
) -> Response:
    return await render_job_page(request, job_id, stage=stage, before=before, after=after)


async def render_job_page(
    request: RequestContext,
    job_id: int,
    status_code: int = 200,
    *,
    stage: str | None = None,
    before: int | None = None,
    after: int | None = None,
    **variables: Any,
) -> Response:
    """Render the job's page. `stage`, `before` and `after` select the page of its transcript."""
    await require_job_project_id(request, job_id)
    async with request.console.db.begin() as conn:
        job = await views.get_job_view(conn, job_id, request.now)
    # When `console.js` refreshes the page, it keeps the transcript and fetches new entries separately.
    is_refresh = "x-refresh" in request.http_request.headers
    page = None if is_refresh else await _read_transcript(request, job_id, stage=stage, before=before, after=after)
    return request.render_template(
        "job.html", status_code, job=job, page=page, stage=stage, before=before, after=after, **variables
    )


@router.get("/jobs/{job_id}/entries")
async def show_new_entries(
    request: RequestContext, job_id: PathId, after: OptionalQueryId = 0, stage: StageName = None, step: str = ""
) -> Response:
    """Return an HTML fragment with the entries that follow the entry `after`, whose step is `step`."""
    await require_job_project_id(request, job_id)
    page = await _read_transcript(request, job_id, stage=stage, after=after or 0)
    return request.render_template("entries.html", job_id=job_id, page=page, step=step)


@router.get("/jobs/{job_id}/entries/{entry_id}")
async def show_entry_text(request: RequestContext, job_id: PathId, entry_id: PathId) -> Response:
    """Return the untruncated text of one transcript entry."""
    await require_job_project_id(request, job_id)
    page = await _read_transcript(request, job_id, after=entry_id - 1, before=entry_id + 1, max_text_length=None)
    if not page["entries"]:
        raise HTTPException(404, NOT_FOUND_MESSAGE)
    return PlainTextResponse(page["entries"][0]["text"])


async def require_job_project_id(request: RequestContext, job_id: int) -> int:
    """Return the id of the job's project. The response is a 404 if the job is missing or the user may not read it."""
    async with request.console.db.begin() as conn:
        project_id = await get_job_project_id(conn, job_id)
    request.require_read_access(project_id)
    return project_id


async def _read_transcript(
    request: RequestContext,
    job_id: int,
    *,
    stage: str | None = None,
    before: int | None = None,
    after: int | None = None,
    max_text_length: int | None = _MAX_ENTRY_TEXT_LENGTH,
) -> TranscriptPage:
    async with request.console.db.begin() as conn:
        return await views.get_transcript_page(
            conn, job_id, stage=stage, before=before, after=after, max_text_length=max_text_length
        )
