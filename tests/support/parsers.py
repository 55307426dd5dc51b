"""Wrappers that call each parser as the product does. They take bytes or text and return plain values."""

import json
from datetime import UTC, datetime

from kit_acceptor.webhook import parse_webhook_body
from kit_core.domain.config import ProjectTool, Watch
from kit_core.formats import loader
from kit_core.gitlab.webhook import parse_webhook
from kit_core.policy import watches
from kit_core.policy.routing import RoutingConfig, route_event
from kit_core.store.db import to_json
from kit_core.text.redaction import redact_json
from kit_sync.notes import ExportedComment
from kit_worker.agent.tools.project_tools import invoke_project_tool
from kit_worker.sandbox.interface import CommandResult
from kit_worker.verification import junit
from tests.support.project_files import build_project_files

ROLES = RoutingConfig().all_roles


def run_synchronously(coroutine):
    """Return the result of `coroutine`, which must not suspend."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("The coroutine suspended")


class StubSandbox:
    """A sandbox in which every command succeeds and prints `output`."""

    def __init__(self, output):
        self.output = output

    async def run_command(self, *_, **__):
        return CommandResult(0, self.output)


def load_project_files(contents):
    return loader.load_project_files(build_project_files(contents), branches={"kit/b", "kit/007"})


def route_webhook_body(body):
    return route_event(parse_webhook(parse_webhook_body(body)), RoutingConfig(default_branch="main"))


def parse_junit_report(data):
    collector = junit.JUnitCaseCollector()
    collector.parse_report("report.xml", data)
    return collector.list_cases()


def parse_watch_output(text):
    """Return the events in `text` by key, and the JSON that stores them and the cursor in Postgres."""
    tool = ProjectTool.model_construct(description="", command=["poll"], output=watches.WATCH_OUTPUT_SCHEMA)
    output = run_synchronously(invoke_project_tool("w", tool, {}, StubSandbox(text)))
    events = watches.index_watch_events(Watch.model_construct(id="w"), output["events"])
    return events, to_json([redact_json(events, ()), output.get("cursor")])


def build_comment(note_id, body):
    return ExportedComment(
        note_id, "maintainer", datetime(2030, 1, 1, tzinfo=UTC), "!1", "https://gitlab.invalid/1", body
    )


def encode_payload(payload):
    return json.dumps(payload).encode()
