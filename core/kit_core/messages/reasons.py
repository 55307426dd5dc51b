"""Renders a reason as plain text, which is stored and printed, or as Markdown for GitLab."""

import re

from kit_core.domain.reasons import Reason
from kit_core.messages.reason_templates import REASON_TEMPLATES
from kit_core.text.markdown import escape_inline, format_code

MAX_MARKDOWN_TEXT_LENGTH = 1000
MAX_CODE_SPAN_LENGTH = 200
_CODE_SPAN = re.compile(r"((?<!`)`[^`\n]+`(?!`))")
_BLOCK_MARKER = re.compile(r"\A(\d*)(#+|[-+.)])(?= )")  # of a heading or a list item


def format_reason(reason: Reason) -> str:
    """Return the message of `reason` as plain text. It has no escapes."""
    parameters = {name: _format_parameter(value) for name, value in reason.parameters.items()}
    return REASON_TEMPLATES[reason.code].format_map(parameters).rstrip()


def format_reason_markdown(reason: Reason) -> str:
    """Return the message of `reason` as one line of Markdown."""
    return escape_plain_text(format_reason(reason))


def _format_parameter(value: object) -> object:
    if isinstance(value, tuple):
        return "; ".join(map(format_reason, value))
    return format_reason(value) if isinstance(value, Reason) else value


def escape_plain_text(text: str) -> str:
    """Convert `text` to one line of Markdown in which only code spans are formatted.

    The text may quote an agent or a user, so its mentions, HTML and links are disabled.
    """
    line = " ".join(text[:MAX_MARKDOWN_TEXT_LENGTH].split())
    # A blank span would become two unmatched backticks, after which GitLab's parser misses later code spans.
    markdown = "".join(
        format_code(part[1:-1], MAX_CODE_SPAN_LENGTH) if index % 2 and part != "` `" else _escape_prose(part)
        for index, part in enumerate(_CODE_SPAN.split(line))
    )
    return _BLOCK_MARKER.sub(r"\1\\\2", markdown)


def _escape_prose(text: str) -> str:
    # The padding preserves leading and trailing spaces, which `escape_inline` strips.
    return escape_inline(f"x{text}x", MAX_MARKDOWN_TEXT_LENGTH + 2)[1:-1].replace("@", "@\u2060")
