"""Measures a sandbox's start time and command round trip in a pod, in a Podman container and under bubblewrap.

Run it as `python -m benchmarks.pods`. It starts the test cluster, so it has the requirements of `make test-cluster`.
"""

import argparse
import asyncio
import os
import secrets
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import Sample, compute_percentile, describe_machine, format_table, run_interleaved
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import SandboxBackend, SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox
from kit_worker.sandbox.settings import SandboxSettings
from tests.cluster import cluster, images, podman, sandboxes

COMMAND_COUNT = 200
EXEC_COUNT = 20


class SandboxBenchmark:
    def __init__(self, backend: SandboxBackend, runner: asyncio.Runner) -> None:
        self._backend, self._run = backend, runner.run
        self.kept_volume = f"kept-{secrets.token_hex(3)}"
        self.measure_start(self.kept_volume)

    def measure_start(self, volume: str) -> Sample:
        """Measure the time from requesting a sandbox on `volume` to the result of its first command."""

        async def measure_seconds() -> float:
            start_time = time.perf_counter()
            async with start_sandbox(self._backend, volume, SandboxSpec(), SandboxSettings()) as sandbox:
                assert (await sandbox.run_command("true")).is_success
                return time.perf_counter() - start_time

        return {"seconds": self._run(measure_seconds())}

    def measure_new_volume(self) -> Sample:
        sample = self.measure_start(volume := f"new-{secrets.token_hex(3)}")
        self._run(self._backend.delete_volume(volume))
        return sample

    def measure_commands(self) -> Sample:
        async def run_commands() -> list[float]:
            durations = []
            async with start_sandbox(self._backend, self.kept_volume, SandboxSpec(), SandboxSettings()) as sandbox:
                for _ in range(COMMAND_COUNT):
                    start_time = time.perf_counter()
                    assert (await sandbox.run_command("echo 1")).output == "1\n"
                    durations.append(time.perf_counter() - start_time)
            return durations

        return summarize_durations(self._run(run_commands()))


def summarize_durations(durations: list[float]) -> Sample:
    return {
        "median ms": 1000 * statistics.median(durations),
        "95th percentile ms": 1000 * compute_percentile(durations, 95),
    }


def measure_exec(*command: str | Path) -> Sample:
    durations = []
    for _ in range(EXEC_COUNT):
        start_time = time.perf_counter()
        assert subprocess.check_output([*command, "bash", "-c", "echo 1"]) == b"1\n"
        durations.append(time.perf_counter() - start_time)
    return summarize_durations(durations)


def compare_backends(namespace: str, create_benchmark: Callable[..., SandboxBenchmark], round_count: int) -> None:
    image, engine = podman.load_image(images.build_sandbox_image()), podman.write_wrapper_script()
    pod, bubblewrap = create_benchmark(sandbox="kubernetes"), create_benchmark(sandbox="bubblewrap")
    container = create_benchmark(sandbox="container", sandbox_engine=str(engine))

    def measure_deleted_pod() -> Sample:
        cluster.run_kubectl("delete", "pod", f"kit-{pod.kept_volume}", f"--namespace={namespace}")
        return pod.measure_start(pod.kept_volume)

    start_contenders = {
        "Pod, new volume": pod.measure_new_volume,
        "Pod, kept volume": measure_deleted_pod,
        "Pod, warm": partial(pod.measure_start, pod.kept_volume),
        "Podman, new volume": container.measure_new_volume,
        "Podman, kept volume": partial(container.measure_start, container.kept_volume),
        "bubblewrap, kept directory": partial(bubblewrap.measure_start, bubblewrap.kept_volume),
    }
    print(format_table("Sandbox start", run_interleaved(start_contenders, round_count)))

    container_id = podman.run_podman("run", "--detach", "--network=none", image, "sleep", "infinity").strip()
    kubectl = [cluster.TOOLS_DIRECTORY / "conda/bin/kubectl", "exec", f"--namespace={namespace}", "--container=sandbox"]
    command_contenders = {
        "Pod": pod.measure_commands,
        "`kubectl exec` for each": partial(measure_exec, *kubectl, f"kit-{pod.kept_volume}", "--"),
        "Podman": container.measure_commands,
        "`podman exec` for each": partial(measure_exec, engine, "exec", container_id),
        "bubblewrap": bubblewrap.measure_commands,
    }
    print(format_table("A command's round trip", run_interleaved(command_contenders, round_count)))
    podman.run_podman("rm", "--force", "--time=0", container_id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    round_count, namespace = parser.parse_args().rounds, f"bench-{secrets.token_hex(2)}"
    with cluster.run_cluster(), tempfile.TemporaryDirectory(prefix="kit-bench-") as directory:
        images.build_pause_image()
        with sandboxes.create_namespace(namespace) as kubeconfig:
            os.environ.update(sandboxes.build_environment(namespace, kubeconfig))
            with cluster.enter_network(), asyncio.Runner() as runner:

                def create_benchmark(**settings: str) -> SandboxBenchmark:
                    return SandboxBenchmark(
                        create_sandbox_backend(SandboxSettings(**settings), Path(directory)), runner
                    )

                compare_backends(namespace, create_benchmark, round_count)
    print(describe_machine())


if __name__ == "__main__":
    main()
