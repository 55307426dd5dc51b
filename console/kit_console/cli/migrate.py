"""`kit migrate`: upgrades the database schema."""

import typer

lazy from kit_core.store.db import get_database_url
lazy from kit_migrations import upgrade_database


def register_commands(app: typer.Typer) -> None:
    app.command("migrate")(migrate_database)


def migrate_database() -> None:
    """Create or upgrade the database schema. It is safe to run again, or from several hosts concurrently.

    Example: KIT_DATABASE_URL=postgresql://kit@db.example.com/kit kit migrate
    """
    was_upgraded = upgrade_database(get_database_url())
    print("The database was migrated." if was_upgraded else "The database is up to date.")
