"""Converts the first failure in any component of the demo into one readable error.

The worker, the acceptor and the simulator log their failures and continue, so the log is where the demo observes them.
"""

import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog
from structlog.typing import EventDict, WrappedLogger

from kit_core.errors import KitError
from kit_core.logs import LogSettings
from kit_core.settings import get_known_secrets, load_settings
from kit_core.text.redaction import redact_secrets


def describe_exception(error: BaseException) -> str:
    """Return the type, message and source location of `error`, or its traceback if KIT_LOG_LEVEL is `debug`."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, KitError):
        return str(error)
    description = f"unexpected {type(error).__name__}: {error}"
    if load_settings(LogSettings).log_level == "debug":
        return f"{description}\n{''.join(traceback.format_exception(error)).rstrip()}"
    if frames := traceback.extract_tb(error.__traceback__):
        description += f"\n  in {frames[-1].name}, {frames[-1].filename}:{frames[-1].lineno}"
    return f"{description}\nSet KIT_LOG_LEVEL=debug to print the traceback."


def build_demo_error(description: str) -> KitError:
    """Return the error that ends the demo, with secrets redacted from `description`."""
    return KitError(redact_secrets(f"the demo stopped: {description}", get_known_secrets()))


@contextmanager
def stop_on_logged_failure(request_stop: Callable[[], object]) -> Iterator[None]:
    """Call `request_stop` at the first log entry that is an error or has an exception, and raise KitError on exit.

    That entry and all later entries are dropped, and the KitError replaces any exception that the block raises.
    Logging must already be configured. `request_stop` runs on the thread that logged the entry.
    """
    first_failure: str | None = None

    def record_failure(description: str) -> None:
        nonlocal first_failure
        if first_failure is None:
            first_failure = description
            request_stop()

    def filter_structlog_entry(_logger: WrappedLogger, method_name: str, entry: EventDict) -> EventDict:
        error = sys.exception() if entry.get("exc_info") is True else entry.get("exc_info")
        if isinstance(error, BaseException):
            record_failure(describe_exception(error))
        elif method_name in ("error", "critical"):
            record_failure(str(entry.get("error") or entry["event"]))
        if first_failure is not None:
            raise structlog.DropEvent
        return entry

    def filter_library_record(record: logging.LogRecord) -> bool:
        # Libraries also attach exceptions that they have handled to their warnings.
        if record.levelno >= logging.ERROR:
            error = record.exc_info[1] if record.exc_info else None
            record_failure(describe_exception(error) if error else record.getMessage())
        return first_failure is None

    # Cached loggers keep a reference to this list, so it is modified in place.
    processors = structlog.get_config()["processors"]
    processors.insert(0, filter_structlog_entry)
    for handler in logging.root.handlers:
        handler.addFilter(filter_library_record)
    try:
        yield
    except Exception:
        if first_failure is None:
            raise
    finally:
        processors.remove(filter_structlog_entry)
        for handler in logging.root.handlers:
            handler.removeFilter(filter_library_record)
    if first_failure is not None:
        raise build_demo_error(first_failure)
