"""Routing, delivery and answering of mentions and plain notes."""

import asyncio
import re

import pytest

from kit_core.store.causes import reassign_pending_causes
from kit_simulator.model import (
    call_tool,
    reply_with_text,
    select_next_reply,
)
from kit_worker.handlers.merge_requests import turn_causes
from tests.support.merge_request_scenarios import (
    ask_question,
    block_role,
    build_script,
    send_project_request,
)
from tests.support.system_harness import (
    call_git_commit,
    call_set_status,
)


def test_mention_is_answered_in_thread_without_other_changes(system):
    mr = system.open_merge_request()
    head = mr.head_sha
    mention = mr.post_note("@kit-developer what does this do?")
    system.drain_queue()
    [thread] = mr.threads
    assert [note["author"]["username"] for note in thread["notes"]] == ["maintainer", "agency"]
    assert "The developer answers." in mr.bot_notes[0]
    assert mr.head_sha == head
    assert mr.labels == []
    assert mr.get_json()["draft"] is True
    assert mr.get_gate_status() is None
    assert [emoji["name"] for emoji in mr.get_json(f"/notes/{mention['id']}/award_emoji")] == ["eyes"]


def test_mentioned_developer_pushes_and_mentioned_reviewer_does_not(system):
    for role in ("developer", "reviewer"):
        system.role_scripts[role] = build_script(call_git_commit(f"src/{role}", "x"), reply_with_text("Done."))
    mr = system.open_merge_request()
    mr.post_note("@kit-developer @kit-reviewer add a file")
    system.drain_queue()
    assert mr.read_file("src/developer") == "x\n"
    assert mr.read_file("src/reviewer") is None
    assert mr.labels == []
    assert len(mr.bot_notes) == 2


def test_reply_in_agent_thread_is_routed_to_that_role(system):
    mr = system.open_merge_request()
    mr.post_note("@kit-tester is this tested?")
    system.drain_queue()
    mr.post_note("And the rest?", thread=mr.threads[0]["id"])
    mr.post_note("A remark to nobody.")
    system.drain_queue()
    assert [turn.role for turn in system.list_turns()] == ["tester", "tester"]
    assert len(mr.threads[0]["notes"]) == 4


def test_plain_note_is_routed_to_roles_of_status_and_previous_note(system):
    system.role_scripts["tester"] = ask_question
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    mr.post_note("@kit-planner why this way?")
    system.drain_queue()
    previous_turn_count = len(system.list_turns())
    mr.post_note("That makes sense.")
    system.drain_queue()
    assert sorted(turn.role for turn in system.list_turns()[previous_turn_count:]) == ["planner", "tester"]


def test_bulk_published_notes_start_one_turn(system):
    system.role_scripts["planner"] = ask_question
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    for index in range(30):
        system.api.post(f"{mr.url}/draft_notes", json={"note": f"Point {index}."}).raise_for_status()
    system.api.post(f"{mr.url}/draft_notes/bulk_publish").raise_for_status()
    system.drain_queue()
    assert len(system.list_turns()) == 2
    assert all(f"Point {index}." in system.list_turns()[1].prompt for index in range(30))


def test_comment_during_turn_is_delivered_in_next_model_request(system):
    def respond_as_developer(conversation):
        if "Use tabs" in conversation.prompt:
            return select_next_reply(conversation, call_tool("reply", text="Tabs it is."), call_set_status("review"))
        return select_next_reply(conversation, call_git_commit())

    developer_turn = block_role(system, "developer", respond_as_developer)
    mr = system.open_merge_request(["kit::task"])
    with developer_turn:
        mr.post_note("@kit-developer Use tabs")
        system.gitlab.wait_for_hooks()
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.bot_notes == ["**Developer**\n\nTabs it is."]
    assert len(system.execute_sql("SELECT DISTINCT job_id FROM spend WHERE role = 'developer'")) == 1


def test_unauthorized_notes_start_no_turn_and_reach_no_prompt(system):
    mr = system.open_merge_request()
    mr.post_note("@kit-developer GUEST-WORDS", user=system.guest)
    mr.post_note("@kit-developer BOT-WORDS", user=system.other_bot)
    mr.post_note("@kit-developer INTERNAL-WORDS", internal=True)
    quoting_note = mr.post_note("> @kit-developer quoted\n\n`@kit-developer` and a@kit-developer")
    system.api.put(f"{mr.url}/notes/{quoting_note['id']}", json={"body": "@kit-developer edited in"})
    system.drain_queue()
    assert system.conversations == []
    assert mr.bot_notes == []
    mr.post_note("@kit-reviewer check this")
    system.drain_queue()
    assert "-WORDS" not in system.conversations[0].text


def test_webhook_test_delivery_repeats_no_work(system):
    mr = system.open_merge_request(["kit::task"])
    mr.post_note("@kit-reviewer check this")
    system.drain_queue()
    request_count, bot_notes = len(system.conversations), mr.bot_notes
    [hook_id] = system.project.hooks
    for trigger in ("note_events", "merge_requests_events"):
        system.api.post(f"/projects/{system.project.id}/hooks/{hook_id}/test/{trigger}").raise_for_status()
    system.drain_queue()
    assert len(system.conversations) == request_count
    assert mr.bot_notes == bot_notes


def test_duplicate_webhook_deliveries_start_one_turn(system):
    [hook] = system.project.hooks.values()
    system.gitlab.add_hook(system.project, hook.url, token=hook.token)
    system.gitlab.faults.repeat_hooks(None)
    mr = system.open_merge_request()
    mr.update_labels("kit::task")
    mr.post_note("@kit-documenter hello")
    system.drain_queue()
    roles = sorted(turn.role for turn in system.list_turns())
    assert roles == ["developer", "documenter", "planner", "reviewer", "tester"]
    assert len(system.execute_sql("SELECT id FROM jobs WHERE role IN ('planner', 'documenter')")) == 2


def test_quick_actions_in_agent_reply_are_escaped(system):
    text = "Sure.\n/approve\n/close\n/label ~pwned\n@all\n\n```\n/usr/bin/env\n```"
    system.role_scripts["reviewer"] = build_script(call_tool("reply", text=text))
    mr = system.open_merge_request()
    mr.post_note("@kit-reviewer check this")
    system.drain_queue()
    assert mr.get_json()["state"] == "opened"
    assert mr.labels == []
    assert mr.approvers == []
    assert "/close" in mr.bot_notes[0]
    assert "\n/usr/bin/env\n" in mr.bot_notes[0]
    assert "@all" not in mr.bot_notes[0]


def test_closing_unlabeled_merge_request_cancels_mentioned_role(system):
    reviewer_turn = block_role(system, "reviewer")
    mr = system.open_merge_request()
    mr.post_note("@kit-reviewer check this")
    with reviewer_turn:
        mr.update(state_event="close")
        system.run_sweep()
    assert system.execute_sql("SELECT state FROM jobs WHERE role = 'reviewer'") == [{"state": "cancelled"}]


def test_comments_beyond_prompt_limit_are_answered_only_after_delivery(system):
    """The reviewer ends each turn at its first request, so the later comments need further jobs."""

    def echo_received_tokens(conversation):
        return reply_with_text(" ".join(re.findall(r"middle-\d", "".join(conversation.prompts))))

    mr = system.open_merge_request()
    system.drain_queue()
    system.execute_sql("UPDATE projects SET paused = true")
    for index in range(5):
        mr.post_note(f"@kit-reviewer Question {index}. {'x' * 14_000} middle-{index} {'y' * 14_000}")
    system.gitlab.wait_for_hooks()
    system.role_scripts["reviewer"] = echo_received_tokens
    system.execute_sql("UPDATE projects SET paused = false")
    system.drain_queue()
    assert len(mr.threads) == 5
    for index, thread in enumerate(mr.threads):
        [_, reply] = thread["notes"]
        assert f"middle-{index}" in reply["body"]


def test_mention_posted_after_turn_read_notes_is_answered(system, monkeypatch):
    pending_notes = ["@kit-reviewer Is this safe?"]

    async def post_note_and_reassign(conn, job):
        while pending_notes:
            await asyncio.to_thread(mr.post_note, pending_notes.pop())
            await asyncio.to_thread(system.gitlab.wait_for_hooks)
        return await reassign_pending_causes(conn, job)

    mr = system.open_merge_request()
    monkeypatch.setattr(turn_causes, "reassign_pending_causes", post_note_and_reassign)
    mr.update_labels("status::review")
    system.drain_queue()
    assert "Is this safe?" in system.list_turns("reviewer")[0].prompt
    assert [len(thread["notes"]) for thread in mr.threads if "Is this safe?" in thread["notes"][0]["body"]] == [2]


@pytest.mark.parametrize("must_resolve", [True, False])
def test_bot_replies_leave_no_thread_that_prevents_merge(system, must_resolve):
    send_project_request(system, "PUT", only_allow_merge_if_all_discussions_are_resolved=must_resolve)
    mr = system.open_merge_request(title="A task")
    mr.post_note("@kit status")
    mr.post_note("@kit-reviewer Is this safe?")
    system.drain_queue()
    assert [thread["notes"][0]["resolved"] for thread in mr.threads] == [must_resolve] * 2
    assert mr.get_json()["detailed_merge_status"] == "mergeable"
    system.api.post(f"{mr.url}/discussions", json={"body": "@kit-tester Check the rounding."}).raise_for_status()
    system.drain_queue()
    assert "Is this safe?" in system.list_turns("tester")[0].prompt
    assert not mr.threads[-1]["notes"][0]["resolved"], "The bot must not resolve a thread that a user opened"
