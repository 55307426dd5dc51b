"""A failure in any component of `kit demo` prints one readable error and stops the demo."""

import logging
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import structlog

from kit_console.cli import demo
from kit_console.demo.failures import describe_exception, stop_on_logged_failure
from kit_core.errors import KitError

log = structlog.get_logger()
DEMO_WITH_FAILING_SANDBOX = """
from kit_console.cli.main import main
from kit_worker.sandbox.backends.bubblewrap.backend import BubblewrapBackend

def open_sandbox(*arguments, **options):
    print("sandbox attempt")
    raise AttributeError("injected defect")

BubblewrapBackend.open_stream = open_sandbox
main()
"""


def test_exception_in_job_stops_demo_without_retry():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KIT_")}
    command = [sys.executable, "-c", DEMO_WITH_FAILING_SANDBOX, "demo"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stderr.splitlines() == [
        "kit: the demo stopped: unexpected AttributeError: injected defect",
        "  in open_sandbox, <string>:7",
        "Set KIT_LOG_LEVEL=debug to print the traceback.",
    ]
    assert result.returncode == 2
    assert result.stdout.count("sandbox attempt") == 1


@pytest.mark.parametrize(
    ("log_failure", "expected"),
    [
        (lambda: log.exception("An event could not be routed"), "unexpected ValueError: defect"),
        (lambda: log.warning("A periodic task failed", exc_info=True), "unexpected ValueError: defect"),
        (lambda: log.error("A job failed", error="bwrap is missing", exc_info=None), "bwrap is missing"),
        (lambda: logging.getLogger("uvicorn.error").exception("ASGI failed"), "unexpected ValueError: defect"),
    ],
)
def test_only_first_logged_failure_is_reported(log_failure, expected, capsys, caplog):
    request_stop = Mock()
    with pytest.raises(KitError, match=expected), stop_on_logged_failure(request_stop):
        try:
            raise ValueError("defect")
        except ValueError:
            log_failure()
        log.error("A later failure")
        raise KitError("a consequence of the stop")
    request_stop.assert_called_once()
    assert capsys.readouterr().out == ""
    assert caplog.text == ""


def test_warning_without_exception_does_not_stop_demo(capsys):
    request_stop = Mock()
    with stop_on_logged_failure(request_stop):
        log.warning("The worker will try again", exc_info=False)
    request_stop.assert_not_called()
    assert "The worker will try again" in capsys.readouterr().out


@pytest.mark.parametrize("should_serve", [False, True])
def test_exception_during_startup_is_one_redacted_error(monkeypatch, should_serve):
    monkeypatch.setenv("EXAMPLE_API_KEY", "b1946ac92492d2347c6235b4")
    error = ExceptionGroup("tasks", [ValueError("invalid key b1946ac92492d2347c6235b4")])
    monkeypatch.setattr(demo, "run_until_signal", Mock(side_effect=error))
    with pytest.raises(KitError, match="unexpected ValueError: invalid key") as raised:
        demo.run_demo(should_serve=should_serve, should_print_json=False, model=None)
    assert "b1946ac9" not in str(raised.value)


def test_debug_level_includes_traceback(monkeypatch):
    monkeypatch.setenv("KIT_LOG_LEVEL", "debug")
    with pytest.raises(ValueError) as raised:
        int("text")
    assert "Traceback (most recent call last)" in describe_exception(raised.value)
