"""`kit tool check`: runs one of a project's tools locally."""

from pathlib import Path
from typing import Annotated

import typer

lazy from kit_console.local_run.tool_check import run_tool_check_command


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer(help="Test the tools that a project registers.", no_args_is_help=True)
    group.command("check")(check_tool)
    app.add_typer(group, name="tool")


def check_tool(
    name: Annotated[str, typer.Argument(help="One of the `tools` in config.ts.")],
    input_path: Annotated[
        Path | None, typer.Option("--input", help="A JSON file with the tool's input. Defaults to {}.")
    ] = None,
    repository_path: Annotated[Path, typer.Option("--repo", help="A path in the repository.")] = Path(),
) -> None:
    """Run a tool from your working tree in a sandbox, validate its input and output, and print the output.

    The tool's external side effects are real.

    Example: kit tool check classify --input fixture.json
    """
    run_tool_check_command(name, input_path, repository_path)
