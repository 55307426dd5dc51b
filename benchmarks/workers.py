"""Measures throughput by worker count, with four slots per worker and a model that takes two seconds per request.

A job answers a mention with one command and two requests, so four slots can finish at most 60 jobs a minute.
The first round at each worker count is a warm-up, and is discarded.
"""

import time

from benchmarks import harness
from benchmarks.installation import SMALL_PROJECT_FILES, Installation, respond_with_approval, run_installation
from kit_simulator.gitlab.model import MergeRequest
from kit_simulator.model import Conversation, Reply

MODEL_SECONDS = 2
SLOT_COUNT = 4
JOBS_PER_SLOT = 2
PROJECT_COUNT = 4


def respond_after_delay(conversation: Conversation) -> Reply:
    time.sleep(MODEL_SECONDS)
    return respond_with_approval(conversation)


def measure_mentions(installation: Installation, merge_requests: list[MergeRequest]) -> harness.Sample:
    with harness.measure_time(*installation.worker_pids, installation.postgres.pid) as timing:
        start_time = time.monotonic()
        for merge_request in merge_requests:
            installation.gitlab.add_note(
                merge_request, installation.maintainer, "@kit-reviewer Say what this project is."
            )
        installation.drain_queue()
    assert len(installation.list_model_requests(start_time)) == 2 * len(merge_requests)
    rate, max_rate = (
        len(merge_requests) / timing.seconds,
        len(installation.worker_pids) * SLOT_COUNT / (2 * MODEL_SECONDS),
    )
    return {
        "Jobs a minute": 60 * rate,
        "% of the slots' limit": 100 * rate / max_rate,
        "CPU ms a job": 1000 * timing.cpu_seconds / len(merge_requests),
    }


def main(round_count: int = 3, max_worker_count: int = 8) -> None:
    results: harness.Results = {}
    with run_installation(respond_after_delay, worker_count=0) as installation:
        projects = [installation.add_project(SMALL_PROJECT_FILES) for _ in range(PROJECT_COUNT)]
        merge_requests = [
            installation.open_merge_request(projects[index % PROJECT_COUNT])
            for index in range(max_worker_count * SLOT_COUNT * JOBS_PER_SLOT)
        ]
        while (worker_count := len(installation.worker_pids) * 2 or 1) <= max_worker_count:
            while len(installation.worker_pids) < worker_count:
                installation.add_worker()
            installation.drain_queue()
            results[str(worker_count)] = [
                measure_mentions(installation, merge_requests[: worker_count * SLOT_COUNT * JOBS_PER_SLOT])
                for _ in range(1 + round_count)
            ][1:]
    print(harness.format_table("Workers", results))
