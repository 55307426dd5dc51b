"""Connections through PgBouncer in transaction pooling mode."""

import os
import shutil
import socket
import subprocess

import psycopg
import pytest

import kit_migrations
from kit_core.store.db import Database, parse_connection_parameters
from tests.support.job_queue import build_job_request, enqueue_jobs, fetch_rows, wait_until_async
from tests.support.worker import run_worker


def test_pgbouncer_option_disables_prepared_statements_and_keeps_other_options():
    parameters = parse_connection_parameters("postgresql+psycopg://kit@db/kit?pgbouncer=true&sslmode=require")
    assert parameters["prepare_threshold"] is None
    assert parameters["sslmode"] == "require"
    assert parameters["dbname"] == "kit"


@pytest.mark.skipif(not shutil.which("pgbouncer"), reason="needs pgbouncer")
async def test_migrations_and_workers_run_through_transaction_pooling(create_database, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"postgresql://postgres@127.0.0.1:{port}/kit?pgbouncer=true"

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    async def are_all_jobs_done():
        return {job.state for job in await fetch_rows(db)} == {"done"}

    with create_database(migrated=False) as direct_url:
        server = psycopg.conninfo.conninfo_to_dict(direct_url)
        (config := tmp_path / "pgbouncer.ini").write_text(
            f"[databases]\nkit = host={server['host']} port=5432 dbname={server['dbname']} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\n"
        )
        non_root_prefix = ["unshare", "--user", "--map-user=65534"] if os.geteuid() == 0 else []
        with subprocess.Popen([*non_root_prefix, "pgbouncer", config]) as pooler:  # noqa: ASYNC220
            try:
                await wait_until_async(is_listening)
                kit_migrations.upgrade_database(url)
                db = Database(url)
                async with run_worker(db), run_worker(db):
                    for number in range(40):
                        await enqueue_jobs(db, build_job_request(f"!{number % 5}", flow=f"flow-{number}"))
                    await wait_until_async(are_all_jobs_done)
                assert [job.attempt for job in await fetch_rows(db)] == [1] * 40
                await db.close()
            finally:
                pooler.kill()
