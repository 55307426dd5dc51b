"""Resolves a reference or a URL from a user to a project, merge request, issue, work item or job."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self
from urllib.parse import unquote, urlsplit

from kit_core.domain.references import IssuableReference
from kit_core.errors import KitError
from kit_core.store.db import Connection, sanitize_for_postgres
from kit_core.text.markdown import truncate_middle
from kit_core.views.documents import list_work_item_views
from kit_core.views.errors import JobNotFoundError, ProjectNotConnectedError, RecordNotFoundError
from kit_core.views.jobs import get_job_project_id
from kit_core.views.projects import list_project_views
from kit_core.views.rows import ProjectFilter
from kit_core.views.types import ProjectView

_MAX_REFERENCE_LENGTH = 2000
_NUMBER = r"[0-9]{1,18}"
_JOB_REFERENCE_PATTERN = re.compile(rf"(?:job )?({_NUMBER})")
_SHORT_REFERENCE_PATTERN = re.compile(
    rf"(?P<project_path>[^!#:]*)(?:(?P<sign>[!#])(?P<iid>{_NUMBER})|:(?P<work_item_id>.+))?"
)
# A path that contains `/-/` is that of a GitLab CI job, not of a job in the console.
_JOB_URL_PATTERN = re.compile(rf"(?!.*/-/).*/jobs/({_NUMBER})(?:/.*)?")
_PROJECT_ID_URL_PATTERN = re.compile(rf".*/projects/({_NUMBER})")
_PAGE_URL_PATTERN = re.compile(
    r"(?P<project_path>.+?)(?:/-)?/"
    rf"(?:(?P<page>merge_requests|issues|work_items)/(?P<iid>{_NUMBER})(?:[/.].*)?|specs/(?P<work_item_id>[^/]+))"
)
_ACCEPTED_FORMS = "a job's id, group/project, group/project!12, group/project#12, group/project:work-item or a URL"


class InvalidReferenceError(KitError):
    """`text` has none of the accepted forms."""

    def __init__(self, text: str) -> None:
        super().__init__(f"Cannot tell what {truncate_middle(text, 200)!r} names: give {_ACCEPTED_FORMS}")


@dataclass(frozen=True, slots=True)
class ResolvedReference:
    kind: Literal["installation", "project", "merge_request", "issue", "spec", "job"] = "installation"
    project_id: int | None = None
    project_path: str = ""
    issuable: IssuableReference | None = None
    job_id: int | None = None
    work_item_id: str | None = None  # `kind` is "spec" for a work item of any kind

    @property
    def lane(self) -> str | None:
        return str(self.issuable) if self.issuable else None

    def __str__(self) -> str:
        if self.job_id is not None:
            return f"job {self.job_id}"
        if self.work_item_id:
            return f"{self.project_path}:{self.work_item_id}"
        return f"{self.project_path}{self.lane or ''}" or "everything"

    @classmethod
    def from_issuable(cls, project_id: int, project_path: str, issuable: IssuableReference) -> Self:
        return cls("merge_request" if issuable.is_merge_request else "issue", project_id, project_path, issuable)


async def resolve_reference(
    conn: Connection, text: str | None, *, visible_project_ids: ProjectFilter = None
) -> ResolvedReference:
    """Resolve `text` among `visible_project_ids`. An empty `text` refers to the installation.

    `!12`, `#12` and a work item's id need no project path if there is only one project.
    Raises RecordNotFoundError if nothing matches, and KitError if `text` is malformed or ambiguous.
    """
    text = sanitize_for_postgres(text or "").strip()
    if not text:
        return ResolvedReference()
    if len(text) > _MAX_REFERENCE_LENGTH:
        raise InvalidReferenceError(text)
    projects = await list_project_views(conn, visible_project_ids)
    if text.lower().startswith(("http://", "https://")):
        return await _resolve_url(conn, text, projects)
    return await _resolve_short_reference(conn, text, projects)


async def _resolve_url(conn: Connection, url: str, projects: Sequence[ProjectView]) -> ResolvedReference:
    """Resolve the `url` of a page of GitLab or of the console."""
    try:
        url_path = unquote(urlsplit(url).path).rstrip("/").removesuffix(".git")
    except ValueError:
        raise InvalidReferenceError(url) from None
    if not url_path:
        return ResolvedReference()
    if match := _JOB_URL_PATTERN.fullmatch(url_path):
        return await _resolve_job(conn, int(match[1]), projects)
    match = _PAGE_URL_PATTERN.fullmatch(url_path)
    if match is None:
        project = _get_project_by_url_path(url_path.partition("/-/")[0], projects)
        return ResolvedReference("project", project["id"], project["path"])
    project = _get_project_by_url_path(match["project_path"], projects)
    if match["work_item_id"]:
        return await _resolve_work_item(conn, project, match["work_item_id"])
    issuable = IssuableReference("!" if match["page"] == "merge_requests" else "#", int(match["iid"]))
    return ResolvedReference.from_issuable(project["id"], project["path"], issuable)


async def _resolve_short_reference(conn: Connection, text: str, projects: Sequence[ProjectView]) -> ResolvedReference:
    if match := _JOB_REFERENCE_PATTERN.fullmatch(text):
        return await _resolve_job(conn, int(match[1]), projects)
    match = _SHORT_REFERENCE_PATTERN.fullmatch(text)
    if match is None:
        raise InvalidReferenceError(text)
    is_single_name = match["project_path"] == text and "/" not in text
    if is_single_name and not _filter_projects_by_path(text, projects):
        return await _resolve_work_item(conn, _get_project_by_path("", projects, text), text)
    project = _get_project_by_path(match["project_path"], projects, text)
    if match["iid"]:
        issuable = IssuableReference("!" if match["sign"] == "!" else "#", int(match["iid"]))
        return ResolvedReference.from_issuable(project["id"], project["path"], issuable)
    if match["work_item_id"]:
        return await _resolve_work_item(conn, project, match["work_item_id"])
    return ResolvedReference("project", project["id"], project["path"])


async def _resolve_job(conn: Connection, job_id: int, projects: Sequence[ProjectView]) -> ResolvedReference:
    """Resolve `job_id`. A job outside `projects` raises the same error as one that does not exist."""
    project_id = await get_job_project_id(conn, job_id)
    for project in projects:
        if project["id"] == project_id:
            return ResolvedReference("job", project_id, project["path"], job_id=job_id)
    raise JobNotFoundError(job_id)


async def _resolve_work_item(conn: Connection, project: ProjectView, work_item_id: str) -> ResolvedReference:
    if not any(item["id"] == work_item_id for item in await list_work_item_views(conn, project["id"])):
        raise RecordNotFoundError(f"{project['path']} has no work item {work_item_id}. Give {_ACCEPTED_FORMS}")
    return ResolvedReference("spec", project["id"], project["path"], work_item_id=work_item_id)


def _filter_projects_by_path(path: str, projects: Sequence[ProjectView]) -> list[ProjectView]:
    """Return the project whose path is `path`, else those whose path ends with it. Case is ignored."""
    path = path.strip("/").lower()
    if exact_matches := [project for project in projects if project["path"].lower() == path]:
        # A newer project may have taken the path of a deleted one.
        return [max(exact_matches, key=lambda project: project["id"])]
    return [project for project in projects if project["path"].lower().endswith(f"/{path}")]


def _get_project_by_path(path: str, projects: Sequence[ProjectView], reference_text: str) -> ProjectView:
    """Return the one project that matches `path`. An empty `path` matches every project."""
    matches = _filter_projects_by_path(path, projects) if path else projects
    if not matches:
        raise ProjectNotConnectedError(path) if path else RecordNotFoundError("No project is connected")
    if len(matches) > 1:
        raise KitError(
            f"{reference_text} could be in {matches[0]['path']} or {matches[1]['path']}: give the project's whole path"
        )
    return matches[0]


def _get_project_by_url_path(url_path: str, projects: Sequence[ProjectView]) -> ProjectView:
    """Return the project whose path, or whose console page, is the longest suffix of `url_path`.

    Only the suffix is compared because GitLab and the console may be served under a path prefix.
    """
    matches = [project for project in projects if url_path.lower().endswith(f"/{project['path'].lower()}")]
    if not matches and (id_match := _PROJECT_ID_URL_PATTERN.fullmatch(url_path)):
        matches = [project for project in projects if project["id"] == int(id_match[1])]
    if not matches:
        raise ProjectNotConnectedError(url_path.strip("/"))
    return max(matches, key=lambda project: (len(project["path"]), project["id"]))
