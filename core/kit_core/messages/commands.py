"""The replies to `@kit` commands, in Markdown. An `explanation` is the view that `kit why --json` prints."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from kit_core.domain.jobs import JobControlAction
from kit_core.domain.status import Status
from kit_core.messages.reasons import escape_plain_text
from kit_core.text.markdown import format_code, format_details, format_table_row, join_paragraphs

MAX_LISTED_EVENT_COUNT = 20
RETRY_BLOCKED_MESSAGE = (
    f"It is blocked, and a retry never leaves blocked. Fix what blocked it, then remove `{Status.BLOCKED.label}` "
    "to return to the previous status, or add another `status::` label."
)
_COMMAND_DESCRIPTIONS = frozendict(
    status="What runs or waits here, and what it has cost",
    why="Each event that arrived, and what became of it",
    pause="End the agent's processes, keep its work, and hold all that comes later",
    resume="Lift the pause of this merge request or issue. With a job's id, lift that job's own pause",
    stop="Cancel the jobs here. Work that is not pushed is discarded",
    retry="Run again what failed or was stopped. It never leaves `blocked`",
    grant="Allow more spending: one more job's worth, or an amount such as `$10` or `5M tokens`",
    help="This list",
)


def _format_role_mentions(roles: Sequence[str]) -> str:
    return ", ".join(f"`@kit-{role}`" for role in roles)


def format_help(command: str, roles: Sequence[str]) -> str:
    """Return the list of commands, after a correction if `command` is not `help`."""
    correction = "" if command == "help" else f"There is no command {format_code(command, 40)}."
    if correction and (suggestions := get_close_matches(command[:40], _COMMAND_DESCRIPTIONS, 1, 0.7)):
        correction += f" Did you mean `@kit {suggestions[0]}`?"
    rows = (f"| `@kit {name}` | {description} |" for name, description in _COMMAND_DESCRIPTIONS.items())
    return join_paragraphs(
        correction,
        "\n".join(["| Comment | Does |", "|---|---|", *rows]),
        f"To ask an agent for something, mention its role: {_format_role_mentions(roles)}.",
    )


def format_role_suggestions(suggestions: Sequence[tuple[str, str]], roles: Sequence[str]) -> str:
    """Return a correction for each misspelled name and its suggested role, or "" if there are no `suggestions`."""
    if not suggestions:
        return ""
    return join_paragraphs(
        " ".join(
            f"There is no {format_code('@' + name, 60)}. Did you mean `@kit-{role}`?" for name, role in suggestions
        ),
        f"Write a new comment, since an edit mentions nobody. The roles are {_format_role_mentions(roles)}.",
    )


def _format_answer(explanation: Mapping[str, Any]) -> str:
    return "\n".join(f"- {escape_plain_text(line)}" for line in explanation["answer"])


def format_status_reply(explanation: Mapping[str, Any]) -> str:
    merge_request, progress = explanation["merge_request"], "No status"
    if merge_request and merge_request["status"]:
        progress = f"**{merge_request['status']}** · cycle {merge_request['cycles']} of {explanation['cycle_limit']}"
    return join_paragraphs(f"{progress} · {explanation['cost']['text']}", _format_answer(explanation))


def _format_event_row(event: Mapping[str, Any]) -> str:
    outcome = "; ".join([f"{event['outcome']}: {event['reason']}", *event["became"]])
    cells = (event["at"][:19].replace("T", " "), event["summary"], event["actor"] or event["source"], outcome)
    return format_table_row(*map(escape_plain_text, cells))


def format_why_reply(explanation: Mapping[str, Any]) -> str:
    events = explanation["events"]
    event_rows = map(_format_event_row, events[-MAX_LISTED_EVENT_COUNT:])
    table = "\n".join(["| When (UTC) | Event | By | What became of it |", "|---|---|---|---|", *event_rows])
    rejected_causes = [
        f"- {format_code(cause['key'])} in job {cause['job_id']}: {escape_plain_text(cause['dropped'])}"
        for cause in explanation["dropped"][-MAX_LISTED_EVENT_COUNT:]
    ]
    return join_paragraphs(
        format_status_reply(explanation),
        table if events else "",
        format_details("Not acted on", "\n".join(rejected_causes)),
        f"`kit why '{explanation['subject']}'` has earlier events." if len(events) > MAX_LISTED_EVENT_COUNT else "",
    )


def format_action_reply(
    action: JobControlAction, job_names: Sequence[str], has_changed: bool, explanation: Mapping[str, Any]
) -> str:
    """Return the reply to `action`. `job_names` are the agent jobs among the jobs that it changed."""
    names = f" {', '.join(job_names)}" if job_names else ""
    if action == "pause" and has_changed:
        return f"Paused{names}.{' Its work is kept.' if names else ''} Nothing runs here until `@kit resume`."
    if action == "cancel" and names:
        return f"Stopped{names}. `@kit retry` or a new `status::` label starts the work again."
    if action == "resume" and has_changed:
        if pauses := explanation["pauses"]:
            return join_paragraphs("Lifted this pause, but another still applies.", *map(escape_plain_text, pauses))
        return f"Resumed{names}."
    if action == "retry" and has_changed:
        return f"Running it again{f' as{names}' if names else ''}."
    return join_paragraphs(
        f"There is nothing to {'stop' if action == 'cancel' else action}.", _format_answer(explanation)
    )
