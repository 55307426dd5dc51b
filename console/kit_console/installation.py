"""Runs an installation in one process: the acceptor, a worker, the console and, if needed, an embedded Postgres."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import kit_migrations
from kit_acceptor.server import serve_acceptor
from kit_acceptor.settings import AcceptorSettings
from kit_console.project_setup.connection import (
    CiVariablePolicy,
    ConnectSettings,
    MaintainerRequiredError,
    connect_gitlab_project,
    prepare_gitlab_project,
)
from kit_console.web.server import serve_console
from kit_console.web.settings import ConsoleSettings
from kit_core.clock import Clock, get_current_time
from kit_core.domain.gitlab import Project
from kit_core.errors import KitError
from kit_core.settings import GitLabSettings, PathSettings, load_settings
from kit_core.store import embedded
from kit_core.store.db import Database
from kit_worker.bootstrap import start_worker
from kit_worker.jobs.ci_variables import has_ci
from kit_worker.jobs.dependencies import WorkerDependencies


@dataclass(frozen=True)
class RunningInstallation:
    db: Database
    database_url: str
    dependencies: WorkerDependencies
    acceptor_url: str | None  # None if webhooks are not configured
    console_url: str  # includes the console's access token, if it has one


@asynccontextmanager
async def start_installation(
    *, host: str, port: int, console_port: int, clock: Clock = get_current_time
) -> AsyncIterator[RunningInstallation]:
    """Migrate the database, start every component, and stop them on exit.

    The acceptor listens on `host` and `port` if webhooks are configured. The console listens on `host` only if it has
    OAuth sign-in, and otherwise on loopback.
    """
    load_settings(GitLabSettings)  # report a missing setting before anything starts
    has_webhooks = _has_webhook_settings(load_settings(ConnectSettings))
    console_settings = load_settings(ConsoleSettings)
    acceptor_settings = load_settings(AcceptorSettings) if has_webhooks else None
    async with AsyncExitStack() as stack:
        database_url = os.environ.get("KIT_DATABASE_URL") or stack.enter_context(
            embedded.run_embedded_postgres(load_settings(PathSettings).data_dir)
        )
        await asyncio.to_thread(kit_migrations.upgrade_database, database_url)
        db = Database(database_url)
        stack.push_async_callback(db.close)

        console_host = host if console_settings.oauth_client_id else "127.0.0.1"
        console = await stack.enter_async_context(
            serve_console(db, console_settings, clock, console_host, console_port)
        )
        dependencies = await stack.enter_async_context(start_worker(db, clock))
        # The console's port is known only after it binds. The worker cannot have read the previous settings,
        # because nothing has been awaited since its task was created.
        dependencies.settings = dependencies.settings.model_copy(update={"console_url": console.url})

        acceptor_url = None
        if acceptor_settings:
            acceptor_url = await stack.enter_async_context(serve_acceptor(db, acceptor_settings, clock, host, port))
        yield RunningInstallation(db, database_url, dependencies, acceptor_url, console.operator_url)


def _has_webhook_settings(settings: ConnectSettings) -> bool:
    return bool(settings.public_url or settings.webhook_secret or settings.webhook_signing_token)


async def connect_project_at_startup(
    installation: RunningInstallation, project_name: str, *, should_accept_variables: bool
) -> None:
    """Connect `project_name` with the workers' token. With a Developer's token, skip the webhook.

    Raises KitError if the project has CI, and its CI variables are neither reviewed nor readable with this token.
    """
    dependencies = installation.dependencies
    gitlab = dependencies.gitlab
    project = await gitlab.find_project(project_name)
    variable_policy: CiVariablePolicy = "stop"
    if should_accept_variables:
        variable_policy = "accept"
    elif await gitlab.get_project_setup(project).has_own_labels():
        # The labels show that the project was connected before, so a user has already reviewed its CI variables.
        variable_policy = "keep"
    try:
        await connect_gitlab_project(
            gitlab,
            project.id,
            load_settings(ConnectSettings),
            db=installation.db,
            worker_user=await dependencies.get_bot_user(),
            variable_policy=variable_policy,
        )
    except MaintainerRequiredError:
        if variable_policy == "stop" and await _has_ci_on_default_branch(dependencies, project):
            raise KitError(
                f"agents' code will run in the CI of {project.path}, and this token cannot list the CI variables "
                f"that it could read. Have a Maintainer run `kit connect {project_name}` first, or add "
                "--accept-variables if no unprotected CI variable is a secret"
            ) from None
        await prepare_gitlab_project(gitlab, project, db=installation.db)
        print(f"Hook: a Maintainer can add it with `kit connect {project_name}`. Until then, the sweep polls for work.")


async def _has_ci_on_default_branch(dependencies: WorkerDependencies, project: Project) -> bool:
    if project.default_branch is None:
        return False
    repository = await dependencies.open_repository(project)
    branch_heads = await repository.fetch_branches(project.default_branch)
    return await has_ci(project, repository, *filter(None, branch_heads.values()))
