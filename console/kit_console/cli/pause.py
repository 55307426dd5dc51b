"""`kit pause`: pauses jobs."""

import typer

from kit_console.cli.options import AllOption, JsonOption, ReferenceArgument
lazy from kit_console.inspection.job_control import run_job_control_command


def register_commands(app: typer.Typer) -> None:
    app.command("pause")(pause_jobs)


def pause_jobs(
    reference: ReferenceArgument = None, should_select_all: AllOption = False, should_print_json: JsonOption = False
) -> None:
    """Terminate agents' processes, keep their work, and pause later jobs too.

    Examples: kit pause 41; kit pause 'group/project!12'; kit pause group/project; kit pause --all
    """
    run_job_control_command("pause", reference, should_select_all, should_print_json)
