"""`kit watch`: lists, pauses, resumes and stops watches, the commands that projects poll for events."""

from typing import Annotated

import typer

from kit_console.cli.options import JsonOption
lazy from kit_console.inspection.watches import run_watch_command

_WatchIdArgument = Annotated[str, typer.Argument(metavar="ID", help="The watch's id in config.ts.")]
_WatchProjectOption = Annotated[
    str | None, typer.Option(help="The project's path, id or URL, if several projects have this watch.")
]


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer(help="List and control the commands that projects poll for events.", no_args_is_help=True)
    group.command("list")(list_watches)
    group.command("pause")(pause_watch)
    group.command("resume")(resume_watch)
    group.command("stop")(stop_watch)
    app.add_typer(group, name="watch")


def list_watches(
    project: Annotated[
        str | None, typer.Argument(help="The project's path, id or URL. Defaults to all projects.")
    ] = None,
    should_print_json: JsonOption = False,
) -> None:
    """List watches with their state, cursor and error.

    Example: kit watch list demo/shop
    """
    run_watch_command(None, None, project, should_print_json)


def pause_watch(
    watch_id: _WatchIdArgument, project: _WatchProjectOption = None, should_print_json: JsonOption = False
) -> None:
    """Stop polling. A poll in progress still completes, and accepted events still run.

    Example: kit watch pause alerts
    """
    run_watch_command("paused", watch_id, project, should_print_json)


def resume_watch(
    watch_id: _WatchIdArgument, project: _WatchProjectOption = None, should_print_json: JsonOption = False
) -> None:
    """Poll a paused or stopped watch again, from its cursor.

    Example: kit watch resume alerts --project demo/shop
    """
    run_watch_command("running", watch_id, project, should_print_json)


def stop_watch(
    watch_id: _WatchIdArgument, project: _WatchProjectOption = None, should_print_json: JsonOption = False
) -> None:
    """Stop polling, cancel a poll in progress, and clear the error. The cursor and accepted events are kept.

    Example: kit watch stop alerts
    """
    run_watch_command("stopped", watch_id, project, should_print_json)
