"""The injectable clock, which tests can advance. All timestamps come from it, except those of leases."""

from collections.abc import Callable
from datetime import UTC, datetime

Clock = Callable[[], datetime]


def get_current_time() -> datetime:
    return datetime.now(UTC)
