"""An approval is valid only while its patch, configuration and criteria are unchanged."""

import json

import pytest

from kit_simulator.model import select_next_reply
from tests.support.merge_request_scenarios import (
    NO_AUTOMATION_CONFIG,
    REVIEW_LABELS,
    ask_question,
    block_role,
    build_script,
    send_project_request,
)
from tests.support.system_harness import call_set_status

SERVICE_TEMPLATE = (
    "{}:\n  image: shop\n  replicas: 2\n  port: 80\n  auth: {}\n  logs: json\n  tls: true\n  timeout: 30\n"
)
CRITERIA_TEMPLATE = "Do the work.\n\n## Acceptance criteria\n\n- [{}] {}\n"


def render_deployment(staging_auth, production_auth, header=""):
    sections = SERVICE_TEMPLATE.format("staging", staging_auth) + SERVICE_TEMPLATE.format("production", production_auth)
    return {"deploy.yaml": header + sections}


def open_approved_merge_request(system, **fields):
    """Return an approved merge request, which stays in `review` if it returns there."""
    mr = system.open_merge_request(REVIEW_LABELS, **fields)
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.approvers == ["agency"]
    assert mr.get_gate_status() == "success"
    system.role_scripts["reviewer"] = ask_question
    return mr


def assert_in_review(mr):
    assert mr.status == "review"
    assert mr.approvers == []
    assert mr.get_gate_status() != "success"


def read_stored_state(system):
    [row] = system.execute_sql("SELECT workflow_state FROM merge_requests")
    return json.dumps(row["workflow_state"])


def count_check_jobs(system):
    return len(system.execute_sql("SELECT id FROM jobs WHERE flow = 'check'"))


def test_rebase_keeps_approval_and_moved_hunk_voids_approval(system):
    system.commit_config(NO_AUTOMATION_CONFIG, **render_deployment("required", "required"))
    mr = open_approved_merge_request(system, files=render_deployment("none", "required"))
    header = "# a\n# b\n# c\n# d\n"
    system.commit_to_default_branch(render_deployment("required", "required", header))
    system.api.put(f"{mr.url}/rebase").raise_for_status()
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_gate_status() == "success"
    assert len(system.list_turns("reviewer")) == 1
    mr.push_files(render_deployment("required", "none", header))
    system.drain_queue()
    assert_in_review(mr)


def test_force_push_to_target_that_enlarges_patch_voids_approval(system):
    parent = system.open_merge_request(branch="parent")
    repository = system.project.repository
    repository.set_ref("refs/heads/child", parent.head_sha)
    mr = system.open_merge_request(branch="child")
    mr.update(target_branch="parent", add_labels="kit::task,status::review")
    system.drain_queue()
    system.role_scripts["reviewer"] = ask_question
    system.clock.advance(minutes=5)
    system.run_sweep()
    assert mr.approvers == ["agency"]
    repository.set_ref("refs/heads/parent", repository.branches["main"])
    system.run_sweep()
    assert_in_review(mr)


def test_changed_test_command_voids_verdicts(system):
    mr = open_approved_merge_request(system)
    system.commit_config(f"{NO_AUTOMATION_CONFIG}, test: 'false'")
    system.drain_queue()
    assert_in_review(mr)
    assert "The earlier verdicts are void" in mr.status_note


def test_changed_environment_reruns_tests_without_review(system):
    config = f"""{NO_AUTOMATION_CONFIG}, test: 'test -z "$STRICT"'"""
    system.commit_config(config)
    mr = open_approved_merge_request(system)
    system.role_scripts["developer"] = ask_question
    system.commit_config(f"{config}, splitLimit: 3")
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_gate_status() == "success"
    assert count_check_jobs(system) == 0
    system.commit_config(f"{config}, env: {{ STRICT: '1' }}")
    system.drain_queue()
    assert mr.status == "changes-requested"
    assert mr.approvers == []
    assert len(system.list_turns("reviewer")) == 1
    assert mr.get_gate_status() != "success"


def test_test_command_change_during_testing_voids_verdict(system):
    tester_turn = block_role(system, "tester")
    mr = system.open_merge_request(REVIEW_LABELS)
    with tester_turn:
        system.role_scripts["reviewer"] = ask_question
        system.commit_config(f"{NO_AUTOMATION_CONFIG}, test: 'false'")
    system.drain_queue()
    assert "approved" not in mr.status_history
    assert_in_review(mr)


def test_changed_criterion_voids_verdicts_and_checked_box_does_not(system):
    mr = open_approved_merge_request(system, description=CRITERIA_TEMPLATE.format(" ", "It adds up"))
    mr.update(description=CRITERIA_TEMPLATE.format("x", "It adds up").replace("Do the work", "Do this work"))
    system.drain_queue()
    assert mr.status == "approved"
    mr.update(description=CRITERIA_TEMPLATE.format("x", "It rounds down"))
    system.drain_queue()
    assert_in_review(mr)


def test_changed_criterion_in_linked_issue_voids_verdicts(system):
    description = CRITERIA_TEMPLATE.format(" ", "Adds")
    issue = system.gitlab.add_issue(system.project, system.maintainer, "Totals", description=description)
    mr = open_approved_merge_request(system, description=f"Closes #{issue.iid}")
    system.clock.advance(minutes=5)
    system.run_sweep()
    send_project_request(system, "PUT", f"/issues/{issue.iid}", description=CRITERIA_TEMPLATE.format(" ", "Rounds"))
    system.run_sweep()
    assert_in_review(mr)


def test_reset_approval_is_restored_without_model_request(system):
    mr = open_approved_merge_request(system)
    system.clock.advance(minutes=5)
    system.run_sweep()
    system.get_api_client(system.other_bot).put(f"{mr.url}/reset_approvals").raise_for_status()
    system.run_sweep()
    assert mr.status == "approved"
    assert mr.approvers == ["agency"]
    assert len(system.list_turns()) == 2


@pytest.mark.parametrize(
    ("is_pushed", "expected_status", "expected_approvers"), [(False, "approved", ["agency"]), (True, "blocked", [])]
)
def test_restored_backup_keeps_approval_until_patch_changes(system, is_pushed, expected_status, expected_approvers):
    reviewer_turn = block_role(system, "reviewer")
    mr = system.open_merge_request(REVIEW_LABELS)
    with reviewer_turn:
        backup = read_stored_state(system)
    system.drain_queue()
    system.execute_sql("UPDATE merge_requests SET status = 'review', workflow_state = %s", backup)
    system.role_scripts["reviewer"] = build_script(call_set_status("blocked"))
    if is_pushed:
        mr.push_files({"unreviewed.txt": "x"})
    system.run_sweep()
    assert mr.status == expected_status
    assert mr.approvers == expected_approvers


def test_failed_label_write_does_not_repeat_approval(system):
    def fail_label_write(conversation):
        if not conversation.tool_calls:
            system.gitlab.faults.fail("PUT", r"/merge_requests/1$", 503, retry_after=600, user=system.bot)
        return select_next_reply(conversation, call_set_status("approved"))

    system.role_scripts["tester"] = fail_label_write
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    # A parked job does not hold its lane, so a reconciliation runs before the retry.
    system.execute_sql("UPDATE jobs SET state = 'parked' WHERE flow = 'test'")
    mr.update(reviewer_ids=[system.maintainer.id])
    system.drain_queue(timeout=30)
    assert mr.status == "testing"
    system.clock.advance(minutes=11)
    system.drain_queue()
    approval_notes = [note["body"] for note in mr.get_json("/notes") if note["system"] and "approved" in note["body"]]
    assert mr.status == "approved"
    assert approval_notes == ["approved this merge request"]


def test_reviewer_rejection_voids_earlier_tester_verdict(system):
    mr = open_approved_merge_request(system)
    system.role_scripts["reviewer"] = build_script(call_set_status("changes-requested"))
    system.role_scripts["developer"] = ask_question
    mr.update_labels("status::review")
    system.drain_queue()
    mr.update_labels("status::approved")
    system.drain_queue()
    assert mr.approvers == []


def test_restored_backup_does_not_replay_addressed_objection(system):
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    backup = read_stored_state(system)
    position = {"position_type": "text", "new_path": "a.txt", "new_line": 1}
    mr.push_files({"a.txt": "a\n"})
    system.drain_queue()
    body = {"body": "Rename this.", "position": position | mr.get_json()["diff_refs"]}
    system.api.post(f"{mr.url}/discussions", json=body).raise_for_status()
    system.drain_queue()
    assert mr.status_history.count("changes-requested") == 1
    system.execute_sql("UPDATE merge_requests SET workflow_state = %s", backup)
    system.run_sweep()
    assert mr.status == "approved"
    assert mr.status_history.count("changes-requested") == 1


def test_stored_test_result_without_check_basis_is_discarded(system):
    system.commit_config(f"{NO_AUTOMATION_CONFIG}, test: 'true'")
    mr = open_approved_merge_request(system)
    system.execute_sql("UPDATE merge_requests SET workflow_state = workflow_state - 'check_basis'")
    system.run_sweep()
    assert count_check_jobs(system) == 1
    assert mr.status == "approved"
    assert mr.get_gate_status() == "success"


def test_state_restored_from_status_note_has_head_timestamp(system):
    open_approved_merge_request(system)
    system.execute_sql("UPDATE merge_requests SET workflow_state = '{}'")
    system.run_sweep()
    assert json.loads(read_stored_state(system)).get("head_seen_at") is not None


def test_check_that_exceeds_disk_limit_requests_changes(create_system):
    system = create_system(KIT_SANDBOX_DISK_MB=5)
    command = "if test -f big; then head -c 9M /dev/urandom > large; sleep 40; fi"
    system.commit_config(f"{NO_AUTOMATION_CONFIG}, test: '{command}'")
    mr = open_approved_merge_request(system)
    system.role_scripts["developer"] = ask_question
    system.commit_to_default_branch({"big": "x"})
    system.api.put(f"{mr.url}/rebase").raise_for_status()
    system.drain_queue()
    assert mr.status == "changes-requested"


def test_head_reset_to_earlier_commit_is_tested_again(system):
    system.commit_config(f"{NO_AUTOMATION_CONFIG}, test: 'true'")
    mr = open_approved_merge_request(system)
    heads = []
    for index in range(2):
        mr.push_files({}, message=f"Empty commit {index}")
        system.drain_queue()
        heads.append(mr.head_sha)
    system.project.repository.set_ref(f"refs/heads/{mr.branch}", heads[0])
    system.run_sweep()
    assert "a person to merge" in mr.status_note
