"""Which breakages get a triage and a fix, and the bound on a fix's changes."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from kit_core.domain.config import Healing
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.git import Change
from kit_core.policy.healing import (
    HEALING_TASK_DIRECTORY,
    Breakage,
    HealingState,
    build_bound_marker,
    find_bound_violation,
    get_fix_refusal,
    get_triage_refusal,
    parse_triage,
)

NOW = datetime(2025, 6, 2, 12, tzinfo=UTC)
TASK_DIRECTORY = f"{HEALING_TASK_DIRECTORY}/heal-1"
MARKER = {"item": "heal-1", **build_bound_marker(["a.py", "b.py", "é c.py"])}


def build_change(path, line_count=1, old_path=None, is_binary=False) -> Change:
    return Change(path, old_path, "renamed" if old_path else "modified", line_count, line_count, is_binary)


def build_outside_paths_reason(path: str) -> Reason:
    return Reason(ReasonCode.FIX_OUTSIDE_PATHS, allowed_paths="`a.py`, `b.py`, `é c.py`", paths=f"`{path}`")


def build_answer(json_block: str) -> str:
    """Return a triage answer that quotes a valid block before its final `json_block`."""
    quoted_block = '{"kind": "type-fix", "files": ["x"]}'
    return f"The file has:\r\n```json\r\n{quoted_block}\r\n```\r\n\r\n```json\r\n{json_block}\r\n```"


def build_fix(state: str, age_hours: int) -> SimpleNamespace:
    return SimpleNamespace(state=state, updated_at=NOW - timedelta(hours=age_hours), reference="!1")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([build_change("a.py", 2), build_change("é c.py", 3), build_change(f"{TASK_DIRECTORY}/TASK.md", 99)], None),
        ([build_change("a.py", 6)], Reason(ReasonCode.FIX_LINE_LIMIT, line_count=12, limit=10)),
        (list(map(build_change, ["a.py", "b.py", "é c.py"])), Reason(ReasonCode.FIX_FILE_LIMIT, file_count=3, limit=2)),
        ([build_change("a.py", old_path="other.py")], build_outside_paths_reason("other.py")),
        (
            [build_change(f"{TASK_DIRECTORY}/notes.md", old_path="other.py")],
            build_outside_paths_reason(f"{TASK_DIRECTORY}/notes.md`, `other.py"),
        ),
        ([build_change(f"{TASK_DIRECTORY}/code.py")], build_outside_paths_reason(f"{TASK_DIRECTORY}/code.py")),
        ([build_change("a.py", 0, is_binary=True)], Reason(ReasonCode.FIX_BINARY, paths="`a.py`")),
    ],
)
def test_only_a_fix_is_bound_by_files_and_lines(changes, expected):
    limits = Healing(max_files=2, max_lines=10)
    assert find_bound_violation(MARKER, changes, limits) == expected
    assert find_bound_violation({"item": "heal-1"}, changes, limits) is None


@pytest.mark.parametrize(
    ("json_block", "expected"),
    [
        ('{"kind": " Lint-Fix", "files": ["./a.py", "a.py"]}', None),
        ('{"kind": "build", "files": ["a.py"]}', Reason(ReasonCode.TRIAGE_KIND_NOT_ALLOWED, kind="`build`")),
        ('{"kind": "lint-fix"}', Reason(ReasonCode.TRIAGE_WITHOUT_FILES)),
        ('{"kind": "lint-fix", "files": ["a", "b"]}', Reason(ReasonCode.TRIAGE_FILE_LIMIT, file_count=2, limit=1)),
    ],
)
def test_fix_requires_an_allowed_kind_and_file_count(json_block, expected):
    assert get_fix_refusal(parse_triage(build_answer(json_block)), Healing(max_files=1)) == expected


@pytest.mark.parametrize("json_block", ['{"kind": "lint-fix", "files": ["../a"]}', '{"kind": '])
def test_invalid_final_block_is_no_triage(json_block):
    assert parse_triage(build_answer(json_block)) is None


@pytest.mark.parametrize(
    ("fix", "has_fix_failed", "state_fields", "expected"),
    [
        (None, False, {}, None),
        (build_fix("merged", 99), True, {}, ReasonCode.FIX_FAILED),
        (build_fix("merged", 1), False, {"failed_checks": ["lint"]}, None),
        (build_fix("closed", 23), False, {"failed_checks": ["lint"]}, ReasonCode.FIX_REJECTED),
        (build_fix("closed", 24), False, {"failed_checks": ["lint"]}, None),
        (build_fix("closed", 1), False, {"failed_checks": ["types"]}, None),
        (None, False, {"triage_times": [NOW] * 3}, ReasonCode.TRIAGE_LIMIT),
        (None, False, {"triage_times": [NOW - timedelta(days=1), NOW, NOW]}, None),
    ],
)
def test_repeated_breakage_is_escalated_without_a_triage(fix, has_fix_failed, state_fields, expected):
    state, breakage = HealingState(**state_fields), Breakage("head", {"lint": ""})
    refusal = get_triage_refusal(state, breakage, fix, NOW, has_fix_failed=has_fix_failed)
    assert (refusal and refusal.code) is expected
