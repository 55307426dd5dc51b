"""The docs pass, which updates the documentation after commits to the default branch."""

import pytest

from kit_simulator.model import reply_with_text, select_next_reply
from tests.support.automation import commit_and_drain, list_merge_requests
from tests.support.system_harness import DEFAULT_PROJECT_FILES, call_git_commit, respond_with_approval


@pytest.mark.parametrize(
    ("merge_method", "should_squash", "is_push_first"),
    [("merge", False, True), ("merge", True, False), ("ff", False, False), ("ff", True, True)],
)
def test_burst_of_merges_starts_one_docs_pass(system, merge_method, should_squash, is_push_first):
    system.api.put(f"/projects/{system.project.id}", json={"merge_method": merge_method}).raise_for_status()
    system.gitlab.faults.reorder_hooks(None, kind="merge_request" if is_push_first else "push", seconds=0.1)
    for _ in range(2):
        system.open_merge_request(title="Work").merge(squash=should_squash)
    system.drain_queue()
    assert len(system.list_turns("documenter")) == 1
    assert len(list_merge_requests(system)) == 2


def test_only_one_docs_merge_request_is_open_and_merging_starts_no_further_pass(system):
    def write_docs(conversation):
        if "mr_set_status" in conversation.tools:
            return respond_with_approval(conversation)
        return select_next_reply(conversation, call_git_commit(), reply_with_text("Wrote."))

    system.role_scripts["documenter"] = write_docs
    for index in range(3):
        commit_and_drain(system, {f"code{index}": "x"})
    [first] = list_merge_requests(system)
    first.merge()
    system.drain_queue()
    [second] = list_merge_requests(system, state="opened")
    assert "code2" in system.list_turns("documenter")[1].prompt

    second.merge()
    commit_and_drain(system, {".slopkit/config.ts": DEFAULT_PROJECT_FILES[".slopkit/config.ts"] + "\n"})
    assert len(system.list_turns("documenter")) == 2
    assert list_merge_requests(system, state="opened") == []


def test_daily_docs_pass_waits_for_next_day(create_system):
    system = create_system({".slopkit/config.ts": "export default { docs: 'daily' }"})
    for index in range(3):
        commit_and_drain(system, {f"code{index}": "x"})
    assert len(system.list_turns("documenter")) == 1

    system.clock.advance(days=1)
    system.drain_queue()
    assert len(system.list_turns("documenter")) == 2
