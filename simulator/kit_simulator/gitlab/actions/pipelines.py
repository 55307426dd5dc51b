"""Records pipelines, jobs and commit statuses. No job runs: callers supply the results."""

from collections.abc import Mapping
from functools import partial

from kit_simulator.gitlab import payloads
from kit_simulator.gitlab.errors import Refusal
from kit_simulator.gitlab.model import FINISHED_STATUSES, Job, Pipeline, Project
from kit_simulator.gitlab.users import User

# Maps a job name to its status, or to its status and log.
type JobResults = Mapping[str, str | tuple[str, str]]
JOB_STATUSES = ("created", "pending", "running", "manual", *FINISHED_STATUSES)


def create_pipeline(project: Project, user: User, ref: str, sha: str, source: str) -> Pipeline:
    instance = project.instance
    now = project.instance.get_time()
    pipeline = Pipeline(
        instance.allocate_id("pipeline"),
        instance.allocate_id("pipeline", project),
        project,
        ref,
        sha,
        source,
        user,
        now,
        now,
    )
    project.pipelines[pipeline.id] = pipeline
    return pipeline


def add_job(pipeline: Pipeline, name: str, user: User) -> Job:
    """Add the job `name` to `pipeline`, and mark earlier jobs of that name as retried."""
    for earlier_job in pipeline.jobs:
        earlier_job.retried |= earlier_job.name == name
    instance = pipeline.project.instance
    pipeline.jobs.append(Job(instance.allocate_id("job"), pipeline, name, user, instance.get_time()))
    return pipeline.jobs[-1]


def set_job_status(job: Job, status: str) -> None:
    if status not in JOB_STATUSES:
        raise ValueError(f"The job status must be one of {', '.join(JOB_STATUSES)}, not {status!r}")
    now = job.pipeline.project.instance.get_time()
    job.status = status
    job.started_at = job.started_at or (now if status in ("running", "success", "failed") else None)
    job.finished_at = now if status in FINISHED_STATUSES else None


def record_results(pipeline: Pipeline, results: JobResults) -> None:
    """Apply `results` to the jobs of `pipeline` and send the webhooks. A result for a finished job retries the job."""
    for name, result in results.items():
        job = _find_unfinished_job(pipeline, name) or add_job(pipeline, name, pipeline.user)
        status, job.trace = (result, job.trace) if isinstance(result, str) else result
        has_changed = status != job.status
        set_job_status(job, status)
        if has_changed and not job.downstream:
            pipeline.project.instance.webhooks.dispatch_event(
                pipeline.project, "job_events", partial(payloads.build_job_event, job)
            )
    update_pipeline_status(pipeline)


def update_pipeline_status(pipeline: Pipeline) -> None:
    """Recompute the pipeline's status from its jobs alone, as GitLab does after any change to one."""
    allowed_failure_statuses = ("failed", "canceled", "manual")
    statuses = {
        "success" if job.allow_failure and job.status in allowed_failure_statuses else job.status
        for job in pipeline.latest_jobs
    }
    set_pipeline_status(pipeline, _aggregate_statuses(statuses))


def set_pipeline_status(pipeline: Pipeline, status: str) -> None:
    if status != pipeline.status:
        instance = pipeline.project.instance
        pipeline.status, pipeline.updated_at = status, instance.get_time()
        instance.webhooks.dispatch_event(
            pipeline.project, "pipeline_events", lambda: payloads.build_pipeline_event(pipeline)
        )
        if (trigger := pipeline.trigger) and trigger.depends_on_downstream and status in FINISHED_STATUSES:
            set_job_status(trigger, status)
            update_pipeline_status(trigger.pipeline)


def create_child_pipeline(parent: Pipeline, name: str, *, depend: bool) -> Pipeline:
    """Add the trigger job `name`. Without `depend`, it succeeds as soon as the child pipeline exists."""
    child = create_pipeline(parent.project, parent.user, parent.ref, parent.sha, "parent_pipeline")
    job = add_job(parent, name, parent.user)
    child.trigger = job
    job.downstream = child
    job.depends_on_downstream = depend
    set_job_status(job, "running" if depend else "success")
    update_pipeline_status(parent)
    return child


def _aggregate_statuses(statuses: set[str]) -> str:
    statuses -= {"skipped"}
    if statuses & {"pending", "running"} or ("created" in statuses and "manual" not in statuses):
        return "pending" if statuses <= {"created", "pending"} else "running"
    return next((status for status in ("manual", "failed", "canceled", "success") if status in statuses), "skipped")


def _find_unfinished_job(pipeline: Pipeline, name: str) -> Job | None:
    return next((job for job in pipeline.latest_jobs if job.name == name and job.status not in FINISHED_STATUSES), None)


def set_commit_status(pipeline: Pipeline, user: User, name: str, state: str) -> Job:
    """Create or update the external job `name`. Raise `Refusal` for a transition that GitLab rejects."""
    job = _find_unfinished_job(pipeline, name)
    if job and (job.status == state or (job.status == "running" and state in ("pending", "skipped"))):
        event = {"pending": "enqueue", "skipped": "skip"}.get(state, "run")
        reason = f'Status cannot transition via "{event}"'
        raise Refusal(400, f"Cannot transition status via :{event} from :{job.status} (Reason(s): {reason})")
    job = job or add_job(pipeline, name, user)
    job.external, job.stage = True, "external"
    set_job_status(job, state)
    update_pipeline_status(pipeline)
    return job
