"""Concurrency limits that the hung GitLab requests of some projects cannot exhaust."""

from dataclasses import dataclass, field

from kit_core.stalls import RequestTracker

MAX_STALLED_COUNT = 64


@dataclass(eq=False, slots=True)
class Slot:
    project_id: int
    tracker: RequestTracker = field(default_factory=RequestTracker)


class SlotPool:
    """Admits `size` tasks, not counting up to `max_stalled_count` tasks that wait for a stalled request."""

    def __init__(self, size: int, max_stalled_count: int = MAX_STALLED_COUNT) -> None:
        self._size, self._max_stalled_count = size, max_stalled_count
        self._slots: set[Slot] = set()

    def acquire_slot(self, project_id: int) -> Slot:
        self._slots.add(slot := Slot(project_id))
        return slot

    def release_slot(self, slot: Slot) -> None:
        self._slots.remove(slot)

    def count_stalled(self, project_id: int | None = None) -> int:
        """Count the stalled tasks of `project_id`, or of all projects."""
        return sum(project_id in (None, slot.project_id) and slot.tracker.is_stalled() for slot in self._slots)

    def count_free(self) -> int:
        """Count the free slots. The result is negative if stalled tasks resumed after their slots were reassigned."""
        return self._size - len(self._slots) + min(self.count_stalled(), self._max_stalled_count)
