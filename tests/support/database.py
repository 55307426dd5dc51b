"""Postgres fixtures."""

import itertools
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

import kit_migrations
lazy from kit_core.store.db import Database
lazy from kit_core.store.embedded import run_embedded_postgres

_database_numbers = itertools.count()


def _replace_database_name(url, name):
    return url.replace("/postgres?", f"/{name}?", 1)


@pytest.fixture(scope="session")
def postgres_url():
    """Yield the URL of an embedded server. Each xdist worker has its own."""
    with (
        tempfile.TemporaryDirectory(prefix="kit-test-") as directory,
        run_embedded_postgres(Path(directory), is_durable=False) as url,
    ):
        yield url


@pytest.fixture(scope="session")
def create_database(postgres_url):
    """Yield a context manager that creates a database and yields its URL, for fixtures of any scope."""
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE migrated")
        kit_migrations.upgrade_database(_replace_database_name(postgres_url, "migrated"))

        @contextmanager
        def create_temporary_database(*, migrated=True):
            name = f"test_{next(_database_numbers)}"
            admin.execute(
                f"CREATE DATABASE {name} TEMPLATE {'migrated' if migrated else 'template0'} STRATEGY FILE_COPY"
            )
            try:
                yield _replace_database_name(postgres_url, name)
            finally:
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")

        yield create_temporary_database


@pytest.fixture
def database_url(create_database):
    with create_database() as url:
        yield url


@pytest.fixture
async def db(database_url):
    database = Database(database_url)
    yield database
    await database.close()


SCHEMA_CATALOG_QUERY = """
    SELECT concat_ws(' ', table_name, column_name, udt_name, is_nullable, column_default, is_identity,
        generation_expression)
    FROM information_schema.columns WHERE table_schema = 'public'
    UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
    UNION ALL SELECT conrelid::regclass || ' ' || pg_get_constraintdef(oid)
    FROM pg_constraint WHERE connamespace = 'public'::regnamespace
"""


def read_schema_catalog(url):
    """Return one line for each column, index and constraint of the database at `url`."""
    with psycopg.connect(url) as conn:
        return {line for (line,) in conn.execute(SCHEMA_CATALOG_QUERY) if "alembic_version" not in line}
