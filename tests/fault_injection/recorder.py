"""Records each worker's writes to GitLab, and each attempt at a job, without the product's involvement."""

import asyncio
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime

from kit_core.text.markers import parse_marker

_CREATE_ATTEMPT_LOG = """
    CREATE TABLE attempts (
        job_id bigint, attempt int, lane text, pid int, started_at timestamptz, ended_at timestamptz
    );
    CREATE FUNCTION record_attempt() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        UPDATE attempts SET ended_at = clock_timestamp()
        WHERE job_id = OLD.id AND attempt = OLD.attempt AND ended_at IS NULL;
        IF NEW.state = 'running' THEN
            INSERT INTO attempts
            VALUES (NEW.id, NEW.attempt, NEW.lane, split_part(NEW.worker, ':', 2)::int, clock_timestamp());
        END IF;
        RETURN NULL;
    END $$;
    CREATE INDEX ON attempts (job_id);
    CREATE TRIGGER record_attempt AFTER UPDATE ON jobs FOR EACH ROW
    WHEN (OLD.attempt <> NEW.attempt OR OLD.state = 'running' AND NEW.state <> 'running')
    EXECUTE FUNCTION record_attempt();
"""


@dataclass
class RecordedWrite:
    worker: object
    kind: str  # such as "POST merge_requests/notes reply" or "push kit/docs"
    path: str
    values: dict  # a push has `branch` and `sha`
    at: datetime = field(default_factory=lambda: datetime.now(UTC))


def _classify_note(body):
    marker = parse_marker(body)
    if note_type := marker.get("note"):
        return note_type
    if "answers" in marker:
        return "command"
    # A key is "<job id>.<creation time>.<effect name>...". Only the notes of a sync have none.
    return marker["key"].split(".")[2] if "key" in marker else "sync"


def _classify_request(method, path, values):
    """Return the kind of an API write. Writes of one kind come from the same call in the product."""
    resource = "/".join(part for part in path.split("/")[5:] if re.fullmatch("[a-z_]+", part)) or "graphql"
    if "body" in values:
        detail = _classify_note(values["body"])
    elif resource == "merge_requests" and method == "PUT":
        detail = values.get("add_labels") or next(iter(values))
    elif resource == "merge_requests":
        detail = values.get("labels", "notes").partition(",")[0]
    elif resource == "issues":
        detail = values.get("state_event") or values.get("labels") or values.get("add_labels") or "text"
    else:
        detail = values.get("state", "")
    return f"{method} {resource} {detail}".strip()


def _parse_write(context, worker):
    """Return the write that the request of `context` makes, or None for a read."""
    method = context.request.method
    if context.path.endswith("/git-receive-pack"):
        if match := re.search(rb"([0-9a-f]{40}) ([0-9a-f]{40}) refs/heads/([^\0]+)", context.body):
            old_sha, sha, branch = (group.decode() for group in match.groups())
            action = "push new" if old_sha == "0" * 40 else "push"
            branch_prefix = re.match("[a-z/+]*", branch)[0]
            return RecordedWrite(worker, f"{action} {branch_prefix}", context.path, {"branch": branch, "sha": sha})
    elif method != "GET" and context.path.startswith("/api/"):
        values = json.loads(context.body or "{}")
        return RecordedWrite(worker, _classify_request(method, context.path, values), context.path, values)
    return None


class WriteRecorder:
    """Calls `before_write` and `after_write` around each write. If one returns true, the connection is dropped."""

    def __init__(self, system, processes):
        self.writes, self.in_flight_count = [], 0
        self.before_write = self.after_write = lambda write: False
        self._system, self._processes = system, processes
        self._handle_request = system.gitlab._app._handle_request
        system.gitlab._app._handle_request = self._intercept_request
        system.execute_sql(_CREATE_ATTEMPT_LOG)

    async def _intercept_request(self, context):
        worker = self._processes.workers_by_token.get(context.token.value) if context.token else None
        if not (write := worker and _parse_write(context, worker)):
            return await self._handle_request(context)
        if await asyncio.to_thread(self.before_write, write):
            return None
        self.writes.append(write)
        self.in_flight_count += 1
        try:
            response = await self._handle_request(context)
        finally:
            self.in_flight_count -= 1
        return None if await asyncio.to_thread(self.after_write, write) else response

    def list_attempts(self):
        return self._system.execute_sql("SELECT * FROM attempts ORDER BY started_at")
