"""Implements `Sandbox` as requests to the helper. The helper is untrusted, so every reply is bounded and validated."""

import asyncio
import errno
import io
import posixpath
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn

from pydantic import BaseModel, ValidationError

from kit_core import disk
from kit_core.errors import DiskFullError
from kit_worker.async_tasks import cancel_tasks, run_in_background
from kit_worker.guest.helper import DATA, MEGABYTE, STDERR, TruncatingBuffer
from kit_worker.sandbox.connections import serve_channel
from kit_worker.sandbox.disk import DiskStop, classify_disk_stop
from kit_worker.sandbox.interface import (
    CHECKOUT_DIRECTORY,
    HOME_DIRECTORY,
    WORKSPACE_DIRECTORY,
    CommandResult,
    ConnectionHandler,
    SandboxError,
)
from kit_worker.sandbox.multiplexer import ChannelMultiplexer, MultiplexedChannel

_MAX_LINE_BYTES = 16 * MEGABYTE  # Agent programs print each event, including tool results, as one line.
_TIMEOUT_GRACE_SECONDS = 60  # time for the helper to report a timeout, which it enforces itself
_READ_OUTPUT_TIMEOUT_SECONDS = 120
_TRUNCATION_MARKER_BYTES = 64  # an upper bound for the marker that `TruncatingBuffer` inserts
_MAX_EGRESS_DENIAL_COUNT = 20
_MAX_PORT_DIGITS = 5
_SIGKILL_EXIT_CODE = 137
_OVERLAY_RENAME_HINT = (
    "\n[In this sandbox, a folder that came with the checkout may refuse to be renamed. "
    "Use plain `mv`, or run `mv FOLDER FOLDER.tmp && mv FOLDER.tmp FOLDER` once and try again.]\n"
)


class _HelperReply(BaseModel):
    """The JSON payload of the helper's CLOSE frame. The field names are part of the wire protocol."""

    # Any request that failed
    errno: int | None = None
    error: str = ""
    # `start`
    python: str = ""
    shell: str = ""
    path: str = ""  # the PATH variable
    # `run` and `write`
    exit_code: int | None = None
    limit: str = ""  # the limit that killed the command: "time", "memory" or "threads"
    background: str = ""  # the limit that killed a background process while the command ran
    is_disk_stopped: bool = False
    # `watch_disk`
    usage_bytes: int = 0
    capacity_bytes: int = 0


def _parse_reply(channel: MultiplexedChannel, path: str | None = None) -> _HelperReply:
    """Parse the reply that closed `channel`, and raise the error that it reports.

    The error of a file operation on `path` is an OSError. Any other is a DiskFullError or a SandboxError.
    """
    try:
        reply = _HelperReply.model_validate_json(channel.reply)
    except ValidationError:
        raise SandboxError("The sandbox's helper sent an invalid reply") from None
    if reply.errno is None or reply.is_disk_stopped:
        return reply
    if path is not None:
        raise OSError(reply.errno, reply.error, path)
    if isinstance(error := disk.translate_full_disk(OSError(reply.errno, reply.error[:200])), DiskFullError):
        raise error
    raise SandboxError(f"A request to the sandbox failed: {_decode_output(reply.error.encode()[:200])}")


def _decode_output(data: bytes | bytearray) -> str:
    """Decode `data` as UTF-8. Invalid bytes, and NUL, which Postgres cannot store, become U+FFFD."""
    return data.decode(errors="replace").replace("\0", "\ufffd")


class _LineSplitter:
    """Calls `on_line` for each line of a byte stream, truncated to `_MAX_LINE_BYTES`."""

    def __init__(self, on_line: Callable[[str], Awaitable[None]]) -> None:
        self._on_line = on_line
        self._partial_line = bytearray()

    async def add_bytes(self, data: bytes) -> None:
        for index, segment in enumerate(data.split(b"\n")):
            if index:
                await self._emit_line()
            if index % 256 == 255:  # A chunk of many short lines must not block the event loop.
                await asyncio.sleep(0)
            self._partial_line += segment[: _MAX_LINE_BYTES - len(self._partial_line)]

    async def flush_partial_line(self) -> None:
        if self._partial_line:
            await self._emit_line()

    async def _emit_line(self) -> None:
        line, self._partial_line = self._partial_line, bytearray()
        await self._on_line(_decode_output(line))


class RemoteSandbox:
    """A `Sandbox` that sends each call to the helper over `multiplexer`. Call `perform_handshake` first."""

    def __init__(self, multiplexer: ChannelMultiplexer, *, memory_mb: int, max_process_count: int) -> None:
        self._multiplexer = multiplexer
        self._memory_mb = memory_mb
        self._max_process_count = max_process_count
        self._shell_path = ""
        self._egress_denials: deque[tuple[float, str]] = deque(maxlen=_MAX_EGRESS_DENIAL_COUNT)  # (time, reason)
        self._disk_watch_ended = asyncio.Event()
        self.env: dict[str, str] = {}
        self.command_prefix: list[str] = []
        self.python_argv: list[str] = []
        self.disk_stop: DiskStop | None = None

    async def perform_handshake(self, heartbeat_timeout_seconds: float) -> None:
        """Send the limits to the helper, and learn the sandbox's shell, Python interpreter and PATH.

        The helper terminates the sandbox after `heartbeat_timeout_seconds` without a frame from the worker.
        """
        with self._multiplexer.open_channel(
            "start",
            folders=[HOME_DIRECTORY, CHECKOUT_DIRECTORY],
            memory_mb=self._memory_mb,
            processes=self._max_process_count,
            silence=heartbeat_timeout_seconds,
        ) as channel:
            await channel.receive_chunk()
            reply = _parse_reply(channel)
        self._shell_path = reply.shell
        self.python_argv = [reply.python, "-I"]
        self.env["PATH"] = f"{HOME_DIRECTORY}/.local/bin:{reply.path}"

    @asynccontextmanager
    async def watch_disk(self, limit_mb: int | None) -> AsyncIterator[None]:
        """Have the helper stop all commands if the sandbox exceeds `limit_mb` or its disk is full."""

        async def receive_stop(channel: MultiplexedChannel) -> None:
            await channel.receive_chunk()
            reply = _parse_reply(channel)
            self.disk_stop = classify_disk_stop(reply.usage_bytes, reply.capacity_bytes, limit_mb)

        with self._multiplexer.open_channel(
            "watch_disk",
            directories=[WORKSPACE_DIRECTORY, "/tmp", "/dev/shm"],
            limit_bytes=limit_mb and limit_mb * MEGABYTE,
            max_reserve_bytes=disk.MAX_RESERVE_BYTES,
            reserve_fraction=disk.RESERVE_FRACTION,
            reserve_inode_count=disk.RESERVE_INODE_COUNT,
        ) as channel:
            async with run_in_background(receive_stop(channel)) as (task,):
                task.add_done_callback(lambda _: self._disk_watch_ended.set())
                yield

    async def raise_when_stopped(self) -> NoReturn:
        """Wait until the sandbox is stopped for its disk usage or terminates, and raise the reason."""
        await self._disk_watch_ended.wait()
        if self.disk_stop:
            raise self.disk_stop.error
        self._multiplexer.raise_if_failed()
        raise SandboxError("The sandbox stopped: its helper no longer watches the disk")

    async def read_output(self, argv: Sequence[str], *, stdin: bytes, env: Mapping[str, str], max_bytes: int) -> bytes:
        """Return the stdout of `argv`, which must write no file, and so also runs after a disk stop.

        Raises OSError with EFBIG if the output exceeds `max_bytes`, and with EIO if the command fails.
        """
        stdout = io.BytesIO()
        with self._multiplexer.open_channel(
            "run",
            argv=list(argv),
            cwd="/",
            env=env,
            timeout=_READ_OUTPUT_TIMEOUT_SECONDS,
            max_output=0,
            split=True,
            follow=True,
            is_read_only=True,
        ) as channel:
            await channel.send_data(stdin, should_end=True)
            while chunk := await channel.receive_chunk():
                if chunk.frame_type == DATA:
                    stdout.write(chunk.data)
                if stdout.tell() > max_bytes:
                    raise OSError(errno.EFBIG, f"The output is larger than {max_bytes} bytes")
            if (exit_code := _parse_reply(channel).exit_code) != 0:
                raise OSError(errno.EIO, f"The command failed with exit code {exit_code}")
        return stdout.getvalue()

    def record_egress_denial(self, reason: str) -> None:
        """Record `reason` for the output of any running command that then fails. Most programs hide a proxy's reply."""
        self._egress_denials.append((time.monotonic(), reason))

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
        argv = [self._shell_path, "-c", command] if isinstance(command, str) else list(command)
        if not argv:
            raise SandboxError("The command is empty: it needs at least a program name")
        start_time = time.monotonic()
        line_splitter = _LineSplitter(on_line) if on_line else None
        # Without `on_line`, the helper truncates the output itself, so that a large one never crosses the stream.
        buffer_bytes = max_output_bytes if line_splitter else max_output_bytes + _TRUNCATION_MARKER_BYTES
        buffers = {DATA: TruncatingBuffer(buffer_bytes), STDERR: TruncatingBuffer(buffer_bytes)}
        with self._multiplexer.open_channel(
            "run",
            argv=argv if should_skip_prefix else [*self.command_prefix, *argv],
            cwd=posixpath.join(CHECKOUT_DIRECTORY, cwd),
            env={**self.env, **(env or {})},
            timeout=timeout,
            max_output=max_output_bytes,
            split=should_split_stderr,
            follow=line_splitter is not None,
        ) as channel:
            try:
                async with asyncio.timeout(timeout + _TIMEOUT_GRACE_SECONDS) as reply_timeout:
                    async with run_in_background(channel.send_data(stdin, should_end=True)):
                        while chunk := await channel.receive_chunk():
                            buffers[chunk.frame_type].add_bytes(chunk.data)
                            if line_splitter and chunk.frame_type == DATA:
                                await line_splitter.add_bytes(chunk.data)
                    if line_splitter:
                        await line_splitter.flush_partial_line()
                reply = _parse_reply(channel)
            except TimeoutError:
                if not reply_timeout.expired():  # `on_line` raised it.
                    raise
                reply = _HelperReply(limit="time")
        if reply.is_disk_stopped:
            await self.raise_when_stopped()
        stdout, stderr = (_decode_output(buffer.get_bytes()) for buffer in buffers.values())
        return self._build_result(reply, stdout, stderr, start_time, timeout, should_split_stderr=should_split_stderr)

    def _build_result(
        self,
        reply: _HelperReply,
        stdout: str,
        stderr: str,
        start_time: float,
        timeout_seconds: float,
        *,
        should_split_stderr: bool,
    ) -> CommandResult:
        """Build a command's result from `reply`, and append notices about denied connections and exceeded limits."""
        limit_descriptions = {
            "time": f"it ran for more than {timeout_seconds:g} seconds",
            "memory": f"the sandbox used more than its {self._memory_mb} MB of memory",
            "threads": f"the sandbox had more than {self._max_process_count} processes and threads",
        }
        kill_reason = limit_descriptions.get(reply.limit, "")
        exit_code = _SIGKILL_EXIT_CODE if kill_reason or reply.exit_code is None else reply.exit_code
        notices = ""
        if exit_code:
            reasons = dict.fromkeys(reason for denial_time, reason in self._egress_denials if denial_time >= start_time)
            notices += "".join(f"\n[Network: {reason}]\n" for reason in reasons)
            # overlayfs fails with EXDEV when a directory of a lower layer is renamed.
            if any("cross-device link" in text for text in (stdout, stderr)):
                notices += _OVERLAY_RENAME_HINT
        if reply.background in limit_descriptions:
            notices += f"\n[A background process was killed: {limit_descriptions[reply.background]}]\n"
        if kill_reason:
            notices += f"\n[Killed: {kill_reason}]\n"
        return CommandResult(
            exit_code=exit_code,
            output=stdout if should_split_stderr else stdout + notices,
            stderr=stderr + notices if should_split_stderr else stderr,
            has_timed_out=reply.limit == "time",
            duration_seconds=time.monotonic() - start_time,
            kill_reason=kill_reason,
        )

    async def read_file(self, path: str, *, max_bytes: int = 10_000_000) -> bytes:
        content = io.BytesIO()
        absolute_path = posixpath.join(CHECKOUT_DIRECTORY, path)
        with self._multiplexer.open_channel("read", path=absolute_path, limit=max_bytes) as channel:
            while chunk := await channel.receive_chunk():
                content.write(chunk.data)
                if content.tell() > max_bytes:
                    raise OSError(errno.EFBIG, f"The file is larger than {max_bytes} bytes", path)
            _parse_reply(channel, path)
        return content.getvalue()

    async def write_file(self, path: str, data: bytes, *, is_executable: bool = False) -> None:
        absolute_path = posixpath.join(CHECKOUT_DIRECTORY, path)
        with self._multiplexer.open_channel("write", path=absolute_path, executable=is_executable) as channel:
            await channel.send_data(data, should_end=True)
            await channel.receive_chunk()
            if _parse_reply(channel, path).is_disk_stopped:
                await self.raise_when_stopped()

    @asynccontextmanager
    async def expose_port(self, handler: ConnectionHandler, *, port: int = 0) -> AsyncIterator[int]:
        """Pass each connection to the sandbox's loopback `port` (0 for any) to `handler`, and yield the bound port."""
        connection_tasks: set[asyncio.Task[None]] = set()

        def accept_connection(channel: MultiplexedChannel) -> None:
            task = asyncio.create_task(serve_channel(channel, handler))
            connection_tasks.add(task)
            task.add_done_callback(connection_tasks.discard)
            task.add_done_callback(lambda _: channel.close())

        try:
            with self._multiplexer.open_channel("listen", port=port) as listener:
                listener.on_connection = accept_connection
                chunk = await listener.receive_chunk()
                bound_port = chunk.data[:_MAX_PORT_DIGITS] if chunk else b""
                if not bound_port.isdigit():
                    raise SandboxError(f"The sandbox cannot listen on port {port}")
                yield int(bound_port)
        finally:
            await cancel_tasks(*connection_tasks)
