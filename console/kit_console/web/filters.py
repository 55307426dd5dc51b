"""The Jinja filters. A template uses each by its function's name."""

import json
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import yaml
from jinja2 import pass_context
from jinja2.runtime import Context
from markdown_it import MarkdownIt
from markupsafe import Markup

from kit_core.domain.references import IssuableReference
from kit_core.text.markdown import truncate_middle
from kit_core.views.formatting import format_timestamp
from kit_core.views.types import CostUnit, CostView, JobRow, StepView, Timestamp

_MAX_INLINE_TEXT_LENGTH = 2000
_JUST_NOW_SECONDS = 10
_ANSI_ESCAPE_PATTERN = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")
# Each is the shortest duration that is shown in a unit, the length of that unit, and its symbol.
_DURATION_UNITS_SECONDS = ((2 * 86_400, 86_400, "d"), (2 * 3600, 3600, "h"), (60, 60, "min"), (1, 1, "s"))
_MAGNITUDE_SUFFIXES = ((1e9, "B"), (1e6, "M"), (1e3, "k"))
_DIFF_LINE_KINDS = (("diff ", "file"), ("@@", "hunk"), ("+", "added"), ("-", "removed"))
_HIDDEN_DIFF_HEADERS = ("--- ", "+++ ", "index ", "new file mode 100644")
_EMPTY_VALUES_BY_TYPE = frozendict(object={}, array=[], string="", number=0, integer=0, boolean=False)


def _create_markdown_parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"breaks": True})
    parser.disable(["link", "image", "autolink", "reference", "heading", "lheading"])
    # The alignment of a cell would be an inline style, which the content security policy forbids.
    parser.add_render_rule("th_open", lambda *_: "<th>")
    parser.add_render_rule("td_open", lambda *_: "<td>")
    return parser


_MARKDOWN_PARSER = _create_markdown_parser()
_CODE_SPAN_PARSER = MarkdownIt("zero").enable("backticks")


def render_markdown(text: str) -> Markup:
    """Render the untrusted Markdown `text`, without links, images, headings or raw HTML."""
    return Markup(_MARKDOWN_PARSER.render(text))


def render_code_spans(text: str | None) -> Markup:
    """Truncate and escape `text`, and render only its Markdown code spans."""
    return Markup(_CODE_SPAN_PARSER.renderInline(truncate_middle(text or "", _MAX_INLINE_TEXT_LENGTH)))


@pass_context
def render_time(context: Context, timestamp: Timestamp | None) -> Markup:
    """Render a `<time>` element. Its text is relative on a page, and absolute in a report, which is read later."""
    if not timestamp:
        return Markup("never")
    time = datetime.fromisoformat(timestamp).astimezone(UTC)
    absolute_text = format_timestamp(time.isoformat())
    text = absolute_text if context["urls"].is_offline else _format_age((context["now"] - time).total_seconds())
    return Markup('<time datetime="{}" title="{}">{}</time>').format(timestamp, absolute_text, text)


def _format_age(age_seconds: float) -> str:
    if abs(age_seconds) < _JUST_NOW_SECONDS:
        return "just now"
    return f"{_format_seconds(age_seconds)} ago" if age_seconds > 0 else f"in {_format_seconds(-age_seconds)}"


def _format_seconds(seconds: float) -> str:
    for min_seconds, unit_seconds, symbol in _DURATION_UNITS_SECONDS:
        if seconds >= min_seconds:
            return f"{seconds / unit_seconds:.0f} {symbol}"
    return "under 1 s"


@pass_context
def format_duration(context: Context, run: JobRow | StepView) -> str:
    """Return how long a job or a stage `run` took or has been running, or "" if it is neither finished nor running."""
    if not run["started_at"] or not (run["finished_at"] or run["state"] == "running"):
        return ""
    end_time = datetime.fromisoformat(run["finished_at"]) if run["finished_at"] else context["now"]
    return _format_seconds((end_time - datetime.fromisoformat(run["started_at"])).total_seconds())


def format_amount(value: float, unit: CostUnit = "usd") -> str:
    """Format `value` as in "$1.25" or, for tokens, "1.2M"."""
    if unit == "usd":
        return f"${value:,.2f}" if value >= 0.01 or not value else "<$0.01"
    for magnitude, suffix in _MAGNITUDE_SUFFIXES:
        if value >= magnitude:
            return f"{round(value / magnitude, 1):g}{suffix}"
    return f"{round(value, 1):g}"


def format_cost(cost: CostView) -> str:
    """Format `cost` in dollars, or in tokens if no price is known."""
    if cost["unpriced"] and not cost["usd"]:
        return f"{format_amount(cost['tokens'], 'tokens')} tokens"
    return ("≥ " if cost["unpriced"] else "") + format_amount(cost["usd"])


def parse_diff(diff: str) -> Iterator[tuple[str, str]]:
    """Yield the CSS class and the text of each line of the unified `diff` that is displayed."""
    is_in_header = True
    for line in diff.splitlines():
        line_kind = next((kind for prefix, kind in _DIFF_LINE_KINDS if line.startswith(prefix)), "")
        is_in_header = line_kind == "file" or (is_in_header and line_kind != "hunk")
        if line_kind == "file":
            old_path, _, new_path = line.removeprefix("diff --git a/").partition(" b/")
            yield line_kind, old_path if new_path in ("", old_path) else f"{old_path} → {new_path}"
        elif not is_in_header:
            yield line_kind, line
        elif not line.startswith(_HIDDEN_DIFF_HEADERS):
            yield "hunk", line  # a deletion, a mode change, a binary file, or text that is not a diff


def build_example(schema: Any) -> Any:
    """Return a placeholder value for the JSON Schema `schema`, for the user to edit."""
    if not isinstance(schema, dict):
        return None
    if "default" in schema:
        return schema["default"]
    if "properties" in schema:
        return {name: build_example(subschema) for name, subschema in schema["properties"].items()}
    if schema.get("enum"):
        return schema["enum"][0]
    return _EMPTY_VALUES_BY_TYPE.get(str(schema.get("type")))


def parse_lane(lane: str | None) -> IssuableReference | None:
    return IssuableReference.from_lane(lane or "")


def strip_ansi_escapes(text: str) -> str:
    return _ANSI_ESCAPE_PATTERN.sub("", text)


def format_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def format_yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def is_http_url(url: str) -> bool:
    return url.startswith(("http://", "https://"))


_FILTER_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    build_example,
    format_amount,
    format_cost,
    format_duration,
    format_json,
    format_yaml,
    is_http_url,
    parse_diff,
    parse_lane,
    render_code_spans,
    render_markdown,
    render_time,
    strip_ansi_escapes,
    truncate_middle,
)
TEMPLATE_FILTERS = frozendict({function.__name__: function for function in _FILTER_FUNCTIONS})
