"""Typer arguments and options that several commands share."""

from typing import Annotated, Any

import typer

lazy from kit_console.cli.completion import complete_references

_REFERENCE_HELP = "A job's id, group/project, group/project!12, group/project#12, group/project:work-item or a URL."


def _complete_reference_argument(incomplete: str) -> list[tuple[str, str]]:
    # Passing `complete_references` itself to Typer would resolve its lazy import in every command.
    return complete_references(incomplete)


def build_reference_argument(extra_help: str = "") -> Any:
    """Return the REFERENCE argument, with shell completion and with `extra_help` appended to its help text."""
    return typer.Argument(
        metavar="REFERENCE", help=f"{_REFERENCE_HELP} {extra_help}".strip(), autocompletion=_complete_reference_argument
    )


ReferenceArgument = Annotated[str | None, build_reference_argument()]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
FollowOption = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing updates.")]
AllOption = Annotated[bool, typer.Option("--all", help="Apply to every project, instead of a reference.")]
ProjectOption = Annotated[
    str | None, typer.Option("--project", help="The project's path or id. Defaults to the clone's origin remote.")
]
