"""The path from a label to an approval, and the rules of the status machine."""

from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from kit_simulator.sample import FILES, FIRST_TASK, generate_reply
from tests.support.merge_request_scenarios import ask_question, block_role, build_script, send_project_request
from tests.support.system_harness import call_set_status, is_verdict_required, respond_with_approval

FORWARD_STATUSES = ["planning", "developing", "review", "testing", "approved"]


def test_task_label_runs_every_role_until_approval(create_system):
    system = create_system(FILES)
    system.role_scripts = dict.fromkeys(("planner", "developer", "reviewer", "tester"), generate_reply)
    mr = system.open_merge_request(title=f"Draft: {FIRST_TASK.title}", description=FIRST_TASK.description)
    mr.update_labels("kit::task,unrelated")
    system.drain_queue()

    assert mr.status_history == [
        "planning",
        "developing",
        "review",
        "changes-requested",
        "review",
        "testing",
        "approved",
    ]
    assert sorted(mr.labels) == ["kit::task", "status::approved", "unrelated"]
    assert mr.approvers == ["agency"]
    assert mr.get_gate_status() == "success"
    assert mr.get_json()["draft"] is False
    assert mr.read_file("shop/discount.py") == FIRST_TASK.code
    assert [emoji["name"] for emoji in mr.get_json("/award_emoji")] == ["eyes"]
    [finding] = [thread["notes"][0] for thread in mr.threads if thread["notes"][0]["resolvable"]]
    assert (finding["position"]["new_path"], finding["position"]["new_line"]) == ("shop/discount.py", 2)
    assert finding["resolved"]
    assert len(mr.bot_notes) == 1
    assert mr.status_note.count("| failed | passed | proven |") == 2
    assert "Cycle 2 of 5" in mr.status_note


def test_second_turn_continues_session_of_first_turn(system):
    verdicts = iter([call_set_status("changes-requested", "Name it better."), call_set_status("testing")])
    system.role_scripts["reviewer"] = lambda _: next(verdicts)
    system.open_merge_request(["kit::task"], description="A memorable task.")
    system.drain_queue()

    first_turn, second_turn = system.list_turns("developer")
    assert second_turn.prompts[0] == first_turn.prompt
    assert "Name it better." in second_turn.prompt
    assert "A memorable task." not in second_turn.prompt
    assert "Changes since your last turn" in system.list_turns("reviewer")[1].prompt


def test_cycle_limit_blocks_and_only_user_label_unblocks(system):
    def request_review_on_mention(conversation):
        if is_verdict_required(conversation):
            return respond_with_approval(conversation)
        return select_next_reply(conversation, call_set_status("review"), reply_with_text("I may not."))

    system.role_scripts["reviewer"] = build_script(call_set_status("changes-requested", "Never good enough."))
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    assert mr.status == "blocked"
    assert mr.status_history.count("review") == 5
    assert "asked for `changes-requested`" in mr.bot_notes[-1]
    assert "blocking: Never good enough." in mr.bot_notes[-1]
    assert mr.bot_notes[-1].startswith("@maintainer")

    system.role_scripts["developer"] = request_review_on_mention
    mr.post_note("@kit-developer continue")
    system.drain_queue()
    assert mr.status == "blocked"
    assert "I may not." in mr.bot_notes[-1]
    for bot in (system.other_bot, system.bot):
        mr.update_labels("status::developing", "status::blocked", user=bot)
        system.drain_queue()
        assert mr.status == "blocked"
    assert len(system.list_turns("reviewer")) == 5

    del system.role_scripts["reviewer"]
    mr.update_labels("status::review")
    system.drain_queue()
    assert mr.status == "approved"
    assert "Cycle 1 of 5" in mr.status_note


def test_removing_blocked_label_restores_previous_status(system):
    system.role_scripts["tester"] = build_script(call_set_status("blocked", "I need a database."))
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    assert "I need a database." in mr.bot_notes[-1]
    del system.role_scripts["tester"]
    mr.update_labels(remove="status::blocked")
    system.drain_queue()
    assert mr.status_history[-3:] == ["blocked", "testing", "approved"]


def test_developer_mentioned_during_testing_cannot_approve(system):
    system.role_scripts["tester"] = ask_question
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    system.role_scripts["developer"] = build_script(call_set_status("approved"))
    mr.post_note("@kit-developer approve this")
    system.drain_queue()
    assert mr.status == "testing"
    assert mr.approvers == []
    assert "Legal statuses: blocked" in system.conversations[-1].tool_calls[0].result


def test_question_suspends_status_until_user_answers(system):
    def plan_after_answer(conversation):
        if "Blue" in conversation.prompt:
            return respond_with_approval(conversation)
        return call_tool("ask_human", question="Which colour?")

    system.role_scripts["planner"] = plan_after_answer
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    system.run_sweep()
    assert mr.status == "planning"
    assert len(system.list_turns()) == 1
    assert "@maintainer Which colour?" in mr.bot_notes[0]
    assert "Waits for an answer" in mr.status_note
    mr.post_note("Blue.")
    system.drain_queue()
    assert mr.status_history == FORWARD_STATUSES


def test_missing_verdict_blocks_after_one_reminder(system):
    system.role_scripts["planner"] = lambda _: reply_with_text("I think we are done.")
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    assert mr.status == "blocked"
    assert len(system.conversations) == 2
    assert "without a verdict" in mr.bot_notes[0]


def test_push_after_approval_is_reviewed_and_rebase_is_not(system):
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    system.commit_to_default_branch({"elsewhere.txt": "Other work.\n"})
    system.api.put(f"{mr.url}/rebase").raise_for_status()
    system.drain_queue()
    assert mr.status_history == FORWARD_STATUSES
    assert mr.approvers == ["agency"]
    assert mr.get_gate_status() == "success"
    assert f"clean checkout of {mr.head_sha[:8]}: passed" in mr.status_note

    approved_sha = mr.head_sha
    reviewer_turn = block_role(system, "reviewer")
    mr.push_files({"src/more.txt": "More.\n"})
    with reviewer_turn:
        assert mr.status == "review"
        assert mr.approvers == []
        assert mr.get_gate_status() != "success"
        assert mr.get_gate_status(approved_sha) != "success"
    system.drain_queue()
    assert mr.status_history == [*FORWARD_STATUSES, "review", "testing", "approved"]
    assert mr.approvers == ["agency"]


def test_push_during_review_voids_verdict(system):
    reviewer_turn = block_role(system, "reviewer")
    mr = system.open_merge_request(["kit::task"])
    with reviewer_turn:
        mr.push_files({"src/late.txt": "A late change.\n"})
    system.drain_queue()
    assert mr.status_history == FORWARD_STATUSES
    assert ["A late change." in turn.prompt for turn in system.list_turns("reviewer")] == [False, True]


def test_user_status_set_during_turn_takes_precedence(system):
    developer_turn = block_role(system, "developer")
    mr = system.open_merge_request(["kit::task"])
    with developer_turn:
        mr.update_labels("status::blocked")
    system.drain_queue()
    assert mr.status == "blocked"
    assert system.list_turns("reviewer") == []


def test_user_label_added_during_label_write_takes_precedence(system):
    def add_user_label():
        system.gitlab.set_labels(system.project.merge_requests[mr.iid], system.maintainer, add=["status::proposed"])

    mr = system.open_merge_request()
    planner_turn = block_role(system, "planner")
    mr.update_labels("kit::task")
    with planner_turn:
        system.gitlab.faults.before("PUT", r"/merge_requests/\d+$", add_user_label)
    system.drain_queue()
    assert mr.status == "proposed"
    assert system.list_turns("developer") == []


def test_approved_label_without_verdicts_adds_no_approval(system):
    mr = system.open_merge_request(["kit::task", "status::approved"])
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.approvers == []
    assert mr.get_gate_status() is None
    assert system.conversations == []


def test_approve_plans_setting_requires_design_label_from_user(system):
    system.commit_config("approvePlans: true, docs: 'off'")
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    mr.update_labels("design::approved", user=system.other_bot)
    system.run_sweep()
    assert mr.status == "planning"
    assert "design::approved" in mr.bot_notes[0]
    mr.update_labels(remove="design::approved")
    mr.update_labels("design::approved")
    system.drain_queue()
    assert mr.status_history == FORWARD_STATUSES
    assert len(system.list_turns("planner")) == 1


def test_user_thread_on_approved_diff_requests_changes(system):
    mr = system.open_merge_request(["kit::task"], files={"src/a.txt": "One line.\n"})
    system.drain_queue()
    position = {"position_type": "text", "new_path": "src/a.txt", "old_path": "src/a.txt", "new_line": 1}
    thread = {"body": "Make it two.", "position": position | mr.get_json()["diff_refs"]}
    system.api.post(f"{mr.url}/discussions", json=thread).raise_for_status()
    system.drain_queue()
    assert mr.status_history == [*FORWARD_STATUSES, "changes-requested", "review", "testing", "approved"]
    assert ["Make it two." in turn.prompt for turn in system.list_turns("developer")] == [False, True]


def test_removing_status_label_skips_pending_gate(system):
    # The cache is not invalidated, since the worker must read this setting again by itself.
    send_project_request(system, "PUT", only_allow_merge_if_pipeline_succeeds=True)
    system.role_scripts["reviewer"] = ask_question
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    assert mr.get_gate_status() == "pending"
    mr.update_labels(remove="status::review")
    system.drain_queue()
    system.run_sweep()
    assert mr.status == ""
    assert mr.get_gate_status() == "skipped"


def test_label_added_by_bot_starts_no_work(system):
    for user in (system.other_bot, system.bot):
        system.open_merge_request().update_labels("kit::task", user=user)
    system.drain_queue()
    system.run_sweep()
    assert system.conversations == []


def test_sweep_replaces_webhooks_and_ignores_events_before_connection(create_system):
    system = create_system(start=False)
    old_mr = system.open_merge_request(["kit::task"])
    old_mr.post_note("@kit-reviewer an old request")
    system.clock.advance(seconds=5)
    with system.run_services():
        system.project.hooks.clear()
        labeled_mr, unlabeled_mr = system.open_merge_request(["kit::task"]), system.open_merge_request()
        unlabeled_mr.post_note("@kit-reviewer what do you think?")
        system.run_sweep()
        system.run_sweep()
        assert labeled_mr.status_history == FORWARD_STATUSES
        assert len(unlabeled_mr.bot_notes) == 1
        assert old_mr.status_history == []
        assert old_mr.bot_notes == []

        system.clock.advance(minutes=3)
        system.run_sweep()
        unlabeled_mr.post_note("@kit-reviewer one")
        system.run_sweep()
        system.clock.advance(seconds=50)
        unlabeled_mr.post_note("@kit-reviewer two, which does not change updated_at")
        system.run_sweep()
        assert len(unlabeled_mr.bot_notes) == 3


def test_turn_and_idle_sweep_stay_within_request_limits(system):
    def count_api_requests():
        return sum(request.username == "agency" for request in system.gitlab.requests)

    setup_request_count = count_api_requests()
    system.open_merge_request(["kit::task"])
    system.drain_queue()
    assert count_api_requests() - setup_request_count <= 4 * 20  # four turns
    system.clock.advance(minutes=3)
    system.run_sweep()
    previous_request_count = count_api_requests() + len(system.gitlab.git_requests)
    system.run_sweep()
    assert count_api_requests() + len(system.gitlab.git_requests) - previous_request_count <= 5


def test_sweep_restarts_status_without_job(system):
    system.role_scripts["planner"] = ask_question
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    system.execute_sql(
        "UPDATE merge_requests "
        "SET workflow_state = workflow_state - 'question_turn_key', waiting = NULL, requires_human = false"
    )
    del system.role_scripts["planner"]
    system.clock.advance(minutes=10)
    system.execute_sql(
        "UPDATE key_values SET value = jsonb_set(value, '{at}', to_jsonb(%s::text)) WHERE name = 'sweep'",
        system.clock().isoformat(),
    )
    system.run_sweep()
    assert mr.status_history == FORWARD_STATUSES


def test_invalid_config_defers_turn_and_reports_line_number(system):
    system.commit_config("\ntets: 'true'")
    mr = system.open_merge_request(["kit::task"])
    system.drain_queue()
    assert ".slopkit/config.ts:2" in mr.status_note
    assert len(mr.bot_notes) == 1
    assert system.conversations == []
    system.commit_config("test: 'true', docs: 'off'")
    system.drain_queue()
    assert mr.status == "approved"


def test_role_model_overrides_project_model(system):
    system.commit_config(
        "model: 'openai-chat/general', agents: { reviewer: { model: 'anthropic/critic' } }, docs: 'off'"
    )
    system.open_merge_request(["kit::task"])
    system.drain_queue()
    assert [turn.model for turn in system.list_turns()] == ["general", "general", "critic", "general"]
