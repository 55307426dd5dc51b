"""Decides which commands of `test` a change may skip. A command runs unless it is declared to be independent."""

from collections.abc import Collection, Mapping, Sequence

from kit_core.domain.config import Config
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.values import normalize_directory
from kit_core.domain.work_item import get_work_item_kind


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` equals `directory` or is below it. "." and "" denote the repository root."""
    return directory in (".", "", path) or path.startswith(f"{directory}/")


def is_planning_file(path: str) -> bool:
    """Return whether `path` is a work item or a `notes.md` under `.slopkit/`."""
    return get_work_item_kind(path) is not None or (
        path.startswith(f"{SLOPKIT_DIRECTORY}/") and path.endswith("/notes.md")
    )


def can_reach_planning_files(config: Config, symlink_targets: Mapping[str, str]) -> bool:
    """Return whether a command, variable or symlink refers to `.slopkit/`, so that a test may depend on its files."""
    settings = config.model_dump_json(include={"test", "test_dependencies", "setup", "services", "env"})
    return any(SLOPKIT_DIRECTORY in text for text in (settings, *symlink_targets, *symlink_targets.values()))


def find_unaffected_directories(
    directories: Collection[str],
    dependencies: Mapping[str, Sequence[str]],
    changed_paths: Collection[str],
    existing_paths: Collection[str],
) -> list[str]:
    """Return those of the test `directories` that, by `dependencies`, depend on none of `changed_paths`.

    `existing_paths` are the files of the commit. A dependency that matches none of them may be misspelled, so its
    declaration is ignored.
    """
    declared_inputs = _normalize_dependencies(dependencies, existing_paths)
    known_paths = set(directories).union(*declared_inputs.values()) - {"."}
    if not all(_is_within_any(changed_path, known_paths) for changed_path in changed_paths):
        return []  # a file outside every known directory, such as a lock file in the root, can affect any test

    def is_affected(directory: str) -> bool:
        inputs = _find_transitive_inputs(directory, directories, declared_inputs)
        return inputs is None or any(_is_within_any(changed_path, inputs) for changed_path in changed_paths)

    return [directory for directory in directories if not is_affected(directory)]


def _is_within_any(path: str, directories: Collection[str]) -> bool:
    return any(is_within(path, directory) for directory in directories)


def _normalize_dependencies(
    dependencies: Mapping[str, Sequence[str]], existing_paths: Collection[str]
) -> dict[str, set[str]]:
    """Normalize the paths of `dependencies`, and omit each entry with a path that matches no `existing_paths`."""
    normalized: dict[str, set[str]] = {}
    for directory, paths in dependencies.items():
        normalized.setdefault(normalize_directory(directory), set()).update(map(normalize_directory, paths))
    return {
        directory: paths
        for directory, paths in normalized.items()
        if all(any(is_within(file, path) for file in existing_paths) for path in paths)
    }


def _find_transitive_inputs(
    directory: str, test_directories: Collection[str], declared_inputs: Mapping[str, set[str]]
) -> set[str] | None:
    """Return the paths on which the tests in `directory` depend, directly or through other `test_directories`.

    Returns None if one of those directories has no entry in `declared_inputs`, since it may then depend on any path.
    """
    inputs = {directory}
    reached_directories = [directory]
    for current_directory in reached_directories:  # breadth-first: the list grows during the iteration
        if current_directory not in declared_inputs:
            return None
        paths = declared_inputs[current_directory]
        inputs |= paths
        reached_directories += [
            candidate
            for candidate in test_directories
            if candidate not in reached_directories
            and any(is_within(candidate, path) or (candidate != "." and is_within(path, candidate)) for path in paths)
        ]
    return inputs
