"""Runs the helper in a Podman or Docker container with no network, no capabilities and a read-only root file system.

Volumes are the engine's named volumes, so the engine can be remote. The engine records no time of use, so each volume
has a stamp file in the data directory: its mtime is the last use, and its content marks the volume as initialized.
"""

import asyncio
import hashlib
import os
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import structlog

from kit_core.errors import DiskFullError
from kit_worker.sandbox.child_process import HELPER_SOURCE, NOBODY_UID, ChildProcess, spawn_child_process
from kit_worker.sandbox.interface import (
    HOME_DIRECTORY,
    WORKSPACE_DIRECTORY,
    HelperStream,
    SandboxError,
    SandboxSpec,
    validate_volume_name,
)
from kit_worker.sandbox.settings import SandboxSettings

log = structlog.get_logger()

# The engine's limits are above the helper's, which must trigger first because the helper can report a reason.
_MEMORY_HEADROOM_MB = 64
_PROCESS_HEADROOM_COUNT = 64
_ENGINE_TIMEOUT_SECONDS = 1800
_READY_STAMP = "ready"
_ISOLATION_OPTIONS = """
    --rm --pull=never --network=none --read-only --cap-drop=ALL --security-opt=no-new-privileges
    --log-driver=none --no-healthcheck --workdir=/
"""
# Unless these variables are set, both engines copy the host's proxy settings, with passwords, into the container.
_EMPTY_PROXY_OPTIONS = tuple(
    f"--env={variable}="
    for scheme in ("http", "https", "ftp", "all")
    for variable in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
)
# The variables of the worker's environment that the engine's CLI receives.
_ENGINE_VARIABLE_REGEX = re.compile(
    r"PATH|HOME|USER|TMPDIR|(XDG|DOCKER|CONTAINERS?|DBUS|REGISTRY|SSL)_.*|.*_PROXY", re.IGNORECASE
)
# Stricter than the engines: a project must not inject an option, or one of Podman's transports for host files.
_IMAGE_REGEX = re.compile(r"(\w[\w.-]*(:\d+)?/)?\w[\w.-]*(/[\w.-]+)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.ASCII)
_MAX_IMAGE_LENGTH = 300
_LOCAL_TRANSPORTS = (
    "dir:",
    "oci:",
    "oci-archive:",
    "docker-archive:",
    "docker-daemon:",
    "containers-storage:",
    "tarball:",
)
# Docker resets the owner of an empty volume to root, so the script also creates the home directory.
_INITIALIZE_VOLUME_SCRIPT = f"""
import os
os.mkdir({HOME_DIRECTORY!r})
for path in ({HOME_DIRECTORY!r}, {WORKSPACE_DIRECTORY!r}):
    os.chown(path, {NOBODY_UID}, {NOBODY_UID})
"""


def _explain_engine_error(stderr: str) -> str:
    if "python3" in stderr and "found" in stderr:
        return f"{stderr}. A sandbox's image needs python3, 3.7 or later"
    return stderr


class ContainerBackend:
    """A `SandboxBackend` that runs the `podman` or `docker` CLI."""

    def __init__(self, settings: SandboxSettings, data_dir: Path) -> None:
        self._settings = settings
        self._stamp_directory = data_dir.resolve() / "containers"
        # The hash separates installations that share an engine.
        self._name_prefix = f"kit-{hashlib.sha256(bytes(self._stamp_directory)).hexdigest()[:8]}-"
        self._engine_env = {name: value for name, value in os.environ.items() if _ENGINE_VARIABLE_REGEX.fullmatch(name)}
        self._available_images: set[str] = set()

    @asynccontextmanager
    async def open_stream(self, volume_name: str, spec: SandboxSpec) -> AsyncIterator[HelperStream]:
        stamp_path = self._get_stamp_path(volume_name)
        is_ready = self._is_volume_ready(volume_name)
        image = await self._ensure_image(spec.image)
        if is_ready:
            await self._remove_container(volume_name)
            stamp_path.touch()
        else:
            await self._create_volume(volume_name, image)
            stamp_path.write_text(_READY_STAMP)
        memory_limit = f"{self._settings.get_memory_limit_mb(spec) + _MEMORY_HEADROOM_MB}m"
        options = [
            f"--memory={memory_limit}",
            f"--memory-swap={memory_limit}",
            "--shm-size=1g",
            f"--pids-limit={self._settings.sandbox_processes + _PROCESS_HEADROOM_COUNT}",
            "--interactive",
            "--init=false",
            "--volume=/tmp",
            "--env=USER=nobody",
            "--entrypoint=python3",
        ]
        arguments = self._build_run_arguments(volume_name, NOBODY_UID, *options, image, "-I", "-S", "-c", HELPER_SOURCE)
        try:
            async with self._spawn_engine(*arguments) as child:
                try:
                    yield child
                except SandboxError as error:
                    if child.has_reported_full_disk():
                        raise DiskFullError("the container engine failed at `run`") from error
                    raise
        finally:
            with suppress(FileNotFoundError):
                os.utime(stamp_path)

    async def copy_volume(self, source_name: str, volume_name: str) -> bool:
        if not self._is_volume_ready(source_name) or self._is_volume_ready(volume_name):
            return False
        try:
            image = await self._ensure_image(None)
            await self._create_volume(volume_name, image)
            options = [f"--volume={self._get_resource_name(source_name)}:/source:ro", "--entrypoint=cp"]
            command = [image, "-a", "/source/.", WORKSPACE_DIRECTORY]
            await self._run_engine(*self._build_run_arguments(volume_name, NOBODY_UID, *options, *command))
            # If the source was deleted meanwhile, the engine has mounted a new, empty volume under its name.
            if not self._is_volume_ready(source_name):
                raise SandboxError("the source volume was deleted during the copy")
        except (SandboxError, DiskFullError) as error:
            log.warning("volume copy failed", source=source_name, volume=volume_name, error=str(error))
            await self.delete_volume(volume_name)
            return False
        self._get_stamp_path(volume_name).write_text(_READY_STAMP)
        return True

    async def delete_volume(self, volume_name: str) -> None:
        stamp_path = self._get_stamp_path(volume_name)
        await self._remove_container(volume_name)
        with suppress(FileNotFoundError):
            os.truncate(stamp_path, 0)  # If the deletion is interrupted, the volume is still listed, but never reused.
        await self._run_engine("volume", "rm", self._get_resource_name(volume_name), ignored_error_regex="no such")
        stamp_path.unlink(missing_ok=True)

    async def list_volumes(self) -> dict[str, datetime]:
        return {
            stamp_path.name: datetime.fromtimestamp(stamp_path.stat().st_mtime, UTC)
            for stamp_path in self._stamp_directory.glob("*")
        }

    def _get_resource_name(self, volume_name: str) -> str:
        """Return the engine's name for the volume and for its container, so only one container can use it at a time."""
        return self._name_prefix + validate_volume_name(volume_name)

    def _get_stamp_path(self, volume_name: str) -> Path:
        return self._stamp_directory / validate_volume_name(volume_name)

    def _is_volume_ready(self, volume_name: str) -> bool:
        stamp_path = self._get_stamp_path(volume_name)
        return stamp_path.exists() and stamp_path.read_text() == _READY_STAMP

    def _find_engine(self) -> str:
        """Return the path of the engine's executable. Raises SandboxError if it is not installed."""
        candidates = [self._settings.sandbox_engine] if self._settings.sandbox_engine else ["podman", "docker"]
        for candidate in candidates:
            if engine_path := shutil.which(candidate):
                return engine_path
        raise SandboxError(f"KIT_SANDBOX=container needs {' or '.join(candidates)}, which is not installed")

    def _spawn_engine(self, *arguments: str) -> AbstractAsyncContextManager[ChildProcess]:
        argv = [self._find_engine(), *arguments]
        return spawn_child_process(argv, env=self._engine_env, explain_stderr=_explain_engine_error)

    async def _run_engine(self, *arguments: str, ignored_error_regex: str | None = None) -> None:
        """Run the engine with `arguments` to completion.

        If it fails, raises SandboxError or DiskFullError, unless its stderr matches `ignored_error_regex`.
        """
        subcommand = arguments[0]
        async with self._spawn_engine(*arguments) as child:
            try:
                async with asyncio.timeout(_ENGINE_TIMEOUT_SECONDS):
                    await child.reader.read()
                    exit_code = await child.process.wait()
            except TimeoutError:
                raise SandboxError(
                    f"The container engine did not finish `{subcommand}` in {_ENGINE_TIMEOUT_SECONDS} seconds"
                ) from None
            if exit_code == 0:
                return
            reason = await child.get_exit_reason()
            if ignored_error_regex and re.search(ignored_error_regex, reason, re.IGNORECASE):
                return
            if child.has_reported_full_disk():
                raise DiskFullError(f"the container engine failed at `{subcommand}`")
            raise SandboxError(f"The container engine failed at `{subcommand}`: {reason}")

    async def _ensure_image(self, image: str | None) -> str:
        """Validate `image`, by default KIT_SANDBOX_IMAGE, pull it if the engine lacks it, and return its name."""
        image = image or self._settings.sandbox_image
        if len(image) > _MAX_IMAGE_LENGTH or not _IMAGE_REGEX.fullmatch(image) or image.startswith(_LOCAL_TRANSPORTS):
            raise SandboxError(f"{image[:80]!r} is not a valid image name")
        if image not in self._available_images:
            try:
                await self._run_engine("image", "inspect", image)
            except SandboxError:
                await self._run_engine("pull", "--quiet", image)
            self._available_images.add(image)
        return image

    def _build_run_arguments(self, volume_name: str, uid: int, *arguments: str) -> list[str]:
        """Return the arguments that run an isolated container as `uid` on `volume_name`, followed by `arguments`."""
        resource_name = self._get_resource_name(volume_name)
        return [
            "run",
            *_ISOLATION_OPTIONS.split(),
            *_EMPTY_PROXY_OPTIONS,
            f"--name={resource_name}",
            f"--user={uid}:{uid}",
            f"--volume={resource_name}:{WORKSPACE_DIRECTORY}",
            *arguments,
        ]

    async def _remove_container(self, volume_name: str) -> None:
        """Kill and remove the container that uses `volume_name`, if any. Another worker may have started it."""
        container_name = self._get_resource_name(volume_name)
        await self._run_engine("kill", container_name, ignored_error_regex="no such|not running|running containers")
        await self._run_engine("rm", "--force", "--volumes", container_name, ignored_error_regex="no such|in progress")

    async def _create_volume(self, volume_name: str, image: str) -> None:
        """Create `volume_name`, owned by nobody, in place of any incomplete one. The caller marks it as ready."""
        stamp_path = self._get_stamp_path(volume_name)
        if stamp_path.exists():
            await self.delete_volume(volume_name)
        self._stamp_directory.mkdir(parents=True, exist_ok=True)
        stamp_path.touch()
        arguments = ["--cap-add=CHOWN", "--entrypoint=python3", image, "-I", "-c", _INITIALIZE_VOLUME_SCRIPT]
        await self._run_engine(*self._build_run_arguments(volume_name, 0, *arguments))
