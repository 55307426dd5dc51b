"""`python -m benchmarks [NAME[:ARGUMENT,...] ...]` runs the named benchmarks, such as `drain:3,4`, or else all."""

import sys
import time
import traceback
from importlib import import_module

from benchmarks import harness

BENCHMARK_NAMES = (
    *("latency", "loop", "environment", "ingest", "drain", "claim", "workers", "tools", "sweep", "branches", "disk"),
    *("validate", "cli", "pages", "sync", "growth", "cache", "memory"),
)


def main(selections: list[str]) -> None:
    benchmarks = [selection.partition(":")[::2] for selection in selections or BENCHMARK_NAMES]
    if unknown_names := [name for name, _ in benchmarks if name not in BENCHMARK_NAMES]:
        sys.exit(f"Unknown benchmark {unknown_names[0]}. Choose from: {' '.join(BENCHMARK_NAMES)}")
    print(harness.describe_machine())
    failed_names = []
    for name, arguments in benchmarks:
        print(f"\n## {name}\n", flush=True)
        start_time = time.monotonic()
        try:
            import_module(f"benchmarks.{name}").main(*map(int, filter(None, arguments.split(","))))
        except Exception:
            traceback.print_exc()
            failed_names.append(name)
        print(f"\n{name} took {time.monotonic() - start_time:.0f} s. {harness.format_load_average()}", flush=True)
    if failed_names:
        sys.exit(f"These benchmarks failed: {' '.join(failed_names)}")


if __name__ == "__main__":
    main(sys.argv[1:])
