"""A watch is polled in the sandbox, and each new event starts one flow run."""

import json

import pytest

from tests.support.automation import (
    build_automation_files,
    commit_and_drain,
    invoke_cli,
    invoke_cli_json,
    list_escalation_titles,
    list_failed_jobs,
    run_periodic_tasks,
)

WATCH_CONFIG = """
watches: [{ id: "feed", command: ["sh", "poll.sh"], flow: "handle", intervalSeconds: 3600 }],
tools: { echo: { description: "Echoes.", command: ["cat"] } }
"""
FLOW_SOURCE = "input: { type: object, required: [text] }\nstages: [{ name: echo, action: { tool: echo } }]\n"


def build_poll_script(position, *event_ids):
    """Return a script that prints an event for each of `event_ids`, and a cursor with `position` and its own stdin."""
    events = json.dumps([{"id": event_id, "text": f"event {event_id}"} for event_id in event_ids])
    return f"""printf '{{"events": %s, "cursor": {{"at": {position}, "stdin": %s}}}}' '{events}' "$(cat)" """


@pytest.fixture
def system(create_system):
    """A system whose watch has made its baseline poll, which had the event "old"."""
    files = {".slopkit/flows/handle.yaml": FLOW_SOURCE, "poll.sh": build_poll_script(1, "old")}
    system = create_system(build_automation_files(WATCH_CONFIG) | files)
    run_periodic_tasks(system)
    return system


def poll_with_script(system, script):
    """Commit `script` as the watch's command, wait for the next poll, and return the watch's JSON."""
    commit_and_drain(system, {"poll.sh": script})
    run_periodic_tasks(system, hours=1)
    [watch] = invoke_cli_json("watch", "list")["watches"]
    return watch


def list_handled_event_ids(system):
    query = "SELECT data FROM causes JOIN jobs ON jobs.id = job_id WHERE jobs.flow = 'handle' AND state = 'done'"
    return sorted(str(row["data"]["input"]["id"]) for row in system.execute_sql(query))


def test_new_event_id_after_baseline_starts_one_run(system):
    assert list_handled_event_ids(system) == []
    watch = poll_with_script(system, build_poll_script(2, "old", "a", "a", 7))
    assert watch["cursor"] == {"at": 2, "stdin": {"cursor": {"at": 1, "stdin": {"cursor": None}}}}

    watch = poll_with_script(system, build_poll_script(3, "a", "7", "b!1"))
    assert list_handled_event_ids(system) == ["7", "a", "b!1"]
    assert watch["accepted"] == 3
    assert len(system.execute_sql("SELECT id FROM jobs WHERE flow = 'watch'")) == 1
    assert list_failed_jobs(system) == []


def test_invalid_output_is_reported_and_loses_no_event(system):
    for script, expected_error in [
        ("echo oops", "The watch feed printed no JSON"),
        ("""echo '{"events": [{"id": "a", "text": ""}, {"id": "b"}], "cursor": 9}'""", 'The event "b" does not fit'),
        ("echo no route >&2; exit 3", "The watch feed exited with 3.\nno route"),
    ]:
        watch = poll_with_script(system, script)
        assert watch["error"].startswith(expected_error)
        assert watch["cursor"]["at"] == 1
        assert list_handled_event_ids(system) == []
    assert "no route" in invoke_cli("watch", "list")[1]
    assert list_escalation_titles(system) == ["The watch `feed` keeps failing"]

    watch = poll_with_script(system, build_poll_script(2, "a", "b"))
    assert watch["error"] == ""
    assert list_handled_event_ids(system) == ["a", "b"]
    assert list_failed_jobs(system) == []


def test_pause_and_stop_keep_cursor(system):
    for position, (command, expected_state) in enumerate([("pause", "paused"), ("stop", "stopped")], 2):
        assert invoke_cli_json("watch", command, "feed")["watches"][0]["state"] == expected_state
        earlier_event_ids = list_handled_event_ids(system)
        watch = poll_with_script(system, build_poll_script(position, "old", command))
        assert watch["cursor"]["at"] == position - 1
        assert list_handled_event_ids(system) == earlier_event_ids

        invoke_cli("watch", "resume", "feed", "--project", "group/project")
        system.drain_queue()
        assert list_handled_event_ids(system) == [*earlier_event_ids, command]
    assert invoke_cli("watch", "pause", "fed") == (2, 'unknown watch "fed"; did you mean "feed"?')
