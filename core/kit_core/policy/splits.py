"""Validates the changes that a split makes to a project's work items."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kit_core.domain.status import Kind
from kit_core.domain.work_item import WorkItem
from kit_core.text.markdown_sections import parse_acceptance_criteria

CHILD_KINDS = frozendict({Kind.SPEC: Kind.EPIC, Kind.EPIC: Kind.TASK})


@dataclass(frozen=True, slots=True)
class SplitEdit:
    path: str
    item: WorkItem | None  # None for a deleted file, or one that is not a work item
    is_deleted: bool


def validate_split(
    edits: Sequence[SplitEdit],
    parent_kind: Kind,
    parent_id: str,
    parent_path: str,
    child_paths: Collection[str],
    existing_items: Mapping[str, tuple[str, str]],
    max_new_count: int,
) -> list[str]:
    """Return a diagnostic for the agent for each of `edits` that is not allowed.

    `child_paths` are the parent's existing children. `existing_items` maps each case-folded id to its path and state.
    """
    child_kind, diagnostics = CHILD_KINDS[parent_kind], []
    merged_paths = {path for path, state in existing_items.values() if state == "merged"}
    task_directory = f"{parent_path.rpartition('/')[0]}/tasks/"
    for edit in edits:
        item, is_child = edit.item, edit.path in child_paths
        if edit.path in merged_paths and child_kind is Kind.TASK and is_child:
            problem = "this task is merged. Leave it, and add a task for what must change."
        elif edit.is_deleted and is_child:
            continue
        elif item is None or item.kind is not child_kind:
            problem = f"this split may change only the files of its own {child_kind}s."
        elif child_kind is Kind.EPIC and (item.parent or "").casefold() != parent_id.casefold():
            problem = f'its front matter must say "spec: {parent_id}".'
        elif child_kind is Kind.TASK and not edit.path.startswith(task_directory):
            problem = f"a task of this epic belongs under {task_directory}."
        elif (existing := existing_items.get(item.id.casefold())) and existing[0] != edit.path:
            problem = f'the id "{item.id}" is taken by {existing[0]}. Choose another name.'
        elif existing and not is_child:
            problem = f"this {child_kind} belongs to another {parent_kind}. Choose another name."
        elif child_kind is Kind.TASK and not parse_acceptance_criteria(item.body):
            problem = 'a task needs a list under the heading "Acceptance criteria".'
        else:
            continue
        diagnostics.append(f"{edit.path}: {problem}")
    new_count = sum(edit.item is not None and edit.path not in child_paths for edit in edits)
    if new_count > max_new_count:
        diagnostics.append(
            f"This would open {new_count} {child_kind}s, and one split may open {max_new_count}. "
            "Make fewer, larger ones."
        )
    if not new_count and not child_paths:
        diagnostics.append(f"No {child_kind} is committed.")
    return diagnostics
