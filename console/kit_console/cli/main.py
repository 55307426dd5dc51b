"""Entry point of the `kit` command: builds the Typer application and maps `KitError` to exit code 2."""

import atexit
import gc
import importlib
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from kit_core.errors import KitError

# The modules of `kit_console.cli` under each heading of `kit --help`, in display order.
_MODULES_BY_HELP_PANEL = frozendict(
    {
        "Try it": ("demo", "try_"),
        "Set up a project": ("init", "validate", "connect", "tool"),
        "Submit work": ("post", "run", "sync"),
        "Monitor and control": (
            *("show", "logs", "why", "next", "report"),
            *("pause", "resume", "cancel", "retry", "grant", "project", "watch"),
        ),
        "Operate an installation": ("up", "worker", "acceptor", "console", "migrate", "doctor", "reindex"),
    }
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"kit {version('kit-agency')}")
        raise typer.Exit


def _parse_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a command."""


def _register_help_panel(app: typer.Typer, panel_title: str, module_names: tuple[str, ...]) -> None:
    """Register the commands of `module_names` in `app`, and list them under `panel_title` in the help."""
    first_command_index = len(app.registered_commands)
    first_group_index = len(app.registered_groups)
    for module_name in module_names:
        importlib.import_module(f"kit_console.cli.{module_name}").register_commands(app)
    for command in app.registered_commands[first_command_index:]:
        command.rich_help_panel = panel_title
    for group in app.registered_groups[first_group_index:]:
        group.rich_help_panel = panel_title


def build_cli_app() -> typer.Typer:
    app = typer.Typer(
        name="kit",
        help="Kit Agency: self-hosted coding agents for GitLab.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # they print local variables, which can contain a token
    )
    app.callback()(_parse_global_options)
    for panel_title, module_names in _MODULES_BY_HELP_PANEL.items():
        _register_help_panel(app, panel_title, module_names)
    return app


def main() -> None:
    # Imports dominate the run time of most commands, and garbage collection would take a quarter of that time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    try:
        build_cli_app()(prog_name="kit")
    except KitError as error:
        print(f"kit: {error}", file=sys.stderr)
        sys.exit(2)
