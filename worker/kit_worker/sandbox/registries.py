"""Reverse-proxies private package registries on a sandbox's loopback ports, so that credentials stay in the worker.

Only GET and HEAD are forwarded, and only under the paths that the operator configured, because the same token often
grants access to a whole GitLab instance. Redirects are not followed but returned to the client, so a redirect to
another host never carries the credentials.
"""

import re
import ssl
import zlib
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import httpx
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from kit_worker.sandbox.http import open_asgi_handler
from kit_worker.sandbox.interface import SandboxError
from kit_worker.sandbox.remote import RemoteSandbox
from kit_worker.sandbox.settings import PackageRegistry

_FIRST_PORT = 61000  # above Linux's ephemeral port range
_PORT_COUNT = 4000
_REQUEST_TIMEOUT_SECONDS = 120
# The headers that are forwarded. `_RAW_BODY_HEADERS` are valid only for a body that is not rewritten.
_REQUEST_HEADERS = ("accept", "if-modified-since", "if-none-match", "if-range", "range", "user-agent")
_RESPONSE_HEADERS = ("cache-control", "content-disposition", "content-type", "etag", "last-modified", "retry-after")
_RAW_BODY_HEADERS = ("accept-ranges", "content-encoding", "content-length", "content-range")
_INDEX_CONTENT_TYPE_REGEX = re.compile(r"[^;]*[/+](html|json)\s*(;|$)", re.IGNORECASE)
# Servers differ in how they interpret dot segments, backslashes, path parameters and double percent-encoding.
_AMBIGUOUS_PATH_REGEX = re.compile(r"/\.\.(?![\w.])|[\\;\x00-\x1f]|%(2[5ef]|5c)", re.IGNORECASE)


@cache
def _create_ssl_context(ca_bundle: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if ca_bundle:
        context.load_verify_locations(ca_bundle)
    return context


def _select_headers(headers: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}


async def _replace_in_stream(chunks: AsyncIterator[bytes], replacements: Mapping[bytes, bytes]) -> AsyncIterator[bytes]:
    """Apply `replacements` to `chunks`, and buffer only the bytes where a match could span two chunks."""
    regex = re.compile(b"|".join(map(re.escape, replacements)))
    max_match_length = max(map(len, replacements))

    def replace_matches(data: bytes) -> bytes:
        return regex.sub(lambda match: replacements[match[0]], data)

    buffer = b""
    async for chunk in chunks:
        buffer += chunk
        boundary = max(0, len(buffer) - max_match_length)
        flush_length = max([boundary, *(match.end() for match in regex.finditer(buffer) if match.start() < boundary)])
        yield replace_matches(buffer[:flush_length])
        buffer = buffer[flush_length:]
    yield replace_matches(buffer)


def _build_replacements(registry: PackageRegistry, guest_origin: str) -> dict[bytes, bytes]:
    """Map each spelling of the origin of `registry` to `guest_origin`, and each of its secrets to a placeholder."""
    # A registry behind a TLS terminator can refer to itself with either scheme, and with an explicit default port.
    url = httpx.URL(registry.url)
    netloc = url.netloc.decode()
    origins = [f"http://{netloc}/", f"https://{netloc}/"]
    if not url.port:
        origins += [f"http://{netloc}:80/", f"https://{netloc}:443/"]
    origin_replacements = {
        origin.replace("/", slash).encode(): f"{guest_origin}/".replace("/", slash).encode()
        for origin in origins
        for slash in ("/", "\\/")  # JSON can escape slashes.
    }
    return origin_replacements | {secret.encode(): b"[redacted]" for secret in registry.get_secrets()}


class _RegistryProxy:
    """An ASGI app that forwards requests to `registry` with its credentials. Commands reach it at `guest_url`."""

    def __init__(self, name: str, registry: PackageRegistry, port: int, client: httpx.AsyncClient) -> None:
        self._description = f"The registry {name}"
        self._registry = registry
        self._client = client
        self._upstream_url = httpx.URL(registry.url)
        self._base_path = self._upstream_url.path.rstrip("/")
        guest_origin = f"http://127.0.0.1:{port}"
        self._replacements = _build_replacements(registry, guest_origin)
        self.guest_url = guest_origin + self._upstream_url.raw_path.decode().rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as stack:
            response = await self._forward_request(Request(scope), stack)
            await response(scope, receive, send)

    def _is_path_allowed(self, raw_path: str) -> bool:
        """Whether `raw_path` is unambiguous, and under the registry's base path or one of its `paths` patterns."""
        path = unquote(raw_path)
        if not raw_path.startswith("/") or _AMBIGUOUS_PATH_REGEX.search(path):
            return False
        if f"{path}/".startswith(f"{self._base_path}/"):
            return True
        segments = path.split("/")
        for path_pattern in self._registry.paths:
            patterns = path_pattern.rstrip("/").split("/")
            if len(segments) >= len(patterns) and all(map(fnmatchcase, segments, patterns, strict=False)):
                return True
        return False

    async def _forward_request(self, request: Request, stack: AsyncExitStack) -> Response:
        """Return the response to `request`. `stack` keeps the upstream response open while its body is streamed."""
        path, query = request.scope["raw_path"], request.scope["query_string"]
        if request.method not in ("GET", "HEAD"):
            return PlainTextResponse(f"{self._description} is read-only from a sandbox\n", 405, {"allow": "GET, HEAD"})
        if not self._is_path_allowed(path.decode()):
            return PlainTextResponse(f"{self._description} is accessible only under {self.guest_url}\n", 403)
        headers = _select_headers(request.headers, _REQUEST_HEADERS)
        headers["accept-encoding"] = "gzip" if "gzip" in request.headers.get("accept-encoding", "") else "identity"
        try:
            url = self._upstream_url.copy_with(raw_path=path + b"?" + query if query else path)
            upstream_response = await stack.enter_async_context(
                self._client.stream(request.method, url, headers=headers | self._registry.build_auth_headers())
            )
        except httpx.InvalidURL, UnicodeError:
            return PlainTextResponse("The request's URL or headers are invalid\n", 400)
        except httpx.HTTPError as error:
            return PlainTextResponse(f"{self._description} cannot be reached ({type(error).__name__})\n", 502)
        return self._convert_response(upstream_response)

    def _convert_response(self, response: httpx.Response) -> Response:
        """Convert the registry's `response` for the sandbox: drop error bodies, and rewrite redirects and indexes."""
        status_code = response.status_code
        headers = _select_headers(response.headers, _RESPONSE_HEADERS)
        if status_code == 401:  # A 401 would make the client prompt for a password.
            return PlainTextResponse(f"{self._description} refused the operator's credentials\n", 403)
        if status_code >= 400:  # An error page can quote the request, including its credentials.
            return PlainTextResponse(f"{self._description} responded with status {status_code}\n", status_code)
        if response.next_request:
            location = str(response.next_request.url).encode()
            for old, new in self._replacements.items():
                location = location.replace(old, new)
            return Response(status_code=status_code, headers={"location": location.decode()})
        if status_code == 200 and _INDEX_CONTENT_TYPE_REGEX.match(headers.get("content-type", "")):
            body = _replace_in_stream(response.aiter_bytes(), self._replacements)
            return StreamingResponse(body, status_code, headers)
        headers |= _select_headers(response.headers, _RAW_BODY_HEADERS)
        return StreamingResponse(response.aiter_raw(), status_code, headers)


@asynccontextmanager
async def expose_registries(
    sandbox: RemoteSandbox, registries: Mapping[str, PackageRegistry]
) -> AsyncIterator[dict[str, str]]:
    """Serve `registries` in `sandbox`, and yield a `KIT_REGISTRY_<NAME>` variable with the URL of each.

    The port is a hash of the registry's name, so that URLs in caches and lock files stay valid between jobs.
    """
    variables: dict[str, str] = {}
    used_ports: set[int] = set()
    async with AsyncExitStack() as stack:
        for name, registry in sorted(registries.items()):
            port = _FIRST_PORT + zlib.crc32(name.upper().encode()) % _PORT_COUNT
            while port in used_ports:
                port += 1
            used_ports.add(port)
            try:
                ssl_context = _create_ssl_context(registry.ca_bundle)
                client = httpx.AsyncClient(verify=ssl_context, timeout=_REQUEST_TIMEOUT_SECONDS)
            except OSError as error:
                raise SandboxError(f"The CA bundle of the registry {name} cannot be read: {error}") from None
            proxy = _RegistryProxy(name, registry, port, await stack.enter_async_context(client))
            handler = await stack.enter_async_context(open_asgi_handler(proxy))
            await stack.enter_async_context(sandbox.expose_port(handler, port=port))
            variables[f"KIT_REGISTRY_{name.upper()}"] = proxy.guest_url
        yield variables
