"""`kit reindex`: migrates the database, selects the projects to reindex, and prints the results."""

from typing import Annotated
lazy import asyncio
lazy from collections.abc import Sequence
lazy from contextlib import AsyncExitStack, closing
lazy from datetime import timedelta

import typer

from kit_console.cli.options import JsonOption
from kit_core.errors import KitError
lazy from kit_console.database import find_database_url, open_database
lazy from kit_console.terminal.output import format_json_line, print_lines
lazy from kit_core.clock import get_current_time
lazy from kit_core.domain.gitlab import DEVELOPER_ACCESS
lazy from kit_core.gitlab.project import LABEL_SIGNATURE
lazy from kit_core.gitlab.transport import Transport
lazy from kit_core.settings import GitLabSettings, PathSettings, load_settings
lazy from kit_core.store.embedded import run_embedded_postgres
lazy from kit_core.store.projects import list_project_rows
lazy from kit_migrations import upgrade_database
lazy from kit_worker.bootstrap import build_dependencies
lazy from kit_worker.jobs.dependencies import WorkerDependencies
lazy from kit_worker.reindex import ReindexResult, reindex_project


def register_commands(app: typer.Typer) -> None:
    app.command("reindex")(rebuild_database)


def rebuild_database(
    project_names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PROJECT]...", help="Defaults to each project of the token's account that has Kit Agency's labels."
        ),
    ] = None,
    lookback_days: Annotated[
        float,
        typer.Option("--days", min=0, max=3650, help="How many days to search for unanswered labels and comments."),
    ] = 3,
    should_print_json: JsonOption = False,
) -> None:
    """Rebuild a lost database from GitLab and git. It writes nothing to GitLab, and is safe to run again.

    Run it with the workers' settings, before they start.

    Example: kit reindex my-group/my-project --days 7
    """
    results = asyncio.run(_reindex_projects(project_names or [], timedelta(days=lookback_days)))
    if should_print_json:
        print(format_json_line({"projects": [result.to_json() for result in results]}))
    else:
        for result in results:
            _print_result(result)
    if any(result.error for result in results):
        raise typer.Exit(2)


def _print_result(result: ReindexResult) -> None:
    summary = f"not rebuilt: {result.error}" if result.error else f"{result.merge_requests} merge requests restored"
    print_lines(f"{result.project}: {summary}", *(f"  {finding}" for finding in result.findings))


async def _reindex_projects(project_names: Sequence[str], lookback: timedelta) -> list[ReindexResult]:
    """Reindex `project_names`, or all discovered projects if it is empty. One project's error stops no other."""
    gitlab_settings = load_settings(GitLabSettings)
    data_directory = load_settings(PathSettings).data_dir
    async with AsyncExitStack() as stack:
        database_url = find_database_url() or stack.enter_context(run_embedded_postgres(data_directory))
        await asyncio.to_thread(upgrade_database, database_url)
        db = await stack.enter_async_context(open_database(database_url, pool_size=4))
        dependencies = build_dependencies(db, get_current_time)
        stack.callback(dependencies.gitlab.close)
        results = []
        for project_name in project_names or await _discover_project_paths(dependencies, gitlab_settings):
            try:
                project = await dependencies.gitlab.find_project(project_name)
                results.append(await reindex_project(dependencies, project.id, lookback))
            except KitError as error:
                results.append(ReindexResult(project_name, error=str(error)))
        return results


async def _discover_project_paths(dependencies: WorkerDependencies, settings: GitLabSettings) -> list[str]:
    """Return the paths of the stored projects, and of the token's projects that have Kit Agency's labels."""
    with closing(Transport(settings)) as transport:
        member_projects = await transport.get_all_pages(
            "/projects", membership=True, min_access_level=DEVELOPER_ACCESS, archived=False, simple=True
        )
    async with dependencies.db.begin() as conn:
        paths_by_id = {row.id: row.path for row in await list_project_rows(conn)}
    for project in member_projects:
        labels = await dependencies.gitlab.get_project_api(project["id"]).list_labels()
        has_kit_labels = any(description.startswith(LABEL_SIGNATURE) for description in labels.values())
        if project["id"] in paths_by_id or has_kit_labels:
            paths_by_id[project["id"]] = project["path_with_namespace"]
    if not paths_by_id:
        raise KitError(
            "No project of this token's account has Kit Agency's labels. Name the projects: kit reindex PROJECT"
        )
    return sorted(paths_by_id.values())
