"""A reviewer's findings, and the threads that they open."""

from kit_simulator.model import call_tool
from tests.support.merge_request_scenarios import (
    REVIEW_LABELS,
    ask_question,
    block_role,
    build_script,
)
from tests.support.system_harness import call_set_status, respond_with_approval


def call_report_finding(severity, title):
    return call_tool("report_finding", severity=severity, title=title, path="src/a", line=1)


def test_only_blocking_finding_allows_request_for_changes(system):
    system.role_scripts["reviewer"] = build_script(
        call_report_finding("nit", "A typo"), call_set_status("changes-requested"), call_set_status("testing")
    )
    mr = system.open_merge_request(REVIEW_LABELS, files={"src/a": "teh\n"})
    system.drain_queue()
    assert mr.status_history == ["review", "testing", "approved"]
    assert [thread["notes"][0]["resolved"] for thread in mr.threads if "A typo" in thread["notes"][0]["body"]] == [True]


def test_later_review_repeats_no_open_or_dismissed_finding(system):
    def ask_in_second_turn(conversation):
        return respond_with_approval(conversation) if len(conversation.prompts) == 1 else ask_question(conversation)

    finding_calls = [call_report_finding("blocking", "Too slow"), call_report_finding("blocking", "Too long")]
    system.role_scripts["reviewer"] = build_script(*finding_calls, call_set_status("changes-requested"))
    developer_turn = block_role(system, "developer", ask_in_second_turn)
    mr = system.open_merge_request(REVIEW_LABELS, files={"src/a": "x\n"})
    with developer_turn:
        [thread_id] = [thread["id"] for thread in mr.threads if "Too slow" in thread["notes"][0]["body"]]
        system.api.put(f"{mr.url}/discussions/{thread_id}", json={"resolved": True}).raise_for_status()
    system.drain_queue()
    last_request = [request for request in system.conversations if request.role == "reviewer"][-1]
    assert "A person closed" in last_request.tool_calls[0].result
    assert "is the open finding" in last_request.tool_calls[1].result
    assert sum("blocking:" in note for note in mr.bot_notes) == 2
