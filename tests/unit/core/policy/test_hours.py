"""Running hours, including windows across midnight and daylight saving changes."""

from datetime import datetime

import pytest

from kit_core.domain.config import Hours
from kit_core.policy.hours import get_next_opening

# In 2027, Berlin's clocks jump from 02:00 to 03:00 on 28 March (01:00 UTC), and from 03:00 to 02:00 on 31 October
# (01:00 UTC). 4 January is a Monday.
BERLIN = "Europe/Berlin"


def parse_utc_time(text):
    return text and datetime.fromisoformat(f"2027-{text}+00:00")


@pytest.mark.parametrize(
    ("start", "end", "fields", "now", "expected"),
    [
        ("09:00", "17:00", {}, "01-04 08:59:59", "01-04 09:00"),
        ("09:00", "17:00", {}, "01-04 09:00", None),
        ("09:00", "17:00", {}, "01-04 17:00", "01-05 09:00"),
        ("22:00", "06:00", {}, "01-04 05:59", None),
        ("22:00", "06:00", {}, "01-04 06:00", "01-04 22:00"),
        ("18:00", "24:00", {}, "01-04 23:59", None),
        ("18:00", "00:00", {}, "01-05 00:00", "01-05 18:00"),
        ("22:00", "06:00", {"days": ["fri"]}, "01-09 05:00", None),
        ("22:00", "06:00", {"days": ["fri"]}, "01-08 05:00", "01-08 22:00"),
        ("22:00", "06:00", {"days": ["fri"]}, "01-09 06:00", "01-15 22:00"),
        ("00:00", "00:00", {"days": ["sat", "sun"]}, "01-10 23:59", None),
        ("00:00", "00:00", {"days": ["sat", "sun"]}, "01-11 00:00", "01-16 00:00"),
        ("09:00", "17:00", {"timezone": "Pacific/Auckland", "days": ["mon"]}, "01-03 20:00", None),
        ("09:00", "17:00", {"timezone": BERLIN}, "03-27 16:00", "03-28 07:00"),
        ("22:00", "06:00", {"timezone": BERLIN}, "03-28 04:00", "03-28 20:00"),
        ("22:00", "06:00", {"timezone": BERLIN}, "10-31 04:59", None),
        ("02:30", "06:00", {"timezone": BERLIN}, "03-28 00:59", "03-28 01:00"),
        ("22:00", "02:30", {"timezone": BERLIN}, "03-28 01:00", "03-28 20:00"),
        ("02:10", "02:50", {"timezone": BERLIN, "days": ["sun"]}, "03-27 12:00", "04-04 00:10"),
        ("02:30", "06:00", {"timezone": BERLIN}, "10-31 01:10", None),
        ("22:00", "02:30", {"timezone": BERLIN}, "10-31 01:10", "10-31 21:00"),
    ],
)
def test_next_opening_of_the_running_hours(start, end, fields, now, expected):
    assert get_next_opening(Hours(start=start, end=end, **fields), parse_utc_time(now)) == parse_utc_time(expected)
