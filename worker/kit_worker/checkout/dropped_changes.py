"""Finds pushed changes that an agent's history rewrite or merge commit discards without an explicit revert commit."""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass

from kit_core.git import Repository
from kit_core.git.history import TreeEntry
from kit_core.git.values import SUBMODULE_MODE
from kit_core.text.hunks import Hunk, find_conflict_ranges, find_touching_hunks, is_overwritten, parse_hunks

MAX_REPORTED_PATH_COUNT = 20


@dataclass(frozen=True, slots=True)
class FileVersions:
    """One file before a change, after it, and in the commit under inspection. None means that it does not exist."""

    path: str
    before: TreeEntry | None
    after: TreeEntry | None
    actual: TreeEntry | None


async def find_rewritten_paths(repo: Repository, *, base: str, pushed: str, head: str) -> list[str]:
    """Return paths in which `head` drops, reverts or edits the changes from `base` to `pushed`."""
    paths = []
    async for file in _iter_file_versions(repo, base, pushed, head):
        if await _is_change_lost(repo, file, should_allow_edits=False):
            paths.append(file.path)
            if len(paths) == MAX_REPORTED_PATH_COUNT:
                break
    return paths


async def find_reverted_paths(
    repo: Repository, *, before: str, after: str, actual: str, conflicts: Collection[str] = ()
) -> set[str]:
    """Return paths in which `actual` reverts a change from `before` to `after`. Editing a change does not revert it.

    `after` may be the tree of an automatic merge, with markers in the paths `conflicts`. The conflicting lines are
    ignored, because taking one side is a valid resolution.
    """
    paths = set()
    async for file in _iter_file_versions(repo, before, after, actual):
        ignored_ranges: list[range] = []
        if file.path in conflicts:
            ignored_ranges = find_conflict_ranges(await repo.read_file(after, file.path) or b"")
            if not ignored_ranges:  # the whole file conflicts, as for a binary file or a deletion
                continue
        if await _is_change_lost(repo, file, should_allow_edits=True, ignored_ranges=ignored_ranges):
            paths.add(file.path)
    return paths


async def _iter_file_versions(repo: Repository, before: str, after: str, actual: str) -> AsyncIterator[FileVersions]:
    """Yield each file that changes both from `before` to `after` and from `after` to `actual`, following renames."""
    actual_paths = {change.old_path or change.path: change.path for change in await repo.list_changes(after, actual)}
    if not actual_paths:
        return
    before_paths = {change.path: change.old_path or change.path for change in await repo.list_changes(before, after)}
    rename_sources = set(before_paths.values()) - before_paths.keys()
    paths = (before_paths.keys() | rename_sources) & (actual_paths.keys() | actual_paths.values())
    if not paths:
        return
    before_entries, after_entries, actual_entries = [
        await repo.list_tree_entries(tree) for tree in (before, after, actual)
    ]
    for path in sorted(paths):
        yield FileVersions(
            path,
            before_entries.get(before_paths.get(path, path)),
            after_entries.get(path),
            actual_entries.get(actual_paths.get(path, path)),
        )


async def _is_change_lost(
    repo: Repository, file: FileVersions, *, should_allow_edits: bool, ignored_ranges: Collection[range] = ()
) -> bool:
    """Return whether `file.actual` lacks part of the change from `file.before` to `file.after`.

    With `should_allow_edits`, only a revert counts as a loss. Hunks at `ignored_ranges` of `file.after` never count.
    """
    before, after, actual = file.before, file.after, file.actual
    if after is None or actual is None:
        return after != actual
    if before and before.mode != after.mode and actual.mode != after.mode:
        return True
    if actual.oid == after.oid or (before and before.oid == after.oid):
        return False
    later_hunks = await _diff_blobs(repo, after, actual)
    if before is None:
        return not should_allow_edits and (not later_hunks or any(map(_removes_text, later_hunks)))
    hunks = await _diff_blobs(repo, before, after)
    if not hunks or not later_hunks:  # a binary file or a submodule
        return not should_allow_edits or actual.oid == before.oid
    overwritten_hunks = [
        hunk for hunk in hunks if is_overwritten(hunk, later_hunks) and not _touches_any_range(hunk, ignored_ranges)
    ]
    if not overwritten_hunks or not should_allow_edits:
        return bool(overwritten_hunks)
    # An overwritten hunk was edited if `actual` still differs from `before` at its position, and reverted otherwise.
    net_hunks = await _diff_blobs(repo, before, actual)
    return any(not any(find_touching_hunks(net_hunks, hunk.old_range)) for hunk in overwritten_hunks)


def _touches_any_range(hunk: Hunk, line_ranges: Collection[range]) -> bool:
    """Return whether the new lines of `hunk` overlap or are adjacent to one of `line_ranges`."""
    return any(lines.start <= hunk.new_range.stop and hunk.new_range.start <= lines.stop for lines in line_ranges)


def _removes_text(hunk: Hunk) -> bool:
    return any(line.strip() for line in set(hunk.removed_lines).difference(hunk.added_lines))


async def _diff_blobs(repo: Repository, old: TreeEntry, new: TreeEntry) -> list[Hunk]:
    if SUBMODULE_MODE in (old.mode, new.mode):
        return []
    return parse_hunks((await repo.git("diff", "--unified=0", "--no-ext-diff", old.oid, new.oid)).data)
