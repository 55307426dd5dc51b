"""`kit show`: prints the state of the installation or of one reference."""

from typing import Annotated

import typer

from kit_console.cli.options import FollowOption, JsonOption, build_reference_argument
lazy from kit_console.inspection.queries import run_show_command


def register_commands(app: typer.Typer) -> None:
    app.command("show")(show_reference)


def show_reference(
    reference: Annotated[str | None, build_reference_argument("Defaults to the whole installation.")] = None,
    should_follow: FollowOption = False,
    should_print_json: JsonOption = False,
) -> None:
    """Show the installation, a project, a spec's tree, a merge request or a job.

    Examples: kit show --follow; kit show 'group/project!12'; kit show group/project:checkout; kit show 41
    """
    run_show_command(reference, should_follow, should_print_json)
