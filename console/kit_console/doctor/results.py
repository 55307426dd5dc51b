"""The result of one check. Only `failed` changes the exit code, and every failure or warning has a fix."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class DoctorResult:
    """The field names are the keys of `kit doctor --json`."""

    check: str
    result: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str = ""


def build_ok_result(check_name: str, detail: str) -> DoctorResult:
    return DoctorResult(check_name, "ok", detail)


def build_warning_result(check_name: str, detail: str, fix: str) -> DoctorResult:
    return DoctorResult(check_name, "warning", detail, fix)


def build_failed_result(check_name: str, detail: str | Exception, fix: str) -> DoctorResult:
    return DoctorResult(check_name, "failed", str(detail), fix)


def build_skipped_result(check_name: str, reason: str) -> DoctorResult:
    return DoctorResult(check_name, "skipped", reason)
