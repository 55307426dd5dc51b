"""`kit run`: enqueues a flow to run on the default branch."""

from pathlib import Path
from typing import Annotated

import typer

from kit_console.cli.options import JsonOption
lazy from kit_console.inspection.flow_runs import run_flow_command


def register_commands(app: typer.Typer) -> None:
    app.command("run")(run_flow)


def run_flow(
    flow: Annotated[str, typer.Argument(help="The name of a flow on the default branch.")],
    input_path: Annotated[Path | None, typer.Option("--input", help="A JSON file with the flow's input.")] = None,
    project: Annotated[
        str | None, typer.Option(help="The project's path, id or URL, if several are connected.")
    ] = None,
    should_wait: Annotated[
        bool, typer.Option("--wait/--no-wait", help="Wait for the result. Ctrl-C leaves the job running.")
    ] = True,
    should_print_json: JsonOption = False,
) -> None:
    """Have a worker run a flow on the default branch, after validating its input, programs and keys.

    Exits 0 if it passed, 1 if it failed or has to wait, and 2 if it was rejected.

    Example: kit run audit --input a.json
    """
    exit_code = run_flow_command(
        flow, input_path, project, should_wait=should_wait, should_print_json=should_print_json
    )
    raise typer.Exit(exit_code)
