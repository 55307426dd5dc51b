"""The in-memory equivalent of a merge request: its status, findings and discussion. This module does no I/O."""

from dataclasses import dataclass, field, replace

from kit_core.domain.findings import Finding
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.status import Status
from kit_core.domain.usage import UsageTotal
from kit_core.domain.work_item import WorkItem
from kit_core.policy.review import plan_finding_changes
from kit_core.policy.transitions import apply_status_entry
from kit_core.text.markdown import format_quote, join_paragraphs
from kit_worker.flows.models import FlowResult, PromptComment

LOCAL_USERNAME = "maintainer"


@dataclass
class LocalRunState:
    item: WorkItem
    branch: str
    base: str
    head: str
    label_state: LabelState = field(default_factory=lambda: LabelState(status=Status.PLANNING))
    merge_request_state: MergeRequestState = field(default_factory=MergeRequestState)
    status_history: list[Status] = field(default_factory=lambda: [Status.PLANNING])
    findings: list[Finding] = field(default_factory=list)
    comments: list[PromptComment] = field(default_factory=list)
    triggering_comment_ids: tuple[int, ...] = ()  # the user's comments that the next turn answers
    usage_total: UsageTotal = field(default_factory=UsageTotal)
    block_reason: str = ""  # why the task was blocked, in Markdown

    def enter_status(self, status: Status) -> None:
        self.status_history.append(status)
        # As on a merge request, a review and the test that follows it are one cycle.
        cycle_count = max(map(self.status_history.count, (Status.REVIEW, Status.TESTING)))
        self.label_state = replace(self.label_state, status=status, cycle_count=cycle_count)
        self.merge_request_state = apply_status_entry(self.merge_request_state, status)

    def block_task(self, reason: str) -> None:
        self.block_reason = reason
        self.enter_status(Status.BLOCKED)

    def add_comment(self, author: str, text: str, thread: str = "") -> PromptComment:
        comment_id = len(self.comments) + 1
        self.comments.append(PromptComment(comment_id, thread or f"comment-{comment_id}", author, text))
        return self.comments[-1]

    def list_open_comments(self) -> list[PromptComment]:
        resolved_thread_ids = {finding.thread for finding in self.findings if finding.resolved}
        return [comment for comment in self.comments if comment.thread_id not in resolved_thread_ids]

    def apply_review_findings(self, result: FlowResult) -> list[Finding]:
        """Open and resolve findings as a worker does with threads, and return the new ones."""
        report, has_passed = result.report, result.verdict in (Status.TESTING, Status.APPROVED)
        new_findings, resolved_findings, _ = plan_finding_changes(
            self.findings, report.findings, report.resolved, has_passed=has_passed
        )
        for finding in resolved_findings:
            finding.resolved = True
        for finding_id, finding in enumerate(new_findings, len(self.findings) + 1):
            update = {"id": finding_id, "thread": f"finding-{finding_id}", "resolved": has_passed}
            self.findings.append(finding.model_copy(update=update))
        return new_findings

    def block_on_unanswered_question(self, role: str, question: str) -> None:
        advice = "Nobody answered. Put the answer in the task's file, and try again."
        self.block_task(join_paragraphs(f"The {role} asks:", format_quote(question), advice))
