"""Runs periodic tasks beside the jobs, in their own slots. A task's failure is recorded and stops nothing else.

Tasks hold no lease. A run that outlasts its interval can overlap another worker's run, so tasks are idempotent.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import structlog

from kit_core.clock import Clock
from kit_core.errors import KitError, TransientError
from kit_core.stalls import current_tracker
from kit_core.store.db import Database
from kit_core.store.periodic_tasks import TaskSchedule, claim_due_tasks, mark_tasks_due, record_task_error
from kit_worker.runtime.slots import MAX_STALLED_COUNT, Slot, SlotPool

log = structlog.get_logger()

_SLOT_COUNT = 4
_TASK_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True, slots=True)
class PeriodicTask:
    name: str
    interval_seconds: float
    run_task: Callable[[int], Awaitable[None]]  # gets the project's id, or 0 unless `is_per_project`
    is_per_project: bool = True


class PeriodicScheduler:
    def __init__(
        self, db: Database, clock: Clock, tasks: Sequence[PeriodicTask], describe_error: Callable[[BaseException], str]
    ) -> None:
        self._db, self._clock, self._describe_error = db, clock, describe_error
        self._tasks = {task.name: task for task in tasks}
        self._schedules = [TaskSchedule(task.name, task.interval_seconds, task.is_per_project) for task in tasks]
        self._runs: dict[tuple[int, str], asyncio.Task[None]] = {}
        self._pool = SlotPool(_SLOT_COUNT)
        self.slot_released = asyncio.Event()

    async def start_due_tasks(self) -> None:
        if not self._tasks or (free_count := self._pool.count_free()) <= 0:
            return
        # A project whose last run failed may hang again, so half of the capacity is reserved for the other projects.
        should_include_failed = self._pool.count_stalled() < MAX_STALLED_COUNT // 2
        async with self._db.begin() as conn:
            due_tasks = await claim_due_tasks(
                conn, self._schedules, self._clock(), max_count=free_count, should_include_failed=should_include_failed
            )
        for project_id, name in due_tasks:
            if (project_id, name) not in self._runs:
                slot = self._pool.acquire_slot(project_id)
                self._runs[project_id, name] = asyncio.create_task(self._run_in_slot(slot, self._tasks[name]))

    async def cancel_tasks(self) -> None:
        """Cancel the running tasks and make them due again, so that a restart does not skip an interval."""
        if not (runs := self._runs.copy()):
            return
        for run in runs.values():
            run.cancel()
        await asyncio.wait(runs.values())
        with suppress(TransientError):
            async with self._db.begin() as conn:
                await mark_tasks_due(conn, list(runs), self._clock())

    async def _run_in_slot(self, slot: Slot, task: PeriodicTask) -> None:
        current_tracker.set(slot.tracker)
        structlog.contextvars.bind_contextvars(periodic_task=task.name, project_id=slot.project_id)
        try:
            error_message = await self._run_task(task, slot.project_id)
            async with self._db.begin() as conn:
                await record_task_error(conn, slot.project_id, task.name, error_message)
        except TransientError as error:
            log.warning("A periodic task's result was not recorded", error=str(error))
        finally:
            del self._runs[slot.project_id, task.name]
            self._pool.release_slot(slot)
            self.slot_released.set()

    async def _run_task(self, task: PeriodicTask, project_id: int) -> str | None:
        """Run `task`, and return its error's message, or None on success."""
        try:
            async with asyncio.timeout(_TASK_TIMEOUT_SECONDS):
                await task.run_task(project_id)
        except Exception as error:
            message = self._describe_error(error)
            log.warning("A periodic task failed", error=message, exc_info=not isinstance(error, KitError))
            return message
        return None
