"""What the worker has observed and concluded about a merge request, as stored between jobs."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from kit_core.domain.label_state import LabelState
from kit_core.domain.status import Kind, Status, get_required_verdicts

TestOutcome = Literal["passed", "failed", "skipped", "not run"]
# invalid: the pipeline has no jobs, as after a configuration error. missing: one is required, and none was created.
CiState = Literal["none", "running", "passed", "failed", "canceled", "manual", "skipped", "invalid", "missing"]


class CheckResult(BaseModel):
    """A run of the project's `test` by the worker, on a clean checkout of `sha`."""

    sha: str
    command: str
    passed: bool
    output: str = ""
    counts: str = ""  # from JUnit reports, if the project writes them
    skipped_directories: list[str] = []  # keys of `test` whose command did not run


class Proof(BaseModel):
    """An acceptance criterion, and the outcome of its test on the base (`before`) and on the head (`after`)."""

    criterion: str
    test: str = ""
    command: str = ""
    files: list[str] = []
    new_behaviour: bool = True
    before: TestOutcome = "not run"
    after: TestOutcome = "not run"

    @property
    def is_proven(self) -> bool:
        return self.after == "passed" and (self.before == "failed" or not self.new_behaviour)


class Verdict(BaseModel):
    """The reviewer's or the tester's decision on the patch whose identifier is `patch`."""

    patch: str
    passed: bool
    summary: str = ""


class DeliveredContext(BaseModel):
    """What a role received in its last turn. Its next prompt contains only what has changed since."""

    base: str
    head: str
    last_note_id: int
    task_digest: str = ""


class MergeRequestState(BaseModel):
    """The stored state of one merge request. Only jobs in its lane write it, one at a time."""

    # A field that is renamed without a migration fails validation, and does not silently take its default.
    model_config = ConfigDict(extra="forbid")

    # Read positions. A label event is authorized once, so it stays valid after its author leaves the project.
    last_label_event_id: int = 0
    user_label_event_ids: list[int] = []
    own_label_event_ids: list[int] = []  # GitLab deletes a revoked token's user, and its events then have no author
    last_read_note_id: int = 0

    # The current status and its turn.
    entered_event_id: int = 0  # the status event whose entry effects are complete
    turn_index: int = 0  # distinguishes turns within one status, such as the review of a newer patch
    restart_count: int = 0
    question_turn_key: str | None = None  # the turn in which an agent asked a user
    design_turn_key: str | None = None  # the turn whose plan awaits approval
    repair_reason: str = ""  # the failed pipeline, test or conflict that the author must repair
    repair_count: int = 0
    block_reason: str = ""
    requester: str | None = None

    # The patch and its results.
    source_branch: str | None = None
    target_branch: str | None = None
    head: str | None = None
    head_seen_at: datetime | None = None
    base: str | None = None  # the merge base of `head` and the target branch
    patch_id: str | None = None  # "<content digest>-<revision>": verdicts are valid while it is unchanged
    default_sha: str | None = None  # the default branch's commit from which both digests below were computed
    verdict_basis: str | None = None  # digest of the test command, flows and criteria that verdicts depend on
    check_basis: str | None = None  # digest of the configuration that `check` depends on
    is_basis_changed: bool = False  # the last verdicts were voided by a change of `verdict_basis`
    issue_iids: list[int] = []  # issues whose text is part of the task
    confidential_issue_iids: list[int] = []  # those for which the work has been stopped
    has_unreviewed_work: bool = False
    plan: str = ""
    verdicts: dict[Status, Verdict] = {}
    check: CheckResult | None = None
    proofs: list[Proof] = []
    weakened_tests: list[str] = []
    delivered_context: dict[str, DeliveredContext] = {}  # by role
    ci_state: CiState = "none"
    repaired_head: str | None = None  # the head for whose failed pipeline or conflict a repair was requested

    # The last writes to GitLab.
    is_approval_refused: bool = False
    posted_gate: tuple[str, str] | None = None  # the commit and the state of `kit/gate`
    own_gate_state: str | None = None  # the gate's state for `head`, if no other merge request had that head
    gate_pipeline_id: int | None = None
    is_gate_required: bool | None = None  # "Pipelines must succeed" when the gate was last computed
    reported_wait: str | None = None  # "<head>:<reason code>" about which a user was last notified

    def has_passed(self, status: Status) -> bool:
        """Return whether the role of `status` has passed the current patch."""
        verdict = self.verdicts.get(status)
        return verdict is not None and verdict.passed and verdict.patch == self.patch_id and bool(self.patch_id)

    def has_final_verdict(self, kind: Kind) -> bool:
        """Return whether the last role for `kind` has passed the current patch, as the bot's approval requires."""
        return self.has_passed(get_required_verdicts(kind)[-1])

    def has_all_verdicts(self, kind: Kind) -> bool:
        """Return whether every role for `kind` has passed the current patch, as the gate and the train require."""
        return all(map(self.has_passed, get_required_verdicts(kind)))

    @property
    def has_passed_check(self) -> bool:
        return self.check is not None and self.check.passed and self.check.sha == self.head

    def get_turn_key(self, label_state: LabelState) -> str:
        """Return the cause key of the turn that the status of `label_state` selects."""
        return f"status:{label_state.status_event_id}:{self.turn_index}"


class TurnSnapshot(BaseModel):
    """The merge request's state when a turn's flow began. A resumed job continues from it."""

    model_config = ConfigDict(extra="forbid")

    head: str
    target_sha: str
    patch_id: str | None
    status_event_id: int
    turn_key: str
    status: Status | None
    allowed_statuses: tuple[Status, ...]  # what the role may request besides `blocked`; the forward move is first
    requires_verdict: bool
    has_unreviewed_work: bool
    cause_keys: tuple[str, ...] = ()  # the causes in the first prompt; other notes are delivered later
    check_basis: str | None = None
