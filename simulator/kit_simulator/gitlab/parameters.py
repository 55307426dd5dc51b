"""Typed access to request parameters from the query, a form or JSON. An invalid value raises a 400 `Refusal`."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import build_parameter_error

_BOOLEANS = frozendict(
    {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
)
_MAX_NESTING_DEPTH = 8


def parse_nested_parameters(pairs: Iterable[tuple[str, Any]]) -> Json:
    """Parse Rails bracket syntax: `a[b]=1` is an object, `a[]=1` a list and `a[][b]=1` a list of objects."""
    values: Json = {}
    for name, value in pairs:
        root_key = name.partition("[")[0]
        keys = re.findall(r"\[([^\]]*)\]", name)
        try:
            _insert_value(values, [root_key, *keys[:_MAX_NESTING_DEPTH]], value)
        except AttributeError, TypeError:
            raise build_parameter_error(f"{root_key} is invalid") from None
    return values


def _insert_value(container: Json, keys: list[str], value: Any) -> None:
    key, *nested_keys = keys
    if not nested_keys:
        container[key] = value
    elif nested_keys[0]:
        _insert_value(container.setdefault(key, {}), nested_keys, value)
    elif len(nested_keys) == 1:
        container.setdefault(key, []).append(value)
    else:
        rows = container.setdefault(key, [])
        # A repeated key starts the next object of the list.
        if not rows or nested_keys[1] in rows[-1]:
            rows.append({})
        _insert_value(rows[-1], nested_keys[1:], value)


class Parameters:
    def __init__(self, values: Json):
        self.values = values

    def get_string(self, name: str) -> str | None:
        value = self.values.get(name)
        if isinstance(value, list | dict):
            raise build_parameter_error(f"{name} is invalid")
        return None if value is None else str(value)

    def require_string(self, name: str) -> str:
        if (value := self.get_string(name)) is None:
            raise build_parameter_error(f"{name} is missing")
        return value

    def get_choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        """Return the parameter `name`, which must be in `choices` or equal `default`. It is required if `default` is
        None.
        """
        value = self.require_string(name) if default is None else self.get_string(name) or default
        if value not in choices and value != default:
            raise build_parameter_error(f"{name} does not have a valid value")
        return value

    def get_boolean(self, name: str) -> bool | None:
        value = self.get_string(name)
        if value and value.lower() not in _BOOLEANS:
            raise build_parameter_error(f"{name} is invalid")
        return _BOOLEANS[value.lower()] if value else None

    def get_integer(self, name: str) -> int | None:
        value = self.get_string(name)
        return _parse_integer(name, value) if value else None

    def get_strings(self, name: str) -> list[str] | None:
        """Return the parameter `name` as a list, splitting strings at commas."""
        if name not in self.values:
            return None
        value = self.values[name]
        parts = value if isinstance(value, list) else [self.get_string(name) or ""]
        return [element.strip() for part in parts for element in str(part).split(",") if element.strip()]

    def get_integers(self, name: str) -> list[int] | None:
        elements = self.get_strings(name)
        return None if elements is None else [_parse_integer(name, element) for element in elements]

    def get_datetime(self, name: str) -> datetime | None:
        """Parse the parameter `name` as ISO 8601. The default time zone is UTC."""
        if not (value := self.get_string(name)):
            return None
        try:
            timestamp = datetime.fromisoformat(value)
        except ValueError:
            raise build_parameter_error(f"{name} is invalid") from None
        return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)

    def get_object(self, name: str) -> Json | None:
        value = self.values.get(name)
        if value is not None and not isinstance(value, dict):
            raise build_parameter_error(f"{name} is invalid")
        return value

    def require_objects(self, name: str) -> list[Parameters]:
        rows = self.values.get(name)
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise build_parameter_error(f"{name} is {'missing' if rows is None else 'invalid'}")
        return [Parameters(row) for row in rows]

    def require_any(self, *names: str) -> None:
        if not self.values.keys() & names:
            raise build_parameter_error(f"{', '.join(names)} are missing, at least one parameter must be provided")


def _parse_integer(name: str, text: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise build_parameter_error(f"{name} is invalid")
    return int(text)
