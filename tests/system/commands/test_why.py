"""`kit why` reports every reason for which an event is ignored or a job waits."""

from datetime import timedelta

import pytest

from kit_core.policy import routing
from kit_core.store import waits
from kit_simulator.model import call_tool, reply_with_error, select_next_reply
from tests.support.job_control import format_reference, get_latest_job, wait_until
from tests.support.system_harness import BlockingScript, call_set_status


@pytest.fixture
def run_why(run_kit):
    """Return a function that returns the text output of `kit why` for a merge request."""
    return lambda merge_request: run_kit("why", format_reference(merge_request)).stdout


@pytest.fixture
def read_why_answer(run_kit):
    """Return a function that returns the `answer` of `kit why --json` for a merge request, as one line."""
    return lambda merge_request: " ".join(run_kit("why", format_reference(merge_request), "--json").json["answer"])


def test_ignored_event_reasons(system, run_kit, run_why):
    def explain_action(action):
        merge_request = system.open_merge_request()
        action(merge_request)
        system.drain_queue()
        return run_why(merge_request)

    def explain_note(body="@kit-developer", **options):
        return explain_action(lambda merge_request: merge_request.post_note(body, **options))

    def add_unrelated_label(merge_request):
        merge_request.update_labels("bug")

    def mention_after_close(merge_request):
        merge_request.update(state_event="close")
        merge_request.post_note("@kit-developer")

    def add_mention_by_edit(merge_request):
        note = merge_request.post_note("Hello")
        system.api.put(f"{merge_request.url}/notes/{note['id']}", json={"body": "@kit-developer"})

    def delete_queued_mention(merge_request):
        run_kit("pause", format_reference(merge_request))
        note = merge_request.post_note("@kit-developer")
        system.api.delete(f"{merge_request.url}/notes/{note['id']}").raise_for_status()
        system.gitlab.wait_for_hooks()
        run_kit("resume", format_reference(merge_request))

    def replace_queued_status(merge_request, new_label, paused_reference):
        run_kit("pause", paused_reference)
        merge_request.update_labels("status::review")
        merge_request.update_labels(new_label)
        system.gitlab.wait_for_hooks()
        run_kit("resume", paused_reference)

    def replace_review_with_proposed(merge_request):
        replace_queued_status(merge_request, "status::proposed", format_reference(merge_request))

    def replace_review_with_testing(merge_request):
        replace_queued_status(merge_request, "status::testing", "group/project")

    def deliver_note_twice(merge_request):
        system.gitlab.wait_for_hooks()
        system.gitlab.faults.repeat_hooks(1)
        merge_request.post_note("Twice")

    assert "triage is a bot" in explain_note(user=system.other_bot)
    assert "our own bot account's doing" in explain_note(user=system.bot)
    assert "guest has too little access" in explain_note(user=system.guest)
    assert "internal notes never reach an agent" in explain_note(internal=True)
    assert "the note mentions no role, and its status selects none" in explain_note("> @kit-developer")
    assert "the note addresses only other people" in explain_note("@guest hello")
    assert "nothing changed that starts work" in explain_action(add_unrelated_label)
    assert "is not open" in explain_action(mention_after_close)
    assert "an edit mentions nobody" in explain_action(add_mention_by_edit)
    assert "the note does not exist in GitLab" in explain_action(delete_queued_mention)
    assert "not run: its label was removed" in explain_action(replace_review_with_proposed)
    assert "duplicate: This delivery was received before" in explain_action(deliver_note_twice)
    assert not system.conversations
    assert "the status is now testing, which selects the tester" in explain_action(replace_review_with_testing)

    issue = system.gitlab.add_issue(system.project, system.maintainer, "An issue")
    system.gitlab.add_note(issue, system.maintainer, "Anyone?")
    system.drain_queue()
    issue_output = run_kit("why", f"{system.gitlab.url}/group/project/-/issues/{issue.iid}").stdout
    assert "only kit::task or a mention starts work" in issue_output
    assert "the note on an issue mentions no role" in issue_output

    system.execute_sql("UPDATE projects SET connected_at = %s", system.clock() + timedelta(hours=1))
    assert "older than the project's connection" in explain_note()


def test_delivery_duplicate_cause_and_merged_job(system, run_kit, run_why):
    [hook] = system.project.hooks.values()
    system.gitlab.add_hook(system.project, hook.url, token=hook.token)
    merge_request = system.open_merge_request()
    run_kit("pause", "--all")
    for text in ("one", "two"):
        merge_request.post_note(f"@kit-tester {text}")
        system.gitlab.wait_for_hooks()

    job_id = get_latest_job(system, "tester")["id"]
    output = run_why(merge_request)
    assert "duplicate: Its cause is known already" in output
    assert f"merged into job {job_id} (tester), which is waiting: The project is paused" in output
    first_event, _ = run_kit("why", job_id, "--json").json["events"]
    assert "was queued: mentions @kit-tester" in run_kit("why", first_event["delivery"]).stdout
    assert f"Job {job_id} (tester) is waiting" in run_kit("why", "group/project").stdout


def test_references_without_events(system, run_kit, run_why):
    system.project.hooks.clear()
    output = run_why(system.open_merge_request(["kit::task"]))
    assert "No event has arrived" in output
    assert "No webhook has come from this project" in output
    assert "The sweep last read" in output
    assert "kit::task" in output
    assert "`kit connect`" in run_kit("why", "other/project!3").stdout
    assert "No delivery with this id" in run_kit("why", "f5e5f430-f57b-4e6e-9fac-d9128cd7232f").stdout
    assert "There is no job 999" in run_kit("why", 999, code=2).stderr


@pytest.mark.parametrize(
    ("settings", "config", "expected_reason"),
    [
        ({"KIT_CONCURRENCY": 1}, "", "Waiting for a free worker"),
        ({"KIT_PARALLEL_JOBS": 1}, "", "(KIT_PARALLEL_JOBS)"),
        ({"KIT_PROJECT_PARALLEL_JOBS": 1}, "", "(KIT_PROJECT_PARALLEL_JOBS)"),
        ({}, "parallelJobs: 1", "(parallelJobs)"),
    ],
)
def test_concurrency_limits(create_system, run_why, settings, config, expected_reason):
    system = create_system({".slopkit/config.ts": f"export default {{ {config} }}"}, **settings)
    system.role_scripts["tester"] = blocking_script = BlockingScript()
    busy_merge_request, other_merge_request = system.open_merge_request(), system.open_merge_request()
    busy_merge_request.post_note("@kit-tester")
    with blocking_script:
        busy_merge_request.post_note("@kit-reviewer")
        other_merge_request.post_note("@kit-reviewer")
        system.gitlab.wait_for_hooks()
        assert expected_reason in run_why(other_merge_request)
        assert "(tester) in its lane, which is running" in run_why(busy_merge_request)


def test_focus_on_other_project_and_missing_worker(create_system, run_kit, monkeypatch):
    system = create_system(KIT_SHARING="focus")
    other_project = system.gitlab.add_project("group/other", files={"README.md": "Other.\n"}, members=system.members)
    system.connect_project(other_project)
    system.execute_sql("UPDATE projects SET active = (path = 'group/project')")
    system.role_scripts["tester"] = blocking_script = BlockingScript()
    system.open_merge_request().post_note("@kit-tester")
    with blocking_script:
        system.gitlab.commit(other_project, system.maintainer, "work", {"a": "b"})
        system.gitlab.add_merge_request(other_project, system.maintainer, "work", "Work", labels=["kit::task"])
        system.gitlab.wait_for_hooks()
        output = run_kit("why", "group/other!1").stdout
        assert "Workers focus on another project" in output
        assert "group/project" not in output
        monkeypatch.setattr(waits, "_WORKER_TIMEOUT_SECONDS", 0)
        assert "No worker is running" in run_kit("why", "group/other!1").stdout


def test_waits_for_user(system, run_why, read_why_answer):
    def open_and_drain(*labels, planner_script=None):
        system.role_scripts = {"planner": planner_script} if planner_script else {}
        merge_request = system.open_merge_request(labels)
        system.drain_queue()
        return merge_request

    def request_blocked_status(conversation):
        return select_next_reply(conversation, call_set_status("blocked"))

    def ask_question(conversation):
        return call_tool("ask_human", question="Which?")

    assert "a person to add `status::planning`" in read_why_answer(open_and_drain("status::proposed"))
    assert "a person to merge" in read_why_answer(open_and_drain("status::approved"))
    blocked = open_and_drain("kit::task", planner_script=request_blocked_status)
    assert "a person to remove `status::blocked`" in read_why_answer(blocked)
    awaiting_answer = open_and_drain("kit::task", planner_script=ask_question)
    assert "an answer to the planner's question" in read_why_answer(awaiting_answer)
    assert "its author to push changes" in read_why_answer(open_and_drain("kit::spec", "status::changes-requested"))

    system.commit_config("approvePlans: true")
    planned = open_and_drain("kit::task")
    assert "add `design::approved`" in read_why_answer(planned)
    planned.update(state_event="close")
    system.drain_queue()
    assert "The merge request is closed" in run_why(planned)


def test_parked_job_reasons(system, run_kit, read_why_answer):
    def explain_parked_job(config, label="kit::task"):
        system.commit_config(config)
        system.drain_queue()
        merge_request = system.open_merge_request([label])
        system.drain_queue()
        answer = read_why_answer(merge_request)
        run_kit("cancel", format_reference(merge_request))
        return answer

    opens_at = system.clock() + timedelta(hours=3)
    hours_config = f'hours: {{ start: "{opens_at:%H}:00", end: "{opens_at:%H}:30" }}'
    assert "(planner) waits for valid files under .slopkit/" in explain_parked_job("nonsense: 1")
    assert "waits for the running hours" in explain_parked_job(hours_config)
    assert "waits for the project's pipeline" in explain_parked_job('test: "pipeline"', "status::review")
    merge_request_budget_answer = explain_parked_job("budget: { mergeRequest: { tokens: 1 } }")
    assert "(developer) waits for more budget. This merge request" in merge_request_budget_answer
    daily_budget_answer = explain_parked_job("budget: { day: { tokens: 1 } }")
    assert "(planner) waits for more budget. This project reached its daily" in daily_budget_answer


def test_open_and_closed_blockers(system, run_kit):
    def respond_as_planner(conversation):
        if "First" in conversation.prompt and "Second" not in conversation.prompt:
            return call_tool("ask_human", question="?")
        return select_next_reply(conversation, call_set_status("developing"))

    system.role_scripts["planner"] = respond_as_planner
    system.commit_to_default_branch(
        {
            ".slopkit/plans/tasks/first/TASK.md": "# First\n\nDo it.\n",
            ".slopkit/plans/tasks/second/TASK.md": "---\nblocked_by: [first]\n---\n# Second\n\nDo it.\n",
        }
    )
    system.drain_queue()
    assert "waits for its blockers to be merged" in run_kit("why", "group/project:second").stdout
    assert "blocked by first" in run_kit("show", "group/project:second").stdout
    blocker = run_kit("show", "first", "--json").json["tree"]
    blocker_iid = blocker["merge_request"]
    assert f"The work on this issue is in !{blocker_iid}" in run_kit("why", f"#{blocker['issue']}").stdout

    system.api.put(f"/projects/{system.project.id}/merge_requests/{blocker_iid}", json={"state_event": "close"})
    system.drain_queue()
    assert "was closed without merging" in run_kit("why", "group/project:second").stdout


def test_outage_failure_and_debounce(create_system, run_why, monkeypatch):
    system = create_system(KIT_BACKOFF_SECONDS=300)
    system.role_scripts["tester"] = lambda conversation: reply_with_error(503, retry_after=3600)
    system.role_scripts["reviewer"] = lambda conversation: reply_with_error(401)
    delayed, failed = system.open_merge_request(), system.open_merge_request()
    delayed.post_note("@kit-tester")
    failed.post_note("@kit-reviewer")
    system.drain_queue()
    assert "(tester) is waiting: The model anthropic/claude-sonnet-4-6 is unavailable" in run_why(delayed)
    assert "(reviewer) failed: The reviewer could not go on" in run_why(failed)

    monkeypatch.setattr(routing, "NOTE_DEBOUNCE_SECONDS", 3600)
    failed.post_note("Why?", thread=failed.threads[0]["id"])
    wait_until(lambda: get_latest_job(system, "reviewer")["state"] == "waiting")
    assert "Gathering related events into one run" in run_why(failed)
