"""Restores a recording, runs today's code on it, and returns what was observed. The tests hold the expectations."""

import json
from datetime import timedelta
from types import SimpleNamespace

from kit_simulator.model import call_tool, combine_replies, reply_with_text
from tests.upgrade import database, gitlab_state
from tests.upgrade.activity import ActivityMonitor
from tests.upgrade.agents import UNNAMED_CASE, commit_file, set_status
from tests.upgrade.commands import CommandRunner
from tests.upgrade.installation import Installation, run_kit
from tests.upgrade.maintainer import Maintainer
from tests.upgrade.scenario import commit_epic, format_config, format_work_item

# Longer than the recorded sweep interval, so the sweep and each job that is parked for ten minutes are due.
DOWNTIME = timedelta(minutes=15)
# One sweep runs at the start, and no other.
TEST_SETTINGS = {"KIT_SWEEP_SECONDS": "1e9", "KIT_BACKOFF_SECONDS": "0.5"}
# The merge requests of these cases are of the kind `docs`, which the reviewer approves with no tester.
DOCS_CASES = (
    *("blocked", "paused", "cancelled", "paused-job", "out-of-minutes", "granted", "daily-budget", "running-hours"),
    *("invalid-config", "queued-label", "cancelled-before-start", "split-child", "granted-epic", "queued-unblock"),
)
# A question ends these cases after the turn that was recorded, which saves the time of further turns.
ASK_QUESTION = call_tool("ask_human", question="Is this wanted?")
SHORTENED_CASES = ("over-budget", "killed-after-push", "dependent", "failed-pipeline", "conflict")


def observe_migration(recording, directory, create_database):
    """Run `kit migrate`, and then each recorded command."""
    with create_database() as fresh_url, create_database(migrated=False) as database_url:
        database.restore_database(database_url, recording.read_file("database.sql"))
        old_tables = database.list_tables(database_url)
        result = run_kit(["migrate"], {"KIT_DATABASE_URL": database_url}, lambda: recording.stopped_at)
        if result.returncode:
            raise RuntimeError(f"The migration failed: {result}")
        runner = CommandRunner(recording, directory, database_url)
        return SimpleNamespace(
            old_tables=old_tables,
            new_tables=database.list_tables(database_url),
            schema=database.dump_schema(database_url),
            fresh_schema=database.dump_schema(fresh_url),
            outputs={command: runner.run_command(command) for command in recording.outputs},
        )


def _create_installation(recording, directory, database_url):
    settings = recording.manifest["settings"] | TEST_SETTINGS
    installation = Installation(directory, database_url, recording.stopped_at + DOWNTIME, settings)
    for case in DOCS_CASES:
        installation.agents.add_replies(case, "reviewer", set_status("approved"))
    for case in SHORTENED_CASES:
        installation.agents.add_replies(case, "reviewer", ASK_QUESTION)
    installation.agents.add_replies("plan", "developer", ASK_QUESTION)
    return installation


def observe_continuation(recording, directory, create_database):
    """Return the phases `recorded`, `restart`, `user_actions`, `merge` and `next_day`, and the final state."""
    with (
        create_database(migrated=False) as database_url,
        _create_installation(recording, directory, database_url) as installation,
    ):
        database.restore_database(database_url, recording.read_file("database.sql"))
        recording.restore_gitlab(installation)
        projects = installation.gitlab.state.projects.values()
        restored_gitlab = [gitlab_state.export_project(project) for project in projects]
        installation.run_kit("migrate")
        monitor, maintainer = ActivityMonitor(installation), Maintainer(installation)
        phases = {"recorded": monitor.initial_phase}
        _restart_server(installation, maintainer)
        phases["restart"] = monitor.finish_phase()
        _act_in_gitlab(installation, maintainer)
        _act_on_command_line(installation, maintainer, recording.manifest["job_ids"])
        installation.process_jobs()
        phases["user_actions"] = monitor.finish_phase()
        maintainer.accept_merge_request(maintainer.get_merge_request("approved"))
        installation.process_jobs()
        phases["merge"] = monitor.finish_phase()
        _advance_to_next_day(installation)
        phases["next_day"] = monitor.finish_phase()
        job_ids = recording.manifest["job_ids"]
        return SimpleNamespace(
            restored_gitlab=restored_gitlab,
            phases=phases,
            metrics=installation.describe_metrics(),
            jobs={case: installation.run_kit_json("show", job_id) for case, job_id in job_ids.items()},
            overview=installation.run_kit_json("show"),
            watches=installation.run_kit_json("watch", "list")["watches"],
            log_records=_read_log_records(directory / "up.log"),
        )


def _restart_server(installation, maintainer):
    add_replies = installation.agents.add_replies
    repair = commit_file("src/checkpoint.txt", "fixed", "Repair")
    add_replies("killed-in-stage", "developer", combine_replies(repair, set_status("review")))
    add_replies("queued-mention", "tester", reply_with_text("It is tested."))
    task_path = ".slopkit/plans/epics/queued-split/tasks/split-task/TASK.md"
    task = format_work_item("split-task", body="Do the work.\n\n## Acceptance criteria\n\n- It is done")
    commit_task = commit_file(task_path, task, "Split")
    add_replies("queued-split", "scaffolder", commit_task, reply_with_text("One task."))
    add_replies("split-task", "planner", ASK_QUESTION)
    # Any update makes the sweep reconcile a merge request, which acts on its stored state.
    for case in ("approved", "question", "plan", "blocked", "cancelled", "dependent", "idle-proposal"):
        maintainer.set_labels(maintainer.get_merge_request(case), add=["unrelated"])
    # No server is listening, so the webhook of this result is lost and only the sweep can find it.
    pipelines = maintainer.get_merge_request("train-first").pipelines
    installation.gitlab.finish_pipeline(pipelines[0])
    installation.gitlab.wait_for_hooks()
    installation.start_server()
    installation.process_jobs()


def _act_in_gitlab(installation, maintainer):
    get_merge_request, add_note = maintainer.get_merge_request, maintainer.add_note
    _resume_reviews(maintainer)
    add_note(get_merge_request("cancelled-before-start"), "@kit retry")
    add_note(get_merge_request("internal-note"), "@kit why")
    commit = commit_epic("granted-epic", "over-budget-split")
    installation.agents.add_replies("over-budget-split", "scaffolder", commit, reply_with_text("One epic."))
    add_note(maintainer.get_issue("over-budget-split"), "@kit grant")
    add_note(maintainer.get_issue(UNNAMED_CASE, "group/specs"), "@kit grant")  # opened by the documentation pass
    installation.agents.add_replies("awaits-pipeline", "reviewer", ASK_QUESTION)
    installation.gitlab.finish_pipeline(get_merge_request("awaits-pipeline").pipelines[0])
    maintainer.add_pipeline(maintainer.get_project("group/pipelines"), "train-second", "success")
    maintainer.push_files(maintainer.get_project("group/invalid"), "main", format_config())
    maintainer.push_files(maintainer.get_project("group/reviews"), "main", {"README.md": "A newer project.\n"})
    maintainer.rebase_merge_request(get_merge_request("approved"))


def _resume_reviews(maintainer):
    """Answer the question, approve the plan, unblock and resume in the project `group/reviews`."""
    merge_request = maintainer.get_merge_request("question")
    question = next(note for note in list(merge_request.notes.values()) if "Which colour?" in note.body)
    maintainer.add_note(merge_request, "Use blue.", reply_to=question)
    maintainer.set_labels(maintainer.get_merge_request("plan"), add=["design::approved"])
    maintainer.set_labels(maintainer.get_merge_request("blocked"), remove=["status::blocked"])
    maintainer.add_note(maintainer.get_merge_request("paused"), "@kit resume")


def _act_on_command_line(installation, maintainer, job_ids):
    add_replies = installation.agents.add_replies
    add_replies("failed-mention", "reviewer", reply_with_text("It is safe."))
    add_replies("uncertain-call", "developer", reply_with_text("It was sent."))
    output_file = installation.directory / "output.json"
    output_file.write_text('{"receipt": 7}')
    # A command on a project must find the jobs that it applies to by their stored reasons.
    installation.run_kit("grant", "group/jobs")
    installation.run_kit("retry", "group/reviews")
    installation.run_kit("retry", maintainer.get_reference("failed-mention"))
    installation.run_kit("resume", "group/paused")
    installation.run_kit("resume", job_ids["paused-job"])
    installation.run_kit("resume", job_ids["uncertain-stage"], "--output", output_file)
    installation.run_kit("resume", job_ids["uncertain-call"], "--output", output_file)


def _advance_to_next_day(installation):
    agents, clock = installation.agents, installation.clock
    agents.add_replies("rate-limited", "auditor", reply_with_text("It is licensed."))
    agents.add_replies("new-event", "developer", reply_with_text("Handled."))
    clock.set_time((clock.get_time() + timedelta(days=1)).replace(hour=0, minute=30))
    installation.process_jobs_until(lambda: agents.has_request("schedule", "planner"), "the schedule's next task")


def observe_reindex(recording, directory, create_database):
    """Run `kit reindex` on an empty database. Returns the phases `recorded`, `restart` and `user_actions`."""
    with (
        create_database(migrated=False) as database_url,
        _create_installation(recording, directory, database_url) as installation,
    ):
        recording.restore_gitlab(installation, ["group/reviews"])
        monitor, maintainer = ActivityMonitor(installation), Maintainer(installation)
        phases = {"recorded": monitor.initial_phase}
        [report] = installation.run_kit_json("reindex", "group/reviews")["projects"]
        installation.agents.add_replies("queued-mention", "tester", reply_with_text("It is tested."))
        installation.start_server()
        installation.process_jobs()
        phases["restart"] = monitor.finish_phase()
        views = {
            case: installation.run_kit_json("show", maintainer.get_reference(case))
            for case in ("approved", "question", "plan", "blocked", "paused", "cancelled")
        }
        _resume_reviews(maintainer)
        maintainer.add_note(maintainer.get_merge_request("cancelled"), "@kit retry")
        installation.process_jobs()
        phases["user_actions"] = monitor.finish_phase()
        return SimpleNamespace(report=report, views=views, phases=phases)


def _read_log_records(log_file):
    return [json.loads(line) for line in log_file.read_text().splitlines() if line.startswith("{")]
