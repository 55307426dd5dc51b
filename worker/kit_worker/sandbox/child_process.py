"""Spawns a local process whose stdin and stdout form a `HelperStream`, for the bubblewrap and container backends."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kit_core.disk import is_full_disk_message
from kit_worker.async_tasks import run_in_background
from kit_worker.guest import helper

HELPER_SOURCE = Path(helper.__file__).read_text()
NOBODY_UID = 65534  # the only user besides root that is in every image's /etc/passwd
_STDERR_TAIL_BYTES = 600
_EXIT_TIMEOUT_SECONDS = 10
_SIGKILL_RETURN_CODES = (128 + signal.SIGKILL, -signal.SIGKILL)


@dataclass
class ChildProcess:
    """A running process, with streams for its stdout and stdin and the tail of its stderr."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    process: asyncio.subprocess.Process
    explain_stderr: Callable[[str], str]  # appends a remedy to the error messages that it recognizes
    _stderr_tail: bytes = b""
    _stderr_closed: asyncio.Event = field(default_factory=asyncio.Event)

    async def capture_stderr(self) -> None:
        """Read stderr until EOF, and keep its last `_STDERR_TAIL_BYTES`."""
        assert self.process.stderr
        while chunk := await self.process.stderr.read(helper.CHUNK_BYTES):
            self._stderr_tail = (self._stderr_tail + chunk)[-_STDERR_TAIL_BYTES:]
            await asyncio.sleep(0)  # `read` does not yield to the event loop while data is buffered.
        self._stderr_closed.set()

    async def wait_for_exit(self) -> None:
        """Wait up to `_EXIT_TIMEOUT_SECONDS` for the process to close stderr and exit."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_TIMEOUT_SECONDS):
                await self._stderr_closed.wait()
                await self.process.wait()

    def has_reported_full_disk(self) -> bool:
        return is_full_disk_message(self._stderr_tail.decode(errors="replace"))

    async def get_exit_reason(self) -> str:
        """Wait for the exit, and return the tail of stderr on one line, or else a description of the exit status."""
        await self.wait_for_exit()
        stderr = self._stderr_tail.decode(errors="replace").replace("\0", "")
        if message := " ".join(stderr.split()):
            return self.explain_stderr(message)
        if self.process.returncode in _SIGKILL_RETURN_CODES:
            return "it was killed by SIGKILL, possibly because memory ran out"
        return f"it exited with status {self.process.returncode}"


@asynccontextmanager
async def spawn_child_process(
    argv: Sequence[str],
    *,
    env: Mapping[str, str] | None,
    pass_fds: Sequence[int] = (),
    explain_stderr: Callable[[str], str] = str,
) -> AsyncIterator[ChildProcess]:
    """Start `argv` and yield the process. On exit, close its stdin, and kill it unless it exits in time."""
    # Unlike a pipe, a socket cannot be reopened through /proc.
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        reader, writer = await asyncio.open_connection(sock=parent_socket)
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=child_socket.fileno(),
                stdout=child_socket.fileno(),
                stderr=asyncio.subprocess.PIPE,
                env=env,
                cwd="/",
                pass_fds=pass_fds,
                start_new_session=True,  # Ctrl-C must reach only the worker, which then shuts its jobs down.
            )
        except BaseException:
            writer.close()
            raise
    child = ChildProcess(reader, writer, process, explain_stderr)
    async with run_in_background(child.capture_stderr()):
        try:
            with closing(writer):
                yield child
        finally:
            try:
                await child.wait_for_exit()
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        process.kill()
                    await process.wait()
