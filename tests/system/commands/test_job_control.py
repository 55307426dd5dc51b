"""`kit pause`, `resume`, `cancel`, `retry` and `grant`."""

import pytest

from kit_simulator.model import call_tool, reply_with_error, reply_with_text, select_next_reply
from tests.support.job_control import (
    SleepingAgentScript,
    format_reference,
    get_latest_job,
    post_note_and_wait_for_reply,
    wait_until,
)

# The tool sleeps only the first time that it runs in a checkout.
DEPLOY_TOOL_CONFIG = """export default { tools: { deploy: {
    description: "Deploys.", output: { type: "object", required: ["n"] }, writes: true,
    command: ["sh", "-c", "test -e ran || { touch ran; sleep SECONDS; }; echo $0", '{"n": 2}'],
} } }"""
DEPLOY_FLOW = "stages:\n  - {name: deploy, action: {tool: deploy}}\n  - {name: build, action: agent}\n"


def pause_sleeping_job(system, run_kit, sleeping_script, pause_argument=None):
    """Run `kit pause` with `pause_argument`, by default the job's id, while the developer sleeps. Returns that id."""
    wait_until(sleeping_script.is_sleeping)
    job_id = get_latest_job(system, "developer")["id"]
    run_kit("pause", pause_argument or job_id)
    wait_until(lambda: get_latest_job(system, "developer")["state"] == "paused")
    wait_until(lambda: not sleeping_script.is_sleeping())
    return job_id


def test_installation_pause_keeps_files_and_appears_in_status_note(system, run_kit):
    system.role_scripts["developer"] = sleeping_script = SleepingAgentScript()
    merge_request = system.open_merge_request(["kit::task", "status::developing"])
    job_id = pause_sleeping_job(system, run_kit, sleeping_script, "--all")
    wait_until(lambda: "Waits for `kit resume --all`" in merge_request.status_note)

    assert job_id in [job["id"] for job in run_kit("resume", "--all", "--json").json["jobs"]]
    system.drain_queue()
    assert merge_request.status == "approved"
    assert merge_request.read_file("draft.txt") == "kept\n"


def test_note_lifts_job_pause_only_with_job_id_in_same_lane(system, run_kit):
    system.role_scripts["developer"] = sleeping_script = SleepingAgentScript()
    merge_request = system.open_merge_request(["kit::task", "status::developing"])
    job_id = pause_sleeping_job(system, run_kit, sleeping_script)
    resume_command = f"@kit resume {job_id}"
    wait_until(lambda: f"Waits for `{resume_command}`" in merge_request.status_note)

    assert f"`{resume_command}`" in post_note_and_wait_for_reply(merge_request, "@kit resume")
    other_merge_request = system.open_merge_request()
    assert post_note_and_wait_for_reply(other_merge_request, resume_command) == f"There is no job {job_id} here."
    assert get_latest_job(system, "developer")["state"] == "paused"
    assert post_note_and_wait_for_reply(merge_request, resume_command).startswith(f"Resumed job {job_id}")


def test_commands_report_remaining_pauses(create_system, run_kit):
    system = create_system()
    merge_request = system.open_merge_request()
    reference = format_reference(merge_request)
    system.drain_queue()
    run_kit("pause", reference)
    run_kit("project", "pause", "group/project")
    run_kit("pause", "--all")
    merge_request.post_note("@kit-tester hello")
    assert "`kit resume group/project` and `kit resume --all`" in run_kit("why", reference).stdout

    assert "Everything is paused" in run_kit("project", "resume", "group/project").stdout
    assert "There is no pause of group/project itself" in run_kit("resume", "group/project").stdout
    assert run_kit("next", "--json").json["projects"][0]["reason"] == "The project is paused because everything is"
    assert f"in group/project !{merge_request.iid} until `@kit resume`" in run_kit("resume", "--all").stdout
    run_kit("pause", "group/project")
    reply = post_note_and_wait_for_reply(merge_request, "@kit resume")
    assert "another still applies" in reply
    assert "`kit resume group/project`" in reply
    assert not system.conversations

    assert run_kit("resume", "group/project").stdout.startswith("Resumed group/project.")
    system.drain_queue()
    assert "The tester answers." in merge_request.bot_notes[-1]


def test_resume_without_session_and_checkout_requires_restart_option(system, run_kit):
    system.role_scripts["developer"] = sleeping_script = SleepingAgentScript()
    merge_request = system.open_merge_request(["kit::task", "status::developing"])
    job_id = pause_sleeping_job(system, run_kit, sleeping_script)

    system.execute_sql("DELETE FROM sessions")
    assert "has lost its agent's session in" in run_kit("resume", job_id, code=2).stderr
    checkouts = system.installation.dependencies.checkouts
    system.run_coroutine(checkouts.delete_checkout(system.project.id, f"!{merge_request.iid}"))
    lane_output = run_kit("resume", format_reference(merge_request)).stdout
    assert f"Nothing runs here until `@kit resume {job_id}`" in lane_output
    assert "session and its files" in run_kit("resume", job_id, code=2).stderr
    assert get_latest_job(system, "developer")["state"] == "paused"

    assert "starts again" in run_kit("resume", job_id, "--restart").stdout
    system.drain_queue()
    assert merge_request.status == "approved"
    assert merge_request.read_file("draft.txt") is None


@pytest.mark.parametrize("has_happened", [True, False])
def test_uncertain_effect_waits_for_user_decision(create_system, run_kit, tmp_path, has_happened):
    sleeping_script = SleepingAgentScript()
    config = DEPLOY_TOOL_CONFIG.replace("SECONDS", sleeping_script.sleep_seconds)
    system = create_system({".slopkit/config.ts": config, ".slopkit/flows/develop.yaml": DEPLOY_FLOW})
    system.open_merge_request().post_note("@kit-developer deploy")
    job_id = pause_sleeping_job(system, run_kit, sleeping_script)

    assert "--run-again" in run_kit("resume", job_id, code=2).stderr
    output_path = tmp_path / "output.json"
    output_path.write_text("{}")
    assert "does not fit its schema" in run_kit("resume", job_id, "--output", output_path, code=2).stderr
    run_kit("pause", "group/project")
    run_kit("resume", job_id)
    assert "--run-again" in run_kit("resume", "group/project").stdout
    system.drain_queue()
    assert "whether the tool deploy took effect" in run_kit("why", job_id).stdout

    output_path.write_text('\ufeff{"n": 1}\r\n')
    run_kit("resume", job_id, *(["--output", output_path] if has_happened else ["--run-again"]))
    system.drain_queue()
    [step] = system.execute_sql("SELECT result FROM steps WHERE key LIKE '%/deploy'")
    assert step["result"] == {"n": 1 if has_happened else 2}
    assert get_latest_job(system, "developer")["state"] == "done"


def test_retry_cancel_and_grant_apply_to_their_scope(create_system, run_kit):
    system = create_system(KIT_BUDGET_JOB_REQUESTS=1)
    system.role_scripts["tester"] = lambda conversation: reply_with_error(401)
    granted_merge_request, cancelled_merge_request = system.open_merge_request(), system.open_merge_request()
    granted_merge_request.post_note("@kit-tester hello")
    cancelled_merge_request.post_note("@kit-tester hello")
    system.drain_queue()

    system.role_scripts["tester"] = lambda conversation: select_next_reply(
        conversation, call_tool("shell", command="true"), reply_with_text("Hello.")
    )
    assert len(run_kit("retry", "group/project", "--json").json["jobs"]) == 2
    system.drain_queue()
    assert "nothing to retry" in run_kit("retry", "--all").stdout
    cancelled_jobs = run_kit("cancel", format_reference(cancelled_merge_request), "--json").json["jobs"]
    assert cancelled_jobs[0]["state"] == "cancelled"
    assert run_kit("grant", "--all", "20").stdout.count("Granted $20.00") == 1
    system.drain_queue()

    assert "Hello." in granted_merge_request.bot_notes[-1]
    assert "Hello." not in cancelled_merge_request.bot_notes[-1]
    user_events = system.execute_sql("SELECT actor FROM events WHERE source = 'person'")
    assert all("command line" in event["actor"] for event in user_events)


def test_installation_scope_requires_all_option_alone(run_kit, database_url, monkeypatch):
    monkeypatch.setenv("KIT_DATABASE_URL", database_url)
    for arguments in ([], [""], ["https://gitlab.example.com/"], ["1", "--all"]):
        assert "--all" in run_kit("cancel", *arguments, code=2).stderr
    assert "None yet" in run_kit("show").stdout
