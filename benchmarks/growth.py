"""Measures the CPU time and peak memory of each parser, at a typical input size and at ten times that size."""

import statistics
import time
import tracemalloc
from collections.abc import Callable

from benchmarks import harness
from tests.support.scalable_inputs import SCALING_CASES


def measure_cpu_ms(call: Callable[[], object], round_count: int) -> float:
    def measure_call_ms() -> float:
        start_time = time.process_time()
        call()
        return 1000 * (time.process_time() - start_time)

    call()
    return statistics.median(measure_call_ms() for _ in range(round_count))


def measure_peak_kib(call: Callable[[], object]) -> float:
    tracemalloc.start()
    call()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1024


def main(round_count: int = 21) -> None:
    print("| Input | Typical size | ms | At ten times | KiB | At ten times |\n|---|---|---|---|---|---|")
    for name, (typical_size, build_call) in SCALING_CASES.items():
        calls = build_call(typical_size), build_call(10 * typical_size)
        measurements = [measure_cpu_ms(call, round_count) for call in calls] + [
            measure_peak_kib(call) for call in calls
        ]
        print(f"| {name} | {typical_size} | {' | '.join(map(harness.format_number, measurements))} |")


if __name__ == "__main__":
    main()
