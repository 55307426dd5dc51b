"""`kit acceptor`: runs the webhook server."""

from typing import Annotated

import typer

lazy from kit_acceptor.server import run_acceptor


def register_commands(app: typer.Typer) -> None:
    app.command("acceptor")(serve_webhooks)


def serve_webhooks(
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 is every interface.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8080,
) -> None:
    """Receive GitLab's webhooks and enqueue their jobs.

    Requires KIT_DATABASE_URL, and KIT_WEBHOOK_SECRET or KIT_WEBHOOK_SIGNING_TOKEN.

    Example: kit acceptor --host 0.0.0.0 --port 8080
    """
    run_acceptor(host, port)
