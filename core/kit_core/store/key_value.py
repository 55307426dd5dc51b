"""Typed values that outlive jobs, stored by project and name. `kit_core.store.keys` defines the keys."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from pydantic import TypeAdapter
from sqlalchemy import select, text

from kit_core.store.db import Connection, to_json
from kit_core.store.schema import key_values

INSTALLATION_SCOPE = 0  # the project id of the installation's own values

_SELECT = text("SELECT value FROM key_values WHERE project_id = :project_id AND name = :name")
_DELETE = text("DELETE FROM key_values WHERE project_id = :project_id AND name = :name")
_INSERT = "INSERT INTO key_values (project_id, name, value) VALUES (:project_id, :name, CAST(:value AS jsonb))"
_INSERT_IF_ABSENT = text(f"{_INSERT} ON CONFLICT DO NOTHING")
_UPSERT = text(f"{_INSERT} ON CONFLICT (project_id, name) DO UPDATE SET value = excluded.value")


@cache
def get_type_adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(value_type)


@dataclass(frozen=True, slots=True)
class Key[ValueT]:
    """The `name` and the type of a stored JSON value."""

    name: str
    value_type: type[ValueT]

    def add_suffix(self, suffix: object) -> Key[ValueT]:
        """Return the key of one member of a family, such as one lane's grant."""
        return Key(f"{self.name}{suffix}", self.value_type)

    def parse_value(self, data: Any) -> ValueT:
        return cast(ValueT, get_type_adapter(self.value_type).validate_python(data))  # type: ignore[arg-type]

    def serialize_value(self, value: ValueT) -> Any:
        return get_type_adapter(self.value_type).dump_python(value, mode="json")  # type: ignore[arg-type]


async def get_value[ValueT](conn: Connection, project_id: int, key: Key[ValueT]) -> ValueT | None:
    data = await conn.scalar(_SELECT, {"project_id": project_id, "name": key.name})
    return None if data is None else key.parse_value(data)


async def put_value[ValueT](
    conn: Connection, project_id: int, key: Key[ValueT], value: ValueT, *, should_overwrite: bool = True
) -> None:
    parameters = {"project_id": project_id, "name": key.name, "value": to_json(key.serialize_value(value))}
    await conn.execute(_UPSERT if should_overwrite else _INSERT_IF_ABSENT, parameters)


async def delete_value(conn: Connection, project_id: int, key: Key[Any]) -> None:
    await conn.execute(_DELETE, {"project_id": project_id, "name": key.name})


async def list_family_values[ValueT](
    conn: Connection, project_ids: Collection[int], family: Key[ValueT]
) -> dict[tuple[int, str], ValueT]:
    """Return the values of `family` in `project_ids`, by project id and suffix."""
    if not project_ids:
        return {}
    columns = key_values.c
    query = select(key_values).where(columns.project_id.in_(project_ids), columns.name.startswith(family.name))
    return {
        (row.project_id, row.name.removeprefix(family.name)): family.parse_value(row.value)
        for row in await conn.execute(query)
    }
