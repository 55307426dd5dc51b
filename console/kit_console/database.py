"""Locates and opens the database for a command."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kit_core.settings import PathSettings, load_settings
from kit_core.store.db import Database, get_database_url
lazy from kit_core.store.embedded import find_running_postgres_url


def find_database_url() -> str | None:
    """Return KIT_DATABASE_URL, else the URL of a running embedded Postgres, else None."""
    return os.environ.get("KIT_DATABASE_URL") or find_running_postgres_url(load_settings(PathSettings).data_dir)


@asynccontextmanager
async def open_database(url: str | None = None, *, pool_size: int = 1) -> AsyncIterator[Database]:
    """Yield a connection pool for `url`, which defaults to the configured database, and close it on exit."""
    db = Database(url or get_database_url(), pool_size=pool_size)
    try:
        yield db
    finally:
        await db.close()
