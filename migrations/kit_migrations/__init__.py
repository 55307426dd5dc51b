"""Checks and upgrades the database schema with Alembic. Concurrent upgrades are serialized by an advisory lock.

Each file name in `versions` starts with its revision, so that checking the schema does not import Alembic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine, exc, inspect, text
lazy from alembic import command
lazy from alembic.config import Config

from kit_core.errors import KitError
from kit_core.store.db import parse_connection_parameters, translate_database_errors
from kit_core.store.lanes import LOCK_SPACE

MIGRATIONS_DIRECTORY = Path(__file__).parent


def list_revisions() -> list[str]:
    """Return the revision ids, oldest first."""
    return sorted(path.name.partition("_")[0] for path in MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py"))


@contextmanager
def begin_migration_transaction(url: str) -> Iterator[Connection]:
    """Yield a synchronous connection to `url`, in a transaction that commits on exit."""
    engine = create_engine("postgresql+psycopg://", connect_args=parse_connection_parameters(url), poolclass=NullPool)
    with translate_database_errors(), engine.begin() as conn:
        yield conn


def _requires_upgrade(conn: Connection) -> bool:
    """Return whether the database is empty or has an older revision.

    An unknown revision requires none: it belongs to a newer release, which migrates first in a rolling update.
    """
    if not inspect(conn).has_table("alembic_version"):
        return True
    current_revision = conn.scalar(text("SELECT version_num FROM alembic_version"))
    return current_revision is None or current_revision in list_revisions()[:-1]


def upgrade_database(url: str) -> bool:
    """Upgrade the database at `url` in one transaction. Returns False if it was already current."""
    try:
        with begin_migration_transaction(url) as conn:
            conn.execute(text(f"SELECT pg_advisory_xact_lock({LOCK_SPACE})"))
            if not _requires_upgrade(conn):
                return False
            config = Config(attributes={"connection": conn})
            config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
            command.upgrade(config, "head")
            return True
    except exc.ProgrammingError as error:
        raise KitError(f"The database could not be migrated: {str(error.orig).splitlines()[0]}") from error


def is_schema_current(url: str) -> bool:
    with begin_migration_transaction(url) as conn:
        return not _requires_upgrade(conn)
