"""Failures of GitLab, the model, the sandbox or the agent's commands during a turn."""

import subprocess

import pytest

from kit_simulator.model import (
    call_tool,
    call_tool_with_raw_arguments,
    exceed_context_window,
    reply_with_error,
    reply_with_refusal,
)
from tests.support.merge_request_scenarios import (
    DEVELOPING_LABELS,
    REVIEW_LABELS,
    build_script,
    open_with_blocked_developer,
)
from tests.support.system_harness import call_git_commit, call_set_status, respond_with_approval


def test_expired_token_defers_job_without_failure(system):
    mr, developer_turn = open_with_blocked_developer(system)
    with developer_turn:
        system.gitlab.faults.expire_token(system.bot)
    system.drain_queue(skip=system.SHORT_SKIP_INTERVAL)
    [job] = system.execute_sql("SELECT state, reason FROM jobs WHERE role = 'developer'")
    assert job["state"] == "waiting"
    assert "token" in job["reason"]
    assert mr.status == "developing"


def test_misbehaving_commands_and_malformed_tool_calls_do_not_stop_turn(system):
    commands = ["head -c 1G /dev/zero", r"printf '\0\xff\xfe'", "read line", "(setsid sleep 987654 >/dev/null 2>&1 &)"]
    system.role_scripts["developer"] = build_script(
        call_tool_with_raw_arguments("shell"),
        call_tool("no_such_tool"),
        *(call_tool("shell", command=command) for command in commands),
        call_git_commit(),
        call_set_status("review", "Nul \0 and all."),
    )
    mr = system.open_merge_request(DEVELOPING_LABELS)
    system.drain_queue()
    assert mr.status == "approved"
    assert subprocess.run(["pgrep", "-f", "^sleep 987654"]).returncode == 1


@pytest.mark.parametrize(
    ("reply", "expected_reason"),
    [(reply_with_refusal(), "refus"), (reply_with_error(401), "key"), (exceed_context_window(), "context")],
)
def test_permanent_model_error_blocks_with_reason(system, reply, expected_reason):
    system.role_scripts["reviewer"] = system.role_scripts[None] = lambda _: reply
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    assert mr.status == "blocked"
    assert expected_reason in mr.bot_notes[-1].lower()


def test_transient_model_error_uses_no_cycle(system):
    errors = iter([reply_with_error(429, retry_after=100)])
    system.role_scripts["reviewer"] = lambda conversation: next(errors, None) or respond_with_approval(conversation)
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    assert mr.status_history == ["review", "testing", "approved"]
    assert mr.bot_notes == []


def test_final_job_failure_blocks_with_reason(create_system, monkeypatch):
    def raise_io_error(*_, **__):
        raise OSError(5, "Input/output error")

    system = create_system()
    monkeypatch.setattr("kit_core.git.Repository.open_bare", raise_io_error)
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    assert mr.status == "blocked"
    assert "Input/output error" in mr.bot_notes[-1]


def test_exceeded_disk_limit_blocks_and_pushes_earlier_commits(create_system):
    system = create_system(KIT_SANDBOX_DISK_MB=5)
    large_write_call = call_tool("shell", command="head -c 8M /dev/urandom > ~/large; sleep 60")
    system.role_scripts["developer"] = build_script(
        call_git_commit("src/early"), large_write_call, call_set_status("review")
    )
    mr = system.open_merge_request(DEVELOPING_LABELS)
    system.drain_queue()
    assert mr.status == "blocked"
    assert "KIT_SANDBOX_DISK_MB" in mr.bot_notes[-1]
    assert mr.read_file("src/early")


def test_missing_setup_program_blocks_at_first_command(system):
    system.commit_config("setup: 'no-such-cargo fetch', docs: 'off'")
    mr = system.open_merge_request(DEVELOPING_LABELS)
    system.drain_queue()
    assert mr.status == "blocked"
    assert len(system.conversations) == 1
    assert "KIT_SANDBOX_MOUNTS" in mr.bot_notes[-1]
