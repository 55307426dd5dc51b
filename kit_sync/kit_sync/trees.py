"""Value types for the `.slopkit/` files on the default branch, and for the changes that other branches make."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlencode

from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.git import GitFile
from kit_core.text.markers import Marker

NOTES_FILE_NAME = "notes.md"
ITEM_TRAILER_PREFIX = "Kit-Item: "


@dataclass(frozen=True)
class BranchTip:
    """A branch's head `sha`, and its changes under `.slopkit/` since `base`, its merge base with the default branch."""

    sha: str
    base: str
    changes: Mapping[str, GitFile | None]  # None for a deleted file.
    has_changes_outside_slopkit: bool
    trailer_options: Marker = field(default_factory=dict)  # See `append_item_trailer`.


@dataclass(frozen=True)
class BranchTrees:
    """The default branch's head `sha` and its `.slopkit/` `files`, with the tips of other `branches`."""

    default_branch: str
    sha: str
    files: Mapping[str, GitFile]
    branches: Mapping[str, BranchTip]

    def get_merged_files(self, branch: str) -> dict[str, GitFile]:
        """Return the default branch's files with the changes of `branch` applied."""
        changes = self.branches[branch].changes if branch in self.branches else {}
        return {path: file for path, file in {**self.files, **changes}.items() if file}


def is_notes_path(path: str) -> bool:
    return path.startswith(f"{SLOPKIT_DIRECTORY}/") and path.endswith(f"/{NOTES_FILE_NAME}")


def get_notes_path(item_path: str) -> str:
    return f"{item_path.rpartition('/')[0]}/{NOTES_FILE_NAME}"


def append_item_trailer(subject: str, options: Marker) -> str:
    """Return a commit message whose trailer has the `options` for the branch's merge request.

    The push can trigger another sync, which then opens the merge request with the same options.
    """
    return f"{subject}\n\n{ITEM_TRAILER_PREFIX}{urlencode(options)}"
