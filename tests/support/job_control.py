"""Helpers for tests that pause, stop and inspect running jobs."""

import time
import uuid
from contextlib import suppress
from pathlib import Path

from kit_simulator.model import call_tool, select_next_reply
from tests.support.system_harness import call_set_status


def wait_until(get_value, timeout_seconds=90):
    """Poll `get_value` until its result is truthy, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"{get_value.__qualname__} returned {value!r} for {timeout_seconds} seconds"
        time.sleep(0.05)
    return value


def format_reference(merge_request):
    return f"group/project!{merge_request.iid}"


def get_latest_job(system, role):
    """Return the row of the newest job of `role`. If there is none, the row has only a `state` of None."""
    rows = system.execute_sql("SELECT * FROM jobs WHERE role = %s ORDER BY id DESC LIMIT 1", role)
    return rows[0] if rows else {"state": None}


def post_note_and_wait_for_reply(merge_request, text):
    """Post `text`, and return the first reply in its thread, without the marker."""
    note = merge_request.post_note(text)

    def find_reply():
        [notes] = [thread["notes"] for thread in merge_request.threads if thread["notes"][0]["id"] == note["id"]]
        return notes[1]["body"].partition("-->")[2].strip() if len(notes) > 1 else None

    return wait_until(find_reply)


class SleepingAgentScript:
    """A developer's model script that writes `draft.txt` and runs `sleep`. After an interruption, it commits."""

    def __init__(self):
        self.sleep_seconds = f"600.{uuid.uuid4().int % 10**9}"  # the fraction identifies the process
        self._has_requested_sleep = False

    def __call__(self, conversation):
        if self._has_requested_sleep:
            commit_call = call_tool("shell", command="touch end.txt && git add -A && git commit -m Work")
            return select_next_reply(conversation, commit_call, call_set_status("review"))
        if not conversation.tool_calls:
            return call_tool("shell", command="echo kept > draft.txt")
        self._has_requested_sleep = True
        return call_tool("shell", command=f"sleep {self.sleep_seconds}")

    def is_sleeping(self):
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                if path.read_bytes() == f"sleep\0{self.sleep_seconds}\0".encode():
                    return True
        return False
