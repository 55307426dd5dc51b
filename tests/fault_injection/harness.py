"""One installation under test, with its processes, its scenarios and the record of its writes."""

import re

from tests.fault_injection.invariants import list_violations
from tests.fault_injection.processes import ProcessManager, wait_until
from tests.fault_injection.recorder import WriteRecorder
from tests.fault_injection.scenarios import Scenario

DEFAULT_CONFIG = """test: "! grep -rs BUG src", docs: 'off'"""
_MAX_SWEEP_COUNT = 5


class FaultHarness:
    """A test can replace `script`, which answers the model's requests."""

    def __init__(self, system, postgres, directory, disabled_safeguard):
        self.system, self.postgres = system, postgres
        self.processes = ProcessManager(system, directory, disabled_safeguard)
        self.recorder = WriteRecorder(system, self.processes)
        self.scenarios, self.suspended_workers, self.pushes = [], [], []
        self.base_sha = system.project.repository.branches["main"]
        self.script = self.generate_reply
        system.gitlab.state.push_listeners.append(self.pushes.append)
        system.model.script = lambda conversation: self.script(conversation)

    def start_services(self, *hosts):
        """Start the acceptor, connect the project, and return a started worker for each of `hosts`."""
        self.processes.start_acceptor()
        self.processes.connect_project()
        workers = [self.processes.start_worker(host) for host in hosts]
        wait_until(lambda: all(map(self.processes.is_serving, workers)), "the workers to start")
        self.processes.run_sweep()
        self.processes.drain_queue()
        return workers

    def add_scenario(self, behavior="passing"):
        self.scenarios.append(scenario := Scenario(self.system, behavior))
        return scenario

    def generate_reply(self, conversation):
        """Return the reply of the scenario that the task's title names."""
        title = re.search(r"<task>\n# (.*)", conversation.prompts[0])[1]
        return next(scenario for scenario in self.scenarios if scenario.name in title).generate_reply(conversation)

    def wait_until_converged(self, timeout_seconds=120):
        """Wait until a whole sweep and the jobs that it enqueues write nothing to GitLab."""
        for _ in range(_MAX_SWEEP_COUNT):
            self.processes.drain_queue(timeout_seconds)
            write_count = len(self.recorder.writes)
            self.processes.run_sweep()
            self.processes.drain_queue(timeout_seconds)
            if write_count == len(self.recorder.writes):
                return
        raise AssertionError(f"Sweep {_MAX_SWEEP_COUNT} still wrote to GitLab: {self.recorder.writes[write_count:]}")

    def list_violations(self, timeout_seconds=120):
        """Wait for convergence, stop the processes, and return the violations of the invariants."""
        self.wait_until_converged(timeout_seconds)
        self.processes.stop_processes()
        return list_violations(self)

    def write_timeline(self):
        """Write all events in time order to the file `timeline`, for the diagnosis of a violation."""
        lines = [f"{time:%T.%f} {description}\n" for time, description in sorted(self._iter_events())]
        (self.processes.directory / "timeline").write_text("".join(lines))

    def _iter_events(self):
        for write in self.recorder.writes:
            yield write.at, f"{write.worker.pid} {write.kind} {write.path} {str(write.values)[:300]}"
        for attempt in self.system.execute_sql("SELECT attempts.*, role, flow FROM attempts JOIN jobs ON id = job_id"):
            name = "{pid} job {job_id}.{attempt} {lane} {role} {flow}".format_map(attempt)
            yield attempt["started_at"], f"{name} starts"
            if attempt["ended_at"]:
                yield attempt["ended_at"], f"{name} ends"
        for scenario in self.scenarios:
            if (merge_request := scenario.merge_request) is None:
                continue
            name = f"{scenario.name} {merge_request.reference}"
            for verdict in scenario.verdicts:
                yield verdict.at, f"{name} {verdict.role} requests {verdict.requested_status} at {verdict.head}"
            for event in merge_request.label_events:
                yield event.created_at, f"{name} {event.user.username} {event.action} {event.label.name}"
            for note in merge_request.notes.values():
                yield note.created_at, f"{name} {note.author.username} posts {note.body[:200]!r}"
