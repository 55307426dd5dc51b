"""`kit up`: runs a whole installation in one process."""

from typing import Annotated
lazy import asyncio

import typer

lazy from kit_console.installation import RunningInstallation, connect_project_at_startup, start_installation
lazy from kit_console.process import run_until_signal
lazy from kit_core.store.projects import list_project_rows


def register_commands(app: typer.Typer) -> None:
    app.command("up")(run_installation)


def run_installation(
    project_names: Annotated[
        list[str] | None, typer.Argument(metavar="[PROJECT]...", help="Projects to connect.")
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address that receives webhooks; 0.0.0.0 is every interface.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port that receives webhooks.")] = 8080,
    console_port: Annotated[int, typer.Option(min=0, max=65535, help="The console's port.")] = 8081,
    should_accept_variables: Annotated[
        bool, typer.Option("--accept-variables", help="Let agents' code read the projects' unprotected CI variables.")
    ] = False,
) -> None:
    """Run the acceptor, a worker and the console in one process, against a real GitLab.

    Requires KIT_GITLAB_URL, KIT_GITLAB_TOKEN and a model key. Postgres is embedded unless KIT_DATABASE_URL is set.

    Example: kit up my-group/my-project
    """

    async def serve_until_stopped(stop_event: asyncio.Event) -> None:
        async with start_installation(host=host, port=port, console_port=console_port) as installation:
            bot_user = await installation.dependencies.get_bot_user()
            for name in project_names or []:
                await connect_project_at_startup(installation, name, should_accept_variables=should_accept_variables)
            await _print_startup_summary(installation, bot_user.username)
            await stop_event.wait()

    run_until_signal(serve_until_stopped)


async def _print_startup_summary(installation: RunningInstallation, bot_username: str) -> None:
    async with installation.db.begin() as conn:
        project_paths = ", ".join(row.path for row in await list_project_rows(conn))
    print(f"Working as @{bot_username} on {project_paths or 'no project yet: run `kit connect PROJECT`'}.")
    if installation.acceptor_url:
        print(f"Webhooks: {installation.acceptor_url}/webhook")
    else:
        print("Webhooks: disabled, because no webhook secret is set.")
    print(f"Console: {installation.console_url}", flush=True)
