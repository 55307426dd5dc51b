"""Finds the root directory and the branches of the user's local clone."""

import shutil
import subprocess
from pathlib import Path

from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.errors import KitError


def find_project_root(path: Path) -> Path:
    """Return the nearest directory at or above `path` that contains .slopkit or .git, else the directory of `path`."""
    if not path.exists():
        raise KitError(f"{path} does not exist")
    # A symlink named .slopkit stays unresolved, so that validation detects and rejects it.
    start_directory = (path if path.is_dir() and path.name != SLOPKIT_DIRECTORY else path.parent).resolve()
    for directory in (start_directory, *start_directory.parents):
        if (directory / SLOPKIT_DIRECTORY).exists() or (directory / ".git").exists():
            return directory
    return start_directory


def list_clone_branches(root: Path) -> set[str]:
    """Return the local and remote-tracking branch names, without the remote's name. Empty if `root` is no clone."""
    if not (root / ".git").exists() or not shutil.which("git"):
        return set()
    command = ["git", "for-each-ref", "--format=%(refname)", "refs/heads", "refs/remotes"]
    result = subprocess.run(command, cwd=root, capture_output=True, encoding="utf-8", errors="replace")
    return {_parse_branch_name(ref) for ref in result.stdout.split()}


def _parse_branch_name(ref: str) -> str:
    """Return NAME from `refs/heads/NAME` or `refs/remotes/REMOTE/NAME`."""
    prefix_segment_count = 3 if ref.startswith("refs/remotes/") else 2
    return ref.split("/", prefix_segment_count)[-1]
