"""Maps each job kind to its definition, and runs a claimed job."""

from datetime import timedelta
from functools import partial
from typing import Any, assert_never

from kit_core.domain.jobs import Job, JobKind
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.references import IssuableReference
from kit_core.git import GitError
from kit_core.gitlab.errors import NotFoundError
from kit_core.gitlab.project import GitLabProject
from kit_core.operations.ownership import OtherInstallationError
from kit_core.store.causes import delete_job_causes
from kit_worker.handlers.automation.docs import DOCS_JOB
from kit_worker.handlers.automation.flow_run import FLOW_RUN_JOB
from kit_worker.handlers.automation.healing import HEALING_JOB
from kit_worker.handlers.automation.idle import IDLE_JOB
from kit_worker.handlers.automation.schedule import SCHEDULE_JOB
from kit_worker.handlers.automation.watch import WATCH_JOB
from kit_worker.handlers.merge_requests.check import CHECK_JOB
from kit_worker.handlers.merge_requests.command import COMMAND_JOB
from kit_worker.handlers.merge_requests.halt import HALT_JOB
from kit_worker.handlers.merge_requests.merge import MERGE_JOB
from kit_worker.handlers.merge_requests.pipeline import PIPELINE_JOB
from kit_worker.handlers.merge_requests.reconcile import RECONCILE_JOB
from kit_worker.handlers.merge_requests.turn import TURN_JOB
from kit_worker.handlers.work_items.default_branch_update import DEFAULT_BRANCH_UPDATE_JOB
from kit_worker.handlers.work_items.issue_to_task import ISSUE_TO_TASK_JOB
from kit_worker.handlers.work_items.notes import NOTES_JOB
from kit_worker.handlers.work_items.reconcile_issue import RECONCILE_ISSUE_JOB
from kit_worker.handlers.work_items.split import SPLIT_JOB
from kit_worker.handlers.work_items.sync import SYNC_JOB
from kit_worker.jobs.context import load_job_context
from kit_worker.jobs.definition import JobDefinition
from kit_worker.jobs.dependencies import WorkerDependencies
from kit_worker.runtime.results import Completed, Deferred, Failed, JobResult

_UNARCHIVE_RECHECK_INTERVAL = timedelta(hours=1)


def get_job_definition(kind: JobKind) -> JobDefinition[Any]:
    match kind:
        case JobKind.TURN:
            return TURN_JOB
        case JobKind.RECONCILE:
            return RECONCILE_JOB
        case JobKind.CHECK:
            return CHECK_JOB
        case JobKind.HALT:
            return HALT_JOB
        case JobKind.PIPELINE:
            return PIPELINE_JOB
        case JobKind.MERGE:
            return MERGE_JOB
        case JobKind.COMMAND:
            return COMMAND_JOB
        case JobKind.RECONCILE_ISSUE:
            return RECONCILE_ISSUE_JOB
        case JobKind.ISSUE_TO_TASK:
            return ISSUE_TO_TASK_JOB
        case JobKind.SYNC:
            return SYNC_JOB
        case JobKind.NOTES:
            return NOTES_JOB
        case JobKind.SPLIT:
            return SPLIT_JOB
        case JobKind.DEFAULT_BRANCH_UPDATE:
            return DEFAULT_BRANCH_UPDATE_JOB
        case JobKind.DOCS:
            return DOCS_JOB
        case JobKind.HEALING:
            return HEALING_JOB
        case JobKind.IDLE:
            return IDLE_JOB
        case JobKind.SCHEDULE:
            return SCHEDULE_JOB
        case JobKind.WATCH:
            return WATCH_JOB
        case JobKind.FLOW_RUN:
            return FLOW_RUN_JOB
        case _:
            assert_never(kind)


async def handle_job(dependencies: WorkerDependencies, job: Job) -> JobResult:
    """Load the context of `job` and run its handler, unless its project or issuable is unavailable."""
    try:
        context = await load_job_context(dependencies, job)
    except NotFoundError as error:
        return Failed(Reason(ReasonCode.NOT_RUN, reason=str(error)))
    except OtherInstallationError as error:  # without its causes, `kit reindex` finds those that nobody answered
        return Failed(Reason(ReasonCode.NOT_RUN, reason=str(error)), on_commit=partial(delete_job_causes, job=job))
    if context.project.metadata.archived:
        if job.role and len(context.steps):  # its checkpoint may hold commits that could not be pushed
            return Deferred(Reason(ReasonCode.PROJECT_UNARCHIVE), context.now + _UNARCHIVE_RECHECK_INTERVAL)
        return Completed(Reason(ReasonCode.NOT_RUN, reason=Reason(ReasonCode.PROJECT_ARCHIVED)))
    try:
        return await get_job_definition(job.kind).run_handler(context)
    except Exception as error:
        dependencies.invalidate_cache(job.project_id)  # the project may have been renamed, moved or archived
        issuable = IssuableReference.from_lane(job.lane)
        if isinstance(error, NotFoundError) and issuable and not await _has_issuable(context.gitlab, issuable):
            return Completed(Reason(ReasonCode.NOT_RUN, reason=Reason(ReasonCode.ISSUABLE_MISSING, reference=issuable)))
        if isinstance(error, GitError):  # if the token has expired, the API raises a transient error that says so
            await dependencies.load_project(job.project_id)
        raise


async def _has_issuable(gitlab: GitLabProject, issuable: IssuableReference) -> bool:
    try:
        await (gitlab.get_merge_request if issuable.is_merge_request else gitlab.get_issue)(issuable.iid)
    except NotFoundError:
        return False
    return True


async def report_final_failure(dependencies: WorkerDependencies, job: Job) -> None:
    """Tell users that `job` has no retry left, in the way that its kind defines."""
    if report_failure := get_job_definition(job.kind).report_final_failure:
        await report_failure(await load_job_context(dependencies, job, should_open_repository=False))
