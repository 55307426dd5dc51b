"""Creates the console's FastAPI application: routes, security headers and error pages."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

import structlog
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, PlainTextResponse, Response

from kit_console.web import forms, pages, sign_in
from kit_console.web.context import (
    NOT_FOUND_MESSAGE,
    SESSION_COOKIE_NAME,
    ConsoleContext,
    SignInRequiredError,
    get_console_context,
)
from kit_console.web.cookies import EncryptedCookies
from kit_console.web.oauth import GitLabOAuthClient, GitLabUnavailableError
from kit_console.web.rendering import STATIC_DIRECTORY, create_template_environment
from kit_console.web.settings import ConsoleSettings
from kit_console.web.sign_in import OAUTH_CALLBACK_PATH, handle_unauthenticated_request
from kit_console.web.urls import UrlBuilder
from kit_core.clock import Clock
from kit_core.errors import KitError, TransientError
from kit_core.store.db import Database
from kit_core.views import RecordNotFoundError

log = structlog.get_logger()

# The policy forbids frames, and every script, style and image that the console does not serve itself.
_DEFAULT_HEADERS = frozendict(
    {
        "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cache-Control": "no-store",
    }
)


def create_console_app(
    db: Database, settings: ConsoleSettings, clock: Clock, console_url: str, operator_token: str | None
) -> FastAPI:
    """Create the application that users reach at `console_url`.

    Users sign in with GitLab if `settings` has an OAuth application, and otherwise with `operator_token`.
    """
    oauth_client = GitLabOAuthClient(settings, console_url + OAUTH_CALLBACK_PATH) if settings.oauth_client_id else None
    # Without OAuth the cookie key is random, so sessions expire with `operator_token` when the process exits.
    session_secret = settings.session_secret.get_secret_value() if oauth_client and settings.session_secret else None
    urls = UrlBuilder(console_url)
    console = ConsoleContext(
        db=db,
        clock=clock,
        urls=urls,
        cookies=EncryptedCookies(session_secret, console_url),
        templates=create_template_environment(urls),
        oauth_client=oauth_client,
        operator_token=None if oauth_client else operator_token,
    )
    app = FastAPI(openapi_url=None)
    app.state.console = console
    static_files = {path.name: path for path in STATIC_DIRECTORY.iterdir()}

    @app.middleware("http")
    async def handle_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        request.scope["root_path"] = urls.base_path  # routes then match whether or not a proxy strips the prefix
        try:
            response = await call_next(request)
        except Exception as error:
            response = await _render_error_page(request, error)
        for name, value in _DEFAULT_HEADERS.items():
            response.headers.setdefault(name, value)
        if new_session := getattr(request.state, "new_session", None):
            console.cookies.set_cookie(response, SESSION_COOKIE_NAME, *new_session)
        return response

    @app.get("/healthz")
    async def get_health() -> Response:
        return PlainTextResponse("ok")

    @app.get("/static/{name}")
    async def get_static_file(name: str) -> Response:
        if name not in static_files:
            raise HTTPException(404)
        return FileResponse(static_files[name], headers={"Cache-Control": "max-age=31536000, immutable"})

    for module in (sign_in, forms, pages):
        app.include_router(module.router)
    app.add_exception_handler(SignInRequiredError, handle_unauthenticated_request)
    for error_type in (HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _render_error_page)
    return app


async def _render_error_page(request: Request, error: Exception) -> Response:
    match error:
        case RecordNotFoundError() | HTTPException(status_code=404):
            status_code, message = 404, NOT_FOUND_MESSAGE
        case HTTPException():
            status_code, message = error.status_code, error.detail
        case RequestValidationError():
            first_error = error.errors()[0]
            location, parameter_name = first_error["loc"][:2]
            if location == "path":
                status_code, message = 404, NOT_FOUND_MESSAGE
            else:
                status_code, message = 400, f"{parameter_name}: {first_error['msg']}"
        case GitLabUnavailableError():
            status_code, message = 503, str(error)
        case TransientError():
            # Postgres is the only other service in use. Its errors name hosts and users, and the client may not be
            # authenticated.
            log.warning("Database unavailable for a console request", error=str(error))
            status_code, message = 503, "Postgres is unavailable or not migrated. See the console's log for the cause."
        case KitError():
            status_code, message = 400, str(error)
        case _:
            log.error("Console request failed", path=request.url.path, exc_info=error)
            status_code, message = 500, "See the console's log for the cause."
    return get_console_context(request).render_template(
        "message.html", status_code, title=HTTPStatus(status_code).phrase, text=message, should_link_home=True
    )
