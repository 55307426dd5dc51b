"""Parses the @-mentions of a note as GitLab does, except that mentions in block quotes are ignored."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import get_close_matches

from markdown_it import MarkdownIt

from kit_core.domain.gitlab import User

MAX_PARSED_LENGTH = 100_000  # parsing Markdown is slow, and it delays the response to a webhook
_MAX_SPELL_CHECKED_NAME_COUNT = 5
_MIN_ROLE_SIMILARITY = 0.7
_ROLE_PREFIX = "kit-"

_BOT_USERNAME = re.compile(r"(?:project|group)_\d+_bot(?:\d+|_\w+)?|service_account_.+|kit-.+", re.IGNORECASE)
_PATH_SEGMENT = r"\w(?:[\w.-]*[\w-])?"
_MENTION = re.compile(rf"(?<!\w)@({_PATH_SEGMENT}(?:/{_PATH_SEGMENT})*)", re.ASCII)
# Text without indentation or Markdown syntax that could hide a mention. It needs no parsing.
_PLAIN_TEXT = re.compile(r"(?![ \t])(?:(?!\n[ \t])[^`~>\[<\\&_])*")
_MULTILINE_QUOTE = re.compile(r"^>>>[ \t]*\n.*?^>>>[ \t]*$", re.MULTILINE | re.DOTALL)

_parser = MarkdownIt("commonmark")


@dataclass(frozen=True, slots=True)
class Mentions:
    roles: tuple[str, ...] = ()
    command: str | None = None  # the rest of the line after the first `@kit`
    misspelled_roles: tuple[tuple[str, str], ...] = ()  # pairs of the mentioned name and the closest role
    has_user_mention: bool = False


def has_bot_name(user: User) -> bool:
    """Return whether the username of `user` is that of an access token, a service account or a role."""
    return bool(_BOT_USERNAME.fullmatch(user.username))


def parse_mentions(body: str, roles: Collection[str]) -> Mentions:
    """Return the roles, misspelled roles and `@kit` command in the note `body`, and whether it mentions a user.

    A `@kit-NAME` that resembles none of `roles` counts as a user.
    """
    if "@" not in body:
        return Mentions()
    # These dictionaries serve as ordered sets.
    mentioned_roles: dict[str, None] = {}
    unknown_roles: dict[str, None] = {}
    command = None
    has_user_mention = False
    for text in _iter_mentionable_text(body[:MAX_PARSED_LENGTH].replace("\r", "")):
        for match in _MENTION.finditer(text):
            username = match[1].lower()
            if username == "kit":
                if command is None:
                    command = text[match.end() :].strip(" \t:,")
            elif username.startswith(_ROLE_PREFIX):
                role = username.removeprefix(_ROLE_PREFIX)
                (mentioned_roles if role in roles else unknown_roles)[role] = None
            elif not _BOT_USERNAME.fullmatch(username):
                has_user_mention = True
    misspelled_roles = tuple(
        (_ROLE_PREFIX + name, closest_role)
        for name in list(unknown_roles)[:_MAX_SPELL_CHECKED_NAME_COUNT]
        for closest_role in get_close_matches(name, roles, n=1, cutoff=_MIN_ROLE_SIMILARITY)
    )
    has_user_mention = has_user_mention or len(unknown_roles) > len(misspelled_roles)
    return Mentions(tuple(mentioned_roles), command, misspelled_roles, has_user_mention)


def _iter_mentionable_text(body: str) -> Iterator[str]:
    """Yield the text runs of `body` that are outside code, links and block quotes. No run spans two lines."""
    if _PLAIN_TEXT.fullmatch(body):
        yield from body.split("\n")
        return
    quote_depth = link_depth = 0
    for block in _parser.parse(_MULTILINE_QUOTE.sub("", body)):
        if block.tag == "blockquote":
            quote_depth += block.nesting
        if quote_depth:
            continue
        for token in block.children or ():
            if token.tag == "a":
                link_depth += token.nesting
            if token.type == "text" and not link_depth:
                yield token.content
