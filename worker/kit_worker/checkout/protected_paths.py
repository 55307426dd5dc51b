"""Reads from a repository which paths agents may not change: CI includes, symlink targets and instruction imports."""

import posixpath
from collections.abc import Mapping
from fnmatch import fnmatchcase

from kit_core.domain.config import Config
from kit_core.git import Repository
from kit_core.git.history import TreeEntry
from kit_core.git.values import SUBMODULE_MODE, SYMLINK_MODE
from kit_core.policy.commits import ProtectedPaths, get_local_ci_path, list_ci_includes
from kit_core.policy.instructions import find_instruction_files, parse_imports
from kit_core.policy.symlinks import Symlinks
from kit_worker.sandbox.interface import CHECKOUT_DIRECTORY

_MAX_CI_FILE_COUNT = 150  # GitLab's limit on includes


async def load_protected_paths(
    repo: Repository, config: Config, ci_path: str | None, *, default_sha: str, start_sha: str
) -> ProtectedPaths:
    """Build the protected paths of the branch at `start_sha`. `ci_path` is GitLab's `ci_config_path` setting."""
    default_entries = await repo.list_tree_entries(default_sha)
    ci_paths = await _find_ci_paths(repo, default_entries, get_local_ci_path(ci_path))
    protected_paths = ProtectedPaths(config, ci_paths, default_entries)
    # The checkout has the branch's symlinks and imports, and the default branch will have both sets after the merge.
    trees = [default_entries]
    if start_sha != default_sha:
        trees.append(await repo.list_tree_entries(start_sha))
    for entries in trees:
        symlinks = await read_symlinks(repo, entries)
        protected_paths.follow_symlinks(symlinks)
        if protected_paths.covers_instructions:
            for path in await _find_imported_paths(repo, entries, symlinks):
                protected_paths.add_file(path)
    return protected_paths


async def read_symlinks(repo: Repository, entries: Mapping[str, TreeEntry]) -> Symlinks:
    """Read the target of each symlink among the tree `entries`."""
    oids = {path: entry.oid for path, entry in entries.items() if entry.mode == SYMLINK_MODE}
    blobs = await repo.read_objects(oids.values())
    return Symlinks({path: blobs[oid].decode(errors="replace") for path, oid in oids.items()}, CHECKOUT_DIRECTORY)


async def _find_ci_paths(repo: Repository, entries: Mapping[str, TreeEntry], root_path: str) -> list[str]:
    """Return `root_path` and the paths or globs that this CI file includes transitively, even if they do not exist."""
    ci_paths = [root_path]
    pending_paths = [root_path] if root_path in entries else []
    visited_paths: set[str] = set()
    while pending_paths and len(visited_paths) < _MAX_CI_FILE_COUNT:
        visited_paths.update(pending_paths)
        oids = [entries[path].oid for path in pending_paths if entries[path].mode != SUBMODULE_MODE]
        blobs = await repo.read_objects(oids)
        includes = [path for content in blobs.values() for path in list_ci_includes(content)]
        ci_paths += includes
        glob_matches = {path for glob in includes if "*" in glob for path in entries if fnmatchcase(path, glob)}
        pending_paths = [path for path in {*includes, *glob_matches} - visited_paths if path in entries]
    return ci_paths


async def _find_imported_paths(repo: Repository, entries: Mapping[str, TreeEntry], symlinks: Symlinks) -> set[str]:
    """Return the paths that the instruction files in `entries` import transitively, and the symlinks to them."""
    imported_paths: set[str] = set()
    visited_paths: set[str] = set()
    pending_paths = find_instruction_files(entries, symlinks)
    while pending_paths:
        visited_paths |= pending_paths
        real_paths = {path: symlinks.resolve_path(path).path or "" for path in pending_paths}
        files = {path: entries[real_path] for path, real_path in real_paths.items() if real_path in entries}
        oids = {path: entry.oid for path, entry in files.items() if entry.mode != SUBMODULE_MODE}
        blobs = await repo.read_objects(oids.values())
        # A program may resolve a relative import from a symlink's directory or from its target's, so both count.
        candidate_paths = {
            posixpath.join(posixpath.dirname(importer_path), import_path)
            for path, oid in oids.items()
            for import_path in parse_imports(blobs[oid].decode(errors="replace"))
            for importer_path in (path, real_paths[path])
        }
        resolved_paths = {
            path
            for resolution in map(symlinks.resolve_path, candidate_paths)
            for path in (*resolution.links, resolution.path)
            if path
        }
        imported_paths |= resolved_paths
        pending_paths = resolved_paths - visited_paths
    return imported_paths
