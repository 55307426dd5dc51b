"""Each extreme input gives a result or a clear error, within the limits on CPU time and memory."""

import json
import subprocess
import sys

from tests.support.extreme_inputs import EXTREME_CASES


def test_extreme_inputs_finish_within_resource_limits():
    # This uses a new process, because one that has threads cannot fork safely.
    results = json.loads(subprocess.check_output([sys.executable, "-m", "tests.support.extreme_inputs"]))
    unexpected_results = {
        name: results[name]
        for name, (_, expected_text) in EXTREME_CASES.items()
        if not results[name]["has_finished"] or expected_text not in results[name]["output"]
    }
    assert unexpected_results == {}
    assert "MemoryError" in results["too much memory"]["output"]
