"""Migration 0004 converts the stored values of which the recording has no example."""

import psycopg
import pytest
from alembic import command
from alembic.config import Config
from psycopg.types.json import Jsonb

import kit_migrations


def upgrade_to_revision(database_url, revision):
    with kit_migrations.begin_migration_transaction(database_url) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(kit_migrations.MIGRATIONS_DIRECTORY).replace("%", "%%"))
        command.upgrade(config, revision)


@pytest.fixture
def database_url(create_database):
    """A database at revision 0003."""
    with create_database(migrated=False) as url:
        upgrade_to_revision(url, "0003")
        yield url


@pytest.fixture
def connection(database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        yield connection


def insert_parked_job(connection, step_keys, step_state="done"):
    [job_id] = connection.execute(
        "INSERT INTO jobs (project_id, lane, role, flow, state, created_at)"
        " VALUES (1, '!1', 'developer', 'develop', 'parked', now()) RETURNING id"
    ).fetchone()
    for key in step_keys:
        connection.execute(
            "INSERT INTO steps (job_id, key, kind, state, started_at) VALUES (%s, %s, 'effect', %s, now())",
            [job_id, key, step_state],
        )


def list_step_keys(connection):
    return [key for (key,) in connection.execute("SELECT key FROM steps ORDER BY id")]


def test_wait_step_keys_get_their_reason_codes(database_url, connection):
    new_keys = {
        "wait.more-budget..1.4": "wait.budget.1.4",
        "wait.valid-files.0.0": "wait.invalid_config.0.0",
        "wait.valid-work.0.0": "wait.invalid_work_items.0.0",
        "wait.its-blockers.0.0": "wait.open_blockers.0.0",
        "wait.the-running.0.0": "wait.running_hours.0.0",
        "wait.the-project's.0.0": "wait.pipeline_running.0.0",
        "wait.a-person.2.3": "wait.uncertain_effect.2.3",
        "wait.a-Maintainer.0.0": "wait.variable_check.0.0",
        "wait.`v1.2`-(!7),.0.0": "wait.closed_blockers.0.0",
        "creates-thread.wait.the-running.0.0": "creates-thread.wait.running_hours.0.0",
        "resolve.wait.the-running.0.0": "resolve.wait.running_hours.0.0",
        "push.0123456789ab": "push.0123456789ab",
    }
    insert_parked_job(connection, new_keys)
    upgrade_to_revision(database_url, "0004")
    assert list_step_keys(connection) == list(new_keys.values())


def test_two_wait_steps_with_one_new_key_do_not_fail_the_migration(database_url, connection):
    insert_parked_job(connection, ["wait.`first`-(!1),.0.0", "wait.`second`-(!2),.0.0"])
    upgrade_to_revision(database_url, "0004")
    assert list_step_keys(connection) == ["wait.closed_blockers.0.0", "wait.`second`-(!2),.0.0"]


def test_unfinished_wait_note_is_not_retried_under_its_new_key(database_url, connection):
    insert_parked_job(connection, ["wait.more-budget..0.4", "reply.1"], step_state="started")
    upgrade_to_revision(database_url, "0004")
    states = dict(connection.execute("SELECT key, state FROM steps").fetchall())
    assert states == {"wait.budget.0.4": "done", "reply.1": "started"}


def test_running_attempt_is_fenced_and_keeps_its_lease(database_url, connection):
    [lease_until] = connection.execute(
        "INSERT INTO jobs (project_id, lane, role, flow, state, attempt, lease_until, created_at)"
        " VALUES (1, '!1', 'developer', 'develop', 'running', 1, now() + '1 minute', now()) RETURNING lease_until"
    ).fetchone()
    upgrade_to_revision(database_url, "0004")
    job = connection.execute("SELECT state, attempt, lease_until FROM jobs").fetchone()
    assert job == ("running", 2, lease_until)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [("abc:canceled", "abc:pipeline_canceled"), ("abc:untested", "abc:test_result_missing"), (None, None)],
)
def test_reported_wait_gets_its_reason_code(database_url, connection, stored, expected):
    connection.execute(
        "INSERT INTO merge_requests (project_id, iid, title, web_url, state, memory, updated_at)"
        " VALUES (1, 1, '', '', 'opened', %s, now())",
        [Jsonb({"reported_ci": stored})],
    )
    upgrade_to_revision(database_url, "0004")
    [state] = connection.execute("SELECT workflow_state FROM merge_requests").fetchone()
    assert state == {"reported_wait": expected}
