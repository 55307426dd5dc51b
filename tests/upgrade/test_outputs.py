"""After `kit migrate`, each recorded `--json` command prints what the release printed."""

import pytest

from tests.upgrade.comparison import list_differences
from tests.upgrade.recording import list_recordings

COMMANDS = [(recording, command) for recording in list_recordings() for command in recording.outputs]


@pytest.mark.parametrize(
    ("recording", "command"),
    COMMANDS,
    ids=[f"{recording.version}-{command}" for recording, command in COMMANDS],
    scope="session",
)
def test_output_is_compatible(migration, recording, command):
    expected, actual = recording.outputs[command], migration.outputs[command]
    differences = [
        *list_differences(expected["exit_code"], actual["exit_code"], location=f"exit code ({actual.get('error')})"),
        *list_differences(expected["documents"], actual["documents"]),
    ]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize(
    ("recorded", "actual", "is_compatible"),
    [
        ({"id": 1}, {"id": 1, "new_key": 2}, True),
        ({"id": 1}, {"job_id": 1}, False),
        ({"lane": "train"}, {"lane": "merge_train"}, False),
        ({"flow": "look", "lane": "#1"}, {"flow": "reconcile_issue", "lane": "#1"}, True),
        ({"flow": "look", "lane": "#1"}, {"flow": "reconcile", "lane": "#1"}, False),
        ({"flow": "look", "lane": "#1"}, {"flow": "look", "lane": "#1"}, False),
        ({"causes": [{"data": {"note": 1}}]}, {"causes": [{"data": {"note_id": 1}}]}, True),
        ({"causes": [{"data": {"note": 1}}]}, {"causes": [{"data": {"note_id": 2}}]}, False),
        ({"paused": True}, {"paused": 1}, False),
        ({"jobs": [{"id": 1}]}, {"jobs": []}, False),
        ({"reason": "its blockers: !12"}, {"reason": "Blocked by !12"}, True),
        ({"reason": "its blockers: !12"}, {"reason": "Blocked by !123"}, False),
        ({"reason": "its next poll"}, {"reason": ""}, False),
        ({"reason": "its next poll"}, {"reason": {"code": "next_poll"}}, False),
        ({"reason": ""}, {"reason": "A reason"}, False),
        ({"answer": ["Job 7 waits.", "Use `@kit grant`."]}, {"answer": ["Job 7 needs `@kit grant`."]}, True),
        ({"dropped": [{"key": "note:1"}]}, {"dropped": [{"key": "note:2"}]}, False),
    ],
)
def test_comparison_allows_only_new_keys_rewording_and_listed_changes(recorded, actual, is_compatible):
    assert (list_differences(recorded, actual) == []) is is_compatible
