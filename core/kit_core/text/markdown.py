"""Formats and escapes Markdown."""

import re
from collections.abc import Collection

# Includes the start of an autolink, which would consume a later escaping backslash or a code span's backtick.
_INLINE_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def truncate_middle(text: str, limit: int) -> str:
    """Keep `limit` characters of `text`, half from each end, and insert a notice of the omitted count.

    Command output usually has its context at the start and its error at the end.
    """
    if len(text) <= limit:
        return text
    half_length = limit // 2
    return f"{text[:half_length]}\n[… {len(text) - 2 * half_length:,} characters left out …]\n{text[-half_length:]}"


def _truncate_end(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def format_code_block(text: str, language: str = "") -> str:
    """Wrap `text` in a fence that is longer than any run of backticks in it, so that `text` cannot close it."""
    max_backtick_count = max(map(len, re.findall(r"`+", text)), default=0)
    fence = "`" * max(3, max_backtick_count + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def escape_inline(text: str, limit: int = 200) -> str:
    """Collapse the untrusted `text` to one line of `limit` characters, escaped for a paragraph or a table cell."""
    return escape_inline_syntax(_truncate_end(" ".join(text.split()), limit))


def escape_inline_syntax(text: str) -> str:
    return _INLINE_SYNTAX.sub(r"\\\g<0>", text)


def join_paragraphs(*parts: str | None) -> str:
    """Join the non-blank `parts` with blank lines."""
    return "\n\n".join(part.strip("\n") for part in parts if part and part.strip())


def format_code(text: str, limit: int = 120) -> str:
    """Format `text` as an inline code span of at most `limit` characters."""
    line = " ".join(text.replace("`", "'").split())
    return f"`{_truncate_end(line, limit)}`"


def format_code_list(names: Collection[str], max_count: int = 20, max_length: int = 120) -> str:
    """Format the first `max_count` of `names` as comma-separated code spans, followed by the omitted count."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(format_code(name, max_length) for name in list(names)[:max_count]) + suffix


def format_table_row(*cells: str) -> str:
    """Join the one-line Markdown `cells`. In a table, even a `|` inside a code span needs an escape."""
    return f"| {' | '.join(re.sub(r'(?<!\\)\|', r'\\|', cell) for cell in cells)} |"


def format_details(summary: str, body: str) -> str:
    """Format `body` as a collapsed section titled `summary`. Returns "" if `body` is blank."""
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>" if body.strip() else ""


def format_quote(text: str) -> str:
    """Format an agent's Markdown `text` as a block quote with its HTML disabled.

    The quote distinguishes it from the worker's output, and ends any code fence that `text` leaves open.
    """
    return "\n".join(f"> {line}".rstrip() for line in text.strip().replace("<", "<\u2060").splitlines())
