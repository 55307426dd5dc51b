"""Selection of the test directories that a change cannot affect."""

import pytest

from kit_core.domain.config import Config
from kit_core.policy.affected_tests import can_reach_planning_files, find_unaffected_directories, is_planning_file

DIRECTORIES = ["lib", "app", "web"]
FILES = ["lib/core/a", "app/a", "web/a", "proto/a", "package.json"]
DEPENDENCIES = {"lib": ["proto"], "./app/": ["lib/core"], "web": []}


@pytest.mark.parametrize(
    ("dependencies", "changed_path", "expected"),
    [
        ({}, "lib/core/a", []),
        ({"web": []}, "lib/core/a", ["web"]),
        (DEPENDENCIES, "app/a", ["lib", "web"]),
        (DEPENDENCIES, "lib/core/a", ["web"]),
        (DEPENDENCIES, "proto/a", ["web"]),
        (DEPENDENCIES, "package.json", []),
        (DEPENDENCIES, "application/a", []),
        ({"app": ["lib"]}, "web/a", []),
        ({"app": ["misspelled"]}, "lib/core/a", []),
        ({"app": ["lib"], "lib": ["app"]}, "web/a", ["lib", "app"]),
        ({"app": ["."], "lib": [], "web": []}, "web/a", ["lib"]),
    ],
)
def test_only_declared_independent_directories_are_skipped(dependencies, changed_path, expected):
    assert find_unaffected_directories(DIRECTORIES, dependencies, [changed_path], FILES) == expected


def test_root_test_directory_does_not_make_root_files_independent():
    assert find_unaffected_directories([".", "web"], {"web": []}, ["package.json"], FILES) == []


def test_only_work_items_and_notes_are_planning_files():
    planning_paths = [".slopkit/plans/tasks/a/TASK.md", ".slopkit/specs/a/SPEC.md", ".slopkit/specs/a/notes.md"]
    other_paths = [
        ".slopkit/test.sh",
        ".slopkit/config.ts",
        ".slopkit/plans/tasks/a/a.py",
        "notes.md",
        "tasks/a/TASK.md",
    ]
    assert list(filter(is_planning_file, planning_paths + other_paths)) == planning_paths


@pytest.mark.parametrize(
    ("config", "symlink_targets", "expected"),
    [
        (Config(test="make"), {"a": "b"}, False),
        (Config(test="sh .slopkit/notes.md"), {}, True),
        (Config(test={".slopkit/specs": "make"}), {}, True),
        (Config(test="make", setup="sh .slopkit/notes.md"), {}, True),
        (Config(test="make"), {"src/a.py": "../.slopkit/notes.md"}, True),
    ],
)
def test_references_to_planning_files_are_detected(config, symlink_targets, expected):
    assert can_reach_planning_files(config, symlink_targets) is expected
