"""Private package registries, which a sandbox uses through a reverse proxy that adds the credentials."""

import json

import pytest
from starlette.responses import HTMLResponse, RedirectResponse, Response, StreamingResponse

from kit_core.settings import get_known_secrets, load_settings
from kit_worker.sandbox import SandboxSettings
from tests.support.package_registry import (
    REGISTRY_BASIC_CREDENTIALS,
    REGISTRY_PASSWORD,
    WHEEL_FILENAME,
    FakeRegistry,
    build_wheel,
)
from tests.support.sandbox_conformance import FETCH_URL_SCRIPT, get_command_output
from tests.support.servers import serve_asgi_app

pytestmark = pytest.mark.usefixtures("no_upstream_proxy")

# Sends each argument, a method and an unnormalized path, and prints the status and the body of each response.
SEND_REQUESTS_SCRIPT = """
import http.client, os, sys
connection = http.client.HTTPConnection(os.environ["KIT_REGISTRY_CORP"].split("/")[2])
for request in sys.argv[1:]:
    connection.request(*request.split())
    response = connection.getresponse()
    print(response.status, response.read().decode().strip())
"""


@pytest.fixture
async def registry(monkeypatch):
    """A running `FakeRegistry` at `registry.origin`, configured as the registry `corp`."""
    registry = FakeRegistry(f"Basic {REGISTRY_BASIC_CREDENTIALS}")
    async with serve_asgi_app(registry) as address:
        registry.origin = f"http://{address}"
        variables = {
            "URL": f"{registry.origin}/pypi/",
            "USERNAME": "reader",
            "PASSWORD": REGISTRY_PASSWORD,
            "PROJECTS": "shop/*, tools/ci",
            "PATHS": "/projects/*/files",
        }
        for name, value in variables.items():
            monkeypatch.setenv(f"KIT_REGISTRIES__CORP__{name}", value)
        yield registry


async def fetch_url(sandbox, url, **options):
    return await get_command_output(sandbox, ["python3", "-c", FETCH_URL_SCRIPT, url], **options)


async def test_pip_installs_without_credentials_in_the_sandbox(open_sandbox, registry):
    wheel_path = f"/pypi/{WHEEL_FILENAME}"
    registry.pages = {
        "/pypi/simple/inhouse/": HTMLResponse(f'<a href="{registry.origin}{wheel_path}">{WHEEL_FILENAME}</a>'),
        wheel_path: RedirectResponse(f"{registry.origin}/projects/7/files/blob"),
        "/projects/7/files/blob": Response(build_wheel()),
    }
    async with open_sandbox(project="Shop/web") as sandbox:
        if not (await sandbox.run_command("python3 -m pip -V")).is_success:
            pytest.skip("this Python has no pip")
        await get_command_output(sandbox, "python3 -m pip install --index-url $KIT_REGISTRY_CORP/simple inhouse")
        assert await get_command_output(sandbox, "python3 -c 'import inhouse'") == "installed\n"
        search_command = f"env | grep -rs -e {REGISTRY_PASSWORD} -e {REGISTRY_BASIC_CREDENTIALS} - /workspace /tmp"
        assert (await sandbox.run_command(search_command)).output == ""
    assert REGISTRY_PASSWORD in get_known_secrets()
    assert load_settings(SandboxSettings).get_secrets() == {REGISTRY_PASSWORD, REGISTRY_BASIC_CREDENTIALS}


async def test_only_listed_projects_get_the_registry_at_a_stable_url(open_sandbox, registry):
    urls = {}
    for project in ("tools/ci", "shop/a/b", "tools/other", None):
        async with open_sandbox(project=project) as sandbox:
            urls[project] = sandbox.env.get("KIT_REGISTRY_CORP")
    assert urls["tools/ci"].startswith("http://127.0.0.1:")
    assert urls["shop/a/b"] == urls["tools/ci"]
    assert urls["tools/other"] is None
    assert urls[None] is None


async def test_only_reads_under_the_configured_paths_are_forwarded(open_sandbox, registry):
    denied_paths = [
        "/api/user",
        "/pypix",
        "/pypi/../api",
        "/pypi/%2e%2e/api",
        "/pypi/%252e%252e/api",
        "/pypi/..;/api",
        "/pypi/..%2fapi",
        "/projects/7/secrets/files",
        f"{registry.origin}/pypi/a",
    ]
    requests = ["PUT /pypi/a", "DELETE /pypi/a", *(f"GET {path}" for path in denied_paths), "GET /pypi/@scope%2fname"]
    async with open_sandbox(project="tools/ci") as sandbox:
        output = await get_command_output(sandbox, ["python3", "-c", SEND_REQUESTS_SCRIPT, *requests])
    assert [line[:3] for line in output.splitlines()] == ["405", "405", *["403"] * len(denied_paths), "404"]
    assert registry.requests == [("/pypi/@scope%2fname", f"Basic {REGISTRY_BASIC_CREDENTIALS}")]
    assert REGISTRY_BASIC_CREDENTIALS not in output


async def test_redirect_to_another_host_carries_no_credentials(open_sandbox, registry):
    blob_store = FakeRegistry()
    blob_store.pages["/blob"] = Response("content")
    async with (
        serve_asgi_app(blob_store) as blob_store_address,
        open_sandbox(project="tools/ci", sandbox_allow_hosts=blob_store_address) as sandbox,
    ):
        registry.pages["/pypi/file"] = RedirectResponse(f"http://{blob_store_address}/blob")
        guest_url = sandbox.env["KIT_REGISTRY_CORP"]
        content = await fetch_url(sandbox, f"{guest_url}/file", env={"no_proxy": guest_url.split("/")[2]})
    assert content == "content"
    assert blob_store.requests == [("/blob", None)]


async def test_urls_are_rewritten_in_a_chunked_index_but_not_in_files(open_sandbox, registry):
    package_url = f"{registry.origin}/pypi/a.tgz"
    index = json.dumps([package_url] * 3).replace("/", "\\/", 4)  # The first URL has escaped slashes.
    # Each character is a separate chunk.
    registry.pages["/pypi/index"] = StreamingResponse(iter(index), media_type="application/vnd.npm.install-v1+json")
    registry.pages["/pypi/a.pom"] = Response(package_url, media_type="text/xml")
    async with open_sandbox(project="tools/ci") as sandbox:
        guest_url = sandbox.env["KIT_REGISTRY_CORP"]
        assert json.loads(await fetch_url(sandbox, f"{guest_url}/index")) == [f"{guest_url}/a.tgz"] * 3
        assert await fetch_url(sandbox, f"{guest_url}/a.pom") == package_url


async def test_rejected_credentials_are_attributed_to_the_operator(open_sandbox, registry):
    registry.required_authorization = "something else"
    async with open_sandbox(project="tools/ci") as sandbox:
        output = await get_command_output(sandbox, ["python3", "-c", SEND_REQUESTS_SCRIPT, "GET /pypi/a"])
    assert output == "403 The registry corp refused the operator's credentials\n"
