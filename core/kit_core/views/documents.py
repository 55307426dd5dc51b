"""For each stored JSON document, the fields that views read and the `--json` key of each.

This module is to JSON documents what `columns` is to tables: a stored field is renamed here and in no other view.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kit_core.domain.merge_request_state import CheckResult, MergeRequestState, Proof
from kit_core.policy.watches import WatchProgress
from kit_core.store.db import Connection
from kit_core.store.key_value import get_value
from kit_core.store.keys import FLOWS_KEY, SCHEDULE_KEYS, SWEEP_KEY, WATCH_KEYS, WORK_ITEMS_KEY
from kit_core.views.types import CheckView, EvidenceView, ProofView, Timestamp, WatchProgressView, WorkItemView


class _NestedField(NamedTuple):
    """A stored field that holds a document, or a list of documents, with the fields `fields`."""

    stored_name: str
    fields: _FieldMap


type _FieldMap = Mapping[str, str | _NestedField]  # from a `--json` key to the stored field

# The stored fields of the worker's `StepResult` and the models in it. The core package cannot import that class.
_CHECK_FIELDS: _FieldMap = frozendict(
    sha="sha",
    command="command",
    passed="passed",
    output="output",
    counts="counts",
    skipped_directories="skipped_directories",
)
_PROOF_FIELDS: _FieldMap = frozendict(
    criterion="criterion",
    test="test",
    command="command",
    files="files",
    new_behaviour="new_behaviour",
    before="before",
    after="after",
)
_FINDING_FIELDS: _FieldMap = frozendict(
    severity="severity",
    title="title",
    body="body",
    path="path",
    line="line",
    role="role",
    id="id",
    thread="thread",
    resolved="resolved",
    dismissed="dismissed",
)
_AGENT_REPORT_FIELDS: _FieldMap = frozendict(
    status="status",
    summary="summary",
    question="question",
    replies=_NestedField("replies", frozendict(thread="thread", text="text")),
    findings=_NestedField("findings", _FINDING_FIELDS),
    resolved="resolved",
    proofs=_NestedField("proofs", _PROOF_FIELDS),
)
_STAGE_RESULT_FIELDS: _FieldMap = frozendict(
    stage="stage",
    passed="passed",
    failure="failure",
    judged="judged",
    halts="halts",
    head="head",
    text="text",
    spoken="spoken",
    output="output",
    report=_NestedField("report", _AGENT_REPORT_FIELDS),
    check=_NestedField("check", _CHECK_FIELDS),
    proofs=_NestedField("proofs", _PROOF_FIELDS),
    skipped="skipped",
    unverified="unverified",
    outvoted_stages="outvoted_stages",
    config_digest="config_digest",
)


def build_stage_result_view(step_state: str, result: Any) -> Any:
    """Map the stored `result` of a stage. Until the stage is done, that is only its agent's report so far."""
    return _map_fields(result, _STAGE_RESULT_FIELDS if step_state == "done" else _AGENT_REPORT_FIELDS)


def _map_fields(document: Any, fields: _FieldMap) -> Any:
    """Return the `fields` that the stored `document` has, under their `--json` keys.

    A list is mapped element by element. Any other value that is not a dictionary is returned unchanged.
    """
    if isinstance(document, list):
        return [_map_fields(element, fields) for element in document]
    if not isinstance(document, dict):
        return document
    view = {}
    for key, field in fields.items():
        if isinstance(field, str):
            if field in document:
                view[key] = document[field]
        elif field.stored_name in document:
            view[key] = _map_fields(document[field.stored_name], field.fields)
    return view


def build_evidence_view(state: MergeRequestState, design_description: str | None) -> EvidenceView:
    return {
        "requester": state.requester,
        "source": state.source_branch,
        "target": state.target_branch,
        "head": state.head,
        "plan": state.plan,
        "weakened": state.weakened_tests,
        "ci": state.ci_state,
        "design": design_description,
        "check": _build_check_view(state.check, state.head) if state.check else None,
        "proofs": [_build_proof_view(proof) for proof in state.proofs],
        "verdicts": [
            {
                "status": str(status),
                "passed": verdict.passed,
                "summary": verdict.summary,
                "current": verdict.patch == state.patch_id,
            }
            for status, verdict in state.verdicts.items()
        ],
    }


def _build_check_view(check: CheckResult, head_sha: str | None) -> CheckView:
    return {
        "sha": check.sha,
        "command": check.command,
        "passed": check.passed,
        "output": check.output,
        "counts": check.counts,
        "skipped_directories": check.skipped_directories,
        "current": check.sha == head_sha,
    }


def _build_proof_view(proof: Proof) -> ProofView:
    return {
        "criterion": proof.criterion,
        "test": proof.test,
        "command": proof.command,
        "files": proof.files,
        "new_behaviour": proof.new_behaviour,
        "before": proof.before,
        "after": proof.after,
        "proves": proof.is_proven,
    }


def build_watch_progress_view(progress: WatchProgress) -> WatchProgressView:
    return {
        "state": progress.state,
        "cursor": progress.cursor,
        "polled_at": progress.polled_at.isoformat() if progress.polled_at else None,
        "error": progress.error,
        "failures": progress.failures,
        "has_baseline": progress.has_baseline,
        "accepted": progress.accepted,
    }


async def find_watch_progress(conn: Connection, project_id: int, watch_id: str) -> WatchProgress | None:
    """Return the stored progress of the watch `watch_id`, or None if it has none."""
    return await get_value(conn, project_id, WATCH_KEYS.add_suffix(watch_id))


async def list_work_item_views(conn: Connection, project_id: int) -> list[WorkItemView]:
    """Return every work item of the project, as the last sync stored it."""
    return [
        {
            "id": document["id"],
            "kind": document["kind"],
            "title": document["title"],
            "path": document["path"],
            "parent": document["parent"],
            "blocked_by": document["blocked_by"],
            "state": document["state"],
            "done": document["done"],
            "issue": document["issue"],
            "confidential": document.get("confidential", False),
            "merge_request": document["merge_request"],
        }
        for document in await get_value(conn, project_id, WORK_ITEMS_KEY) or []
    ]


async def get_flow_definitions(conn: Connection, project_id: int) -> dict[str, dict[str, Any]]:
    """Return the default branch's last valid flow definitions, by name."""
    return await get_value(conn, project_id, FLOWS_KEY) or {}


async def get_last_sweep_time(conn: Connection, project_id: int) -> Timestamp | None:
    cursor = await get_value(conn, project_id, SWEEP_KEY)
    return cursor.at.isoformat() if cursor else None


async def get_last_schedule_time(conn: Connection, project_id: int, schedule_id: str) -> Timestamp | None:
    cursor = await get_value(conn, project_id, SCHEDULE_KEYS.add_suffix(schedule_id))
    return cursor.last.isoformat() if cursor and cursor.last else None
