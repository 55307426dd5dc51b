"""Runs the `kit` command on the clock of a test.

    python launcher.py OFFSET_FILE ARGUMENT...

OFFSET_FILE holds the offset from real time in seconds. It is read on every call, so a test can advance the clock of
a running process.
"""

import sys
from datetime import UTC, datetime, timedelta
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

# The only internal name of the product that the upgrade tests use.
PRODUCT_DATETIME = "kit_core.clock.datetime"
[KIT_ENTRY_POINT] = entry_points(group="console_scripts", name="kit")


def call_kit(arguments, get_time):
    """Run `kit` in this process with `get_time` as its clock, and return the exit code."""
    with (
        mock.patch(PRODUCT_DATETIME, SimpleNamespace(now=lambda _timezone: get_time())),
        mock.patch("sys.argv", ["kit", *map(str, arguments)]),
    ):
        try:
            KIT_ENTRY_POINT.load()()
        except SystemExit as system_exit:
            return system_exit.code or 0
    return 0


def read_time(offset_file):
    return datetime.now(UTC) + timedelta(seconds=float(offset_file.read_text()))


if __name__ == "__main__":
    offset_file = Path(sys.argv[1])
    sys.exit(call_kit(sys.argv[2:], lambda: read_time(offset_file)))
