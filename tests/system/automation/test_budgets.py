"""Budgets, grants and providers' rate limits."""

from itertools import accumulate

import pytest

from kit_core.domain.config import Config
from kit_core.domain.reasons import ReasonCode
from kit_core.policy.job_requests import build_healing_requests
from kit_core.store.queue import enqueue_jobs
from kit_simulator.model import call_tool, combine_replies, reply_with_error, reply_with_text
from kit_worker.jobs.usage_limiter import PostgresUsageLimiter
from tests.support.automation import (
    build_automation_files,
    commit_and_drain,
    list_failed_jobs,
    run_periodic_tasks,
    run_two_workers,
    set_clock,
)
from tests.support.system_harness import call_git_commit, call_set_status, respond_with_approval


def read_forever(_conversation):
    return call_tool("read", path="README.md")


def commit_then_read_forever(conversation):
    return read_forever(conversation) if conversation.tool_calls else call_git_commit("kept.txt")


def build_overtime_script(system, reply):
    """Return a script that advances the clock past the default time limit before it returns `reply`."""

    def reply_after_deadline(_conversation):
        system.clock.advance(minutes=91)
        return reply

    return reply_after_deadline


@pytest.mark.slow
@pytest.mark.parametrize("model", ["anthropic/claude-sonnet-4-6", "openai-chat/a-model-with-no-price"])
def test_default_budget_stops_looping_agent_until_grant(create_system, model):
    system = create_system(build_automation_files(), KIT_MODEL=model)
    system.role_scripts["developer"] = commit_then_read_forever
    merge_request = system.open_merge_request(["kit::task", "status::developing"])
    system.drain_queue(timeout=600)
    run_periodic_tasks(system, days=2)
    assert len(system.model.requests) == 300
    [note] = merge_request.bot_notes
    assert "reached its budget of 300 model requests" in note
    assert "@kit grant" in note
    assert ("no known price" in note) == ("no-price" in model)
    assert merge_request.status == "developing"
    assert merge_request.read_file("kept.txt")

    system.role_scripts["developer"] = lambda _: call_set_status("review")
    merge_request.post_note("@kit grant $5")
    system.drain_queue()
    assert merge_request.status == "approved"
    assert list_failed_jobs(system) == []


def test_daily_budget_overrun_is_bounded_by_one_request_per_worker(create_system):
    token_limit = 60_000
    files = build_automation_files(f"budget: {{ day: {{ tokens: {token_limit} }} }}")
    system = create_system(files, start=False, KIT_CONCURRENCY=1)
    system.role_scripts["planner"] = read_forever
    set_clock(system, "2025-06-02T12:00Z")
    with run_two_workers(system):
        merge_requests = [system.open_merge_request(["kit::task"]) for _ in range(3)]
        system.drain_queue()
        rows = system.execute_sql("SELECT input_tokens + output_tokens AS token_count FROM spend ORDER BY id")
        token_counts = [row["token_count"] for row in rows]
        assert len(token_counts) == len(system.model.requests)
        assert 1 <= sum(total >= token_limit for total in accumulate(token_counts)) <= 2
        for merge_request in merge_requests:
            assert "Work goes on at 2025-06-03 00:00 UTC" in merge_request.status_note

        system.role_scripts["planner"] = lambda _: call_set_status("blocked")
        run_periodic_tasks(system, hours=12)
        assert [merge_request.status for merge_request in merge_requests] == ["blocked"] * 3
        assert list_failed_jobs(system) == []


def test_rate_limit_pauses_provider_for_all_workers_and_uses_no_attempt(create_system):
    system = create_system(build_automation_files(), start=False, KIT_JOB_RETRIES=0)
    system.role_scripts["reviewer"] = lambda _: reply_with_error(429, retry_after=3600)
    with run_two_workers(system):
        merge_requests = []
        for _ in range(2):
            merge_requests.append(system.open_merge_request(["kit::docs", "status::review"]))
            system.drain_queue()
        assert len(system.model.requests) == 1

        system.role_scripts["reviewer"] = respond_with_approval
        run_periodic_tasks(system, hours=1, minutes=1)
        assert [merge_request.status for merge_request in merge_requests] == ["approved"] * 2
        assert list_failed_jobs(system) == []


def test_only_grant_extends_time_limit_and_every_expiry_is_reported(create_system):
    system = create_system(build_automation_files())
    system.role_scripts["developer"] = build_overtime_script(system, call_tool("read", path="README.md"))
    merge_request = system.open_merge_request(["kit::task", "status::developing"])
    system.drain_queue()
    commit_and_drain(system, {"unrelated": "x"})
    assert len(system.conversations) == 1
    assert len(merge_request.bot_notes) == 1

    merge_request.post_note("@kit grant")
    system.drain_queue()
    assert len(system.conversations) == 2
    assert sum("90 minutes" in note for note in merge_request.bot_notes) == 2


def test_grants_complete_proof_that_exceeds_time_limit(create_system):
    system = create_system(build_automation_files("budget: { job: { minutes: 0.04 } }"))
    commands = ["echo first-$((1+1))", "test ! -e new || sleep 5"]
    proofs = [call_tool("prove_criterion", criterion=command, test="a", command=command) for command in commands]
    approval = call_set_status("approved")
    system.role_scripts["tester"] = lambda conversation: (
        approval if conversation.tool_calls else combine_replies(*proofs, approval)
    )
    merge_request = system.open_merge_request(["kit::task", "status::testing"], files={"new": ""})
    system.drain_queue()
    grant_count = 0
    while merge_request.status == "testing":
        assert sum("reached its budget" in note for note in merge_request.bot_notes) == grant_count + 1 < 20
        merge_request.post_note("@kit grant")
        system.drain_queue()
        grant_count += 1
    assert merge_request.status == "approved"
    assert grant_count >= 2
    assert list_failed_jobs(system) == []
    assert len(system.execute_sql("SELECT 1 FROM transcript WHERE kind = 'output' AND text LIKE 'first-2%'")) == 2


def test_commits_survive_time_limit_that_expires_before_tests(create_system):
    system = create_system(build_automation_files("test: 'true'"))
    reply = combine_replies(call_git_commit("kept.txt"), call_set_status("review"))
    system.role_scripts["developer"] = build_overtime_script(system, reply)
    merge_request = system.open_merge_request(["kit::task", "status::developing"])
    system.drain_queue()
    assert merge_request.status == "developing"
    assert merge_request.read_file("kept.txt")
    assert "reached its budget" in merge_request.bot_notes[-1]

    merge_request.post_note("@kit grant")
    system.drain_queue()
    assert merge_request.status == "approved"
    assert len(system.list_turns("developer")) == 1
    assert list_failed_jobs(system) == []


def test_check_job_waits_for_grant(create_system, monkeypatch):
    system = create_system(build_automation_files("test: 'true'"))
    merge_request = system.open_merge_request(["kit::task", "status::review"])
    system.drain_queue()
    with monkeypatch.context() as patch:
        patch.setattr(PostgresUsageLimiter, "get_remaining_seconds", lambda _: 0)
        merge_request.push_files({}, message="The same patch")
        system.drain_queue()
    commit_and_drain(system, {"unrelated": "x"})
    assert merge_request.status == "approved"
    assert "reached its budget" in merge_request.bot_notes[-1]
    assert merge_request.get_gate_status() != "success"

    merge_request.post_note("@kit grant")
    system.drain_queue()
    assert merge_request.get_gate_status() == "success"
    assert list_failed_jobs(system) == []


def test_healing_job_waits_for_grant(create_system, monkeypatch):
    system = create_system(build_automation_files("test: 'true'"))

    async def enqueue_healing(sha):
        async with system.installation.db.begin() as conn:
            await enqueue_jobs(conn, build_healing_requests(system.project.id, sha, Config()), system.clock())

    with monkeypatch.context() as patch:
        patch.setattr(PostgresUsageLimiter, "get_remaining_seconds", lambda _: 0)
        system.run_coroutine(enqueue_healing(system.commit_to_default_branch({"unrelated": "x"})))
        system.drain_queue()
    [issue] = system.project.issues.values()
    assert "reached its budget" in issue.description

    system.gitlab.add_note(issue, system.maintainer, "@kit grant")
    system.drain_queue()
    assert system.execute_sql("SELECT reason_code FROM jobs WHERE lane = 'healing'") == [
        {"reason_code": ReasonCode.NOT_BROKEN}
    ]


def test_later_pushes_do_not_reset_budget_of_split_or_docs_pass(create_system):
    system = create_system(KIT_BUDGET_JOB_REQUESTS=1)
    system.role_scripts["scaffolder"] = system.role_scripts["documenter"] = read_forever
    commit_and_drain(system, {".slopkit/plans/epics/e/EPIC.md": "# An epic\n\nDo things.\n", "code": "1"})
    commit_and_drain(system, {"code": "2"})
    assert sorted(conversation.role for conversation in system.conversations) == ["documenter", "scaffolder"]

    commit_and_drain(system, {".slopkit/plans/epics/other/EPIC.md": "# Another epic\n\nDo more.\n"})
    assert ["Do more." in turn.prompt for turn in system.list_turns("scaffolder")] == [False, True]

    [issue] = [issue for issue in system.project.issues.values() if "`docs` waits for a person" in issue.title]
    system.role_scripts["documenter"] = lambda _: reply_with_text("Nothing to change.")
    system.gitlab.add_note(issue, system.maintainer, "@kit grant")
    system.drain_queue()
    assert {job["state"] for job in system.execute_sql("SELECT state FROM jobs WHERE flow = 'docs'")} == {"done"}
