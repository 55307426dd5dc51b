"""The bot's notes on merge requests, other than the status note."""

from collections.abc import Iterable

from kit_core.domain.findings import Finding
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import DESIGN_APPROVED_LABEL, Status
from kit_core.messages.notes import format_failure, format_wait, prefix_mention
from kit_core.messages.reasons import format_reason_markdown
from kit_core.policy.transitions import Transition
from kit_core.policy.turn_result import TurnReport
from kit_core.text.markdown import escape_inline, format_code, format_quote, join_paragraphs

MAX_LISTED_FINDING_COUNT = 30
FORK_NOTE = (
    "Kit Agency does not work on merge requests from forks, since it cannot push to them or trust their pipelines. "
    "Push the branch to this project and open the merge request from there."
)
STOPPED_REPLY = "I have stopped. The note below says why."
EMPTY_REPLY = "I have nothing to add."
DUPLICATE_REPLY = "See my other reply."
# Completes "still waits for …" in the output of `kit reindex`.
RESTORED_WAIT_DESCRIPTIONS = frozendict(
    {
        ReasonCode.RESUME: "`@kit resume`",
        ReasonCode.RETRY: "`@kit retry` or a new status",
        ReasonCode.ANSWER: "an answer to an agent's question",
        ReasonCode.DESIGN_APPROVAL: "a person to read the plan and add `design::approved`",
        ReasonCode.UNBLOCK: "a person to remove `status::blocked` or add another status",
    }
)


def format_finding(finding: Finding) -> str:
    return join_paragraphs(f"**{finding.role.capitalize()}, {finding.severity}:** {finding.title}", finding.body)


def format_open_findings(findings: Iterable[Finding]) -> str:
    rows = [f"- {finding.severity}: {escape_inline(finding.title)}" for finding in findings if not finding.resolved]
    return join_paragraphs("Open findings:", "\n".join(rows[:MAX_LISTED_FINDING_COUNT])) if rows else ""


def format_block_explanation(
    report: TurnReport, transition: Transition, failure: str, findings: Iterable[Finding]
) -> str:
    """Return why a turn ends in `blocked`: its `failure`, a refused `transition`, or the role's own request."""
    if failure:
        return format_failure(failure)
    summary = format_quote(report.summary)
    if transition.reason:
        refusal = f"The {report.role} asked for `{report.verdict}`, but {format_reason_markdown(transition.reason)}."
        return join_paragraphs(refusal, summary, format_open_findings(findings))
    return join_paragraphs(f"The {report.role} cannot go on.", summary)


def format_blocked_note(username: str | None, explanation: str, previous_status: Status | None) -> str:
    alternative = f"remove `{Status.BLOCKED.label}` to return to `{previous_status}`, or " if previous_status else ""
    return join_paragraphs(
        prefix_mention(username, "this merge request is **blocked**."),
        explanation,
        f"To continue, fix that and {alternative}add another `status::` label. A mention does not unblock it.",
    )


def format_plan_request(username: str | None, plan: str) -> str:
    request = f"here is the plan. Add `{DESIGN_APPROVED_LABEL}` to start, or reply with changes."
    return join_paragraphs(prefix_mention(username, request), plan)


def format_stale_approval_note(username: str | None) -> str:
    return prefix_mention(
        username,
        "the approval of Kit Agency's former bot account no longer holds, and GitLab does not let the current account "
        "remove it. Do not rely on it.",
    )


def format_confidential_issue_notice(issue_iid: int) -> str:
    return (
        f"The issue #{issue_iid} is now confidential, and this merge request and its commits are not. "
        "What was copied from the issue before is still here."
    )


def format_repair_limit_explanation(failure: str, limit: int) -> str:
    return join_paragraphs(
        format_failure(failure),
        f"Its author has had {limit} attempts at such repairs, which is the limit (`repairLimit`).",
    )


def format_train_wait_note(username: str | None, reason: Reason) -> str:
    return prefix_mention(username, f"the merge train cannot merge this yet. It waits for {format_wait(reason)}.")


def format_merge_race_note(username: str | None, target_branch: str, verified_sha: str, merged_sha: str) -> str:
    return prefix_mention(
        username,
        f"{format_code(target_branch)} moved between the train's last check and the merge. What was merged, "
        f"{merged_sha[:8]}, is not what was verified, {verified_sha[:8]}. Please check that branch's pipeline.",
    )


def format_conflict_instructions(target_branch: str, paths: Iterable[str]) -> str:
    """Return the prompt that tells an author to finish the merge of `target_branch`."""
    return (
        f"The worker has begun to merge origin/{target_branch} in. Resolve the conflicts so that the work of "
        "both sides survives, and commit the merge. Conflicts:\n" + "\n".join(paths)
    )
