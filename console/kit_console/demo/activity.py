"""Reads a merge request's activity from GitLab's API, and prints it as a timeline."""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from gitlab.v4.objects import ProjectMergeRequest
from rich.console import Console
from rich.markdown import Markdown
from rich.panel import Panel
from rich.text import Text

from kit_core.domain.reasons import ReasonCode
from kit_core.text.markers import parse_marker, strip_marker

_STYLE_BY_STATUS = frozendict({"approved": "bold green", "blocked": "bold red", "changes-requested": "yellow"})
_MERGE_WAIT_CODES = frozenset(
    {ReasonCode.MERGE, ReasonCode.MERGE_WITHOUT_GATE, ReasonCode.MERGE_WITHOUT_APPROVAL, ReasonCode.MERGE_AFTER_TRAIN}
)
_SYNC_COMMIT_PREFIXES = ("Add the ", "Update notes")
_MAX_NOTE_SUMMARY_LENGTH = 200
_MAX_PANEL_WIDTH = 110
# These sort before every timestamp, so that the opening is printed first and commits second.
_OPENING_SORT_KEY = ""
_COMMIT_SORT_KEY = " "


class _Activity(NamedTuple):
    sort_key: str  # an ISO 8601 timestamp, or one of the constants above
    unique_id: str
    actor: str
    text: str
    style: str


class TimelinePrinter:
    """Prints each activity once, with its actor and the seconds since the timeline started."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._start_time = time.monotonic()
        self._printed_activity_ids: set[str] = set()
        self._fingerprint_by_iid: dict[int, object] = {}

    def print_entry(self, actor: str, text: str, style: str = "") -> None:
        elapsed_seconds = time.monotonic() - self._start_time
        self._console.print(
            Text.assemble((f"{elapsed_seconds:5.1f}s ", "dim"), (f"{actor:<11}", "cyan"), (text, style))
        )

    def print_new_activity(self, merge_request: ProjectMergeRequest) -> None:
        """Print the unprinted activity of `merge_request`, if its head, labels or note count changed."""
        fingerprint = (merge_request.sha, merge_request.labels, merge_request.user_notes_count)
        if fingerprint == self._fingerprint_by_iid.get(merge_request.iid):
            return
        self._fingerprint_by_iid[merge_request.iid] = fingerprint
        for activity in sorted(_iter_activity(merge_request)):
            if activity.unique_id not in self._printed_activity_ids:
                self._printed_activity_ids.add(activity.unique_id)
                self.print_entry(activity.actor, activity.text, activity.style)

    def print_status_note(self, merge_request: ProjectMergeRequest) -> None:
        """Print the status note without its collapsed sections and transcript links."""
        markdown = re.sub(r"(?sm)<details>.*?</details>|^Transcripts:.*", "", get_status_note(merge_request))
        width = min(self._console.width, _MAX_PANEL_WIDTH)
        self._console.print(Panel(Markdown(markdown), title=f"The status note on !{merge_request.iid}", width=width))


def get_status_note(merge_request: ProjectMergeRequest) -> str:
    """Return the status note's text, or an empty string if there is none."""
    notes = merge_request.notes.list(get_all=True)
    return next((strip_marker(note.body) for note in notes if parse_marker(note.body).get("note") == "status"), "")


def is_ready_to_merge(merge_request: ProjectMergeRequest) -> bool:
    """Return whether the status note says that `merge_request` waits for a user to merge it."""
    markers = (parse_marker(note.body) for note in merge_request.notes.list(get_all=True))
    return any(marker.get("note") == "status" and marker.get("wait") in _MERGE_WAIT_CODES for marker in markers)


def get_latest_bot_note(merge_request: ProjectMergeRequest) -> str:
    """Return the text of the bot's latest note other than the status note, or an empty string."""
    notes = merge_request.notes.list(get_all=True)
    return next((strip_marker(note.body) for note in notes if "key" in parse_marker(note.body)), "")


def _iter_activity(merge_request: ProjectMergeRequest) -> Iterator[_Activity]:
    """Yield the opening of `merge_request` by the bot, its status changes, and agents' commits and notes."""
    reference = f"!{merge_request.iid}"
    if merge_request.author["username"] != "maintainer":
        kind_label = next((label for label in merge_request.labels if label.startswith("kit::")), "")
        text = f"opens {reference} “{merge_request.title.removeprefix('Draft: ')}” as {kind_label}"
        yield _Activity(_OPENING_SORT_KEY, f"open{merge_request.iid}", "kit", text, "magenta")
    for event in merge_request.resourcelabelevents.list(get_all=True):
        if event.action == "add" and event.label["name"].startswith("status::"):
            status = event.label["name"].removeprefix("status::")
            style = _STYLE_BY_STATUS.get(status, "bold")
            yield _Activity(event.created_at, f"label{event.id}", "kit", f"{reference} is now {status}", style)
    for commit in merge_request.commits(get_all=True):
        if commit.author_name == "Kit Agency" and not commit.title.startswith(_SYNC_COMMIT_PREFIXES):
            yield _Activity(_COMMIT_SORT_KEY, commit.id, "git", f"{reference} {commit.short_id} {commit.title}", "")
    for note in merge_request.notes.list(get_all=True):
        marker = parse_marker(note.body)
        if "key" in marker:
            summary = marker.get("title") or " ".join(strip_marker(note.body).split())[:_MAX_NOTE_SUMMARY_LENGTH]
            actor = marker.get("role", "kit")
            yield _Activity(note.created_at, f"note{note.id}", actor, f"{reference} “{summary}”", "italic")
