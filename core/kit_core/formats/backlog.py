"""Parses all of a project's work items, and checks for duplicate ids, unknown references and dependency cycles."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from kit_core.domain.diagnostics import Diagnostic, format_unknown_name, quote_value
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.status import Kind
from kit_core.domain.work_item import WorkItem, get_work_item_kind
from kit_core.formats.consistency import DefinedNames
from kit_core.formats.diagnostics import InvalidFilesError, ParseError, collect_diagnostics
from kit_core.formats.files import FileMapping, get_regular_file_data
from kit_core.formats.work_item import (
    KINDS_BY_FILE_NAME,
    WORK_ITEM_PATH_TEMPLATES,
    derive_work_item_id,
    get_epic_directory,
    parse_partial_work_item,
)

MAX_WORK_ITEM_COUNT = 50_000
_MAX_SUGGESTION_COUNT = 50  # Each suggestion compares a name with hundreds of others.
_MAX_DISPLAYED_CYCLE_LENGTH = 10


def parse_backlog(files: FileMapping, names: DefinedNames, known_ids: Collection[str]) -> list[WorkItem]:
    """Return the work items among `files`, sorted by path, with their blockers and parents resolved to ids.

    `known_ids` are ids outside `files` that may be referenced. Raises `InvalidFilesError` with every diagnostic.
    """
    diagnostics: list[Diagnostic] = []
    items: list[WorkItem] = []
    # Keys are case-folded ids: ids that differ only in case would be one branch in a clone on macOS or Windows.
    ids_by_key = {item_id.casefold(): item_id for item_id in known_ids}
    for path, kind in _find_work_item_paths(files, diagnostics).items():
        if item := parse_partial_work_item(path, files[path].data, kind, diagnostics):
            items.append(item)
        else:
            # Register the id of an unparsable item, so that references to it are not reported as well.
            with collect_diagnostics(path, []):
                item_id = derive_work_item_id(path)
                ids_by_key[item_id.casefold()] = item_id

    items_by_key: dict[str, WorkItem] = {}
    items_by_directory: dict[str, WorkItem] = {}
    for item in items:
        if (first := items_by_key.setdefault(item.id.casefold(), item)) is not item:
            message = f"duplicate id {quote_value(item.id)}, which {first.path} has too"
            diagnostics.append(item.build_diagnostic("id", message))
        elif (first := items_by_directory.setdefault(item.path.rpartition("/")[0], item)) is not item:
            message = f"a directory may contain only one work item, and this one already has {first.path}"
            diagnostics.append(Diagnostic(item.path, 1, message))
        diagnostics.extend(find_unknown_names(item, names))
    ids_by_key |= {key: item.id for key, item in items_by_key.items()}

    resolver = _ReferenceResolver(ids_by_key, items_by_key, items_by_directory, diagnostics)
    items = [resolver.resolve_references(item) for item in items]
    diagnostics.extend(_find_cycles({item.id: item for item in items}))
    if diagnostics:
        raise InvalidFilesError(diagnostics)
    return items


def find_unknown_names(item: WorkItem, names: DefinedNames) -> Iterator[Diagnostic]:
    """Yield a diagnostic for the flow and for the target of `item` if `names` does not define it."""
    for key in ("flow", "target"):
        for _, message in names.check_name(key, getattr(item, key), ()):
            yield item.build_diagnostic(key, message)


@dataclass(frozen=True)
class _ReferenceResolver:
    """Replaces case-insensitive references with exact ids, and appends invalid references to `diagnostics`."""

    ids_by_key: Mapping[str, str]
    items_by_key: Mapping[str, WorkItem]
    items_by_directory: Mapping[str, WorkItem]
    diagnostics: list[Diagnostic]

    def resolve_references(self, item: WorkItem) -> WorkItem:
        blocker_ids = tuple(
            dict.fromkeys(self._resolve_id(item, "blocked_by", "blocker", name) for name in item.blocked_by)
        )
        parent_id = item.parent
        if parent_id and item.kind is Kind.EPIC:
            parent_id = self._resolve_spec_id(item, parent_id)
        elif parent_id:
            parent_id = self._resolve_epic_id(item, parent_id)
        if (blocker_ids, parent_id) == (item.blocked_by, item.parent):
            return item
        return replace(item, blocked_by=blocker_ids, parent=parent_id)

    def _resolve_id(self, item: WorkItem, front_matter_key: str, category: str, name: str) -> str:
        if name.casefold() not in self.ids_by_key:
            candidates = self.ids_by_key.values() if len(self.diagnostics) < _MAX_SUGGESTION_COUNT else ()
            message = format_unknown_name(category, name, candidates)
            self.diagnostics.append(item.build_diagnostic(front_matter_key, message))
        return self.ids_by_key.get(name.casefold(), name)

    def _resolve_spec_id(self, epic: WorkItem, name: str) -> str:
        spec_id = self._resolve_id(epic, "spec", "spec", name)
        if (target := self.items_by_key.get(spec_id.casefold())) and target.kind is not Kind.SPEC:
            message = f"{quote_value(spec_id)} is not a spec; it is the id of {target.path}"
            self.diagnostics.append(epic.build_diagnostic("spec", message))
        return spec_id

    def _resolve_epic_id(self, task: WorkItem, directory_name: str) -> str | None:
        if epic := self.items_by_directory.get(get_epic_directory(task.path)):
            return epic.id
        # The directory has no parsed epic. Its name may still be a known id, unless an unrelated item has that id.
        key = directory_name.casefold()
        return None if key in self.items_by_key else self.ids_by_key.get(key)


def _find_work_item_paths(files: FileMapping, diagnostics: list[Diagnostic]) -> dict[str, Kind]:
    """Return the kind of each work item path, and append symlinks and misplaced items to `diagnostics`."""
    kinds_by_path = {}
    for path in sorted(files):
        components = path.lower().split("/")
        if components[0] != SLOPKIT_DIRECTORY or components[1:2] in (["agents"], ["flows"], ["skills"]):
            continue
        with collect_diagnostics(path, diagnostics):
            if len(components) == 1 or components[1] in ("specs", "plans"):
                get_regular_file_data(files[path])  # Rejects a symlink, which could hide a directory of work items.
            if kind := get_work_item_kind(path):
                kinds_by_path[path] = kind
            elif kind := KINDS_BY_FILE_NAME.get(components[-1]):
                raise ParseError(1, f"this would be ignored here; move it to {WORK_ITEM_PATH_TEMPLATES[kind]}")
    if len(kinds_by_path) > MAX_WORK_ITEM_COUNT:
        message = f"there are more than {MAX_WORK_ITEM_COUNT:,} work items"
        raise InvalidFilesError([Diagnostic(SLOPKIT_DIRECTORY, 1, message)])
    return kinds_by_path


def _find_cycles(items_by_id: Mapping[str, WorkItem]) -> Iterator[Diagnostic]:
    """Yield a diagnostic for every `blocked_by` cycle, by iterative depth-first search.

    `graphlib` stops at the first cycle, and a recursive search would overflow the stack on a long chain.
    """
    finished_ids: set[str] = set()
    for start_id in items_by_id:
        stack = [start_id]
        depths_by_id = {start_id: 0}
        blocker_iterators = [iter(items_by_id[start_id].blocked_by)]
        while stack and start_id not in finished_ids:
            blocker_id = next(blocker_iterators[-1], None)
            if blocker_id is None:
                blocker_iterators.pop()
                finished_ids.add(stack.pop())
            elif blocker_id in finished_ids or blocker_id not in items_by_id:
                continue
            elif blocker_id in depths_by_id:
                message = _format_cycle(stack, depths_by_id[blocker_id])
                yield items_by_id[stack[-1]].build_diagnostic("blocked_by", message)
            else:
                depths_by_id[blocker_id] = len(stack)
                stack.append(blocker_id)
                blocker_iterators.append(iter(items_by_id[blocker_id].blocked_by))


def _format_cycle(stack: list[str], start_index: int) -> str:
    """Format the cycle `stack[start_index:]`, beginning and ending with its last id."""
    end_index = start_index + _MAX_DISPLAYED_CYCLE_LENGTH
    suffix = ["…", stack[-1]] if len(stack) > end_index else []
    return f"a cycle: {' → '.join([stack[-1], *stack[start_index:end_index], *suffix])}"
