"""Synchronizes the work items in `.slopkit/` with GitLab.

Files to GitLab: `loader` reads git and GitLab into an `index`, `plan` derives the writes, and `apply` sends them.
GitLab to files: `comment_export` commits comments in the format that `notes` defines.
`create` adds one work item, and `local` implements the commands that run in a user's clone.
"""

from kit_sync.apply import SyncReport, sync_branches
from kit_sync.context import SyncContext
from kit_sync.create import WorkItemConflictError, create_work_item
from kit_sync.index import IndexEntry, WorkItemIndex
from kit_sync.loader import load_work_item_index

__all__ = [
    "IndexEntry",
    "SyncContext",
    "SyncReport",
    "WorkItemConflictError",
    "WorkItemIndex",
    "create_work_item",
    "load_work_item_index",
    "sync_branches",
]
