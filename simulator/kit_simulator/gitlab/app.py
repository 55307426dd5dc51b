"""The ASGI application: fault injection, parameter parsing, authentication and dispatch.

Handlers block, so they run in a thread pool and never on the event loop.
"""

import asyncio
import base64
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, unquote

import orjson
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kit_simulator.gitlab import api, git_http, oidc, pages  # noqa: F401  (importing them registers their routes)
from kit_simulator.gitlab.actions import merging
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error, build_parameter_error, build_unauthorized_error
from kit_simulator.gitlab.faults import REQUEST_FAULT_KINDS, Fault
from kit_simulator.gitlab.parameters import parse_nested_parameters
from kit_simulator.gitlab.routing import ROUTES, RequestContext, Route, build_json_response
from kit_simulator.gitlab.state import GitLabState
from kit_simulator.gitlab.users import Token

MAX_BODY_BYTES = 512 * 1024 * 1024
MAX_LOGGED_REQUEST_COUNT = 500_000
GIT_ENDPOINTS = ("/info/refs", "/git-upload-pack", "/git-receive-pack")


@dataclass(slots=True)
class LoggedRequest:
    method: str
    path: str
    username: str | None
    # The handler's status, even if the response was then lost. 0 if the client disconnected before the handler ran.
    status: int
    query: str = ""
    fault: str | None = None
    params: Json = field(default_factory=dict, repr=False)


class Application:
    def __init__(self, instance: GitLabState, sub_path: str):
        self.instance = instance
        self.sub_path = sub_path
        self.requests: list[LoggedRequest] = []
        self.git_requests: list[LoggedRequest] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        path = scope["raw_path"].decode("latin-1")
        response: Response | None
        if not f"{path}/".startswith(f"{self.sub_path}/"):
            response = build_json_response({"error": "404 Not Found"}, 404)
        elif int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            response = build_json_response({"message": "413 Request Entity Too Large"}, 413)
        else:
            try:
                body = await request.body()
            except ClientDisconnect:
                return
            token = self.instance.tokens.get(_extract_token(request) or "")
            response = await self._handle_request(
                RequestContext(self.instance, request, path.removeprefix(self.sub_path), body, token)
            )
        if response:
            await response(scope, receive, send)
        else:
            # ASGI has no message that drops a connection, so this aborts uvicorn's transport directly.
            send.__self__.transport.abort()  # type: ignore[attr-defined]
            await receive()

    async def _handle_request(self, context: RequestContext) -> Response | None:
        """Apply rate limits and faults, run the handler and log the request. Return None to drop the connection."""
        request = context.request
        log = self._select_log(context.path)
        fault = self.instance.faults.select_fault(REQUEST_FAULT_KINDS, context.path, request.method, context.viewer)
        response = None
        rate_limit_headers = (
            self.instance.count_api_request(context.viewer) if context.viewer and log is self.requests else {}
        )
        if "Retry-After" in rate_limit_headers:
            response = _build_fault_response(Fault("fail", status=429))
        elif fault and fault.kind == "fail":
            response = _build_fault_response(fault)
        elif not fault or fault.kind != "hang" or await self._delay_request(fault, request):
            try:
                if fault and fault.action:
                    await run_in_threadpool(fault.action)
                context.values = await _parse_parameters(request, context.body)
                response = await run_in_threadpool(_dispatch_request, context)
            except Refusal as refusal:
                response = build_json_response(refusal.body, refusal.status, refusal.headers)
        if response:
            response.headers.update(rate_limit_headers)
        username = context.viewer.username if context.viewer else None
        status = response.status_code if response else 0
        query = request.scope["query_string"].decode("latin-1")
        log.append(
            LoggedRequest(
                request.method, context.path, username, status, query, fault.kind if fault else None, context.values
            )
        )
        del log[:-MAX_LOGGED_REQUEST_COUNT]
        if fault and fault.kind == "lose_reply":
            await self._delay_request(fault, request)
            return _build_fault_response(fault) if fault.status else None
        return response

    def _select_log(self, path: str) -> list[LoggedRequest]:
        """Return the request log for `path`. Page requests are not logged, so they get a temporary list."""
        if path.startswith("/api/"):
            return self.requests
        return self.git_requests if path.endswith(GIT_ENDPOINTS) else []

    async def _delay_request(self, fault: Fault, request: Request) -> bool:
        """Wait for the delay of `fault`. Return False if the client disconnects or the server stops first."""
        started_at = time.monotonic()
        while fault.is_delaying(started_at):
            if self.instance.background.stop_event.is_set() or await request.is_disconnected():
                return False
            await asyncio.sleep(0.01)
        return True


def _build_fault_response(fault: Fault) -> Response:
    status = HTTPStatus(fault.status or 500)
    retry_after = 1 if fault.retry_after is None and status == 429 else fault.retry_after
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    if fault.message is None and status in (429, 502, 503, 504):
        # The proxies and middleware in front of GitLab's API send these statuses, with a body that is not JSON.
        return Response("Retry later\n" if status == 429 else status.phrase, status, headers, "text/plain")
    return build_json_response({"message": fault.message or f"{status.value} {status.phrase}"}, status, headers)


def _extract_token(request: Request) -> str | None:
    """Return the access token of `request`. Basic authentication applies only to the git endpoints."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic" and request.scope["path"].endswith(GIT_ENDPOINTS):
        with suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2]
    query = request.query_params
    bearer = value if scheme.lower() == "bearer" else None
    return request.headers.get("private-token") or bearer or query.get("private_token") or query.get("access_token")


async def _parse_parameters(request: Request, body: bytes) -> Json:
    pairs: list[tuple[str, Any]] = list(request.query_params.multi_items())
    content_type = request.headers.get("content-type", "").lower()
    try:
        if body and "json" in content_type:
            document = orjson.loads(body)
            return parse_nested_parameters(pairs) | (document if isinstance(document, dict) else {})
        if "x-www-form-urlencoded" in content_type:
            pairs += parse_qsl(body.decode(), keep_blank_values=True)
        elif "multipart/form-data" in content_type:
            async with request.form(max_part_size=MAX_BODY_BYTES) as form:
                for name, value in form.multi_items():
                    pairs.append((name, (await value.read()).decode() if isinstance(value, UploadFile) else value))
    except ValueError, HTTPException, MultiPartException:
        raise build_parameter_error("The request's body does not match its content type") from None
    return parse_nested_parameters(pairs)


def _match_route(method: str, path: str) -> tuple[Route, dict[str, str]]:
    """Return the first matching route and its decoded path parameters, or raise a 404 `Refusal`."""
    for route in ROUTES.get(method, []):
        if match := route.pattern.fullmatch(path):
            return route, {name: unquote(value) for name, value in match.groupdict().items() if value is not None}
    raise Refusal(404, "404 Not Found", key="error")


def _dispatch_request(context: RequestContext) -> Response:
    method = "GET" if context.request.method == "HEAD" else context.request.method
    route, context.path_parameters = _match_route(method, context.path)
    if not route.skips_api_authentication:
        _authenticate_request(context, is_write=method != "GET")
        _authorize_request(context, route, is_write=method != "GET")
    project = (
        context.project
        if "project" in context.path_parameters and not route.skips_api_authentication and route.holds_lock
        else None
    )
    with project.lock if project else nullcontext():
        result = route.handler(context)
        if project and method != "GET":
            merging.run_auto_merges(project)
        if result is None:
            return Response(status_code=204)
        return result if isinstance(result, Response) else build_json_response(result, 201 if method == "POST" else 200)


def _authenticate_request(context: RequestContext, *, is_write: bool) -> None:
    token = context.token
    if token is None:
        if is_write or _extract_token(context.request):
            raise build_unauthorized_error()
    elif token.revoked:
        raise _build_token_error(401, "invalid_token", "Token was revoked. You have to re-authorize from the user.")
    elif token.expires_at <= context.instance.get_time():
        raise _build_token_error(
            401, "invalid_token", "Token is expired. You can either do re-authorization or token refresh."
        )
    elif not _has_required_scope(token, context.path, is_write):
        raise _build_token_error(
            403, "insufficient_scope", "The request requires higher privileges than the token has."
        )
    elif token.user.blocked:
        raise build_forbidden_error("Your account has been blocked.")


def _has_required_scope(token: Token, path: str, is_write: bool) -> bool:
    if "api" in token.scopes or path.endswith("/personal_access_tokens/self"):
        return True
    return not is_write and (
        "read_api" in token.scopes or ("read_user" in token.scopes and path.startswith("/api/v4/user"))
    )


def _build_token_error(status: int, error: str, description: str) -> Refusal:
    refusal = Refusal(status, error, key="error")
    refusal.body["error_description"] = description
    return refusal


def _authorize_request(context: RequestContext, route: Route, *, is_write: bool) -> None:
    if "project" in context.path_parameters:
        project = context.project
        if (
            is_write
            and project.path.lower() != (key := context.path_parameters["project"].lower())
            and not key.isdecimal()
        ):
            raise Refusal(405, "Non GET methods are not allowed for moved projects")
        if route.reads_code and not project.can_read_code(context.viewer):
            raise build_forbidden_error()
        if is_write and project.archived and not route.allows_archived:
            raise build_forbidden_error()
    if route.requires_authentication and context.viewer is None:
        raise build_unauthorized_error()
    if route.min_access_level and context.namespace.get_access_level(context.user) < route.min_access_level:
        raise build_forbidden_error()
