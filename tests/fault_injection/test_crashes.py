"""The worker is killed just before, or just after, the first write of each kind that a scenario makes.

Its successors alternate between two hosts, so half of them have none of its files.
"""

import itertools
import threading

import pytest

from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from tests.fault_injection.harness import DEFAULT_CONFIG
from tests.fault_injection.processes import wait_until
from tests.fault_injection.scenarios import Scenario
from tests.support.system_harness import MergeRequestClient, respond_with_approval

pytestmark = [pytest.mark.faults, pytest.mark.timeout(1800)]
EPIC_DIRECTORY = ".slopkit/plans/epics/big"
TIMEOUT_SECONDS = 900


class CrashInjector:
    """Kills the worker at the first `crash_count` writes of each of `kinds`, or of every kind if that is None."""

    def __init__(self, harness, crash_point, *, kinds=None, crash_count=1):
        self._harness, self._kinds, self._crash_count = harness, kinds, crash_count
        self._crashed_kinds, self._hosts, self._lock = [], itertools.cycle("ba"), threading.Lock()
        harness.start_services("a")
        setattr(harness.recorder, crash_point, self._crash_worker)

    def _crash_worker(self, write):
        processes, recorder = self._harness.processes, self._harness.recorder
        with self._lock:
            is_selected = self._kinds is None or write.kind in self._kinds
            if not is_selected or self._crashed_kinds.count(write.kind) >= self._crash_count:
                return False
            self._crashed_kinds.append(write.kind)
            # Lanes write concurrently. A worker that was just killed at another write has crashed at this one too.
            if write.worker.is_alive():
                processes.kill_process(write.worker)
                wait_until(lambda: not recorder.in_flight_count, "the killed worker's other writes to finish")
                processes.expire_leases(write.worker)
                processes.start_worker(next(self._hosts))
        return True

    def assert_recovery(self, expected_kinds):
        """Assert that no invariant is violated, and that a worker crashed at each of `expected_kinds`."""
        violations = self._harness.list_violations(TIMEOUT_SECONDS)
        print(*self._crashed_kinds, *violations, sep="\n")
        assert violations == []
        assert set(expected_kinds) - set(self._crashed_kinds) == set()


@pytest.fixture(params=["before_write", "after_write"])
def start_crashing_system(request, create_fault_harness):
    """Return a function that starts the services, and returns their harness and a CrashInjector with `options`."""

    def start_system(config=DEFAULT_CONFIG, **options):
        harness = create_fault_harness(config, KIT_JOB_RETRIES=100, KIT_BACKOFF_SECONDS=0)
        return harness, CrashInjector(harness, request.param, **options)

    return start_system


def test_review_loop_recovers_from_a_crash_at_every_effect(start_crashing_system):
    harness, injector = start_crashing_system(f"{DEFAULT_CONFIG}, cycleLimit: 9")
    scenario = harness.add_scenario("one_rejection").submit_work()
    harness.processes.drain_queue(TIMEOUT_SECONDS)
    expected_statuses = ["planning", "developing", "review", "changes-requested", "review", "testing", "approved"]
    assert scenario.status_history == expected_statuses
    scenario.mention_role("reviewer")
    scenario.post_command()
    scenario.push_commit()
    harness.add_scenario("blocked").submit_work()
    injector.assert_recovery(
        [
            *(f"PUT merge_requests status::{status}" for status in (*expected_statuses, "blocked")),
            "PUT merge_requests title",
            "PUT merge_requests reviewer_ids",
            "POST graphql",
            "push case",
            "POST merge_requests/notes status",
            "PUT merge_requests/notes status",
            "POST merge_requests/notes blocked",
            "POST merge_requests/discussions finding",
            "PUT merge_requests/discussions",
            "POST merge_requests/discussions/notes reply",
            "POST merge_requests/discussions/notes command",
            "POST merge_requests/award_emoji",
            "POST merge_requests/notes/award_emoji",
            "POST merge_requests/approve",
            "POST merge_requests/unapprove",
            "POST statuses success",
            "POST statuses skipped",
        ]
    )
    assert scenario.statuses == ["approved"]


def test_pending_gate_recovers_from_a_crash(start_crashing_system):
    """A pending gate is posted only where "Pipelines must succeed" is on."""
    kinds = ["POST statuses pending", "POST statuses skipped"]
    harness, injector = start_crashing_system(kinds=kinds)
    system, settings = harness.system, {"only_allow_merge_if_pipeline_succeeds": True}
    system.api.put(f"/projects/{system.project.id}", json=settings).raise_for_status()
    scenario = harness.add_scenario().submit_work()
    injector.assert_recovery(kinds)
    client = MergeRequestClient(system, scenario.merge_request.iid)
    assert client.get_gate_status(scenario.commits[0]) == "skipped"
    assert client.get_gate_status() == "pending"  # the head has no CI pipeline


def test_crash_during_split_opens_no_duplicate(start_crashing_system):
    kinds = [
        "POST issues kit::task",
        "push new kit/case",
        "POST merge_requests kit::task",
        "POST issues kit::epic",
        "POST issues/notes result",
        "PUT issues text",
    ]
    harness, injector = start_crashing_system(kinds=kinds, crash_count=2)
    system, tasks, split_requests = harness.system, [harness.add_scenario("blocked") for _ in range(3)], []

    def generate_reply(conversation):
        if conversation.role != "scaffolder":
            return harness.generate_reply(conversation)
        if conversation.tool_calls:
            return reply_with_text("Three tasks.")
        split_requests.append(conversation)
        template, commands = r"# %s\n\n## Acceptance criteria\n\n- It works\n", []
        for task in tasks:
            directory = f"{EPIC_DIRECTORY}/tasks/{task.name}"
            commands += [f"mkdir -p {directory}", f"printf '{template}' {task.name} > {directory}/TASK.md"]
        return call_tool("shell", command="; ".join([*commands, "git add -A", "git commit -m Split"]))

    harness.script = generate_reply
    system.commit_to_default_branch({f"{EPIC_DIRECTORY}/EPIC.md": "# A large feature\n\nDo it.\n"})
    injector.assert_recovery(kinds)
    assert len(system.project.merge_requests) == 3
    assert len(system.project.issues) == 4
    assert len(split_requests) == 1
    [result_note] = [note.body for note in system.project.issues[1].notes.values() if not note.system]
    for task in tasks:
        assert f"{task.merge_request.reference} `{task.name}`" in result_note


def test_submission_and_sync_recover_from_a_crash_at_every_effect(start_crashing_system):
    kinds = [
        "POST issues/award_emoji",
        "PUT issues text",
        "POST issues/notes reply",
        "POST issues kit::task",
        "push new kit/issue",
        "POST merge_requests kit::task",
        "push case",
        "POST repository/commits/comments",
        "POST issues/notes sync",
        "PUT issues close",
    ]
    harness, injector = start_crashing_system(kinds=kinds)
    system, gitlab, project = harness.system, harness.system.gitlab, harness.system.project
    harness.add_scenario("blocked").submit_work("issue")
    harness.processes.drain_queue(TIMEOUT_SECONDS)
    pushed_task, closed_task = harness.add_scenario("blocked").submit_work("file"), Scenario(system, "blocked")
    invalid_sha = gitlab.commit(project, system.maintainer, "broken", {".slopkit/config.ts": "export {"})
    harness.processes.drain_queue(TIMEOUT_SECONDS)
    comment = gitlab.add_note(pushed_task.issues[0], system.maintainer, "A remark for the notes.")
    harness.scenarios.append(closed_task)
    closed_task.submit_work("file")
    harness.processes.drain_queue(TIMEOUT_SECONDS)
    harness.scenarios.remove(closed_task)  # the invariants apply to open merge requests
    MergeRequestClient(system, closed_task.merge_request.iid).update(state_event="close")
    injector.assert_recovery(kinds)
    notes_file = gitlab.read_file(project, f".slopkit/plans/all/tasks/{pushed_task.name}/notes.md", pushed_task.name)
    assert notes_file.decode().count(comment.body) == 1
    assert sum(write.path.endswith(f"{invalid_sha}/comments") for write in harness.recorder.writes) == 1
    assert closed_task.issues[0].state == "closed"


@pytest.mark.parametrize("push_access_level", [30, 40], ids=["bot_can_push", "bot_cannot_push"])
def test_merge_train_and_docs_pass_recover_from_a_crash_at_every_effect(start_crashing_system, push_access_level):
    """The train merges through GitLab's API, even if the bot may push to the target branch."""
    kinds = ["push case", "PUT merge_requests/merge", "push new kit/docs", "POST merge_requests kit::docs"]
    harness, injector = start_crashing_system("test: 'true', train: ['task']", kinds=kinds)
    system, scenario = harness.system, harness.add_scenario()

    def generate_reply(conversation):
        if conversation.role == "documenter":
            commit_docs = call_tool("shell", command="echo New. > README.md; git commit -am Docs")
            return select_next_reply(conversation, commit_docs)
        if "# Update the docs" in conversation.text:
            return respond_with_approval(conversation)
        return harness.generate_reply(conversation)

    harness.script = generate_reply
    url = f"/projects/{system.project.id}/protected_branches"
    protection = {"name": "main", "merge_access_level": 30, "push_access_level": push_access_level}
    system.api.delete(f"{url}/main").raise_for_status()
    system.api.post(url, json=protection).raise_for_status()
    system.gitlab.commit(system.project, system.maintainer, scenario.name, {"early": "x"})
    system.commit_to_default_branch({".slopkit/moved": "The train must merge this into the source branch."})
    scenario.submit_work(status="review")
    injector.assert_recovery(kinds)
    [_, docs_merge_request] = system.project.merge_requests.values()
    assert scenario.merge_request.state == "merged"
    assert docs_merge_request.label_names == ["kit::docs", "status::approved"]
    assert "push main" not in {write.kind for write in harness.recorder.writes}
