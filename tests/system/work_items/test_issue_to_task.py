"""The job that converts a labeled issue, or one that mentions a role, to a task."""

import pytest

from tests.support.automation import list_project_resources
from tests.support.work_item_jobs import (
    NO_DOCS_FILES,
    index_merge_requests,
    list_issue_comments,
    list_work_item_comments,
    stop_tasks_at_planning,
)


@pytest.mark.parametrize("trigger", ["label", "mention", "lost webhook"])
def test_submitted_issue_is_closed_by_new_merge_request(create_system, trigger):
    system = create_system(NO_DOCS_FILES)
    issue = system.gitlab.add_issue(system.project, system.guest, "It crashes", description="On Mondays.")
    if trigger == "lost webhook":
        system.project.hooks.clear()
    if trigger == "mention":
        system.gitlab.add_note(issue, system.maintainer, "@kit-developer please fix this")
    else:
        system.gitlab.set_labels(issue, system.maintainer, add=["kit::task"])
    system.drain_queue()
    system.run_sweep()
    [merge_request] = index_merge_requests(system).values()
    assert merge_request.status == "approved"
    assert "On Mondays." in system.list_turns("developer")[0].prompt

    merge_request.merge()
    system.run_sweep()
    assert [row["state"] for row in list_project_resources(system, "issues")] == ["closed"]
    assert len(list_project_resources(system)) == 1


def test_confidential_issue_and_guest_mention_open_no_merge_request(system):
    confidential_issue = system.gitlab.add_issue(
        system.project, system.maintainer, "A hole", labels=["kit::task"], confidential=True
    )
    guest_issue = system.gitlab.add_issue(system.project, system.guest, "Mine")
    system.gitlab.add_note(guest_issue, system.guest, "@kit-developer go")
    system.run_sweep()
    system.run_sweep()
    [refusal] = list_issue_comments(system, confidential_issue.iid)
    assert "confidential" in refusal
    assert list_project_resources(system) == []


def test_password_in_issue_is_redacted_from_task_and_reported(create_system):
    system = create_system(NO_DOCS_FILES)
    stop_tasks_at_planning(system)
    description = "It fails on postgresql://shop:Rk4wN8xT2qLv@db/shop"
    issue = system.gitlab.add_issue(
        system.project, system.maintainer, "Export", description=description, labels=["kit::task"]
    )
    system.drain_queue()
    [merge_request] = index_merge_requests(system).values()
    assert "shop:[redacted]@db" in merge_request.read_file(".slopkit/plans/issues/tasks/issue-1/TASK.md")
    assert description in issue.description
    assert sum("A credential was left out" in body for body in list_work_item_comments(system, "issue-1")) == 1
