"""Reads the JUnit reports that a project's tests write in a sandbox, in bounded memory and off the event loop.

A report that cannot be read completely becomes a failed case that names it, since it may hold a failure.
"""

import asyncio
import re
import sys
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from typing import Literal
from xml.parsers import expat

from kit_core.domain.merge_request_state import TestOutcome
from kit_worker.sandbox.interface import Sandbox

MAX_REPORT_COUNT = 10_000
MAX_REPORT_BYTES = 50_000_000
MAX_TOTAL_BYTES = 500_000_000
MAX_NAME_LENGTH = 1000
MAX_NAME_BYTES = 32 * 2**20  # for the names of each outcome
_NAME_OVERHEAD_BYTES = 200  # a dictionary entry and a JUnitCase
_MAX_LISTING_BYTES = 8 * 2**20
_MAX_PROBLEM_COUNT = 20
# The parser holds a whole tag, every open element and every distinct element or attribute name.
_MAX_TAG_BYTES = 2 * 2**20
_MAX_DEPTH = 100
_MAX_XML_NAME_COUNT = 1000
_CHUNK_BYTES = 2**16

# One thread for all jobs, so that the parsers' peak memory does not add up.
_parser_thread = ThreadPoolExecutor(1, thread_name_prefix="junit")


@dataclass(slots=True)
class JUnitCase:
    """The `count` test cases that have one outcome and one name, apart from their parameters."""

    name: str  # of the first of these cases
    outcome: TestOutcome
    count: int = 1
    # "unnamed" aggregates the cases whose names exceeded `MAX_NAME_BYTES`. "unreadable" represents a whole report.
    kind: Literal["named", "unnamed", "unreadable"] = "named"


class JUnitCaseCollector:
    """Aggregates the cases of the reports of one test run."""

    def __init__(self) -> None:
        self.problems: list[JUnitCase] = []
        self._cases: dict[tuple[str | None, TestOutcome], JUnitCase] = {}
        self._name_bytes: Counter[TestOutcome] = Counter()
        self._has_report = False
        self._other_xml_path: str | None = None

    def add_problem(self, subject: str, reason: str) -> None:
        self.problems.append(JUnitCase(f"{subject[:200]} could not be read ({reason})", "failed", kind="unreadable"))

    def add_case(self, name: str, outcome: TestOutcome) -> None:
        key: tuple[str | None, TestOutcome] = (name.partition("[")[0][:MAX_NAME_LENGTH], outcome)
        if case := self._cases.get(key):
            case.count += 1
        elif self._name_bytes[outcome] < MAX_NAME_BYTES:
            self._cases[key] = case = JUnitCase(name[:MAX_NAME_LENGTH], outcome)
            self._name_bytes[outcome] += sys.getsizeof(key[0]) + sys.getsizeof(case.name) + _NAME_OVERHEAD_BYTES
        else:
            self._cases.setdefault((None, outcome), JUnitCase("more tests", outcome, 0, "unnamed")).count += 1

    def parse_report(self, path: str, data: bytes) -> None:
        """Add the cases in `data`, and a problem that names `path` if it is not well formed or exceeds a limit."""
        handler = _ReportHandler(self)
        try:
            handler.parse_document(data)
        except (expat.ExpatError, LookupError, ValueError) as error:  # the last two also for an unsupported encoding
            self.add_problem(path, str(error)[:200])
            return
        self._has_report |= handler.is_junit
        if not handler.is_junit:
            self._other_xml_path = path

    def list_cases(self) -> list[JUnitCase]:
        # A glob often also matches other XML, such as a coverage report, which is ignored beside a JUnit report.
        if self._other_xml_path and not (self._has_report or self.problems):
            self.add_problem(self._other_xml_path, "it is not a JUnit report")
        return [*self.problems, *self._cases.values()]


class _ReportHandler:
    """Parses one XML document with expat, and adds its test cases to `collector`."""

    def __init__(self, collector: JUnitCaseCollector) -> None:
        self._collector = collector
        self._open_tags: list[str] = []
        self._open_case_names: list[str] = []
        self._open_case_outcomes: list[TestOutcome] = []
        self.is_junit = False

    def parse_document(self, data: bytes) -> None:
        xml_names: dict[str, str] = {}
        parser = expat.ParserCreate(intern=xml_names)
        parser.StartElementHandler = self._start_element
        parser.EndElementHandler = self._end_element
        parser.StartDoctypeDeclHandler = self._check_doctype
        for offset in range(0, len(data), _CHUNK_BYTES):
            parser.Parse(data[offset : offset + _CHUNK_BYTES])
            if offset - max(0, parser.CurrentByteIndex) > _MAX_TAG_BYTES:
                raise ValueError(f"a tag is larger than {_MAX_TAG_BYTES} bytes")
            if len(xml_names) > _MAX_XML_NAME_COUNT:
                raise ValueError(f"it has more than {_MAX_XML_NAME_COUNT} distinct element and attribute names")
        parser.Parse(b"", True)

    def _check_doctype(self, _name: str, _system_id: str | None, _public_id: str | None, has_subset: bool) -> None:
        if has_subset:
            raise ValueError("its DOCTYPE has declarations, which can expand without bound")

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self._open_tags) == _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
        parent = self._open_tags[-1] if self._open_tags else ""
        self._open_tags.append(tag)
        if tag == "testcase":
            self.is_junit = True
            self._open_case_names.append(attributes.get("name", "")[:MAX_NAME_LENGTH])
            self._open_case_outcomes.append("passed")
        elif tag in ("testsuite", "testsuites"):
            self.is_junit = True
        elif tag in ("failure", "error") and parent == "testcase":
            self._open_case_outcomes[-1] = "failed"
        elif tag in ("failure", "error") and parent in ("testsuite", "testsuites"):
            self._collector.add_case(f"a suite's own <{tag}>", "failed")
        elif tag == "skipped" and parent == "testcase" and self._open_case_outcomes[-1] == "passed":
            self._open_case_outcomes[-1] = "skipped"

    def _end_element(self, _tag: str) -> None:
        if self._open_tags.pop() == "testcase":
            self._collector.add_case(self._open_case_names.pop(), self._open_case_outcomes.pop())


async def _list_reports(sandbox: Sandbox, pattern: str) -> list[str] | None:
    """Return the paths that match `pattern`, or None if git fails or its output was truncated."""
    # Untracked files only: a committed report was written by whoever made the commit, not by this run.
    command = ["git", "-c", "core.quotePath=false", "ls-files", "--others", "--", f":(glob){pattern}"]
    result = await sandbox.run_command(
        command, should_skip_prefix=True, should_split_stderr=True, max_output_bytes=_MAX_LISTING_BYTES
    )
    if not result.is_success or len(result.output.encode()) > _MAX_LISTING_BYTES:
        return None
    return result.output.split("\n")[:-1]


async def delete_junit_reports(sandbox: Sandbox, pattern: str | None) -> None:
    paths = await _list_reports(sandbox, pattern) if pattern else None
    for batch in batched(paths or (), 200, strict=False):
        await sandbox.run_command(["rm", "-f", "--", *batch], should_skip_prefix=True)


async def read_junit_reports(sandbox: Sandbox, pattern: str | None) -> list[JUnitCase]:
    """Return the aggregated cases of the reports that match `pattern`, after a failed case for each unreadable one."""
    if pattern is None:
        return []
    collector = JUnitCaseCollector()
    total_bytes = 0
    paths = await _list_reports(sandbox, pattern)
    if paths is None:
        collector.add_problem(pattern, "git could not list all its files")
    elif len(paths) > MAX_REPORT_COUNT:
        collector.add_problem(pattern, f"it matches {len(paths)} files, and the limit is {MAX_REPORT_COUNT}")
        paths = None
    for path in paths or ():
        if len(collector.problems) >= _MAX_PROBLEM_COUNT:
            break
        try:
            data = await sandbox.read_file(path, max_bytes=MAX_REPORT_BYTES)
        except OSError as error:
            collector.add_problem(path, str(error.strerror)[:200])
            continue
        total_bytes += len(data)
        if total_bytes > MAX_TOTAL_BYTES:
            collector.add_problem(path, f"the reports together are larger than {MAX_TOTAL_BYTES} bytes")
            break
        await asyncio.get_running_loop().run_in_executor(_parser_thread, collector.parse_report, path, data)
        del data  # before the next report is read
    return collector.list_cases()


def format_case_counts(cases: Iterable[JUnitCase]) -> str:
    """Return the number of `cases` by outcome, such as "250 passed, 1 failed"."""
    totals: Counter[str] = Counter()
    for case in cases:
        totals["unreadable" if case.kind == "unreadable" else case.outcome] += case.count
    return ", ".join(f"{count} {label}" for label, count in totals.items())


def get_test_outcome(test_name: str, cases: Iterable[JUnitCase]) -> TestOutcome | None:
    """Return the combined outcome of `test_name` over all its parameters, or None if `cases` does not contain it.

    The result is "not run" if the test may have failed in an unreadable report, or among the unnamed cases.
    """
    name_pattern = r"(?:^|[\s:./#>]){}(?:$|[\s(\[])"
    outcomes: set[TestOutcome] = set()
    for case in cases:
        if case.kind != "named":
            if case.outcome == "failed":
                outcomes.add("not run")
            continue
        base_name = case.name.partition("[")[0]
        if base_name and base_name in test_name and re.search(name_pattern.format(re.escape(base_name)), test_name):
            outcomes.add(case.outcome)
    precedence: tuple[TestOutcome, ...] = ("failed", "not run", "passed", "skipped")
    return next((outcome for outcome in precedence if outcome in outcomes), None)
