"""Git's HTTP transport, against a stub server on the loopback interface."""

import asyncio
import base64
import os
from contextlib import asynccontextmanager

import pytest

from kit_core.errors import TransientError
from kit_core.git import GitError, Remote, Repository

TOKEN = "the-operators-token"
CREDENTIALS = base64.b64encode(f"oauth2:{TOKEN}".encode())


@asynccontextmanager
async def serve_remote(tmp_path, status, body=TOKEN):
    """Serve a remote that responds to every request with `status` and `body`, or never if `status` is None.

    Yields a repository with that remote, a queue of request headers, and an event that is set on a disconnect.
    """
    requests, disconnected = asyncio.Queue(), asyncio.Event()

    async def handle_connection(reader, writer):
        requests.put_nowait(await reader.readuntil(b"\r\n\r\n"))
        if status:
            headers = (
                f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close"
            )
            writer.write(f"{headers}\r\n\r\n{body}".encode())
        await reader.read()
        disconnected.set()
        writer.close()

    async with await asyncio.start_server(handle_connection, "127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/a.git"
        yield await Repository.open_bare(tmp_path / "worker.git", Remote(url, TOKEN)), requests, disconnected


@pytest.fixture(autouse=True)
def disable_proxies(monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("status", "error_type", "message_pattern"),
    [
        ("503 Unavailable", TransientError, "503"),
        ("429 Too Many Requests", TransientError, "429"),
        ("401 Unauthorized", GitError, "refused the token"),
        ("404 Not Found", GitError, "not found"),
        ("302 Found\r\nLocation: /elsewhere.git/info/refs?service=git-upload-pack", GitError, "302"),
    ],
)
async def test_http_error_is_classified_and_does_not_disclose_the_token(tmp_path, status, error_type, message_pattern):
    async with serve_remote(tmp_path, status) as (repo, requests, _):
        with pytest.raises(error_type, match=message_pattern) as error_info:
            await repo.fetch_branches("main")
    assert TOKEN not in str(error_info.value)
    assert TOKEN not in repr(repo.remote)
    assert TOKEN not in (repo.path / "config").read_text()
    [request] = [requests.get_nowait() for _ in range(requests.qsize())]
    assert CREDENTIALS in request
    assert b" /a.git/" in request


async def test_a_sign_in_page_is_an_error_and_not_an_empty_branch_list(tmp_path):
    async with serve_remote(tmp_path, "200 OK", "<html>Sign in</html>\n") as (repo, _, _):
        with pytest.raises(GitError):
            await repo.list_remote_branches()


async def test_unresponsive_branch_listing_raises_a_transient_error(tmp_path, monkeypatch):
    monkeypatch.setattr("kit_core.git.remote._LIST_TIMEOUT_SECONDS", 0.2)
    async with serve_remote(tmp_path, None) as (repo, _, _):
        with pytest.raises(TransientError, match="ls-remote did not finish"):
            await repo.list_remote_branches()


async def test_cancellation_closes_the_connection(tmp_path):
    async with serve_remote(tmp_path, None) as (repo, requests, disconnected):
        fetch_task = asyncio.create_task(repo.fetch_branches("main"))
        await requests.get()
        fetch_task.cancel()
        await asyncio.wait_for(disconnected.wait(), 60)
        with pytest.raises(asyncio.CancelledError):
            await fetch_task


async def test_the_hosts_git_configuration_is_not_read(tmp_path, monkeypatch):
    (tmp_path / ".gitconfig").write_text("invalid configuration")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / ".gitconfig"))
    repo = await Repository.open_bare(tmp_path / "worker.git", None)
    assert await repo.read_file(await repo.commit_files(None, {"a": b"a"}, "First"), "a") == b"a"
