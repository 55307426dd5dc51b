"""Reads the state of a merge request's head pipeline, and posts the `kit/gate` commit status on it."""

from collections.abc import Iterable
from contextlib import suppress

from kit_core.domain.references import IssuableReference
from kit_core.domain.status import Status
from kit_core.gitlab.errors import RequestRefusedError
from kit_core.policy.job_requests import build_reconcile_request
from kit_core.policy.merge_gate import (
    GATE_NAME,
    combine_gate_states,
    compute_gate_state,
    compute_head_ci_state,
    has_no_jobs,
    has_passed_tests,
    plan_gate_status,
)
from kit_core.store.merge_requests import MergeRequestRow, list_rows_with_same_head
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot


async def update_ci_state(snapshot: MergeRequestSnapshot) -> None:
    """Store the state of the head pipeline. If it changed, wake the jobs that wait for it."""
    context, state = snapshot.context, snapshot.state
    if state.head is None:
        return
    report = await snapshot.get_head_pipeline(state.head)
    ci_state = compute_head_ci_state(report, state, context.project.metadata, context.config, context.now)
    snapshot.should_wake_lane |= ci_state != state.ci_state
    state.ci_state = ci_state


async def list_siblings(snapshot: MergeRequestSnapshot) -> list[MergeRequestRow]:
    """Return the other active merge requests with the same head, which share its commit status."""
    async with snapshot.context.begin_read() as conn:
        return await list_rows_with_same_head(conn, snapshot.row)


def request_sibling_reconciliation(snapshot: MergeRequestSnapshot, siblings: Iterable[MergeRequestRow]) -> None:
    key = f"gate:{snapshot.context.job.id}"
    snapshot.successor_jobs += [
        build_reconcile_request(row.project_id, IssuableReference("!", row.iid), key) for row in siblings
    ]


async def publish_gate(snapshot: MergeRequestSnapshot, status: Status | None) -> list[int]:
    """Make GitLab show the gate for `status` and the evidence. Returns the iids of the siblings that hold it back."""
    context, state = snapshot.context, snapshot.state
    # Read "Pipelines must succeed" again for each new head, and before a green gate.
    if state.is_gate_required is None or (status is Status.APPROVED and state.posted_gate != (state.head, "success")):
        await context.project.refresh_metadata()
    if status is Status.APPROVED:
        await update_ci_state(snapshot)
    state.is_gate_required = context.project.metadata.pipeline_must_succeed
    own_state = compute_gate_state(
        status,
        has_all_verdicts=state.has_all_verdicts(snapshot.labels.kind),
        has_passed_tests=has_passed_tests(state, context.config),
        ci_state=state.ci_state,
        is_ci_required=state.is_gate_required,
    )
    has_changed, state.own_gate_state = own_state != state.own_gate_state, own_state
    if state.head is None:
        return []
    siblings = await list_siblings(snapshot)
    if has_changed:
        request_sibling_reconciliation(snapshot, siblings)
    gate_states = {row.iid: row.workflow_state.own_gate_state or "pending" for row in siblings}
    await _write_gate(
        snapshot, state.head, combine_gate_states([*gate_states.values(), *([own_state] if status else [])]), status
    )
    return [iid for iid, gate_state in gate_states.items() if gate_state != "success"]


async def _write_gate(snapshot: MergeRequestSnapshot, head: str, gate_state: str, status: Status | None) -> None:
    """Show `gate_state` on the head pipeline of `head`, and skip a gate that was posted on a previous pipeline."""
    # A commit can have several pipelines, and only the merge request's head pipeline can prevent a merge.
    # GitLab creates the CI pipeline in the background, so it often follows the one that our first status created.
    state, report = snapshot.state, await snapshot.get_head_pipeline(head)
    current_state = None
    if state.posted_gate:
        posted_sha, posted_state = state.posted_gate
        if posted_sha == head and (report is None or state.gate_pipeline_id in (None, report.pipeline.id)):
            current_state = posted_state
        else:
            if posted_state == "pending" or (posted_state == "success" and gate_state != "success"):
                # Otherwise the previous pipeline would never finish, or would keep a successful gate.
                await _post_commit_status(snapshot, posted_sha, "skipped", status)
            state.posted_gate, state.gate_pipeline_id = None, None
    if report:
        current_state = next((job.status for job in report.jobs if job.name == GATE_NAME), None)
        state.gate_pipeline_id = report.pipeline.id
    new_state = plan_gate_status(
        gate_state,
        current_state,
        is_required=bool(state.is_gate_required),
        is_pipeline_empty=report is not None and has_no_jobs(report),
    )
    if new_state:
        await _post_commit_status(snapshot, report.pipeline.sha if report else head, new_state, status)
        snapshot.invalidate_pipelines()
    state.posted_gate = (head, final_state) if (final_state := new_state or current_state) else None


async def _post_commit_status(snapshot: MergeRequestSnapshot, sha: str, gate_state: str, status: Status | None) -> None:
    """Post `gate_state` on the stored gate pipeline, and store the pipeline that GitLab put it on."""

    async def send_request() -> None:
        snapshot.state.gate_pipeline_id = await snapshot.context.gitlab.set_commit_status(
            sha,
            GATE_NAME,
            gate_state,
            ref=snapshot.merge_request.source_branch,
            pipeline_id=snapshot.state.gate_pipeline_id,
            description=f"Kit Agency: {status or 'not in use'}",
            url=snapshot.merge_request.web_url,
        )

    with suppress(RequestRefusedError):  # as on a protected branch; the status note still shows the state
        await snapshot.context.effects.apply_change("gate", send_request)
