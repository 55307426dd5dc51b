"""The HTTP layer of the GitLab adapter: runs python-gitlab in threads, paginates, and maps responses to exceptions.

No request is retried here, because a write whose response was lost may have taken effect. The caller must check
GitLab's state before it repeats one.
"""

import asyncio
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import gitlab
import requests

from kit_core import metrics
from kit_core.errors import KitError, TransientError
from kit_core.gitlab.errors import (
    AuthenticationError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
    RequestRefusedError,
)
from kit_core.settings import GitLabSettings, get_known_secrets
from kit_core.stalls import track_request
from kit_core.text.redaction import redact_secrets

type Json = dict[str, Any]

REQUEST_TIMEOUT_SECONDS = 65.0  # GitLab's own request timeout is 60 seconds.
MAX_REQUESTS_PER_PROJECT = 8
# Threads start on demand. The limit is high enough that the hung requests of many projects leave some for the others.
THREAD_COUNT = 1024
PAGE_SIZE = 100  # GitLab's maximum.
CONCURRENT_PAGE_COUNT = 4
_AUTHENTICATION_RETRY_SECONDS = 60
_MAX_REASON_LENGTH = 500
_PROJECT_PREFIX_PATTERN = re.compile(r"/projects/[^/]+")
# The reasons for which GitLab responds with 403 to every request of an account whose token is valid.
_LOCKED_ACCOUNT_PATTERN = re.compile(r"Your (?:account|password|primary email)|accept the Terms of Service")
# With a valid token, these respond with 401 to a second approval, a forbidden merge and a forbidden reset.
_AMBIGUOUS_401_PATH_SUFFIXES = ("/approve", "/merge", "/reset_approvals")
_ERROR_TYPES_BY_STATUS: Mapping[int, type[RequestRefusedError]] = frozendict(
    {
        400: InvalidRequestError,
        401: PermissionDeniedError,
        403: PermissionDeniedError,
        404: NotFoundError,
        409: ConflictError,
        422: InvalidRequestError,
    }
)


class _ThreadState(threading.local):
    """A python-gitlab client is not thread-safe, so each thread has its own."""

    client: gitlab.Gitlab | None = None
    last_response: requests.Response | None = None  # python-gitlab's exceptions omit the response headers.


class _Page(NamedTuple):
    rows: list[Json]
    next_page: int  # 0 on the last page.
    page_count: int  # 0 for a long list, for which GitLab omits the total.


class Transport:
    """Sends API requests with one token. Paths are relative to `/api/v4`, and parameters that are None are omitted."""

    def __init__(self, settings: GitLabSettings, timeout_seconds: float = REQUEST_TIMEOUT_SECONDS) -> None:
        self.url = settings.gitlab_url.rstrip("/")
        self._token = settings.gitlab_token.get_secret_value().strip()
        if not (self._token.isascii() and self._token.isprintable() and self._token):
            raise KitError("the GitLab token is empty or has characters that are not printable ASCII")
        if settings.ca_bundle and not settings.ca_bundle.is_file():
            raise KitError(f"KIT_CA_BUNDLE: {settings.ca_bundle} is not a file")
        self.secrets = get_known_secrets() | {self._token}
        self._ssl_verify = str(settings.ca_bundle) if settings.ca_bundle else True
        self._timeout_seconds = timeout_seconds
        self._thread_state = _ThreadState()
        self._clients: list[gitlab.Gitlab] = []
        self._executor = ThreadPoolExecutor(THREAD_COUNT, thread_name_prefix="gitlab")
        self._semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        for client in self._clients:
            client.session.close()

    async def get(self, path: str, **query: Any) -> Any:
        return await self._send_request("get", path, self._read_json, query=query)

    async def post(self, path: str, **body: Any) -> Any:
        return await self._send_request("post", path, self._read_json, body=body)

    async def put(self, path: str, **body: Any) -> Any:
        return await self._send_request("put", path, self._read_json, body=body)

    async def delete(self, path: str) -> None:
        await self._send_request("delete", path, self._read_json)

    async def get_all_pages(self, path: str, **query: Any) -> list[Json]:
        """Return the rows of every page of `path`, fetching up to `CONCURRENT_PAGE_COUNT` pages at once.

        Pages are requested by number, because the Link header uses GitLab's external URL, which may be unreachable.
        """

        async def get_page(number: int) -> _Page:
            page_query = {**query, "per_page": PAGE_SIZE, "page": number}
            return await self._send_request("get", path, self._read_page, query=page_query)

        rows: list[Json] = []
        next_page, page_count = 1, 1
        # GitLab filters out hidden rows after paginating, so a short page does not mark the end of the list.
        while next_page:
            last_page = max(next_page, min(page_count, next_page + CONCURRENT_PAGE_COUNT - 1))
            pages = await asyncio.gather(*map(get_page, range(next_page, last_page + 1)))
            rows += [row for page in pages for row in page.rows]
            next_page, page_count = pages[-1].next_page, pages[-1].page_count
        return rows

    async def get_response_tail(self, path: str, max_bytes: int) -> bytes:
        """Stream the response body of `path`, and return its last `max_bytes`."""

        def read_tail(response: requests.Response) -> bytes:
            tail = b""
            with response:
                for chunk in response.iter_content(max_bytes):
                    tail = (tail + chunk)[-max_bytes:]
            return tail

        return await self._send_request("get", path, read_tail, is_streamed=True)

    async def _send_request[ResultT](
        self,
        method: str,
        path: str,
        read_response: Callable[[requests.Response], ResultT],
        *,
        query: Mapping[str, Any] | None = None,
        body: Mapping[str, Any] | None = None,
        is_streamed: bool = False,
    ) -> ResultT:
        """Send one request in a thread, and return the result of `read_response`, which runs in that thread too."""

        def send_and_read() -> ResultT:
            try:
                response = self._get_thread_client().http_request(
                    method,
                    path,
                    query_data=_drop_none_values(query),
                    post_data=_drop_none_values(body),
                    streamed=is_streamed,
                    obey_rate_limit=False,
                )
                return read_response(response)
            except gitlab.exceptions.RedirectError:
                raise KitError(f"{self.url} redirects elsewhere: set KIT_GITLAB_URL to GitLab's own address") from None
            except gitlab.exceptions.GitlabError:
                assert self._thread_state.last_response is not None
                raise self._build_response_error(method, path, self._thread_state.last_response) from None
            except requests.exceptions.SSLError as error:
                message = f"no secure connection to GitLab at {self.url}: {_format_root_cause(error)}"
                hint = "If a private authority signed its certificate, set KIT_CA_BUNDLE"
                raise TransientError(f"{message}. {hint}") from None
            except requests.RequestException as error:
                message = f"no answer from GitLab at {self.url}: {_format_root_cause(error)}"
                raise TransientError(redact_secrets(message, self.secrets)) from None

        with track_request():
            return await self._run_in_thread(send_and_read, path, is_write=method != "get")

    async def _run_in_thread[ResultT](self, send: Callable[[], ResultT], path: str, *, is_write: bool) -> ResultT:
        """Call `send` once fewer than `MAX_REQUESTS_PER_PROJECT` threads are in use for the project of `path`."""
        key = match[0] if (match := _PROJECT_PREFIX_PATTERN.match(path)) else path
        semaphore = self._semaphores.setdefault(key, asyncio.Semaphore(MAX_REQUESTS_PER_PROJECT))

        def release_semaphore(future: asyncio.Future[ResultT]) -> None:
            semaphore.release()
            if not future.cancelled():
                future.exception()  # Marks the exception as retrieved, in case the caller was cancelled.

        await semaphore.acquire()
        thread_future = self._executor.submit(send)
        loop_future = asyncio.wrap_future(thread_future)
        # The thread outlives a cancelled caller, and counts against the project until it ends.
        loop_future.add_done_callback(release_semaphore)
        try:
            await asyncio.wait([loop_future])
        except asyncio.CancelledError:
            # A write in flight cannot be aborted. Wait for it, so that the next worker to claim the job sees it.
            if not thread_future.cancel() and is_write:
                await asyncio.wait([loop_future])
            raise
        return loop_future.result()

    def _get_thread_client(self) -> gitlab.Gitlab:
        if self._thread_state.client is None:
            # requests drops a bearer token on a redirect to another host, but would forward a PRIVATE-TOKEN header.
            client = gitlab.Gitlab(
                self.url,
                oauth_token=self._token,
                ssl_verify=self._ssl_verify,
                timeout=self._timeout_seconds,
                user_agent="kit-agency",
            )
            client.session.hooks["response"].append(self._record_response)
            self._thread_state.client = client
            self._clients.append(client)
        return self._thread_state.client

    def _record_response(self, response: requests.Response, **_: object) -> None:
        self._thread_state.last_response = response
        if (remaining := response.headers.get("RateLimit-Remaining", "")).isdecimal():
            metrics.GITLAB_RATE_LIMIT_REMAINING.set(int(remaining))

    def _read_json(self, response: requests.Response) -> Any:
        try:
            return response.json() if response.content else None
        except ValueError:
            message = f"{self.url} answered with something other than GitLab's API: check KIT_GITLAB_URL"
            raise TransientError(message) from None

    def _read_page(self, response: requests.Response) -> _Page:
        next_page = int(response.headers.get("X-Next-Page") or 0)
        page_count = int(response.headers.get("X-Total-Pages") or 0)
        return _Page(self._read_json(response), next_page, page_count)

    def _build_response_error(self, method: str, path: str, response: requests.Response) -> KitError:
        """Classify the error `response` as an authentication error, a transient error or a permanent refusal."""
        status = response.status_code
        try:
            body = dict(response.json())
        except ValueError, TypeError:
            body = {}
        error_code = body.get("error")
        details = body.get("message") or body.get("error_description") or error_code or response.reason
        reason = redact_secrets(_format_error_details(details), self.secrets)[:_MAX_REASON_LENGTH]

        if status == 401 and (error_code == "invalid_token" or not path.endswith(_AMBIGUOUS_401_PATH_SUFFIXES)):
            hint = "It is wrong, expired or revoked: create a new one with the api scope and set KIT_GITLAB_TOKEN"
            return _build_authentication_error(f"GitLab does not accept the token ({reason}). {hint}")
        if error_code == "insufficient_scope":
            return _build_authentication_error("the GitLab token lacks the api scope: create one that has it")
        if status == 403 and _LOCKED_ACCOUNT_PATTERN.search(reason):
            return _build_authentication_error(f"GitLab has locked the token's account out ({reason})")

        message = f"GitLab answered {status} to {method.upper()} {path}: {reason}"
        is_lock_conflict = status == 409 and ("Resource lock" in reason or "/statuses/" in path)
        if status in (408, 429) or status >= 500 or is_lock_conflict:
            retry_after = response.headers.get("Retry-After", "")
            return TransientError(message, retry_after=float(retry_after) if retry_after.isdecimal() else None)
        return _ERROR_TYPES_BY_STATUS.get(status, RequestRefusedError)(message, reason)


def _build_authentication_error(message: str) -> AuthenticationError:
    return AuthenticationError(message, retry_after=_AUTHENTICATION_RETRY_SECONDS)


def _drop_none_values(values: Mapping[str, Any] | None) -> Json | None:
    return None if values is None else {name: value for name, value in values.items() if value is not None}


def _format_error_details(details: object) -> str:
    """Flatten GitLab's error `details`, which are a string, a list, or a mapping from field names to lists."""
    if isinstance(details, dict):
        return "; ".join(f"{field} {_format_error_details(errors)}" for field, errors in details.items())
    if isinstance(details, list):
        return ", ".join(map(_format_error_details, details))
    return str(details)


def _format_root_cause(error: BaseException) -> str:
    """Return the message of the innermost cause of `error`. The wrappers from requests name only connection pools."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error) or type(error).__name__
