"""Implements `kit run`. The input is validated here. The worker checks that the flow's programs and keys exist."""

import asyncio
import json
from pathlib import Path
from typing import Any

from kit_console import database
from kit_console.inspection.actor import get_cli_actor
from kit_console.inspection.projects import select_projects
from kit_console.inspection.resume import read_json_file
from kit_console.terminal.output import format_json_line, print_lines
from kit_core.clock import get_current_time
from kit_core.errors import KitError
from kit_core.operations.flow_runs import start_flow_run
from kit_core.store import projects, waits
from kit_core.store.db import Connection, Database
from kit_core.views.jobs import get_job_view
from kit_core.views.types import JobDetailView, JobRow

_POLL_INTERVAL_SECONDS = 0.25
_STATE_PHRASES = frozendict(parked="waits for", failed="failed:")


def run_flow_command(
    flow_name: str, input_path: Path | None, project_name: str | None, *, should_wait: bool, should_print_json: bool
) -> int:
    """Enqueue a run of the flow `flow_name` and, if `should_wait`, wait until it finishes or is blocked.

    Returns the exit code: 0 if the job is done or was not awaited, 2 if it failed before its first step, else 1.
    """
    flow_input = read_json_file(input_path) if input_path else None
    job = asyncio.run(
        _run_flow(flow_name, flow_input, project_name, should_wait=should_wait, is_quiet=should_print_json)
    )
    if should_print_json:
        summary = {"job": job["id"], "state": job["state"], "reason": job["reason"]}
        print(format_json_line(summary | (job["result"] or {})))
    elif should_wait:
        _print_result(job)
    if job["state"] == "done" or not should_wait:
        return 0
    return 2 if job["state"] == "failed" and not job["steps"] else 1


def _print_result(job: JobDetailView) -> None:
    result = job["result"] or {}
    output = None if result.get("output") is None else json.dumps(result["output"], indent=2, ensure_ascii=False)
    state_phrase = _STATE_PHRASES.get(job["state"], f"is {job['state']}:")
    state_line = f"Job {job['id']} {state_phrase} {job['reason']}"
    print_lines(*filter(None, (result.get("text"), output, state_line, result.get("url"))))


async def _run_flow(
    flow_name: str, flow_input: Any, project_name: str | None, *, should_wait: bool, is_quiet: bool
) -> JobDetailView:
    async with database.open_database() as db:
        async with db.begin() as conn:
            candidates = await select_projects(conn, project_name)
            if not candidates:
                raise KitError("No project is connected")
            if len(candidates) > 1:
                raise KitError("Several projects are connected: select one with --project")
            [project] = candidates
            job_id = await start_flow_run(conn, get_cli_actor(), get_current_time(), project.id, flow_name, flow_input)
        if not is_quiet:
            print_lines(
                f"Queued {flow_name} as job {job_id} in {project.path}. `kit logs {job_id}` has its transcript."
            )
        return await _poll_job(db, job_id, should_wait=should_wait)


async def _poll_job(db: Database, job_id: int, *, should_wait: bool) -> JobDetailView:
    """Return the job's view. If `should_wait`, first poll until the job cannot progress without a user."""
    while True:
        async with db.begin() as conn:
            job = await get_job_view(conn, job_id, get_current_time())
            if not (should_wait and await _can_progress(conn, job)):
                return job
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def _can_progress(conn: Connection, job: JobRow) -> bool:
    has_live_worker, _ = await waits.get_worker_status(conn)
    if not has_live_worker or job["state"] not in ("waiting", "running"):
        return False
    project = await projects.get_project_row(conn, job["project_id"])
    is_blocked_by_pause = job["state"] == "waiting" and job["role"] and project and project.paused
    return not is_blocked_by_pause
