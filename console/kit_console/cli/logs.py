"""`kit logs`: prints a job's transcript."""

from typing import Annotated

import typer

from kit_console.cli.options import FollowOption, build_reference_argument
lazy from kit_console.inspection.queries import run_logs_command


def register_commands(app: typer.Typer) -> None:
    app.command("logs")(print_transcript)


def print_transcript(
    reference: Annotated[str, build_reference_argument("A merge request selects its latest job.")],
    should_follow: FollowOption = False,
    tail_count: Annotated[
        int | None, typer.Option("--tail", min=1, max=10_000, help="Start this many entries from the end.")
    ] = None,
    stage: Annotated[str | None, typer.Option(help="Print only this stage of the flow.")] = None,
    should_print_full_text: Annotated[
        bool, typer.Option("--full", help="Do not truncate long prompts and output.")
    ] = False,
    should_print_json: Annotated[bool, typer.Option("--json", help="Print each entry as a line of JSON.")] = False,
) -> None:
    """Print a job's transcript.

    Examples: kit logs 41; kit logs 'group/project!12' --follow
    """
    run_logs_command(
        reference,
        should_follow=should_follow,
        tail_count=tail_count,
        stage=stage,
        should_print_full_text=should_print_full_text,
        should_print_json=should_print_json,
    )
