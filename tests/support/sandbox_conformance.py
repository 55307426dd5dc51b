"""The tests that every sandbox backend must pass.

Subclass `SandboxConformanceSuite` as `TestSomething`, and define a `backend` fixture. Override `settings` if the
backend needs other values, and `second_backend` to use a separate instance as another worker. The sandbox needs
python3, bash and coreutils.
"""

import asyncio
import errno
import hashlib
import random
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from starlette.responses import PlainTextResponse

from kit_worker.sandbox import SandboxSettings, http
from kit_worker.sandbox.interface import CHECKOUT_DIRECTORY, HOME_DIRECTORY, DiskLimitError, SandboxError, SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox

FETCH_URL_SCRIPT = "import sys, urllib.request as u; sys.stdout.buffer.write(u.urlopen(sys.argv[1]).read())"
ALLOCATE_MEMORY_SCRIPT = "import time; blocks = [(b'x' * 10**7, time.sleep(0.05)) for _ in range(40)]; time.sleep(60)"
# The brackets keep the pattern from matching grep's own command line.
LIST_MARKED_PROCESSES_COMMAND = "grep -las 'marke[d]-process' /proc/[0-9]*/cmdline"
ECHO_CLIENT_SCRIPT = """
import os, socket, sys
from concurrent.futures import ThreadPoolExecutor

def is_echoed(size):
    data = os.urandom(size)
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read() == data

print(all(ThreadPoolExecutor(8).map(is_echoed, [0, 1, 3_000_000, 3_000_000] + [1000] * 300)))
"""


async def wait_until_async(predicate):
    """Poll until `await predicate()` is true. Raises TimeoutError after 60 seconds."""
    async with asyncio.timeout(60):
        while not await predicate():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def get_command_output(sandbox, command, **options):
    """Run `command` in `sandbox`, assert that it succeeds, and return its output."""
    result = await sandbox.run_command(command, **options)
    assert result.is_success, result
    return result.output


async def has_no_marked_process(sandbox):
    return not (await sandbox.run_command(LIST_MARKED_PROCESSES_COMMAND)).output


class SandboxConformanceSuite:
    @pytest.fixture
    def settings(self):
        return SandboxSettings()

    @pytest.fixture
    def second_backend(self, backend):
        return backend

    @pytest.fixture
    async def volume_names(self, backend):
        """Three unused volume names. Their volumes are deleted after the test."""
        volume_names = [f"test-{uuid.uuid4().hex[:12]}" for _ in range(3)]
        yield volume_names
        for volume_name in set(volume_names) & set(await backend.list_volumes()):
            await backend.delete_volume(volume_name)

    @pytest.fixture
    def open_sandbox(self, backend, settings, volume_names):
        """A function that starts a sandbox, by default with `backend` on the first of `volume_names`."""

        def open_sandbox(volume_name=volume_names[0], backend=backend, memory_mb=None, **setting_overrides):
            spec = SandboxSpec(memory_mb=memory_mb)
            return start_sandbox(backend, volume_name, spec, settings.model_copy(update=setting_overrides))

        return open_sandbox

    async def test_command_receives_cwd_environment_prefix_and_stdin(self, open_sandbox):
        async with open_sandbox() as sandbox:
            output = await get_command_output(sandbox, "pwd; echo $HOME; touch ~/a /tmp/a; cat")
            assert output == f"{CHECKOUT_DIRECTORY}\n{HOME_DIRECTORY}\n"

            sandbox.env["A"] = "é"
            assert await get_command_output(sandbox, 'echo "$A$B $PWD"', env={"B": "$x"}, cwd="/tmp") == "é$x /tmp\n"
            assert await get_command_output(sandbox, ["echo", "$A; b"]) == "$A; b\n"

            sandbox.command_prefix = ["env", "A=prefixed"]
            assert await get_command_output(sandbox, "echo $A") == "prefixed\n"
            assert await get_command_output(sandbox, "echo $A", should_skip_prefix=True) == "é\n"

            stdin = b"x" * 3_000_000
            assert await get_command_output(sandbox, "wc -c", stdin=stdin) == "3000000\n"
            assert await get_command_output(sandbox, "exec <&-; sleep 0.1; echo unread", stdin=stdin) == "unread\n"
            assert await get_command_output(sandbox, [*sandbox.python_argv, "-c", "print(1)"]) == "1\n"

    async def test_failed_command_returns_a_result(self, open_sandbox):
        async with open_sandbox() as sandbox:
            result = await sandbox.run_command("echo out; echo err >&2; exit 3", should_split_stderr=True)
            assert result.exit_code == 3
            assert result.output == "out\n"
            assert result.stderr == "err\n"

            result = await sandbox.run_command(["no-such-program"])
            assert result.exit_code == 127
            assert result.output == "no-such-program: No such file or directory\n"

            assert "missing: No such file" in (await sandbox.run_command("true", cwd="missing")).output
            assert (await sandbox.run_command("kill -TERM $$")).exit_code == 143
            assert "null byte" in (await sandbox.run_command("echo \0")).output

    async def test_output_is_decoded_and_truncated(self, open_sandbox):
        async with open_sandbox() as sandbox:
            assert await get_command_output(sandbox, r"printf 'a\0b\377c'") == "a\ufffdb\ufffdc"
            command = "echo first; head -c 1000000000 /dev/zero; echo last"
            output = await get_command_output(sandbox, command, max_output_bytes=12)
            assert output == "first\n\n[... 999999999 bytes left out ...]\n\ufffdlast\n"

    async def test_complete_lines_are_streamed_while_the_command_runs(self, open_sandbox):
        async with open_sandbox() as sandbox:
            lines = []

            async def record_line(line):
                lines.append(line)
                if line == "waiting":
                    await sandbox.write_file("go", b"")

            command = "echo waiting; until [ -e go ]; do sleep 0.02; done; printf '%01000000d\\n' 0; printf end"
            result = await sandbox.run_command(command, on_line=record_line, max_output_bytes=100)
            assert lines == ["waiting", "0" * 1_000_000, "end"]
            assert result.output.endswith("0\nend")
            assert len(result.output) < 200

    async def test_timeout_and_cancellation_kill_all_processes_of_the_command(self, open_sandbox):
        command = "(exec -a marked-process sleep 999) & setsid bash -c 'exec -a marked-process sleep 999' & sleep 999"
        async with open_sandbox() as sandbox:
            result = await sandbox.run_command(f"echo started; {command}", timeout=1)
            assert result.has_timed_out
            assert not result.is_success
            assert result.output == "started\n\n[Killed: it ran for more than 1 seconds]\n"
            await wait_until_async(lambda: has_no_marked_process(sandbox))

            command_task = asyncio.create_task(sandbox.run_command(command))
            wait_for_start = f"until [ $({LIST_MARKED_PROCESSES_COMMAND} | wc -l) -ge 3 ]; do sleep 0.02; done"
            await get_command_output(sandbox, wait_for_start)
            command_task.cancel()
            await wait_until_async(lambda: has_no_marked_process(sandbox))

    async def test_daemon_outlives_its_command_but_not_the_sandbox(self, open_sandbox):
        start_daemon = "setsid bash -c 'while :; do seq 20000; echo >> ticks; sleep 0.01; done' &"
        async with open_sandbox() as sandbox:
            await get_command_output(sandbox, start_daemon)
            await get_command_output(sandbox, "until [ -e ticks ] && [ $(wc -l < ticks) -gt 20 ]; do sleep 0.02; done")
        async with open_sandbox() as sandbox:
            assert await get_command_output(sandbox, "rm ticks; sleep 0.3; ls") == ""

    async def test_file_transfer_preserves_content_and_mode(self, open_sandbox):
        data = random.Random(1).randbytes(12_000_000)
        async with open_sandbox() as sandbox:
            await sandbox.write_file("a/b/é", data)
            checksum_output = await get_command_output(sandbox, "sha256sum < a/b/é")
            assert checksum_output.split()[0] == hashlib.sha256(data).hexdigest()
            assert await sandbox.read_file(f"{CHECKOUT_DIRECTORY}/a/b/é", max_bytes=len(data)) == data

            await sandbox.write_file("script", b"#!/bin/sh\necho the longer one\n", is_executable=True)
            await sandbox.write_file("script", b"#!/bin/sh\necho two\n")
            assert await get_command_output(sandbox, "./script; mkfifo pipe") == "two\n"

            expected_errnos = {"a/b/é": errno.EFBIG, "missing": errno.ENOENT, "a": errno.EISDIR, "pipe": errno.EINVAL}
            for path, expected_errno in expected_errnos.items():
                with pytest.raises(OSError) as exception_info:
                    await sandbox.read_file(path)
                assert exception_info.value.errno == expected_errno
                assert exception_info.value.filename == path
            with pytest.raises(OSError):
                await sandbox.write_file("/usr/new", data)

    async def test_memory_limit_kills_only_the_largest_command(self, open_sandbox):
        async with open_sandbox(memory_mb=150) as sandbox:
            other_task = asyncio.create_task(get_command_output(sandbox, "until [ -e done ]; do sleep 0.1; done"))
            reserve_address_space = "import mmap; mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE, 0)"
            await get_command_output(sandbox, ["python3", "-c", reserve_address_space])

            result = await sandbox.run_command(["python3", "-c", ALLOCATE_MEMORY_SCRIPT])
            assert not result.is_success
            assert "more than its 150 MB of memory" in result.output
            await sandbox.write_file("done", b"")
            await other_task

            env = {"SCRIPT": ALLOCATE_MEMORY_SCRIPT}
            output = await get_command_output(sandbox, 'setsid python3 -c "$SCRIPT" & wait', env=env)
            assert "A background process was killed: the sandbox used more than its 150 MB" in output

    async def test_process_limit_kills_the_command_but_not_the_sandbox(self, open_sandbox):
        async with open_sandbox(sandbox_processes=30) as sandbox:
            result = await sandbox.run_command("for i in $(seq 200); do sleep 60 & done; wait")
            assert not result.is_success
            assert "more than 30 processes" in result.output
            assert await get_command_output(sandbox, "echo alive") == "alive\n"

    @pytest.mark.parametrize("directory", ["~", "/tmp"])
    async def test_disk_limit_stops_the_sandbox_but_allows_reads(self, open_sandbox, directory):
        async with open_sandbox(sandbox_disk_mb=5) as sandbox:
            await get_command_output(sandbox, "echo kept > work; truncate -s 1G sparse")
            with pytest.raises(DiskLimitError, match=r"limit is 5 MB \(KIT_SANDBOX_DISK_MB\)"):
                await sandbox.run_command(f"head -c 8M /dev/urandom > {directory}/large; sleep 60")
            with pytest.raises(DiskLimitError):
                await sandbox.write_file("more", b"")
            assert await sandbox.read_file("work") == b"kept\n"

    async def test_command_is_unprivileged_and_cannot_access_the_helper(self, open_sandbox):
        async with open_sandbox() as sandbox:
            assert await get_command_output(sandbox, "id -u") != "0\n"
            assert await get_command_output(sandbox, "grep CapEff /proc/self/status") == "CapEff:\t0000000000000000\n"
            assert await get_command_output(sandbox, "ls /proc/$$/fd; true") == "0\n1\n2\n"
            for entry in ("fd/3", "mem", "environ"):
                assert "Permission denied" in (await sandbox.run_command(f"cat /proc/$PPID/{entry}")).output
                with pytest.raises(OSError):
                    await sandbox.read_file(f"/proc/self/{entry}")
            ptrace_seize_script = "import ctypes, os; print(ctypes.CDLL(None).ptrace(0x4206, os.getppid(), 0, 0))"
            assert await get_command_output(sandbox, ["python3", "-c", ptrace_seize_script]) == "-1\n"

    async def test_the_workers_environment_stays_outside(self, open_sandbox, monkeypatch):
        monkeypatch.setenv("KIT_GITLAB_TOKEN", "canary-token")
        monkeypatch.setenv("HTTPS_PROXY", "http://user:canary-password@127.0.0.1:1")
        async with open_sandbox() as sandbox:
            result = await sandbox.run_command("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline")
            assert "HOME=" in result.output
            assert "canary" not in result.output

    async def test_exposed_port_relays_large_and_concurrent_connections(self, open_sandbox):
        async def echo_input(reader, writer):
            writer.write(await reader.read())
            await writer.drain()

        async with open_sandbox() as sandbox:
            async with sandbox.expose_port(echo_input) as port:
                assert await get_command_output(sandbox, ["python3", "-c", ECHO_CLIENT_SCRIPT, str(port)]) == "True\n"
            assert "refused" in (await sandbox.run_command(f": </dev/tcp/127.0.0.1/{port}")).output
            async with http.serve_asgi_app(sandbox, PlainTextResponse("served")) as url:
                assert await get_command_output(sandbox, ["python3", "-c", FETCH_URL_SCRIPT, url]) == "served"

    async def test_ports_of_the_worker_are_unreachable(self, open_sandbox):
        async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1") as server:
            port = server.sockets[0].getsockname()[1]
            async with open_sandbox() as sandbox:
                assert "refused" in (await sandbox.run_command(f": </dev/tcp/127.0.0.1/{port}")).output
                command = ["python3", "-c", FETCH_URL_SCRIPT, f"http://127.0.0.1:{port}"]
                result = await sandbox.run_command(command, env={"no_proxy": ""})
                assert f"[Network: 127.0.0.1:{port} is not on the allow-list" in result.output

    async def test_volume_is_private_and_persists_until_deleted(self, open_sandbox, backend, volume_names):
        volume_name, other_volume_name, _ = volume_names
        async with open_sandbox() as sandbox:
            await sandbox.write_file("kept", b"")
        with pytest.raises(SandboxError, match="job has ended"):
            await sandbox.run_command("true")
        async with open_sandbox(other_volume_name) as sandbox:
            assert await get_command_output(sandbox, "ls") == ""
        async with open_sandbox() as sandbox:
            assert await get_command_output(sandbox, "ls") == "kept\n"
        last_use_time = (await backend.list_volumes())[volume_name]
        assert datetime.now(UTC) - last_use_time < timedelta(minutes=10)

        await backend.delete_volume(volume_name)
        await backend.delete_volume(volume_name)  # Deletion is idempotent.
        assert volume_name not in await backend.list_volumes()
        async with open_sandbox() as sandbox:
            assert await get_command_output(sandbox, "ls") == ""

    async def test_copy_is_independent_of_its_source(self, open_sandbox, backend, volume_names):
        source_name, first_copy_name, second_copy_name = volume_names
        assert not await backend.copy_volume(source_name, first_copy_name)
        async with open_sandbox(source_name) as sandbox:
            command = "mkdir d; echo one > d/a; echo original > b; ln -s /etc/passwd link; chmod 700 d/a"
            await get_command_output(sandbox, command)
        if not await backend.copy_volume(source_name, first_copy_name):
            pytest.skip("this backend cannot copy volumes on this host")

        async with open_sandbox(first_copy_name) as sandbox:
            assert await get_command_output(sandbox, "stat -c %a d/a") == "700\n"
            assert await get_command_output(sandbox, "readlink link") == "/etc/passwd\n"
            await get_command_output(sandbox, "echo two >> d/a; rm b")
        assert await backend.copy_volume(first_copy_name, second_copy_name)
        async with open_sandbox(source_name) as sandbox:
            assert await get_command_output(sandbox, "cat d/a b; echo later > d/a") == "one\noriginal\n"

        await backend.delete_volume(source_name)
        await backend.delete_volume(first_copy_name)
        async with open_sandbox(second_copy_name) as sandbox:
            assert await get_command_output(sandbox, "cat d/a") == "one\ntwo\n"
            assert await get_command_output(sandbox, "ls") == "d\nlink\n"

    async def test_takeover_by_another_worker_stops_the_old_sandbox(self, open_sandbox, second_backend):
        async with open_sandbox() as old_sandbox:
            writer_task = asyncio.create_task(old_sandbox.run_command("while :; do touch old; sleep 0.01; done"))
            await get_command_output(old_sandbox, "until [ -e old ]; do sleep 0.02; done")
            async with open_sandbox(backend=second_backend) as new_sandbox:
                assert await get_command_output(new_sandbox, "rm old; sleep 0.3; ls") == ""
                with pytest.raises(SandboxError, match="The sandbox stopped"):
                    await writer_task
