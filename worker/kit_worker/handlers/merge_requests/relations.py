"""Finds a work item's relations: the blockers that it waits for, and the spec that it was split from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from kit_core.domain.status import Kind
from kit_core.domain.work_item import WorkItem
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.formats.work_item import parse_work_item
from kit_sync.loader import load_work_item_index
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.work_items import build_sync_context


@dataclass(frozen=True, slots=True)
class WorkItemRelations:
    spec_id: str | None = None
    has_blockers: bool = False  # merged or not
    open_blockers: Sequence[str] = ()
    closed_blockers: Sequence[str] = ()  # closed without merging
    known_work_item_ids: frozenset[str] = frozenset()


async def load_relations(
    context: JobContext, item: WorkItem | None, *, should_check_blockers: bool
) -> WorkItemRelations:
    """Return the relations of `item`. A task also has its epic's blockers. GitLab is read only if the turn needs it."""
    if item is None:
        return WorkItemRelations()
    epic = await _read_parent_epic(context, item)
    spec_id = {Kind.SPEC: item.id, Kind.EPIC: item.parent}.get(item.kind, epic.parent if epic else None)
    blocker_ids = (*item.blocked_by, *(epic.blocked_by if epic else ())) if should_check_blockers else ()
    if not blocker_ids and context.job.role != "scaffolder":
        return WorkItemRelations(spec_id)
    index = await load_work_item_index(await build_sync_context(context))
    open_blockers, closed_blockers = [], []
    for blocker_id in blocker_ids:
        entry = index.get_entry(blocker_id)
        description = f"`{blocker_id}`" + (
            f" ({entry.merge_request.reference})" if entry and entry.merge_request else ""
        )
        if entry and entry.state == "closed":
            closed_blockers.append(description)
        elif entry is None or not index.is_done(entry):
            open_blockers.append(description)
    return WorkItemRelations(
        spec_id, bool(blocker_ids), open_blockers, closed_blockers, frozenset(entry.id for entry in index)
    )


async def _read_parent_epic(context: JobContext, item: WorkItem) -> WorkItem | None:
    if item.kind is not Kind.TASK or not item.parent:
        return None
    epic_path = f"{item.path.partition('/tasks/')[0]}/EPIC.md"
    for path, file in (await context.repo.read_files(await context.project.get_default_sha(), epic_path)).items():
        with suppress(InvalidFilesError):
            return parse_work_item(path, file.data)
    return None
