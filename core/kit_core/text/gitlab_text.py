"""Sanitizes text for GitLab, so that it discloses no secret, runs no quick action and forges no marker."""

import re
from collections.abc import Collection

from markdown_it import MarkdownIt

from kit_core.text.redaction import redact_credentials, sanitize_text

MAX_NOTE_BYTES = 900_000  # GitLab rejects a note or description over 1 MiB, and a marker is added afterwards
_MAX_PARSED_LENGTH = 100_000  # parsing Markdown is slow, so later lines are escaped as if they were outside code
_WORD_JOINER = "\u2060"  # invisible when rendered

# A slash and a word, followed by whitespace or the end of the line. `/usr/bin` does not match.
_QUICK_ACTION = re.compile(r"/\w+(?:\s|$)")
_ALL_MENTION = re.compile(r"(?<!\w)@(?=all\b)", re.IGNORECASE)
_MARKER_START = re.compile(r"<!--(\s*kit)")
_DRAFT_PREFIX = re.compile(r"\A(?:(?:\[draft\]|\(draft\)|draft:)\s*)+", re.IGNORECASE)

_block_parser = MarkdownIt("commonmark").disable(["inline"])


class Unredacted(str):
    """Text that `sanitize_for_gitlab` does not redact: a description that is written back to its own GitLab object.

    Any text that was inserted into it must already be redacted.
    """


def sanitize_for_gitlab(text: str, secrets: Collection[str]) -> str:
    """Redact `secrets` and credentials in `text`, truncate it, and escape markers, `@all` and quick actions.

    Every note, title and description passes through this function last. It is idempotent.
    """
    is_unredacted = isinstance(text, Unredacted)
    text = text.replace("\r", "")
    text = sanitize_text(text) if is_unredacted else redact_credentials(text, secrets)
    if len(encoded := text.encode()) > MAX_NOTE_BYTES:
        text = encoded[: MAX_NOTE_BYTES // 2].decode(errors="ignore") + "\n\n[… cut to fit GitLab's limit]"
    # A marker in one of the bot's notes is trusted, so quoted text must not contain one.
    text = _MARKER_START.sub(rf"<!--{_WORD_JOINER}\1", text)
    return _escape_lines(text).rstrip()


def _escape_lines(text: str) -> str:
    """Escape each `@all` mention in `text`, and each line that GitLab could run as a quick action."""
    lines = _ALL_MENTION.sub("@" + _WORD_JOINER, text).split("\n")
    quick_action_indexes = [index for index, line in enumerate(lines) if _QUICK_ACTION.match(line)]
    if quick_action_indexes:
        code_indexes = _find_fenced_line_indexes(text[:_MAX_PARSED_LENGTH])
        for index in quick_action_indexes:
            # A backslash would be visible in a code block. A leading space also disables the quick action, even if
            # GitLab's parser ends the code block elsewhere.
            lines[index] = (" " if index in code_indexes else "\\") + lines[index]
    return "\n".join(lines)


def _find_fenced_line_indexes(markdown: str) -> set[int]:
    line_spans = (token.map for token in _block_parser.parse(markdown) if token.type == "fence" and token.map)
    return {index for start, end in line_spans for index in range(start, end)}


def strip_draft_prefix(title: str) -> str:
    """Remove the prefixes that make a merge request a draft from `title`. GitLab has no separate draft flag."""
    return _DRAFT_PREFIX.sub("", title)
