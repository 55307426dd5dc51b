"""Measures the overhead of the disk limit in a sandbox with 100,000 files.

It reports the CPU time of the sandbox's helper process, and the slowest round trip of a command that is sent ten times
a second. The first disk scan starts ten seconds after the sandbox, so only the second interval includes one.
"""

import asyncio
import os
import time

from benchmarks import harness
from kit_worker.sandbox import SandboxSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import Sandbox, SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox

CREATE_FILES_COMMAND = "for d in $(seq 1000); do mkdir $d; (cd $d; touch $(seq 100)); done"


async def read_helper_cpu_seconds(sandbox: Sandbox) -> float:
    fields = (await sandbox.run_command("cat /proc/1/stat")).output.rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def measure_interval(sandbox: Sandbox, seconds: float) -> harness.Sample:
    start_cpu_seconds, deadline, durations = await read_helper_cpu_seconds(sandbox), time.monotonic() + seconds, []
    while time.monotonic() < deadline:
        durations.append((await sandbox.run_command(["true"])).duration_seconds)
        await asyncio.sleep(0.1)
    cpu_seconds = await read_helper_cpu_seconds(sandbox) - start_cpu_seconds
    return {"Helper's CPU s": cpu_seconds, "Slowest command, ms": 1000 * max(durations)}


async def measure_sandbox() -> harness.Results:
    with harness.create_temporary_directory() as directory:
        backend = create_sandbox_backend(settings := SandboxSettings(), directory)
        async with start_sandbox(backend, "lane", SandboxSpec(), settings) as sandbox:
            assert (await sandbox.run_command(CREATE_FILES_COMMAND)).is_success
        async with start_sandbox(backend, "lane", SandboxSpec(), settings) as sandbox:
            return {name: [await measure_interval(sandbox, 8)] for name in ("Without a scan", "With a scan")}


def main() -> None:
    print(harness.format_table("8 seconds of commands", asyncio.run(measure_sandbox())))
