"""Endpoints for pipelines, jobs, commit statuses and CI variables."""

import re
from typing import Any

from starlette.responses import PlainTextResponse

from kit_simulator.gitlab import ci_config
from kit_simulator.gitlab.actions import pipelines
from kit_simulator.gitlab.api import views
from kit_simulator.gitlab.api.repository import get_path_commit
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error, build_not_found_error
from kit_simulator.gitlab.model import FINISHED_STATUSES, Job, Pipeline
from kit_simulator.gitlab.routing import RequestContext, build_json_response, register_api_route, require_found
from kit_simulator.gitlab.users import DEVELOPER, MAINTAINER

VARIABLE_DEFAULTS: frozendict[str, Any] = frozendict(
    {
        "variable_type": "env_var",
        "value": "",
        "protected": False,
        "masked": False,
        "hidden": False,
        "raw": False,
        "environment_scope": "*",
        "description": None,
    }
)


def _get_path_pipeline(context: RequestContext) -> Pipeline:
    return require_found(context.project.pipelines.get(context.get_path_id("pipeline")))


def _list_project_jobs(context: RequestContext) -> list[Job]:
    return [job for pipeline in context.project.pipelines.values() for job in pipeline.jobs]


def _get_path_job(context: RequestContext) -> Job:
    jobs = (
        job
        for job in _list_project_jobs(context)
        if job.id == context.get_path_id("job") and not (job.external or job.downstream)
    )
    return require_found(next(jobs, None))


def _serialize_common_job_fields(job: Job) -> Json:
    return {
        "id": job.id,
        "name": job.name,
        "status": job.status,
        "ref": job.pipeline.ref,
        "allow_failure": job.allow_failure,
        "coverage": None,
        "created_at": job.created_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
    }


def _serialize_job(job: Job) -> Json:
    project = job.pipeline.project
    return _serialize_common_job_fields(job) | {
        "stage": job.stage,
        "tag": False,
        "duration": (job.finished_at - job.started_at).total_seconds() if job.finished_at and job.started_at else None,
        "user": views.serialize_user(project.instance, job.user),
        "commit": views.serialize_commit(project, project.repository.commit(job.pipeline.sha)),
        "pipeline": views.serialize_pipeline(job.pipeline),
        "web_url": f"{project.web_url}/-/jobs/{job.id}",
        "artifacts": [],
        "runner": None,
        "tag_list": [],
        **({"failure_reason": "script_failure"} if job.status == "failed" else {}),
    }


def _serialize_commit_status(job: Job) -> Json:
    return _serialize_common_job_fields(job) | {
        "sha": job.pipeline.sha,
        "target_url": job.target_url,
        "description": job.description,
        "pipeline_id": job.pipeline.id,
        "author": views.serialize_user(job.pipeline.project.instance, job.user),
    }


@register_api_route("GET", "PROJECT/pipelines", reads_code=True)
def list_pipelines(context: RequestContext) -> Any:
    filters = {name: value for name in ("ref", "sha", "status", "source") if (value := context.get_string(name))}
    after = context.get_datetime("updated_after")
    before = context.get_datetime("updated_before")
    rows = [
        pipeline
        for pipeline in context.project.pipelines.values()
        if all(getattr(pipeline, name) == value for name, value in filters.items())
        and (not pipeline.trigger or "source" in filters)
        and (after or pipeline.updated_at) <= pipeline.updated_at <= (before or pipeline.updated_at)
    ]
    column = context.get_choice("order_by", ("status", "ref", "updated_at"), "id")
    rows.sort(
        key=lambda pipeline: (getattr(pipeline, column), pipeline.id),
        reverse=context.get_choice("sort", ("asc",), "desc") == "desc",
    )
    return context.paginate(rows, views.serialize_pipeline)


@register_api_route("GET", "PROJECT/pipelines/latest", reads_code=True)
def get_latest_pipeline(context: RequestContext) -> Json:
    ref = context.get_string("ref") or context.project.default_branch
    head_sha = context.project.repository.branches.get(ref)
    rows = [
        pipeline for pipeline in context.project.pipelines.values() if (pipeline.ref, pipeline.sha) == (ref, head_sha)
    ]
    if not rows:
        raise build_forbidden_error()
    return views.serialize_pipeline_details(rows[-1])


@register_api_route("GET", "PROJECT/pipelines/#pipeline", reads_code=True)
def get_pipeline(context: RequestContext) -> Json:
    return views.serialize_pipeline_details(_get_path_pipeline(context))


@register_api_route("POST", "PROJECT/pipelines/#pipeline/(?P<action>retry|cancel)", min_access_level=DEVELOPER)
def retry_or_cancel_pipeline(context: RequestContext) -> Any:
    pipeline = _get_path_pipeline(context)
    is_retry = context.path_parameters["action"] == "retry"
    jobs = [job for job in pipeline.latest_jobs if not job.external]
    if is_retry:
        pipelines.record_results(
            pipeline, {job.name: "pending" for job in jobs if job.status in ("failed", "canceled")}
        )
    else:
        pipelines.record_results(
            pipeline, {job.name: "canceled" for job in jobs if job.status not in FINISHED_STATUSES}
        )
    return build_json_response(views.serialize_pipeline_details(pipeline), 201 if is_retry else 200)


@register_api_route("GET", "PROJECT/pipelines/#pipeline/variables", reads_code=True)
def list_pipeline_variables(context: RequestContext) -> Any:
    _get_path_pipeline(context)
    return context.paginate([], dict)


@register_api_route("GET", "PROJECT/pipelines/#pipeline/bridges", reads_code=True)
def list_bridges(context: RequestContext) -> Any:
    def serialize_bridge(job: Job) -> Json:
        return _serialize_job(job) | {
            "downstream_pipeline": job.downstream and views.serialize_pipeline(job.downstream)
        }

    return context.paginate(
        [job for job in _get_path_pipeline(context).latest_jobs if job.downstream], serialize_bridge
    )


@register_api_route("GET", "PROJECT/ci/lint", reads_code=True)
def validate_ci_configuration(context: RequestContext) -> Json:
    project = context.project
    errors = ci_config.list_errors(
        project, context.user, require_found(project.repository.resolve_ref("HEAD"), "Repository")
    )
    return {"valid": not errors, "errors": errors, "warnings": []}


@register_api_route("GET", "PROJECT(?:/pipelines/#pipeline)?/jobs", reads_code=True)
def list_jobs(context: RequestContext) -> Any:
    scopes = context.get_strings("scope")
    is_project_scope = "pipeline" not in context.path_parameters
    jobs = _list_project_jobs(context) if is_project_scope else _get_path_pipeline(context).jobs
    includes_retried = is_project_scope or context.get_boolean("include_retried")
    rows = [
        job
        for job in jobs
        if not (job.external or job.downstream)
        and (includes_retried or not job.retried)
        and (not scopes or job.status in scopes)
    ]
    return context.paginate(sorted(rows, key=lambda job: -job.id), _serialize_job)


@register_api_route("GET", "PROJECT/jobs/#job", reads_code=True)
def get_job(context: RequestContext) -> Json:
    return _serialize_job(_get_path_job(context))


@register_api_route("GET", "PROJECT/jobs/#job/trace", reads_code=True)
def get_job_trace(context: RequestContext) -> Any:
    return PlainTextResponse(_get_path_job(context).trace)


@register_api_route("POST", "PROJECT/jobs/#job/retry", min_access_level=DEVELOPER)
def retry_job(context: RequestContext) -> Json:
    job = _get_path_job(context)
    if job.status not in FINISHED_STATUSES or job.retried:
        raise build_forbidden_error("Job is not retryable")
    pipelines.record_results(job.pipeline, {job.name: "pending"})
    return _serialize_job(job.pipeline.jobs[-1])


@register_api_route("GET", "PROJECT/repository/commits/:sha/statuses", reads_code=True)
def list_commit_statuses(context: RequestContext) -> Any:
    sha = get_path_commit(context).sha
    name = context.get_string("name")
    ref = context.get_string("ref")
    pipeline_id = context.get_integer("pipeline_id")
    rows = [
        job
        for job in _list_project_jobs(context)
        if job.pipeline.sha == sha
        and not job.pipeline.trigger
        and (context.get_boolean("all") or not job.retried)
        and name in (None, job.name)
        and ref in (None, job.pipeline.ref)
        and pipeline_id in (None, job.pipeline.id)
    ]
    return context.paginate(
        sorted(rows, key=lambda job: job.id, reverse=context.get_string("sort") == "desc"), _serialize_commit_status
    )


@register_api_route("POST", "PROJECT/statuses/:sha", min_access_level=DEVELOPER)
def set_commit_status(context: RequestContext) -> Json:
    """Add a commit status to the newest pipeline for its SHA and ref, or to a new external pipeline."""
    project = context.project
    state = context.get_choice("state", ("pending", "running", *FINISHED_STATUSES))
    sha = get_path_commit(context).sha
    ref = context.get_string("ref")
    pipeline_id = context.get_integer("pipeline_id")
    texts = {name: context.get_string(name) for name in ("target_url", "description")}
    if oversized_names := [name for name, text in texts.items() if len(text or "") > 255]:
        raise Refusal(400, {name: ["is too long (maximum is 255 characters)"] for name in oversized_names})
    matching_pipelines = [
        pipeline
        for pipeline in project.pipelines.values()
        if pipeline.sha == sha
        and ref in (None, pipeline.ref)
        and pipeline_id in (None, pipeline.id)
        and not pipeline.trigger
    ]
    if pipeline_id and not matching_pipelines:
        raise build_not_found_error("Pipeline for pipeline_id, sha and ref")
    if not (ref := matching_pipelines[-1].ref if matching_pipelines else ref):
        _, branch_names = project.repository.run_git("branch", "--format=%(refname:lstrip=2)", "--contains", sha)
        ref = require_found(next(iter(branch_names.decode().split()), None), "References for commit")
    if not project.can_push(context.user, ref, by_merging=True):
        raise build_forbidden_error()
    pipeline = (
        matching_pipelines[-1]
        if matching_pipelines
        else pipelines.create_pipeline(project, context.user, ref, sha, "external")
    )
    job = pipelines.set_commit_status(
        pipeline, context.user, context.get_string("name") or context.get_string("context") or "default", state
    )
    job.target_url = texts["target_url"] or job.target_url
    job.description = texts["description"] or job.description
    return _serialize_commit_status(job)


def _get_path_variable(context: RequestContext) -> Json:
    scope = (context.get_object("filter") or {}).get("environment_scope")
    rows = [
        variable
        for variable in context.namespace.variables
        if variable["key"] == context.path_parameters["key"] and scope in (None, variable["environment_scope"])
    ]
    return require_found(next(iter(rows), None), "Variable")


def _parse_variable_fields(context: RequestContext) -> Json:
    names = [name for name in VARIABLE_DEFAULTS if context.values.get(name) is not None]
    return {
        name: bool(context.get_boolean(name)) if VARIABLE_DEFAULTS[name] is False else context.get_string(name)
        for name in names
    }


@register_api_route("GET", "NAMESPACE/variables", min_access_level=MAINTAINER)
def list_variables(context: RequestContext) -> Any:
    return context.paginate(context.namespace.variables, dict)


@register_api_route("POST", "NAMESPACE/variables", min_access_level=MAINTAINER)
def create_variable(context: RequestContext) -> Json:
    key = context.require_string("key")
    variable = (
        dict(VARIABLE_DEFAULTS)
        | _parse_variable_fields(context)
        | {"key": key, "value": context.require_string("value")}
    )
    if not re.fullmatch(r"\w{1,255}", key, re.ASCII):
        raise Refusal(400, {"key": ["can contain only letters, digits and '_'."]})
    if any(
        (existing["key"], existing["environment_scope"]) == (key, variable["environment_scope"])
        for existing in context.namespace.variables
    ):
        raise Refusal(400, {"key": [f"({key}) has already been taken"]})
    context.namespace.variables.append(variable)
    return variable


@register_api_route("GET PUT", "NAMESPACE/variables/:key", min_access_level=MAINTAINER)
def get_or_update_variable(context: RequestContext) -> Json:
    variable = _get_path_variable(context)
    variable.update(_parse_variable_fields(context) if context.request.method == "PUT" else {})
    return variable


@register_api_route("DELETE", "NAMESPACE/variables/:key", min_access_level=MAINTAINER)
def delete_variable(context: RequestContext) -> None:
    context.namespace.variables.remove(_get_path_variable(context))
