"""Syncs the `.slopkit/` files of pushed branches to issues and merge requests.

Most pushes leave those files unchanged, and then the job makes almost no API request.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from kit_core.domain.causes import BranchPayload, Cause
from kit_core.domain.diagnostics import Diagnostic
from kit_core.domain.gitlab import DEVELOPER_ACCESS
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import KINDS_BY_LABEL
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.git import PushRejectedError
from kit_core.gitlab.errors import NotFoundError, RequestRefusedError
from kit_core.messages.work_items import format_sync_diagnostics, format_sync_refusal
from kit_core.store.db import Connection
from kit_core.store.key_value import put_value
from kit_core.store.keys import SYNC_KEY, BranchSyncResult
from kit_core.store.queue import wake_parked_jobs
from kit_sync.apply import SyncReport, post_sync_note_once, sync_branches
from kit_sync.description import compute_text_digest
from kit_sync.loader import read_branch_tips
from kit_sync.trees import is_notes_path
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.escalation import open_escalation_issue
from kit_worker.jobs.work_items import build_follow_up_requests, build_sync_context, save_work_item_summaries
from kit_worker.runtime.results import Completed, Failed, JobResult

MAX_OUTPUT_LINE_COUNT = 200
# The cause keys of pushes. Any other cause, such as a merge, requires a sync even if no file changed.
_PUSH_KEY_PREFIXES = ("commit:", "ci:")
_UNCHANGED_RESULT = BranchSyncResult(True, [f"Nothing to sync: {SLOPKIT_DIRECTORY}/ is unchanged."])


async def handle_sync_job(context: JobContext, causes: Sequence[Cause[BranchPayload]]) -> JobResult:
    """Sync each branch whose digest changed, whose last sync was invalid or whose cause is not a push.

    If GitLab refuses a request, open an escalation issue.
    """
    project = context.project
    if not project.default_branch:
        return Completed(Reason(ReasonCode.EMPTY_REPOSITORY))
    branches = list(dict.fromkeys(cause.payload.branch for cause in causes))
    forced_branches = {cause.payload.branch for cause in causes if not cause.key.startswith(_PUSH_KEY_PREFIXES)}
    results = await context.get_value(SYNC_KEY) or {}
    digests = await _compute_branch_digests(context, branches)

    def is_due(branch: str) -> bool:
        if last_result := results.get(branch):
            return last_result.state != digests[branch] or not last_result.valid
        return bool(digests[branch]) or branch.startswith(context.config.branch_prefix)

    def build_job_result() -> dict[str, Any]:
        return {branch: asdict(results.get(branch, _UNCHANGED_RESULT)) for branch in branches}

    if not (due_branches := [branch for branch in branches if branch in forced_branches or is_due(branch)]):
        return Completed(Reason(ReasonCode.SLOPKIT_UNCHANGED), build_job_result())
    try:
        async with context.effects.record_effect(f"sync.{context.job.attempt}"):
            # Any Developer can push a branch, and git does not show who did.
            should_propose = context.dependencies.settings.min_access > DEVELOPER_ACCESS
            report = await sync_branches(await build_sync_context(context), due_branches, should_propose=should_propose)
    except NotFoundError:  # something was deleted meanwhile, and the next attempt will not see it
        raise
    except (RequestRefusedError, PushRejectedError) as error:
        with suppress(RequestRefusedError):
            title = f"Kit Agency could not sync {SLOPKIT_DIRECTORY}/"
            await open_escalation_issue(context, "failed:sync", title, format_sync_refusal(str(error), context.job.id))
        return Failed(Reason.from_text(error))

    for branch in due_branches:
        diagnostics, lines = report.diagnostics_by_branch.get(branch, []), _format_output(branch, report)
        if diagnostics and lines != results.get(branch, _UNCHANGED_RESULT).lines:
            await _report_diagnostics(context, report, branch, diagnostics)
        results[branch] = BranchSyncResult(not diagnostics, lines, digests[branch])
    existing_branches = {project.default_branch, *report.index.trees.branches, *due_branches}
    if results.keys() - existing_branches:
        existing_branches |= (await context.repo.list_remote_branches()).keys()

    async def save_results(conn: Connection) -> None:
        await put_value(
            conn, project.id, SYNC_KEY, {name: result for name, result in results.items() if name in existing_branches}
        )
        await save_work_item_summaries(conn, context, report.index)
        if report.write_summaries:  # an edit may have removed the blocker that a job waits for
            await wake_parked_jobs(conn, context.now, project_id=project.id)

    requests = await build_follow_up_requests(context, report)
    if errors := [Reason.from_text(diagnostics[0]) for diagnostics in report.diagnostics_by_branch.values()]:
        return Failed(Reason.combine_all(errors), build_job_result(), requests, save_results)
    return Completed(
        Reason(ReasonCode.SYNCED, count=len(report.write_summaries)), build_job_result(), requests, save_results
    )


async def _compute_branch_digests(context: JobContext, branches: list[str]) -> dict[str, str]:
    """Return, for each of `branches`, a digest of all that its sync depends on, or "" if that is nothing."""
    project = context.project
    heads = {branch: sha for branch, sha in (await project.fetch_branches(*branches)).items() if sha}
    default_sha = await project.get_default_sha()
    digests = dict.fromkeys(branches, "")
    for branch, tip in (await read_branch_tips(project.repo, default_sha, heads)).items():
        digests[branch] = compute_text_digest(repr(sorted(tip.changes.items()))) if tip.changes else ""
    if project.default_branch in branches:
        tree_entries = await project.repo.list_tree_entries(default_sha, SLOPKIT_DIRECTORY)
        digests[project.default_branch] = ""
        # Plain tuples keep class names out of the stored digest.
        if files := [(path, *entry) for path, entry in tree_entries.items() if not is_notes_path(path)]:
            # Merging a task whose file is already on the default branch changes no file, yet completes the task.
            merge_requests = await context.gitlab.list_merge_requests(state="opened")
            open_iids = [
                merge_request.iid for merge_request in merge_requests if KINDS_BY_LABEL.keys() & merge_request.labels
            ]
            digests[project.default_branch] = compute_text_digest(repr((files, open_iids)))
    return digests


def _format_output(branch: str, report: SyncReport) -> list[str]:
    """Return the lines for the CI job of `branch`. If it is valid, they cover every branch that this job synced."""
    diagnostics = report.diagnostics_by_branch.get(branch)
    lines = [*map(str, diagnostics)] if diagnostics else [*report.notices, *report.write_summaries]
    if len(lines) > MAX_OUTPUT_LINE_COUNT:
        lines[MAX_OUTPUT_LINE_COUNT:] = [f"… and {len(lines) - MAX_OUTPUT_LINE_COUNT} more"]
    return [*lines, f"Nothing was synced from {branch}."] if diagnostics else lines or ["GitLab is up to date."]


async def _report_diagnostics(
    context: JobContext, report: SyncReport, branch: str, diagnostics: list[Diagnostic]
) -> None:
    """Post `diagnostics` on the branch's merge request or head commit, since the project may lack the CI job."""
    trees, text = report.index.trees, format_sync_diagnostics(str(InvalidFilesError(diagnostics)))
    with suppress(RequestRefusedError):  # the job's result has them too
        if merge_request := report.index.find_open_merge_request(branch):
            await post_sync_note_once(context.gitlab, merge_request.reference, text)
        else:
            await context.gitlab.comment_on_commit(
                trees.branches[branch].sha if branch in trees.branches else trees.sha, text
            )


SYNC_JOB = JobDefinition(TypeAdapter(BranchPayload), handle_sync_job)
