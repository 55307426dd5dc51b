"""Measures the run time of `kit` commands as subprocesses.

`kit --help` is compared with an empty typer program. Commands that read history run with 100 and with 100,000 jobs.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import psycopg

import kit_migrations
from benchmarks import harness

EMPTY_TYPER_PROGRAM = "import typer; app = typer.Typer(); app.command()(lambda: None); app()"
ENTRY_COUNTS = {100: 100, 100_000: 10_000}  # the length of one job's transcript, by job count
COMMANDS = [
    ("show",),
    ("show", "group/shop!1"),
    ("show", "1"),
    ("why", "group/shop!1"),
    ("report", "group/shop!1"),
]
# Each merge request has ten jobs, each job has an event and a cost, and the last twenty jobs are still open.
POPULATE_SQL = """
    INSERT INTO projects (id, path, connected_at) VALUES (1, 'group/shop', now());
    INSERT INTO jobs (project_id, kind, lane, role, flow, state, attempt, reason, created_at, finished_at)
    SELECT 1, 'turn', '!' || (n + 9) / 10, 'developer', 'develop', CASE WHEN open THEN 'parked' ELSE 'done' END, 1,
        'a reason', at, CASE WHEN NOT open THEN at END
    FROM generate_series(1, {job_count}) n,
        LATERAL (SELECT n > {job_count} - 20 AS open, now() - ({job_count} - n) * interval '5 min' AS at) job;
    INSERT INTO events (project_id, lane, source, summary, outcome, reason, jobs, at)
    SELECT 1, lane, 'webhook', 'a note', 'queued', 'a mention', ARRAY[id], created_at FROM jobs;
    INSERT INTO causes (project_id, lane, key, role, flow, job_id, at)
    SELECT 1, lane, 'note:' || id, role, flow, id, created_at FROM jobs;
    INSERT INTO spend (job_id, project_id, lane, role, model, input_tokens, cached_tokens, output_tokens, usd, at)
    SELECT id, 1, lane, role, 'a/model', 1000, 0, 100, 0.01, created_at FROM jobs;
    INSERT INTO merge_requests (project_id, iid, title, web_url, state, status, updated_at)
    SELECT 1, n, 'A task', '', CASE WHEN n > {job_count} / 10 - 2 THEN 'opened' ELSE 'merged' END, 'review', now()
    FROM generate_series(1, {job_count} / 10) n;
    INSERT INTO transcript (job_id, step, kind, text, at)
    SELECT 1, 'build.1', 'text', repeat('word ', 100), now() FROM generate_series(1, {entry_count});
    ANALYZE;
"""


def measure_process(argv: list[str], database_url: str = "") -> harness.Sample:
    env = {**os.environ, "KIT_DATABASE_URL": database_url}
    with harness.create_temporary_directory() as directory, harness.measure_time(os.getpid()) as timing:
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL, env=env, cwd=directory)
    return {"ms": timing.seconds * 1000, "CPU ms": timing.cpu_seconds * 1000}


def main(round_count: int = 3) -> None:
    help_commands = {
        "An empty typer program": [sys.executable, "-c", EMPTY_TYPER_PROGRAM, "--help"],
        "`kit --help`": [*harness.KIT_COMMAND, "--help"],
    }
    print(
        harness.format_table(
            "Start",
            harness.run_interleaved(
                {name: partial(measure_process, argv) for name, argv in help_commands.items()}, round_count
            ),
        )
    )
    with harness.run_postgres() as server, ExitStack() as stack:
        database_urls = {job_count: stack.enter_context(server.create_database()) for job_count in ENTRY_COUNTS}
        for job_count, database_url in database_urls.items():
            kit_migrations.upgrade_database(database_url)
            with psycopg.connect(database_url) as conn:
                conn.execute(POPULATE_SQL.format(job_count=job_count, entry_count=ENTRY_COUNTS[job_count]))
        results = {
            f"`kit {' '.join(arguments)}`": [
                {
                    f"{job_count:,} jobs, ms": measure_process([*harness.KIT_COMMAND, *arguments], database_url)["ms"]
                    for job_count, database_url in database_urls.items()
                }
                for _ in range(round_count)
            ]
            for arguments in COMMANDS
        }
    print(harness.format_table("Command", results))
