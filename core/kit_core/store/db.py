"""The connection to Postgres. A temporary failure raises TransientError, and no error shows the password."""

import asyncio
import json
import select
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property
from typing import Any

import orjson
import psycopg
import structlog
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import event, exc, text
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from kit_core.errors import KitError, TransientError
from kit_core.settings import DatabaseSettings, PathSettings, load_settings
from kit_core.store import embedded

Connection = AsyncConnection
log = structlog.get_logger()

# Without these, a server that vanished leaves a connection hanging for a quarter of an hour.
_TIMEOUT_PARAMETERS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
# A process that froze inside a transaction must not keep its locks for ever.
_SESSION_SETUP_SQL = "SET idle_in_transaction_session_timeout = '30s'"
_RECONNECT_SECONDS = 0.5
_PING_AFTER_IDLE_SECONDS = 2
_PGBOUNCER_OPTION = "pgbouncer=true"


def get_database_url() -> str:
    """Return KIT_DATABASE_URL, or else the URL of the embedded Postgres that another `kit` process is running."""
    try:
        return load_settings(DatabaseSettings).database_url.get_secret_value()
    except KitError as error:
        if url := embedded.find_running_postgres_url(load_settings(PathSettings).data_dir):
            return url
        raise KitError(f"{error}, and no `kit up` is running with an embedded Postgres") from None


def parse_connection_parameters(url: str) -> dict[str, Any]:
    """Return psycopg's connection parameters for `url`. libpq parses it, so every option that it documents works."""
    scheme, _, rest = url.strip().partition("://")
    if scheme.partition("+")[0] not in ("postgres", "postgresql"):
        raise KitError("KIT_DATABASE_URL must start with postgresql://")
    address, _, query = rest.partition("?")
    options = query.split("&")
    # A pooler may give each transaction another server connection, which has not seen our prepared statements.
    pooler_parameters = {"prepare_threshold": None} if _PGBOUNCER_OPTION in options else {}
    try:
        url_parameters = conninfo_to_dict(
            f"postgresql://{address}?{'&'.join(option for option in options if option != _PGBOUNCER_OPTION)}"
        )
    except psycopg.ProgrammingError:
        # libpq's own message quotes the URL.
        raise KitError("KIT_DATABASE_URL is not a valid Postgres URL; percent-encode its password") from None
    return {
        "application_name": "kit",
        "client_encoding": "utf8",
        **_TIMEOUT_PARAMETERS,
        **url_parameters,
        **pooler_parameters,
    }


@contextmanager
def translate_database_errors() -> Iterator[None]:
    try:
        yield
    except exc.TimeoutError as error:
        raise TransientError("Postgres is unavailable: every connection is busy") from error
    except (exc.DBAPIError, psycopg.Error) as error:
        cause = error.orig if isinstance(error, exc.DBAPIError) else error
        if isinstance(cause, psycopg.errors.UndefinedTable | psycopg.errors.UndefinedColumn):
            raise TransientError(
                f"The database is not migrated ({cause.diag.message_primary}): run `kit migrate`"
            ) from error
        transient_types = (
            psycopg.OperationalError,
            psycopg.InterfaceError,
            psycopg.errors.IdleInTransactionSessionTimeout,
            psycopg.errors.ReadOnlySqlTransaction,  # a failover
        )
        # Class 54 says that a value is too large, which a retry does not fix.
        if isinstance(cause, transient_types) and not (cause.sqlstate or "").startswith("54"):
            first_line = str(cause).partition("\n")[0]
            raise TransientError(f"Postgres is unavailable: {first_line}") from error
        raise


def sanitize_for_postgres(value: Any) -> Any:
    """Return the JSON `value` without NULs and lone surrogates, which Postgres refuses."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode().replace("\0", "")
    if isinstance(value, Mapping):
        return {sanitize_for_postgres(key): sanitize_for_postgres(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [sanitize_for_postgres(item) for item in value]
    return value


def to_json(value: Any) -> str:
    """Serialize `value` as JSON that Postgres accepts. A batch of rows is passed as one such parameter."""
    try:
        if b"\\u0000" not in (encoded := orjson.dumps(value)):
            return encoded.decode()
    except orjson.JSONEncodeError:
        pass
    return json.dumps(
        sanitize_for_postgres(value), default=lambda other: sanitize_for_postgres(orjson.loads(orjson.dumps(other)))
    )


class Statement:
    """SQL with :named parameters, for the paths that every webhook, job and tool call takes.

    It runs on the driver, inside the caller's transaction. Going through SQLAlchemy would double its cost.
    """

    def __init__(self, source: str) -> None:
        self._source = source

    @cached_property
    def _query(self) -> bytes:
        return str(text(self._source).compile(dialect=DefaultDialect(paramstyle="pyformat"))).encode()

    async def __call__(self, conn: Connection, /, **values: Any) -> list[tuple[Any, ...]]:
        assert conn.sync_connection
        driver: psycopg.AsyncConnection | None = conn.sync_connection.connection.driver_connection
        assert driver
        try:
            cursor = await driver.execute(self._query, values)
            return await cursor.fetchall() if cursor.rownumber is not None else []
        except BaseException:
            if driver.closed:  # or the rollback would fail too, and hide this error
                await conn.invalidate()
            raise


class Database:
    def __init__(self, url: str, *, pool_size: int = 10) -> None:
        self.parameters = parse_connection_parameters(url)
        self._engine = create_async_engine(
            "postgresql+psycopg://",
            connect_args=self.parameters,
            pool_size=pool_size,
            max_overflow=0,
            pool_use_lifo=True,  # the same few connections keep their prepared statements warm
            hide_parameters=True,
            json_serializer=to_json,
            json_deserializer=orjson.loads,
            use_native_hstore=False,
        )
        event.listen(self._engine.sync_engine, "checkout", self._check_connection)
        self._has_sessions = "prepare_threshold" not in self.parameters
        if self._has_sessions:
            event.listen(self._engine.sync_engine, "connect", _start_session)

    def _check_connection(self, connection: Any, record: Any, _proxy: Any) -> None:
        """Replace a dead connection before its use, without the round trip of a ping.

        A server that closes a connection makes it readable. An unreachable server is detected by a ping.
        """
        last_used, record.info["used"] = record.info.get("used", time.monotonic()), time.monotonic()
        try:
            (poll := select.poll()).register(connection.driver_connection.fileno(), select.POLLIN)
            if poll.poll(0) or time.monotonic() - last_used > _PING_AFTER_IDLE_SECONDS:
                self._engine.dialect.do_ping(connection)
        except psycopg.Error as error:
            raise exc.InvalidatePoolError from error

    @asynccontextmanager
    async def begin(self) -> AsyncIterator[Connection]:
        """Open a transaction, which commits unless the block raises. Do not call GitLab or a model inside one."""
        with translate_database_errors():
            async with self._engine.begin() as conn:
                yield conn

    async def close(self) -> None:
        await self._engine.dispose()

    @asynccontextmanager
    async def listen(self, channel: str, is_relevant: Callable[[str], bool]) -> AsyncIterator[asyncio.Event]:
        """Yield an event that is set on each NOTIFY whose payload `is_relevant`, and after each reconnection.

        Behind PgBouncer it is never set, so whoever waits on it must also poll.
        """
        notified = asyncio.Event()
        listener_task = asyncio.create_task(self._listen(channel, is_relevant, notified))
        try:
            yield notified
        finally:
            listener_task.cancel()
            await asyncio.wait([listener_task])

    async def _listen(self, channel: str, is_relevant: Callable[[str], bool], notified: asyncio.Event) -> None:
        while self._has_sessions:
            try:
                async with await psycopg.AsyncConnection.connect(autocommit=True, **self.parameters) as conn:
                    await conn.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
                    notified.set()
                    async for notice in conn.notifies():
                        if is_relevant(notice.payload):
                            notified.set()
            except psycopg.Error as error:
                log.debug("The LISTEN connection failed", channel=channel, error=str(error))
                await asyncio.sleep(_RECONNECT_SECONDS)


def _start_session(connection: Any, _record: Any) -> None:
    connection.cursor().execute(_SESSION_SETUP_SQL)
    connection.commit()
