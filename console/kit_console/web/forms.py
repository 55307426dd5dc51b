"""Handles the console's forms. Permissions are reread from GitLab for each, and invalid input is shown again."""

import json
from typing import Annotated, Any, NoReturn

from fastapi import APIRouter, Query
from starlette.responses import Response

from kit_console.web.context import RequestContext
from kit_console.web.pages import OptionalQueryId, PathId, render_flow_page, render_job_page, require_job_project_id
from kit_core.domain.jobs import JobControlAction
from kit_core.errors import KitError, TransientError
from kit_core.operations.flow_runs import resolve_uncertain_effect, start_flow_run
from kit_core.operations.job_control import apply_user_action

router = APIRouter()


@router.post("/steer/{action}")
async def submit_job_action(
    request: RequestContext,
    action: JobControlAction,
    job: OptionalQueryId = None,
    project: OptionalQueryId = None,
    lane: Annotated[str | None, Query(pattern=r"^[!#][0-9]{1,18}$")] = None,
) -> Response:
    """Apply `action` to `job`, to a `lane` of `project`, to `project`, or else to the installation."""
    console = request.console
    project_id = project if job is None else await require_job_project_id(request, job)
    request.require_control_access(project_id)
    if lane and project_id is None:
        raise KitError(f"The lane {lane} requires the parameter `project`")
    async with console.db.begin() as conn:
        changed_job_ids = await apply_user_action(
            conn, action, request.username, request.now, job_id=job, project_id=project_id, lane=lane
        )
    if not changed_job_ids and (job or lane):
        raise KitError(f"There is nothing to {action} any more. Go back and reload the page.")
    if action == "retry" and changed_job_ids:
        return console.redirect_to_path(console.urls.build_job_url(changed_job_ids[0]))
    return console.redirect_to_path(request.form.get("back", ""))


@router.post("/jobs/{job_id}/settle")
async def submit_effect_outcome(request: RequestContext, job_id: PathId) -> Response:
    """Record whether an uncertain effect of the job happened."""
    request.require_control_access(await require_job_project_id(request, job_id))
    console, form = request.console, request.form
    job_url = console.urls.build_job_url(job_id)
    try:
        if form.get("happened") not in ("yes", "no"):
            raise KitError("The field `happened` must be `yes` or `no`")
        has_happened = form["happened"] == "yes"
        output = _parse_json_field(form.get("output", ""), "The output") if has_happened else None
        async with console.db.begin() as conn:
            await resolve_uncertain_effect(
                conn, request.username, request.now, job_id, form.get("key"), has_happened=has_happened, output=output
            )
    except TransientError:
        raise
    except KitError as error:
        return await render_job_page(request, job_id, 400, error_message=str(error), current_path=job_url)
    return console.redirect_to_path(job_url)


@router.post("/projects/{project_id}/flows/{name}")
async def submit_flow_run(request: RequestContext, project_id: PathId, name: str) -> Response:
    request.require_control_access(project_id)
    console = request.console
    try:
        flow_input = _parse_json_field(request.form.get("input", ""), "The input")
        async with console.db.begin() as conn:
            job_id = await start_flow_run(conn, request.username, request.now, project_id, name, flow_input)
    except TransientError:
        raise
    except KitError as error:
        return await render_flow_page(request, project_id, name, 400, error_message=str(error))
    return console.redirect_to_path(console.urls.build_job_url(job_id))


def _parse_json_field(text: str, field_label: str) -> Any:
    """Parse `text` as strict JSON, or return None if it is blank. Raises KitError, which names `field_label`."""

    def reject_constant(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a valid number")

    try:
        return json.loads(text, parse_constant=reject_constant) if text.strip() else None
    except (ValueError, RecursionError) as error:
        raise KitError(f"{field_label} is not JSON: {error}") from None
