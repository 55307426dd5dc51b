"""Implements `kit next`, which prints what each project will work on next."""

import asyncio

from kit_console import database
from kit_console.inspection.projects import NO_PROJECT_MESSAGE, select_projects
from kit_console.terminal.output import format_json_line, print_lines
from kit_core.clock import get_current_time
from kit_core.views.automation import get_next_work_view
from kit_core.views.types import NextWorkView


def run_next_command(project_name: str | None, should_print_json: bool) -> None:
    views = asyncio.run(_list_next_work(project_name))
    if should_print_json:
        print(format_json_line({"projects": views}))
    else:
        print_lines("\n\n".join(map(_format_next_work, views)) or NO_PROJECT_MESSAGE)


async def _list_next_work(project_name: str | None) -> list[NextWorkView]:
    async with database.open_database() as db, db.begin() as conn:
        projects = await select_projects(conn, project_name)
        return [await get_next_work_view(conn, project, get_current_time()) for project in projects]


def _format_next_work(view: NextWorkView) -> str:
    return "\n".join(f"{key.capitalize() + ':':9}{value or '-'}" for key, value in view.items())
