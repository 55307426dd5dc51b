import itertools
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest

import kit_migrations
from tests.fault_injection.harness import DEFAULT_CONFIG, FaultHarness
from tests.fault_injection.processes import RestartablePostgres

_DEFAULT_SETTINGS = frozendict(KIT_BACKOFF_SECONDS=0.2, KIT_POLL_SECONDS=0.25)
_database_numbers = itertools.count()


@pytest.fixture(scope="session")
def restartable_postgres():
    """A server that no other suite uses, since these tests restart it."""
    with tempfile.TemporaryDirectory(prefix="kit-faults-") as directory:
        server = RestartablePostgres(Path(directory))
        server.start()
        yield server
        server.stop()


@pytest.fixture
def database_url(restartable_postgres):
    name = f"faults_{next(_database_numbers)}"
    with psycopg.connect(restartable_postgres.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    url = restartable_postgres.url.replace("/postgres?", f"/{name}?", 1)
    kit_migrations.upgrade_database(url)
    return url


@pytest.fixture
def create_fault_harness(create_system, restartable_postgres, tmp_path):
    """Return a factory of harnesses, which write their logs to `tmp_path`.

    `disabled_safeguard` is a key of `entrypoint.SAFEGUARD_PATCHES`. Its default is the environment variable WITHOUT.
    """
    with ExitStack() as stack:

        def create_harness(config=DEFAULT_CONFIG, *, disabled_safeguard=None, **settings):
            files = {"README.md": "A project.\n", ".slopkit/config.ts": f"export default {{ {config} }}\n"}
            system = create_system(files, start=False, **_DEFAULT_SETTINGS | settings)
            disabled_safeguard = disabled_safeguard or os.environ.get("WITHOUT")
            harness = FaultHarness(system, restartable_postgres, tmp_path, disabled_safeguard)
            stack.callback(harness.write_timeline)
            stack.callback(harness.processes.close)
            return harness

        yield create_harness
