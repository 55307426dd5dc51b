"""Builds the request for each job kind, so that every producer uses the same lane, role and flow."""

from typing import Any

from kit_core.domain.causes import (
    BranchPayload,
    Cause,
    CommitPayload,
    FlowRunPayload,
    HaltPayload,
    NotePayload,
    ReconcilePayload,
    TurnPayload,
)
from kit_core.domain.config import Config
from kit_core.domain.flow import Flow
from kit_core.domain.jobs import JobKind, JobRequest
from kit_core.domain.references import IssuableReference
from kit_core.domain.status import Kind, get_role_flow
from kit_core.policy.flow_execution import list_leaf_stages

SPLIT_FLOWS = frozendict({Kind.SPEC: "split", Kind.EPIC: "epic-split"})
SYNC_LANE = "sync"
DEFAULT_BRANCH_LANE = "default_branch"
MERGE_TRAIN_LANE = "train"
NOTES_EXPORT_DEBOUNCE_SECONDS = 20.0


def build_turn_request(
    project_id: int,
    issuable: IssuableReference,
    role: str,
    cause: Cause[NotePayload] | Cause[TurnPayload],
    *,
    delay_seconds: float = 0,
) -> JobRequest:
    return JobRequest(
        project_id,
        JobKind.TURN,
        str(issuable),
        (cause,),
        role=role,
        flow=get_role_flow(role),
        delay_seconds=delay_seconds,
        is_mention=isinstance(cause.payload, NotePayload) and cause.payload.is_direct,
    )


def build_reconcile_request(
    project_id: int, issuable: IssuableReference, key: str, *, delay_seconds: float = 0, should_fetch: bool = False
) -> JobRequest:
    """Request that a worker read the merge request `issuable` again and apply what its state requires."""
    cause = Cause(key, ReconcilePayload(should_fetch=should_fetch))
    return JobRequest(project_id, JobKind.RECONCILE, str(issuable), (cause,), delay_seconds=delay_seconds)


def build_halt_request(
    project_id: int, issuable: IssuableReference, key: str, *, confidential_issue_iid: int | None = None
) -> JobRequest:
    """Request the cancellation of the jobs of `issuable`. It uses the command lane, so it does not wait for them."""
    cause = Cause(key, HaltPayload(confidential_issue_iid=confidential_issue_iid))
    return JobRequest(project_id, JobKind.HALT, issuable.command_lane, (cause,))


def build_sync_request(project_id: int, branch: str, key: str) -> JobRequest:
    return JobRequest(project_id, JobKind.SYNC, SYNC_LANE, (Cause(f"{key}:{branch}", BranchPayload(branch=branch)),))


def build_notes_request(project_id: int, issuable: IssuableReference, key: str) -> JobRequest:
    """Request the export of the comments of `issuable` to its work item's `notes.md`."""
    return JobRequest(
        project_id, JobKind.NOTES, str(issuable), (Cause(key),), delay_seconds=NOTES_EXPORT_DEBOUNCE_SECONDS
    )


def build_default_branch_request(project_id: int, cause: Cause[Any]) -> JobRequest:
    return JobRequest(project_id, JobKind.DEFAULT_BRANCH_UPDATE, DEFAULT_BRANCH_LANE, (cause,))


def build_split_request(project_id: int, kind: Kind, cause: Cause[Any]) -> JobRequest:
    return JobRequest(project_id, JobKind.SPLIT, "split", (cause,), role="scaffolder", flow=SPLIT_FLOWS[kind])


def build_healing_requests(project_id: int, sha: str, config: Config, source: str = "base") -> list[JobRequest]:
    """Request one check of whether the default branch's commit `sha` is broken, if healing is enabled."""
    cause = Cause(f"{source}:{sha}", CommitPayload(sha=sha))
    return [JobRequest(project_id, JobKind.HEALING, "healing", (cause,))] if config.healing.enabled else []


def build_flow_run_request(
    project_id: int, lane: str, flow_name: str, flow: Flow, cause: Cause[FlowRunPayload]
) -> JobRequest:
    has_agent = any(leaf.action == "agent" for stage in flow.stages for leaf in list_leaf_stages(stage))
    return JobRequest(
        project_id,
        JobKind.FLOW_RUN,
        lane,
        (cause,),
        role="developer" if has_agent else "",
        flow=flow_name,
        is_mention=cause.payload.watch_id is None,
    )
