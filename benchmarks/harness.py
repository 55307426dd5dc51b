"""Timing, process and Postgres utilities for benchmarks, and the formatting of their results.

Contenders run interleaved, so that changes in the machine's load affect them equally. Each result is a median with its
range. CPU time is the measurement that is least sensitive to load.
"""

import itertools
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import psycopg

from kit_core.store import embedded

KIT_COMMAND = [sys.executable, "-m", "kit_console"]
Sample = Mapping[str, float]  # one run's measurements, by column
Results = dict[str, list[Sample]]  # by contender


def run_interleaved(contenders: Mapping[str, Callable[[], Sample]], round_count: int) -> Results:
    results: Results = {name: [] for name in contenders}
    for _, name in itertools.product(range(round_count), contenders):
        results[name].append(sample := contenders[name]())
        print(name, *(f"{column} {format_number(value)};" for column, value in sample.items()), file=sys.stderr)
    return results


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def compute_median(samples: Sequence[Sample], column: str) -> float:
    return statistics.median(sample[column] for sample in samples)


def compute_percentile(values: Sequence[float], rank: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]


def _format_median_and_range(values: Sequence[float]) -> str:
    if min(values) == max(values):
        return format_number(values[0])
    return f"{format_number(statistics.median(values))} ({format_number(min(values))}-{format_number(max(values))})"


def format_table(title: str, results: Results) -> str:
    """Return a Markdown table of each contender's median and range per column."""
    columns = list(next(iter(results.values()))[0])
    lines = [f"| {title} | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    for name, samples in results.items():
        cells = (_format_median_and_range([sample[column] for sample in samples]) for column in columns)
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def format_comparison(
    results: Results, column: str, *, goal: float, is_higher_better: bool, subject: str = "Kit Agency"
) -> str:
    """Compare the median `column` of `subject` with the best contender that is not named "Kit Agency...".

    `goal` is the required ratio, or 0 if there is none.
    """
    peer_medians = {
        name: compute_median(samples, column) for name, samples in results.items() if not name.startswith("Kit Agency")
    }
    best_peer = (max if is_higher_better else min)(peer_medians, key=peer_medians.__getitem__)
    ratio = (compute_median(results[subject], column) / peer_medians[best_peer]) ** (1 if is_higher_better else -1)
    outcome = f"; the goal of {goal:g}x is {'met' if ratio >= goal else 'MISSED'}" if goal else ""
    return f"{column}: {subject} is {format_number(ratio)}x as good as {best_peer}{outcome}"


def format_limit_check(label: str, value: float, goal: float) -> str:
    return f"{label}: {format_number(value)}; the goal of at most {goal:g} is {'met' if value <= goal else 'MISSED'}"


def format_load_average() -> str:
    return f"The load average is {os.getloadavg()[0]:.1f}."


def describe_machine() -> str:
    memory_gb = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores, {memory_gb:.0f} GB, Python {sys.version.split()[0]}. {format_load_average()}"


def wait_until(
    condition: Callable[[], object], *, interval_seconds: float = 0.02, timeout_seconds: float = 600
) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition was not met within {timeout_seconds} seconds"
        time.sleep(interval_seconds)


def wait_until_idle() -> None:
    """Flush writes and wait up to two seconds for an idle CPU, so that one contender does not slow the next."""
    os.sync()
    for _ in range(20):
        if psutil.cpu_percent(0.1) < 25:
            return


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kit-bench-", ignore_cleanup_errors=True) as directory:
        yield Path(directory)


def list_process_tree(*pids: int) -> list[psutil.Process]:
    return [process for root in map(psutil.Process, pids) for process in (root, *root.children(recursive=True))]


def get_cpu_seconds(*pids: int) -> float:
    """Return the CPU time of the processes `pids` and their descendants, including those that have exited."""
    total = 0.0
    for process in list_process_tree(*pids):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


@dataclass
class Timing:
    seconds: float = 0
    cpu_seconds: float = 0


@contextmanager
def measure_time(*pids: int) -> Iterator[Timing]:
    """Measure the block's wall time, and the CPU time of the processes `pids` during it."""
    timing, start_cpu_seconds, start_time = Timing(), get_cpu_seconds(*pids), time.perf_counter()
    yield timing
    timing.seconds = time.perf_counter() - start_time
    timing.cpu_seconds = get_cpu_seconds(*pids) - start_cpu_seconds


def run_in_new_process(function: Callable[..., Sample], *arguments: Any) -> Sample:
    """Call `function` in a new process, which isolates it from other contenders' imports, threads and garbage."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@dataclass(frozen=True)
class PostgresServer:
    url: str
    pid: int

    @contextmanager
    def create_database(self) -> Iterator[str]:
        """Yield the URL of a new empty database, and drop it afterwards."""
        name = f"bench_{time.time_ns()}"
        with psycopg.connect(self.url, autocommit=True) as conn:
            conn.execute(f"CREATE DATABASE {name}")
            yield self.url.replace("/postgres?", f"/{name}?", 1)
            conn.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def run_postgres() -> Iterator[PostgresServer]:
    """Run an embedded Postgres with durability enabled."""
    with create_temporary_directory() as directory, embedded.run_embedded_postgres(directory) as url:
        yield PostgresServer(url, int(Path(directory, "postgres/data/postmaster.pid").read_text().split()[0]))


def query_count(url: str, query: str) -> int:
    """Return the single integer that `query` selects."""
    with psycopg.connect(url) as conn:
        [(value,)] = conn.execute(query).fetchall()
        return int(value)
