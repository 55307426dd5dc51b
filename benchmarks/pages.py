"""Measures the web console's pages with 100 jobs, and with 100,000 jobs and a transcript of 10,000 entries.

Both databases have the same open jobs. The larger also has a year of finished jobs, ten per merge request, each with
an event and three model requests. The goal is that no page takes twice as long.
"""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import psycopg

import kit_migrations
from benchmarks import harness

SIZES = {"100 jobs": (100, 100), "100,000 jobs": (100_000, 10_000)}
REQUEST_COUNT = 15
FLOW_JSON = json.dumps({"stages": [{"name": "build", "action": "agent"}]})
POPULATE_SQL = """
INSERT INTO projects (id, path, connected_at) SELECT n, 'group/project-' || n, now() FROM generate_series(1, 2) n;
INSERT INTO merge_requests (project_id, iid, title, web_url, state, kind, status, cycles, updated_at)
SELECT 1 + n % 2, n, 'Task ' || n, '', CASE WHEN n > {job_count} / 10 - 4 THEN 'opened' ELSE 'merged' END,
    'task', 'review', 2, now() - ({job_count} / 10 - n) * interval '50 minutes'
FROM generate_series(1, {job_count} / 10) n;
INSERT INTO jobs (project_id, kind, lane, role, flow, state, attempt, definition, created_at, started_at, finished_at)
SELECT 1 + iid % 2, 'turn', '!' || iid, 'developer', 'develop', 'done', 1, '{flow}', at, at, at
FROM generate_series(1, {job_count}) n,
    LATERAL (SELECT (n + 9) / 10 AS iid, now() - ({job_count} - n) * interval '5 minutes' AS at) x
ORDER BY n;
UPDATE jobs SET state = 'waiting', finished_at = NULL WHERE id > {job_count} - 5;
UPDATE jobs SET state = 'running', head = true WHERE id = {job_count} - 4;
INSERT INTO events (project_id, lane, source, summary, outcome, reason, jobs, at)
SELECT project_id, lane, 'webhook', 'A label was added', 'queued', 'Its status', ARRAY[id], created_at
FROM jobs ORDER BY id;
INSERT INTO spend (job_id, project_id, lane, role, model, input_tokens, cached_tokens, output_tokens, usd, at)
SELECT id, project_id, lane, role, 'anthropic/claude', 9000, 0, 300, 0.03, created_at
FROM jobs, generate_series(1, 3) ORDER BY id;
INSERT INTO transcript (job_id, step, kind, text, at)
SELECT {job_count} - 4, 'build.1', (ARRAY['text', 'tool_call', 'tool_result'])[1 + n % 3],
    repeat('Some words. ', 20), now()
FROM generate_series(1, {entry_count}) n;
INSERT INTO key_values VALUES (1, 'items', jsonb_build_array(jsonb_build_object(
    'id', 'spec', 'kind', 'spec', 'title', 'A spec', 'path', '', 'parent', NULL, 'blocked_by', '[]'::jsonb,
    'state', 'open', 'done', false, 'issue', NULL, 'merge_request', {job_count} / 10
)));
ANALYZE;
"""


@contextmanager
def run_console(database_url: str) -> Iterator[httpx.Client]:
    command = [*harness.KIT_COMMAND, "console", "--port", "0", "--json"]
    with subprocess.Popen(
        command, env=os.environ | {"KIT_DATABASE_URL": database_url}, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout
            login_url = json.loads(process.stdout.readline())["console_url"]
            with httpx.Client(base_url=login_url.partition("/?")[0], timeout=120) as client:
                client.get(login_url).raise_for_status()
                yield client
        finally:
            process.terminate()


def measure_page_ms(client: httpx.Client, path: str, expected_text: str) -> float:
    start_time = time.perf_counter()
    assert expected_text in client.get(path).raise_for_status().text, path
    return (time.perf_counter() - start_time) * 1000


def measure_pages(client: httpx.Client, job_count: int) -> harness.Sample:
    pages = {
        "overview": ("/", "Behind job"),
        "board": ("/board", f"Task {job_count // 10}"),
        "jobs": ("/jobs", "Older jobs"),
        "project": ("/projects/1", "A label was added"),
        "merge request": (f"/projects/1/merge_requests/{job_count // 10}", f"job {job_count}"),
        "spec": ("/projects/1/specs/spec", "$0.90"),
        "job": (f"/jobs/{job_count - 4}", "Some words"),
        "stage's log": (f"/jobs/{job_count - 4}?stage=build", "Some words"),
        "insights": ("/insights", "Merge rate"),
    }
    return {
        name: statistics.median(measure_page_ms(client, *page) for _ in range(REQUEST_COUNT))
        for name, page in pages.items()
    }


def main(round_count: int = 3) -> None:
    with ExitStack() as stack:
        server, contenders, uncached_insights_ms = stack.enter_context(harness.run_postgres()), {}, {}
        for name, (job_count, entry_count) in SIZES.items():
            kit_migrations.upgrade_database(url := stack.enter_context(server.create_database()))
            with psycopg.connect(url, autocommit=True) as conn:
                conn.execute(POPULATE_SQL.format(job_count=job_count, entry_count=entry_count, flow=FLOW_JSON).encode())
            client = stack.enter_context(run_console(url))
            measure_pages(client, job_count)
            uncached_insights_ms[name] = measure_page_ms(client, "/insights?by=model", "Merge rate")
            contenders[name] = partial(measure_pages, client, job_count)
        results = harness.run_interleaved(contenders, round_count)
    print(harness.format_table("Milliseconds a page", results))
    small_samples, large_samples = results.values()
    ratios = {
        page: harness.compute_median(large_samples, page) / harness.compute_median(small_samples, page)
        for page in small_samples[0]
    }
    print(", ".join(f"{page} {ratio:.2f}x" for page, ratio in ratios.items()))
    print(f"The goal of under 2x is {'met' if max(ratios.values()) < 2 else 'MISSED'}")
    durations = " and ".join(f"{duration_ms:.0f} ms" for duration_ms in uncached_insights_ms.values())
    print(f"Insights are cached for a minute. Computing them took {durations}")
