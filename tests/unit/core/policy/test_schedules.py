"""The due tick of a schedule, including daylight saving changes."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from kit_core.domain.config import Schedule
from kit_core.policy.schedules import find_due_tick

# In 2027, Berlin's clocks jump from 02:00 to 03:00 on 28 March (01:00 UTC), and from 03:00 to 02:00 on 31 October
# (01:00 UTC). 4 January is a Monday.
BERLIN = "Europe/Berlin"


def parse_utc_time(text):
    return text and datetime.fromisoformat(f"2027-{text}+00:00")


def build_schedule(cron, timezone="UTC"):
    return Schedule(id="a", cron=cron, timezone=timezone, title="Title", prompt="Prompt")


@pytest.mark.parametrize(
    ("cron", "last_time", "now", "due"),
    [
        ("0 6 * * *", "01-04 05:00", "01-04 05:59:59", None),
        ("0 6 * * *", "01-04 05:59:59.9", "01-04 06:00", "01-04 06:00"),
        ("0 6 * * *", "01-04 06:00", "01-04 07:00", None),
        ("0 6 * * *", "01-01 06:00", "01-04 07:00", "01-04 06:00"),
        ("0 6 * * mon", "01-01 00:00", "01-10 00:00", "01-04 06:00"),
        ("0 6 1 * *", "01-01 06:00", "02-08 06:00", "02-01 06:00"),
        ("0 6 1 * *", "01-01 06:00", "02-08 06:01", None),
        ("* * * * *", "01-01 00:00", "12-01 10:30:30", "12-01 10:30"),
        ("* * * * *", "01-05 00:00", "01-04 00:00", None),
    ],
)
def test_latest_tick_within_the_catch_up_period_is_due(cron, last_time, now, due):
    assert find_due_tick(build_schedule(cron), parse_utc_time(last_time), parse_utc_time(now)) == parse_utc_time(due)


@pytest.mark.parametrize("stored_time", ["last tick", "last poll"])
@pytest.mark.parametrize(
    ("cron", "start", "hour_count", "expected_ticks"),
    [
        ("30 2 * * *", "03-27 00:00", 60, ["03-27 01:30", "03-28 01:00", "03-29 00:30"]),
        ("30 2 * * *", "10-30 00:00", 60, ["10-30 00:30", "10-31 00:30", "11-01 01:30"]),
        ("0 2,3 * * *", "03-28 00:00", 5, ["03-28 01:00"]),
        ("15 * * * *", "03-28 00:00", 3, ["03-28 00:15", "03-28 01:15", "03-28 02:15"]),
        ("15 * * * *", "10-31 00:00", 3, ["10-31 00:15", "10-31 01:15", "10-31 02:15"]),
    ],
)
def test_daylight_saving_change_neither_drops_nor_repeats_a_tick(cron, start, hour_count, expected_ticks, stored_time):
    due_ticks, last_time = [], parse_utc_time(start).astimezone(ZoneInfo(BERLIN))
    for minutes in range(0, hour_count * 60, 7):
        now = (parse_utc_time(start) + timedelta(minutes=minutes)).astimezone(ZoneInfo(BERLIN))
        if due := find_due_tick(build_schedule(cron, BERLIN), last_time, now):
            due_ticks.append(due)
        last_time = (due or last_time) if stored_time == "last tick" else now
    assert due_ticks == [parse_utc_time(tick) for tick in expected_ticks]
