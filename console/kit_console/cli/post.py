"""`kit post`: submits one task file to GitLab."""

from pathlib import Path
from typing import Annotated
lazy import asyncio

import typer

from kit_console.cli.options import ProjectOption
lazy from kit_sync.local import post_work_item


def register_commands(app: typer.Typer) -> None:
    app.command("post")(post_task)


def post_task(
    file: Annotated[Path, typer.Argument(help="A Markdown file with the task's title and description.")],
    project: ProjectOption = None,
    flow: Annotated[str | None, typer.Option(help="The flow that the developer runs.")] = None,
) -> None:
    """Submit one task: create its branch, issue and merge request. Posting it again updates them.

    Example: kit post add-search.md --project my-group/my-project
    """
    output_lines = asyncio.run(post_work_item(file, project, flow))
    typer.echo("\n".join(output_lines))
