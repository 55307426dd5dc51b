"""`kit doctor` reports every problem with a fix."""

import os
from datetime import timedelta

from tests.support.system_harness import WEBHOOK_SECRET


def parse_check_results(cli_result):
    """Return "RESULT: DETAIL" by check name, after asserting that every failure and warning has a fix."""
    checks = cli_result.json["checks"]
    assert [check for check in checks if check["result"] in ("failed", "warning") and not check["fix"]] == []
    return {check["check"].removeprefix("group/project: "): f"{check['result']}: {check['detail']}" for check in checks}


def test_healthy_installation_passes_without_model_requests(system, run_kit):
    system.commit_config("docs: 'off'", **{".gitlab-ci.yml": "unit: {script: make}\n"})
    system.open_merge_request().post_note("Hello")
    system.drain_queue()
    results = parse_check_results(run_kit("doctor", "--json"))
    assert results.pop("CI variables").startswith("skipped: only a Maintainer")
    expected_names = {"settings", "git", "database", "workers", "token", "access", "labels", "hook", "sandbox"}
    assert results.keys() >= expected_names | {"model anthropic/claude-sonnet-4-6", "configuration"}
    assert [result for result in results.values() if not result.startswith("ok")] == []
    assert "No check failed" in run_kit("doctor", "group/project").stdout
    assert not system.model.requests


def test_one_run_reports_every_problem(system, run_kit, monkeypatch, tmp_path):
    system.commit_config('targets: { mine: { command: ["no-such-agent"] } }, agents: { tester: { target: "mine" } }')
    system.drain_queue()
    system.api.delete(f"/projects/{system.project.id}/labels/status::review").raise_for_status()
    mock_git_path = tmp_path / "git"
    mock_git_path.write_text("#!/bin/sh\necho git version 2.37.9\n")
    mock_git_path.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        patch.setenv("KIT_CONCURRENCY", "many")
        patch.setenv("ANTHROPIC_API_KEY", "a-key-that-is-wrong")
        expiry_time = system.clock() + timedelta(days=5)
        patch.setenv("KIT_GITLAB_TOKEN", system.gitlab.add_token(system.bot, expires_at=expiry_time))
        cli_result = run_kit("doctor", "--json", code=2)
    results = parse_check_results(cli_result)
    assert results["settings"].startswith("failed: KIT_CONCURRENCY")
    assert results["git"] == "failed: git version 2.37.9 is too old"
    assert results["token"].startswith("warning: it expires in 5 days")
    assert results["labels"] == "failed: missing: status::review"
    assert results["model anthropic/claude-sonnet-4-6"] == "failed: anthropic rejects the key (401)"
    assert results["target mine"] == "failed: no-such-agent is not in the sandbox"
    assert "a-key-that-is-wrong" not in cli_result.stdout


def test_token_database_model_and_sandbox_problems(create_system, run_kit, monkeypatch, create_database):
    system = create_system(start=False, KIT_SANDBOX="container", KIT_SANDBOX_ENGINE="no-such-engine")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("KIT_GITLAB_TOKEN", system.gitlab.add_token(system.bot, scopes=["read_api"]))
    with create_database(migrated=False) as url:
        monkeypatch.setenv("KIT_DATABASE_URL", url)
        results = parse_check_results(run_kit("doctor", "--json", code=2))
    assert results["database"].startswith("failed: it is not migrated")
    assert results["token"] == "failed: it has the scopes read_api, and not api"
    assert "needs ANTHROPIC_API_KEY" in results["model anthropic/claude-sonnet-4-6"]
    assert results["sandbox"].startswith("failed")

    monkeypatch.setenv("KIT_GITLAB_TOKEN", system.bot.token)
    monkeypatch.setenv("KIT_MODEL", "openai-chat/local")
    monkeypatch.setenv("ANTHROPIC_API_KEY", system.model.api_key)
    system.gitlab.faults.expire_token(system.bot)
    results = parse_check_results(run_kit("doctor", "--json", code=2))
    assert results["database"].startswith("failed: Postgres is unavailable")
    assert "does not accept the token" in results["token"]
    assert "returned 404 for the free request" in results["model openai-chat/local"]


def test_webhook_problems(system, run_kit, monkeypatch):
    def run_hook_check(expected_exit_code=2):
        cli_result = run_kit("doctor", "--json", "--token", system.maintainer.token, code=expected_exit_code)
        return parse_check_results(cli_result)["hook"]

    monkeypatch.setenv("KIT_PUBLIC_URL", system.installation.acceptor_url)
    [hook] = system.project.hooks.values()
    hook.options["job_events"] = True
    merge_request = system.open_merge_request()
    system.drain_queue()
    assert run_hook_check(expected_exit_code=0).endswith("accepted the last delivery")
    hook.token = f"not-{WEBHOOK_SECRET}"
    merge_request.post_note("Hello")
    system.drain_queue()
    assert run_hook_check() == "failed: the acceptor rejected the last delivery's secret"
    system.gitlab.settings.auto_disable_hooks = True
    for _ in range(5):
        merge_request.post_note("Hello")
        system.drain_queue()
    assert "GitLab has disabled it" in run_hook_check()
    hook.options["note_events"] = False
    assert run_hook_check() == "failed: it does not send note_events"
    system.project.hooks.clear()
    assert run_hook_check().startswith("failed: no hook points at")


def test_unreadable_ci_include_and_new_unprotected_variable_fail(system, run_kit):
    system.gitlab.add_project(
        "group/templates", files={"ci.yml": ""}, members={system.maintainer: 40}, visibility="private"
    )
    system.commit_to_default_branch({".gitlab-ci.yml": "include: [{project: group/templates, file: ci.yml}]\n"})
    system.api.post(f"/projects/{system.project.id}/variables", json={"key": "DEPLOY", "value": "x"}).raise_for_status()
    results = parse_check_results(run_kit("doctor", "--json", "--token", system.maintainer.token, code=2))
    assert results["CI configuration"].startswith("failed: every pipeline that the bot starts would fail")
    assert results["CI variables"] == "failed: agents' code can read the unprotected DEPLOY"
