"""The format of a synced issue or merge request description: two generated sections between user-written text."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from kit_core.text.gitlab_text import sanitize_for_gitlab
from kit_core.text.markers import strip_marker

_LINKS_DELIMITER = "<!-- slopkit:links -->"
_FILE_DELIMITER = "<!-- slopkit:file -->"
_END_DELIMITER = "<!-- slopkit:end -->"
_DELIMITER_START_PATTERN = re.compile(r"<!--(?= slopkit:)")


@dataclass(frozen=True)
class SyncedDescription:
    """The sections of a description. The sync writes `links` and `file`; `above` and `below` belong to users."""

    above: str = ""
    links: str = ""  # Links to the file, the parent, the blockers and the children.
    file: str = ""  # The body of the work item file.
    below: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split `text` at the delimiters. If one is missing, the whole text is treated as user-written."""
        text = strip_marker(text.replace("\r", ""))
        above, _, remainder = text.partition(_LINKS_DELIMITER)
        links, _, remainder = remainder.partition(_FILE_DELIMITER)
        file, end_delimiter, below = remainder.partition(_END_DELIMITER)
        if not end_delimiter:
            return cls(above=_escape_delimiters(text))
        return cls(*map(_strip_section, (above, links, file, below)))

    def __str__(self) -> str:
        parts = (self.above, _LINKS_DELIMITER, self.links, _FILE_DELIMITER, self.file, _END_DELIMITER, self.below)
        return "\n\n".join(filter(None, parts))


def normalize_description_part(text: str, secrets: Collection[str]) -> str:
    """Return the section `text` as it will be parsed back from GitLab, so that an unchanged section compares equal."""
    return _strip_section(_escape_delimiters(sanitize_for_gitlab(text, secrets)))


def compute_text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _escape_delimiters(text: str) -> str:
    return _DELIMITER_START_PATTERN.sub("<!-- ", text)


def _strip_section(text: str) -> str:
    return text.lstrip("\n").rstrip()
