"""`kit sync`: pushes a clone's work items to GitLab, and pulls their comments."""

from typing import Annotated
lazy import asyncio

import typer

from kit_console.cli.options import ProjectOption
lazy from kit_sync.local import pull_notes, push_work_items


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer(help="Sync .slopkit/ with GitLab manually, with your own token.", no_args_is_help=True)
    group.command("push")(push_to_gitlab)
    group.command("pull")(pull_from_gitlab)
    app.add_typer(group, name="sync")


def push_to_gitlab(
    project: ProjectOption = None,
    branch: Annotated[str | None, typer.Option(help="The branch in GitLab. Defaults to the current branch.")] = None,
    is_dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the changes without applying them.")] = False,
) -> None:
    """Create and update the issues and merge requests of a branch that you have pushed.

    Example: git push && kit sync push --dry-run
    """
    output_lines = asyncio.run(push_work_items(project, branch, is_dry_run=is_dry_run))
    typer.echo("\n".join(output_lines))


def pull_from_gitlab(project: ProjectOption = None) -> None:
    """Write GitLab's comments into the notes.md beside each work item in this clone, for you to commit.

    Example: kit sync pull && git add .slopkit
    """
    output_lines = asyncio.run(pull_notes(project))
    typer.echo("\n".join(output_lines))
