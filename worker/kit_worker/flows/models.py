"""Defines the input, the intermediate results and the result of a flow."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from pydantic import BaseModel

from kit_core.domain.config import AgentChoice
from kit_core.domain.findings import Finding
from kit_core.domain.merge_request_state import CheckResult, Proof
from kit_core.domain.status import Status
from kit_core.errors import KitError


@dataclass(frozen=True, slots=True)
class PromptComment:
    """A comment on the merge request, as a prompt shows it."""

    id: int
    thread_id: str
    author: str  # a username, or `kit-<role>`
    text: str
    location: str = ""  # path:line, for a comment on the diff


@dataclass(frozen=True, slots=True)
class ChangesSinceLastTurn:
    """The changes to the code, the discussion and the task since the role's last turn."""

    diff: str
    comments: tuple[PromptComment, ...]
    has_task_changed: bool = True


@dataclass(frozen=True, kw_only=True)
class FlowInput:
    """The task, the state of the branch and the discussion that one run of a flow starts from."""

    role: str
    title: str
    task: str
    branch: str
    target_branch: str
    base: str  # the merge base of `head` and the target branch
    head: str
    should_keep_commits: bool = False  # commits that the role makes are collected, not discarded
    status: Status | None = None
    allowed_statuses: tuple[Status, ...] = ()  # besides `blocked`; the first is the status after a success
    requires_verdict: bool = False  # the status triggered the run, so the agent must give a verdict
    has_merge_request: bool = True  # the agent can post replies and questions on a merge request
    should_always_test: bool = False  # a test stage of the flow runs even if the run makes no commit
    has_unreviewed_work: bool = False  # the branch already has work that no reviewer has seen
    last_check: CheckResult | None = None  # the last run of the project's `test`
    plan: str = ""
    criteria: tuple[str, ...] = ()
    guidance: str = ""  # AGENTS.md or CLAUDE.md
    diff: str = ""
    weakened_tests: tuple[str, ...] = ()
    comments: tuple[PromptComment, ...] = ()
    triggering_comments: tuple[PromptComment, ...] = ()  # the comments that triggered the run
    findings: tuple[Finding, ...] = ()
    repair_reason: str = ""  # the failure that returned the work to this role, such as a pipeline log
    changes_since_last_turn: ChangesSinceLastTurn | None = None
    agent_choice: AgentChoice = field(default_factory=AgentChoice)  # the work item's overrides
    known_work_item_ids: frozenset[str] = frozenset()  # work items on other branches
    input: Any = None  # the JSON input of a standalone run


class ThreadReply(BaseModel):
    thread: str
    text: str


class AgentReport(BaseModel):
    """What an agent reported through its tools. It is untrusted until the checks pass. The field names are stored."""

    status: Status | None = None
    summary: str = ""
    question: str | None = None
    replies: list[ThreadReply] = []
    findings: list[Finding] = []
    resolved: dict[int, str] = {}  # the agent's explanation, by finding ID
    proofs: list[Proof] = []

    @property
    def is_final(self) -> bool:
        """True if the agent has ended its turn with a verdict or a question."""
        return self.status is not None or self.question is not None

    def merge_report(self, later: AgentReport) -> AgentReport:
        """Return the union of this report and `later`.

        The verdict or question of `later`, its replies to the same threads and its proofs of the same criteria replace
        those of this report. Its duplicate findings are dropped.
        """
        final_report = later if later.is_final else self
        replied_threads = {reply.thread for reply in later.replies}
        new_findings = [finding for finding in later.findings if not any(map(finding.is_duplicate_of, self.findings))]
        return AgentReport(
            status=final_report.status,
            summary=final_report.summary,
            question=final_report.question,
            replies=[reply for reply in self.replies if reply.thread not in replied_threads] + later.replies,
            findings=self.findings + new_findings,
            resolved=self.resolved | later.resolved,
            proofs=list({proof.criterion: proof for proof in self.proofs + later.proofs}.values()),
        )


def merge_reports(reports: Iterable[AgentReport]) -> AgentReport:
    return reduce(AgentReport.merge_report, reports, AgentReport())


class StepResult(BaseModel):
    """The result of one run of a stage. The field names are stored."""

    stage: str = ""
    passed: bool = True
    failure: str = ""  # the message for users, and for the agent that the flow returns to
    judged: bool = False  # the failure is a defect of the patch, not an error of the run
    halts: bool = False  # the flow ends after this step, regardless of `fail_action`
    head: str | None = None  # the last commit that passed the worker's checks
    text: str = ""  # the agent's summary or last text, or a command's output
    spoken: bool = False  # `text` comes from an agent
    output: Any = None  # the JSON output of a tool stage
    report: AgentReport = AgentReport()
    check: CheckResult | None = None
    proofs: list[Proof] | None = None
    skipped: bool = False  # nothing ran: `passed` then means only that the flow continues
    unverified: list[str] = []  # a clause for each check that did not run, or ran only in part
    outvoted_stages: list[str] = []  # parallel stages that failed while the quorum passed
    config_digest: str = ""  # of the test configuration that the result depends on

    def copy_with_failure(self, failure: str, *, is_patch_fault: bool = False) -> StepResult:
        return self.model_copy(update={"passed": False, "skipped": False, "failure": failure, "judged": is_patch_fault})


@dataclass(frozen=True, kw_only=True)
class FlowResult:
    """The outcome of one run of a flow."""

    verdict: Status | None  # the status that the flow requests
    head: str
    report: AgentReport
    failure: str = ""
    stop_error: KitError | None = None  # a budget or the model ended the run; the commits so far are in `head`
    text: str = ""
    output: Any = None
    last_check: CheckResult | None = None
    proofs: list[Proof] | None = None
    is_skipped: bool = False  # every stage was skipped
    unverified_reasons: tuple[str, ...] = ()  # a clause for each check that was skipped, or whose failure was ignored


@dataclass(frozen=True, slots=True)
class FlowProgress:
    """The finished steps of a run, and the state that is derived from them."""

    flow_input: FlowInput
    steps: tuple[StepResult, ...] = ()

    @property
    def head(self) -> str:
        return next((step.head for step in reversed(self.steps) if step.head), self.flow_input.head)

    @property
    def report(self) -> AgentReport:
        return merge_reports(step.report for step in self.steps)

    @property
    def last_check(self) -> CheckResult | None:
        return next((step.check for step in reversed(self.steps) if step.check), self.flow_input.last_check)

    @property
    def output(self) -> Any:
        """The output of the last tool stage, else the run's input."""
        return next((step.output for step in reversed(self.steps) if step.output is not None), self.flow_input.input)

    @property
    def should_advance_status(self) -> bool:
        """True if the run will request the next status if its stages pass."""
        return self.flow_input.requires_verdict or self.report.status in self.flow_input.allowed_statuses

    def copy_with_step(self, step: StepResult) -> FlowProgress:
        return FlowProgress(self.flow_input, (*self.steps, step))
