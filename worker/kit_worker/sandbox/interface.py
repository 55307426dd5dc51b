"""The protocols of a sandbox and of a sandbox backend, with their value types and errors.

A *volume* is the named, persistent directory that a sandbox sees at `WORKSPACE_DIRECTORY`. The *helper* is
`guest/helper.py`, the process that executes the worker's requests inside the sandbox.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from kit_core.errors import KitError

# Every backend mounts the volume at this path, so absolute paths that `setup` wrote stay valid in a copy of the volume.
WORKSPACE_DIRECTORY = "/workspace"
CHECKOUT_DIRECTORY = f"{WORKSPACE_DIRECTORY}/repo"
HOME_DIRECTORY = f"{WORKSPACE_DIRECTORY}/home"

type ConnectionHandler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class SandboxError(KitError):
    """The sandbox cannot start or has terminated. The message is shown on the merge request."""


class DiskLimitError(SandboxError):
    """The sandbox was stopped because it used too much disk space itself."""


@dataclass(frozen=True, slots=True)
class CommandResult:
    exit_code: int
    output: str  # stdout, merged with stderr unless `should_split_stderr` was set; truncated in the middle if too long
    stderr: str = ""
    has_timed_out: bool = False
    duration_seconds: float = 0
    kill_reason: str = ""  # describes the limit that killed the command; also appended to `output` or `stderr`

    @property
    def is_success(self) -> bool:
        return self.exit_code == 0


@dataclass(frozen=True, slots=True)
class SandboxSpec:
    """The options that a project can set. `SandboxSettings` provides their defaults and upper bounds."""

    image: str | None = None
    memory_mb: int | None = None
    should_mount_nix: bool = False  # whether the project needs a writable /nix, which a pod stores on the volume


class Sandbox(Protocol):
    """Runs commands and transfers files in a sandbox. Calls may overlap, and cancelling one kills its processes.

    Once the sandbox is over its disk limit or its disk is full, `run_command` and `write_file` raise DiskLimitError or
    DiskFullError, so a failure that the disk caused is never returned as a command's result.
    """

    env: dict[str, str]  # the environment of every command
    command_prefix: list[str]  # prepended to every command unless `should_skip_prefix` is set, such as devenv's shell
    python_argv: list[str]  # runs the helper's interpreter, which every sandbox has; it may be as old as 3.7

    async def run_command(
        self,
        command: str | Sequence[str],
        *,
        cwd: str = CHECKOUT_DIRECTORY,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        timeout: float = 600,
        max_output_bytes: int = 200_000,
        should_split_stderr: bool = False,
        should_skip_prefix: bool = False,
        on_line: Callable[[str], Awaitable[None]] | None = None,
    ) -> CommandResult:
        """Run `command`, a shell command line or an argv, and kill it after `timeout` seconds.

        `env` is added to `self.env`. `on_line` receives each complete line of output while the command runs.
        A nonzero exit code is a result. SandboxError means that the sandbox itself has terminated.
        """

    async def read_file(self, path: str, *, max_bytes: int = 10_000_000) -> bytes:
        """Return the content of `path`, absolute or relative to the checkout.

        Raises OSError, with EFBIG if the file is larger than `max_bytes`.
        """

    async def write_file(self, path: str, data: bytes, *, is_executable: bool = False) -> None:
        """Write `data` to `path`, and create its missing parent directories. Raises OSError."""

    def expose_port(self, handler: ConnectionHandler) -> AbstractAsyncContextManager[int]:
        """Listen on a loopback port in the sandbox and yield its number. `handler` runs in the worker."""


class HelperStream(Protocol):
    """The helper's standard output (`reader`) and standard input (`writer`)."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def get_exit_reason(self) -> str:
        """Return why the stream ended, such as an eviction, as a clause that completes "The sandbox stopped: "."""


class SandboxBackend(Protocol):
    """Creates sandboxes and manages their volumes. Volume names must pass `validate_volume_name`."""

    def open_stream(self, volume_name: str, spec: SandboxSpec) -> AbstractAsyncContextManager[HelperStream]:
        """Start the helper on the volume `volume_name`, created if missing. Exiting kills every process inside."""

    async def copy_volume(self, source_name: str, volume_name: str) -> bool:
        """Create `volume_name` as an independent copy of `source_name`. Returns False if that is not possible."""

    async def delete_volume(self, volume_name: str) -> None:
        """Delete `volume_name` if it exists, and terminate the sandbox that uses it."""

    async def list_volumes(self) -> dict[str, datetime]:
        """Return the time of last use of each volume that this worker can access, by name."""


def validate_volume_name(volume_name: str) -> str:
    """Return `volume_name` if it is safe as a file name and as a container name. Otherwise raise SandboxError."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,49}", volume_name):
        raise SandboxError(
            f"{volume_name!r} is not a valid volume name: use up to 50 lower-case letters, digits and dashes"
        )
    return volume_name
