"""JSON encoding with GitLab's two timestamp formats."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

import orjson

type Json = dict[str, Any]


def format_iso_date(timestamp: datetime) -> str:
    return timestamp.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def format_legacy_date(timestamp: datetime) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M:%S} UTC"


def encode_json(value: Any, format_date: Callable[[datetime], str] = format_iso_date) -> bytes:
    """Encode `value` as JSON, converting each datetime in it with `format_date`."""
    return orjson.dumps(value, default=format_date, option=orjson.OPT_PASSTHROUGH_DATETIME)
