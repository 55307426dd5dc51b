"""A scenario that the tests of all external agent programs share."""

import os
import shutil

from kit_simulator.model import reply_with_text, select_next_reply
from tests.support.system_harness import get_forward_status, is_verdict_required

_COMMIT_COMMAND = "mkdir -p src && echo line >> src/work && git add -A && git commit -qm Work && echo made-$((6 * 7))"


def assert_approval_across_data_loss(system, shell, verdict):
    """Assert that a task is approved, and is approved again after the worker's data directory is deleted.

    `shell(conversation, command)` and `verdict(conversation, status)` build tool calls with the program's tool names.
    Returns the developer's last model request.
    """

    def respond_as_role(conversation):
        assert is_verdict_required(conversation)
        status = get_forward_status(conversation)
        commit_calls = [shell(conversation, _COMMIT_COMMAND)] if status == "review" else []
        return select_next_reply(
            conversation, *commit_calls, verdict(conversation, status), reply_with_text("Finished.")
        )

    system.role_scripts = dict.fromkeys(("planner", "developer", "reviewer", "tester"), respond_as_role)
    with system.run_services():
        mr = system.open_merge_request(["kit::task"])
        system.drain_queue(timeout=600)
        _assert_approved(mr, expected_content="line\n")
    shutil.rmtree(os.environ["KIT_DATA_DIR"])
    with system.run_services():
        mr.update_labels(add="status::changes-requested")
        system.drain_queue(timeout=600)
        _assert_approved(mr, expected_content="line\nline\n")
        assert mr.get_gate_status() == "success"
    assert not system.execute_sql("SELECT id, flow, error FROM jobs WHERE failures > 0")
    return [conversation for conversation in system.conversations if conversation.role == "developer"][-1]


def _assert_approved(mr, expected_content):
    assert mr.status == "approved", mr.bot_notes
    assert mr.approvers == ["agency"]
    assert mr.read_file("src/work") == expected_content
