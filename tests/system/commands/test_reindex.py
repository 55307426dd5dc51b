"""`kit reindex` restores state from GitLab after the database and the data directory are lost during work."""

from contextlib import contextmanager

import pytest

from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from tests.support.job_control import format_reference, get_latest_job, post_note_and_wait_for_reply, wait_until
from tests.support.system_harness import (
    BlockingScript,
    call_git_commit,
    call_set_status,
    is_verdict_required,
    respond_with_approval,
)

SPEC_PATH = ".slopkit/specs/whole/SPEC.md"


@pytest.fixture
def simulate_data_loss(create_database, monkeypatch, tmp_path):
    """Return a context manager in which `system` has no webhook, an unmigrated database and another data directory."""

    @contextmanager
    def simulate_data_loss(system):
        system.project.hooks.clear()
        with create_database(migrated=False) as system.database_url:
            monkeypatch.setenv("KIT_DATABASE_URL", system.database_url)
            monkeypatch.setenv("KIT_DATA_DIR", str(tmp_path / "new"))
            yield

    return simulate_data_loss


def read_gitlab_state(*merge_requests):
    """Return everything that a worker could change in `merge_requests`, except the status note."""
    return [
        (merge_request.bot_notes, merge_request.status_history, merge_request.head_sha, merge_request.approvers)
        for merge_request in merge_requests
    ]


def respond_as_planner(conversation):
    if "Ask first" in conversation.text and "Use blue" not in conversation.text:
        return call_tool("ask_human", question="Which colour?")
    return select_next_reply(conversation, call_set_status("developing", "THE-PLAN"))


def test_reindex_continues_work_without_duplicates(create_system, run_kit, simulate_data_loss):
    system, blocking_script = create_system(start=False), BlockingScript()

    def respond_as_developer(conversation):
        return (blocking_script if "Slow work" in conversation.text else respond_with_approval)(conversation)

    # `run_services` releases every BlockingScript in `role_scripts` when it stops.
    system.role_scripts = {"planner": respond_as_planner, "developer": respond_as_developer, "unused": blocking_script}
    with system.run_services():
        approved = system.open_merge_request(["kit::task"])
        awaiting_answer = system.open_merge_request(["kit::task"], description="Ask first.")
        unlabeled = system.open_merge_request()
        paused = system.open_merge_request(["kit::task"], description="Ask first.")
        unlabeled.post_note("@kit-tester answered already")
        answered_issue = system.gitlab.add_issue(system.project, system.maintainer, "An issue")
        system.gitlab.add_note(answered_issue, system.maintainer, "@kit help")
        system.drain_queue()
        post_note_and_wait_for_reply(unlabeled, "@kit status")
        post_note_and_wait_for_reply(paused, "@kit pause")
        wait_until(lambda: "@kit resume" in paused.status_note)
        interrupted = system.open_merge_request(["kit::task"], description="Slow work.")
        assert blocking_script.started.wait(120)
        interrupted.post_note("@kit-documenter queued behind the developer")
        wait_until(lambda: "developer is working" in interrupted.status_note)
        blocking_script.script = lambda conversation: call_tool("shell", command="sleep 600")
    blocking_script.script = respond_with_approval

    with simulate_data_loss(system):
        unlabeled.post_note("@kit-reviewer written during the outage")
        unlabeled.post_note("@kit-reviewer from an unauthorized user", user=system.guest)
        newly_labeled = system.open_merge_request(["kit::task"])
        task_issue = system.gitlab.add_issue(system.project, system.maintainer, "A new task", labels=["kit::task"])
        expected_state = read_gitlab_state(approved, awaiting_answer, paused)
        previous_turn_count = len(system.list_turns())

        [report] = run_kit("reindex", "--json").json["projects"]
        assert f"!{awaiting_answer.iid} still waits for an answer to an agent's question" in report["found"]
        expected_jobs = system.execute_sql("SELECT id FROM jobs ORDER BY id")
        run_kit("reindex", "group/project")
        assert system.execute_sql("SELECT id FROM jobs ORDER BY id") == expected_jobs

        with system.run_services():
            system.run_sweep()
            assert read_gitlab_state(approved, awaiting_answer, paused) == expected_state
            assert approved.get_gate_status() == "success"
            assert interrupted.status == "approved"
            assert newly_labeled.status == "approved"
            assert [note.split("*")[2] for note in interrupted.bot_notes] == ["Barbara, the documenter"]
            assert len(unlabeled.bot_notes) == 3
            assert "The reviewer answers." in unlabeled.bot_notes[-1]
            new_turns = system.list_turns()[previous_turn_count:]
            assert any("THE-PLAN" in turn.prompt and "Slow work" in turn.prompt for turn in new_turns)
            project_url = f"/projects/{system.project.id}"
            assert len(system.api.get(f"{project_url}/issues/{answered_issue.iid}/notes").json()) == 2
            task_query = f"{project_url}/merge_requests?source_branch=kit/issue-{task_issue.iid}"
            assert len(system.api.get(task_query).json()) == 1
            assert "Paused before the database was rebuilt" in run_kit("why", format_reference(paused)).stdout

            awaiting_answer.post_note("Use blue.", thread=awaiting_answer.threads[-1]["id"])
            system.drain_queue()
            assert awaiting_answer.status == "approved"
            assert not system.execute_sql("SELECT id, error FROM jobs WHERE failures > 0")


def test_reindex_restores_design_wait_and_stop_and_runs_lost_split_once(create_system, run_kit, simulate_data_loss):
    system = create_system({".slopkit/config.ts": 'export default { approvePlans: true, docs: "off" }'}, start=False)
    commit_call = call_git_commit(".slopkit/plans/epics/part/EPIC.md", "---\nspec: whole\n---\n# A part\n\nDo it.")

    def respond_as_scaffolder(conversation):
        if is_verdict_required(conversation):
            return call_tool("ask_human", question="?")
        return select_next_reply(conversation, commit_call, reply_with_text("Split."))

    system.role_scripts["scaffolder"] = respond_as_scaffolder
    system.role_scripts["tester"] = blocking_script = BlockingScript()
    with system.run_services():
        planned = system.open_merge_request(["kit::task"])
        spec = system.open_merge_request(files={SPEC_PATH: "# The whole\n\nDo it.\n"}, title="The whole")
        system.drain_queue()
        stopped = system.open_merge_request(["status::testing"])
        with blocking_script:
            post_note_and_wait_for_reply(stopped, "@kit stop")
            system.drain_queue()

    with simulate_data_loss(system):
        spec.merge()
        expected_state = read_gitlab_state(planned, stopped)
        assert f"{SPEC_PATH} was merged, and not split" in run_kit("reindex").stdout
        with system.run_services():
            assert read_gitlab_state(planned, stopped) == expected_state
            assert "part" in run_kit("show", "group/project:whole").stdout
            planned.update_labels("design::approved")
            post_note_and_wait_for_reply(stopped, "@kit retry")
            system.drain_queue()
            assert planned.status == "approved"
            assert stopped.status == "approved"
            assert len(system.list_turns("planner")) == 1

    with simulate_data_loss(system):
        previous_turn_count = len(system.list_turns())
        run_kit("reindex")
        with system.run_services():
            assert len(system.list_turns()) == previous_turn_count
            assert get_latest_job(system, "scaffolder")["state"] is None
            assert "part" in run_kit("show", "group/project:whole").stdout


def test_reindex_reports_missing_project(create_system, run_kit):
    create_system(start=False)
    assert "has Kit Agency's labels" in run_kit("reindex", code=2).stderr
    assert "no/such: not rebuilt" in run_kit("reindex", "no/such", code=2).stdout
