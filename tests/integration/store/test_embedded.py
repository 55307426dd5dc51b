"""The embedded Postgres server, and the validation of database URLs."""

import os
import subprocess
import sys

import psycopg
import pytest

from kit_core.errors import KitError
from kit_core.store import embedded
from kit_core.store.db import Database, get_database_url
from tests.support.job_queue import wait_until_async

SERVER_SCRIPT = """
import sys
from kit_core.store.embedded import run_embedded_postgres
with run_embedded_postgres(sys.argv[1], is_durable=False) as url:
    print(url, flush=True)
    input()
"""


def start_server_process(data_directory):
    command = [sys.executable, "-c", SERVER_SCRIPT, data_directory]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_server_under_long_path_with_special_characters_is_private_and_exclusive(tmp_path, monkeypatch):
    home = tmp_path / "home"
    data_directory = home / ("a long, 'odd' name é " * 8)
    home.mkdir(mode=0o700)
    data_directory.mkdir(mode=0o700)
    monkeypatch.setenv("KIT_DATA_DIR", str(data_directory))
    monkeypatch.delenv("KIT_DATABASE_URL", raising=False)
    monkeypatch.setattr(embedded, "_LOCK_SECONDS", 0.1)
    with (
        embedded.run_embedded_postgres(data_directory, is_durable=False) as url,
        psycopg.connect(get_database_url()) as conn,
    ):
        assert get_database_url() == url
        assert conn.execute("SHOW listen_addresses").fetchone() == ("",)
        assert {os.stat(directory).st_mode & 0o777 for directory in (home, data_directory, conn.info.host)} == {0o700}
        with (
            pytest.raises(KitError, match="Another process is running"),
            embedded.run_embedded_postgres(data_directory),
        ):
            pass
    with pytest.raises(KitError, match="KIT_DATABASE_URL is not set"):
        get_database_url()


async def test_server_stops_and_keeps_data_when_parent_process_is_killed(tmp_path):
    with start_server_process(tmp_path) as parent_process:
        url = parent_process.stdout.readline().strip()
        with psycopg.connect(url) as conn:
            conn.execute("CREATE TABLE persisted AS SELECT 1")
        parent_process.kill()
    await wait_until_async(lambda: embedded.find_running_postgres_url(tmp_path) is None)
    with embedded.run_embedded_postgres(tmp_path, is_durable=False), psycopg.connect(url) as conn:
        assert conn.execute("TABLE persisted").fetchall() == [(1,)]


@pytest.mark.parametrize("url", ["mysql://kit:hunter22@db/kit", "postgresql://kit:hunter22%zz@db/kit", "hunter22"])
def test_invalid_url_error_names_setting_and_omits_password(url):
    with pytest.raises(KitError, match="KIT_DATABASE_URL") as raised:
        Database(url)
    assert "hunter22" not in str(raised.value)
