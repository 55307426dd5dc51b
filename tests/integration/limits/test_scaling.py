"""The function calls and peak memory of each parser grow at most linearly with its input."""

import sys
import tracemalloc

import pytest

from tests.support.scalable_inputs import SCALING_CASES

TOLERANCE_FACTOR = 2  # buffers and tables double; quadratic growth would need 10


def measure_cost(call):
    """Return the number of profiler events and the peak memory in bytes of `call`."""
    call_count = 0

    def count_call(*_):
        nonlocal call_count
        call_count += 1

    sys.setprofile(count_call)
    tracemalloc.start()
    try:
        call()
        return call_count, tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def is_linear(typical_size, build_call):
    build_call(typical_size)()  # excludes one-time imports and compilation
    return all(
        large_cost <= 10 * TOLERANCE_FACTOR * small_cost
        for small_cost, large_cost in zip(
            measure_cost(build_call(typical_size)), measure_cost(build_call(10 * typical_size)), strict=True
        )
    )


@pytest.mark.parametrize("name", SCALING_CASES)
def test_growth_is_linear(name):
    assert is_linear(*SCALING_CASES[name])


def test_quadratic_growth_is_detected():
    assert not is_linear(10, lambda size: lambda: sum(abs(index) for index in range(size * size)))
    assert not is_linear(100, lambda size: lambda: "x" * size * size)
