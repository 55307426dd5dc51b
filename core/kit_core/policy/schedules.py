"""Computes the ticks of a schedule. All workers compute the same tick, so its time identifies the task it creates.

A tick at a fixed time of day happens once on a daylight saving change: when a skipped time is passed, and at the
first occurrence of a repeated one. With `*` as the minute or the hour, ticks follow elapsed time.
"""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim

from kit_core.domain.config import Schedule

MAX_CATCH_UP = timedelta(days=7)


def find_due_tick(schedule: Schedule, last: datetime, now: datetime) -> datetime | None:
    """Return the latest tick after `last` and up to `now`, in UTC. It replaces those missed within `MAX_CATCH_UP`."""
    # Times in one zone compare by wall-clock time, which repeats in autumn, so everything is compared in UTC.
    now = now.astimezone(UTC)
    since = max(last.astimezone(UTC), now - MAX_CATCH_UP - timedelta(microseconds=1))
    due = None
    for local in CronSim(schedule.cron, since.astimezone(ZoneInfo(schedule.timezone))):
        tick = local.astimezone(UTC)
        if tick > now:
            break
        if tick > since:
            due = tick
    return due
