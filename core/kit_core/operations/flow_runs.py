"""Starts a flow for a user, and resolves an effect that a crash left uncertain. The caller checks the user's access."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any
from uuid import uuid4

lazy from jsonschema import Draft202012Validator
lazy from jsonschema.exceptions import best_match
lazy from referencing import Registry

from kit_core.domain.causes import Cause, FlowRunPayload
from kit_core.domain.diagnostics import format_unknown_name
from kit_core.domain.flow import Flow
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.errors import KitError
from kit_core.messages.reasons import format_reason
from kit_core.policy.job_requests import build_flow_run_request
from kit_core.settings import get_known_secrets
from kit_core.store.db import Connection, to_json
from kit_core.store.events import record_user_action
from kit_core.store.job_queries import require_job_location
from kit_core.store.key_value import get_value
from kit_core.store.keys import FLOWS_KEY
from kit_core.store.lanes import lock_projects
from kit_core.store.projects import get_project_row
from kit_core.store.queue import enqueue_jobs, wake_parked_jobs
from kit_core.store.steps import list_uncertain_step_keys, resolve_uncertain_step
from kit_core.text.markdown import truncate_middle
from kit_core.text.redaction import redact_json

MAX_VALUE_LENGTH = 1_000_000


async def start_flow_run(
    conn: Connection, actor: str, now: datetime, project_id: int, name: str, value: Any = None
) -> int:
    """Enqueue the default branch's flow `name` with the input `value`, in a new lane. Returns the job's id."""
    flows = await get_value(conn, project_id, FLOWS_KEY)
    if not flows:
        raise KitError("No worker has read this project's flows yet")
    if name not in flows:
        raise KitError(format_unknown_name("flow", name, flows))
    flow = Flow.model_validate(flows[name])
    value = _validate_value(
        {} if value is None and flow.input else value, flow.input or {}, f"The input of the flow {name}"
    )
    lane = f"run:{uuid4().hex[:12]}"
    cause = Cause(lane, FlowRunPayload(input=value, username=actor))
    [job_id] = await enqueue_jobs(conn, [build_flow_run_request(project_id, lane, name, flow, cause)], now)
    assert job_id is not None
    message = format_reason(Reason(ReasonCode.STARTED_BY_USER, username=actor))
    await record_user_action(
        conn, actor, now, f"Start the flow {name}", message, project_id=project_id, lane=lane, job_ids=[job_id]
    )
    return job_id


async def resolve_uncertain_effect(
    conn: Connection,
    actor: str,
    now: datetime,
    job_id: int,
    key: str | None = None,
    *,
    has_happened: bool,
    output: Any = None,
) -> str:
    """Record whether the effect `key` of `job_id` happened, and its `output`. If it did not, the job repeats it.

    `key` may be None if the job has one uncertain effect. Returns a message that names the decision.
    """
    _, project_id, lane, _ = await require_job_location(conn, job_id)
    await lock_projects(conn, [project_id])  # serializes two users who answer at once
    step_keys = [step_key for step_key in await list_uncertain_step_keys(conn, job_id) if key in (None, step_key)]
    if not step_keys:
        raise KitError(f"Job {job_id} has no uncertain effect{f' {key}' if key else ''}")
    if len(step_keys) > 1:
        raise KitError(f"Job {job_id} has several uncertain effects; name one of {', '.join(step_keys)}")
    [step_key] = step_keys
    tool_name = step_key.rpartition("/")[2].partition(":")[0]
    if has_happened:
        project = await get_project_row(conn, project_id)
        tool = project.config.tools.get(tool_name) if project else None
        output = _validate_value(output, tool.output if tool else {}, f"The output of the tool {tool_name}")
    await resolve_uncertain_step(conn, job_id, step_key, now, has_happened=has_happened, output=output)
    await wake_parked_jobs(conn, now, project_id=project_id, lane=lane)
    message = format_reason(
        Reason(ReasonCode.EFFECT_CONFIRMED if has_happened else ReasonCode.EFFECT_REPEATED, tool=tool_name)
    )
    summary = f"Settle {step_key} of job {job_id}"
    await record_user_action(conn, actor, now, summary, message, project_id=project_id, lane=lane, job_ids=[job_id])
    return message


def _validate_value(value: Any, schema: Mapping[str, Any], subject: str) -> Any:
    """Return `value` without secrets. Raises KitError, naming `subject`, if it violates `schema` or is too large."""
    if len(to_json(value)) > MAX_VALUE_LENGTH:
        raise KitError(f"{subject} is larger than {MAX_VALUE_LENGTH:,} characters")
    # The empty registry keeps a `$ref` from fetching a URL.
    if error := best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(value)):
        raise KitError(f"{subject} does not fit its schema at {error.json_path}: {truncate_middle(error.message, 500)}")
    return redact_json(value, get_known_secrets())
