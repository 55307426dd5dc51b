"""A split may write only its own children, with unused ids and within the limit."""

import pytest

from kit_core.domain.status import Kind
from kit_core.domain.work_item import WorkItem
from kit_core.policy.splits import SplitEdit, validate_split

EPIC_PATH = ".slopkit/plans/epics/export/EPIC.md"
TASK_PATH = ".slopkit/plans/epics/export/tasks/csv/TASK.md"
OTHER_TASK_PATH = ".slopkit/plans/epics/import/tasks/csv/TASK.md"
CRITERIA = "## Acceptance criteria\n\n- Writes a file\n"


def build_task_edit(path=TASK_PATH, item_id="csv", body=CRITERIA) -> SplitEdit:
    return SplitEdit(path, WorkItem(Kind.TASK, item_id, path, "Title", body), is_deleted=False)


def build_epic_edit(parent: str | None) -> SplitEdit:
    return SplitEdit(EPIC_PATH, WorkItem(Kind.EPIC, "export", EPIC_PATH, "Title", "", parent=parent), is_deleted=False)


def validate_epic_split(edits, child_paths=(), existing_items=None, max_new_count=2) -> list[str]:
    return validate_split(edits, Kind.EPIC, "export", EPIC_PATH, child_paths, existing_items or {}, max_new_count)


def validate_spec_split(edit, child_paths=(), existing_items=None) -> list[str]:
    spec_path = ".slopkit/specs/reports/SPEC.md"
    return validate_split([edit], Kind.SPEC, "reports", spec_path, child_paths, existing_items or {}, 2)


@pytest.mark.parametrize(
    ("edits", "child_paths", "existing_items"),
    [
        ([build_task_edit()], [], {}),
        ([build_task_edit()], [TASK_PATH], {"csv": (TASK_PATH, "opened")}),
        ([SplitEdit(TASK_PATH, None, is_deleted=True)], [TASK_PATH], {"csv": (TASK_PATH, "opened")}),
        ([], [TASK_PATH], {"csv": (TASK_PATH, "merged")}),
    ],
)
def test_edit_of_an_own_task_is_accepted(edits, child_paths, existing_items):
    assert validate_epic_split(edits, child_paths, existing_items) == []


@pytest.mark.parametrize(
    ("edit", "existing_items", "expected"),
    [
        (SplitEdit("src/a.py", None, is_deleted=False), {}, "only the files of its own tasks"),
        (SplitEdit(OTHER_TASK_PATH, None, is_deleted=True), {}, "only the files of its own tasks"),
        (build_epic_edit("reports"), {}, "only the files of its own tasks"),
        (build_task_edit(OTHER_TASK_PATH), {}, "belongs under .slopkit/plans/epics/export/tasks/"),
        (build_task_edit(item_id="CSV"), {"csv": (OTHER_TASK_PATH, "opened")}, f"is taken by {OTHER_TASK_PATH}"),
        (build_task_edit(), {"csv": (TASK_PATH, "opened")}, "belongs to another epic"),
        (build_task_edit(body="Prose"), {}, "Acceptance criteria"),
    ],
)
def test_disallowed_edit_gets_one_diagnostic(edit, existing_items, expected):
    [diagnostic] = validate_epic_split([edit], ["sibling/TASK.md"], existing_items)
    assert diagnostic.startswith(f"{edit.path}: ")
    assert expected in diagnostic


@pytest.mark.parametrize("edit", [build_task_edit(), SplitEdit(TASK_PATH, None, is_deleted=True)])
def test_merged_task_is_immutable(edit):
    [diagnostic] = validate_epic_split([edit], [TASK_PATH], {"csv": (TASK_PATH, "merged")})
    assert "this task is merged" in diagnostic


def test_merged_epic_may_be_edited():
    assert validate_spec_split(build_epic_edit("reports"), [EPIC_PATH], {"export": (EPIC_PATH, "merged")}) == []


@pytest.mark.parametrize(
    ("parent", "is_valid"), [("reports", True), ("Reports", True), ("other", False), (None, False)]
)
def test_epic_must_name_its_spec(parent, is_valid):
    assert (validate_spec_split(build_epic_edit(parent)) == []) is is_valid


@pytest.mark.parametrize(("existing_count", "is_valid"), [(0, False), (1, True)])
def test_limit_counts_only_new_children(existing_count, is_valid):
    edits = [build_task_edit(TASK_PATH.replace("csv", item_id), item_id) for item_id in "abc"]
    child_paths = [edit.path for edit in edits[:existing_count]]
    assert (validate_epic_split(edits, child_paths, max_new_count=2) == []) is is_valid


def test_first_split_must_create_a_child():
    assert validate_epic_split([]) == ["No task is committed."]
