"""Projects that were enrolled by a manually added webhook, without `kit connect`."""

from contextlib import closing

from kit_console.project_setup.connection import ConnectSettings, connect_gitlab_project
from kit_core.domain.gitlab import MAINTAINER_ACCESS
from kit_core.gitlab.client import GitLabClient
from kit_core.settings import GitLabSettings
from tests.support.system_harness import DEFAULT_PROJECT_FILES, WEBHOOK_SECRET

FILES_WITH_CI = DEFAULT_PROJECT_FILES | {".gitlab-ci.yml": "unit: {script: make}\n"}


def add_webhook(system):
    return system.gitlab.add_hook(system.project, f"{system.installation.acceptor_url}/webhook", token=WEBHOOK_SECRET)


def test_agents_do_not_push_until_maintainer_connects_project(system):
    system.project = project = system.gitlab.add_project("group/second", files=FILES_WITH_CI, members=system.members)
    system.api.post(f"/projects/{project.id}/variables", json={"key": "DEPLOY_KEY", "value": "x"}).raise_for_status()
    add_webhook(system)
    merge_request = system.open_merge_request(["kit::task", "status::developing"])
    original_head = merge_request.head_sha
    system.drain_queue()
    assert merge_request.head_sha == original_head
    assert system.list_turns() == []
    [wait_note] = merge_request.bot_notes
    assert "`kit connect`" in wait_note

    with closing(GitLabClient(GitLabSettings(gitlab_token=system.maintainer.token))) as maintainer_client:
        system.run_coroutine(
            connect_gitlab_project(
                maintainer_client, project.id, ConnectSettings(), db=system.installation.db, variable_policy="accept"
            )
        )
    system.drain_queue()
    assert merge_request.status == "approved"


def test_agents_do_not_push_while_group_variables_are_unreadable(system):
    members = system.members | {system.bot: MAINTAINER_ACCESS}
    system.project = system.gitlab.add_project("group/second", files=FILES_WITH_CI, members=members)
    add_webhook(system)
    system.gitlab.faults.fail("GET", r"/groups/.*/variables", 403, times=None)
    system.open_merge_request(["kit::task", "status::developing"])
    system.drain_queue()
    assert system.list_turns() == []


def test_webhook_test_event_starts_no_work_on_old_commits(system):
    system.project = system.gitlab.add_project("group/second", files=DEFAULT_PROJECT_FILES, members=system.members)
    for filename in ("a", "b", "c"):
        system.commit_to_default_branch({f"src/{filename}": "old work\n"})
    hook = add_webhook(system)
    system.api.post(f"/projects/{system.project.id}/hooks/{hook.id}/test/push_events").raise_for_status()
    system.drain_queue()
    system.run_sweep()
    assert system.list_turns() == []

    system.commit_to_default_branch({"src/d": "new work\n"})
    system.drain_queue()
    assert [turn.role for turn in system.list_turns()] == ["documenter"]
