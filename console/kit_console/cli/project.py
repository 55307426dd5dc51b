"""`kit project`: lists, activates, pauses and resumes connected projects."""

from typing import Annotated

import typer

from kit_console.cli.options import JsonOption
lazy from kit_console.inspection.projects import run_project_command

_PROJECT_HELP = "The project's path, id or URL."
_ProjectArgument = Annotated[str, typer.Argument(help=_PROJECT_HELP)]


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer(help="List the projects, and choose how they share the workers.", no_args_is_help=True)
    group.command("list")(list_projects)
    group.command("activate")(activate_project)
    group.command("pause")(pause_project)
    group.command("resume")(resume_project)
    app.add_typer(group, name="project")


def list_projects(should_print_json: JsonOption = False) -> None:
    """List the connected projects and their open jobs.

    Example: kit project list --json
    """
    run_project_command("list", None, should_print_json)


def activate_project(
    project: Annotated[str | None, typer.Argument(help=_PROJECT_HELP)] = None,
    should_deactivate: Annotated[bool, typer.Option("--none", help="Leave no project active.")] = False,
    should_print_json: JsonOption = False,
) -> None:
    """Set the active project, which KIT_SHARING=priority serves first and KIT_SHARING=focus serves exclusively.

    Example: kit project activate demo/shop
    """
    if should_deactivate == (project is not None):
        raise typer.BadParameter("Give either a project or --none.")
    run_project_command("activate", project, should_print_json)


def pause_project(project: _ProjectArgument, should_print_json: JsonOption = False) -> None:
    """Start no more agents in a project. Running jobs finish, and `@kit` commands are still answered.

    Example: kit project pause demo/shop
    """
    run_project_command("pause", project, should_print_json)


def resume_project(project: _ProjectArgument, should_print_json: JsonOption = False) -> None:
    """Let a paused project's jobs start again.

    Example: kit project resume demo/shop
    """
    run_project_command("resume", project, should_print_json)
