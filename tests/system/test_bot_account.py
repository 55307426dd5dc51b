"""The operator replaces the bot's account after it has approved a merge request."""

import pytest

from kit_core.domain.gitlab import DEVELOPER_ACCESS
from kit_simulator.model import select_next_reply
from tests.support.system_harness import call_set_status


def create_approved_merge_request(system):
    with system.run_services():
        merge_request = system.open_merge_request(["kit::task", "status::review"])
        system.drain_queue()
    return merge_request


def replace_bot_account(system, monkeypatch, *, is_bot):
    system.bot = system.gitlab.add_user("agency-2", bot=is_bot)
    system.project.members[system.bot] = DEVELOPER_ACCESS
    monkeypatch.setenv("KIT_GITLAB_TOKEN", system.bot.token)


def request_blocked_status(conversation):
    return select_next_reply(conversation, call_set_status("blocked"))


@pytest.mark.parametrize("is_former_user_deleted", [False, True])
def test_new_account_keeps_approval_until_patch_changes(create_system, monkeypatch, is_former_user_deleted):
    system = create_system(start=False)
    merge_request, former_user = create_approved_merge_request(system), system.bot
    replace_bot_account(system, monkeypatch, is_bot=True)
    if is_former_user_deleted:
        system.gitlab.delete_user(former_user)
        del system.project.merge_requests[merge_request.iid].approvals[former_user]

    with system.run_services():
        assert merge_request.status == "approved"
        assert "agency-2" in merge_request.approvers
        assert len(system.list_turns()) == 2

        system.role_scripts["reviewer"] = request_blocked_status
        merge_request.push_files({"src/unreviewed": "x"})
        system.drain_queue()
        assert merge_request.status == "blocked"
        assert merge_request.approvers == []
        assert "blocked" in merge_request.status_note


def test_former_approval_that_cannot_be_reset_is_reported(create_system, monkeypatch):
    system = create_system(start=False)
    merge_request = create_approved_merge_request(system)
    replace_bot_account(system, monkeypatch, is_bot=False)  # GitLab lets only a bot user reset approvals
    system.role_scripts["reviewer"] = request_blocked_status
    with system.run_services():
        merge_request.push_files({"src/unreviewed": "x"})
        system.drain_queue(skip=system.SHORT_SKIP_INTERVAL)
        assert merge_request.status == "blocked"
        assert any("Do not rely on it" in note["body"] for note in merge_request.get_json("/notes"))
