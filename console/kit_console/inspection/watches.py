"""Implements the `kit watch` commands."""

import asyncio

from kit_console import database
from kit_console.inspection.actor import get_cli_actor
from kit_console.inspection.projects import select_projects
from kit_console.terminal.output import format_json_line, print_lines
from kit_core.clock import get_current_time
from kit_core.domain.diagnostics import format_unknown_name
from kit_core.errors import KitError
from kit_core.messages.pauses import describe_project_pause, format_project_resume_commands
from kit_core.operations.watch_control import set_watch_state
from kit_core.policy.watches import WatchState
from kit_core.text.markdown import truncate_middle
from kit_core.views.automation import get_watch_status_view
from kit_core.views.formatting import format_timestamp
from kit_core.views.types import WatchStatusView

_MAX_CURSOR_LENGTH = 200


def run_watch_command(
    new_state: WatchState | None, watch_id: str | None, project_name: str | None, should_print_json: bool
) -> None:
    """Set the watch `watch_id` to `new_state` and print it. If both are None, print every watch."""
    views = asyncio.run(_apply_command(new_state, watch_id, project_name))
    if should_print_json:
        print(format_json_line({"watches": views}))
    elif views:
        print_lines(*map(_format_watch, views))
    else:
        print_lines("No watch is configured.")


async def _apply_command(
    new_state: WatchState | None, watch_id: str | None, project_name: str | None
) -> list[WatchStatusView]:
    async with database.open_database() as db, db.begin() as conn:
        projects = await select_projects(conn, project_name)
        watches = [(project, watch) for project in projects for watch in project.config.watches]
        matches = [(project, watch) for project, watch in watches if watch_id in (None, watch.id)]
        if new_state and watch_id is not None:
            owners = [project for project, _ in matches]
            if not owners:
                raise KitError(format_unknown_name("watch", watch_id, {watch.id for _, watch in watches}))
            if len(owners) > 1:
                raise KitError(f"{owners[0].path} and {owners[1].path} both have the watch {watch_id}; add --project")
            await set_watch_state(conn, get_cli_actor(), get_current_time(), owners[0].id, watch_id, new_state)
        return [await get_watch_status_view(conn, project, watch) for project, watch in matches]


def _format_watch(watch: WatchStatusView) -> str:
    last_poll = f"polled {format_timestamp(watch['polled_at'])}" if watch["polled_at"] else "never polled"
    cursor = truncate_middle(format_json_line(watch["cursor"]), _MAX_CURSOR_LENGTH)
    summary = (
        f"{watch['project']} {watch['id']}: {watch['state']}, {last_poll}, cursor {cursor}, "
        f"{watch['accepted']} accepted for the flow {watch['flow']}"
    )
    lines = [summary, *watch["error"].splitlines()]
    if watch["state"] == "running" and (pause_scopes := watch["pause_scopes"]):
        commands = format_project_resume_commands(pause_scopes, watch["project"])
        lines.append(f"{describe_project_pause(pause_scopes)}, so the watch does not poll until {commands}.")
    return "\n  ".join(lines)
