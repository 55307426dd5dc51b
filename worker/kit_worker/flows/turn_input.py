"""Builds the input of a turn's flow, and records what it delivered. Workers and `kit try` both use it."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from kit_core.domain.config import AgentChoice
from kit_core.domain.findings import Finding
from kit_core.domain.merge_request_state import DeliveredContext, MergeRequestState, TurnSnapshot
from kit_core.domain.status import Status
from kit_core.git import Repository
from kit_core.policy.turn_result import TurnReport
from kit_core.text.markdown_sections import parse_acceptance_criteria
from kit_worker.flows.git_input import compute_interdiff, read_git_flow_input
from kit_worker.flows.models import ChangesSinceLastTurn, FlowInput, FlowResult, PromptComment
from kit_worker.flows.prompts import select_first_comment_batch


@dataclass(frozen=True, kw_only=True)
class TurnTask:
    """What a role works on, and the discussion that it may read."""

    title: str
    text: str
    branch: str
    target_branch: str
    agent_choice: AgentChoice
    comments: Sequence[PromptComment]
    triggering_comment_ids: Collection[int]
    findings: Sequence[Finding]
    known_work_item_ids: frozenset[str] = frozenset()


async def build_turn_input(
    repo: Repository,
    state: MergeRequestState,
    turn: TurnSnapshot,
    task: TurnTask,
    *,
    role: str,
    default_sha: str,
    should_keep_commits: bool,
) -> FlowInput:
    is_repair = should_keep_commits and turn.status is Status.CHANGES_REQUESTED
    flow_input = FlowInput(
        **await read_git_flow_input(repo, default_sha=default_sha, target_sha=turn.target_sha, head=turn.head),
        role=role,
        title=task.title,
        task=task.text,
        branch=task.branch,
        target_branch=task.target_branch,
        should_keep_commits=should_keep_commits,
        status=turn.status,
        allowed_statuses=turn.allowed_statuses,
        requires_verdict=turn.requires_verdict,
        has_unreviewed_work=turn.has_unreviewed_work,
        last_check=state.check,
        plan=state.plan,
        criteria=parse_acceptance_criteria(task.text) or parse_acceptance_criteria(state.plan),
        comments=tuple(task.comments),
        triggering_comments=tuple(comment for comment in task.comments if comment.id in task.triggering_comment_ids),
        findings=tuple(task.findings),
        repair_reason=state.repair_reason if is_repair else "",
        agent_choice=task.agent_choice,
        known_work_item_ids=task.known_work_item_ids,
    )
    if (delivered := state.delivered_context.get(role)) is None:
        return flow_input
    return replace(flow_input, changes_since_last_turn=await _find_changes(repo, flow_input, delivered))


async def _find_changes(
    repo: Repository, flow_input: FlowInput, delivered: DeliveredContext
) -> ChangesSinceLastTurn | None:
    """Return what has changed since the role got `delivered`, or None if its last head no longer exists."""
    diff = await compute_interdiff(
        repo, old_base=delivered.base, old_head=delivered.head, base=flow_input.base, head=flow_input.head
    )
    if diff is None:
        return None
    return ChangesSinceLastTurn(
        diff,
        tuple(select_first_comment_batch(_list_later_comments(flow_input, delivered.last_note_id))),
        has_task_changed=delivered.task_digest != _compute_task_digest(flow_input),
    )


def _list_later_comments(flow_input: FlowInput, note_id: int) -> list[PromptComment]:
    """Return the comments after `note_id`, except the role's own and those that triggered the turn."""
    return [
        comment
        for comment in flow_input.comments
        if comment.id > note_id
        and comment.author != f"kit-{flow_input.role}"
        and comment not in flow_input.triggering_comments
    ]


def _compute_task_digest(flow_input: FlowInput) -> str:
    return hashlib.sha256(repr((flow_input.title, flow_input.task, flow_input.plan)).encode()).hexdigest()[:16]


def record_flow_result(state: MergeRequestState, turn: TurnSnapshot, flow_input: FlowInput, result: FlowResult) -> None:
    """Store in `state` the turn's test result, and what its role has received."""
    last_note_id = max((comment.id for comment in flow_input.comments), default=0)
    changes = flow_input.changes_since_last_turn
    if changes and changes.comments and _list_later_comments(flow_input, changes.comments[-1].id):
        last_note_id = changes.comments[-1].id  # the comments that did not fit the prompt follow in the next turn
    state.delivered_context[flow_input.role] = DeliveredContext(
        base=flow_input.base, head=result.head, last_note_id=last_note_id, task_digest=_compute_task_digest(flow_input)
    )
    state.check, state.check_basis = result.last_check, turn.check_basis


def build_turn_report(role: str, result: FlowResult, verdict: Status | None) -> TurnReport:
    """Return the policy's input for `result`. `verdict` is the flow's, or `blocked` if the worker overrides it."""
    return TurnReport(role, verdict, result.report.summary, bool(result.report.question), result.proofs)
