"""The worker's metrics port."""

import socket

import httpx

from tests.support.job_queue import build_job_request, enqueue_jobs, get_time_after, wait_until_async
from tests.support.worker import BlockingHandler, run_worker


async def test_metrics_port_reports_health_and_claimable_jobs(db):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    handler = BlockingHandler()
    await enqueue_jobs(
        db,
        build_job_request("!1"),
        build_job_request("!1", "tester"),
        build_job_request("!2"),
        build_job_request("!3", delay_seconds=60),
        now=get_time_after(-30),
    )
    async with (
        run_worker(db, handler, concurrency=1, metrics_port=port, metrics_host="127.0.0.1"),
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        await wait_until_async(lambda: handler.started)
        assert (await client.get("/healthz")).status_code == 200
        lines = (await client.get("/metrics")).text.splitlines()
    assert 'kit_jobs{state="waiting"} 3.0' in lines
    assert "kit_jobs_claimable 1.0" in lines
    assert "kit_queue_age_seconds 30.0" in lines
    assert "kit_database_up 1.0" in lines
