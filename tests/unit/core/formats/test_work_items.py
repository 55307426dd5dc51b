"""Parsing and validation of spec, epic and task files."""

import subprocess
from dataclasses import replace

import pytest

from kit_core.domain.status import Kind
from kit_core.domain.work_item import get_work_item_kind
from kit_core.formats import work_item
from kit_core.formats.loader import load_task_file, load_work_items
from kit_core.text.markdown_sections import parse_acceptance_criteria
from tests.support.project_files import (
    SYMLINK_FILE,
    TEXT_FILE_VARIANTS,
    assert_file_rejected,
    build_project_files,
    collect_diagnostics,
)
from tests.support.sample_files import SAMPLE_TASK_SOURCE, build_task_source

TASK_PATH = "plans/tasks/a/TASK.md"


def parse_item(text, path=TASK_PATH):
    return work_item.parse_work_item(f".slopkit/{path}", text.encode())


def test_task_fields_are_parsed():
    item = parse_item(SAMPLE_TASK_SOURCE)
    assert item.kind is Kind.TASK
    assert item.id == "a"
    assert item.title == "Gérer les crédits"
    assert item.risk == "low"
    assert item.blocked_by == ("b", "007")
    assert parse_acceptance_criteria(item.body) == ("It works.",)
    assert item.body == "Some text.\n\n## Acceptance criteria\n\n- It works."


@pytest.mark.parametrize("transform", TEXT_FILE_VARIANTS.values(), ids=TEXT_FILE_VARIANTS)
def test_encoding_and_line_endings_do_not_affect_the_item(transform):
    assert parse_item(transform(SAMPLE_TASK_SOURCE)) == parse_item(SAMPLE_TASK_SOURCE)


@pytest.mark.parametrize(
    ("text", "title", "body"),
    [
        ("---\ntitle: One\n---\n# Two\nx", "One", "# Two\nx"),
        ("---\nname: One\n---\n# One\nx", "One", "x"),
        ("---\nTitle: no\n---\n\n    code", "no", "    code"),
        ("---\ntitle:\n---\n## One ##\nx", "One", "x"),
        ("---\n---\nOne\n===\nx", "One", "x"),
        ("#\xa0One\xa0two \nx", "One two", "x"),
        ("# Port to C#\nx\n\n---\n\ny", "Port to C#", "x\n\n---\n\ny"),
        ("```\n# comment\n```\n# One\nx", "One", "```\n# comment\n```\n# One\nx"),
    ],
)
def test_title_is_split_from_the_body(text, title, body):
    item = parse_item(text)
    assert item.title == title
    assert item.body == body


@pytest.mark.parametrize(
    ("front_matter", "blockers"),
    [
        ("blocked_by: b", ("b",)),
        ("blocked_by: 12", ("12",)),
        ("Blocked-By: b, c", ("b", "c")),
        ("blockedBy:\n  - 1.10\n  - b\n  - b\n  -", ("1.10", "b")),
        ("BLOCKED_BY: []", ()),
        ("blocked_by:", ()),
        ("blocked_by: ''", ()),
    ],
)
def test_blocker_syntax_variants_are_accepted(front_matter, blockers):
    assert parse_item(build_task_source(front_matter)).blocked_by == blockers


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("## Acceptance Criteria:\n1. a\n2. b\n   c\n## Notes\n- d", ("a", "b c")),
        ("## Acceptance criteria\n- [ ] a\n  - [x] b\n\n### More\n* c\n# End\n- d", ("a b", "c")),
        ("**Acceptance criteria:**\n- a\n\nOut of scope:\n- b", ("a",)),
        ("Acceptance criteria\n---\nAll of:\n\n- `a`", ("`a`",)),
        ("```\n## Acceptance criteria\n- a\n```", ()),
        ("> ## Acceptance criteria\n> - a", ()),
        ("The acceptance criteria come later.\n- a", ()),
    ],
)
def test_acceptance_criteria_are_extracted(markdown, expected):
    assert parse_acceptance_criteria(markdown) == expected


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        (".slopkit/specs/a/SPEC.md", Kind.SPEC),
        (".slopkit/plans/epics/a/epic.MD", Kind.EPIC),
        (".slopkit/plans/2027/q1/Tasks/a/Task.md", Kind.TASK),
        (".slopkit/plans/tasks/a/notes.md", None),
        (".slopkit/plans/../../tasks/a/TASK.md", None),
        ("lib/.slopkit/specs/a/SPEC.md", None),
    ],
)
def test_kind_is_derived_from_the_path(path, kind):
    assert get_work_item_kind(path) is kind


@pytest.mark.parametrize(
    ("path", "expected"),
    [("in/fix-login.md", "fix-login"), ("Fix the café!.md", "fix-the-café"), ("x/TASK.md", "x"), ("TASK.md", "title")],
)
def test_id_is_derived_for_a_file_outside_slopkit(path, expected):
    assert load_task_file(path, build_task_source().encode()).id == expected


@pytest.mark.parametrize("title", ["Fix: #12 'now'", "null", "- [x]", "é ---"])
def test_rendered_item_round_trips(title):
    source = build_task_source("spec: s\nid: 010\nblocked_by: no\nmodel: a/b")
    item = replace(parse_item(source, "plans/epics/e/EPIC.md"), title=title)
    assert parse_item(work_item.render_work_item(item), "plans/epics/e/EPIC.md") == item


@pytest.mark.parametrize("name", ["crédit", "v1.2_x", "12", "支払い", "भुगतान"])
def test_accepted_id_is_a_valid_branch_name(name):
    item = parse_item(build_task_source(), f"plans/tasks/{name}/TASK.md")
    assert item.id == name
    subprocess.run(["git", "check-ref-format", f"refs/heads/kit/{item.id}"], check=True)


@pytest.mark.parametrize(
    "name", ["../x", "/x", "a/b", "a\\b", "..", "a..b", ".a", "a.", "a.lock", "-f", "a b", "x" * 101]
)
def test_unsafe_id_is_rejected(name):
    assert_file_rejected(TASK_PATH, build_task_source(f"id: '{name}'"), 2, "cannot be an id")


@pytest.mark.parametrize(
    ("path", "content", "line", "expected_message"),
    [
        (TASK_PATH, "Just text.", 1, "no title"),
        (TASK_PATH, "## Acceptance criteria\n- a", 1, "no title"),
        (TASK_PATH, "\n# Title\n\n", 2, "body is empty"),
        (TASK_PATH, f"# {'x' * 241}\nb", 1, "over 240"),
        (TASK_PATH, "\n\n" + build_task_source("risk: low\nblockd_by: a"), 5, 'did you mean "blocked_by"?'),
        (TASK_PATH, build_task_source("risk: severe"), 2, "'low', 'medium' or 'high'"),
        (TASK_PATH, build_task_source("flow: devlop"), 2, 'unknown flow "devlop"; did you mean "develop"?'),
        (TASK_PATH, build_task_source("target: cursor"), 2, 'unknown target "cursor"'),
        (TASK_PATH, build_task_source("blocked_by: nope"), 2, 'unknown blocker "nope"'),
        (TASK_PATH, build_task_source("blocked_by: a"), 2, "a cycle: a → a"),
        (TASK_PATH, build_task_source("title: a\nname: b"), 3, "keep one"),
        (TASK_PATH, build_task_source("title: a\nTitle: b"), 3, "given twice"),
        (TASK_PATH, build_task_source("title: Fix: login"), 2, "put quotes around"),
        (TASK_PATH, build_task_source("title: Réparer #12 now"), 2, "put the value in quotes"),
        (TASK_PATH, build_task_source("blocked_by: #12"), 2, "put the value in quotes"),
        (TASK_PATH, build_task_source("title:x"), 2, "a space after the colon"),
        (TASK_PATH, build_task_source("spec: s"), 2, "only an epic"),
        (TASK_PATH, "title: a\nblocked_by: b\n---\nBody", 1, "very top"),
        (TASK_PATH, "# A\n\n---\nblocked_by: b\n---\nBody", 4, "very top"),
        (TASK_PATH, "---\ntitle: a\n\nBody", 1, "no closing ---"),
        (TASK_PATH, "# A\n\ncafé".encode("cp1252"), 3, "save it as UTF-8"),
        ("plans/epics/e/EPIC.md", build_task_source("spec: nope"), 2, 'unknown spec "nope"'),
        ("plans/epics/e/EPIC.md", build_task_source("spec: e"), 2, "is not a spec"),
        ("plans/tasks/my task/TASK.md", build_task_source(), 1, 'add "id:"'),
        ("tasks/a/TASK.md", build_task_source(), 1, "move it to"),
        ("specs/SPEC.md", build_task_source(), 1, "move it to"),
        *((path, SYMLINK_FILE, 1, "symlinks") for path in (TASK_PATH, "plans", "specs/a", "plans/tasks/a/notes.md")),
    ],
)
def test_invalid_item_is_reported_at_its_line(path, content, line, expected_message):
    assert_file_rejected(path, content, line, expected_message)


def test_parents_and_blockers_resolve_to_ids():
    contents = {
        "specs/s/SPEC.md": build_task_source(),
        "plans/epics/directory/EPIC.md": build_task_source("id: epic\nspec: S"),
        "plans/epics/directory/tasks/cre\u0301dit/TASK.md": build_task_source(),
        "plans/epics/no-epic/tasks/b/TASK.md": build_task_source("blocked_by: [CRÉDIT, open-elsewhere]"),
    }
    items = load_work_items(build_project_files(contents), known_ids={"open-elsewhere"})
    assert {item.id: (item.parent, item.blocked_by) for item in items} == {
        "s": (None, ()),
        "epic": ("s", ()),
        "crédit": ("epic", ()),
        "b": (None, ("crédit", "open-elsewhere")),
    }


def test_all_errors_are_reported_without_follow_up_errors():
    diagnostics = collect_diagnostics(
        {
            "plans/tasks/a/TASK.md": build_task_source("blocked_by: b"),
            "plans/tasks/b/TASK.md": build_task_source("blocked_by: a"),
            "plans/tasks/c/TASK.md": build_task_source("blocked_by: [renamed, unreadable, d]"),
            "plans/tasks/d/TASK.md": build_task_source("blocked_by: c"),
            "plans/tasks/e/TASK.md": "---\nid: renamed\nowner: me\nblocked_by: gone\n---\n",
            "plans/tasks/unreadable/TASK.md": b"\xff",
            "specs/A/SPEC.md": build_task_source(),
        }
    )
    assert [(diagnostic.path.split("/")[-2], diagnostic.message.split(";")[0]) for diagnostic in diagnostics] == [
        ("b", "blocked_by: a cycle: b → a → b"),
        ("d", "blocked_by: a cycle: d → c → d"),
        ("e", "there is no title"),
        ("e", 'owner: unknown key "owner"'),
        ("e", 'blocked_by: unknown blocker "gone"'),
        ("e", "the body is empty"),
        ("unreadable", "this is not UTF-8"),
        ("A", 'duplicate id "A", which .slopkit/plans/tasks/a/TASK.md has too'),
    ]


def test_diagnostic_escapes_control_characters():
    [diagnostic] = collect_diagnostics({"plans/tasks/a\n\x1b[2J/TASK.md": build_task_source()})
    assert str(diagnostic).isprintable()
