"""`kit why`: explains a reference's events and waiting jobs."""

from typing import Annotated

import typer

from kit_console.cli.options import JsonOption, build_reference_argument
lazy from kit_console.inspection.queries import run_why_command


def register_commands(app: typer.Typer) -> None:
    app.command("why")(explain_reference)


def explain_reference(
    reference: Annotated[str | None, build_reference_argument("Also a webhook delivery's id.")] = None,
    should_print_json: JsonOption = False,
) -> None:
    """Explain which events arrived, how each was handled, and what each job waits for.

    Examples: kit why 'group/project!12'; kit why https://gitlab.example.com/group/project/-/issues/7; kit why 41
    """
    run_why_command(reference, should_print_json)
