"""Decides what a merge request needs next: a turn, another job, or a user."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

lazy from markdown_it.common.utils import unescapeAll

from kit_core.domain.config import Config
from kit_core.domain.jobs import CauseOwner, JobKind, JobState
from kit_core.domain.label_state import LabelState
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Kind, Status
from kit_core.domain.waits import WaitCondition
from kit_core.policy.merge_gate import build_pipeline_wait, has_passed_tests

MAX_RESTART_COUNT = 3  # of turns in one status that end with no verdict
MAX_BLOCK_REASON_LENGTH = 300


@dataclass(frozen=True, slots=True)
class EnqueueTurn:
    role: str
    is_restart: bool = False  # the previous job for this status ended with no verdict


@dataclass(frozen=True, slots=True)
class Block:
    reason: Reason


def plan_next_action(
    state: MergeRequestState,
    labels: LabelState,
    owner: CauseOwner | None,
    *,
    is_user_design: bool = False,
    is_awaiting_user: bool = False,
) -> EnqueueTurn | Block | WaitCondition | None:
    """Return the action for a status other than `approved`, or None if its turn is queued or running.

    `owner` is the job that has the status's turn. `is_awaiting_user` says whether a parked `owner` waits for a user.
    """
    role, turn_key = labels.role, state.get_turn_key(labels)
    if labels.status is Status.BLOCKED:
        first_line = unescapeAll(state.block_reason.partition("\n")[0])[:MAX_BLOCK_REASON_LENGTH]  # it is Markdown
        return _wait_for_user(Reason(ReasonCode.UNBLOCK, block_reason=first_line))
    if role is None:
        return _wait_for_user(Reason(ReasonCode.PROMOTION))
    if state.question_turn_key == turn_key:
        return _wait_for_user(Reason(ReasonCode.ANSWER, role=role))
    if state.design_turn_key == turn_key:
        return _wait_for_user(Reason(ReasonCode.DESIGN_APPROVAL))
    if labels.status is Status.CHANGES_REQUESTED and is_user_design:
        return _wait_for_user(Reason(ReasonCode.AUTHOR_CHANGES, role=role))
    if owner is None:
        return EnqueueTurn(role)
    match owner.state:
        case JobState.WAITING | JobState.RUNNING:
            return None
        case JobState.CANCELLED:
            return _wait_for_user(Reason(ReasonCode.RETRY))
        case JobState.PAUSED:
            return _wait_for_user(Reason(ReasonCode.RESUME))
        case JobState.PARKED:
            return WaitCondition(Reason.from_text(owner.reason), requires_human=is_awaiting_user)
        case JobState.DONE | JobState.FAILED:
            if state.restart_count >= MAX_RESTART_COUNT:
                return Block(Reason(ReasonCode.RESTART_LIMIT, role=role, last_reason=owner.reason))
            return EnqueueTurn(role, is_restart=True)


def plan_approved_action(
    state: MergeRequestState, kind: Kind, config: Config, *, gate_blocker_iids: Sequence[int] = ()
) -> Literal[JobKind.CHECK, JobKind.MERGE] | WaitCondition:
    """Return the job that an approved merge request needs, or what it waits for. Its gate is up to date in `state`.

    `gate_blocker_iids` are the merge requests with the same head whose own gate is not green.
    """
    if state.own_gate_state == "skipped":
        return _wait_for_user(Reason(ReasonCode.MERGE_WITHOUT_GATE))
    if not has_passed_tests(state, config) and config.test != "pipeline":
        return JobKind.CHECK
    if state.ci_state == "failed":
        return _wait_for_user(Reason(ReasonCode.PIPELINE_FAILED, target_branch=state.target_branch))
    if state.own_gate_state != "success":
        return build_pipeline_wait(state.ci_state)
    if gate_blocker_iids:
        return WaitCondition(Reason(ReasonCode.SHARED_GATE, iid=gate_blocker_iids[0]))
    if kind in config.train:
        return JobKind.MERGE
    return _wait_for_user(Reason(ReasonCode.MERGE_WITHOUT_APPROVAL if state.is_approval_refused else ReasonCode.MERGE))


def _wait_for_user(reason: Reason) -> WaitCondition:
    return WaitCondition(reason, requires_human=True)
