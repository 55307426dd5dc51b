"""The console's shared state, and the authentication and authorization of each request.

Every page and form depends on `RequestContext`, which requires a session and, for a POST request, its CSRF token.
"""

import hmac
import secrets
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, HTTPException, Request
from jinja2 import Environment
from starlette.responses import HTMLResponse, RedirectResponse

from kit_console.web.cookies import EncryptedCookies
from kit_console.web.oauth import GitLabOAuthClient, ProjectPermissions, TokenRejectedError
from kit_console.web.urls import UrlBuilder
from kit_core.clock import Clock
from kit_core.store.db import Database, sanitize_for_postgres
from kit_core.views.insights import InsightData, InsightGrouping
from kit_core.views.projects import list_project_views
from kit_core.views.types import ProjectView

SESSION_COOKIE_NAME = "session"
NOT_FOUND_MESSAGE = "This page does not exist, or it belongs to a project that you cannot see."
_OPERATOR_USERNAME = "operator"  # recorded for any user of the operator token
_OPERATOR_SESSION_SECONDS = 30 * 86_400
_MAX_FORM_BYTES = 3_000_000
_MAX_FORM_FIELD_COUNT = 20

type Session = dict[str, Any]  # `username`, `csrf` and, after an OAuth sign-in, the access `token`


class SignInRequiredError(Exception):
    """The request has no valid session."""


class CachedInsights(NamedTuple):
    expiry_time: float  # of `time.monotonic`
    data: InsightData


@dataclass
class ConsoleContext:
    """The dependencies that all requests share."""

    db: Database
    clock: Clock
    urls: UrlBuilder
    cookies: EncryptedCookies
    templates: Environment
    oauth_client: GitLabOAuthClient | None
    operator_token: str | None  # used only if there is no `oauth_client`
    insights_cache: dict[tuple[InsightGrouping, int], CachedInsights] = field(default_factory=dict)

    def render_template(self, template_name: str, status_code: int = 200, **variables: Any) -> HTMLResponse:
        return HTMLResponse(self.templates.get_template(template_name).render(variables), status_code)

    def redirect_to_path(self, path: str) -> RedirectResponse:
        """Redirect to `path` if it is within the console, and otherwise to the home page."""
        home_path = f"{self.urls.base_path}/"
        # A browser interprets `//host` and `/\host` as another origin.
        is_local = path.startswith(home_path) and path.isprintable() and path[1:2] not in ("/", "\\")
        return RedirectResponse(path if is_local else home_path, 303)


def get_console_context(request: Request) -> ConsoleContext:
    console: ConsoleContext = request.app.state.console
    return console


def get_request_path(request: Request) -> str:
    """Return the path and query that the browser requested, without the operator token.

    The result includes the console's path prefix, whether or not a proxy has stripped that.
    """
    base_path = get_console_context(request).urls.base_path
    url = request.url.remove_query_params("token")
    path = url.path if url.path.startswith(f"{base_path}/") else base_path + url.path
    return f"{path}?{url.query}" if url.query else path


def is_equal_constant_time(actual: object, expected: str) -> bool:
    return isinstance(actual, str) and hmac.compare_digest(actual.encode(errors="replace"), expected.encode())


@dataclass
class AuthenticatedRequest:
    console: ConsoleContext
    http_request: Request
    session: Session
    permissions: ProjectPermissions | None  # None for the operator, who has every permission
    projects: list[ProjectView]  # those that the user may read
    now: datetime
    form: dict[str, str]  # empty unless the method is POST

    @property
    def username(self) -> str:
        return str(self.session["username"])

    @property
    def visible_project_ids(self) -> frozenset[int] | None:
        return self.permissions.readable_project_ids if self.permissions else None

    def require_read_access(self, project_id: int) -> ProjectView:
        """Return the project, or raise a 404 that is identical for a forbidden project and a nonexistent one."""
        for project in self.projects:
            if project["id"] == project_id:
                return project
        raise HTTPException(404, NOT_FOUND_MESSAGE)

    def get_project_filter(self, project_id: int | None) -> frozenset[int] | None:
        """Return the filter for a view of `project_id`, or of every readable project if that is None."""
        if project_id is None:
            return self.visible_project_ids
        self.require_read_access(project_id)
        return frozenset([project_id])

    def has_control_access(self, project_id: int | None) -> bool:
        """Return whether the user may control the jobs of `project_id`, or of the installation if that is None."""
        return self.permissions is None or project_id in self.permissions.controllable_project_ids

    def require_control_access(self, project_id: int | None) -> None:
        if project_id is not None:
            self.require_read_access(project_id)
        if not self.has_control_access(project_id):
            raise HTTPException(403, "This action requires Developer access to the project in GitLab.")

    def render_template(self, template_name: str, status_code: int = 200, **variables: Any) -> HTMLResponse:
        defaults = {"request": self, "now": self.now, "current_path": get_request_path(self.http_request)}
        return self.console.render_template(template_name, status_code, **(defaults | variables))


async def _authenticate_request(request: Request) -> AuthenticatedRequest:
    console = get_console_context(request)
    is_post = request.method == "POST"
    session = _require_session(console, request)
    form = await _read_form(request, session) if is_post else {}
    async with console.db.begin() as conn:
        projects = await list_project_views(conn)
    permissions = None
    if console.oauth_client:
        project_ids = sorted(project["id"] for project in projects)
        try:
            permissions = await console.oauth_client.get_permissions(
                session["token"], project_ids, should_refresh=is_post
            )
        except TokenRejectedError:
            raise SignInRequiredError from None
        projects = [project for project in projects if project["id"] in permissions.readable_project_ids]
    return AuthenticatedRequest(console, request, session, permissions, projects, console.clock(), form)


def _require_session(console: ConsoleContext, request: Request) -> Session:
    """Return the session in the cookie, or a new one if the query has the operator token.

    Raises SignInRequiredError if there is neither.
    """
    session = console.cookies.get_cookie(request, SESSION_COOKIE_NAME)
    uses_oauth = console.oauth_client is not None
    if session and ("token" in session) == uses_oauth:
        return session
    query_token = request.query_params.get("token")
    if not (console.operator_token and is_equal_constant_time(query_token, console.operator_token)):
        raise SignInRequiredError
    session = {"username": _OPERATOR_USERNAME, "csrf": secrets.token_urlsafe()}
    request.state.new_session = (session, _OPERATOR_SESSION_SECONDS)  # the middleware sets the cookie
    return session


async def _read_form(request: Request, session: Session) -> dict[str, str]:
    """Return the fields of the posted form, after checking its size and its CSRF token."""
    content_length = request.headers.get("content-length", "")
    if not content_length.isdecimal() or int(content_length) > _MAX_FORM_BYTES:
        raise HTTPException(413, f"A form requires a Content-Length header of at most {_MAX_FORM_BYTES:,} bytes.")
    form = await request.form(max_files=0, max_fields=_MAX_FORM_FIELD_COUNT, max_part_size=_MAX_FORM_BYTES)
    if not is_equal_constant_time(form.get("csrf"), session["csrf"]):
        raise HTTPException(403, "This form is from another session. Go back, reload the page and try again.")
    return {name: sanitize_for_postgres(str(value)) for name, value in form.items()}


RequestContext = Annotated[AuthenticatedRequest, Depends(_authenticate_request)]
