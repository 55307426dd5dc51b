"""Detects tasks that are waiting for a slow GitLab request, so that a scheduler can give their slots to others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

STALL_SECONDS = 2.0


class RequestTracker:
    """The pending requests of one task and of the tasks that it starts."""

    def __init__(self) -> None:
        self.start_times: list[float] = []  # monotonic, in ascending order

    def is_stalled(self) -> bool:
        """Return whether a request has been pending for more than `STALL_SECONDS`."""
        return bool(self.start_times) and time.monotonic() - self.start_times[0] > STALL_SECONDS


current_tracker: ContextVar[RequestTracker | None] = ContextVar("current_tracker", default=None)


@contextmanager
def track_request() -> Iterator[None]:
    """Record the block as a pending request in `current_tracker`, if one is set."""
    tracker = current_tracker.get() or RequestTracker()
    start_time = time.monotonic()
    tracker.start_times.append(start_time)
    try:
        yield
    finally:
        tracker.start_times.remove(start_time)
