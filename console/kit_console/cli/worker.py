"""`kit worker`: runs one worker process. To save memory, it imports neither the acceptor nor the web console."""

lazy import asyncio

import typer

from kit_core.errors import KitError
lazy from kit_console.process import run_until_signal
lazy from kit_core.clock import get_current_time
lazy from kit_core.settings import GitLabSettings, load_settings
lazy from kit_core.store.db import Database, get_database_url
lazy from kit_migrations import is_schema_current
lazy from kit_worker.bootstrap import start_worker


def register_commands(app: typer.Typer) -> None:
    app.command("worker")(run_worker)


def run_worker() -> None:
    """Claim jobs and run them. On SIGTERM it releases its jobs to the other workers.

    Requires KIT_GITLAB_URL, KIT_GITLAB_TOKEN, KIT_DATABASE_URL and a model key.

    Example: KIT_CONCURRENCY=8 kit worker
    """
    run_until_signal(_run_worker_until_stopped)


async def _run_worker_until_stopped(stop_event: asyncio.Event) -> None:
    load_settings(GitLabSettings)  # report a missing setting before connecting to the database
    database_url = get_database_url()
    if not await asyncio.to_thread(is_schema_current, database_url):
        raise KitError("The database is not migrated to this version: run `kit migrate`")
    db = Database(database_url)
    try:
        async with start_worker(db, get_current_time):
            await stop_event.wait()
    finally:
        await db.close()
