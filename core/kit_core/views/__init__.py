"""Typed read models for the web console, the `kit` command and the `@kit` commands.

A view holds only JSON values, with times as ISO 8601 strings, and its keys are the documented `--json` keys. `types`
declares the keys. `columns` maps table columns to them, and `documents` maps the fields of stored JSON documents.

Lists have a limit and are read through an index, so the size of the history does not slow a view. Views do no access
control: the caller passes the projects that the user may read as `project_ids`, or None for every project.
"""

from kit_core.views.attention import list_attention_items
from kit_core.views.errors import RecordNotFoundError
from kit_core.views.issuables import get_issuable_view
from kit_core.views.jobs import get_job_view
from kit_core.views.overview import get_board_view, get_installation_view, get_project_view
from kit_core.views.references import ResolvedReference, resolve_reference
from kit_core.views.transcripts import get_transcript_page
from kit_core.views.work_items import get_work_item_tree_view

__all__ = [
    "RecordNotFoundError",
    "ResolvedReference",
    "get_board_view",
    "get_installation_view",
    "get_issuable_view",
    "get_job_view",
    "get_project_view",
    "get_transcript_page",
    "get_work_item_tree_view",
    "list_attention_items",
    "resolve_reference",
]
