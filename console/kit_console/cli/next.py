"""`kit next`: prints the work that each project would start next."""

from typing import Annotated

import typer

from kit_console.cli.options import JsonOption
lazy from kit_console.inspection.next_work import run_next_command


def register_commands(app: typer.Typer) -> None:
    app.command("next")(print_next_work)


def print_next_work(
    project: Annotated[
        str | None, typer.Argument(help="The project's path, id or URL. Defaults to all projects.")
    ] = None,
    should_print_json: JsonOption = False,
) -> None:
    """Print what each project does next: the mode, role, task and reason. It starts nothing.

    Example: kit next demo/shop
    """
    run_next_command(project, should_print_json)
