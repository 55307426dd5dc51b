"""The keys and value types of every view.

The keys are those of the `--json` output, so they keep their spelling when a column or a stored field is renamed.
A `...Row` type is the direct result of a query. A `...View` type that extends it adds computed keys.
"""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

from kit_core.policy.pauses import PauseScope

type Timestamp = str  # ISO 8601
type CostUnit = Literal["usd", "tokens"]


class Page[RowT](TypedDict):
    rows: list[RowT]
    more: bool  # further rows exist beyond the limit


class CostView(TypedDict):
    usd: float
    tokens: int
    unpriced: bool  # some tokens have no known price, so `usd` is a lower bound
    requests: int
    text: str


# Events and causes


class EventView(TypedDict):
    id: int
    delivery: str | None  # the webhook's delivery id
    project_id: int | None
    project: str | None  # the project's path
    lane: str | None
    source: str
    summary: str
    actor: str | None
    outcome: str
    reason: str
    jobs: list[int]
    at: Timestamp
    is_internal: bool  # the event is an internal note, which `@kit` commands must not reveal


class ExplainedEventView(EventView):
    became: list[str]  # for each job of the event, a clause with its name and current state


class CauseView(TypedDict):
    key: str
    data: dict[str, Any]
    dropped: str | None  # why the worker rejected the cause
    at: Timestamp


class DroppedCauseView(TypedDict):
    """A cause that the worker rejected."""

    key: str
    job_id: int
    dropped: str  # the rejection reason
    at: Timestamp


class LaneDroppedCauseView(DroppedCauseView):
    role: str
    flow: str


class JobDroppedCauseView(DroppedCauseView):
    data: dict[str, Any]


# Flows and steps


class StepView(TypedDict):
    key: str
    kind: str
    state: str
    started_at: Timestamp
    finished_at: Timestamp | None
    result: Any  # for a stage, `documents.build_stage_result_view` defines the keys


class StageView(TypedDict):
    name: str
    kind: str  # agent, exec, builtin, tool or parallel
    does: str  # the role, command, action name or quorum, depending on `kind`
    state: str  # pending, running, passed, failed, interrupted or skipped
    return_to: str | None
    config: dict[str, Any]  # with the documented keys of a flow file
    runs: list[StepView]
    parallel: list[StageView]


class FlowView(TypedDict):
    name: str
    description: str
    input: dict[str, Any] | None  # a JSON Schema
    stages: list[StageView]


# Jobs


class JobRow(TypedDict):
    id: int
    project_id: int
    project: str  # the project's path
    lane: str
    title: str | None  # of the lane's merge request
    role: str
    flow: str
    housekeeping: bool  # the job runs neither an agent nor a flow
    state: str
    reason: str  # what the job waits for, or how it finished
    stop: str | None  # "pause" or "cancel", if one is requested of the running job
    attempt: int
    failures: int
    error: str  # of the last failed attempt
    pauses: dict[PauseScope, str]  # the reason of each pause that applies
    retried_as: int | None
    created_at: Timestamp
    started_at: Timestamp | None
    finished_at: Timestamp | None


class JobView(JobRow):
    waits_for: str | None  # set while the job is waiting, parked or paused
    cost: CostView


class JobDetailView(JobView):
    result: dict[str, Any] | None
    worker: str | None
    steps: list[StepView]
    uncertain: list[StepView]  # effects whose outcome a user must confirm
    causes: list[CauseView]
    models: dict[str, CostView]
    graph: FlowView | None


class OpenJobsView(TypedDict):
    running: list[JobView]
    waiting: list[JobView]  # includes parked and paused jobs
    housekeeping: list[JobView]  # these are in neither list above
    more_open: bool


class TranscriptEntryView(TypedDict):
    id: int
    step: str
    kind: str
    data: dict[str, Any]
    at: Timestamp
    text: str
    length: int  # of the untruncated text


class TranscriptPage(TypedDict):
    entries: list[TranscriptEntryView]  # oldest first
    more: bool  # further entries exist in the direction of reading
    last: int  # the `after` argument for the next page
    live: bool  # the job is open, so it may add entries


# Merge requests and issues


class MergeRequestView(TypedDict):
    project_id: int
    project: str  # the project's path
    iid: int
    title: str
    web_url: str
    state: str
    kind: str | None
    status: str | None
    cycles: int
    waiting: str | None  # why no job runs
    needs_person: bool
    work_item: str | None
    updated_at: Timestamp


class CheckView(TypedDict):
    sha: str
    command: str
    passed: bool
    output: str
    counts: str
    skipped_directories: list[str]
    current: bool  # `sha` is the merge request's head


class ProofView(TypedDict):
    criterion: str
    test: str
    command: str
    files: list[str]
    new_behaviour: bool
    before: str
    after: str
    proves: bool


class VerdictView(TypedDict):
    status: str
    passed: bool
    summary: str
    current: bool  # the verdict is for the merge request's current patch


class EvidenceView(TypedDict):
    head: str | None
    source: str | None
    target: str | None
    plan: str
    weakened: list[str]  # tests that the patch deletes, skips or weakens
    ci: str
    requester: str | None
    design: str | None  # a sentence about the design approval, if one is required
    check: CheckView | None
    proofs: list[ProofView]
    verdicts: list[VerdictView]


class IssuableView(TypedDict):
    """A merge request or an issue. Lists are newest first."""

    project_id: int
    project: str
    reference: str
    web_url: str
    cycle_limit: int
    merge_request: MergeRequestView | None  # None for an issue, and until a worker has read the merge request
    evidence: EvidenceView | None  # None when `merge_request` is
    jobs: list[JobView]
    more_jobs: bool
    housekeeping: list[JobView]
    events: list[EventView]
    dropped: list[LaneDroppedCauseView]
    cost: CostView


# Work items


class WorkItemView(TypedDict):
    id: str
    kind: str
    title: str
    path: str
    parent: str | None
    blocked_by: list[str]
    state: str
    done: bool
    issue: int | None
    confidential: bool
    merge_request: int | None


class SpecView(WorkItemView):
    tasks: int  # the number of tasks among the descendants
    tasks_done: int


class BlockerView(TypedDict):
    id: str
    title: str
    done: bool


class WorkItemNode(SpecView):
    children: list[WorkItemNode]
    status: str | None  # this and the next two keys are those of the item's merge request
    waiting: str | None
    needs_person: bool | None
    cost: CostView
    blockers: list[BlockerView]


class WorkItemTreeView(TypedDict):
    project_id: int
    project: str
    web_url: str
    splits: list[JobView]  # the jobs that split the root into tasks
    tree: WorkItemNode
    lanes: list[str]  # of the tree's merge requests
    cost: CostView


# Projects and the installation


class ProjectRowView(TypedDict):
    id: int
    path: str
    web_url: str
    default_branch: str | None
    paused: bool
    active: bool
    config_sha: str | None
    config_error: str | None


class ProjectView(ProjectRowView):
    """Here `paused` is also true if only the installation is paused."""

    pause_scopes: list[PauseScope]


class ProjectQueueView(TypedDict):
    id: int
    path: str
    active: bool
    paused: bool
    pause_scopes: list[PauseScope]
    parallel_jobs: int | None
    config_error: str | None
    jobs: dict[str, int]  # the number of jobs in each open state


class ProjectListView(TypedDict):
    sharing: str
    workers_alive: bool
    projects: list[ProjectQueueView]


class NextWorkView(TypedDict):
    project: str
    mode: str
    role: str | None
    task: str | None
    reason: str


class ScheduleView(TypedDict):
    id: str
    cron: str
    timezone: str
    title: str
    prompt: str
    flow: str | None
    risk: str
    last: Timestamp | None
    next: Timestamp | None


class WatchView(TypedDict):
    """A watch within a project view. The optional keys are absent until the watch has stored progress."""

    id: str
    command: list[str]
    interval_seconds: int
    flow: str
    state: str
    cursor: Any
    polled_at: Timestamp | None
    error: str | None
    failures: NotRequired[int]
    has_baseline: NotRequired[bool]
    accepted: NotRequired[int]


class WatchProgressView(TypedDict):
    state: str
    cursor: Any
    polled_at: Timestamp | None
    error: str
    failures: int  # consecutive failed polls
    has_baseline: bool
    accepted: int  # the number of events that have started a run


class WatchStatusView(WatchProgressView):
    """A watch as `kit watch` lists it."""

    project: str
    id: str
    flow: str
    interval_seconds: int
    pause_scopes: list[PauseScope]


class PeriodicTaskFailureView(TypedDict):
    name: str
    error: str


class AttentionItem(TypedDict):
    """Something that waits for a user."""

    kind: str  # config, paused, watch, duty, uncertain, merge_request or failed
    project_id: int
    project: str
    lane: str | None
    job_id: int | None
    title: str
    reason: str
    status: str | None
    since: Timestamp | None


class SchedulingLimitsView(TypedDict):
    mode: str
    overall: int | None
    per_project: int | None


class WorkersView(TypedDict):
    alive: bool
    sharing: SchedulingLimitsView


class ActivityView(OpenJobsView):
    workers: WorkersView
    attention: list[AttentionItem]
    recent: list[JobView]
    today: CostView


class InstallationView(ActivityView):
    paused: bool
    projects: list[ProjectView]


class ProjectDetailView(ProjectView, ActivityView):
    specs: list[SpecView]
    flows: list[FlowView]
    schedules: list[ScheduleView]
    watches: list[WatchView]
    failing_duties: list[PeriodicTaskFailureView]
    events: list[EventView]


# Insights


class InsightGroupView(TypedDict):
    name: str  # a project path, role or model
    cost: CostView
    daily: dict[CostUnit, list[float]]
    ended: int  # the number of merged or closed merge requests
    merged: int
    merge_rate: float | None
    cycles: float | None  # the mean per ended merge request


class InsightsView(TypedDict):
    days: list[str]
    groups: list[InsightGroupView]  # most expensive first
    cost: CostView


# Explanations


class Explanation(TypedDict):
    subject: str
    answer: list[str]  # the conclusion, as sentences
    events: Sequence[ExplainedEventView]  # oldest first
    jobs: Sequence[JobView]
    dropped: Sequence[DroppedCauseView]


class IssuableExplanation(Explanation):
    pauses: list[str]  # the sentences of `answer` that describe pauses
    merge_request: MergeRequestView | None
    cycle_limit: int
    cost: CostView
