"""`kit cancel`: cancels jobs."""

import typer

from kit_console.cli.options import AllOption, JsonOption, ReferenceArgument
lazy from kit_console.inspection.job_control import run_job_control_command


def register_commands(app: typer.Typer) -> None:
    app.command("cancel")(cancel_jobs)


def cancel_jobs(
    reference: ReferenceArgument = None, should_select_all: AllOption = False, should_print_json: JsonOption = False
) -> None:
    """Cancel jobs. Their unpushed work is discarded.

    Examples: kit cancel 41; kit cancel 'group/project!12'
    """
    run_job_control_command("cancel", reference, should_select_all, should_print_json)
