"""Measures one task from its label to its approval: four roles' jobs, a commit, a push and a clean check."""

import time

from benchmarks import harness
from benchmarks.installation import SMALL_PROJECT_FILES, Installation, run_installation
from kit_simulator.gitlab.model import Project

JOB_COUNT = 4
MAX_API_REQUEST_COUNT = 15


def measure_task(installation: Installation, project: Project) -> harness.Sample:
    merge_request, approved_count = installation.open_merge_request(project), installation.count_approved()
    installation.drain_queue()
    initial_api_count, initial_git_count = len(installation.gitlab.requests), len(installation.gitlab.git_requests)
    with (
        harness.measure_time(*installation.worker_pids) as worker_timing,
        harness.measure_time(installation.postgres.pid) as postgres_timing,
    ):
        start_time = time.monotonic()
        installation.start_task(merge_request)
        installation.drain_queue()
    assert installation.count_approved() == approved_count + 1
    return {
        "ms": 1000 * worker_timing.seconds,
        "Worker's CPU ms": 1000 * worker_timing.cpu_seconds,
        "Postgres's CPU ms": 1000 * postgres_timing.cpu_seconds,
        "Model requests": len(installation.list_model_requests(start_time)),
        "API requests a job": (len(installation.gitlab.requests) - initial_api_count) / JOB_COUNT,
        "Git requests a job": (len(installation.gitlab.git_requests) - initial_git_count) / JOB_COUNT,
    }


def main(round_count: int = 5) -> None:
    with run_installation() as installation:
        project = installation.add_project(SMALL_PROJECT_FILES)
        results = {"A new worker's first": [measure_task(installation, project)]}
        results |= harness.run_interleaved({"A later one": lambda: measure_task(installation, project)}, round_count)
    print(harness.format_table("One task", results))
    print(
        harness.format_limit_check(
            "API requests a job",
            harness.compute_median(results["A later one"], "API requests a job"),
            MAX_API_REQUEST_COUNT,
        )
    )
