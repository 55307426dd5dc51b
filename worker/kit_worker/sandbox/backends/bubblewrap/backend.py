"""Runs the helper under bwrap, as PID 1 of new namespaces and never as the host's root user."""

import asyncio
import os
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import structlog

from kit_core.disk import is_disk_full, translate_full_disk
from kit_core.errors import DiskFullError
from kit_worker.guest.helper import DEDICATED_USER_VARIABLE, TAKEOVER_FD_VARIABLE
from kit_worker.sandbox.backends.bubblewrap.command_line import BwrapArgument, VolumeMount, VolumePath, build_argv
from kit_worker.sandbox.backends.bubblewrap.mounts import (
    HELPER_BYTECODE_PATH,
    SANDBOX_UID,
    HostMounts,
    build_host_mounts,
    build_injected_files,
)
from kit_worker.sandbox.backends.bubblewrap.volumes import HostVolumeStore
from kit_worker.sandbox.child_process import NOBODY_UID, ChildProcess, spawn_child_process
from kit_worker.sandbox.interface import WORKSPACE_DIRECTORY, DiskLimitError, HelperStream, SandboxError, SandboxSpec
from kit_worker.sandbox.settings import SandboxSettings

log = structlog.get_logger()

_TAKEOVER_TIMEOUT_SECONDS = 60
_TAKEOVER_POLL_SECONDS = 0.02
_ISOLATION_OPTIONS = f"""
    --unshare-all --unshare-user --uid {SANDBOX_UID} --gid {SANDBOX_UID} --hostname sandbox --cap-drop ALL
    --as-pid-1 --die-with-parent --new-session --proc /proc --dev /dev
"""
# These directories are on the volume, because a tmpfs would use memory that is charged to no process.
_SCRATCH_MOUNTS = frozendict({"/tmp": "scratch/tmp", "/var/tmp": "scratch/tmp", "/dev/shm": "scratch/shm"})
_CONTAINER_REMEDY = "or set KIT_SANDBOX=container"


def _explain_bwrap_error(stderr: str) -> str:
    """Return `stderr`, followed by the cause and the remedy if it reports a known restriction of the host."""
    if "setting up uid map" in stderr or "RTM_NEWADDR" in stderr:
        return (
            f"{stderr}. AppArmor keeps bwrap from using user namespaces, as on Ubuntu 24.04: load the profile "
            f"bwrap-userns-restrict from the package apparmor-profiles, {_CONTAINER_REMEDY}"
        )
    if "namespace" in stderr and "bwrap:" in stderr:
        return (
            f"{stderr}. This host refuses user namespaces: allow them (sysctl user.max_user_namespaces, "
            f"kernel.unprivileged_userns_clone, or a container's seccomp profile), {_CONTAINER_REMEDY}"
        )
    if "mount proc" in stderr:
        return f"{stderr}. Part of /proc is masked, as in most containers and pods: use another KIT_SANDBOX"
    return stderr


@dataclass(frozen=True, slots=True)
class _HostInfo:
    bwrap_path: str
    bwrap_help: str  # the output of `bwrap --help`, which lists the options of the installed release
    mounts: HostMounts


class BubblewrapBackend:
    """A `SandboxBackend` whose volumes are directories under `data_dir`."""

    def __init__(self, settings: SandboxSettings, data_dir: Path) -> None:
        self._settings = settings
        self._data_dir = data_dir
        self._is_root = os.geteuid() == 0
        self._volumes = HostVolumeStore(data_dir.resolve() / "sandboxes", NOBODY_UID if self._is_root else None)
        self._host_info: _HostInfo | None = None
        self._is_overlay_usable = None if settings.sandbox_overlay else False  # None until it has been probed

    @asynccontextmanager
    async def open_stream(self, volume_name: str, spec: SandboxSpec) -> AsyncIterator[HelperStream]:
        async with AsyncExitStack() as stack:
            try:
                host_info = await self._inspect_host()
                command = [host_info.mounts.python_path, "-I", "-S", HELPER_BYTECODE_PATH]
                child = await stack.enter_async_context(self._spawn_bwrap(volume_name, command))
            except OSError as error:
                if isinstance(full_disk_error := translate_full_disk(error), DiskFullError):
                    raise full_disk_error from error
                raise SandboxError(f"The sandbox cannot start: {error}") from error
            try:
                yield child
            except SandboxError as error:
                # bwrap has one exit code for every mount failure, so only the free space identifies a full disk.
                if not isinstance(error, DiskLimitError) and is_disk_full(self._volumes.root):
                    raise DiskFullError(str(error)) from error
                raise

    async def copy_volume(self, source_name: str, volume_name: str) -> bool:
        """Create `volume_name` as an overlay on the layers of `source_name` if possible, and otherwise with `cp`."""
        volumes = self._volumes
        source_identity = volumes.get_identity(source_name)
        if source_identity is None or volumes.get_directory(volume_name).exists():
            return False
        draft_name = _generate_draft_name()  # A copy that a crash interrupts never appears under `volume_name`.
        try:
            has_shared_layers = await self._can_use_overlay() and await asyncio.to_thread(
                volumes.share_layers, source_name, draft_name
            )
            if not has_shared_layers and not await self._copy_files(source_name, draft_name):
                return False
            return await asyncio.to_thread(
                volumes.publish_volume, draft_name, volume_name, source_name, source_identity
            )
        except OSError as error:
            log.warning("volume copy failed", source=source_name, volume=volume_name, error=str(error))
            return False
        finally:
            await self.delete_volume(draft_name)

    async def delete_volume(self, volume_name: str) -> None:
        await _retry_until_unlocked(self._volumes.delete_volume, volume_name)

    async def list_volumes(self) -> dict[str, datetime]:
        return await asyncio.to_thread(self._volumes.get_last_use_times)

    async def _inspect_host(self) -> _HostInfo:
        """Find bwrap and the host paths to mount, and cache the result. Raises SandboxError."""
        if not self._host_info:
            if not (bwrap_path := shutil.which("bwrap")):
                raise SandboxError(f"bubblewrap is not installed: run `apt install bubblewrap`, {_CONTAINER_REMEDY}")
            process = await asyncio.create_subprocess_exec(bwrap_path, "--help", stdout=asyncio.subprocess.PIPE)
            stdout, _ = await process.communicate()
            mounts = build_host_mounts(self._settings.sandbox_mounts, self._data_dir)
            self._host_info = _HostInfo(bwrap_path, stdout.decode(), mounts)
        return self._host_info

    def _build_volume_mount(self, volume_name: str, mount_point: str, *, is_writable: bool = True) -> VolumeMount:
        layers = self._volumes.list_layers(volume_name)
        return VolumeMount(layers, self._volumes.get_directory(volume_name) / "own", mount_point, is_writable)

    @asynccontextmanager
    async def _spawn_bwrap(
        self, volume_name: str, command: Sequence[str], extra_mounts: Sequence[VolumeMount] = ()
    ) -> AsyncIterator[ChildProcess]:
        """Lock `volume_name`, evicting the sandbox that uses it, and start `command` in a new sandbox on it."""
        host_info = await self._inspect_host()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(asyncio.to_thread, self._volumes.release_volume, volume_name)
            # The worker closes its copy of the lock once the sandbox has inherited it, so a stalled worker holds none.
            with ExitStack() as inherited_files:
                lock_file = await _retry_until_unlocked(self._volumes.acquire_volume, volume_name)
                lock_fd = inherited_files.enter_context(lock_file).fileno()
                inherited_fds = [lock_fd]
                workspace_mount = self._build_volume_mount(volume_name, WORKSPACE_DIRECTORY)
                arguments: list[BwrapArgument] = [*_ISOLATION_OPTIONS.split()]
                if "--disable-userns" in host_info.bwrap_help:
                    arguments.append("--disable-userns")
                for mount_point, relative_path in _SCRATCH_MOUNTS.items():
                    arguments += ["--bind", VolumePath(workspace_mount.own_directory, relative_path), mount_point]
                arguments += [*host_info.mounts.arguments, *extra_mounts, workspace_mount]
                for path, content in build_injected_files().items():
                    content_fd = inherited_files.enter_context(tempfile.TemporaryFile()).fileno()
                    os.pwrite(content_fd, content, 0)
                    inherited_fds.append(content_fd)
                    arguments += ["--file", str(content_fd), path]
                arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/", "--", *command]
                # The environment is minimal, because bwrap's own is readable in the sandbox even with --clearenv.
                env = {
                    "PATH": host_info.mounts.search_path,
                    "USER": "kit",
                    TAKEOVER_FD_VARIABLE: str(lock_fd),
                    DEDICATED_USER_VARIABLE: "1",
                }
                supports_overlay = "--overlay" in host_info.bwrap_help
                argv = build_argv(
                    host_info.bwrap_path, arguments, is_root=self._is_root, supports_overlay=supports_overlay
                )
                child = await stack.enter_async_context(
                    spawn_child_process(argv, env=env, pass_fds=inherited_fds, explain_stderr=_explain_bwrap_error)
                )
            yield child

    async def _try_command(
        self, volume_name: str, command: Sequence[str], extra_mounts: Sequence[VolumeMount] = ()
    ) -> bool:
        """Run `command` in a sandbox on `volume_name`, and return whether it succeeded."""
        async with self._spawn_bwrap(volume_name, command, extra_mounts) as child:
            if await child.process.wait():
                log.info("volume copy command failed", command=command[0], error=await child.get_exit_reason())
            return child.process.returncode == 0

    async def _copy_files(self, source_name: str, draft_name: str) -> bool:
        """Copy the files of `source_name` into `draft_name`, and return whether the copy is complete."""
        # cp runs in a sandbox, so a symlink that an agent creates during the copy cannot lead to a host file.
        source_mount = self._build_volume_mount(source_name, "/source", is_writable=False)
        command = ["cp", "-a", "--reflink=auto", "/source/.", WORKSPACE_DIRECTORY]
        if not await self._try_command(draft_name, command, [source_mount]):
            return False
        # If the layers differ, a concurrent copy has moved the files that cp had to read into a new layer.
        return self._volumes.list_layers(source_name) == source_mount.layers

    async def _can_use_overlay(self) -> bool:
        """Probe once whether overlays work. They need Linux 5.11, and both the host and the file system can refuse."""
        if self._is_overlay_usable is None:
            lower_name, upper_name = _generate_draft_name(), _generate_draft_name()
            directory = f"{WORKSPACE_DIRECTORY}/a"
            try:
                self._is_overlay_usable = (
                    await self._try_command(lower_name, ["mkdir", "-p", f"{directory}/b"])
                    and await asyncio.to_thread(self._volumes.share_layers, lower_name, upper_name)
                    and await self._try_command(upper_name, ["sh", "-c", f"rm -r {directory} && mkdir {directory}"])
                )
            finally:
                await self.delete_volume(lower_name)
                await self.delete_volume(upper_name)
        return self._is_overlay_usable


def _generate_draft_name() -> str:
    return f"draft-{uuid.uuid4().hex}"


async def _retry_until_unlocked[T](operation: Callable[[str], T | None], volume_name: str) -> T:
    """Call `operation(volume_name)` in a thread until its result is truthy. Raises SandboxError on timeout."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _TAKEOVER_TIMEOUT_SECONDS
    while not (result := await asyncio.to_thread(operation, volume_name)):
        if loop.time() > deadline:
            raise SandboxError(
                f"An earlier sandbox did not release the volume {volume_name} in {_TAKEOVER_TIMEOUT_SECONDS} seconds"
            )
        await asyncio.sleep(_TAKEOVER_POLL_SECONDS)
    return result
