"""Helpers for system tests of work that no user starts: schedules, watches, modes, healing and flow runs."""

import json
from contextlib import contextmanager
from datetime import datetime

from typer.testing import CliRunner

from kit_console.cli.main import build_cli_app
from kit_core.errors import KitError
from kit_core.text.markers import parse_marker
from kit_worker.bootstrap import start_worker
from kit_worker.periodic_tasks.automation import build_automation_tasks
from tests.support.system_harness import MergeRequestClient


def build_automation_files(config="", **other_files):
    """Return the files of a project with no docs pass. `config` has further properties of its `config.ts`."""
    config_source = f"export default {{ docs: 'off', {config} }}"
    return {"README.md": "A project.\n", ".slopkit/config.ts": config_source, **other_files}


def list_project_resources(system, resource_path="merge_requests", project=None, **query):
    """Return the JSON of the first 100 resources at `resource_path` in the project's API, oldest first."""
    url = f"/projects/{(project or system.project).id}/{resource_path}"
    return system.api.get(url, params={"per_page": 100, "sort": "asc", **query}).raise_for_status().json()


def list_merge_requests(system, **query):
    return [MergeRequestClient(system, row["iid"]) for row in list_project_resources(system, **query)]


def list_escalation_issues(system, **query):
    """Return the issues that request a user's help, without those of work items."""
    issues = list_project_resources(system, "issues", **query)
    return [issue for issue in issues if "topic" in parse_marker(issue["description"])]


def list_escalation_titles(system):
    return [issue["title"] for issue in list_escalation_issues(system)]


def commit_and_drain(system, files):
    """Commit `files` to the default branch, wait for the resulting jobs, and return the commit's SHA."""
    sha = system.commit_to_default_branch(files)
    system.drain_queue()
    return sha


def run_periodic_tasks(system, **duration):
    """Advance the clock by `duration`, run the automation tasks once, and wait for the jobs that they enqueue."""
    system.clock.advance(**duration)
    for task in build_automation_tasks(system.installation.dependencies):
        system.run_coroutine(task.run_task(0))
    system.drain_queue()


def list_failed_jobs(system):
    """Return the jobs of which an attempt raised an exception."""
    return system.execute_sql("SELECT flow, error FROM jobs WHERE failures > 0")


def list_reason_codes(system, flow):
    rows = system.execute_sql("SELECT reason_code FROM jobs WHERE flow = %s ORDER BY id", flow)
    return [row["reason_code"] for row in rows]


def invoke_cli(*arguments):
    """Run `kit` in this process. Returns the exit code and stdout, or 2 and the message of a KitError."""
    result = CliRunner().invoke(build_cli_app(), list(map(str, arguments)))
    if isinstance(result.exception, KitError):
        return 2, str(result.exception)
    if result.exception and not isinstance(result.exception, SystemExit):
        raise result.exception
    return result.exit_code, result.stdout


def invoke_cli_json(*arguments):
    _, output = invoke_cli(*arguments, "--json")
    # A worker in this process may log to the same stream.
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"')))


def set_clock(system, iso_time):
    system.clock.offset += datetime.fromisoformat(iso_time) - system.clock()


@contextmanager
def run_two_workers(system):
    with system.run_services():
        second_worker = start_worker(system.installation.db, system.clock)
        system.run_coroutine(second_worker.__aenter__())
        try:
            yield
        finally:
            system.run_coroutine(second_worker.__aexit__(None, None, None))
