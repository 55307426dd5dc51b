"""Decides what a role may request in a turn, and what the turn's result changes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from kit_core.domain.causes import PLANNING_TURN, STATUS_TURN, Payload
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState, Proof, TurnSnapshot, Verdict
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Status, get_next_statuses
from kit_core.policy.transitions import Transition, TransitionRequest, resolve_transition


@dataclass(frozen=True, slots=True)
class TurnReport:
    """The part of a flow's result that decides the state and the status."""

    role: str
    verdict: Status | None
    summary: str = ""
    has_question: bool = False
    proofs: Sequence[Proof] | None = None


@dataclass(frozen=True, slots=True)
class TurnPlan:
    state: MergeRequestState
    transition: Transition
    is_current: bool  # neither the status nor the patch changed during the turn
    is_blocked: bool  # a note on the block explains the result, so replies need not


def build_turn_snapshot(
    state: MergeRequestState,
    labels: LabelState,
    *,
    role: str,
    head: str,
    target_sha: str,
    payloads: Collection[Payload],
    cause_keys: Iterable[str] = (),
) -> TurnSnapshot:
    """Return the snapshot for a turn of `role`, whose causes have `payloads`."""
    turn_key = state.get_turn_key(labels)
    is_responsible = labels.status is not None and labels.role == role
    allowed_statuses = get_next_statuses(labels.kind, labels.status) if is_responsible else ()
    requires_verdict = is_responsible and (STATUS_TURN in payloads or state.question_turn_key == turn_key)
    if labels.status is Status.PROPOSED and PLANNING_TURN in payloads:
        allowed_statuses, requires_verdict = (Status.DEVELOPING,), True
    return TurnSnapshot(
        head=head,
        target_sha=target_sha,
        patch_id=state.patch_id,
        status_event_id=labels.status_event_id,
        turn_key=turn_key,
        status=labels.status,
        allowed_statuses=allowed_statuses,
        requires_verdict=requires_verdict,
        has_unreviewed_work=state.has_unreviewed_work,
        cause_keys=tuple(cause_keys),
        check_basis=state.check_basis,
    )


def plan_turn_effects(
    state: MergeRequestState,
    labels: LabelState,
    turn: TurnSnapshot,
    report: TurnReport,
    *,
    cycle_limit: int,
    approve_plans: bool,
) -> TurnPlan:
    """Return the new state and the transition for `report`. `state` and `labels` were read after the turn's push."""
    transition = Transition(None, Reason(ReasonCode.TURN_SUPERSEDED))
    if state.get_turn_key(labels) != turn.turn_key:
        # An earlier attempt of this job blocked the merge request, or a user did, who needs no second explanation.
        is_blocked = report.verdict is Status.BLOCKED and labels.status is Status.BLOCKED
        return TurnPlan(state, transition, is_current=False, is_blocked=is_blocked)
    state = _record_report(state, turn, report)
    if report.verdict:
        request = TransitionRequest(report.role, report.verdict, turn.status_event_id)
        transition = resolve_transition(labels, request, cycle_limit=cycle_limit, approve_plans=approve_plans)
    if transition.is_awaiting_design:
        state.design_turn_key = turn.turn_key
    return TurnPlan(state, transition, is_current=True, is_blocked=transition.status is Status.BLOCKED)


def _record_report(state: MergeRequestState, turn: TurnSnapshot, report: TurnReport) -> MergeRequestState:
    state = state.model_copy(update={"verdicts": dict(state.verdicts)})
    if turn.allowed_statuses:
        state.question_turn_key = turn.turn_key if report.has_question and turn.requires_verdict else None
    if report.verdict is Status.DEVELOPING:
        state.plan, state.verdicts = report.summary, {}  # the plan can hold the criteria
    is_examination = turn.status in (Status.REVIEW, Status.TESTING) and report.verdict in turn.allowed_statuses
    if turn.status and is_examination and turn.patch_id is not None:
        has_passed = report.verdict is turn.allowed_statuses[0]
        state.verdicts[turn.status] = Verdict(patch=turn.patch_id, passed=has_passed, summary=report.summary)
        state.is_basis_changed = False
        if turn.status is Status.REVIEW and not has_passed:
            state.verdicts.pop(Status.TESTING, None)  # or the tester's earlier pass would still justify an approval
    if report.proofs is not None:
        state.proofs = list(report.proofs)
    return state


def summarize_turn(report: TurnReport, transition: Transition) -> Reason:
    """Return how a turn ended that did not fail."""
    if report.has_question:
        return Reason(ReasonCode.QUESTION_ASKED)
    if report.verdict is None:
        return Reason(ReasonCode.ANSWERED)
    if transition.reason:
        return Reason(ReasonCode.STATUS_REFUSED, status=report.verdict, reason=transition.reason)
    return Reason(ReasonCode.STATUS_REQUESTED, status=report.verdict)
