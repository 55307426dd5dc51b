"""`kit init`: writes a repository's initial configuration files."""

from pathlib import Path
from typing import Annotated

import typer

lazy from kit_console.project_setup.initial_files import write_initial_files


def register_commands(app: typer.Typer) -> None:
    app.command("init")(initialize_repository)


def initialize_repository(
    path: Annotated[Path, typer.Argument(help="A path in the repository.")] = Path(),
    url: Annotated[
        str | None, typer.Option(envvar="KIT_PUBLIC_URL", help="The acceptor's URL, for the kit:sync-push job.")
    ] = None,
) -> None:
    """Write .slopkit/ and the CI include into a repository. No existing file is changed.

    Example: kit init --url https://kit.example.com
    """
    for line in write_initial_files(path, url):
        typer.echo(line)
