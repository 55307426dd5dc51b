"""Parses the text of an `@kit` command."""

import re
from collections.abc import Mapping

from kit_core.domain.jobs import JobControlAction

ACTIONS_BY_COMMAND: Mapping[str, JobControlAction] = frozendict(
    stop="cancel", pause="pause", resume="resume", retry="retry"
)
_COMMAND_NAMES = frozenset({*ACTIONS_BY_COMMAND, "status", "why", "grant", "help"})
_MAX_ARGUMENT_WORD_COUNT = 2  # as in "job 41" or "5M tokens"
_ALIASES = frozendict({"cancel": "stop", "continue": "resume", "unpause": "resume", "": "help"})


def parse_command(line: str) -> tuple[str, str]:
    """Return the command's name in lower case, and its argument. `line` is the text after `@kit`."""
    name, argument = [*re.sub(r"^please\b[\s,]*", "", line, flags=re.IGNORECASE).split(None, 1), "", ""][:2]
    name = name.lower().strip(".,;:!?/")
    return _ALIASES.get(name, name), argument


def is_bare_command(body: str) -> bool:
    """Return whether the note `body` is a known command and nothing else, so that it says nothing to an agent."""
    mention, line = [*body.split(None, 1), "", ""][:2]
    name, argument = parse_command(line)
    return mention.lower() == "@kit" and name in _COMMAND_NAMES and len(argument.split()) <= _MAX_ARGUMENT_WORD_COUNT


def parse_job_id(argument: str) -> int | None:
    """Return the id in an `argument` such as "41" or "job 41", else None."""
    match = re.fullmatch(r"(?:job\s+)?([0-9]{1,18})[.!]?", argument.strip(), re.IGNORECASE)
    return int(match[1]) if match else None
