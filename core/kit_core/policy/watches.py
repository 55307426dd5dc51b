"""The output and the stored progress of a watch. A poll is accepted whole or not at all, so no event is lost."""

import hashlib
import json
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic import BaseModel

from kit_core.domain.causes import Cause, FlowRunPayload
from kit_core.domain.config import Watch
from kit_core.domain.flow import Flow
from kit_core.domain.jobs import JobKind, JobRequest
from kit_core.policy.job_requests import build_flow_run_request

WatchState = Literal["running", "paused", "stopped"]
MAX_EVENT_COUNT = 1000
POLL_TIMEOUT_SECONDS = 120
FAILURE_REPORT_THRESHOLD = 3

WATCH_OUTPUT_SCHEMA: dict[str, Any] = {
    "type": "object",
    "required": ["events"],
    "properties": {
        "events": {
            "type": "array",
            "maxItems": MAX_EVENT_COUNT,
            "items": {
                "type": "object",
                "required": ["id"],
                "properties": {"id": {"type": ["string", "integer"], "minLength": 1}},
            },
        }
    },
}


class WatchProgress(BaseModel):
    state: WatchState = "running"
    cursor: Any = None
    polled_at: datetime | None = None
    error: str = ""
    failures: int = 0  # consecutive failed polls
    has_baseline: bool = False
    accepted: int = 0  # events that have started a run

    def get_due_time(self, watch: Watch, now: datetime) -> datetime:
        return self.polled_at + timedelta(seconds=watch.interval_seconds) if self.polled_at else now


def get_watch_lane(watch_id: str) -> str:
    return f"watch:{watch_id}"


def index_watch_events(watch: Watch, events: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Map a short key for each event id to the first of `events` with that id. The ids 7 and "7" are equal."""
    events_by_key: dict[str, dict[str, Any]] = {}
    for event in events:
        digest = hashlib.sha256(json.dumps(str(event["id"])).encode()).hexdigest()[:20]
        events_by_key.setdefault(f"{watch.id}-{digest}", event)
    return events_by_key


def build_poll_request(project_id: int, watch_id: str) -> JobRequest:
    return JobRequest(project_id, JobKind.WATCH, get_watch_lane(watch_id))


def build_watch_run_request(
    project_id: int, watch: Watch, flow: Flow, event_key: str, event: dict[str, Any]
) -> JobRequest:
    cause = Cause(f"event:{event_key}", FlowRunPayload(input=event, username="", watch_id=watch.id))
    return build_flow_run_request(project_id, f"run:{event_key}", watch.flow, flow, cause)
