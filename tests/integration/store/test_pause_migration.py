"""The migration that gave each stored pause a scope."""

import psycopg
import pytest
from alembic import command
from alembic.config import Config

import kit_migrations


# `flags` are the paused flags of projects 1 and 2. `scope_events` are (summary, project_id) of events with no lane.
@pytest.mark.parametrize(
    ("flags", "scope_events", "is_installation_paused", "expected_flags", "expected_scope"),
    [
        ([True, True], [("Pause everything", None)], True, [False, False], "installation"),
        ([True, True], [("Pause the project", 2), ("Pause everything", None)], True, [False, True], "installation"),
        (
            [True, True],
            [("Pause the project", 2), ("Resume everything", None), ("Pause everything", None)],
            True,
            [False, False],
            "installation",
        ),
        ([True, False], [("Pause everything", None), ("Resume the project", 2)], False, [True, False], "project"),
        ([True, True], [], False, [True, True], "project"),
        ([False, False], [("Pause everything", None)], False, [False, False], "lane"),
    ],
)
def test_migration_recovers_scope_of_stored_pauses(
    create_database, flags, scope_events, is_installation_paused, expected_flags, expected_scope
):
    insert_event_sql = """
        INSERT INTO events (summary, project_id, lane, jobs, source, outcome, reason, at)
        VALUES (%s, %s, %s, %s, 'person', 'applied', 'Paused by maintainer', now())
    """
    insert_job_sql = """
        INSERT INTO jobs (project_id, lane, role, flow, state, stop, reason, created_at)
        VALUES (1, %s, 'developer', 'develop', %s, %s, 'Paused by maintainer', now()) RETURNING id
    """
    stored_jobs = [  # lane, state, stop, the summary of its event, the expected scope
        ("!1", "paused", None, "Pause everything", expected_scope),
        ("!2", "running", "pause", "Pause !2", "lane"),
        ("!3", "paused", None, "Pause job 3", "job"),
        ("!4", "paused", None, None, "lane"),
        ("docs", "paused", None, None, "job"),
        ("!6", "waiting", None, "Pause job 6", None),
    ]
    with create_database(migrated=False) as url:
        with kit_migrations.begin_migration_transaction(url) as connection:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(kit_migrations.MIGRATIONS_DIRECTORY))
            command.upgrade(config, "0001")
        with psycopg.connect(url, autocommit=True) as connection:
            for project_id, is_paused in enumerate(flags, 1):
                insert_project_sql = (
                    "INSERT INTO projects (id, path, connected_at, paused) VALUES (%s, 'path', now(), %s)"
                )
                connection.execute(insert_project_sql, (project_id, is_paused))
            for summary, project_id in scope_events:
                connection.execute(insert_event_sql, (summary, project_id, None, []))
            for lane, state, stop, summary, _ in stored_jobs:
                [job_id] = connection.execute(insert_job_sql, (lane, state, stop)).fetchone()
                if summary:
                    connection.execute(insert_event_sql, (summary, 1, lane, [job_id]))

            kit_migrations.upgrade_database(url)

            def read_column(query):
                return [value for (value,) in connection.execute(query)]

            assert bool(read_column("SELECT value FROM key_values WHERE name = 'paused'")) == is_installation_paused
            assert read_column("SELECT paused FROM projects ORDER BY id") == expected_flags
            assert read_column("SELECT pauses FROM jobs ORDER BY id") == [
                {scope: "Paused by maintainer"} if scope else {} for *_, scope in stored_jobs
            ]
