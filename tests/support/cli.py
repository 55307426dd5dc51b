"""Fixtures that run the `kit` command in the test's process."""

import json
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from kit_console.cli.main import main
from tests.support import system_harness
from tests.support.system_harness import OffsetClock


@pytest.fixture
def shared_clock(monkeypatch):
    """Make commands in this process read the same `OffsetClock` as the `system` fixture."""
    clock = OffsetClock()
    monkeypatch.setattr(system_harness, "OffsetClock", lambda: clock)
    monkeypatch.setattr("kit_core.clock.datetime", SimpleNamespace(now=lambda _: clock()))


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def run_kit(monkeypatch, capsys):
    """Return a function that runs `kit` in this process and asserts that its exit code is `code`."""

    def run_kit(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["kit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        cli_result = CliResult(exit_info.value.code or 0, *capsys.readouterr())
        assert cli_result.exit_code == code, cli_result
        return cli_result

    return run_kit
