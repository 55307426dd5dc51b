"""Measures one worker's sweep of 1,000 idle projects, and the request count for one large idle project."""

from datetime import timedelta

from benchmarks import harness
from benchmarks.installation import SMALL_PROJECT_FILES, Installation, run_installation
from kit_worker.periodic_tasks.sweep import SWEEP_OVERLAP

ISSUABLE_COUNT = 150
MAX_REQUEST_COUNT = 5


def measure_sweep(installation: Installation, project_count: int) -> harness.Sample:
    request_logs = (installation.gitlab.requests, installation.gitlab.git_requests)
    for request_log in request_logs:
        request_log.clear()
    with harness.measure_time(*installation.worker_pids, installation.postgres.pid) as timing:
        installation.run_sweep()
    return {
        "Seconds": timing.seconds,
        "CPU ms a project": 1000 * timing.cpu_seconds / project_count,
        "Requests a project": sum(map(len, request_logs)) / project_count,
    }


def measure_large_project(round_count: int) -> list[harness.Sample]:
    with run_installation(worker_count=0) as installation:
        project = installation.add_project(SMALL_PROJECT_FILES)
        project.hooks.clear()
        installation.skip_initial_sweep(project)
        issues = [
            installation.gitlab.add_issue(project, installation.maintainer, f"Issue {index}")
            for index in range(ISSUABLE_COUNT)
        ]
        for issuable in (*issues, *(installation.open_merge_request(project) for _ in range(ISSUABLE_COUNT))):
            issuable.updated_at -= SWEEP_OVERLAP + timedelta(hours=1)
        installation.add_worker()
        installation.run_sweep()
        installation.drain_queue()
        return [measure_sweep(installation, 1) for _ in range(round_count)]


def main(round_count: int = 2, project_count: int = 1000) -> None:
    with run_installation(worker_count=0) as installation:
        for _ in range(project_count):
            project = installation.add_project({"README.md": "A project.\n"})
            # Store the result of a first sweep, which would otherwise dominate the benchmark's run time.
            branches = project.repository.branches
            installation.execute_sql(
                "UPDATE projects SET config_sha = %s, web_url = 'x' WHERE id = %s", branches["main"], project.id
            )
            cursor_sql = "jsonb_build_object('at', now(), 'branches', jsonb_build_object('main', %s::text))"
            installation.execute_sql(
                f"INSERT INTO key_values VALUES (%s, 'sweep', {cursor_sql})", project.id, branches["main"]
            )
            installation.skip_initial_sweep(project)
        installation.add_worker()
        results = {f"{project_count:,} projects, on a new worker": [measure_sweep(installation, project_count)]}
        results[f"{project_count:,} projects"] = [
            measure_sweep(installation, project_count) for _ in range(round_count)
        ]
        assert not installation.execute_sql("SELECT 1 FROM jobs")
    results[f"One with {ISSUABLE_COUNT} issues, branches and merge requests"] = measure_large_project(round_count)
    print(harness.format_table("A sweep", results))
    max_request_count = max(sample["Requests a project"] for samples in results.values() for sample in samples)
    print(harness.format_limit_check("Requests for an idle project", max_request_count, MAX_REQUEST_COUNT))
