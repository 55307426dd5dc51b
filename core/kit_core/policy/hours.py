"""Running hours. Each window opens once and closes once, also across a daylight saving change."""

from datetime import UTC, date, datetime, time, timedelta
from typing import get_args
from zoneinfo import ZoneInfo

from kit_core.domain.config import Hours, Weekday

_DAYS = get_args(Weekday)


def get_next_opening(hours: Hours, now: datetime) -> datetime | None:
    """Return when the next window opens, in UTC, or None while one is open."""
    zone, now = ZoneInfo(hours.timezone), now.astimezone(UTC)
    day = now.astimezone(zone).date() - timedelta(days=1)  # yesterday's window may run past midnight
    while True:
        if not hours.days or _DAYS[day.weekday()] in hours.days:
            start = _resolve_local_time(day, hours.start, zone)
            end = _resolve_local_time(day + timedelta(days=hours.end <= hours.start), hours.end, zone)
            if start < end and now < end:
                return start if now < start else None
        day += timedelta(days=1)


def _resolve_local_time(day: date, time_of_day: str, zone: ZoneInfo) -> datetime:
    """Return the first instant at which the local clock shows `time_of_day` on `day`, or has skipped it."""
    hour, minute = map(int, time_of_day.split(":"))
    wall = datetime.combine(day, time()) + timedelta(hours=hour, minutes=minute)
    while (moment := wall.replace(tzinfo=zone).astimezone(UTC)).astimezone(zone).replace(tzinfo=None) != wall:
        wall += timedelta(minutes=1)
    return moment
