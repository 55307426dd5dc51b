"""Runs tasks after a request has returned, like GitLab's background jobs."""

import logging
import threading
import time
from collections.abc import Callable

from kit_simulator.gitlab.faults import Fault

log = logging.getLogger(__name__)


class BackgroundTasks:
    def __init__(self) -> None:
        self.stop_event = threading.Event()
        self._condition = threading.Condition()
        # Maps each unfinished task to the fault that delays it, if any.
        self._tasks: dict[object, Fault | None] = {}

    def start_task(self, function: Callable[[], object], delay_fault: Fault | None = None) -> None:
        """Call `function` in a new thread, after the delay of `delay_fault` if one is given."""
        task = object()
        with self._condition:
            self._tasks[task] = delay_fault
        threading.Thread(target=self._run_task, args=(task, function, delay_fault), daemon=True).start()

    def wait_until_idle(self, timeout_seconds: float) -> None:
        """Wait until all tasks have finished, except those that a fault delays indefinitely."""

        def is_idle() -> bool:
            return all(fault and fault.seconds is None and not fault.cancelled for fault in self._tasks.values())

        with self._condition:
            if not self._condition.wait_for(is_idle, timeout_seconds):
                raise TimeoutError(f"The simulated GitLab still had background tasks after {timeout_seconds} seconds")

    def _run_task(self, task: object, function: Callable[[], object], fault: Fault | None) -> None:
        started_at = time.monotonic()
        try:
            while fault and fault.is_delaying(started_at) and not self.stop_event.wait(0.01):
                pass
            if not self.stop_event.is_set():
                function()
        except Exception:
            log.exception("A background task of the simulated GitLab failed")
        finally:
            with self._condition:
                del self._tasks[task]
                self._condition.notify_all()
