"""`kit console`: runs the web console's server."""

from typing import Annotated
lazy import json

import typer

lazy from kit_console.process import run_until_signal
lazy from kit_console.web.server import run_console_process


def register_commands(app: typer.Typer) -> None:
    app.command("console")(serve_web_console)


def serve_web_console(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any address but loopback requires sign-in.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8081,
    should_print_json: Annotated[bool, typer.Option("--json", help="Print the URL as JSON, in console_url.")] = False,
) -> None:
    """Serve the web console, and print its URL.

    Requires KIT_DATABASE_URL. Sign-in with GitLab also requires KIT_CONSOLE_URL, KIT_GITLAB_URL,
    KIT_OAUTH_CLIENT_ID, KIT_OAUTH_CLIENT_SECRET and KIT_SESSION_SECRET.

    Example: kit console --host 0.0.0.0 --port 8081
    """

    def print_url(url: str) -> None:
        print(json.dumps({"console_url": url}) if should_print_json else f"Console: {url}", flush=True)

    run_until_signal(lambda stop_event: run_console_process(stop_event, host, port, print_url))
