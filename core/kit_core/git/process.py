"""Runs git subprocesses without hooks and without system or user configuration.

Each process has a timeout and an output limit, and is killed when its caller is cancelled.
"""

import asyncio
import os
import resource
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kit_core.disk import is_disk_full, is_full_disk_message
from kit_core.errors import DiskFullError, KitError, TransientError
from kit_core.git.values import AUTHOR_EMAIL, AUTHOR_NAME

GIT_TIMEOUT_SECONDS = 600
MAX_GIT_OUTPUT_BYTES = 256 * 2**20
_MAX_STDERR_BYTES = 8000
_INHERITED_VARIABLES = {
    *("PATH", "TMPDIR"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "GIT_SSL_CAINFO", "GIT_SSL_CAPATH"),
}
_BASE_ENVIRONMENT = frozendict(
    LC_ALL="C",
    GIT_CONFIG_GLOBAL=os.devnull,
    GIT_CONFIG_NOSYSTEM="1",
    GIT_ATTR_NOSYSTEM="1",
    GIT_TERMINAL_PROMPT="0",
    GIT_NO_REPLACE_OBJECTS="1",
    GIT_ALLOW_PROTOCOL="http:https:file",
    GIT_DEFAULT_REF_FORMAT="files",
    GIT_AUTHOR_NAME=AUTHOR_NAME,
    GIT_AUTHOR_EMAIL=AUTHOR_EMAIL,
    GIT_COMMITTER_NAME=AUTHOR_NAME,
    GIT_COMMITTER_EMAIL=AUTHOR_EMAIL,
)
_BASE_CONFIG = frozendict(
    {
        "core.hooksPath": os.devnull,
        "core.fsmonitor": "false",
        "core.quotePath": "false",
        "gc.auto": "0",
        "maintenance.auto": "false",
        # Fetched objects stay in a pack, which appears atomically. So a commit is never present without its files
        # and its history.
        "fetch.unpackLimit": "1",
    }
)

type OutputSink = Callable[[bytes], object]


class GitError(KitError):
    """A git command failed, and a retry would fail too."""


class OutputTooLargeError(GitError):
    """The output of a git command exceeded the caller's limit."""


@dataclass(frozen=True, slots=True)
class GitOutput:
    exit_code: int
    data: bytes  # stdout; empty if it was streamed to a sink
    stderr: str  # the end of stderr, collapsed to one line

    @property
    def text(self) -> str:
        """The decoded stdout, without its final newline."""
        return self.data.decode(errors="replace").removesuffix("\n")


@dataclass(frozen=True, slots=True)
class GitRunner:
    """Runs git commands in the repository at `directory`."""

    directory: Path
    is_bare: bool = True

    async def __call__(
        self,
        *args: str,
        stdin: bytes = b"",
        ok: tuple[int, ...] | None = (0,),
        config: Mapping[str, str] | None = None,
        sink: OutputSink | None = None,
        max_output_bytes: int = MAX_GIT_OUTPUT_BYTES,
        timeout_seconds: float = GIT_TIMEOUT_SECONDS,
        max_memory_bytes: int | None = None,
    ) -> GitOutput:
        """Run `git *args` with the additional `config`, and return its output.

        `ok` lists the accepted exit codes, and None accepts any. If `sink` is given, stdout is streamed to it in
        chunks and not buffered. `max_memory_bytes` limits git's heap on Linux, against decompression bombs.

        Raises GitError for another exit code, OutputTooLargeError if the buffered stdout exceeds `max_output_bytes`,
        TransientError after `timeout_seconds`, and DiskFullError if git could not write to a bare repository.
        """
        subcommand = args[0]
        stdout = bytearray()

        def buffer_chunk(chunk: bytes) -> None:
            stdout.extend(chunk)
            if len(stdout) > max_output_bytes:
                raise OutputTooLargeError(
                    f"The output of git {subcommand} is over the limit of {max_output_bytes:,} bytes."
                )

        process = await self._start_process(args, config, max_memory_bytes)
        try:
            exit_code, stderr = await _run_to_completion(process, stdin, sink or buffer_chunk, timeout_seconds)
        except TimeoutError:
            raise TransientError(f"git {subcommand} did not finish within {timeout_seconds:g} seconds.") from None
        is_failure = ok is not None and exit_code not in ok
        if self.is_bare and exit_code and (_reports_full_disk(stderr) or (is_failure and is_disk_full(self.directory))):
            # Git leaves a partial pack behind, which would keep the disk full.
            for partial_pack in self.directory.glob("objects/pack/tmp_*"):
                partial_pack.unlink(missing_ok=True)
            raise DiskFullError(f"git {subcommand} could not write")
        stderr = " ".join(stderr.split())
        if is_failure:
            raise GitError(f"git {subcommand} failed: {stderr or f'exit code {exit_code}'}")
        return GitOutput(exit_code, bytes(stdout), stderr)

    async def _start_process(
        self, args: tuple[str, ...], config: Mapping[str, str] | None, max_memory_bytes: int | None
    ) -> asyncio.subprocess.Process:
        if self.is_bare:
            location_options = [f"--git-dir={self.directory}"]
        else:
            location_options = ["-C", str(self.directory), "-c", "safe.directory=*"]
        try:
            process = await asyncio.create_subprocess_exec(
                "git",
                *location_options,
                *args,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env=_build_environment(config),
                process_group=0,
            )
        except FileNotFoundError:
            raise GitError("git is not installed. Kit Agency needs git 2.38 or later.") from None
        if max_memory_bytes and sys.platform == "linux":
            with suppress(ProcessLookupError):
                resource.prlimit(process.pid, resource.RLIMIT_DATA, (max_memory_bytes, max_memory_bytes))
        return process


async def _run_to_completion(
    process: asyncio.subprocess.Process, stdin: bytes, sink: OutputSink, timeout_seconds: float
) -> tuple[int, str]:
    """Write `stdin` to `process`, stream its stdout to `sink`, and return its exit code and the end of its stderr.

    On a timeout, a cancellation or an exception from `sink`, the process is killed and awaited.
    """
    assert process.stdin and process.stdout and process.stderr
    process.stdin.write(stdin)
    process.stdin.close()
    stderr_task = asyncio.create_task(_read_tail(process.stderr))
    try:
        async with asyncio.timeout(timeout_seconds):
            while chunk := await process.stdout.read(2**20):
                sink(chunk)
            return await process.wait(), await asyncio.shield(stderr_task)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the whole group, since a transfer runs in git's child processes
        await asyncio.gather(process.stdout.read(), stderr_task, process.wait())
        raise


async def _read_tail(stream: asyncio.StreamReader) -> str:
    """Read `stream` to its end, and return the last `_MAX_STDERR_BYTES`."""
    tail = b""
    while chunk := await stream.read(2**16):
        tail = (tail + chunk)[-_MAX_STDERR_BYTES:]
    return tail.decode(errors="replace")


def _reports_full_disk(stderr: str) -> bool:
    """Return whether `stderr` reports a full local disk. Lines that git relays from the remote are ignored."""
    return is_full_disk_message("\n".join(line for line in stderr.splitlines() if not line.startswith("remote:")))


def _build_environment(config: Mapping[str, str] | None) -> dict[str, str]:
    """Build git's environment. It carries `config`, which may hold a token, since other users can read argv."""
    merged_config = {**_BASE_CONFIG, **(config or {})}
    environment = {name: value for name, value in os.environ.items() if name.upper() in _INHERITED_VARIABLES}
    if "http.sslCAInfo" in merged_config:
        environment.pop("GIT_SSL_CAINFO", None)  # it would override the remote's CA bundle
    for index, (key, value) in enumerate(merged_config.items()):
        environment[f"GIT_CONFIG_KEY_{index}"] = key
        environment[f"GIT_CONFIG_VALUE_{index}"] = value
    return {**environment, **_BASE_ENVIRONMENT, "GIT_CONFIG_COUNT": str(len(merged_config))}
