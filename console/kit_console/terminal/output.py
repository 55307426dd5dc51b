"""Prints to standard output. Control characters are escaped, so untrusted text cannot control the terminal."""

import json
from dataclasses import asdict, is_dataclass
from datetime import datetime

from rich.console import Console
from rich.text import Text

_CONTROL_PICTURES_START = 0x2400
_REPLACEMENT_CHARACTER = 0xFFFD
_DELETE_AND_C1_CONTROLS = range(0x7F, 0xA0)
_BIDIRECTIONAL_CONTROLS = (*range(0x202A, 0x202F), *range(0x2066, 0x206A))
# Each character is replaced by exactly one, so the offsets of Rich's style spans stay valid.
_ESCAPE_TABLE = frozendict(
    {code: _CONTROL_PICTURES_START + code for code in range(0x20) if chr(code) not in "\t\n"}
    | dict.fromkeys((*_DELETE_AND_C1_CONTROLS, *_BIDIRECTIONAL_CONTROLS), _REPLACEMENT_CHARACTER)
)
_MAX_COMPLETION_TEXT_LENGTH = 80


def escape_control_characters(text: str) -> str:
    """Replace each control character of `text`, except tab and newline, with a printable character."""
    return text.replace("\r\n", "\n").translate(_ESCAPE_TABLE)


def sanitize_completion_text(text: str) -> str:
    """Reduce `text` to letters, digits and single spaces, which are safe in a shell completion."""
    characters = (character if character.isalnum() else " " for character in text[:_MAX_COMPLETION_TEXT_LENGTH])
    return " ".join("".join(characters).split())


def print_lines(*lines: str | Text) -> None:
    """Print `lines` with control characters escaped. Lines are not wrapped, so a command in one can be copied."""
    text = Text("\n").join(Text(escape_control_characters(line)) if isinstance(line, str) else line for line in lines)
    text.plain = text.plain.translate(_ESCAPE_TABLE)
    Console(highlight=False, soft_wrap=True).print(text)


def format_json_line(value: object) -> str:
    """Serialize `value` as one line of ASCII JSON."""
    return json.dumps(value, default=_to_json_value)


def _to_json_value(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    # Not `isinstance`, because shell completion imports this module and pydantic is slow to import.
    if dump_model := getattr(value, "model_dump", None):
        return dump_model(mode="json")
    return str(value)
