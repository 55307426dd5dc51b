"""`kit connect`: obtains a Maintainer's token and connects a GitLab project."""

import os
import sys
from typing import Annotated
lazy import asyncio
lazy from contextlib import AsyncExitStack, closing

import typer

lazy from kit_console.database import find_database_url, open_database
lazy from kit_console.project_setup.connection import (
    CiVariablePolicy,
    ConnectSettings,
    MaintainerRequiredError,
    connect_gitlab_project,
)
lazy from kit_core.gitlab.client import GitLabClient
lazy from kit_core.settings import GitLabSettings, load_settings


def register_commands(app: typer.Typer) -> None:
    app.command("connect")(connect_project)


def connect_project(
    project: Annotated[str, typer.Argument(help="The project's path, id or URL.")],
    token: Annotated[
        str | None,
        typer.Option(help="A Maintainer's token, which is not stored. Defaults to KIT_GITLAB_TOKEN, then to a prompt."),
    ] = None,
    should_protect_variables: Annotated[
        bool, typer.Option("--protect-variables", help="Protect the project's unprotected CI variables.")
    ] = False,
    should_accept_variables: Annotated[
        bool, typer.Option("--accept-variables", help="Let agents' code read the unprotected CI variables.")
    ] = False,
    should_test_hook: Annotated[
        bool, typer.Option("--test/--no-test", help="Have GitLab send a test delivery to the acceptor.")
    ] = True,
) -> None:
    """Create a project's labels and webhook. It is safe to run again.

    Example: kit connect my-group/my-project
    """
    if should_protect_variables and should_accept_variables:
        raise typer.BadParameter("choose one of --protect-variables and --accept-variables")
    variable_policy: CiVariablePolicy = "stop"
    if should_protect_variables:
        variable_policy = "protect"
    elif should_accept_variables:
        variable_policy = "accept"
    asyncio.run(_connect_as_maintainer(project, token, variable_policy, should_test_hook))


async def _connect_as_maintainer(
    project_name: str, maintainer_token: str | None, variable_policy: CiVariablePolicy, should_test_hook: bool
) -> None:
    """Connect `project_name` with `maintainer_token`, or else with KIT_GITLAB_TOKEN.

    Without `maintainer_token`, prompts on a terminal if KIT_GITLAB_TOKEN is unset or is not a Maintainer's.
    """
    settings = load_settings(ConnectSettings)
    worker_token = os.environ.get("KIT_GITLAB_TOKEN")
    can_prompt = not maintainer_token and sys.stdin.isatty() and bool(os.environ.get("KIT_GITLAB_URL"))

    async with AsyncExitStack() as stack:
        database_url = find_database_url()
        db = await stack.enter_async_context(open_database(database_url)) if database_url else None
        worker_user = None
        if worker_token:
            with closing(_create_gitlab_client(worker_token)) as worker_gitlab:
                worker_user = await worker_gitlab.get_current_user()

        async def connect_with_token(token: str | None) -> None:
            with closing(_create_gitlab_client(token)) as gitlab:
                project = await connect_gitlab_project(
                    gitlab,
                    project_name,
                    settings,
                    db=db,
                    variable_policy=variable_policy,
                    should_test_hook=should_test_hook,
                    worker_user=worker_user,
                    print_line=typer.echo,
                )
            typer.echo(f"Connected {project.path}. Label a merge request kit::task, or mention @kit-developer on it.")
            if db is None:
                typer.echo(f"KIT_DATABASE_URL is not set, so start the workers with: kit up {project.path}")

        try:
            await connect_with_token(maintainer_token or worker_token or (_prompt_for_token() if can_prompt else None))
        except MaintainerRequiredError:
            if not (can_prompt and worker_token):
                raise
            await connect_with_token(_prompt_for_token())


def _create_gitlab_client(token: str | None) -> GitLabClient:
    if token:
        os.environ["KIT_GITLAB_TOKEN"] = token  # so that it is validated and redacted like any other setting
    return GitLabClient(load_settings(GitLabSettings))


def _prompt_for_token() -> str:
    return str(typer.prompt("A Maintainer's token (api scope; used once, not stored)", hide_input=True))
