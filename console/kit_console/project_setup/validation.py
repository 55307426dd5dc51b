"""Validates local files for `kit validate`, with the loaders that workers use."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from kit_console.project_setup.repository import find_project_root, list_clone_branches
from kit_core.domain.diagnostics import Diagnostic
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.status import Kind
from kit_core.domain.work_item import WorkItem
from kit_core.errors import KitError
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.formats.files import MAX_FILE_BYTES, read_slopkit_directory
from kit_core.formats.loader import load_definitions, load_project_files, load_task_file

_WORK_ITEM_JSON_KEYS = (
    *("kind", "id", "path", "title", "parent", "blocked_by"),
    *("target", "model", "effort", "flow", "risk"),
)
_TASK_FILE_SUFFIXES = (".md", ".markdown", ".txt", "")


@dataclass(frozen=True)
class ValidationReport:
    work_items: Sequence[WorkItem] = ()
    diagnostics: Sequence[Diagnostic] = ()

    def format_json(self) -> str:
        return json.dumps(
            {
                "valid": not self.diagnostics,
                "problems": [asdict(diagnostic) for diagnostic in self.diagnostics],
                "work_items": [{key: getattr(item, key) for key in _WORK_ITEM_JSON_KEYS} for item in self.work_items],
            }
        )

    def format_text(self) -> str:
        if self.diagnostics:
            file_count = len({diagnostic.path for diagnostic in self.diagnostics})
            summary = f"{_format_count(len(self.diagnostics), 'problem')} in {_format_count(file_count, 'file')}."
            return "\n".join([*map(str, self.diagnostics), summary])
        count_by_kind = Counter(item.kind for item in self.work_items)
        summary = ", ".join(_format_count(count_by_kind[kind], kind) for kind in Kind if count_by_kind[kind])
        return f"No problems. Found {summary or 'no work items'}."


def validate_path(path: Path) -> ValidationReport:
    """Validate the project that contains `path`.

    If `path` is a file outside .slopkit/, validate only that file, as a task of the project. Raises KitError if there
    is nothing to validate.
    """
    root = find_project_root(path)
    is_standalone_file = path.is_file() and SLOPKIT_DIRECTORY not in (*path.absolute().parts, *path.resolve().parts)
    try:
        work_items = [_load_standalone_task(path, root)] if is_standalone_file else _load_project_work_items(root)
    except InvalidFilesError as error:
        return ValidationReport(diagnostics=error.diagnostics)
    return ValidationReport(work_items)


def _load_project_work_items(root: Path) -> Sequence[WorkItem]:
    if not (root / SLOPKIT_DIRECTORY).is_dir():
        raise KitError(f"there is no {SLOPKIT_DIRECTORY}/ directory in {root}; `kit init` creates one")
    _, work_items = load_project_files(read_slopkit_directory(root), list_clone_branches(root))
    return work_items


def _load_standalone_task(path: Path, root: Path) -> WorkItem:
    if path.suffix.lower() not in _TASK_FILE_SUFFIXES:
        raise KitError(f"{path} is outside {SLOPKIT_DIRECTORY}/, where only a task in Markdown can be checked")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)  # the extra byte lets the loader detect an oversized file
    except OSError as error:
        raise KitError(f"cannot read {path}: {error.strerror}") from None
    definitions = load_definitions(read_slopkit_directory(root)) if (root / SLOPKIT_DIRECTORY).is_dir() else None
    return load_task_file(path.as_posix(), content, definitions)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
