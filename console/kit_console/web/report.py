"""Renders a job, merge request, issue or work item as one HTML file with full transcripts, and no script or request."""

import base64
import hashlib
from collections.abc import AsyncIterator
from datetime import datetime

from markupsafe import Markup

from kit_console.web.rendering import STATIC_DIRECTORY, create_template_environment
from kit_console.web.urls import AnchorUrlBuilder
from kit_core import views
from kit_core.domain.references import IssuableReference
from kit_core.errors import KitError
from kit_core.store.db import Database
from kit_core.views import ResolvedReference
from kit_core.views.types import IssuableView, JobDetailView, TranscriptEntryView, WorkItemTreeView

_MAX_JOB_COUNT = 1000  # per merge request or issue


async def render_html_report(db: Database, reference: ResolvedReference, now: datetime) -> AsyncIterator[str]:
    """Yield the report on `reference` in chunks, so that only one page of a transcript is in memory at a time.

    Raises KitError if `reference` is a project or the installation, or if nothing is recorded about it.
    """
    work_item, issuables = await _load_views(db, reference, now)

    async def load_job(job_id: int) -> JobDetailView:
        async with db.begin() as conn:
            return await views.get_job_view(conn, job_id, now)

    async def iter_transcript(job_id: int) -> AsyncIterator[TranscriptEntryView]:
        last_entry_id, has_more = 0, True
        while has_more:
            async with db.begin() as conn:
                page = await views.get_transcript_page(conn, job_id, after=last_entry_id)
            last_entry_id, has_more = page["last"], page["more"]
            for entry in page["entries"]:
                yield entry

    stylesheet = (STATIC_DIRECTORY / "console.css").read_text(encoding="utf-8")
    template = create_template_environment(AnchorUrlBuilder()).get_template("report.html")
    chunks = template.generate_async(
        reference=reference,
        work_item=work_item,
        issuables=issuables,
        load_job=load_job,
        iter_transcript=iter_transcript,
        now=now,
        stylesheet=Markup(stylesheet),
        stylesheet_digest=base64.b64encode(hashlib.sha256(stylesheet.encode()).digest()).decode(),
    )
    async for chunk in chunks:
        yield chunk


async def _load_views(
    db: Database, reference: ResolvedReference, now: datetime
) -> tuple[WorkItemTreeView | None, list[IssuableView]]:
    """Return the work item that `reference` names, if any, and the merge requests or the issue to report on."""
    project_id = reference.project_id
    if project_id is None or reference.kind == "project":
        raise KitError("A report is of a job, a merge request, an issue or a spec, such as group/project!12")
    async with db.begin() as conn:
        if reference.work_item_id:
            work_item = await views.get_work_item_tree_view(conn, project_id, reference.work_item_id, now)
            return work_item, [
                await views.get_issuable_view(conn, project_id, merge_request, now, limit=_MAX_JOB_COUNT)
                for merge_request in filter(None, map(IssuableReference.from_lane, work_item["lanes"]))
            ]
        if reference.issuable is None:
            return None, []
        issuable = await views.get_issuable_view(conn, project_id, reference.issuable, now, limit=_MAX_JOB_COUNT)
    if not (issuable["merge_request"] or issuable["jobs"] or issuable["events"]):
        raise views.RecordNotFoundError(f"Nothing is recorded about {reference}")
    return None, [issuable]
