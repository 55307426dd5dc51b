"""The bubblewrap backend: the conformance suite, and then its mounts, process cleanup and layered volumes."""

import ast
import asyncio
import os
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from kit_worker.sandbox import SandboxSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.child_process import HELPER_SOURCE
from kit_worker.sandbox.interface import SandboxError
from tests.support.sandbox_conformance import SandboxConformanceSuite, get_command_output, wait_until_async
from tests.support.sandbox_process import start_sandbox_process


@pytest.fixture
def settings():
    return SandboxSettings()


@pytest.fixture
def backend(settings, tmp_path):
    """A backend with the same data directory as `open_sandbox`."""
    return create_sandbox_backend(settings, tmp_path / "data")


class TestBubblewrap(SandboxConformanceSuite):
    pass


class TestWithoutOverlays:
    volume_names = SandboxConformanceSuite.volume_names
    open_sandbox = SandboxConformanceSuite.open_sandbox
    test_copy_is_independent_of_its_source = SandboxConformanceSuite.test_copy_is_independent_of_its_source

    @pytest.fixture
    def settings(self):
        return SandboxSettings(sandbox_overlay=False)


async def test_sandbox_has_host_tools_but_no_private_files(open_sandbox, tmp_path):
    async with open_sandbox() as sandbox:
        command = "python -V && python3 -m venv --without-pip v && v/bin/python -c 'import ssl' && git init"
        await get_command_output(sandbox, command)
        assert await get_command_output(sandbox, "whoami") == "kit\n"
        assert await get_command_output(sandbox, "locale charmap") == "UTF-8\n"
        assert await get_command_output(sandbox, "getent hosts sandbox | wc -l") == "1\n"
        for path in (tmp_path, __file__, "/etc/shadow", "/etc/ssl/private", "/etc/ssh", Path.home() / ".bashrc"):
            assert not (await sandbox.run_command(["test", "-e", str(path)])).is_success, path
        for path in ("/new", "/usr/new", "/dev/new", "/etc/passwd", "/run/kit/helper.pyc"):
            assert "Read-only" in (await sandbox.run_command(f"echo >> {path}")).output
        assert await get_command_output(sandbox, "kill -STOP 1; kill -KILL 1; kill -INT 1; echo alive") == "alive\n"
        await sandbox.write_file("created", b"")
    assert next(tmp_path.rglob("created")).stat().st_uid != 0


async def test_rlimit_stops_forks_that_outpace_the_limit_check(open_sandbox):
    fork_script = "import os, time\nfor n in range(500):\n  if not os.fork(): time.sleep(60)\n  print(n, flush=True)"
    async with open_sandbox(sandbox_processes=20) as sandbox:
        assert await get_command_output(sandbox, "ulimit -Hu") == "52\n"
        assert await get_command_output(sandbox, "ulimit -v") == "unlimited\n"
        assert "\n52\n" not in (await sandbox.run_command(["python3", "-c", fork_script])).output


async def test_temporary_files_are_deleted_between_sandboxes(open_sandbox):
    async with open_sandbox() as sandbox:
        await get_command_output(sandbox, "touch /tmp/a /dev/shm/b")
    async with open_sandbox() as sandbox:
        assert not (await sandbox.run_command("test -e /tmp/a || test -e /dev/shm/b")).is_success


async def test_operator_mounts_are_read_only_and_on_the_search_path(open_sandbox, tmp_path):
    tool_path = tmp_path / "tools/bin/greet"
    tool_path.parent.mkdir(parents=True)
    tool_path.write_text("#!/bin/sh\necho hello\n")
    tool_path.chmod(0o755)
    async with open_sandbox(sandbox_mounts=f" {tmp_path}/tools, ") as sandbox:
        assert await get_command_output(sandbox, "greet") == "hello\n"
        assert "Read-only" in (await sandbox.run_command(f"rm -f {tool_path}")).output


@pytest.mark.parametrize("mount", ["/", "/etc", "{home}", "{tmp}", "{tmp}/data/sandboxes", "{tmp}/missing", "relative"])
async def test_unsafe_or_invalid_mount_is_rejected(open_sandbox, tmp_path, mount):
    (tmp_path / "data/sandboxes").mkdir(parents=True)
    with pytest.raises(SandboxError, match="KIT_SANDBOX_MOUNTS"):
        async with open_sandbox(sandbox_mounts=mount.format(home=Path.home(), tmp=tmp_path)):
            pass


async def test_missing_bwrap_error_names_the_package(open_sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="apt install bubblewrap"):
        async with open_sandbox():
            pass


async def test_denied_user_namespace_error_names_the_remedy(open_sandbox, monkeypatch):
    # The fake bwrap must be outside /tmp, which the launcher mounts over if the worker is root.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        fake_bwrap = Path(directory, "bwrap")
        fake_bwrap.write_text("#!/bin/sh\n[ $1 = --help ] || echo 'bwrap: setting up uid map: Permission denied' >&2\n")
        for path in (fake_bwrap, fake_bwrap.parent):
            path.chmod(0o755)
        monkeypatch.setenv("PATH", directory)
        with pytest.raises(SandboxError, match=r"uid map.*AppArmor.*bwrap-userns-restrict"):
            async with open_sandbox():
                pass


def is_process_running(name):
    """Whether the command line of any process on the host starts with `name`."""
    for cmdline_path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if cmdline_path.read_bytes().startswith(name.encode()):
                return True
    return False


@pytest.mark.parametrize(
    ("signal_number", "heartbeat_timeout_seconds", "requires_takeover"),
    [(signal.SIGKILL, 600, False), (signal.SIGSTOP, 2, False), (signal.SIGSTOP, 600, True)],
    ids=["killed", "suspended", "suspended-and-replaced"],
)
async def test_nothing_outlives_a_lost_worker(
    open_sandbox, tmp_path, signal_number, heartbeat_timeout_seconds, requires_takeover
):
    daemon_name = f"{tmp_path}/data/daemon"
    command = f"touch kept; (exec -a {daemon_name} sleep 999) &"
    async with start_sandbox_process(command, tmp_path / "data", heartbeat_timeout_seconds) as worker:
        await wait_until_async(lambda: asyncio.to_thread(is_process_running, daemon_name))
        worker.send_signal(signal_number)
        if not requires_takeover:
            await wait_until_async(lambda: asyncio.to_thread(lambda: not is_process_running(daemon_name)))
        async with open_sandbox() as sandbox:
            assert not is_process_running(daemon_name)
            assert await get_command_output(sandbox, "ls") == "kept\n"


async def test_deletion_removes_all_layers_and_follows_no_symlink(open_sandbox, backend, tmp_path):
    host_file = tmp_path / "host/file"
    host_file.parent.mkdir()
    host_file.touch(0o400)
    async with open_sandbox() as sandbox:
        await get_command_output(sandbox, f"ln -s {host_file.parent} /tmp/link; ln -s {host_file.parent} link")
        await get_command_output(sandbox, "mkdir d; touch d/file; chmod 500 d")
    assert await backend.copy_volume("lane", "copy")
    async with open_sandbox("copy") as sandbox:
        await backend.delete_volume("lane")
        assert await get_command_output(sandbox, "ls d") == "file\n"
        await backend.delete_volume("copy")
        with pytest.raises(SandboxError):
            await sandbox.run_command("true")
    store_root = tmp_path / "data/sandboxes"
    await wait_until_async(lambda: asyncio.to_thread(lambda: not os.listdir(store_root / ".trash")))
    assert sorted(path.name for path in store_root.rglob("*")) == [".layers", ".lock", ".trash"]
    assert host_file.stat().st_mode & 0o777 == 0o400


async def test_volume_in_use_or_beyond_the_layer_limit_can_be_copied(open_sandbox, backend):
    for generation in range(15):
        async with open_sandbox(f"g{generation}") as sandbox:
            await get_command_output(sandbox, f"echo {generation} >> log; rm -rf d; mkdir d; touch d/{generation}")
            if generation == 14:
                assert await backend.copy_volume("g14", "in-use-copy")
        assert await backend.copy_volume(f"g{generation}", f"g{generation + 1}")
    assert all(await asyncio.gather(*(backend.copy_volume("g15", f"concurrent-{index}") for index in range(4))))
    assert not await backend.copy_volume("g0", "in-use-copy")
    for volume_name in ("in-use-copy", "concurrent-3"):
        async with open_sandbox(volume_name) as sandbox:
            assert await get_command_output(sandbox, "wc -l < log") == "15\n"
            assert await get_command_output(sandbox, "ls d") == "14\n"


async def test_copied_directory_can_be_renamed_directly_or_after_the_hinted_command(open_sandbox, backend):
    async with open_sandbox() as sandbox:
        await get_command_output(sandbox, "git init -q; mkdir d; touch d/a; git add d")
    assert await backend.copy_volume("lane", "copy")
    async with open_sandbox("copy") as sandbox:
        result = await sandbox.run_command("git mv d e")
        if not result.is_success:
            hinted_command = result.output.split("`")[-2].replace("FOLDER", "d")
            await get_command_output(sandbox, f"{hinted_command} && git mv d e")
        assert await get_command_output(sandbox, "git ls-files") == "e/a\n"


async def test_copy_is_an_unprivileged_overlay_if_the_host_supports_one(open_sandbox, backend, tmp_path):
    mount_command = "mkdir a b c && mount -t overlay -o lowerdir=a,upperdir=b,workdir=c,userxattr overlay b"
    probe = await asyncio.create_subprocess_shell(f"unshare -Urm sh -c '{mount_command}'", cwd=tmp_path)
    if await probe.wait():
        pytest.skip("this host does not allow overlays in a user namespace")
    async with open_sandbox() as sandbox:
        await get_command_output(sandbox, "touch a")
    assert await backend.copy_volume("lane", "copy")
    async with open_sandbox("copy") as sandbox:
        assert await get_command_output(sandbox, "stat -fc %T a") == "overlayfs\n"
        assert await get_command_output(sandbox, "grep CapEff /proc/self/status") == "CapEff:\t0000000000000000\n"
        assert not (await sandbox.run_command("unshare -U true")).is_success


def test_helper_has_python_3_7_syntax():
    assert ast.parse(HELPER_SOURCE, feature_version=(3, 7))


async def test_volume_name_cannot_escape_the_data_directory(open_sandbox):
    with pytest.raises(SandboxError, match="not a valid volume name"):
        async with open_sandbox("../outside"):
            pass


@pytest.mark.slow
async def test_helper_memory_stays_bounded_during_a_large_transfer(open_sandbox):
    data = os.urandom(1_000_000) * 300
    async with open_sandbox() as sandbox:
        await sandbox.write_file("large", data)
        assert await sandbox.read_file("large", max_bytes=len(data)) == data
        peak_memory_kb = int((await get_command_output(sandbox, "grep VmHWM /proc/1/status")).split()[1])
        assert peak_memory_kb < 30_000


@pytest.mark.slow
async def test_pip_and_npm_install_through_the_proxy(open_sandbox):
    async with open_sandbox() as sandbox:
        await get_command_output(
            sandbox, "python3 -m venv v && v/bin/pip install six==1.16.0 && v/bin/python -c 'import six'"
        )
        await get_command_output(
            sandbox, "pip install --ignore-installed iniconfig && ls ~/.local/lib/*/site-packages/iniconfig"
        )
        if shutil.which("npm", path=sandbox.env["PATH"]):
            await get_command_output(
                sandbox, "npm init -y && npm install is-number@7.0.0 && node -e 'require(\"is-number\")'"
            )
