"""Builds the URLs of the console's pages, and the corresponding anchors within an offline report."""

from typing import override
from urllib.parse import quote, urlencode, urlsplit

from kit_core.domain.references import IssuableReference
from kit_core.views import ResolvedReference


class UrlBuilder:
    """Builds absolute paths under the path prefix of `console_url`."""

    is_offline = False

    def __init__(self, console_url: str = "") -> None:
        self.base_path = urlsplit(console_url).path

    def build_page_url(self, path: str = "", **query: object) -> str:
        """Return the URL of `path`, with the `query` parameters that are not None."""
        query_string = urlencode({name: value for name, value in query.items() if value is not None})
        url = f"{self.base_path}/{path}"
        return f"{url}?{query_string}" if query_string else url

    def build_job_url(self, job_id: int, **query: object) -> str:
        return self.build_page_url(f"jobs/{job_id}", **query)

    def build_project_url(self, project_id: int) -> str:
        return self.build_page_url(f"projects/{project_id}")

    def build_issuable_url(self, project_id: int, lane: str | None) -> str:
        """Return the URL of the merge request or issue of `lane`, or of the project if `lane` has neither."""
        issuable = IssuableReference.from_lane(lane or "")
        if issuable is None:
            return self.build_project_url(project_id)
        issuable_type = "merge_requests" if issuable.is_merge_request else "issues"
        return self.build_page_url(f"projects/{project_id}/{issuable_type}/{issuable.iid}")

    def build_work_item_url(self, project_id: int, work_item_id: str) -> str:
        return self.build_page_url(f"projects/{project_id}/specs/{quote(work_item_id, safe='')}")

    def build_flow_url(self, project_id: int, flow_name: str, **query: object) -> str:
        return self.build_page_url(f"projects/{project_id}/flows/{quote(flow_name, safe='')}", **query)

    def build_reference_url(self, reference: ResolvedReference) -> str:
        if reference.project_id is None:
            return self.build_page_url()
        if reference.job_id is not None:
            return self.build_job_url(reference.job_id)
        if reference.work_item_id:
            return self.build_work_item_url(reference.project_id, reference.work_item_id)
        return self.build_issuable_url(reference.project_id, reference.lane)


class AnchorUrlBuilder(UrlBuilder):
    """Builds fragment links within a report. Of the query parameters, only `stage` is kept."""

    is_offline = True

    @override
    def build_page_url(self, path: str = "", **query: object) -> str:
        stage = query.get("stage")
        return f"#{path}/{stage}" if stage else f"#{path}"
