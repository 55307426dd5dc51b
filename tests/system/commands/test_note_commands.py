"""`@kit` commands in GitLab notes."""

from kit_core.text.markers import add_marker
from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from tests.support.job_control import SleepingAgentScript, get_latest_job, post_note_and_wait_for_reply, wait_until
from tests.support.system_harness import BlockingScript, call_set_status


def test_commands_are_answered_during_job_and_stop_persists_until_retry(system):
    system.role_scripts["planner"] = blocking_script = BlockingScript()
    merge_request = system.open_merge_request(["kit::task"])
    with blocking_script:
        job_id = get_latest_job(system, "planner")["id"]
        assert f"Job {job_id} (planner) is running." in post_note_and_wait_for_reply(merge_request, "@kit status")
        assert "kit::task added" in post_note_and_wait_for_reply(merge_request, "@kit why")
        assert "nothing to resume" in post_note_and_wait_for_reply(merge_request, "@kit resume")
        assert post_note_and_wait_for_reply(merge_request, "@kit stop").startswith(f"Stopped job {job_id} (planner).")
        system.drain_queue()
    system.run_sweep()

    latest_job = get_latest_job(system, "planner")
    assert latest_job["id"] == job_id
    assert latest_job["state"] == "cancelled"
    assert len(system.conversations) == 1
    assert "since its job was stopped" in merge_request.status_note
    assert "Cancelled by maintainer" in post_note_and_wait_for_reply(merge_request, "@kit status")

    assert "Running it again" in post_note_and_wait_for_reply(merge_request, "@kit retry")
    system.drain_queue()
    assert merge_request.status == "approved"
    assert len(merge_request.bot_notes) == 6


def test_pause_kills_processes_and_resume_keeps_session_and_files(system):
    system.role_scripts["developer"] = sleeping_script = SleepingAgentScript()
    merge_request = system.open_merge_request(["kit::task", "status::developing"])
    wait_until(sleeping_script.is_sleeping)
    assert "Its work is kept" in post_note_and_wait_for_reply(merge_request, "@kit pause")
    wait_until(lambda: not sleeping_script.is_sleeping())
    wait_until(lambda: "Waits for `@kit resume`. Paused by maintainer." in merge_request.status_note)

    resumed_request_index = len(system.conversations)
    assert post_note_and_wait_for_reply(merge_request, "@kit resume").startswith("Resumed job")
    system.drain_queue()
    assert "draft.txt" in system.conversations[resumed_request_index].messages[1].tool_calls[0].raw_arguments
    assert merge_request.status == "approved"
    assert merge_request.read_file("draft.txt") == "kept\n"
    assert len(system.execute_sql("SELECT id FROM jobs WHERE role = 'developer'")) == 1
    assert "@kit resume" not in merge_request.status_note


def test_pause_blocks_later_jobs(system):
    merge_request = system.open_merge_request()
    post_note_and_wait_for_reply(merge_request, "@kit pause")
    merge_request.post_note("@kit-reviewer review this")
    system.gitlab.wait_for_hooks()
    status_reply = post_note_and_wait_for_reply(merge_request, "@kit status")
    assert "Paused by maintainer. Nothing runs here until `@kit resume`." in status_reply
    assert "(reviewer) is waiting: Behind job" in status_reply
    assert not system.conversations

    post_note_and_wait_for_reply(merge_request, "@kit resume")
    system.drain_queue()
    assert "The reviewer answers." in merge_request.bot_notes[-1]


def test_sweep_does_not_restart_job_stopped_before_start(system, run_kit):
    run_kit("pause", "group/project")
    merge_request = system.open_merge_request(["kit::task"])
    system.gitlab.wait_for_hooks()
    assert "`kit resume group/project`" in post_note_and_wait_for_reply(merge_request, "@kit status")
    post_note_and_wait_for_reply(merge_request, "@kit stop")
    run_kit("resume", "group/project")
    system.run_sweep()
    assert not system.conversations
    assert "since its job was stopped" in merge_request.status_note

    post_note_and_wait_for_reply(merge_request, "@kit retry")
    system.drain_queue()
    assert merge_request.status == "approved"


def test_retry_of_blocked_merge_request_is_refused(system, run_kit):
    system.role_scripts["planner"] = lambda conversation: select_next_reply(
        conversation, call_set_status("blocked", "Not feasible.")
    )
    merge_request = system.open_merge_request(["kit::task"])
    system.drain_queue()
    assert "remove `status::blocked`" in post_note_and_wait_for_reply(merge_request, "@kit retry")
    assert "remove `status::blocked`" in run_kit("retry", f"!{merge_request.iid}", code=2).stderr
    system.drain_queue()
    assert merge_request.status == "blocked"
    assert len(system.conversations) == 1


def test_grant_resumes_job_that_exceeded_budget(create_system):
    system = create_system(KIT_BUDGET_JOB_REQUESTS=1)
    system.role_scripts["planner"] = lambda conversation: select_next_reply(
        conversation, call_tool("shell", command="true"), call_set_status("blocked")
    )
    merge_request = system.open_merge_request(["kit::task"])
    system.drain_queue()
    assert "waits for more budget" in post_note_and_wait_for_reply(merge_request, "@kit why")
    assert "A grant is an amount" in post_note_and_wait_for_reply(merge_request, "@kit grant lots")
    assert "Granted $20.00" in post_note_and_wait_for_reply(merge_request, "@kit grant $20")
    system.drain_queue()
    assert merge_request.status == "blocked"


def test_grant_on_issue_ignores_later_note_on_other_wait(create_system):
    system = create_system(KIT_BUDGET_JOB_REQUESTS=1)
    system.role_scripts["scaffolder"] = lambda conversation: select_next_reply(
        conversation, call_tool("shell", command="true"), reply_with_text("Nothing to split.")
    )
    system.commit_to_default_branch({".slopkit/specs/whole/SPEC.md": "# The whole\n\nDo it.\n"})
    system.drain_queue()
    split_job = get_latest_job(system, "scaffolder")
    assert split_job["reason_code"] == "budget"

    [issue] = system.project.issues.values()
    other_wait_note = add_marker("Waits.", {"key": "999.1.wait.variable_check.0.0"})
    system.gitlab.add_note(issue, system.bot, other_wait_note)
    system.gitlab.add_note(issue, system.maintainer, "@kit grant $20")
    system.drain_queue()
    assert len(system.conversations) > 1
    assert system.execute_sql("SELECT lane FROM events WHERE source = 'person'") == [{"lane": split_job["lane"]}]


def test_invalid_command_gets_one_reply_and_unauthorized_command_gets_none(system):
    system.gitlab.faults.repeat_hooks(None)
    merge_request = system.open_merge_request()
    issue = system.gitlab.add_issue(system.project, system.maintainer, "An issue")
    for text in ("@kit stpo", "@kit-reveiwer review this", "Thanks @kit", "`@kit stop`"):
        merge_request.post_note(text)
    merge_request.post_note("@kit pause", user=system.guest)
    merge_request.post_note("@kit pause", internal=True)
    system.gitlab.add_note(issue, system.maintainer, "@kit status")
    system.drain_queue()
    system.run_sweep()

    unknown_command_reply, unknown_role_reply, help_reply = merge_request.bot_notes
    assert "There is no command `stpo`. Did you mean `@kit stop`?" in unknown_command_reply
    assert "There is no `@kit-reveiwer`. Did you mean `@kit-reviewer`?" in unknown_role_reply
    assert help_reply.startswith("| Comment | Does |")
    issue_notes = system.api.get(f"/projects/{system.project.id}/issues/{issue.iid}/notes").json()
    assert len([note for note in issue_notes if note["author"]["username"] == "agency"]) == 1
    assert not system.conversations
    assert not system.execute_sql("SELECT id FROM jobs WHERE state = 'paused'")
    why_reply = post_note_and_wait_for_reply(merge_request, "@kit why")
    assert "guest has too little access" in why_reply
    assert "internal" not in why_reply


def test_command_is_applied_and_answered_once_after_lost_response(system):
    merge_request = system.open_merge_request()
    system.gitlab.faults.lose_reply("POST", "/discussions/.*/notes")
    merge_request.post_note("@kit grant $1")
    system.drain_queue()
    assert len(merge_request.bot_notes) == 1
    assert len(system.execute_sql("SELECT id FROM events WHERE source = 'person'")) == 1
    assert system.execute_sql("SELECT attempt FROM jobs WHERE kind = 'command'") == [{"attempt": 2}]


def test_why_omits_internal_notes_from_bots_and_duplicate_deliveries(system):
    merge_request = system.open_merge_request()
    system.drain_queue()
    system.gitlab.faults.repeat_hooks()
    internal_notes = [
        merge_request.post_note("Scan results", user=user, internal=True)
        for user in (system.other_bot, system.maintainer)
    ]
    system.drain_queue()
    merge_request.post_note("@kit why")
    system.drain_queue()
    why_reply = merge_request.bot_notes[-1]
    assert [note["id"] for note in internal_notes if f"note {note['id']} " in why_reply] == []
    assert "triage" not in why_reply
