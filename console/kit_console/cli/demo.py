"""`kit demo`: starts the demo environment, then runs the scenario or serves until it is stopped."""

from typing import Annotated
lazy import asyncio
lazy import json
lazy import shlex
lazy import threading

import typer

from kit_core.errors import KitError
lazy from kit_console.demo.environment import DemoEnvironment, start_demo_environment
lazy from kit_console.demo.failures import build_demo_error, describe_exception, stop_on_logged_failure
lazy from kit_console.demo.scenario import run_demo_scenario
lazy from kit_console.process import run_until_signal


def register_commands(app: typer.Typer) -> None:
    app.command("demo")(run_demo)


def run_demo(
    should_serve: Annotated[bool, typer.Option("--serve", help="Skip the scenario, and serve until stopped.")] = False,
    should_print_json: Annotated[
        bool, typer.Option("--json", help="With --serve, print one line of JSON when ready.")
    ] = False,
    model: Annotated[str | None, typer.Option(help="A real model, as provider/model. Its key must be set.")] = None,
) -> None:
    """Run a demo on a simulated GitLab. It requires no GitLab, model key or database.

    Example: kit demo --serve --model anthropic/claude-sonnet-4-6
    """
    if should_print_json and not should_serve:
        raise KitError("--json requires --serve")

    async def run_selected_mode(stop_event: asyncio.Event) -> None:
        if should_serve:
            await _serve_environment(stop_event, model, should_print_json)
        else:
            await _run_scenario(stop_event, model)

    try:
        run_until_signal(run_selected_mode, is_quiet=True)
    except KitError, BrokenPipeError:  # Typer exits silently if standard output is closed
        raise
    except Exception as error:
        raise build_demo_error(describe_exception(error)) from error


async def _serve_environment(stop_event: asyncio.Event, model: str | None, should_print_json: bool) -> None:
    """Print how to connect to a new demo environment, and keep it running until `stop_event` is set.

    Failed jobs are retried as in a real installation, because stopping would delete the user's work.
    """
    async with start_demo_environment(model) as environment:
        if should_print_json:
            print(json.dumps(environment.get_connection_details()), flush=True)
        else:
            print(_format_connection_details(environment), flush=True)
        await stop_event.wait()


async def _run_scenario(stop_event: asyncio.Event, model: str | None) -> None:
    """Run the scenario in a thread until it finishes, `stop_event` is set, or any component logs a failure."""
    loop = asyncio.get_running_loop()
    with stop_on_logged_failure(lambda: loop.call_soon_threadsafe(stop_event.set)):
        async with start_demo_environment(model) as environment:
            thread_stop_event = threading.Event()
            stop_waiter = asyncio.create_task(stop_event.wait())
            stop_waiter.add_done_callback(lambda _: thread_stop_event.set())
            try:
                await asyncio.to_thread(run_demo_scenario, environment, thread_stop_event)
            finally:
                stop_waiter.cancel()


def _format_connection_details(environment: DemoEnvironment) -> str:
    tokens = "\n".join(f"  {name:<11} {user.token}" for name, user in environment.users.items())
    return (
        f"The sample project: {environment.project.web_url}\n"
        f"The console:        {environment.installation.console_url}\n"
        f"The model:          {environment.model or 'scripted'}\n"
        f"For `kit show`:     export KIT_DATABASE_URL={shlex.quote(environment.installation.database_url)}\n"
        f"Tokens for GitLab's API at {environment.gitlab.url}:\n{tokens}\n"
        "Label a merge request kit::task, or mention @kit-developer on one. Ctrl-C stops the demo and deletes its data."
    )
