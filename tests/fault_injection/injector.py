"""Submits random scenarios while it injects faults into GitLab, the model, Postgres and the product's processes.

The seed determines the scenarios, the users' actions and the order of the faults. It does not determine their timing.
"""

import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from kit_simulator.model import hang_request, reply_with_error
from tests.fault_injection.processes import SHUTDOWN_TIMEOUT_SECONDS, wait_until
from tests.fault_injection.scenarios import ROLES

LEASE_SECONDS = 5
FAULT_INJECTION_SETTINGS = frozendict(
    KIT_LEASE_SECONDS=LEASE_SECONDS,
    KIT_SWEEP_SECONDS=45,
    KIT_MODEL_TIMEOUT_SECONDS=5,
    KIT_CONCURRENCY=3,
    KIT_BUDGET_PROJECT_DAY_USD=1e6,
    KIT_BUDGET_INSTALLATION_DAY_USD=1e6,
)
HOSTS = ("a", "a", "b")
MAX_ACTIVE_SCENARIO_COUNT = 8
WRITE_COUNT_PER_PROCESS_FAULT = 60
POLL_SECONDS = 0.1
STALL_TIMEOUT_SECONDS = 150  # with no write for this long, the unfinished scenarios count as stalled
BEHAVIOR_WEIGHTS = frozendict(passing=70, one_rejection=14, failing_test=8, blocked=6, endless_rejection=2)
ORIGIN_WEIGHTS = frozendict(label=88, file=6, issue=6)
MODEL_FAULTS = frozendict(
    {
        "429": reply_with_error(429, 1),
        "500": reply_with_error(500),
        "529": reply_with_error(529),
        "hang": hang_request(),
    }
)
MODEL_FAULT_RATE = 0.04
INITIAL_MODEL_FAULT_RATE = 0.5  # until each of MODEL_FAULTS has occurred once


@dataclass
class UserAction:
    """An action that runs `delay_seconds` after its merge request has had `status_count` statuses."""

    run_action: Callable[[], None]
    status_count: int
    delay_seconds: float

    @property
    def name(self):
        return getattr(self.run_action, "func", self.run_action).__name__


class FaultInjector:
    def __init__(self, harness, seed, scenario_count):
        self._harness, self._processes = harness, harness.processes
        self._seed, self._scenario_count = seed, scenario_count
        self._user_random, self._process_random, self._model_random = (
            random.Random(f"{seed} {index}") for index in range(3)
        )
        self._workload_finished = threading.Event()
        self._unused_model_faults = deque(MODEL_FAULTS)
        self.event_counts = Counter()

    def run_workload(self):
        """Run the scenarios under faults until all have a terminal status or stall. Then remove the faults."""
        harness = self._harness
        harness.start_services(*HOSTS)
        harness.script = self._generate_reply_or_fault
        gitlab_faults = self._add_gitlab_faults()
        with ThreadPoolExecutor(1) as executor:
            process_faults = executor.submit(self._inject_process_faults)
            try:
                self._run_scenarios(process_faults)
            finally:
                self._workload_finished.set()
            process_faults.result()
        harness.script = harness.generate_reply
        harness.system.gitlab.faults.clear()
        for fault in gitlab_faults:
            self.event_counts[f"GitLab: {fault.kind} {fault.status or ''}".strip()] += fault.hits

    # Faults of GitLab and the model

    def _add_gitlab_faults(self):
        faults, bot = self._harness.system.gitlab.faults, self._harness.system.bot
        # Each of these occurs exactly once, so that even the smallest run has every kind.
        single_faults = [
            *(faults.fail("*", "/merge_requests/", status, user=bot) for status in (429, 500, 502, 503)),
            faults.hang("*", "/merge_requests/", 2, user=bot),
            faults.lose_reply("POST", r"/notes$", user=bot),
            faults.drop_hooks(kind="merge_request"),
            faults.repeat_hooks(),
            faults.reorder_hooks(),
            faults.lag_head(2),
        ]
        lost_responses = [faults.lose_reply(method, "/api/|receive-pack", None, user=bot) for method in ("POST", "PUT")]
        for fault in lost_responses:
            fault.rate = 0.03
        api_rates = {"fail": 0.004, "rate_limit": 0.002, "hang": 0.002, "lose_reply": 0.002, "lag_head": 0.1}
        webhook_rates = {"drop_hooks": 0.1, "repeat_hooks": 0.1, "reorder_hooks": 0.1}
        random_faults = faults.randomize(self._seed, user=bot, seconds=2, **api_rates, **webhook_rates)
        return [*single_faults, *lost_responses, *random_faults]

    def _generate_reply_or_fault(self, conversation):
        unused_faults = self._unused_model_faults
        if self._model_random.random() >= (INITIAL_MODEL_FAULT_RATE if unused_faults else MODEL_FAULT_RATE):
            return self._harness.generate_reply(conversation)
        name = unused_faults.popleft() if unused_faults else self._model_random.choice(list(MODEL_FAULTS))
        self.event_counts[f"model: {name}"] += 1
        return MODEL_FAULTS[name]

    # Scenarios and users' actions

    def _choose_weighted(self, weights):
        return self._user_random.choices(list(weights), list(weights.values()))[0]

    def _plan_user_actions(self, scenario):
        """Return the queue of users' actions on `scenario`."""
        generator = self._user_random
        sequences = [
            *[[partial(scenario.mention_role, role)] for role in ROLES],
            *[[scenario.push_commit]] * 3,
            [scenario.post_comment],
            [scenario.post_command],
            [scenario.add_label],
            [partial(scenario.mention_as_guest, generator.choice(ROLES))],
            [partial(scenario.set_status, "review")],
            [partial(scenario.set_status, "changes-requested")],
            [partial(scenario.set_status, "blocked"), scenario.remove_blocked_label],
            [partial(scenario.set_status, "blocked"), *([scenario.push_commit] * generator.randrange(2))],
        ]
        actions = [action for _ in range(generator.randrange(4)) for action in generator.choice(sequences)]
        if len(self._harness.scenarios) == 1:  # so that even the smallest run has each main kind of action
            actions = [
                scenario.add_label,
                partial(scenario.mention_role, "developer"),
                scenario.push_commit,
                partial(scenario.set_status, "review"),
            ]
        status_counts = sorted(generator.randint(1, 5) for _ in actions)
        return deque(
            UserAction(action, status_count, delay_seconds=generator.random() * 3)
            for action, status_count in zip(actions, status_counts, strict=True)
        )

    def _submit_scenario(self):
        """Submit a random scenario, and return it with its users' actions."""
        behavior, origin = self._choose_weighted(BEHAVIOR_WEIGHTS), self._choose_weighted(ORIGIN_WEIGHTS)
        scenario = self._harness.add_scenario(behavior)
        actions = self._plan_user_actions(scenario)
        scenario.submit_work(origin)
        if (submitted_count := len(self._harness.scenarios)) % 20 == 0:
            print(f"{submitted_count} of {self._scenario_count} submitted", flush=True)
        return scenario, actions

    def _run_due_action(self, scenario, actions):
        """Count down the delay of the first of `actions` by one poll, and run it once the delay has passed."""
        if actions and (len(scenario.status_history) >= actions[0].status_count or scenario.has_terminal_status):
            actions[0].delay_seconds -= POLL_SECONDS
            if actions[0].delay_seconds < 0:
                action = actions.popleft()
                action.run_action()
                self.event_counts[f"user: {action.name}"] += 1

    def _run_scenarios(self, process_faults):
        """Return when all scenarios have ended, the writes have stalled, or the future `process_faults` has failed."""
        scenarios, writes, active = self._harness.scenarios, self._harness.recorder.writes, []
        write_count, last_write_time = 0, time.monotonic()
        while (active or len(scenarios) < self._scenario_count) and not process_faults.done():
            if len(active) < MAX_ACTIVE_SCENARIO_COUNT and len(scenarios) < self._scenario_count:
                active.append(self._submit_scenario())
            for scenario, actions in active:
                self._run_due_action(scenario, actions)
            active = [
                (scenario, actions) for scenario, actions in active if actions or not scenario.has_terminal_status
            ]
            if write_count != len(writes):
                write_count, last_write_time = len(writes), time.monotonic()
            elif time.monotonic() - last_write_time > STALL_TIMEOUT_SECONDS:
                return
            time.sleep(POLL_SECONDS)

    # Faults of processes

    def _inject_process_faults(self):
        """Inject every kind of fault once, and then more until the workload has finished.

        The interval is a number of writes, so that a slow machine gets no more faults than a fast one.
        """
        generator, writes = self._process_random, self._harness.recorder.writes
        interval = min(WRITE_COUNT_PER_PROCESS_FAULT, 2 * self._scenario_count)
        frequent_faults = [self._kill_worker, self._suspend_worker]
        rare_faults = [self._terminate_worker, self._kill_acceptor, self._restart_postgres, self._crash_postgres]
        all_faults = frequent_faults + rare_faults
        weighted_faults = all_faults + frequent_faults * 2
        queued_faults, is_first_round = generator.sample(all_faults, len(all_faults)), True
        while is_first_round or not self._workload_finished.is_set():
            due_write_count = len(writes) + generator.randint(interval // 2, interval * 3 // 2)
            while len(writes) < due_write_count and not self._workload_finished.wait(0.02):
                pass
            inject_fault = queued_faults.pop()
            inject_fault()
            self.event_counts[inject_fault.__name__.strip("_").replace("_", " ")] += 1
            if not queued_faults:
                queued_faults, is_first_round = generator.sample(weighted_faults, len(weighted_faults)), False

    def _choose_worker(self):
        """Return a random worker, preferring those that run a job."""
        rows = self._harness.system.execute_sql("SELECT pid FROM attempts WHERE ended_at IS NULL")
        workers = self._processes.live_workers
        assert len(workers) == len(HOSTS), "a worker exited without an injected fault"
        candidates = [worker for worker in workers if {"pid": worker.pid} in rows] or workers
        return candidates[int(self._process_random.random() * len(candidates))]

    def _start_successor(self, worker):
        successor = self._processes.start_worker(worker.host)
        wait_until(lambda: self._processes.is_serving(successor), "a new worker to start")

    def _kill_worker(self):
        worker = self._choose_worker()
        self._processes.kill_process(worker)
        self._start_successor(worker)

    def _terminate_worker(self):
        worker = self._choose_worker()
        worker.terminate()
        worker.join(SHUTDOWN_TIMEOUT_SECONDS)
        assert worker.exitcode == 0, f"a worker's exit code after SIGTERM was {worker.exitcode}: see {worker.name}"
        self._start_successor(worker)

    def _suspend_worker(self):
        worker = self._choose_worker()
        self._harness.suspended_workers.append(worker)
        self._processes.suspend_process(worker)
        time.sleep(LEASE_SECONDS * self._process_random.uniform(1, 2))
        self._processes.resume_process(worker)

    def _kill_acceptor(self):
        self._processes.kill_process(self._processes.acceptor)
        time.sleep(self._process_random.uniform(0, 3))
        self._processes.start_acceptor()

    def _restart_postgres(self):
        self._harness.postgres.stop()
        time.sleep(LEASE_SECONDS * self._process_random.uniform(0, 1.2))
        self._harness.postgres.start()

    def _crash_postgres(self):
        self._harness.postgres.crash()
        self._harness.postgres.start()
