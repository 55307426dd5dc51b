"""After `kit migrate`, today's types parse each stored JSON value of a release and drop none of its fields.

Unlike the other upgrade tests, these import the product's types, so they also cover rows that no job or command reads.
"""

import psycopg
import pytest

import kit_migrations
from kit_core.domain.jobs import JobKind
from kit_core.domain.merge_request_state import MergeRequestState, TurnSnapshot
from kit_core.store import keys
from kit_core.store.key_value import Key
from kit_worker.handlers.registry import get_job_definition
from tests.upgrade.database import restore_database


@pytest.fixture(scope="module")
def connection(create_database, recording):
    with create_database(migrated=False) as database_url:
        restore_database(database_url, recording.read_file("database.sql"))
        kit_migrations.upgrade_database(database_url)
        with psycopg.connect(database_url) as connection:
            yield connection


def list_field_paths(value, path=""):
    """Return the path of each field in the JSON `value`, at any depth."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return set()
    children = {f"{path}.{key}": child for key, child in value.items()}
    return set(children).union(*(list_field_paths(child, child_path) for child_path, child in children.items()))


def assert_round_trip_keeps_fields(key, stored):
    assert list_field_paths(stored) - list_field_paths(key.serialize_value(key.parse_value(stored))) == set(), key.name


def test_cause_data_matches_the_payload_type_of_its_job(connection):
    rows = connection.execute("SELECT kind, data FROM causes JOIN jobs ON jobs.id = job_id").fetchall()
    assert rows
    for kind, data in rows:
        get_job_definition(JobKind(kind)).payload_adapter.validate_python(data)  # payloads forbid unknown fields


@pytest.mark.parametrize(
    ("value_type", "query"),
    [
        (MergeRequestState, "SELECT workflow_state FROM merge_requests"),
        (
            TurnSnapshot,
            "SELECT steps.result FROM steps JOIN jobs ON jobs.id = job_id WHERE jobs.kind = 'turn' AND key = 'start'",
        ),
    ],
    ids=["workflow_state", "turn_snapshot"],
)
def test_merge_request_documents_keep_their_fields(connection, value_type, query):
    rows = connection.execute(query).fetchall()
    assert rows
    for (stored,) in rows:
        assert_round_trip_keeps_fields(Key(value_type.__name__, value_type), stored)


def test_key_values_have_a_key_and_keep_their_fields(connection):
    keys_by_name = {key.name: key for key in vars(keys).values() if isinstance(key, Key)}
    rows = connection.execute("SELECT name, value FROM key_values").fetchall()
    assert rows
    for name, stored in rows:
        family, colon, _ = name.partition(":")
        assert_round_trip_keeps_fields(keys_by_name[family + colon], stored)
