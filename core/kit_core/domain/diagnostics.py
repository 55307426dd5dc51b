"""The diagnostic type for errors in a project's files, and helpers that format its messages."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

_MAX_QUOTED_LENGTH = 100
_MAX_COMPARED_NAME_COUNT = 500
_MAX_LISTED_NAME_COUNT = 30


@dataclass(frozen=True, slots=True, order=True)
class Diagnostic:
    """An error message with the path and the 1-based line that it refers to."""

    path: str
    line: int
    message: str

    def __str__(self) -> str:
        # A path or a quoted value may contain terminal escapes, or line breaks that would forge a second diagnostic.
        text = f"{self.path}:{self.line}: {self.message}"
        return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def quote_value(value: object) -> str:
    """Return `value` as text in double quotes, truncated if it is long."""
    text = str(value)
    return f'"{text}"' if len(text) <= _MAX_QUOTED_LENGTH else f'"{text[:_MAX_QUOTED_LENGTH]}…"'


def format_unknown_name(category: str, name: str, known_names: Iterable[str]) -> str:
    """Return the message that `name` is an unknown `category`, such as "flow".

    The message suggests the closest of `known_names`. If none is close and they are few, it lists them all.
    """
    names_by_key = {known.casefold(): known for known in islice(known_names, _MAX_COMPARED_NAME_COUNT)}
    message = f"unknown {category} {quote_value(name)}"
    key = name[:_MAX_QUOTED_LENGTH].casefold()
    if close_keys := difflib.get_close_matches(key, names_by_key):
        # Prefer an anagram, because transposed letters are the likeliest typo.
        best_key = next((candidate for candidate in close_keys if sorted(candidate) == sorted(key)), close_keys[0])
        return f"{message}; did you mean {quote_value(names_by_key[best_key])}?"
    if 0 < len(names_by_key) <= _MAX_LISTED_NAME_COUNT:
        return f"{message}; use one of {', '.join(sorted(names_by_key.values()))}"
    return message
