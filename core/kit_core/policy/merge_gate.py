"""The `kit/gate` commit status, and the state of the project's own CI."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta

from kit_core.domain.config import Config
from kit_core.domain.gitlab import PipelineJob, PipelineReport, Project
from kit_core.domain.merge_request_state import CiState, MergeRequestState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import Status
from kit_core.domain.waits import WaitCondition

GATE_NAME = "kit/gate"
PIPELINE_CREATION_TIMEOUT = timedelta(minutes=2)  # GitLab creates a new commit's pipeline in the background
# These states never end without a user, and the author of the patch cannot repair them.
STALLED_CI_REASONS = frozendict(
    canceled=ReasonCode.PIPELINE_CANCELED,
    manual=ReasonCode.PIPELINE_MANUAL,
    skipped=ReasonCode.PIPELINE_SKIPPED,
    invalid=ReasonCode.PIPELINE_INVALID,
    missing=ReasonCode.PIPELINE_MISSING,
)
_OWN_JOB_NAMES = (GATE_NAME, "kit:sync-push")
_INACTIVE_JOB_STATUSES = {"success", "skipped", "failed", "canceled", "manual", "created"}
_CI_STATE_PRIORITY: tuple[CiState, ...] = ("failed", "invalid", "running", "manual", "canceled", "passed", "skipped")


def list_required_jobs(jobs: Iterable[PipelineJob]) -> list[PipelineJob]:
    """Return the project's own `jobs` that are not allowed to fail."""
    return [job for job in jobs if job.name not in _OWN_JOB_NAMES and not job.allow_failure]


def list_failed_jobs(jobs: Iterable[PipelineJob]) -> list[PipelineJob]:
    return [job for job in list_required_jobs(jobs) if job.status == "failed"]


def iter_jobs(report: PipelineReport) -> Iterator[PipelineJob]:
    """Yield the jobs of the child pipelines, whose logs explain a failed trigger job, and then the pipeline's own."""
    for child in report.children:
        yield from iter_jobs(child)
    yield from report.jobs


def has_no_jobs(report: PipelineReport) -> bool:
    """Return whether GitLab saved this CI pipeline without jobs. A commit status alone would then set its status."""
    return report.pipeline.source != "external" and all(job.name == GATE_NAME for job in report.jobs)


def evaluate_pipeline(report: PipelineReport | None) -> CiState:
    """Return the state of a pipeline and its children from their jobs, since our gate changes GitLab's own status."""
    if report is None:
        return "none"
    states = {_evaluate_jobs(report), *map(evaluate_pipeline, report.children)}
    return next((state for state in _CI_STATE_PRIORITY if state in states), "none")


def _evaluate_jobs(report: PipelineReport) -> CiState:
    if report.pipeline.has_config_error:
        return "invalid"
    if has_no_jobs(report):
        if report.pipeline.status in ("created", "preparing"):
            return "running"
        return "skipped" if report.pipeline.status == "skipped" else "invalid"
    statuses = {job.status for job in list_required_jobs(report.jobs)}
    if not statuses:  # only jobs that may fail: they count for the commit, and never against it
        optional = {job.status for job in report.jobs if job.name not in _OWN_JOB_NAMES}
        return "running" if optional - _INACTIVE_JOB_STATUSES else "passed" if "success" in optional else "none"
    if "failed" in statuses:
        return "failed"
    if statuses - _INACTIVE_JOB_STATUSES:
        return "running"
    # Jobs after a blocking manual job stay `created`.
    outcomes: dict[str, CiState] = {"manual": "manual", "canceled": "canceled", "created": "running"}
    outcomes["success"] = "passed"
    return next((state for status, state in outcomes.items() if status in statuses), "skipped")


def resolve_ci_state(
    report: PipelineReport | None, previous: CiState, head_age: timedelta, *, is_required: bool
) -> CiState:
    """Return the CI state of a head that we first saw `head_age` ago, allowing for a pipeline not yet created."""
    if (state := evaluate_pipeline(report)) != "none":
        return state
    if (is_required or previous == "running") and head_age < PIPELINE_CREATION_TIMEOUT:
        return "running"
    return "missing" if is_required else "none"


def is_pipeline_required(project: Project, config: Config) -> bool:
    return project.pipeline_must_succeed or config.test == "pipeline"


def compute_head_ci_state(
    report: PipelineReport | None, state: MergeRequestState, project: Project, config: Config, now: datetime
) -> CiState:
    """Return the CI state of the head of `state`, whose head pipeline is `report`."""
    head_age = now - (state.head_seen_at or now)
    return resolve_ci_state(report, state.ci_state, head_age, is_required=is_pipeline_required(project, config))


def build_pipeline_wait(ci_state: CiState) -> WaitCondition:
    """Return the wait for a pipeline that has not passed."""
    code = STALLED_CI_REASONS.get(ci_state, ReasonCode.PIPELINE_RUNNING)
    return WaitCondition(Reason(code), requires_human=ci_state in STALLED_CI_REASONS)


def has_passed_tests(state: MergeRequestState, config: Config) -> bool:
    """Return whether the project's `test`, if it has one, has passed on the current head."""
    return config.test is None or (state.ci_state == "passed" if config.test == "pipeline" else state.has_passed_check)


def compute_gate_state(
    status: Status | None, *, has_all_verdicts: bool, has_passed_tests: bool, ci_state: CiState, is_ci_required: bool
) -> str:
    """Return the gate's state. It is `skipped`, which neither blocks nor allows a merge, once a user takes over."""
    if status is None or (status is Status.APPROVED and not has_all_verdicts):
        return "skipped"
    # A successful status with no CI job creates a pipeline of its own, which would satisfy "Pipelines must succeed".
    has_passed_ci = ci_state == "passed" or (ci_state == "none" and not is_ci_required)
    return "success" if status is Status.APPROVED and has_passed_tests and has_passed_ci else "pending"


def combine_gate_states(states: Collection[str]) -> str:
    """Return the one state for the merge requests that share a commit, and thus its status: the least permissive."""
    return next((state for state in ("pending", "skipped", "success") if state in states), "skipped")


def plan_gate_status(state: str, current: str | None, *, is_required: bool, is_pipeline_empty: bool) -> str | None:
    """Return the commit status to post for the gate's `state`, or None if GitLab's `current` one is right.

    A pending status keeps its pipeline unfinished, which hides the project's artifacts. So it is posted only where
    "Pipelines must succeed" `is_required`, since elsewhere it prevents no merge.
    """
    if is_pipeline_empty:  # any status of ours replaces that pipeline's own, so one that joined it must fail
        return "failed" if current not in (None, "failed") else None
    if state == "success" or (state == "pending" and is_required):
        return None if current == state else state
    return "skipped" if current in ("pending", "success", "failed") else None
