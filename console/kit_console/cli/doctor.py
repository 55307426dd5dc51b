"""`kit doctor`: runs the checks of `kit_console.doctor` and prints their results."""

from typing import Annotated
lazy import asyncio
lazy import json
lazy from collections.abc import Sequence
lazy from dataclasses import asdict

import typer
lazy from rich.text import Text

from kit_console.cli.options import JsonOption
lazy from kit_console.doctor.results import DoctorResult
lazy from kit_console.doctor.runner import run_all_checks
lazy from kit_console.terminal.output import print_lines

_STYLE_BY_RESULT = frozendict(ok="green", warning="yellow", failed="bold red", skipped="dim")


def register_commands(app: typer.Typer) -> None:
    app.command("doctor")(check_installation)


def check_installation(
    project_names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROJECT]...", help="The projects to check. Defaults to all connected projects."),
    ] = None,
    token: Annotated[
        str | None, typer.Option(help="A Maintainer's token, which reading the webhook requires. It is not stored.")
    ] = None,
    should_print_json: JsonOption = False,
) -> None:
    """Check an installation, and print a fix for each failure. It changes and spends nothing. Exits 0 or 2.

    Run it on a worker's host, with the workers' settings.

    Example: kit doctor my-group/my-project
    """
    results = asyncio.run(run_all_checks(project_names or [], token))
    failure_count = sum(result.result == "failed" for result in results)
    if should_print_json:
        print(json.dumps({"ok": not failure_count, "checks": [asdict(result) for result in results]}))
    else:
        _print_results(results)
        print_lines(f"\n{failure_count} of {len(results)} checks failed." if failure_count else "\nNo check failed.")
    if failure_count:
        raise typer.Exit(2)


def _print_results(results: Sequence[DoctorResult]) -> None:
    for result in results:
        status_column = (f"{result.result:<8}", _STYLE_BY_RESULT[result.result])
        print_lines(Text.assemble(status_column, (result.check, "bold"), ": ", result.detail))
        if result.fix:
            print_lines(f"{'':<8}Fix: {result.fix}")
