"""`kit grant`: raises the budget of jobs that exhausted it."""

from typing import Annotated

import typer

from kit_console.cli.options import AllOption, JsonOption, ReferenceArgument
lazy from kit_console.inspection.job_control import run_job_control_command


def register_commands(app: typer.Typer) -> None:
    app.command("grant")(grant_budget)


def grant_budget(
    reference: ReferenceArgument = None,
    amount: Annotated[
        str, typer.Argument(help="For example 10 (dollars) or '5M tokens'. Defaults to one job's budget.")
    ] = "",
    should_select_all: AllOption = False,
    should_print_json: JsonOption = False,
) -> None:
    """Raise an exhausted budget. For a project, each job that waits for budget receives the amount.

    Examples: kit grant 'group/project!12' 10; kit grant 41 '5M tokens'; kit grant --all
    """
    if should_select_all and not amount:
        # In `kit grant --all 20`, Typer parses the amount as the first positional argument.
        reference, amount = None, reference or ""
    run_job_control_command("grant", reference, should_select_all, should_print_json, amount=amount)
