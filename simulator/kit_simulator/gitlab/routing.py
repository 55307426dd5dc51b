"""The route registry and the request context.

Routes match the percent-encoded path, so `group%2Fproject` is one segment. A handler returns a `Response`, a value to
send as JSON (with status 201 for POST), or None for status 204.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response

from kit_simulator.gitlab.encoding import Json, encode_json
from kit_simulator.gitlab.errors import build_forbidden_error, build_not_found_error, build_unauthorized_error
from kit_simulator.gitlab.model import Group, Issuable, Issue, MergeRequest, Namespace, Project
from kit_simulator.gitlab.parameters import Parameters
from kit_simulator.gitlab.state import GitLabState
from kit_simulator.gitlab.users import Token, User

type Handler = Callable[[RequestContext], Any]

MAX_PAGE_SIZE = 100
MAX_TOTAL_COUNT = 10_000
_PROJECT_PATH = "/projects/:project"
_PATH_PREFIXES = frozendict(
    {
        "PROJECT": _PROJECT_PATH,
        "MR": _PROJECT_PATH + "/(?P<kind>merge_requests)/#iid",
        "ISSUE": _PROJECT_PATH + "/(?P<kind>issues)/#iid",
        "ISSUABLE": _PROJECT_PATH + "/(?P<kind>merge_requests|issues)/#iid",
        "NAMESPACE": f"(?:{_PROJECT_PATH}|/groups/:group)",
    }
)


@dataclass(frozen=True)
class Route:
    pattern: re.Pattern[str]
    handler: Handler
    # Whether a read needs a token even in a public project.
    requires_authentication: bool = False
    # The access level that the user needs in the project or group of the path.
    min_access_level: int = 0
    # Whether the handler reads the repository, which a guest of a private project cannot.
    reads_code: bool = False
    # Whether the handler runs under the project's lock.
    holds_lock: bool = True
    # Whether the route accepts writes to an archived project.
    allows_archived: bool = False
    # Whether the handler authenticates and authorizes the request itself.
    skips_api_authentication: bool = False


ROUTES: dict[str, list[Route]] = {}


def register_route(methods: str, pattern: str, **options: Any) -> Callable[[Handler], Handler]:
    """Return a decorator that registers a handler for the space-separated `methods`.

    `pattern` is a regular expression in which `:name` captures a path segment and `#name` an integer. `options` are
    fields of `Route`.
    """
    pattern = re.sub(r"/:(\w+)", r"/(?P<\1>[^/]+)", pattern)
    pattern = re.sub(r"/#(\w+)", r"/(?P<\1>[0-9]{1,18})", pattern)
    options = {"skips_api_authentication": True, **options}

    def register(handler: Handler) -> Handler:
        for method in methods.split():
            ROUTES.setdefault(method, []).append(Route(re.compile(pattern + "/?"), handler, **options))
        return handler

    return register


def register_api_route(methods: str, path: str, **options: Any) -> Callable[[Handler], Handler]:
    """Register a handler under `/api/v4`. A leading uppercase word in `path` is expanded by `_PATH_PREFIXES`."""
    pattern = re.sub(r"^[A-Z]+", lambda match: _PATH_PREFIXES[match[0]], path)
    return register_route(methods, f"/api/v4{pattern}", skips_api_authentication=False, **options)


def build_json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(value), status, headers, "application/json")


def is_numeric_id(key: str) -> bool:
    return len(key) <= 18 and key.isdecimal()


def require_found[T](value: T | None, resource_name: str = "") -> T:
    """Return `value`, or raise a 404 `Refusal` for `resource_name` if it is None."""
    if value is None:
        raise build_not_found_error(resource_name)
    return value


class RequestContext(Parameters):
    """One request: its parameters, its user and the records that its path names.

    `viewer` is None for an anonymous request, whereas `user` raises a 401 `Refusal`. The record properties raise a
    `Refusal` if the record is missing or hidden from `viewer`.
    """

    def __init__(self, instance: GitLabState, request: Request, path: str, body: bytes, token: Token | None):
        super().__init__({})
        self.instance = instance
        self.request = request
        self.path = path
        self.body = body
        self.token = token
        self.viewer = token.user if token else None
        self.path_parameters: dict[str, str] = {}

    @property
    def user(self) -> User:
        if self.viewer is None:
            raise build_unauthorized_error()
        return self.viewer

    def get_path_id(self, name: str) -> int:
        return int(self.path_parameters[name])

    def find_project(self, key: str) -> Project:
        project = self.instance.projects.get(int(key)) if is_numeric_id(key) else self.instance.paths.get(key.lower())
        if not isinstance(project, Project) or not project.is_visible_to(self.viewer):
            raise build_not_found_error("Project")
        return project

    def find_group(self, key: str) -> Group:
        group = self.instance.groups.get(int(key)) if is_numeric_id(key) else self.instance.paths.get(key.lower())
        if not isinstance(group, Group) or not group.is_visible_to(self.viewer):
            raise build_not_found_error("Group")
        return group

    @cached_property
    def project(self) -> Project:
        return self.find_project(self.path_parameters["project"])

    @property
    def namespace(self) -> Namespace:
        return self.project if "project" in self.path_parameters else self.find_group(self.path_parameters["group"])

    @property
    def mr(self) -> MergeRequest:
        mr = require_found(self.project.merge_requests.get(self.get_path_id("iid")))
        if not mr.is_visible_to(self.viewer):
            raise build_forbidden_error()
        return mr

    @property
    def issue(self) -> Issue:
        issue = self.project.issues.get(self.get_path_id("iid"))
        is_visible = issue and issue.is_visible_to(self.viewer) and self.project.options["issues_enabled"]
        return require_found(issue if is_visible else None)

    @property
    def issuable(self) -> Issuable:
        return self.mr if self.path_parameters["kind"] == "merge_requests" else self.issue

    def require_admin(self) -> None:
        if not self.user.admin:
            raise build_forbidden_error()

    def paginate[T](
        self,
        rows: Sequence[T],
        serialize: Callable[[T], Json],
        *,
        is_visible: Callable[[T], bool] = lambda _: True,
        default_page_size: int = 20,
        max_page_size: int = MAX_PAGE_SIZE,
        includes_total: bool = True,
    ) -> Response:
        """Respond with the requested page of `rows` and GitLab's pagination headers.

        As in GitLab, `is_visible` filters after pagination, so a page can be shorter than the page size.
        """
        page_number = max(self.get_integer("page") or 1, 1)
        requested_size = self.get_integer("per_page") or 0
        page_size = min(requested_size, max_page_size) if requested_size > 0 else default_page_size
        last_page = max(math.ceil(len(rows) / page_size), 1)
        linked_pages = {
            "prev": page_number - 1 if 1 < page_number <= last_page else None,
            "next": page_number + 1 if page_number < last_page else None,
            "first": 1,
        }
        headers = {"X-Page": str(page_number), "X-Per-Page": str(page_size)}
        headers |= {"X-Next-Page": str(linked_pages["next"] or ""), "X-Prev-Page": str(linked_pages["prev"] or "")}
        if includes_total and len(rows) <= MAX_TOTAL_COUNT:
            linked_pages["last"] = last_page
            headers |= {"X-Total": str(len(rows)), "X-Total-Pages": str(last_page)}
        query = [pair for pair in self.request.query_params.multi_items() if pair[0] not in ("page", "per_page")]
        links = []
        for relation, page in linked_pages.items():
            if page:
                page_query = urlencode([*query, ("page", page), ("per_page", page_size)])
                links.append(f'<{self.instance.url}{self.path}?{page_query}>; rel="{relation}"')
        headers["Link"] = ", ".join(links)
        page_rows = rows[(page_number - 1) * page_size : page_number * page_size]
        return build_json_response([serialize(row) for row in page_rows if is_visible(row)], headers=headers)
