"""Enqueues the jobs that a new commit on the default branch requires, with no model."""

from collections.abc import Sequence

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, CommitPayload, Payload
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.references import IssuableReference
from kit_core.domain.status import EXAMINED_STATUSES
from kit_core.policy.job_requests import SPLIT_FLOWS, build_reconcile_request, build_split_request, build_sync_request
from kit_core.store.merge_requests import list_active_merge_requests
from kit_core.store.queue import wake_parked_jobs
from kit_worker.handlers.work_items.split import find_unsplit_paths
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.default_branch import get_baseline_sha
from kit_worker.jobs.definition import JobDefinition
from kit_worker.runtime.results import Completed, JobResult


async def handle_default_branch_update_job(
    context: JobContext, causes: Sequence[Cause[CommitPayload | Payload]]
) -> JobResult:
    project = context.project
    if not project.default_branch:
        return Completed(Reason(ReasonCode.EMPTY_REPOSITORY))
    head = await project.get_default_sha()
    await project.try_refresh_definitions()
    requests = [
        build_reconcile_request(project.id, IssuableReference("!", iid), f"conflict:{head}", should_fetch=True)
        for iid in await _list_affected_iids(context, head)
    ]
    baseline_sha = await get_baseline_sha(context, causes)
    if head != baseline_sha:
        requests.append(build_sync_request(project.id, project.default_branch, f"commit:{head}"))
    for kind in SPLIT_FLOWS:
        if await find_unsplit_paths(context, kind, baseline_sha):
            requests.append(build_split_request(project.id, kind, Cause(f"commit:{head}")))
    return Completed(
        Reason(ReasonCode.DEFAULT_BRANCH_READ, sha=head),
        successor_jobs=requests,
        on_commit=lambda conn: wake_parked_jobs(conn, context.now, project_id=project.id),  # a blocker may be merged
    )


async def _list_affected_iids(context: JobContext, head: str) -> list[int]:
    """Return the examined merge requests whose verdicts, merge base or mergeability `head` may change.

    GitLab sends no webhook for any of these.
    """
    project, repo = context.project, context.repo
    async with context.begin_read() as conn:
        rows = await list_active_merge_requests(conn, project.id)
    states = {row.iid: row.workflow_state for row in rows if row.status in EXAMINED_STATUSES}
    source_branches = {
        iid: state.source_branch
        for iid, state in states.items()
        if state.source_branch and state.target_branch == project.default_branch
    }
    heads = await repo.fetch_branches(*set(source_branches.values())) if source_branches else {}

    async def is_affected(iid: int) -> bool:
        if await project.have_definitions_changed(states[iid].default_sha):
            return True
        if (sha := heads.get(source_branches.get(iid, ""))) is None:
            return False
        return await repo.find_merge_base(head, sha) != states[iid].base or bool((await repo.merge_trees(sha, head))[1])

    return [iid for iid in states if await is_affected(iid)]


DEFAULT_BRANCH_UPDATE_JOB = JobDefinition(
    TypeAdapter[CommitPayload | Payload](CommitPayload | Payload), handle_default_branch_update_job
)
