"""Implements the `kit project` commands, and resolves the `--project` option of other commands."""

import asyncio
from typing import Literal

from rich.console import Console
from rich.table import Table

from kit_console import database
from kit_console.inspection.actor import get_cli_actor
from kit_console.terminal.output import format_json_line
from kit_console.terminal.rendering import list_project_flags
from kit_core.clock import get_current_time
from kit_core.domain.jobs import OPEN_JOB_STATES
from kit_core.errors import KitError
from kit_core.operations.job_control import apply_user_action
from kit_core.operations.project_control import pause_project_scheduling
from kit_core.store import projects
from kit_core.store.db import Connection
from kit_core.store.projects import ProjectRow
from kit_core.views.projects import get_project_list_view
from kit_core.views.types import ProjectListView

type ProjectCommand = Literal["list", "activate", "pause", "resume"]

NO_PROJECT_MESSAGE = "No project is connected. Run `kit connect PROJECT`."


def run_project_command(command: ProjectCommand, project_name: str | None, should_print_json: bool) -> None:
    """Apply `command`, then print the resulting state of `project_name`, or of every project if that is None."""
    view = asyncio.run(_apply_command(command, project_name))
    if should_print_json:
        print(format_json_line(view))
    elif view["projects"]:
        _print_project_table(view)
    else:
        print(NO_PROJECT_MESSAGE)


async def _apply_command(command: ProjectCommand, project_name: str | None) -> ProjectListView:
    async with database.open_database() as db, db.begin() as conn:
        project_id = None if project_name is None else (await require_project_by_name(conn, project_name)).id
        match command:
            case "activate":
                await projects.set_active_project(conn, project_id)
            case "pause":
                await pause_project_scheduling(conn, get_cli_actor(), get_current_time(), project_id)
            case "resume":
                await apply_user_action(conn, "resume", get_cli_actor(), get_current_time(), project_id=project_id)
        return await get_project_list_view(conn, project_id)


def _print_project_table(view: ProjectListView) -> None:
    state_headers = [state.capitalize() for state in OPEN_JOB_STATES]
    table = Table("Project", "Id", "State", *state_headers, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for project in view["projects"]:
        flags = ", ".join(list_project_flags(project))
        table.add_row(project["path"], str(project["id"]), flags or "-", *map(str, project["jobs"].values()))
    Console(markup=False, highlight=False, emoji=False).print(table)
    if any("installation" in project["pause_scopes"] for project in view["projects"]):
        print("Everything is paused until `kit resume --all`.")
    if not view["workers_alive"]:
        print("No worker is running.")
    elif view["sharing"] == "round-robin" and any(project["active"] for project in view["projects"]):
        print("Workers schedule projects round-robin. Set KIT_SHARING to priority or focus to prefer the active one.")


def is_project_named(project: ProjectRow, name: str) -> bool:
    """Return whether `name` is the id, path or URL of `project`, ignoring case."""
    normalized_name = name.strip().rstrip("/").removesuffix(".git").lower()
    return bool(normalized_name) and normalized_name in (str(project.id), project.path.lower(), project.web_url.lower())


async def require_project_by_name(conn: Connection, name: str) -> ProjectRow:
    """Return the project whose id, path or URL is `name`, or raise KitError."""
    for project in await projects.list_project_rows(conn):
        if is_project_named(project, name):
            return project
    raise KitError(f"No connected project is called {name!r}; `kit project list` shows them")


async def select_projects(conn: Connection, project_name: str | None) -> list[ProjectRow]:
    """Return the project `project_name`, or every project if that is None."""
    if project_name is None:
        return await projects.list_project_rows(conn)
    return [await require_project_by_name(conn, project_name)]
