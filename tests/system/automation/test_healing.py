"""A broken default branch gets one triage, and then one bounded fix or one issue."""

import json

import pytest

from kit_core.domain.reasons import ReasonCode
from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from tests.support.automation import (
    build_automation_files,
    commit_and_drain,
    list_escalation_issues,
    list_escalation_titles,
    list_failed_jobs,
    list_merge_requests,
    list_reason_codes,
    run_periodic_tasks,
)
from tests.support.system_harness import call_git_commit, call_set_status, respond_with_approval

FIX_COMMIT = call_tool("shell", command="echo clean > src/app.txt && git commit -am Fix")
BROKEN_FILES = frozendict({"src/app.txt": "UNUSED\n"})


def set_triage_kind(system, kind):
    """Make the planner classify every failure as `kind`, with its cause in `src/app.txt`."""
    block = json.dumps({"kind": kind, "title": "Tidy the app", "files": ["src/app.txt"]})
    answer = reply_with_text(f"Line 1 is at fault.\n\n```json\n{block}\n```")
    system.role_scripts["planner"] = lambda conversation: (
        answer if "Triage a failure" in conversation.prompt else respond_with_approval(conversation)
    )


def commit_fix(conversation):
    return select_next_reply(conversation, FIX_COMMIT, call_set_status("review"))


def list_triage_turns(system):
    return [turn for turn in system.list_turns("planner") if "# Triage a failure" in turn.prompt]


def enable_ci(system, job_name="lint"):
    """Run a CI job on every commit. It fails on those that have `BROKEN_FILES`."""

    def run_ci_job(_ref, sha):
        is_broken = b"UNUSED" in (system.gitlab.read_file(system.project, "src/app.txt", sha) or b"")
        return ("failed", "src/app.txt:1: error: unused import") if is_broken else "success"

    system.gitlab.run_ci(system.project, {job_name: run_ci_job})


def test_lint_failure_gets_one_fix(create_system):
    system = create_system(build_automation_files())
    enable_ci(system)
    set_triage_kind(system, "lint-fix")
    system.role_scripts["developer"] = commit_fix
    commit_and_drain(system, BROKEN_FILES)
    commit_and_drain(system, {"README.md": "Still broken.\n"})
    [fix] = list_merge_requests(system)
    assert fix.status == "approved"
    assert fix.get_json()["title"] == "Tidy the app"
    [triage_turn] = list_triage_turns(system)
    assert "unused import" in triage_turn.prompt

    fix.merge()
    system.drain_queue()
    assert system.gitlab.read_file(system.project, "src/app.txt", "main") == b"clean\n"
    assert len(list_triage_turns(system)) == 1
    assert list_escalation_issues(system) == []
    assert list_failed_jobs(system) == []


def test_build_failure_gets_one_issue_and_no_agent_after_triage(create_system):
    system = create_system(build_automation_files())
    enable_ci(system, "build")
    set_triage_kind(system, "build")
    commit_and_drain(system, BROKEN_FILES)
    commit_and_drain(system, {"README.md": "Still broken.\n"})
    run_periodic_tasks(system, days=2)
    [issue] = list_escalation_issues(system)
    assert issue["title"] == "main is broken: build"
    assert "Line 1 is at fault" in issue["description"]
    assert len(system.conversations) == 1
    assert list_merge_requests(system) == []
    assert list_failed_jobs(system) == []


def test_failure_on_base_is_triaged_once_for_all_merge_requests(create_system):
    files = build_automation_files("test: '! grep -r BUG src'") | {"src/app.txt": "BUG DB_PASSWORD=Rk4wN8xT2qLv\n"}
    system = create_system(files)
    set_triage_kind(system, "regression")
    system.role_scripts["developer"] = lambda _: call_set_status("blocked")
    for _ in range(2):
        system.open_merge_request(["kit::task", "status::review"])
    system.drain_queue()
    [issue] = list_escalation_issues(system)
    assert "src/app.txt:BUG DB_PASSWORD=[redacted]" in issue["description"]
    assert len(list_triage_turns(system)) == 1
    assert list_failed_jobs(system) == []


def test_failure_caused_by_merge_request_is_not_healed_and_hides_no_later_failure(create_system):
    system = create_system(build_automation_files("test: '! grep -rs BUG src'"))
    set_triage_kind(system, "build")
    system.role_scripts["developer"] = lambda _: call_set_status("blocked")
    system.open_merge_request(["kit::task", "status::review"], files={"src/mine.txt": "BUG\n"})
    system.drain_queue()
    assert list_reason_codes(system, "healing") == [ReasonCode.NOT_BROKEN]
    assert list_reason_codes(system, "triage") == []

    system.gitlab.add_pipeline(system.project, "main", jobs={"deploy": ("failed", "No such host")})
    system.drain_queue()
    assert list_escalation_titles(system) == ["main is broken: deploy"]


def test_fix_that_exceeds_bound_is_blocked_before_review(create_system):
    system = create_system(build_automation_files())
    enable_ci(system)
    set_triage_kind(system, "lint-fix")
    system.role_scripts["developer"] = lambda conversation: select_next_reply(
        conversation, FIX_COMMIT, call_git_commit("src/other.txt"), call_set_status("review")
    )
    commit_and_drain(system, BROKEN_FILES)
    [fix] = list_merge_requests(system)
    assert fix.status == "blocked"
    assert system.list_turns("reviewer") == []
    assert "it also changes `src/other.txt`" in fix.bot_notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize("fix_state", ["merged", "closed"])
def test_ineffective_or_closed_fix_gets_no_second_fix(create_system, fix_state):
    system = create_system(build_automation_files())
    system.gitlab.run_ci(system.project, {"lint": lambda ref, _: ("failed", "error") if ref == "main" else "success"})
    set_triage_kind(system, "lint-fix")
    system.role_scripts["developer"] = commit_fix
    commit_and_drain(system, BROKEN_FILES)
    [fix] = list_merge_requests(system)
    if fix_state == "merged":
        fix.merge()
    else:
        fix.update(state_event="close")
    system.drain_queue()
    commit_and_drain(system, {"README.md": "More.\n"})
    [issue] = list_escalation_issues(system)
    assert f"fix !{fix.iid}" in issue["description"]
    assert len(list_triage_turns(system)) == 1
    assert len(list_merge_requests(system)) == 1
    assert list_failed_jobs(system) == []


@pytest.mark.slow
def test_triage_waits_for_running_hours_and_is_skipped_after_user_fix(create_system):
    system = create_system(build_automation_files())
    start_hour = (system.clock().hour + 3) % 24
    system.commit_config(f"docs: 'off', hours: {{ start: '{start_hour:02}:00', end: '{start_hour:02}:59' }}")
    system.drain_queue()
    enable_ci(system)
    commit_and_drain(system, BROKEN_FILES)
    [parked_job] = system.execute_sql("SELECT run_at FROM jobs WHERE state = 'parked'")

    commit_and_drain(system, {"src/app.txt": "clean\n"})
    system.clock.advance_to(parked_job["run_at"])
    system.drain_queue()
    assert list_reason_codes(system, "triage") == [ReasonCode.NOT_BROKEN]
    assert system.conversations == []


@pytest.mark.slow
def test_triage_is_limited_to_three_per_day(create_system):
    system = create_system(build_automation_files())
    for job_name in "abcd":
        system.commit_to_default_branch({"README.md": job_name})
        system.gitlab.add_pipeline(system.project, "main", jobs={job_name: ("failed", "error")})
        system.drain_queue()
    issues = list_escalation_issues(system)
    assert "named no kind" in issues[0]["description"]
    assert "3 times in a day" in issues[3]["description"]
    assert len(list_triage_turns(system)) == 3
