"""The egress proxy, CA bundles and ASGI apps served in a sandbox, against servers on the test's loopback interface."""

import asyncio
import base64
import socket
from contextlib import asynccontextmanager, closing

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse

from kit_worker.sandbox import SandboxSettings, http
from kit_worker.sandbox.egress_proxy import EgressProxy
from tests.support.sandbox_conformance import FETCH_URL_SCRIPT, get_command_output
from tests.support.servers import serve_asgi_app, serve_tcp

pytestmark = pytest.mark.usefixtures("no_upstream_proxy")

POST_BODY_SCRIPT = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1], b'x' * int(sys.argv[2])).read())"
# Each body is sent after a slightly longer delay, so that some arrive just as the server sends its 413.
POST_DELAYED_BODIES_SCRIPT = """
import socket, sys, time
for index in range(300):
    with socket.create_connection(("127.0.0.1", sys.argv[1])) as connection:
        connection.sendall(b"POST / HTTP/1.1\\r\\nHost: a\\r\\nConnection: close\\r\\nContent-Length: 1001\\r\\n\\r\\n")
        time.sleep(index / 200_000)
        connection.sendall(b"x" * 1001)
        print(connection.recv(12)[9:].decode())
"""


async def describe_request(scope, receive, send):
    """An ASGI app that responds with the request's URL, headers and body size."""
    request = Request(scope, receive)
    description = {"url": str(request.url), "headers": dict(request.headers), "size": len(await request.body())}
    await JSONResponse(description)(scope, receive, send)


@asynccontextmanager
async def serve_proxy(**setting_values):
    """Serve an `EgressProxy` that allows only the hosts in `setting_values`, and yield its `host:port`."""
    settings = SandboxSettings(sandbox_allow_public_registries=False, **setting_values)
    proxy = EgressProxy(settings.build_egress_policy(), lambda _: None)

    async def handle_connection(reader, writer):
        with closing(writer):
            await proxy(reader, writer)

    async with serve_tcp(handle_connection) as address:
        yield address


async def send_raw_request(address, request):
    """Send the text `request` to `address`, and return everything that the server sends until it closes."""
    reader, writer = await asyncio.open_connection(*address.split(":"))
    with closing(writer):
        writer.write(request.encode())
        return (await reader.read()).decode()


async def fetch_through_tunnel(proxy_address, target):
    """Request `/inside` from `target` through a CONNECT tunnel, and return the raw responses of both."""
    return await send_raw_request(proxy_address, f"CONNECT {target} HTTP/1.0\r\n\r\nGET /inside HTTP/1.0\r\n\r\n")


async def test_request_to_an_allowed_host_is_forwarded():
    async with (
        serve_asgi_app(describe_request) as host,
        serve_proxy(sandbox_allow_hosts=host) as proxy_address,
        httpx.AsyncClient(proxy=f"http://{proxy_address}") as client,
    ):
        headers = {"host": "other", "proxy-authorization": "x"}
        response = await client.post(f"http://{host}/a%2Fb?c=d", content=b"x" * 2_000_000, headers=headers)
    forwarded_request = response.json()
    assert forwarded_request["url"].startswith(f"http://{host}/a")
    assert forwarded_request["url"].endswith("b?c=d")
    assert forwarded_request["size"] == 2_000_000
    assert "proxy-authorization" not in forwarded_request["headers"]


async def test_tunnel_to_an_allowed_host_is_relayed():
    async with serve_asgi_app(describe_request) as host, serve_proxy(sandbox_allow_hosts=host) as proxy_address:
        response = await fetch_through_tunnel(proxy_address, host)
    assert response.startswith("HTTP/1.1 200 Connection established\r\n\r\nHTTP/1.1 200")
    assert "/inside" in response


async def test_name_is_resolved_once_and_its_address_must_be_allowed(monkeypatch):
    resolved_names = []
    real_getaddrinfo = socket.getaddrinfo

    def resolve_to_loopback(name, *arguments, **options):
        resolved_names.append(name)
        return real_getaddrinfo("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)
    async with serve_asgi_app(describe_request) as host:
        target = host.replace("127.0.0.1", "mirror.test")
        async with serve_proxy() as proxy_address:
            assert f"403 {target} is not on the allow-list" in await fetch_through_tunnel(proxy_address, target)
            assert "mirror.test" not in resolved_names  # A DNS query alone could exfiltrate data.
        async with serve_proxy(sandbox_allow_hosts=target) as proxy_address:
            assert "403 mirror.test is at a loopback address" in await fetch_through_tunnel(proxy_address, target)
        resolved_names.clear()
        async with serve_proxy(sandbox_allow_hosts=target, sandbox_allow_networks="127.0.0.1") as proxy_address:
            assert "/inside" in await fetch_through_tunnel(proxy_address, target)
            assert resolved_names.count("mirror.test") == 1


@pytest.mark.parametrize(
    "method_and_target", ["GET /", "CONNECT a@b:443", "CONNECT *:443", "GET ftp://a/", "GET http://[/", "é"]
)
async def test_malformed_request_is_rejected(method_and_target):
    async with serve_proxy() as proxy_address:
        response = await send_raw_request(proxy_address, f"{method_and_target} HTTP/1.1\r\nHost: a\r\n\r\n")
    assert response.startswith("HTTP/1.1 400 Bad request")


async def test_upstream_proxy_receives_its_credentials_and_only_allowed_requests(monkeypatch):
    upstream_requests = []

    async def handle_upstream_connection(reader, writer):
        with closing(writer):
            upstream_requests.append((await reader.read(65536)).decode())
            writer.write(b"HTTP/1.1 200 OK\r\n\r\nfrom upstream")

    async with (
        serve_tcp(handle_upstream_connection) as upstream_address,
        serve_asgi_app(describe_request) as host,
        serve_proxy(sandbox_allow_hosts=host) as proxy_address,
    ):
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://user:p%40ss@{upstream_address}")
        assert (await send_raw_request(proxy_address, f"CONNECT {host} HTTP/1.0\r\n\r\n")).endswith("from upstream")
        pipelined_requests = (
            f"GET http://{host}/one HTTP/1.1\r\nHost: a\r\n\r\n"
            f"GET http://{upstream_address}/two HTTP/1.1\r\nHost: a\r\n\r\n"
        )
        assert (await send_raw_request(proxy_address, pipelined_requests)).endswith("from upstream")
        assert "403" in await fetch_through_tunnel(proxy_address, upstream_address)

        request_lines = [request.split(" HTTP")[0] for request in upstream_requests]
        assert request_lines == [f"CONNECT {host}", f"GET http://{host}/one"]
        for request in upstream_requests:
            assert base64.b64encode(b"user:p@ss").decode() in request
            assert "/two" not in request

        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert "/inside" in await fetch_through_tunnel(proxy_address, host)


async def test_a_redirect_gets_no_further_than_the_list_and_the_agent_is_told(open_sandbox):
    async with (
        serve_asgi_app(describe_request) as denied_host,
        serve_asgi_app(RedirectResponse(f"http://{denied_host}/")) as allowed_host,
        open_sandbox(sandbox_allow_hosts=allowed_host) as sandbox,
    ):
        command = ["python3", "-c", FETCH_URL_SCRIPT, f"http://{allowed_host}/"]
        result = await sandbox.run_command(command, env={"no_proxy": ""})
        assert not result.is_success
        assert f"[Network: {denied_host} is not on the allow-list" in result.output
        assert (await sandbox.run_command("false")).output == ""  # A later command does not repeat the denial.


async def test_ca_bundle_is_copied_without_its_private_key(open_sandbox, tmp_path, monkeypatch):
    certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    (tmp_path / "ca.pem").write_text(certificate.replace("CERTIFICATE", "PRIVATE KEY") + certificate)
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "ca.pem"))
    async with open_sandbox() as sandbox:
        assert await get_command_output(sandbox, "cat $PIP_CERT") == certificate


async def test_oversized_request_to_a_served_app_gets_413(open_sandbox):
    async with open_sandbox() as sandbox, http.serve_asgi_app(sandbox, describe_request, max_body_bytes=1000) as url:
        assert '"size":1000' in await get_command_output(sandbox, ["python3", "-c", POST_BODY_SCRIPT, url, "1000"])
        port = url.rpartition(":")[2]
        assert await get_command_output(sandbox, ["python3", "-c", POST_DELAYED_BODIES_SCRIPT, port]) == "413\n" * 300
