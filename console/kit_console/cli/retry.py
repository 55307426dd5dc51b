"""`kit retry`: runs failed and cancelled jobs again."""

import typer

from kit_console.cli.options import AllOption, JsonOption, ReferenceArgument
lazy from kit_console.inspection.job_control import run_job_control_command


def register_commands(app: typer.Typer) -> None:
    app.command("retry")(retry_jobs)


def retry_jobs(
    reference: ReferenceArgument = None, should_select_all: AllOption = False, should_print_json: JsonOption = False
) -> None:
    """Run failed or cancelled jobs again. It never removes the blocked status.

    Examples: kit retry 41; kit retry group/project
    """
    run_job_control_command("retry", reference, should_select_all, should_print_json)
