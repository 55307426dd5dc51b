"""Measures how long a job waits for a checkout whose `setup` installs real dependencies. Requires PyPI."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import Sample, create_temporary_directory, format_comparison, format_table, run_interleaved
from kit_core.domain.config import Config
from kit_core.git import Repository
from kit_worker.checkout import CheckoutManager, CheckoutSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox
from kit_worker.sandbox.settings import SandboxSettings

REQUIREMENTS = "fastapi\nhttpx\npytest\nsqlalchemy\n"
SETUP_COMMAND = "python3 -m venv .venv && .venv/bin/pip install -q -r requirements.txt"
IMPORT_COMMAND = ".venv/bin/python -c 'import fastapi, httpx, pytest, sqlalchemy'"


class BenchmarkProject:
    """A project in which each job starts from a new commit, as it does after a push."""

    def __init__(
        self, directory: Path, runner: asyncio.Runner, files: Mapping[str, bytes], config: Config, probe_command: str
    ) -> None:
        self._run_coroutine, self._config, self._probe_command = runner.run, config, probe_command
        self._settings, self._unique_ids = SandboxSettings(), itertools.count()
        self._backend = create_sandbox_backend(self._settings, directory)
        self._checkouts = CheckoutManager(self._backend, self._settings, CheckoutSettings(), ())
        self._repo = self._run_coroutine(Repository.open_bare(directory / "own.git", None))
        self._default_sha = self._head = self._run_coroutine(self._repo.commit_files(None, files, "First"))

    def measure_job(self, lane: str | None, *, is_clean_check: bool = False) -> Sample:
        """Measure a job in `lane`, or in a new lane if it is None. `is_clean_check` measures its clean checkout."""
        return {"seconds": self._run_coroutine(self._measure_wait_seconds(lane, is_clean_check))}

    async def _measure_wait_seconds(self, lane: str | None, is_clean_check: bool) -> float:
        name = str(next(self._unique_ids))
        self._head = await self._repo.commit_files(self._head, {"version": name.encode()}, "Next")
        start_time = time.perf_counter()
        async with self._checkouts.open_checkout(
            self._repo,
            1,
            lane or name,
            start_sha=self._head,
            target_sha=self._default_sha,
            default_sha=self._default_sha,
            branch="work",
            target_branch="main",
            config=self._config,
            job_key=name,
        ) as checkout:
            await checkout.wait_until_ready()
            if is_clean_check:
                start_time = time.perf_counter()
                async with checkout.open_clean_checkout(self._head) as clean:
                    seconds = time.perf_counter() - start_time
                    probe_result = await clean.sandbox.run_command(self._probe_command)
            else:
                seconds = time.perf_counter() - start_time
                probe_result = await checkout.sandbox.run_command(self._probe_command)
            assert probe_result.is_success, (checkout.setup_result, probe_result)
        return seconds

    def measure_uncached_setup(self) -> Sample:
        async def run_setup() -> float:
            async with start_sandbox(
                self._backend, f"new-{next(self._unique_ids)}", SandboxSpec(), self._settings
            ) as sandbox:
                await sandbox.write_file("requirements.txt", REQUIREMENTS.encode())
                result = await sandbox.run_command(SETUP_COMMAND)
                assert result.is_success, result.output
                return result.duration_seconds

        return {"seconds": self._run_coroutine(run_setup())}


@contextmanager
def open_project(files: Mapping[str, bytes], config: Config, probe_command: str) -> Iterator[BenchmarkProject]:
    with create_temporary_directory() as directory, asyncio.Runner() as runner:
        project = BenchmarkProject(directory, runner, files, config, probe_command)
        print(f"The project's first job waited {project.measure_job('kept')['seconds']:.2f} s.\n")
        yield project


def build_kit_contenders(project: BenchmarkProject) -> dict[str, Callable[[], Sample]]:
    return {
        "Kit Agency": lambda: project.measure_job(None),
        "Kit Agency, a kept lane": lambda: project.measure_job("kept"),
        "Kit Agency, a clean check": lambda: project.measure_job("kept", is_clean_check=True),
    }


def main(round_count: int = 3) -> None:
    with open_project(
        {"requirements.txt": REQUIREMENTS.encode()}, Config(setup=SETUP_COMMAND), IMPORT_COMMAND
    ) as project:
        results = run_interleaved(
            build_kit_contenders(project) | {"`setup` without a cache": project.measure_uncached_setup}, round_count
        )
    print(format_table("A new lane with dependencies", results))
    print(format_comparison(results, "seconds", goal=5, is_higher_better=False))
