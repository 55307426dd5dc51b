"""Work stops when a merge request is merged or closed, or when its issue becomes confidential."""

from kit_simulator.model import call_tool
from tests.support.merge_request_scenarios import (
    DEVELOPING_LABELS,
    REVIEW_LABELS,
    block_role,
    open_with_blocked_developer,
    send_project_request,
)
from tests.support.system_harness import BlockingScript, MergeRequestClient


def test_merge_by_another_bot_cancels_turn(system):
    tester_turn = block_role(system, "tester")
    system.project.members[system.other_bot] = 40
    mr = system.open_merge_request(REVIEW_LABELS)
    with tester_turn:
        system.get_api_client(system.other_bot).put(f"{mr.url}/merge").raise_for_status()
        system.drain_queue()
    assert "is merged" in mr.status_note
    assert mr.approvers == []
    assert mr.get_gate_status() is None


def test_closing_at_budget_limit_leaves_no_job_or_checkout(create_system):
    system = create_system(KIT_BUDGET_JOB_REQUESTS=2)
    second_request = BlockingScript(lambda _: call_tool("shell", command="true"))

    def block_second_request(conversation):
        if conversation.tool_calls:
            return second_request(conversation)
        return call_tool("shell", command="touch ~/kept-file")

    system.role_scripts["developer"] = block_second_request
    mr = system.open_merge_request(DEVELOPING_LABELS)
    with second_request:
        system.gitlab.faults.drop_hooks(times=None)
        mr.update(state_event="close")
    system.drain_queue()
    assert system.execute_sql("SELECT id FROM jobs WHERE finished_at IS NULL") == []
    volume_names = system.run_coroutine(system.installation.dependencies.checkouts._backend.list_volumes())
    lane_volume_names = [name for name in volume_names if name.startswith("l")]
    assert lane_volume_names == []


def test_confidential_issue_blocks_and_discards_commits_and_sessions(system):
    issue = system.gitlab.add_issue(system.project, system.maintainer, "Login", description="The token is guessable.")
    mr, developer_turn = open_with_blocked_developer(system, description=f"Closes #{issue.iid}")
    head = mr.head_sha
    with developer_turn:
        send_project_request(system, "PUT", f"/issues/{issue.iid}", confidential=True)
    system.drain_queue()
    assert mr.status == "blocked"
    assert mr.head_sha == head
    assert system.execute_sql("SELECT name FROM sessions") == []
    assert "confidential" in mr.bot_notes[-1]


def test_sweep_cancels_running_turn_of_confidential_issue(system):
    planner_turn = block_role(system, "planner")
    issue = system.gitlab.add_issue(
        system.project, system.maintainer, "Login", description="Fix.", labels=["kit::task"]
    )
    with planner_turn:
        send_project_request(system, "PUT", f"/issues/{issue.iid}", confidential=True)
        system.run_sweep()
        assert MergeRequestClient(system, 1).status == "blocked"


def test_closing_cancels_turn_and_reopening_restarts_turn(system):
    mr, developer_turn = open_with_blocked_developer(system)
    head = mr.head_sha
    with developer_turn:
        mr.update(state_event="close")
        system.drain_queue()
    assert mr.head_sha == head
    assert mr.get_gate_status() in (None, "skipped")
    mr.update(state_event="reopen")
    system.drain_queue()
    assert mr.status == "approved"
