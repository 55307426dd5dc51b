"""The planning and idle modes, and how `kit next` reports them."""

from kit_simulator.model import call_tool, combine_replies, reply_with_text, select_next_reply
from tests.support.automation import (
    build_automation_files,
    commit_and_drain,
    invoke_cli,
    invoke_cli_json,
    list_failed_jobs,
    list_merge_requests,
    list_project_resources,
    run_periodic_tasks,
)
from tests.support.system_harness import respond_with_approval

PROPOSAL_TEMPLATE = "---\nrisk: {}\nmodel: a/expensive\n---\n# {}\n\nFound.\n\n## Acceptance criteria\n\n- It is so\n"


def set_proposals(system, **proposals):
    """Make the scaffolder commit `proposals`, which has a risk and a title for each task id."""
    writes = [
        call_tool(
            "write", path=f".slopkit/plans/idle/tasks/{task_id}/TASK.md", content=PROPOSAL_TEMPLATE.format(risk, title)
        )
        for task_id, (risk, title) in proposals.items()
    ]
    commit = call_tool("shell", command="git add -A && git commit -m Propose")
    system.role_scripts["scaffolder"] = lambda conversation: select_next_reply(
        conversation, combine_replies(*writes), commit, reply_with_text("Proposed.")
    )


def test_idle_project_makes_no_model_or_gitlab_request(system):
    merge_request = system.open_merge_request(["kit::task", "status::proposed"])
    system.drain_queue()
    job_query = "SELECT id FROM jobs ORDER BY id"
    initial_jobs, initial_request_count = system.execute_sql(job_query), len(system.gitlab.requests)
    for _ in range(7):
        run_periodic_tasks(system, days=1)
    assert system.execute_sql(job_query) == initial_jobs
    assert len(system.gitlab.requests) == initial_request_count

    system.run_sweep()
    assert system.model.requests == []
    assert system.execute_sql("SELECT * FROM spend") == []
    assert merge_request.status == "proposed"
    assert invoke_cli("next") == (
        0,
        "Project: group/project\nMode:    rest\nRole:    -\nTask:    -\n"
        "Reason:  1 proposed for a person to promote; modes.plan is off; modes.idle is off\n",
    )
    assert invoke_cli("next", "no/such")[0] == 2


def test_proposed_tasks_are_planned_once_and_stay_proposed(create_system):
    system = create_system(build_automation_files("modes: { plan: true }"))
    invoke_cli("project", "pause", "group/project")
    merge_requests = [system.open_merge_request(["kit::task", "status::proposed"]) for _ in range(2)]
    system.drain_queue()
    run_periodic_tasks(system)
    assert invoke_cli_json("next")["projects"][0]["reason"] == "The project is paused"
    assert system.conversations == []

    invoke_cli("project", "resume", "group/project")
    for _ in range(3):
        run_periodic_tasks(system)
    assert [turn.role for turn in system.list_turns()] == ["planner"] * 2
    assert [merge_request.status_history for merge_request in merge_requests] == [["proposed"]] * 2
    rows = system.execute_sql("SELECT workflow_state FROM merge_requests")
    assert [row["workflow_state"]["plan"] for row in rows] == ["Done."] * 2
    assert list_failed_jobs(system) == []


def test_proposals_are_limited_deduplicated_and_promoted_by_risk(create_system):
    system = create_system(build_automation_files(), start=False)
    set_proposals(system, a=("medium", "Split the cart module"), b=("low", "Test refunds"), c=("low", "Fix the guide"))
    with system.run_services():
        system.commit_config("docs: 'off', modes: { idle: true, maxProposals: 2, promote: ['low'] }")
        system.drain_queue()
        run_periodic_tasks(system)
        declined, promoted = list_merge_requests(system)
        assert declined.status == "proposed"
        assert promoted.status == "approved"
        assert "a/expensive" not in declined.read_file(".slopkit/plans/idle/tasks/idle-a/TASK.md")

        declined.update(state_event="close")
        system.drain_queue()
        run_periodic_tasks(system, days=3)
        assert "has not changed" in invoke_cli_json("next", "group/project")["projects"][0]["reason"]
        assert len(system.list_turns("scaffolder")) == 1

        set_proposals(
            system, d=("low", "Split cart modules"), e=("low", "Test the refunds"), f=("high", "Name the tax")
        )
        system.role_scripts["planner"] = respond_with_approval
        commit_and_drain(system, {"README.md": "News.\n"})
        run_periodic_tasks(system)
        assert "- Split the cart module (declined)" in system.list_turns("scaffolder")[1].prompt
        assert [row["title"] for row in list_project_resources(system)][2:] == ["Draft: Name the tax"]
        assert list_failed_jobs(system) == []
