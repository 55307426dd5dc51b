"""Many merge requests run through real processes, while random faults are injected into every dependency."""

import os
import time
from collections import Counter

import pytest

from tests.fault_injection.injector import FAULT_INJECTION_SETTINGS, FaultInjector
from tests.fault_injection.invariants import find_unfenced_writes


def assert_invariants_under_faults(create_fault_harness, *, seed, scenario_count, **settings):
    harness, start_time = create_fault_harness(**FAULT_INJECTION_SETTINGS | settings), time.monotonic()
    injector = FaultInjector(harness, seed, scenario_count)
    injector.run_workload()
    violations = harness.list_violations(timeout_seconds=600)
    status_counts = Counter(" ".join(scenario.statuses) or "no status" for scenario in harness.scenarios)
    print(f"\nSeed {seed}, {time.monotonic() - start_time:.0f} s. Logs: {harness.processes.directory}")
    print(f"Merge requests: {dict(status_counts)}.")
    print(f"{len(harness.recorder.list_attempts())} attempts at jobs, {len(harness.recorder.writes)} writes to GitLab.")
    print(f"Late writes of suspended workers: {sum(map(len, find_unfenced_writes(harness).values()))}.")
    print(*(f"{count:6} {name}" for name, count in sorted(injector.event_counts.items())), *violations, sep="\n")
    assert violations == []
    assert len(harness.scenarios) == scenario_count
    assert all(injector.event_counts.values())


def test_small_workload_keeps_the_invariants(create_fault_harness):
    assert_invariants_under_faults(create_fault_harness, seed=1, scenario_count=3, KIT_SWEEP_SECONDS=8)


@pytest.mark.faults
@pytest.mark.timeout(4 * 3600)
def test_large_workload_keeps_the_invariants(create_fault_harness):
    seed, scenario_count = int(os.environ.get("SEED", 1)), int(os.environ.get("MRS") or 200)
    assert_invariants_under_faults(create_fault_harness, seed=seed, scenario_count=scenario_count)
