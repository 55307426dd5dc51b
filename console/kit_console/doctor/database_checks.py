"""Checks the database, the workers' heartbeats, and the errors that are stored for each project."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import kit_migrations
from kit_console.database import open_database
from kit_console.doctor.results import DoctorResult, build_failed_result, build_ok_result, build_warning_result
from kit_console.inspection.projects import is_project_named
from kit_core.errors import KitError
from kit_core.messages.pauses import format_project_resume_commands
from kit_core.store import waits
from kit_core.store.db import get_database_url
from kit_core.store.installation import get_installation_id
from kit_core.views.project_health import ProjectHealth, list_project_health


@dataclass(frozen=True, slots=True)
class StoredState:
    """The database's input to later checks. It is empty if the database is unavailable."""

    installation_id: str | None = None
    projects: Sequence[ProjectHealth] = ()

    def find_project(self, project_id: int) -> ProjectHealth | None:
        return next((project for project in self.projects if project.row.id == project_id), None)


async def check_database(project_names: Sequence[str]) -> tuple[list[DoctorResult], StoredState]:
    """Check that the database is reachable and migrated, and that a worker is running.

    Also returns the stored state of `project_names`, or of all projects if it is empty.
    """
    try:
        database_url = get_database_url()
    except KitError as error:
        fix = "Start `kit up`, or set KIT_DATABASE_URL, and run this again."
        return [build_warning_result("database", str(error), fix)], StoredState()
    try:
        if not await asyncio.to_thread(kit_migrations.is_schema_current, database_url):
            result = build_failed_result("database", "it is not migrated to this version", "Run `kit migrate`.")
            return [result], StoredState()
        async with open_database(database_url) as db, db.begin() as conn:
            has_running_worker, _ = await waits.get_worker_status(conn)
            installation_id = await get_installation_id(conn)
            projects = await list_project_health(conn)
    except KitError as error:
        fix = "Check KIT_DATABASE_URL, and that Postgres is running."
        return [build_failed_result("database", error, fix)], StoredState()

    results = [build_ok_result("database", "it is reachable and migrated")]
    if has_running_worker:
        results.append(build_ok_result("workers", "at least one is running"))
    else:
        fix = "Start `kit worker` or `kit up`."
        results.append(build_warning_result("workers", "none sent a heartbeat in the last minute", fix))
    if project_names:
        projects = [
            project for project in projects if any(is_project_named(project.row, name) for name in project_names)
        ]
    return results, StoredState(installation_id, projects)


def check_stored_project(project: ProjectHealth) -> Iterator[DoctorResult]:
    """Yield results for the configuration of `project`, its pause, and each of its failing periodic tasks."""
    row = project.row
    if row.config_error:
        fix = "Correct the file on the default branch. `kit validate` checks it offline."
        yield build_failed_result(f"{row.path}: configuration", row.config_error, fix)
    elif row.config_sha:
        yield build_ok_result(f"{row.path}: configuration", f"valid at {row.config_sha[:8]}")
    if row.paused:
        resume_commands = format_project_resume_commands(row.pause_scopes, row.path)
        yield build_warning_result(f"{row.path}: state", "the project is paused", f"Run {resume_commands}.")
    for task_name, error in project.periodic_task_errors.items():
        fix = "Fix the cause. The periodic task is retried automatically."
        yield build_warning_result(f"{row.path}: {task_name}", error, fix)
