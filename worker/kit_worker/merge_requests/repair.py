"""Sends a merge request back to its author when its pipeline fails or it conflicts with its target."""

from kit_core.domain.gitlab import PipelineReport
from kit_core.domain.status import EXAMINED_STATUSES, Status
from kit_core.messages.merge_requests import format_repair_limit_explanation
from kit_core.policy.merge_gate import iter_jobs, list_failed_jobs
from kit_worker.jobs.ci_logs import read_failure_excerpt
from kit_worker.merge_requests.commit_status import update_ci_state
from kit_worker.merge_requests.labels import block_merge_request, set_status
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot

MAX_LISTED_CONFLICT_COUNT = 50
MAX_CI_LOG_COUNT = 3


async def request_needed_repair(snapshot: MergeRequestSnapshot, *, should_read_ci: bool) -> None:
    """Request a repair for a conflict or, if `should_read_ci` or the status is `approved`, for a failed pipeline."""
    state, labels, target_branch = snapshot.state, snapshot.labels, snapshot.merge_request.target_branch
    if labels.status not in EXAMINED_STATUSES or state.head is None:
        return
    report = None
    if should_read_ci or labels.status is Status.APPROVED:
        await update_ci_state(snapshot)
        report = await snapshot.get_head_pipeline(state.head) if state.ci_state == "failed" else None
    # Once for each commit: if a user sets the status again, it stands.
    is_overruled = labels.status is Status.APPROVED and not state.has_final_verdict(labels.kind)
    if state.repaired_head == state.head or is_overruled:
        return
    if (snapshot.heads is not None or snapshot.merge_request.has_conflicts) and (
        paths := await list_conflicts(snapshot)
    ):
        await request_repair(snapshot, "\n".join([f"It conflicts with `{target_branch}`.", *paths]))
    elif report and (failed_jobs := list_failed_jobs(iter_jobs(report))) and not await _is_inherited(snapshot, report):
        logs = [
            f"--- {job.name} ---\n{await read_failure_excerpt(snapshot.context, job)}"
            for job in failed_jobs[:MAX_CI_LOG_COUNT]
        ]
        advice = f"If the cause has since been fixed on {target_branch}, merge origin/{target_branch} in."
        await request_repair(snapshot, f"Its pipeline failed on {state.head[:8]}.", "\n".join([*logs, advice]))


async def _is_inherited(snapshot: MergeRequestSnapshot, report: PipelineReport) -> bool:
    """Return whether the default branch fails the same jobs. Healing handles that, and its pipeline reconciles this."""
    context = snapshot.context
    if snapshot.merge_request.target_branch != context.project.default_branch or "heals" in snapshot.marker:
        return False
    _, target_sha = await snapshot.get_branch_heads()
    # A commit's statuses omit the jobs of child pipelines, so their trigger jobs stand for them.
    failed_jobs = list_failed_jobs(report.jobs) or list_failed_jobs(iter_jobs(report))
    target_jobs = list_failed_jobs(await context.gitlab.list_commit_statuses(target_sha))
    return {job.name for job in failed_jobs} <= {job.name for job in target_jobs}


async def list_conflicts(snapshot: MergeRequestSnapshot) -> list[str]:
    """Return the first paths in which the source branch conflicts with the target."""
    repo, (head, target_sha) = snapshot.context.repo, await snapshot.get_branch_heads()
    if await repo.is_ancestor(target_sha, head):
        return []
    _, paths = await repo.merge_trees(head, target_sha)
    return paths[:MAX_LISTED_CONFLICT_COUNT]


async def request_repair(snapshot: MergeRequestSnapshot, failure: str, ci_logs: str = "") -> None:
    """Set `changes-requested`, or `blocked` at the repair limit. The first line of `failure` is a sentence.

    `ci_logs` reach only the agent, since a project may show its CI logs to fewer users than its notes.
    """
    limit = snapshot.context.config.repair_limit
    snapshot.state.repair_reason = f"{failure}\n{ci_logs}".rstrip()
    if snapshot.state.repair_count >= limit:
        await block_merge_request(snapshot, format_repair_limit_explanation(failure, limit))
    else:
        await set_status(snapshot, Status.CHANGES_REQUESTED)
        snapshot.state.repair_count += 1
    snapshot.state.repaired_head = snapshot.state.head
