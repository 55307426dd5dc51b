"""JUnit reports are read in bounded memory, and no limit hides a failure."""

import threading
import tracemalloc

import pytest

from kit_worker.sandbox import SandboxSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox
from kit_worker.verification import junit
from tests.support.parsers import parse_junit_report

PASSED = '<testcase name="test_a"/>'
FAILED = '<testcase name="test_b"><failure/></testcase>'


def build_report(*cases):
    return f"<testsuite>{''.join(cases)}</testsuite>".encode()


@pytest.fixture
async def sandbox(tmp_path):
    settings = SandboxSettings()
    async with start_sandbox(create_sandbox_backend(settings, tmp_path), "lane", SandboxSpec(), settings) as sandbox:
        assert (await sandbox.run_command("git init -q")).is_success
        yield sandbox


@pytest.mark.parametrize(
    ("body", "expected_counts"),
    [
        ('<testcase name="a[1]"/><testcase name="a[2]"/><testcase name="b"/>', "3 passed"),
        ("<testsuite><testcase><error/></testcase></testsuite><testcase><skipped/></testcase>", "1 failed, 1 skipped"),
        ("<testcase><failure/><skipped/></testcase><testcase><skipped/><error/></testcase>", "2 failed"),
        ("<testcase><flakyFailure/><system-out><error/></system-out></testcase>", "1 passed"),
        ('<error message="setup failed"/><testcase/>', "1 failed, 1 passed"),
        ("", ""),
    ],
)
def test_cases_are_counted_by_outcome(body, expected_counts):
    assert junit.format_case_counts(parse_junit_report(build_report(body))) == expected_counts


@pytest.mark.parametrize(
    ("data", "expected_reason"),
    [
        (b"", "no element found"),
        (build_report(PASSED, FAILED)[:-30], "unclosed token"),
        (b'<?xml version="1.0" encoding="unknown"?><testsuite/>', "encoding"),
        (b"<test-run failed='1'/>", "not a JUnit report"),
        (b'<!DOCTYPE a [<!ENTITY b "c">]>' + build_report(PASSED), "DOCTYPE"),
        (build_report(PASSED, "<a>" * 200), "nested"),
        (build_report(PASSED, f'<a b="{"c" * 5_000_000}"/>'), "a tag is larger"),
        (build_report(PASSED, *(f"<a{index}/>" for index in range(2000))), "distinct"),
    ],
    ids=["empty", "truncated", "encoding", "other-format", "entities", "depth", "tag-size", "name-count"],
)
def test_unreadable_report_is_failure_and_proves_nothing(data, expected_reason):
    cases = parse_junit_report(data)
    assert cases[0].outcome == "failed"
    assert "report.xml" in cases[0].name
    assert expected_reason in cases[0].name
    assert junit.format_case_counts(cases).startswith("1 unreadable")
    assert junit.get_test_outcome("tests.py::test_a", cases) == "not run"


def test_long_output_is_within_limits():
    text = "line\n" * 1_000_000
    data = build_report(
        f"<testcase><system-out><![CDATA[{text}]]></system-out><system-err>{text}</system-err></testcase>"
    )
    assert junit.format_case_counts(parse_junit_report(data)) == "1 passed"


def test_name_limit_keeps_counts_and_failures(monkeypatch):
    monkeypatch.setattr(junit, "MAX_NAME_BYTES", 10_000)
    passed = [f'<testcase name="passed_{index}"/>' for index in range(20_000)]
    data = build_report(PASSED, *passed, FAILED)
    tracemalloc.start()
    cases = parse_junit_report(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 500_000
    assert junit.format_case_counts(cases) == "20001 passed, 1 failed"
    outcomes = [junit.get_test_outcome(name, cases) for name in ("test_a", "test_b", "passed_19999")]
    assert outcomes == ["passed", "failed", None]

    failed = [f'<testcase name="{name}"><failure/></testcase>' for name in (*range(100), "test_a[2]")]
    assert junit.get_test_outcome("test_a", parse_junit_report(build_report(PASSED, *failed))) == "not run"


async def test_reports_are_parsed_off_event_loop_and_deleted(sandbox, monkeypatch):
    thread_ids, parse_report = set(), junit.JUnitCaseCollector.parse_report

    def record_thread(*arguments):
        thread_ids.add(threading.get_ident())
        parse_report(*arguments)

    monkeypatch.setattr(junit.JUnitCaseCollector, "parse_report", record_thread)
    await sandbox.write_file("out/coverage.xml", b'<!DOCTYPE coverage SYSTEM "coverage.dtd"><coverage/>')
    await sandbox.write_file("out/zé last.xml", build_report(FAILED))
    assert (await sandbox.run_command("tee out/{1..250}.xml", stdin=build_report(PASSED))).is_success
    assert junit.format_case_counts(await junit.read_junit_reports(sandbox, "out/*.xml")) == "250 passed, 1 failed"
    assert len(thread_ids) == 1
    assert threading.get_ident() not in thread_ids
    await junit.delete_junit_reports(sandbox, "out/*.xml")
    assert await junit.read_junit_reports(sandbox, "out/*.xml") == []


async def test_report_over_limit_is_failure(sandbox, monkeypatch):
    assert (await sandbox.run_command("tee {1..3}.xml", stdin=build_report(PASSED))).is_success
    for name, value, expected_text in [
        ("MAX_REPORT_COUNT", 2, "*.xml could not be read (it matches 3 files, and the limit is 2)"),
        ("MAX_REPORT_BYTES", 10, "1.xml could not be read (The file is larger than 10 bytes)"),
        ("MAX_TOTAL_BYTES", 100, "3.xml could not be read (the reports together"),
        ("_MAX_LISTING_BYTES", 12, "*.xml could not be read (git could not list all its files)"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(junit, name, value)
            first_case, *_ = await junit.read_junit_reports(sandbox, "*.xml")
        assert first_case.outcome == "failed"
        assert expected_text in first_case.name
    await sandbox.run_command("rm -rf .git")
    assert junit.format_case_counts(await junit.read_junit_reports(sandbox, "*.xml")) == "1 unreadable"
