"""Configures logging to standard error, as JSON lines or as text, with secrets redacted."""

import json
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import orjson
import structlog
from pydantic import Field, field_validator
from structlog.typing import EventDict, Processor

from kit_core.settings import Settings, get_known_secrets, load_settings
from kit_core.text.redaction import redact_secrets


class LogSettings(Settings):
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="The least that is logged.")
    log_format: Literal["auto", "json", "text"] = Field("auto", description="`auto` is text on a terminal, else JSON.")

    @field_validator("log_level", "log_format", mode="before")
    @classmethod
    def _normalize_choice(cls, value: str) -> str:
        return value.strip().lower()


class _BestEffortLogger(structlog.WriteLogger):
    """Drops a line that cannot be written, as on a full disk, so that logging never ends a job or a loop."""

    def msg(self, message: str) -> None:
        with suppress(OSError):
            super().msg(message)

    log = debug = info = warn = warning = msg
    fatal = failure = err = error = critical = exception = msg


def _render_json(_logger: Any, _method_name: str, entry: EventDict) -> str:
    try:
        return orjson.dumps(entry, default=str).decode()
    except orjson.JSONEncodeError:  # a lone surrogate, as in a file name that is not UTF-8
        return json.dumps(entry, default=str, skipkeys=True, ensure_ascii=False)


def _build_redacting_renderer(renderer: Callable[[Any, str, EventDict], str]) -> Processor:
    """Return a processor that renders an entry with `renderer`, then redacts the known secrets."""
    # Redaction runs on the rendered line, so it must also match each secret as a renderer would escape it.
    secrets = frozenset(
        variant
        for secret in get_known_secrets()
        for variant in (secret, repr(secret)[1:-1], orjson.dumps(secret).decode()[1:-1])
    )

    def render_entry(logger: Any, method_name: str, entry: EventDict) -> str:
        return redact_secrets(renderer(logger, method_name, entry), secrets)

    return render_entry


def configure_logging(settings: LogSettings | None = None) -> None:
    """Configure structlog, and route `logging` records and Python warnings through the same renderer."""
    settings = settings or load_settings(LogSettings)
    is_terminal = sys.stderr.isatty()
    if settings.log_format == "text" or (settings.log_format == "auto" and is_terminal):
        # Plain tracebacks, because Rich's would print local variables.
        renderer = _build_redacting_renderer(
            structlog.dev.ConsoleRenderer(colors=is_terminal, exception_formatter=structlog.dev.plain_traceback)
        )
        timestamper = structlog.processors.TimeStamper("%H:%M:%S", utc=False)
    else:
        renderer = _build_redacting_renderer(_render_json)
        timestamper = structlog.processors.TimeStamper("iso")

    shared_processors: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        timestamper,
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*shared_processors, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=lambda *_: _BestEffortLogger(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[*shared_processors, structlog.stdlib.add_logger_name],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, renderer],
        )
    )
    # Below the warning level, HTTP libraries log every request.
    library_level = max(logging.WARNING, getattr(logging, settings.log_level.upper()))
    logging.basicConfig(handlers=[handler], level=library_level, force=True)
    logging.captureWarnings(True)
