"""Dumps and restores a database without knowledge of its tables."""

import re
import subprocess

import psycopg

# Comments, psql commands and session settings, which differ between versions of Postgres.
_VERSION_SPECIFIC_LINES = re.compile(
    r"^(?:--(?: (?:Name:|Data for|Dumped|PostgreSQL).*)?|\\(?:un)?restrict .*|SET \w+ = .*;)\n+", re.MULTILINE
)


def _run_pg_dump(database_url, *options):
    with psycopg.connect(database_url) as connection:
        [directory] = connection.execute("SELECT setting FROM pg_config WHERE name = 'BINDIR'").fetchone()
    command = [f"{directory}/pg_dump", "--no-owner", "--no-privileges", *options, database_url]
    return _VERSION_SPECIFIC_LINES.sub("", subprocess.check_output(command).decode())


def dump_database(database_url):
    return _run_pg_dump(database_url, "--column-inserts", "--rows-per-insert=1000")


def dump_schema(database_url):
    return _run_pg_dump(database_url, "--schema-only")


def restore_database(database_url, dump):
    with psycopg.connect(database_url) as connection:
        connection.execute(dump.encode())


def list_tables(database_url):
    """Return each table's `name`, `row_count` and `oid`. A rename does not change the OID."""
    query = "SELECT oid, relname FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace"
    with psycopg.connect(database_url) as connection:
        return [
            {"oid": oid, "name": name, "row_count": connection.execute(f'SELECT count(*) FROM "{name}"').fetchone()[0]}
            for oid, name in connection.execute(query).fetchall()
        ]
