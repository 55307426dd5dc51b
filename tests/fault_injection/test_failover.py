"""Each test injects one fault at a chosen point. A test of a safeguard also shows the violations without it."""

import threading
import time
from pathlib import Path

import pytest

from tests.fault_injection.invariants import FORWARD_STATUSES
from tests.fault_injection.processes import wait_until

TIMEOUT_SECONDS = 120


class BlockedModelRequest:
    """Blocks the first model request that matches `predicate`. Entering waits for it, and exiting releases it."""

    def __init__(self, harness, predicate=lambda conversation: True):
        self._harness, self._predicate = harness, predicate
        self._received, self._released = threading.Event(), threading.Event()
        harness.script = self._generate_reply

    def _generate_reply(self, conversation):
        if not self._received.is_set() and self._predicate(conversation):
            self._received.set()
            self._released.wait(TIMEOUT_SECONDS)
        return self._harness.generate_reply(conversation)

    def __enter__(self):
        assert self._received.wait(TIMEOUT_SECONDS), f"No matching model request within {TIMEOUT_SECONDS} s"

    def __exit__(self, *_):
        self._released.set()


def collect_violation_kinds(harness):
    return {violation.partition(":")[0] for violation in harness.list_violations()}


def test_successor_of_killed_worker_repeats_no_note_push_or_approval(create_fault_harness):
    harness = create_fault_harness(KIT_LEASE_SECONDS=3)
    scenario = harness.add_scenario()
    remaining_kinds = {"push case", "POST merge_requests/discussions/notes reply", "POST merge_requests/approve"}

    def kill_worker(write):
        if write.kind not in remaining_kinds:
            return False
        remaining_kinds.remove(write.kind)
        harness.processes.kill_process(write.worker)
        harness.processes.start_worker(f"new-{len(remaining_kinds)}")
        return True

    harness.start_services("a")
    harness.recorder.after_write = kill_worker
    scenario.submit_work().mention_role("developer")
    wait_until(lambda: scenario.has_terminal_status, "the approval")
    assert harness.list_violations() == []
    assert remaining_kinds == set()
    assert scenario.status_history == FORWARD_STATUSES
    assert [push.user.username for push in harness.pushes] == ["maintainer", "agency"]
    assert [verdict.role for verdict in scenario.verdicts] == ["planner", "developer", "reviewer", "tester"]


@pytest.mark.faults
@pytest.mark.parametrize(("successor_host", "is_checkout_lost"), [("a", False), ("b", True)])
def test_agent_of_killed_worker_resumes_on_any_host(create_fault_harness, successor_host, is_checkout_lost):
    harness = create_fault_harness()
    [worker], scenario = harness.start_services("a"), harness.add_scenario()
    blocked_request = BlockedModelRequest(
        harness, lambda conversation: conversation.role == "developer" and conversation.tool_calls
    )
    scenario.submit_work()
    with blocked_request:
        harness.processes.kill_process(worker)
    harness.processes.expire_leases(worker)
    harness.processes.start_worker(successor_host)
    assert harness.list_violations() == []
    prompts = str([request.conversation.prompts for request in harness.system.model.requests])
    assert ("another checkout" in prompts) == is_checkout_lost


@pytest.mark.faults
@pytest.mark.parametrize("is_guest", [False, True])
def test_mention_claimed_just_before_a_crash_is_authorized_and_answered(create_fault_harness, is_guest):
    harness = create_fault_harness()
    [worker], scenario, gitlab = harness.start_services("a"), harness.add_scenario(), harness.system.gitlab
    blocked_request = BlockedModelRequest(harness, lambda conversation: conversation.role == "developer")
    scenario.submit_work()
    with blocked_request:
        notes = scenario.merge_request.notes
        wait_until(lambda: any("developer is working" in note.body for note in list(notes.values())), "the status note")
        (scenario.mention_as_guest if is_guest else scenario.mention_role)("developer")
        gitlab.wait_for_hooks()
        crash = gitlab.faults.before("GET", "/discussions$", lambda: harness.processes.kill_process(worker))
    crash.wait()
    worker.join()
    harness.processes.expire_leases(worker)
    harness.processes.start_worker("a")
    assert harness.list_violations() == []


@pytest.mark.faults
def test_terminated_worker_keeps_its_lease_until_a_slow_write_finishes(create_fault_harness):
    harness = create_fault_harness()
    [worker], scenario = harness.start_services("a"), harness.add_scenario("blocked")
    scenario.submit_work()
    harness.processes.drain_queue()
    slow_write = harness.system.gitlab.faults.hang("POST", r"/discussions/\w+/notes$")
    scenario.mention_role("reviewer")
    slow_write.wait()
    successor = harness.processes.start_worker("b")
    wait_until(lambda: harness.processes.is_serving(successor), "the second worker to start")
    worker.terminate()
    time.sleep(5)  # enough for the successor to reply, if it could claim the job
    slow_write.cancel()
    assert harness.list_violations() == []


@pytest.mark.faults
def test_lost_response_does_not_duplicate_the_status_note(create_fault_harness):
    harness = create_fault_harness()
    harness.start_services("a")
    lost_response = harness.system.gitlab.faults.lose_reply("POST", r"/merge_requests/1/notes$")
    harness.add_scenario("blocked").submit_work()
    assert harness.list_violations() == []
    assert lost_response.hits == 1


@pytest.mark.faults
def test_sweep_finds_a_mention_that_directly_precedes_a_bot_note(create_fault_harness):
    harness = create_fault_harness()
    harness.start_services("a")
    scenario, faults = harness.add_scenario("blocked"), harness.system.gitlab.faults
    faults.drop_hooks(None, kind="note")
    faults.before("POST", r"/merge_requests/1/notes$", lambda: scenario.mention_role("reviewer"))
    scenario.submit_work()
    assert harness.list_violations() == []
    assert len(scenario.notes) == 1


@pytest.mark.faults
def test_repeated_worker_loss_blocks_the_merge_request_with_the_reason(create_fault_harness):
    harness = create_fault_harness(KIT_JOB_RETRIES=1)
    [worker], scenario = harness.start_services("a"), harness.add_scenario()
    blocked_request = BlockedModelRequest(harness)
    scenario.submit_work()
    for _ in range(2):
        with blocked_request:
            harness.processes.kill_process(worker)
        harness.processes.expire_leases(worker)
        blocked_request, worker = BlockedModelRequest(harness), harness.processes.start_worker("a")
    assert harness.list_violations() == []
    assert scenario.status_history == ["planning", "blocked"]


@pytest.mark.faults
@pytest.mark.parametrize(
    ("disabled_safeguard", "expected_kinds"), [(None, set()), ("fencing", {"duplicate", "overlap"})]
)
def test_fencing_stops_the_writes_of_a_resumed_worker(create_fault_harness, disabled_safeguard, expected_kinds):
    harness = create_fault_harness(disabled_safeguard=disabled_safeguard)
    [worker], scenario, processes = harness.start_services("a"), harness.add_scenario("blocked"), harness.processes
    scenario.submit_work()
    processes.drain_queue()
    blocked_request = BlockedModelRequest(harness)
    scenario.mention_role("reviewer")

    def try_suspend_outside_transaction():
        """Postgres would abort an idle transaction, which would end the attempt that must continue."""
        processes.resume_process(worker)
        time.sleep(0.2)
        processes.suspend_process(worker)
        time.sleep(0.2)
        query = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'kit' AND xact_start IS NOT NULL"
        return not harness.system.execute_sql(query)

    with blocked_request:
        wait_until(try_suspend_outside_transaction, "the worker to have no open transaction")
        processes.expire_leases(worker)
        processes.start_worker("b")
        processes.drain_queue()
    with Path(worker.name).open() as log:
        log.read()
        processes.resume_process(worker)
        wait_until(lambda: '"outcome":"lost"' in log.read(), "the old attempt to end")
    assert collect_violation_kinds(harness) == expected_kinds


@pytest.mark.faults
@pytest.mark.parametrize(("disabled_safeguard", "expected_kinds"), [(None, set()), ("deduplication", {"duplicate"})])
def test_retry_does_not_repeat_a_note_whose_response_was_lost(create_fault_harness, disabled_safeguard, expected_kinds):
    harness = create_fault_harness(disabled_safeguard=disabled_safeguard)
    harness.start_services("a")
    lost_response = harness.system.gitlab.faults.lose_reply("POST", r"/discussions/\w+/notes$")
    harness.add_scenario("blocked").submit_work().mention_role("reviewer")
    assert collect_violation_kinds(harness) == expected_kinds
    assert lost_response.hits == 1


@pytest.mark.faults
@pytest.mark.parametrize(
    ("disabled_safeguard", "expected_kinds"), [(None, set()), ("sweep", {"stalled", "unanswered"})]
)
def test_sweep_recovers_lost_webhooks(create_fault_harness, disabled_safeguard, expected_kinds):
    harness = create_fault_harness(disabled_safeguard=disabled_safeguard)
    harness.start_services("a")
    harness.system.gitlab.faults.drop_hooks(None)
    harness.add_scenario("blocked").submit_work().mention_role("reviewer")
    assert collect_violation_kinds(harness) == expected_kinds
