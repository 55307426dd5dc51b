"""Parses and renders `notes.md`. No I/O.

Each comment is a block: an HTML comment with the note's id and a digest, a heading, and the body as a block quote.
Quoting prevents a body from forging another block. All other text is user-written, and keeps its position.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from kit_core.domain.references import IssuableReference
from kit_core.text.markdown import escape_inline, truncate_middle
from kit_sync.description import compute_text_digest

MAX_COMMENT_LENGTH = 20_000
_BLOCK_PATTERN = re.compile(
    r"^<!-- note (?P<id>\d{1,20}) (?P<digest>\w+) -->[ \t]*\n+(?P<text>#[^\n]*\n*(?:>[^\n]*(?:\n|\Z))*)", re.MULTILINE
)


@dataclass(frozen=True)
class ExportedComment:
    id: int
    author: str
    created_at: datetime
    location: str  # "#4" or "!7", followed by the file's path for a comment on the diff.
    url: str
    body: str | None  # None if the author's access level is too low for the text to enter the repository.
    is_deferred: bool = False  # An agent's comment, or one without a body, causes no commit by itself.
    redacted_issuable: IssuableReference | None = None  # Where it was posted, if `body` had a credential.

    @property
    def text(self) -> str:
        """The heading and the quoted body, in Markdown."""
        heading = (
            f"### {escape_inline(self.author)} on [{escape_inline(self.location)}]({self.url}), "
            f"{self.created_at.astimezone(UTC):%F %R} UTC"
        )
        if self.body is None:
            body = "Not copied: follow the link to read it."
        else:
            body = truncate_middle(self.body, MAX_COMMENT_LENGTH)
        return "\n".join([heading, "", *(f"> {line}".rstrip() for line in body.splitlines())])


def render_notes_file(existing: bytes | None, comments: Sequence[ExportedComment]) -> bytes | None:
    """Return the file `existing` with blocks for exactly `comments`, or `existing` itself if it is already current."""
    text = _decode_notes_file(existing)
    expected_digests = {comment.id: _compute_block_digest(comment.text) for comment in comments}
    if _parse_block_digests(text) == expected_digests:
        return existing
    blocks = list(_BLOCK_PATTERN.finditer(text))
    # A block whose comment is unchanged is kept verbatim, including any edit by a user.
    kept_blocks = {
        int(block["id"]): block[0] for block in blocks if block["digest"] == expected_digests.get(int(block["id"]))
    }
    comments_by_id = {comment.id: comment for comment in comments}
    pending_ids = sorted(comments_by_id, reverse=True)
    parts: list[str] = []

    def append_blocks(max_id: float) -> None:
        while pending_ids and pending_ids[-1] <= max_id:
            comment = comments_by_id[pending_ids.pop()]
            header = f"<!-- note {comment.id} {expected_digests[comment.id]} -->"
            parts.append(kept_blocks.get(comment.id) or f"{header}\n{comment.text}")

    position = 0
    for block in blocks:
        parts.append(text[position : block.start()])
        position = block.end()
        append_blocks(int(block["id"]))
        if kept_blocks.get(int(block["id"])) != block[0] and _compute_block_digest(block["text"]) != block["digest"]:
            parts.append(block["text"])  # A user edited this obsolete block, so it remains as user-written text.
    parts.append(text[position:] if text else "# Notes")
    append_blocks(math.inf)
    result = "\n\n".join(part.strip("\n") for part in parts if part.strip()) + "\n"
    newline = "\r\n" if existing and b"\r\n" in existing else "\n"
    return result.replace("\n", newline).encode(errors="surrogateescape")


def is_notes_file_stale(existing: bytes | None, comments: Sequence[ExportedComment]) -> bool:
    """Return whether `existing` needs a commit. A missing deferred comment is left for the next commit."""
    actual_digests = _parse_block_digests(_decode_notes_file(existing))
    expected_digests = {
        comment.id: _compute_block_digest(comment.text)
        for comment in comments
        if not comment.is_deferred or comment.id in actual_digests
    }
    return actual_digests != expected_digests


def _decode_notes_file(data: bytes | None) -> str:
    return (data or b"").decode("utf-8-sig", errors="surrogateescape").replace("\r\n", "\n")


def _parse_block_digests(text: str) -> dict[int, str]:
    return {int(block["id"]): block["digest"] for block in _BLOCK_PATTERN.finditer(text)}


def _compute_block_digest(text: str) -> str:
    """Return a digest that ignores whitespace, which editors and formatters may change."""
    return compute_text_digest(" ".join(text.split()))
