"""Alembic's revisions, and how they are applied."""

import subprocess
import sys

import psycopg
from alembic.script import ScriptDirectory

import kit_migrations
from kit_core.store.schema import metadata
from tests.support.database import read_schema_catalog

# The first line of output and the first of input make all processes migrate at the same moment.
MIGRATION_SCRIPT = """
import sys, kit_migrations
print(flush=True)
input()
print(kit_migrations.upgrade_database(sys.argv[1]))
"""


def test_migrations_produce_declared_schema(database_url, create_database):
    with create_database(migrated=False) as declared_url:
        with kit_migrations.begin_migration_transaction(declared_url) as conn:
            metadata.create_all(conn)
        expected_catalog = read_schema_catalog(declared_url)
    assert expected_catalog
    assert read_schema_catalog(database_url) == expected_catalog


def test_file_names_list_revisions_in_order():
    scripts = ScriptDirectory(str(kit_migrations.MIGRATIONS_DIRECTORY)).walk_revisions()
    expected_revisions = [script.revision for script in scripts][::-1]
    assert expected_revisions
    assert kit_migrations.list_revisions() == expected_revisions


def test_concurrent_migrations_all_succeed(create_database):
    with create_database(migrated=False) as url:
        assert not kit_migrations.is_schema_current(url)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        processes = [subprocess.Popen([sys.executable, "-c", MIGRATION_SCRIPT, url], **pipes) for _ in range(2)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.write(b"\n")
        assert sorted(process.communicate()[0].strip() for process in processes) == [b"False", b"True"]
        assert kit_migrations.is_schema_current(url)


def test_database_of_newer_release_is_not_migrated(database_url):
    with psycopg.connect(database_url) as conn:
        conn.execute("UPDATE alembic_version SET version_num = 'newer'")
    assert not kit_migrations.upgrade_database(database_url)
