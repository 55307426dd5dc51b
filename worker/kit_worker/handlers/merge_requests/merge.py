"""The merge train: merges approved merge requests one at a time, each verified on top of its target.

The train only updates the source branch and merges. The merge request's own lane verifies the new head, as after any
rebase, and requests the train again when its gate is green.
"""

import asyncio
from collections.abc import Sequence
from datetime import datetime, timedelta

from pydantic import TypeAdapter

from kit_core.domain.causes import Cause, MergePayload
from kit_core.domain.gitlab import MergeRequest
from kit_core.domain.jobs import JobState
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.references import IssuableReference
from kit_core.domain.status import Status
from kit_core.errors import TransientError
from kit_core.git import PushRejectedError, StaleRefError
from kit_core.gitlab.errors import PermissionDeniedError, RequestRefusedError
from kit_core.messages.merge_requests import format_merge_race_note, format_train_wait_note
from kit_core.policy.job_requests import build_reconcile_request
from kit_core.policy.merge_gate import evaluate_pipeline
from kit_core.policy.merge_train import TrainStep, plan_train_step
from kit_core.store.job_queries import has_job_in_state
from kit_core.store.keys import TRAIN_KEY, TrainReservation
from kit_core.store.merge_requests import MergeRequestRow, get_merge_request_row
from kit_core.text.markdown import format_code
from kit_worker.jobs.admission import check_job_admission
from kit_worker.jobs.context import JobContext
from kit_worker.jobs.definition import JobDefinition
from kit_worker.runtime.results import Completed, Deferred, JobResult

RESERVATION_TIMEOUT = timedelta(hours=2)  # after which a pipeline that never ends stops delaying the others
RETRY_INTERVAL = timedelta(minutes=1)
MAX_MERGE_ATTEMPT_COUNT = 3  # before a refusal is reported as lasting
MAX_ERROR_LENGTH = 500


async def handle_merge_job(context: JobContext, causes: Sequence[Cause[MergePayload]]) -> JobResult:
    job, retry_at = context.job, context.now + RETRY_INTERVAL
    if wait := await check_job_admission(context, should_apply_hours=False):
        return Deferred.from_wait(wait)
    if context.project.row.paused:
        return Deferred(Reason(ReasonCode.PROJECT_RESUME), retry_at)
    wait_reasons, requests = [], []
    for iid in dict.fromkeys(cause.payload.iid for cause in causes):
        if (row := await _get_eligible_row(context, iid)) is None:
            continue
        if reason := await _get_queue_wait(context, iid) or await _advance_merge_request(context, row):
            wait_reasons.append(Reason(ReasonCode.TRAIN_ENTRY_WAITS, iid=iid, reason=reason))
        else:
            key = f"train:{job.id}:{job.attempt}"
            requests.append(
                build_reconcile_request(job.project_id, IssuableReference("!", iid), key, should_fetch=True)
            )
    if not wait_reasons:  # a reconciliation requests the train again only once this job has ended
        return Completed(Reason(ReasonCode.TRAIN_FINISHED), successor_jobs=requests)
    await context.enqueue_jobs(requests)
    return Deferred(Reason.combine_all(wait_reasons), retry_at)


async def _get_eligible_row(context: JobContext, iid: int) -> MergeRequestRow | None:
    async with context.begin_read() as conn:
        row = await get_merge_request_row(conn, context.project.id, iid)
    is_eligible = row and row.state == "opened" and row.status == Status.APPROVED and row.kind in context.config.train
    return row if is_eligible else None


async def _get_queue_wait(context: JobContext, iid: int) -> Reason | None:
    """Return why `iid` may not advance: it is paused, or another merge request is being verified."""
    async with context.begin_read() as conn:
        if await has_job_in_state(conn, context.project.id, f"!{iid}", JobState.PAUSED):
            return Reason(ReasonCode.TRAIN_PAUSE)
    match await context.get_value(TRAIN_KEY):
        case TrainReservation(iid=int(other_iid), until=datetime() as until) if (
            other_iid != iid and context.now <= until
        ):
            if await _get_eligible_row(context, other_iid):
                return Reason(ReasonCode.TRAIN_PREDECESSOR, iid=other_iid)
    return None


async def _advance_merge_request(context: JobContext, row: MergeRequestRow) -> Reason | None:
    """Take the next step for `row`. Returns what a user must do first, or None if its own lane continues."""
    state, merge_request = row.workflow_state, await context.gitlab.get_merge_request(row.iid)
    heads = await context.project.fetch_branches(merge_request.source_branch, merge_request.target_branch)
    head, target_sha = heads[merge_request.source_branch], heads[merge_request.target_branch]
    if not head or not target_sha:
        return None
    step = plan_train_step(
        merge_request,
        state,
        head=head,
        contains_target=await context.repo.is_ancestor(target_sha, head),
        have_definitions_changed=await context.project.have_definitions_changed(state.default_sha),
    )
    match step:
        case TrainStep.RECONCILE:
            return None
        case TrainStep.RETRY_LATER:
            raise TransientError(f"GitLab is still checking {merge_request.reference}", retry_after=1)
        case TrainStep.UPDATE_BRANCH:
            if (reason := await _update_source_branch(context, merge_request, head, target_sha)) is None:
                return None
        case TrainStep.MERGE:
            if await _has_unread_activity(context, state, merge_request, head):
                return None
            reason = await _accept_merge_request(context, merge_request, head)
    await context.put_value(TRAIN_KEY, TrainReservation())
    if reason:
        text = format_train_wait_note(state.requester, reason)
        await context.effects.post_note(f"stuck.{row.iid}.{head[:12]}", merge_request.reference, text)
    return reason


async def _update_source_branch(
    context: JobContext, merge_request: MergeRequest, head: str, target_sha: str
) -> Reason | None:
    """Put the source branch on top of `target_sha`, as the merge method requires. Returns why that failed."""
    repo, source, target = context.repo, merge_request.source_branch, merge_request.target_branch
    merged_sha = (await repo.merge_commits(target_sha, head, f"Merge {source} into {target}")).sha
    if merged_sha is None:  # the merge request's own lane repairs the conflict
        return None
    if await context.gitlab.is_branch_protected(source):
        return Reason(ReasonCode.TRAIN_PROTECTED_SOURCE, source=format_code(source), target=format_code(target))
    await context.put_value(TRAIN_KEY, TrainReservation(merge_request.iid, context.now + RESERVATION_TIMEOUT))
    # A merge commit would stay in a history that the project keeps linear. A rebase would drop earlier merge commits.
    is_linear = all(len(commit.parents) == 1 for commit in await repo.list_commits(target_sha, head))
    error_message = None

    async def rebase_branch() -> None:
        nonlocal error_message
        error_message = await context.gitlab.rebase_merge_request(merge_request.iid)

    try:
        if context.project.metadata.merge_method != "merge" and is_linear:
            await context.effects.apply_change("rebase", rebase_branch)
        else:
            await context.effects.apply_change(
                "merge-target", lambda: repo.push_commit(merged_sha, source, expected=head)
            )
    except (PushRejectedError, RequestRefusedError) as error:
        error_message = str(error)
    except StaleRefError:  # a user pushed, and the lane examines that commit first
        return None
    if not error_message:
        return None
    return Reason(
        ReasonCode.TRAIN_UPDATE_FAILED,
        source=format_code(source),
        target=format_code(target),
        error=error_message[:MAX_ERROR_LENGTH],
    )


async def _has_unread_activity(
    context: JobContext, state: MergeRequestState, merge_request: MergeRequest, head: str
) -> bool:
    """Return whether a note or a pipeline has appeared since the merge request's own lane last read it."""
    gitlab = context.gitlab
    notes, report = await asyncio.gather(
        gitlab.list_notes(merge_request.reference), gitlab.get_head_pipeline(merge_request, head)
    )
    return evaluate_pipeline(report) != state.ci_state or any(
        note.id > state.last_read_note_id and (note.author is None or note.author.id != context.bot_user.id)
        for note in notes
    )


async def _accept_merge_request(context: JobContext, merge_request: MergeRequest, head: str) -> Reason | None:
    """Merge through GitLab, which applies the project's merge method, squash option and templates. Returns why not."""
    if merge_request.merge_status != "mergeable":
        return Reason(ReasonCode.TRAIN_NOT_MERGEABLE, merge_status=merge_request.merge_status)
    effect_name = f"merge.{merge_request.iid}.{head[:12]}"
    try:
        await context.effects.apply_change(
            effect_name,
            lambda: context.gitlab.accept_merge_request(merge_request.iid, head, squash=merge_request.squash_on_merge),
        )
    except PermissionDeniedError:
        return Reason(ReasonCode.TRAIN_PERMISSION, target=format_code(merge_request.target_branch))
    except RequestRefusedError as error:
        if context.steps.count_with_prefix(effect_name) >= MAX_MERGE_ATTEMPT_COUNT:
            return Reason(ReasonCode.TRAIN_MERGE_REFUSED, error=error.reason[:MAX_ERROR_LENGTH])
        raise TransientError(f"GitLab did not merge {merge_request.reference}: {error.reason}", retry_after=1) from None
    await _report_unverified_merge(context, merge_request, head)
    return None


async def _report_unverified_merge(context: JobContext, merge_request: MergeRequest, head: str) -> None:
    """Warn the author if the target moved just before the merge, so that the merged tree is not that of `head`."""
    merged_sha = (await context.gitlab.get_merge_request(merge_request.iid)).merged_sha
    await context.project.fetch_branches(merge_request.target_branch)
    if merged_sha and await context.repo.list_changes(head, merged_sha):
        username = merge_request.author.username if merge_request.author else None
        text = format_merge_race_note(username, merge_request.target_branch, head, merged_sha)
        await context.effects.post_note(f"race.{merge_request.iid}", merge_request.reference, text)


MERGE_JOB = JobDefinition(TypeAdapter(MergePayload), handle_merge_job)
