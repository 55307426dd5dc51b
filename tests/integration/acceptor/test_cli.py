"""The operator's commands: `kit acceptor`, `kit migrate` and `kit project`."""

import asyncio
import itertools
import json
import os
import socket
import subprocess
import sys

import httpx
import pytest
from typer.testing import CliRunner

from kit_console.cli.main import build_cli_app
from kit_core.domain.gitlab import Project
from kit_core.store import projects
from tests.support.job_queue import (
    NOW,
    build_job_request,
    claim_jobs,
    enqueue_jobs,
    fetch_rows,
    run_in_transaction,
    wait_until_async,
)
from tests.support.webhooks import ACCEPTOR_SECRET, build_note_payload


@pytest.fixture
def run_kit_command(database_url):
    def invoke_cli(*arguments, url=database_url):
        return CliRunner().invoke(build_cli_app(), arguments, env={"KIT_DATABASE_URL": url})

    return lambda *arguments, **options: asyncio.to_thread(invoke_cli, *arguments, **options)


async def test_sigterm_under_load_loses_no_acknowledged_webhook(db, database_url, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        metrics_port = listener.getsockname()[1]
    env = {
        "KIT_DATABASE_URL": database_url,
        "KIT_WEBHOOK_SECRET": ACCEPTOR_SECRET,
        "KIT_METRICS_PORT": str(metrics_port),
    }
    log_path = tmp_path / "log"
    with log_path.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "kit_console", "acceptor", "--port", "0"),
            env={**os.environ, **env, "KIT_METRICS_HOST": "127.0.0.1"},
            stderr=output,
        )
    iids, acknowledged_lanes = itertools.count(1), set()

    async def send_webhooks(client, url):
        with pytest.raises(httpx.TransportError):
            for iid in iids:
                response = await client.post(f"{url}/webhook", json=build_note_payload(iid=iid))
                assert response.json()["outcome"] == "queued"
                acknowledged_lanes.add(f"!{iid}")

    try:
        url = json.loads((await wait_until_async(log_path.read_text)).splitlines()[0])["url"]
        async with httpx.AsyncClient(
            headers={"X-Gitlab-Token": ACCEPTOR_SECRET}, timeout=60, trust_env=False
        ) as client:
            senders = asyncio.gather(*(send_webhooks(client, url) for _ in range(8)))
            await wait_until_async(lambda: len(acknowledged_lanes) > 40)
            assert (
                'kit_deliveries_total{outcome="queued"}'
                in (await client.get(f"http://127.0.0.1:{metrics_port}/metrics")).text
            )
            assert (await client.get(f"{url}/metrics")).status_code == 404
            process.terminate()
            await senders
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
    assert {job.lane for job in await fetch_rows(db)} == acknowledged_lanes
    assert json.loads(log_path.read_text().splitlines()[-1])["delivery"].startswith("sha256:")


def test_missing_database_url_prints_one_line_and_exits_2(tmp_path):
    env = {**os.environ, "KIT_DATABASE_URL": "", "KIT_DATA_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-m", "kit_console", "migrate"], env=env, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "KIT_DATABASE_URL is not set" in result.stderr


async def test_empty_database_requires_migrate_which_is_idempotent(run_kit_command, create_database):
    with create_database(migrated=False) as url:
        assert "run `kit migrate`" in str((await run_kit_command("project", "list", url=url)).exception)
        assert "was migrated" in (await run_kit_command("migrate", url=url)).output
        assert "up to date" in (await run_kit_command("migrate", url=url)).output
        assert "No project is connected" in (await run_kit_command("project", "list", url=url)).output


async def test_projects_are_paused_resumed_and_activated_by_path_id_or_url(db, run_kit_command):
    for project_id, path in enumerate(["demo/shop", "demo/blog"], 1):
        await run_in_transaction(
            db, projects.upsert_project, Project(project_id, path, f"https://gitlab.example.com/{path}", "main"), NOW
        )
    await enqueue_jobs(db, build_job_request())

    async def list_flagged_projects(flag):
        project_rows = json.loads((await run_kit_command("project", "list", "--json")).output)["projects"]
        return [(project["path"], project["jobs"]["waiting"]) for project in project_rows if project[flag]]

    assert "paused" in (await run_kit_command("project", "pause", "Demo/Shop")).output
    assert await list_flagged_projects("paused") == [("demo/shop", 1)]
    assert await claim_jobs(db) == []
    await run_kit_command("project", "resume", "1")
    assert len(await claim_jobs(db)) == 1
    await run_kit_command("project", "activate", "demo/shop")
    await run_kit_command("project", "activate", "https://gitlab.example.com/demo/blog/")
    assert await list_flagged_projects("active") == [("demo/blog", 0)]
    await run_kit_command("project", "activate", "--none")
    assert await list_flagged_projects("active") == []
    assert "No connected project is called 'nope'" in str((await run_kit_command("project", "pause", "nope")).exception)
