"""Recovers from the text of a status note what its marker does not hold, after the database is lost."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kit_core.domain.reasons import ReasonCode
from kit_core.text.markers import parse_marker, strip_marker

_PLAN = re.compile(r"^<details><summary>Plan</summary>\n\n(.*?)\n\n</details>", re.DOTALL | re.MULTILINE)
_PASSED_VERDICT = re.compile(r"^\*\*(\w+): passed\*\*\n\n((?:>.*\n?)*)", re.MULTILINE)
# In format version 1, the marker has no `wait` field, and the note's second paragraph starts with one of these.
_VERSION_1_WAITS = frozendict(
    {
        "Waits for `@kit resume": ReasonCode.RESUME,
        "Waits for `@kit retry`": ReasonCode.RETRY,
        "Waits for an answer": ReasonCode.ANSWER,
        "Waits for a person to read the plan": ReasonCode.DESIGN_APPROVAL,
    }
)


@dataclass(frozen=True, slots=True)
class StatusNoteContent:
    plan: str
    verdict_summaries: Mapping[str, str]  # by status
    wait_code: str | None


def parse_status_note(body: str) -> StatusNoteContent:
    marker, text = parse_marker(body), strip_marker(body)
    plan = _PLAN.search(text)
    return StatusNoteContent(
        plan=_remove_quote_markers(plan[1]) if plan else "",
        verdict_summaries={
            status.lower(): _remove_quote_markers(quote) for status, quote in _PASSED_VERDICT.findall(text)
        },
        wait_code=marker["wait"] if "wait" in marker else _parse_version_1_wait(text),
    )


def _parse_version_1_wait(text: str) -> ReasonCode | None:
    activity = "".join(text.split("\n\n")[1:2])
    return next((code for prefix, code in _VERSION_1_WAITS.items() if activity.startswith(prefix)), None)


def parse_block_explanation(body: str) -> str:
    """Return the paragraphs of a note on a block that are between its salutation and its instructions."""
    return "\n\n".join(strip_marker(body).split("\n\n")[1:-1])


def _remove_quote_markers(text: str) -> str:
    return re.sub(r"^> ?", "", text, flags=re.MULTILINE).replace("\u2060", "").strip()
