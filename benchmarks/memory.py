"""Measures the memory of 50 jobs that wait for a model response, each after one command in its checkout.

The result is the proportional set size of all processes, which counts a shared page once. For Kit Agency these are the
worker and its 50 sandboxes. The baseline is 50 agent programs without a sandbox or a runner.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil

from benchmarks import harness, latency, programs
from benchmarks.installation import SMALL_PROJECT_FILES, run_installation
from kit_simulator.model import Conversation, Reply, ScriptedModel

JOB_COUNT = 50


class BlockingScript:
    """A model script that blocks each agent's second request."""

    def __init__(self) -> None:
        self._blocked_conversations: list[Conversation] = []
        self._released = threading.Event()

    def __call__(self, conversation: Conversation) -> Reply:
        if conversation.tool_calls:
            self._blocked_conversations.append(conversation)
            self._released.wait()
        return latency.generate_reply(conversation)

    @contextmanager
    def measure_memory(self, pids: list[int]) -> Iterator[dict[str, float]]:
        """Yield a sample, which is filled for `pids` after the block, once every agent is blocked."""
        sample: dict[str, float] = {}
        try:
            yield sample
            harness.wait_until(lambda: len(self._blocked_conversations) == JOB_COUNT)
            assert all(
                "A project." in conversation.tool_calls[0].result for conversation in self._blocked_conversations
            )
            time.sleep(1)
            sample |= {"MB": measure_pss_mb(pids), "MB a job": measure_pss_mb(pids) / JOB_COUNT}
        finally:
            self._released.set()


def measure_pss_mb(pids: list[int]) -> float:
    total_bytes = 0
    for process in harness.list_process_tree(*pids):
        with suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_full_info().pss
    return total_bytes / 2**20


def measure_kit() -> harness.Sample:
    with (
        run_installation(script := BlockingScript(), KIT_CONCURRENCY=JOB_COUNT) as installation,
        script.measure_memory(installation.worker_pids) as sample,
    ):
        project = installation.add_project(SMALL_PROJECT_FILES)
        for _ in range(JOB_COUNT):
            installation.gitlab.add_note(
                installation.open_merge_request(project), installation.maintainer, f"@kit-reviewer {programs.PROMPT}"
            )
    return sample


def measure_program(name: str) -> harness.Sample:
    with (
        harness.create_temporary_directory() as directory,
        ScriptedModel(script := BlockingScript()) as model,
        ExitStack() as stack,
    ):
        (checkout := directory / "checkout").mkdir()
        (checkout / "README.md").write_text(SMALL_PROJECT_FILES["README.md"])
        with script.measure_memory(pids := []) as sample:
            pids += (stack.enter_context(programs.run_program(name, model, checkout)).pid for _ in range(JOB_COUNT))
    return sample


def main(round_count: int = 3) -> None:
    programs.require_programs()
    results = harness.run_interleaved(
        {"Kit Agency": measure_kit} | {name: partial(measure_program, name) for name in programs.PROGRAM_NAMES},
        round_count,
    )
    print(harness.format_table(f"{JOB_COUNT} waiting jobs", results))
    print(harness.format_comparison(results, "MB", goal=5, is_higher_better=False))
