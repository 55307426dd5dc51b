"""Decides whether a broken default branch gets one bounded fix, or an issue. Any uncertain case gets the issue."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, Protocol

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from kit_core.domain.config import Healing
from kit_core.domain.gitlab import MergeRequest
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.values import RepositoryPath
from kit_core.text.markdown import format_code, format_code_list

HEALING_TASK_DIRECTORY = f"{SLOPKIT_DIRECTORY}/plans/healing/tasks"
TEST_CHECK_NAME = "test in config.ts"  # the name of the project's `test` among the names of CI jobs
ALREADY_FIXED = "already-fixed"
MAX_DAILY_TRIAGE_COUNT = 3
TRIAGE_WINDOW = timedelta(days=1)
_JSON_BLOCK = re.compile(r"^```(?:json)?[ \t]*\r?\n(\s*\{(?:(?!^```).)*)^```", re.MULTILINE | re.DOTALL | re.IGNORECASE)


class FileChange(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def old_path(self) -> str | None: ...
    @property
    def added(self) -> int: ...
    @property
    def removed(self) -> int: ...
    @property
    def binary(self) -> bool: ...


class Triage(BaseModel):
    kind: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True, max_length=64)]
    title: Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)] = ""
    files: list[RepositoryPath] = Field([], max_length=1000)
    diagnosis: str = ""


class HealingState(BaseModel):
    """The stored healing state of a project. Only jobs in the healing lane write it, one at a time."""

    model_config = ConfigDict(extra="forbid")

    handled_sha: str | None = None  # the head at which the last breakage got its fix or issue
    failed_checks: list[str] = []  # of that breakage
    fix_iid: int | None = None
    triage_times: list[datetime] = []
    test_result: tuple[str, str] | None = None  # a commit and the failure of `test` on it, which is empty for a pass

    def list_recent_triages(self, now: datetime) -> list[datetime]:
        return [started_at for started_at in self.triage_times if now - started_at < TRIAGE_WINDOW]


@dataclass(frozen=True, slots=True)
class Breakage:
    sha: str
    logs: dict[str, str]  # by the name of the failed check


def parse_triage(answer: str) -> Triage | None:
    """Parse the agent's `answer`: a diagnosis and a JSON block. Return None if its last block is missing or invalid."""
    if not (blocks := list(_JSON_BLOCK.finditer(answer))):
        return None
    block = blocks[-1]
    try:
        triage = Triage.model_validate_json(block[1])
    except ValidationError:
        return None
    files = list(dict.fromkeys(path.removeprefix("./") for path in triage.files))
    diagnosis = (answer[: block.start()] + answer[block.end() :]).strip()
    return triage.model_copy(update={"files": files, "diagnosis": diagnosis})


def get_triage_refusal(
    state: HealingState, breakage: Breakage, fix: MergeRequest | None, now: datetime, *, has_fix_failed: bool
) -> Reason | None:
    """Return why `breakage` is escalated without a triage, or None. `fix` is the merge request of the last fix."""
    if fix and has_fix_failed:
        return Reason(ReasonCode.FIX_FAILED, reference=fix.reference)
    is_repeat = not breakage.logs.keys().isdisjoint(state.failed_checks)
    if fix and fix.state == "closed" and is_repeat and now - fix.updated_at < TRIAGE_WINDOW:
        return Reason(ReasonCode.FIX_REJECTED, reference=fix.reference)
    if len(state.list_recent_triages(now)) >= MAX_DAILY_TRIAGE_COUNT:
        return Reason(ReasonCode.TRIAGE_LIMIT, limit=MAX_DAILY_TRIAGE_COUNT)
    return None


def get_fix_refusal(triage: Triage, healing: Healing) -> Reason | None:
    """Return why `triage` allows no fix under the project's `healing` settings, or None."""
    if triage.kind not in healing.kinds:
        return Reason(ReasonCode.TRIAGE_KIND_NOT_ALLOWED, kind=format_code(triage.kind))
    if not triage.files:
        return Reason(ReasonCode.TRIAGE_WITHOUT_FILES)
    if len(triage.files) > healing.max_files:
        return Reason(ReasonCode.TRIAGE_FILE_LIMIT, file_count=len(triage.files), limit=healing.max_files)
    return None


def build_bound_marker(paths: Iterable[str]) -> dict[str, str]:
    """Return the marker fields that restrict a fix's merge request to `paths`."""
    return {"heals": "\n".join(paths)}


def find_bound_violation(marker: Mapping[str, str], changes: Iterable[FileChange], healing: Healing) -> Reason | None:
    """Return how a fix's `changes` exceed its bound. Return None if they do not, or if `marker` is not a fix's."""
    if "heals" not in marker:
        return None
    task_paths = {f"{HEALING_TASK_DIRECTORY}/{marker.get('item')}/{name}" for name in ("TASK.md", "notes.md")}
    changes = [change for change in changes if not {change.path, change.old_path or change.path} <= task_paths]
    changed_paths = {path for change in changes for path in (change.path, change.old_path) if path}
    allowed_paths = marker["heals"].split("\n")
    if other_paths := sorted(changed_paths - set(allowed_paths)):
        return Reason(
            ReasonCode.FIX_OUTSIDE_PATHS,
            allowed_paths=format_code_list(allowed_paths),
            paths=format_code_list(other_paths),
        )
    if len(changes) > healing.max_files:
        return Reason(ReasonCode.FIX_FILE_LIMIT, file_count=len(changes), limit=healing.max_files)
    if binary_paths := [change.path for change in changes if change.binary]:
        return Reason(ReasonCode.FIX_BINARY, paths=format_code_list(binary_paths))
    if (line_count := sum(change.added + change.removed for change in changes)) > healing.max_lines:
        return Reason(ReasonCode.FIX_LINE_LIMIT, line_count=line_count, limit=healing.max_lines)
    return None


def build_breakage_topic(check_names: Iterable[str]) -> str:
    """Return the topic of the issue that reports the failure of `check_names`."""
    return "\n".join(["broken", *sorted(check_names)])


def parse_reported_checks(topics: Iterable[str]) -> set[str]:
    """Return the names of the failed checks that the open issues with `topics` report."""
    return {name for topic in topics if topic.startswith("broken\n") for name in topic.split("\n")[1:]}
