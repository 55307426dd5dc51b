"""Value types that a repository returns, and validation of the names that are passed to git."""

import re
from dataclasses import dataclass
from typing import Literal

from kit_core.errors import KitError

AUTHOR_NAME = "Kit Agency"
AUTHOR_EMAIL = "kit@kit-agency.invalid"

EXECUTABLE_MODE = "100755"
REGULAR_FILE_MODE = "100644"
SUBMODULE_MODE = "160000"
SYMLINK_MODE = "120000"

type ChangeStatus = Literal["added", "modified", "deleted", "renamed"]


@dataclass(frozen=True, slots=True)
class GitFile:
    mode: str  # one of the `*_MODE` constants
    data: bytes  # a symlink's target; empty for a submodule


@dataclass(frozen=True, slots=True)
class Change:
    """The difference in one file between two trees."""

    path: str
    old_path: str | None  # only for a rename
    status: ChangeStatus
    added: int  # `added` and `removed` are line counts, and 0 for a binary file
    removed: int
    binary: bool = False


@dataclass(frozen=True, slots=True)
class Commit:
    sha: str
    author: str
    subject: str
    parents: tuple[str, ...] = ()
    message: str = ""
    email: str = ""


@dataclass(frozen=True, slots=True)
class MergeResult:
    sha: str | None  # None if there are conflicts
    conflicts: list[str]


_OBJECT_ID = re.compile(r"[0-9a-f]{40}")
_INVALID_BRANCH_SYNTAX = re.compile(
    r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|^[-/]|[./]$|(?:^|/)\.|\.lock(?:/|$)|^(?:HEAD)?$"
)


def format_branch_ref(branch: str) -> str:
    """Return the full ref name of `branch`. Raises KitError if git could parse it as an option, pattern or refspec."""
    if _INVALID_BRANCH_SYNTAX.search(branch):
        raise KitError(f"{branch!r} is not a valid branch name.")
    return f"refs/heads/{branch}"


def validate_revision(name: str) -> str:
    """Return `name`. Raises KitError if git could parse it as an option, an exclusion or several revisions."""
    if not re.fullmatch(r"[^-^\s\0][^\s\0]*", name):
        raise KitError(f"{name!r} does not name a commit.")
    return name


def is_object_id(name: str) -> bool:
    """Return whether `name` is a full SHA-1 object ID."""
    return _OBJECT_ID.fullmatch(name) is not None


def validate_object_id(sha: str) -> str:
    """Return `sha`. Raises KitError unless it is a full object ID."""
    if not is_object_id(sha):
        raise KitError(f"{sha!r} is not a full commit SHA of 40 hexadecimal digits.")
    return sha


def validate_tree_path(path: str) -> str:
    """Return `path`. Raises KitError unless it is relative, normalized and outside `.git`."""
    if "\0" in path or any(part.lower() in ("", ".", "..", ".git") for part in path.split("/")):
        raise KitError(f"{path!r} is not a path inside a repository.")
    return path
