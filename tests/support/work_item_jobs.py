"""Helpers for system tests of the jobs that open work items."""

from kit_core.text.markers import parse_marker
from kit_simulator.model import call_tool
from tests.support.automation import list_project_resources
from tests.support.system_harness import MergeRequestClient

NO_DOCS_FILES = frozendict({".slopkit/config.ts": "export default { docs: 'off' }"})


def index_merge_requests(system, **query):
    """Return the project's merge requests by work item id, or by title for one without a work item."""
    return {
        parse_marker(row["description"]).get("item", row["title"]): MergeRequestClient(system, row["iid"])
        for row in list_project_resources(system, **query)
    }


def list_issue_comments(system, iid):
    return [note["body"] for note in list_project_resources(system, f"issues/{iid}/notes") if not note["system"]]


def list_work_item_comments(system, item_id):
    """Return the comments on the issue of the work item `item_id`."""
    issues = list_project_resources(system, "issues")
    [issue] = [issue for issue in issues if parse_marker(issue["description"]).get("item") == item_id]
    return list_issue_comments(system, issue["iid"])


def build_task_source(body="Do it.", blocked_by=""):
    return f"---\nblocked_by: [{blocked_by}]\n---\n# A task\n\n{body}\n\n## Acceptance criteria\n\n- It works\n"


def stop_tasks_at_planning(system):
    """Make the planner ask a question, so that no task proceeds."""
    system.role_scripts["planner"] = lambda _: call_tool("ask_human", question="May I?")
