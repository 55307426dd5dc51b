"""Runs a sandbox's worker side in a separate process, which a test can kill or suspend."""

import asyncio
import sys
from contextlib import asynccontextmanager

_WORKER_SCRIPT = """
import asyncio, pathlib, sys
from kit_worker.sandbox import SandboxSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox

async def main():
    settings = SandboxSettings(sandbox_silence_seconds=sys.argv[2])
    backend = create_sandbox_backend(settings, pathlib.Path(sys.argv[1]))
    async with start_sandbox(backend, "lane", SandboxSpec(), settings) as sandbox:
        await sandbox.run_command(sys.stdin.readline())
        print(flush=True)
        await asyncio.sleep(999)

asyncio.run(main())
"""


@asynccontextmanager
async def start_sandbox_process(command, data_directory, heartbeat_timeout_seconds):
    """Yield a process that has run `command` in a sandbox on the volume `lane`, and keeps that sandbox open."""
    argv = [sys.executable, "-c", _WORKER_SCRIPT, str(data_directory), str(heartbeat_timeout_seconds)]
    worker = await asyncio.create_subprocess_exec(*argv, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE)
    try:
        worker.stdin.write(f"{command}\n".encode())
        assert await worker.stdout.readline(), "the worker process exited before it ran the command"
        yield worker
    finally:
        if worker.returncode is None:
            worker.kill()
        await worker.wait()
