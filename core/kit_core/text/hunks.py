"""Compares the hunks of zero-context diffs, to decide whether one change undoes another."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_HUNK_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")


@dataclass(frozen=True, slots=True)
class Hunk:
    """A contiguous change. The ranges are zero-based line indexes, and an empty one lies between two lines."""

    old_range: range
    new_range: range
    removed_lines: list[bytes]
    added_lines: list[bytes]


def _build_range(start: bytes, count: bytes | None) -> range:
    """Convert the one-based `start` and the optional `count` of a hunk header to zero-based line indexes."""
    line_count = 1 if count is None else int(count)
    first_index = int(start) - 1 if line_count else int(start)
    return range(first_index, first_index + line_count)


def parse_hunks(diff: bytes) -> list[Hunk]:
    """Parse the output of `git diff --unified=0` for one file. A binary file has no hunks."""
    hunks: list[Hunk] = []
    for line in diff.split(b"\n"):
        if header := _HUNK_HEADER.match(line):
            hunks.append(Hunk(_build_range(header[1], header[2]), _build_range(header[3], header[4]), [], []))
        elif hunks and line.startswith(b"+"):
            hunks[-1].added_lines.append(line[1:])
        elif hunks and line.startswith(b"-"):
            hunks[-1].removed_lines.append(line[1:])
    return hunks


def find_touching_hunks(hunks: Sequence[Hunk], line_range: range) -> Iterator[Hunk]:
    """Yield those of the sorted `hunks` whose old lines overlap `line_range` or are adjacent to it."""
    index = bisect_left(hunks, line_range.start, key=lambda hunk: hunk.old_range.stop)
    while index < len(hunks) and hunks[index].old_range.start <= line_range.stop:
        yield hunks[index]
        index += 1


def is_overwritten(hunk: Hunk, later_hunks: Sequence[Hunk]) -> bool:
    """Return whether `later_hunks` remove a line that `hunk` added, or restore a line that it removed.

    `later_hunks` apply to the result of `hunk`. Blank lines count only in a hunk that has no other lines.
    """
    has_text = any(line.strip() for line in (*hunk.added_lines, *hunk.removed_lines))
    for later_hunk in find_touching_hunks(later_hunks, hunk.new_range):
        overlap = range(
            max(hunk.new_range.start, later_hunk.old_range.start), min(hunk.new_range.stop, later_hunk.old_range.stop)
        )
        # Appending to a file with no final newline removes its last line and adds it again.
        deleted_lines = {hunk.added_lines[index - hunk.new_range.start] for index in overlap}.difference(
            later_hunk.added_lines
        )
        restored_lines = (
            set(hunk.removed_lines).intersection(later_hunk.added_lines).difference(later_hunk.removed_lines)
        )
        if any(line.strip() or not has_text for line in deleted_lines | restored_lines):
            return True
    return False


def find_conflict_ranges(content: bytes) -> list[range]:
    """Return the line indexes of each conflict in the file `content`, markers included."""
    ranges, start = [], None
    for index, line in enumerate(content.split(b"\n")):
        if line.startswith(b"<<<<<<<") and start is None:
            start = index
        elif line.startswith(b">>>>>>>") and start is not None:
            ranges.append(range(start, index + 1))
            start = None
    return ranges
