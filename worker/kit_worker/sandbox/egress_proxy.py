"""An HTTP proxy that checks every connection against the `EgressPolicy`. It is a sandbox's only route to the network.

A host name is resolved once, and the proxy connects to an address that it checked, which prevents DNS rebinding. Each
client connection carries one tunnel or one request, so a second request cannot be smuggled behind an allowed one.
"""

import asyncio
import base64
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import h11

from kit_core.policy.egress import EgressPolicy, HostPattern
from kit_worker.async_tasks import run_in_background
from kit_worker.guest.helper import CHUNK_BYTES
from kit_worker.sandbox.connections import StreamPair, copy_stream, relay_streams

_HEADER_TIMEOUT_SECONDS = 30
_CONNECT_TIMEOUT_SECONDS = 10  # per address
_UNFORWARDED_HEADERS = frozenset(
    {b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"upgrade"}
)
# An agent's slow DNS lookups must not exhaust the event loop's default executor, which the worker needs.
_DNS_EXECUTOR = ThreadPoolExecutor(8, "resolver")


class _ProxyError(Exception):
    """The proxy rejects the request with the HTTP status `status_code`."""

    def __init__(self, status_code: int, reason: str) -> None:
        self.status_code = status_code
        self.reason = reason

    def build_response(self) -> bytes:
        # The status line repeats the reason, because clients show nothing else of a rejected CONNECT.
        return (
            f"HTTP/1.1 {self.status_code} {self.reason}\r\n"
            "Content-Type: text/plain\r\n"
            "Connection: close\r\n"
            f"Content-Length: {len(self.reason) + 1}\r\n"
            f"\r\n{self.reason}\n"
        ).encode()


def build_proxy_environment(port: int) -> dict[str, str]:
    """Return the environment variables that direct common tools to the proxy on the sandbox's loopback `port`."""
    proxy_url = f"http://127.0.0.1:{port}"
    direct_hosts = "localhost,127.0.0.1,::1,0.0.0.0,sandbox"
    url_variables = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "YARN_HTTP_PROXY", "YARN_HTTPS_PROXY")
    java_options = " ".join(
        f"-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}" for scheme in ("http", "https")
    )
    return {
        **dict.fromkeys(url_variables, proxy_url),
        "NO_PROXY": direct_hosts,
        "no_proxy": direct_hosts,
        "GRADLE_OPTS": java_options,
        "MAVEN_OPTS": f"{java_options} -Daether.connector.http.useSystemProperties=true",
    }


async def _read_event(parser: h11.Connection, reader: asyncio.StreamReader) -> object:
    """Feed `parser` from `reader` until it produces an h11 event."""
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await reader.read(CHUNK_BYTES))
    return event


def _get_upstream_proxy(scheme: str, host: HostPattern) -> SplitResult | None:
    """Return the URL of the operator's proxy for `scheme`, or None if the worker connects to `host` directly."""
    url = getproxies().get(scheme)
    if not url or proxy_bypass(str(host)):
        return None
    return urlsplit(url if "://" in url else f"http://{url}")


def _build_proxy_auth_headers(upstream_proxy: SplitResult | None) -> list[tuple[bytes, bytes]]:
    if not (upstream_proxy and upstream_proxy.username):
        return []
    credentials = unquote(f"{upstream_proxy.username}:{upstream_proxy.password or ''}")
    return [(b"proxy-authorization", b"Basic " + base64.b64encode(credentials.encode()))]


def _parse_target(request: h11.Request) -> tuple[HostPattern, str]:
    """Return the host and the path, with its query, of `request`. The path is empty for CONNECT. Raises ValueError."""
    authority, path = request.target.decode(), ""
    if request.method != b"CONNECT":
        url = urlsplit(authority)
        if url.scheme != "http":
            raise ValueError("the proxy accepts only CONNECT or an absolute http:// URL")
        authority = url.netloc
        path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    if "*" in authority:
        raise ValueError("a host name cannot contain *")
    return HostPattern.parse(authority), path


async def _resolve_host(name: str, port: int) -> list[str]:
    """Return the IP addresses of `name`, or an empty list if the lookup fails."""
    loop = asyncio.get_running_loop()
    try:
        entries = await loop.run_in_executor(_DNS_EXECUTOR, socket.getaddrinfo, name, port, 0, socket.SOCK_STREAM)
    except OSError:
        return []
    return [str(socket_address[0]) for *_, socket_address in entries]


async def _open_upstream_tunnel(host: HostPattern, upstream_proxy: SplitResult, server: StreamPair) -> bytes:
    """Send CONNECT for `host` on the connection `server`, and return the tunnel data that followed the response."""
    reader, writer = server
    parser = h11.Connection(h11.CLIENT)
    headers = [(b"host", str(host).encode()), *_build_proxy_auth_headers(upstream_proxy)]
    writer.write(parser.send(h11.Request(method="CONNECT", target=str(host), headers=headers)))
    status_code = None
    with suppress(h11.ProtocolError, OSError):
        response = await asyncio.wait_for(_read_event(parser, reader), _HEADER_TIMEOUT_SECONDS)
        status_code = response.status_code if isinstance(response, h11.Response) else None
    if status_code != 200:
        raise _ProxyError(502, f"the operator's proxy answered {status_code or 'nothing'} for {host}")
    return parser.trailing_data[0]


class EgressProxy:
    """A `ConnectionHandler` that serves one proxy request. `on_denial` receives the reason for each rejection."""

    def __init__(self, policy: EgressPolicy, on_denial: Callable[[str], None]) -> None:
        self._policy = policy
        self._on_denial = on_denial

    async def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await self._handle_request(reader, writer)
        except _ProxyError as error:
            self._on_denial(error.reason)
            writer.write(error.build_response())

    async def _handle_request(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        parser = h11.Connection(h11.SERVER)
        try:
            request = await asyncio.wait_for(_read_event(parser, reader), _HEADER_TIMEOUT_SECONDS)
            if not isinstance(request, h11.Request):
                return
            host, path = _parse_target(request)
        except (h11.ProtocolError, ValueError) as error:
            escaped_message = ascii(str(error))[1:-1]  # The message goes into a status line.
            raise _ProxyError(400, f"Bad request: {escaped_message[:200]}") from None
        client = (reader, writer)
        if path:
            await self._forward_request(request, host, path, parser, client)
        else:
            await self._relay_tunnel(HostPattern(host.name, host.port or 443), parser.trailing_data[0], client)

    async def _connect(self, name: str, port: int, upstream_proxy: SplitResult | None) -> StreamPair:
        """Check `name`, `port` and the resolved addresses, then connect to `upstream_proxy` or to one of them."""
        if denial := self._policy.get_host_denial(name, port):
            raise _ProxyError(403, denial)
        addresses = await _resolve_host(name, port)
        for address in addresses:
            if denial := self._policy.get_address_denial(name, address):
                raise _ProxyError(403, denial)
        uses_tls, peer_description = False, name
        # Behind the operator's proxy, public names often do not resolve locally, so `addresses` may be empty.
        if upstream_proxy:
            uses_tls, peer_description = upstream_proxy.scheme == "https", "the operator's proxy"
            addresses = [upstream_proxy.hostname or ""]
            port = upstream_proxy.port or (443 if uses_tls else 80)
        for address in addresses:
            with suppress(OSError):
                connection = asyncio.open_connection(address, port, ssl=uses_tls)
                return await asyncio.wait_for(connection, _CONNECT_TIMEOUT_SECONDS)
        raise _ProxyError(502, f"{peer_description} {'cannot be reached' if addresses else 'does not resolve'}")

    async def _relay_tunnel(self, host: HostPattern, early_client_data: bytes, client: StreamPair) -> None:
        """Relay a CONNECT tunnel to `host`. `early_client_data` is what `client` sent right after its request."""
        upstream_proxy = _get_upstream_proxy("https", host)
        server = await self._connect(host.name, host.port or 443, upstream_proxy)
        (_, client_writer), (_, server_writer) = client, server
        with closing(server_writer):
            early_server_data = await _open_upstream_tunnel(host, upstream_proxy, server) if upstream_proxy else b""
            client_writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n" + early_server_data)
            server_writer.write(early_client_data)
            await relay_streams(client, server)

    async def _forward_request(
        self, request: h11.Request, host: HostPattern, path: str, parser: h11.Connection, client: StreamPair
    ) -> None:
        """Send `request` and the body that `parser` reads to `host`, and copy the raw response to `client`."""
        client_reader, client_writer = client
        upstream_proxy = _get_upstream_proxy("http", host)
        server_reader, server_writer = await self._connect(host.name, host.port or 80, upstream_proxy)
        # With both Transfer-Encoding and Content-Length, the next hop could parse a second request out of the body.
        is_chunked = any(name == b"transfer-encoding" for name, _ in request.headers)
        dropped_headers = _UNFORWARDED_HEADERS | {b"content-length"} if is_chunked else _UNFORWARDED_HEADERS
        headers = [
            (b"host", str(host).encode()),
            (b"connection", b"close"),
            *_build_proxy_auth_headers(upstream_proxy),
            *((name, value) for name, value in request.headers if name not in dropped_headers),
        ]

        async def send_request() -> None:
            encoder = h11.Connection(h11.CLIENT)
            target = f"http://{host}{path}" if upstream_proxy else path
            with closing(server_writer), suppress(h11.ProtocolError, OSError):
                server_writer.write(encoder.send(h11.Request(method=request.method, target=target, headers=headers)))
                while isinstance(event := await _read_event(parser, client_reader), h11.Data):
                    server_writer.write(encoder.send(event))
                    await server_writer.drain()
                server_writer.write(encoder.send(h11.EndOfMessage()))
                await asyncio.Future()  # Keep the connection open until the response ends and cancels this task.

        with closing(server_writer):
            async with run_in_background(send_request()):
                await copy_stream(server_reader, client_writer)
