"""The connected projects, each with the configuration that was last read from its default branch."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Row, exists, func, select, true
from sqlalchemy.dialects.postgresql import insert

from kit_core.domain.config import Config
from kit_core.domain.gitlab import Project
from kit_core.policy.pauses import PauseScope, list_project_pause_scopes
from kit_core.policy.routing import RoutingConfig
from kit_core.store import lanes
from kit_core.store.db import Connection, Statement, sanitize_for_postgres, to_json
from kit_core.store.key_value import INSTALLATION_SCOPE
from kit_core.store.keys import INSTALLATION_PAUSED_KEY, OWN_ACCOUNT_IDS_KEY
from kit_core.store.schema import key_values, projects

INSTALLATION_PAUSED = exists().where(
    key_values.c.project_id == INSTALLATION_SCOPE, key_values.c.name == INSTALLATION_PAUSED_KEY.name
)
_DEFAULT_CONFIG = Config()
_SELECT_ROUTING_CONFIGS = Statement(f"""
    SELECT CAST(requested AS bigint) AS id, project.*,
        (
            SELECT value FROM key_values
            WHERE project_id = {INSTALLATION_SCOPE} AND name = '{OWN_ACCOUNT_IDS_KEY.name}'
        ) AS own_ids
    FROM jsonb_array_elements_text(CAST(:ids AS jsonb)) AS requested LEFT JOIN LATERAL (
        SELECT roles, kinds_only, config, default_branch FROM projects WHERE id = CAST(requested AS bigint) LIMIT 1
    ) project ON true
""")


@dataclass(frozen=True, slots=True)
class ProjectRow:
    id: int
    path: str
    web_url: str
    default_branch: str | None
    connected_at: datetime
    kinds_only: bool
    config: Config
    roles: frozenset[str]
    config_sha: str | None
    config_error: str | None
    pause_scopes: tuple[PauseScope, ...]
    active: bool

    @property
    def paused(self) -> bool:
        """True if the project or the installation is paused."""
        return bool(self.pause_scopes)


def _parse_config(stored: dict[str, Any] | None) -> Config:
    return Config.model_validate(stored) if stored else _DEFAULT_CONFIG


def _build_project_row(row: Row[Any]) -> ProjectRow:
    values: dict[str, Any] = row._asdict() | {"config": _parse_config(row.config), "roles": frozenset(row.roles)}
    pause_scopes = list_project_pause_scopes(values.pop("paused"), values.pop("installation_paused"))
    return ProjectRow(**values, pause_scopes=pause_scopes)


async def _list_rows(conn: Connection, condition: ColumnElement[bool]) -> list[ProjectRow]:
    query = select(projects, INSTALLATION_PAUSED.label("installation_paused")).where(condition)
    return [
        _build_project_row(row) for row in await conn.execute(query.order_by(projects.c.path, projects.c.id.desc()))
    ]


async def get_project_row(conn: Connection, project_id: int) -> ProjectRow | None:
    return next(iter(await _list_rows(conn, projects.c.id == project_id)), None)


async def find_project_row(conn: Connection, path: str) -> ProjectRow | None:
    """Return the newest project with `path`. GitLab's paths ignore case, and a deleted project's can be reused."""
    return next(
        iter(await _list_rows(conn, func.lower(projects.c.path) == func.lower(sanitize_for_postgres(path)))), None
    )


async def list_project_rows(conn: Connection) -> list[ProjectRow]:
    return await _list_rows(conn, true())


async def upsert_project(
    conn: Connection, project: Project, now: datetime, *, kinds_only: bool | None = None
) -> ProjectRow:
    """Insert `project`, or update its metadata. The time of its first connection is kept."""
    values: dict[str, Any] = {"path": project.path, "web_url": project.web_url}
    values["default_branch"] = project.default_branch
    if kinds_only is not None:
        values["kinds_only"] = kinds_only
    statement = insert(projects).values(id=project.id, connected_at=now, **values)
    await conn.execute(statement.on_conflict_do_update(index_elements=["id"], set_=values))
    [row] = await _list_rows(conn, projects.c.id == project.id)
    return row


async def insert_webhook_project(conn: Connection, project_id: int, path: str, connected_at: datetime) -> None:
    """Insert a project that is known only from a webhook."""
    statement = insert(projects).values(id=project_id, path=sanitize_for_postgres(path), connected_at=connected_at)
    await conn.execute(statement.on_conflict_do_nothing())


async def update_project(conn: Connection, project_id: int, **columns: Any) -> None:
    if isinstance(config := columns.get("config"), Config):
        columns["config"] = config.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if "roles" in columns:
        columns["roles"] = sorted(columns["roles"])
    await conn.execute(projects.update().where(projects.c.id == project_id).values(sanitize_for_postgres(columns)))
    if columns.keys() & {"paused", "active", "config"}:
        await lanes.notify_workers(conn)


async def set_active_project(conn: Connection, project_id: int | None) -> None:
    """Make `project_id` the only active project. With None, no project is active."""
    # The claim's lock, so that two activations at once do not leave two active projects.
    await lanes.acquire_locks(conn, [lanes.CLAIM_LOCK])
    is_selected = projects.c.id.is_not_distinct_from(project_id)
    await conn.execute(projects.update().where(projects.c.active != is_selected).values(active=is_selected))
    await lanes.notify_workers(conn)


async def get_routing_configs(
    conn: Connection, project_ids: Collection[int]
) -> tuple[dict[int, RoutingConfig], set[int]]:
    """Return the routing configuration of each of `project_ids`, and the ids that have no row and get the defaults."""
    rows = await _SELECT_ROUTING_CONFIGS(conn, ids=to_json(list(project_ids)))
    routing_configs = {
        project_id: RoutingConfig(
            roles=frozenset(roles or ()),
            kinds_only=bool(kinds_only),
            own_account_ids=frozenset(own_ids or ()),
            config=_parse_config(config),
            default_branch=default_branch,
        )
        for project_id, roles, kinds_only, config, default_branch, own_ids in rows
    }
    return routing_configs, {project_id for project_id, roles, *_ in rows if roles is None}


async def get_routing_config(conn: Connection, project_id: int) -> RoutingConfig:
    routing_configs, _ = await get_routing_configs(conn, [project_id])
    return routing_configs[project_id]
