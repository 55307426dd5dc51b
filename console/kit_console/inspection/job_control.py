"""Implements `kit pause`, `resume`, `cancel`, `retry` and `grant`. Each command is one transaction."""

import asyncio
from typing import Literal, TypedDict

from kit_console import database
from kit_console.inspection.actor import get_cli_actor
from kit_console.inspection.resume import ResumeOptions, apply_resume_options
from kit_console.terminal.output import format_json_line, print_lines
from kit_console.terminal.rendering import render_job_state
from kit_core.clock import get_current_time
from kit_core.domain.jobs import JobControlAction, JobScope
from kit_core.errors import KitError
from kit_core.operations.grants import grant_budget
from kit_core.operations.job_control import apply_user_action
from kit_core.settings import BudgetSettings, load_settings
from kit_core.store.db import Connection
from kit_core.store.job_queries import list_lanes_awaiting_budget
from kit_core.views.explanations import describe_pauses
from kit_core.views.jobs import get_job_view, list_job_views
from kit_core.views.projects import is_installation_paused, require_project_row
from kit_core.views.references import ResolvedReference, resolve_reference
from kit_core.views.types import JobView
from kit_core.views.work_items import get_work_item_tree_view, walk_work_item_tree

type JobCommand = JobControlAction | Literal["grant"]

_PAST_TENSES = frozendict(pause="Paused", resume="Resumed", cancel="Cancelled", retry="Retried")


class JobCommandResult(TypedDict):
    """The `--json` output of these commands."""

    action: JobCommand
    subject: str
    jobs: list[JobView]  # the jobs that the command changed or created
    said: list[str]  # the messages for the user


def run_job_control_command(
    command: JobCommand,
    reference_text: str | None,
    should_apply_to_all: bool,
    should_print_json: bool,
    *,
    resume_options: ResumeOptions | None = None,
    amount: str = "",
) -> None:
    """Apply `command` to what `reference_text` refers to, or to the installation if `should_apply_to_all`.

    `resume_options` is used only by "resume", and the budget `amount` only by "grant".
    """
    has_reference = bool(reference_text and reference_text.strip())
    if should_apply_to_all == has_reference:
        raise KitError(f"Specify what to {command}: either a job, a merge request or a project, or --all")

    async def run_transaction() -> JobCommandResult:
        async with database.open_database() as db, db.begin() as conn:
            reference = await resolve_reference(conn, reference_text)
            if reference.kind == "installation" and not should_apply_to_all:
                raise KitError(f"{reference_text} names no project. To {command} everything, use --all")
            if command == "grant":
                messages = await _grant_budgets(conn, reference, amount)
                return {"action": command, "subject": str(reference), "jobs": [], "said": messages}
            return await _apply_action(conn, command, reference, resume_options or ResumeOptions())

    result = asyncio.run(run_transaction())
    if should_print_json:
        print(format_json_line(result))
    else:
        print_lines(*result["said"], *(render_job_state(job) for job in result["jobs"] if not job["housekeeping"]))


async def _list_job_scopes(conn: Connection, reference: ResolvedReference) -> list[JobScope]:
    """Return the scopes that `reference` selects. A work item selects each open merge request in its tree."""
    if not (reference.project_id and reference.work_item_id):
        return [JobScope(reference.job_id, reference.project_id, reference.lane)]
    view = await get_work_item_tree_view(conn, reference.project_id, reference.work_item_id)
    return [
        JobScope(None, reference.project_id, f"!{node['merge_request']}")
        for node in walk_work_item_tree(view["tree"])
        if node["merge_request"] and node["state"] == "open"
    ]


async def _apply_action(
    conn: Connection, action: JobControlAction, reference: ResolvedReference, resume_options: ResumeOptions
) -> JobCommandResult:
    actor = get_cli_actor()
    is_single_target = reference.kind in ("job", "merge_request", "issue")
    changes_pause_flag = await _changes_pause_flag(conn, action, reference)
    messages: list[str] = []
    changed_job_ids: list[int] = []
    remaining_pauses: list[str] = []
    for scope in await _list_job_scopes(conn, reference):
        if action == "resume":
            messages += await apply_resume_options(
                conn, scope, resume_options, actor, is_single_target=is_single_target
            )
        changed_job_ids += await apply_user_action(
            conn, action, actor, get_current_time(), job_id=scope.job_id, project_id=scope.project_id, lane=scope.lane
        )
        if action == "resume":
            remaining_pauses += await _describe_scope_pauses(conn, scope)

    has_changed = bool(changed_job_ids) or changes_pause_flag
    argument = _format_shell_argument(reference)
    if remaining_pauses:
        summary = f"Lifted the pause of {reference}." if has_changed else f"There is no pause of {reference} itself."
        messages = [f"{summary} These pauses still apply:", *dict.fromkeys(remaining_pauses), *messages]
    elif has_changed:
        hint = f" Nothing starts there until `kit resume {argument}`." if action == "pause" else ""
        messages.insert(0, f"{_PAST_TENSES[action]} {reference}.{hint}")
    elif not messages:
        hint = f" `kit why {argument}` explains its state." if is_single_target else ""
        messages.append(f"There is nothing to {action} in {reference}.{hint}")
    return {
        "action": action,
        "subject": str(reference),
        "jobs": await list_job_views(conn, changed_job_ids, get_current_time()),
        "said": messages,
    }


async def _changes_pause_flag(conn: Connection, action: JobControlAction, reference: ResolvedReference) -> bool:
    """Return whether `action` sets or clears the pause of a project or the installation, which needs no open job."""
    if reference.kind not in ("project", "installation"):
        return False
    if action != "resume":
        return action == "pause"
    if reference.project_id is None:
        return await is_installation_paused(conn)
    return "project" in (await require_project_row(conn, reference.project_id)).pause_scopes


async def _describe_scope_pauses(conn: Connection, scope: JobScope) -> list[str]:
    if scope.job_id is None:
        return await describe_pauses(conn, scope.project_id, scope.lane)
    [job] = await list_job_views(conn, [scope.job_id], get_current_time())
    return await describe_pauses(conn, job["project_id"], job["lane"])


def _format_shell_argument(reference: ResolvedReference) -> str:
    if reference.job_id is not None:
        return str(reference.job_id)
    return "--all" if reference.kind == "installation" else f"'{reference}'"


async def _grant_budgets(conn: Connection, reference: ResolvedReference, amount: str) -> list[str]:
    """Grant `amount` to each lane that `reference` selects, and return the messages for the user."""
    lanes = await _list_lanes_to_grant(conn, reference)
    budget_settings = load_settings(BudgetSettings)
    messages = []
    for project_id, lane in sorted(lanes):
        message = await grant_budget(
            conn, get_cli_actor(), get_current_time(), project_id, lane, budget_settings, amount
        )
        project = await require_project_row(conn, project_id)
        messages.append(f"{project.path} {lane}: {message}")
    return messages or [f"No job in {reference} waits for budget."]


async def _list_lanes_to_grant(conn: Connection, reference: ResolvedReference) -> list[tuple[int, str]]:
    """Return the one lane that `reference` names, or else the lanes within it that wait for budget."""
    if reference.job_id is not None:
        job = await get_job_view(conn, reference.job_id, get_current_time())
        return [(job["project_id"], job["lane"])]
    if reference.project_id and reference.lane:
        return [(reference.project_id, reference.lane)]
    waiting_lanes = await list_lanes_awaiting_budget(conn, project_id=reference.project_id)
    if not reference.work_item_id:
        return waiting_lanes
    work_item_lanes = {scope.lane for scope in await _list_job_scopes(conn, reference)}
    return [(project_id, lane) for project_id, lane in waiting_lanes if lane in work_item_lanes]
