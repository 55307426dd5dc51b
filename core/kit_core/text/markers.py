"""Encodes and parses markers: key-value pairs in an HTML comment of a GitLab note or description.

A retried job uses them to recognize what an earlier attempt has already posted.
"""

import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, urlencode

type Marker = Mapping[str, str]

_MARKER = re.compile(r"^<!-- kit (\S+) -->[ \t\r]*$\n*", re.MULTILINE)


def add_marker(text: str, marker: Marker) -> str:
    """Prepend `marker` to `text`, unless it is empty. An appended marker could fall inside an unclosed code block."""
    return f"<!-- kit {urlencode(marker)} -->\n\n{text}".rstrip() if marker else text


def parse_marker(text: str) -> dict[str, str]:
    """Return the first marker in `text`, or {}. Any user can write one, so the caller must verify the author."""
    match = "<!-- kit " in text and _MARKER.search(text)
    return dict(parse_qsl(match[1])) if match else {}


def strip_marker(text: str) -> str:
    return _MARKER.sub("", text).strip()
