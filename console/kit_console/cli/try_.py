"""`kit try`: runs a task, or only the setup and test commands, on a local repository."""

from pathlib import Path
from typing import Annotated

import typer

from kit_console.cli.options import JsonOption
from kit_core.errors import KitError
lazy from kit_console.local_run.commands import run_try_check_command, run_try_command


def register_commands(app: typer.Typer) -> None:
    app.command("try")(try_task)


def try_task(
    file: Annotated[Path | None, typer.Argument(help="A Markdown file with the task's title and description.")] = None,
    model: Annotated[str | None, typer.Option(help="The model for every role, as provider/model.")] = None,
    flow: Annotated[str | None, typer.Option(help="The flow that the developer runs.")] = None,
    repository_path: Annotated[
        Path | None,
        typer.Option("--repo", help="The repository. Defaults to the file's, then to the current directory's."),
    ] = None,
    is_check_only: Annotated[
        bool, typer.Option("--check", help="Run no agent, only the working tree's setup, services and test.")
    ] = False,
    should_print_json: JsonOption = False,
) -> None:
    """Plan, implement, review and test one task on a local repository, and leave the result on a branch.

    It requires only a model key, and never modifies your working tree. Exits 0 if the work is approved, and 1 if not.

    Example: kit try add-search.md
    """
    if is_check_only:
        if file or model or flow:
            raise KitError(
                "--check runs no agent, so it takes no file, --model or --flow. Select a directory with --repo."
            )
        raise typer.Exit(run_try_check_command(repository_path or Path(), should_print_json=should_print_json))
    if file is None:
        raise KitError("Name a task's file, as in `kit try add-search.md`, or use --check.")
    exit_code = run_try_command(file, repository_path, model=model, flow=flow, should_print_json=should_print_json)
    raise typer.Exit(exit_code)
