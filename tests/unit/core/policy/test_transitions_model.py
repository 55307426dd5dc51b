"""Compares the status machine with a reference model that has only a status and a cycle count, and no label events."""

from datetime import UTC, datetime

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kit_core.domain.gitlab import LabelEvent, User
from kit_core.domain.status import Status
from kit_core.policy.label_history import replay_label_history
from kit_core.policy.transitions import TransitionRequest, resolve_transition

USER, OWN_BOT, OTHER_BOT = User(1, "maintainer"), User(2, "agency"), User(3, "triage")
CYCLE_LIMIT = 3
# The responsible role of each status, and the statuses that the role may request.
TURNS = {
    "planning": ("planner", ["developing"]),
    "developing": ("developer", ["review"]),
    "review": ("reviewer", ["testing", "changes-requested"]),
    "testing": ("tester", ["approved", "changes-requested"]),
    "changes-requested": ("developer", ["review"]),
}
STATUSES = st.sampled_from(list(Status))


class TaskStateMachine(RuleBasedStateMachine):
    """One task. Each rule ends with the worker's reconciliation of the labels."""

    def __init__(self):
        super().__init__()
        self.events = [LabelEvent(1, "kit::task", True, USER, datetime.now(UTC))]
        self.labels = set()
        self.expected_status = self.status_before_block = Status.PLANNING
        self.additions_since_block = []
        self.running_job = None  # its role, and the status event under which the job started
        self.is_job_superseded = False
        self.reconcile_labels()

    @property
    def label_state(self):
        return replay_label_history(
            self.events,
            own_event_ids={event.id for event in self.events if event.user is OWN_BOT},
            user_event_ids={event.id for event in self.events if event.user is USER},
        )

    @property
    def expected_cycle_count(self):
        return max(self.additions_since_block.count("review"), self.additions_since_block.count("testing"))

    def write_labels(self, user, added=(), removed=()):
        """Update the labels as `user`. As in GitLab, only an effective change creates an event."""
        changes = [(status, True) for status in added if status not in self.labels]
        changes += [(status, False) for status in sorted(removed) if status in self.labels]
        for status, is_added in changes:
            self.labels ^= {status}
            self.events.append(LabelEvent(len(self.events) + 1, status.label, is_added, user, datetime.now(UTC)))
            if is_added:
                self.additions_since_block = [] if status == "blocked" else [*self.additions_since_block, status]

    def reconcile_labels(self):
        if status := self.label_state.pending_status or self.label_state.status:
            self.write_labels(OWN_BOT, [status], self.labels - {status})

    def set_expected_status(self, status):
        self.expected_status, self.is_job_superseded = status, True
        if status != "blocked":
            self.status_before_block = status

    @rule(status=STATUSES, should_remove_others=st.booleans())
    def set_status_as_user(self, status, should_remove_others):
        if status not in self.labels:
            self.write_labels(USER, [status], self.labels if should_remove_others else ())
            self.set_expected_status(status)
            self.reconcile_labels()

    @precondition(lambda self: self.expected_status == "blocked")
    @rule()
    def remove_block_as_user(self):
        self.write_labels(USER, removed=[Status.BLOCKED])
        self.set_expected_status(self.status_before_block)
        self.reconcile_labels()

    @rule(status=STATUSES)
    def add_or_remove_label_as_other_bot(self, status):
        self.write_labels(OTHER_BOT, [status], self.labels & {status})
        self.reconcile_labels()

    @precondition(lambda self: self.expected_status in TURNS)
    @rule()
    def start_job(self):
        self.running_job = (self.label_state.role, self.label_state.status_event_id)
        self.is_job_superseded = False
        assert self.label_state.role == TURNS[self.expected_status][0]

    @precondition(lambda self: self.running_job)
    @rule(data=st.data(), concurrent_status=st.none() | STATUSES)
    def finish_job(self, data, concurrent_status):
        """End the running job. A user adds `concurrent_status` between the worker's last read and its write."""
        (role, status_event_id), self.running_job = self.running_job, None
        allowed_statuses = TURNS.get(self.expected_status, ("", ["review"]))[1]
        requested_status = data.draw(st.sampled_from(allowed_statuses).map(Status) | STATUSES)
        expected = None
        if not self.is_job_superseded and requested_status in (*allowed_statuses, "blocked"):
            expected = Status.BLOCKED if self.expected_cycle_count >= CYCLE_LIMIT else requested_status
        request = TransitionRequest(role, requested_status, status_event_id)
        new_status = resolve_transition(self.label_state, request, cycle_limit=CYCLE_LIMIT).status
        assert new_status == expected
        if new_status:
            previous_labels = set(self.labels)
            user_status = None if concurrent_status in previous_labels else concurrent_status
            if user_status:
                self.write_labels(USER, [user_status])
            self.write_labels(OWN_BOT, [new_status], previous_labels)
            self.set_expected_status(user_status or new_status)
            self.reconcile_labels()

    @invariant()
    def check_state_matches_model(self):
        assert self.label_state.status == self.expected_status
        assert self.labels == {self.expected_status}
        if self.expected_status != "blocked":
            assert self.label_state.cycle_count == self.expected_cycle_count


TaskStateMachine.TestCase.settings = settings(derandomize=True, max_examples=100, stateful_step_count=30, deadline=None)
test_status_machine_matches_reference_model = TaskStateMachine.TestCase
