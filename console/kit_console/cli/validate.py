"""`kit validate`: validates a repository's .slopkit/ directory or one task file."""

from pathlib import Path
from typing import Annotated

import typer

from kit_console.cli.options import JsonOption
lazy from kit_console.project_setup.validation import validate_path


def register_commands(app: typer.Typer) -> None:
    app.command("validate")(validate_files)


def validate_files(
    path: Annotated[Path, typer.Argument(help="A path in the repository, or a task file outside .slopkit/.")] = Path(),
    should_print_json: JsonOption = False,
) -> None:
    """Validate the files under .slopkit/ offline, and list every problem. Exits 0 or 2.

    Example: kit validate ~/src/shop
    """
    report = validate_path(path)
    typer.echo(report.format_json() if should_print_json else report.format_text())
    if report.diagnostics:
        raise typer.Exit(2)
