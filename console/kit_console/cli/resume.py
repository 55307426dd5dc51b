"""`kit resume`: resumes paused jobs."""

from pathlib import Path
from typing import Annotated

import typer

from kit_console.cli.options import AllOption, JsonOption, ReferenceArgument
lazy from kit_console.inspection.job_control import run_job_control_command
lazy from kit_console.inspection.resume import ResumeOptions


def register_commands(app: typer.Typer) -> None:
    app.command("resume")(resume_jobs)


def resume_jobs(
    reference: ReferenceArgument = None,
    should_select_all: AllOption = False,
    should_restart: Annotated[
        bool, typer.Option("--restart", help="Restart a stage whose session or files are lost.")
    ] = False,
    should_run_again: Annotated[
        bool, typer.Option("--run-again", help="The uncertain effect did not occur: run its tool again.")
    ] = False,
    output_path: Annotated[
        Path | None,
        typer.Option("--output", metavar="FILE", help="The effect occurred: use this JSON file as the tool's output."),
    ] = None,
    effect_key: Annotated[
        str | None, typer.Option("--effect", help="The effect to resolve, if the job has several uncertain effects.")
    ] = None,
    should_print_json: JsonOption = False,
) -> None:
    """Remove the pause of the reference, and no other pause. A lost session or an uncertain effect requires an option.

    Examples: kit resume 'group/project!12'; kit resume --all; kit resume 41 --output result.json
    """
    if should_run_again and output_path:
        raise typer.BadParameter("choose one of --run-again and --output")
    options = ResumeOptions(should_restart, should_run_again, output_path, effect_key)
    run_job_control_command("resume", reference, should_select_all, should_print_json, resume_options=options)
