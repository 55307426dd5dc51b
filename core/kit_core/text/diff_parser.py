"""Parses the output of `git diff` into files and numbered lines, in linear time.

The diff may be truncated at any line, so the line counts in hunk headers are not validated. Only a line feed ends a
line: carriage returns and form feeds are content.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_FILE_HEADER = re.compile(r"^diff --git .*\n", re.MULTILINE)
_HUNK_HEADER = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)(?:,\d+)? @@")


class DiffLine(NamedTuple):
    prefix: str  # "+" for an added line, "-" for a removed line, " " for context
    old_line_number: int  # meaningless for an added line
    new_line_number: int  # meaningless for a removed line
    text: str


@dataclass(slots=True)
class FileDiff:
    """The changes to one file. `old_path` differs from `path` only for a rename."""

    old_path: str = ""
    path: str = ""
    is_deleted: bool = False
    lines: list[DiffLine] = field(default_factory=list)


def parse_file_diffs(diff_text: str) -> Iterator[FileDiff]:
    """Yield each file of `diff_text`. The paths are empty for a file that has no hunks and is not renamed."""
    for section in _FILE_HEADER.split(diff_text)[1:]:
        yield _parse_file_section(section)


def _parse_file_section(section: str) -> FileDiff:
    file = FileDiff()
    old_line_number = new_line_number = 0
    is_in_hunk = False
    for line in section.split("\n"):
        if hunk_header := _HUNK_HEADER.match(line):
            old_line_number, new_line_number = int(hunk_header[1]), int(hunk_header[2])
            is_in_hunk = True
        elif not is_in_hunk:
            _apply_header_line(file, line)
        elif line.startswith(("+", "-", " ")):
            prefix = line[0]
            file.lines.append(DiffLine(prefix, old_line_number, new_line_number, line[1:]))
            if prefix != "+":
                old_line_number += 1
            if prefix != "-":
                new_line_number += 1
    file.path = file.path or file.old_path
    file.old_path = file.old_path or file.path
    return file


def _apply_header_line(file: FileDiff, line: str) -> None:
    """Store in `file` the path or the deletion that the header `line` declares, if any."""
    if line.startswith("rename from "):
        file.old_path = _unquote_path(line.removeprefix("rename from "))
    elif line.startswith("rename to "):
        file.path = _unquote_path(line.removeprefix("rename to "))
    elif line == "+++ /dev/null":
        file.is_deleted = True
    elif line.startswith("+++ "):
        file.path = _unquote_path(line.removeprefix("+++ "))[len("b/") :]
    elif line.startswith("--- ") and line != "--- /dev/null":
        file.old_path = _unquote_path(line.removeprefix("--- "))[len("a/") :]


def _unquote_path(path: str) -> str:
    """Decode git's C-style quoting of `path`, and remove the tab that git appends to a path with spaces."""
    path = path.removesuffix("\t")
    if not path.startswith('"'):
        return path
    return codecs.escape_decode(path[1:-1].encode())[0].decode(errors="replace")
