"""Measures the webhooks stored and routed per second, with 6 KB payloads over 64 connections.

Each webhook is a mention on a different merge request, the most expensive case: it writes a job, a cause, a lane head
and an event. Both servers are one uvicorn process, and respond after their commit.
"""

import asyncio
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from functools import partial

import uvloop

import kit_migrations
from benchmarks import harness

CONNECTION_COUNT = 64
WARM_UP_COUNT = 1000
WEBHOOK_COUNT = 8000
PAYLOAD_BYTES = 6000
PROJECT_COUNT = 20
SECRET = "the-benchmark-secret"
WORDS = ("the", "cart", "applies", "a", "discount", "before", "tax", "and", "rounds", "once", "each", "total")


def build_http_request(iid: int) -> bytes:
    rng, project_id = random.Random(iid), iid % PROJECT_COUNT + 1
    payload = {
        "object_kind": "note",
        "user": {"id": 2, "username": "maintainer"},
        "project": {"id": project_id, "path_with_namespace": f"demo/shop-{project_id}", "default_branch": "main"},
        "object_attributes": {"id": iid, "note": "@kit-developer please fix this", "noteable_type": "MergeRequest"},
        "merge_request": {
            "iid": iid,
            "state": "opened",
            "labels": [{"title": "kit::task"}, {"title": "status::review"}],
            # GitLab's payloads are mostly short fields, which cost more to parse than one long text.
            **{f"field_{index}": f"https://gitlab.example.com/{rng.getrandbits(32)}" for index in range(80)},
        },
    }
    padding_length = PAYLOAD_BYTES - len(json.dumps(payload))
    payload["merge_request"]["description"] = " ".join(rng.choices(WORDS, k=padding_length))[:padding_length]
    body = json.dumps(payload).encode()
    return (
        f"POST /webhook HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nX-Gitlab-Token: {SECRET}\r\n"
        f"X-Gitlab-Event: Note Hook\r\nIdempotency-Key: {uuid.uuid4()}\r\nContent-Length: {len(body)}\r\n\r\n"
    ).encode() + body


async def send_requests(port: int, requests: list[bytes]) -> list[float]:
    """Send `requests` and return their latencies in seconds. An HTTP client would use more CPU than the servers."""
    latencies: list[float] = []

    async def run_connection(pending: Iterator[bytes]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in pending:
            start_time = time.perf_counter()
            writer.write(request)
            length_match = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            assert length_match and b'"queued"' in await reader.readexactly(int(length_match[1]))
            latencies.append(time.perf_counter() - start_time)
        writer.close()

    pending = iter(requests)
    await asyncio.gather(*(run_connection(pending) for _ in range(CONNECTION_COUNT)))
    return latencies


def measure_server(
    postgres: harness.PostgresServer, requests: list[bytes], command: list[str], table: str
) -> harness.Sample:
    port = harness.find_free_port()
    with postgres.create_database() as url, tempfile.TemporaryFile() as log_file:
        if table == "jobs":
            kit_migrations.upgrade_database(url)
        env = {**os.environ, "KIT_DATABASE_URL": url, "KIT_WEBHOOK_SECRET": SECRET}
        with subprocess.Popen(
            [sys.executable, "-m", *command, "--port", str(port)], env=env, stderr=log_file
        ) as server:
            try:
                harness.wait_until(lambda: server.poll() is not None or is_listening(port))
                uvloop.run(send_requests(port, requests[:WARM_UP_COUNT]))
                with harness.measure_time(server.pid, postgres.pid) as timing:
                    latencies = uvloop.run(send_requests(port, requests[WARM_UP_COUNT:]))
            finally:
                server.terminate()
        assert harness.query_count(url, f"SELECT count(*) FROM {table}") == len(requests)
    return {
        "Webhooks/s": WEBHOOK_COUNT / timing.seconds,
        "p99 ms": 1000 * harness.compute_percentile(latencies, 99),
        "CPU ms per operation": 1000 * timing.cpu_seconds / WEBHOOK_COUNT,
    }


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main(round_count: int = 7) -> None:
    requests = [build_http_request(index + 1) for index in range(WARM_UP_COUNT + WEBHOOK_COUNT)]
    with harness.run_postgres() as postgres:
        contenders = {
            "Kit Agency": partial(measure_server, postgres, requests, ["kit_console", "acceptor"], "jobs"),
            "FastAPI with pgqueuer": partial(
                measure_server, postgres, requests, ["benchmarks.ingest_peer"], "pgqueuer"
            ),
        }
        results = harness.run_interleaved(contenders, round_count)
    print(harness.format_table("Ingest", results))
    print(harness.format_comparison(results, "Webhooks/s", goal=2, is_higher_better=True))
    print(harness.format_comparison(results, "p99 ms", goal=1, is_higher_better=False))
