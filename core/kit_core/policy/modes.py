"""Decides what a project does next. Workers act on the decision that `kit next` prints."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from kit_core.domain.causes import PLANNING_TURN, Cause
from kit_core.domain.config import Config, Modes
from kit_core.domain.jobs import JobKind, JobRequest, JobState
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.references import IssuableReference
from kit_core.domain.status import Kind, Status
from kit_core.domain.values import Risk
from kit_core.domain.work_item import WorkItem
from kit_core.policy.admission import AdmissionInput, check_admission
from kit_core.policy.job_requests import build_turn_request
from kit_core.policy.pauses import PauseScope, get_project_pause_reason

type ProjectMode = Literal["implement", "plan", "idle", "rest"]

IDLE_TASK_DIRECTORY = f"{SLOPKIT_DIRECTORY}/plans/idle/tasks"
IDLE_PREFIX = "idle-"
IDLE_INTERVAL = timedelta(days=1)
PLAN_CAUSE = Cause("plan", PLANNING_TURN)
_ACTIVE_STATES = (JobState.RUNNING, JobState.WAITING)
_STOP_WORDS = frozenset({"a", "an", "the", "for", "of", "to", "in", "on", "and", "with", "draft"})
_DUPLICATE_TITLE_SIMILARITY = 0.8  # the Jaccard index of two titles' words


@dataclass(frozen=True, slots=True)
class OpenJob:
    id: int
    lane: str
    role: str
    flow: str
    state: str
    reason: str = ""


@dataclass(frozen=True, slots=True)
class OpenTask:
    """An open merge request with a status."""

    iid: int
    title: str
    status: str | None
    work_item: str | None = None
    is_plannable: bool = False  # a task with no plan, for which none has been requested

    def __str__(self) -> str:
        return f"!{self.iid} {self.title}"


@dataclass(frozen=True, slots=True)
class IdleRun:
    """The default branch's head that the last idle job examined, and when."""

    sha: str
    at: datetime


@dataclass(frozen=True, slots=True)
class ProjectActivity:
    project_id: int
    now: datetime
    config: Config
    head: str | None = None
    pause_scopes: tuple[PauseScope, ...] = ()
    config_error: str | None = None
    jobs: Sequence[OpenJob] = ()  # in the order in which they will run
    tasks: Sequence[OpenTask] = ()
    last_idle_run: IdleRun | None = None


@dataclass(frozen=True, slots=True)
class NextWork:
    mode: ProjectMode
    reason: Reason
    role: str | None = None
    task: str | None = None
    request: JobRequest | None = None  # to enqueue, if the work is not queued yet


def count_proposal_capacity(tasks: Iterable[OpenTask], modes: Modes) -> int:
    """Return how many more proposals may be opened.

    A promoted proposal counts until it ends, or a project that promotes automatically would have no limit.
    """
    open_count = sum(task.status == Status.PROPOSED or (task.work_item or "").startswith(IDLE_PREFIX) for task in tasks)
    return max(0, modes.max_proposals - open_count)


def get_initial_status(risk: Risk | None, modes: Modes) -> Status:
    return Status.PLANNING if risk in modes.promote else Status.PROPOSED


def choose_next_work(activity: ProjectActivity) -> NextWork:
    if activity.pause_scopes:
        return NextWork("rest", get_project_pause_reason(activity.pause_scopes))
    agent_jobs = [job for job in activity.jobs if job.role]
    if active_job := next((job for job in agent_jobs if job.state in _ACTIVE_STATES), None):
        return _describe_job(activity, active_job)

    modes = activity.config.modes
    wait = check_admission(
        AdmissionInput(activity.now, config_error=activity.config_error, hours=activity.config.hours)
    )
    # Between two turns, the only job may be a system job that is about to enqueue the next turn.
    system_job = next((job for job in activity.jobs if job.state in _ACTIVE_STATES), None)
    proposals = [task for task in activity.tasks if task.status == Status.PROPOSED]
    unplanned_task = next((task for task in proposals if task.is_plannable), None)
    is_planning = any(_describe_job(activity, job).mode == "plan" for job in agent_jobs)
    if modes.plan and unplanned_task and not (wait or system_job or is_planning):
        request = build_turn_request(
            activity.project_id, IssuableReference("!", unplanned_task.iid), "planner", PLAN_CAUSE
        )
        return NextWork("plan", Reason(ReasonCode.PROPOSAL_WITHOUT_PLAN), "planner", str(unplanned_task), request)
    if agent_jobs:
        return _describe_job(activity, agent_jobs[0])
    if wait:
        return NextWork("rest", Reason(ReasonCode.PROJECT_WAITS, reason=wait.reason))
    if system_job:
        return NextWork("rest", Reason(ReasonCode.SYSTEM_JOB_FIRST, job_id=system_job.id, flow=system_job.flow))
    if (idle_refusal := _get_idle_refusal(activity)) is None:
        cause = Cause(f"idle:{activity.head}")
        request = JobRequest(activity.project_id, JobKind.IDLE, "idle", (cause,), role="scaffolder")
        return NextWork("idle", Reason(ReasonCode.IDLE_RUN), request.role, None, request)

    reasons = [
        Reason(ReasonCode.PROPOSALS_PENDING, count=len(proposals)) if proposals else Reason(ReasonCode.NOTHING_QUEUED)
    ]
    if unplanned_task:
        reasons.append(Reason(ReasonCode.MODE_DISABLED, mode="plan"))
    return NextWork("rest", Reason.combine_all([*reasons, idle_refusal]))


def _get_idle_refusal(activity: ProjectActivity) -> Reason | None:
    modes, last_run = activity.config.modes, activity.last_idle_run
    if not modes.idle:
        return Reason(ReasonCode.MODE_DISABLED, mode="idle")
    if activity.head is None:
        return Reason(ReasonCode.DEFAULT_BRANCH_UNREAD)
    if not count_proposal_capacity(activity.tasks, modes):
        return Reason(ReasonCode.PROPOSAL_LIMIT, limit=modes.max_proposals)
    if last_run and last_run.sha == activity.head:
        return Reason(ReasonCode.IDLE_HEAD_UNCHANGED)
    if last_run and activity.now < (due_at := last_run.at + IDLE_INTERVAL):
        return Reason(ReasonCode.IDLE_NOT_DUE, due_at=due_at.astimezone(UTC))
    return None


def _describe_job(activity: ProjectActivity, job: OpenJob) -> NextWork:
    task = next((task for task in activity.tasks if job.lane == f"!{task.iid}"), None)
    is_planning = task is not None and task.status == Status.PROPOSED and job.role == "planner"
    mode: ProjectMode = "idle" if job.lane == "idle" else "plan" if is_planning else "implement"
    match job.state:
        case JobState.RUNNING:
            reason = Reason(ReasonCode.JOB_RUNNING, job_id=job.id)
        case JobState.PARKED:
            reason = Reason(ReasonCode.JOB_PARKED, job_id=job.id, reason=job.reason)
        case JobState.PAUSED:
            reason = Reason(ReasonCode.JOB_PAUSED, job_id=job.id, reason=job.reason)
        case _ if job.reason:
            reason = Reason(ReasonCode.JOB_QUEUED_WITH_REASON, job_id=job.id, reason=job.reason)
        case _:
            reason = Reason(ReasonCode.JOB_QUEUED, job_id=job.id)
    return NextWork(mode, reason, job.role, str(task or IssuableReference.from_lane(job.lane) or job.flow))


def _extract_title_words(title: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w+", title.casefold()) if word not in _STOP_WORDS}


def select_new_proposals(
    drafts: Iterable[WorkItem], existing_ids: Collection[str], existing_titles: Iterable[str]
) -> list[WorkItem]:
    """Return the `drafts` that repeat no id or title, as tasks. Only a draft's title, body and risk are kept."""
    used_ids = {item_id.casefold() for item_id in existing_ids}
    used_word_sets = list(map(_extract_title_words, existing_titles))
    proposals = []
    for draft in drafts:
        item_id, words = IDLE_PREFIX + draft.id.casefold().removeprefix(IDLE_PREFIX), _extract_title_words(draft.title)
        has_similar_title = any(
            len(words & other) >= _DUPLICATE_TITLE_SIMILARITY * len(words | other) for other in used_word_sets
        )
        if has_similar_title or used_ids & {item_id, draft.id.casefold()}:
            continue
        used_ids.add(item_id)
        used_word_sets.append(words)
        path = f"{IDLE_TASK_DIRECTORY}/{item_id}/TASK.md"
        proposals.append(WorkItem(Kind.TASK, item_id, path, draft.title, draft.body, risk=draft.risk or "high"))
    return proposals
