"""Builds a worker and its dependencies from the operator's settings."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import structlog

from kit_core.clock import Clock
from kit_core.disk import is_disk_full, translate_full_disk
from kit_core.domain.jobs import Job
from kit_core.errors import DiskFullError, KitError, LeaseLostError, TransientError
from kit_core.gitlab.client import GitLabClient
from kit_core.settings import BudgetSettings, GitLabSettings, PathSettings, get_known_secrets, load_settings
from kit_core.store.db import Database
from kit_core.store.job_queries import list_busy_lanes
from kit_core.store.retention import RetentionSettings, prune_history
from kit_core.text.credentials import load_scanner
from kit_worker.agent.runner import preload_model_libraries
from kit_worker.agent.settings import AgentSettings
from kit_worker.checkout.checkout import CheckoutManager
from kit_worker.checkout.settings import CheckoutSettings
from kit_worker.handlers.registry import handle_job, report_final_failure
from kit_worker.jobs.dependencies import JobSettings, WorkerDependencies
from kit_worker.periodic_tasks.automation import build_automation_tasks
from kit_worker.periodic_tasks.sweep import sweep_project
from kit_worker.runtime.periodic import PeriodicTask
from kit_worker.runtime.results import JobResult
from kit_worker.runtime.settings import WorkerSettings
from kit_worker.runtime.worker import Worker
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import DiskLimitError
from kit_worker.sandbox.settings import SandboxSettings

log = structlog.get_logger()

GARBAGE_COLLECTION_SECONDS = 600
_RETENTION_INTERVAL_SECONDS = 3600
_DELETION_SECONDS = 30  # for the space of deleted checkouts to become free, before more are deleted


def build_dependencies(db: Database, clock: Clock) -> WorkerDependencies:
    gitlab_settings, sandbox_settings = load_settings(GitLabSettings), load_settings(SandboxSettings)
    data_dir, secrets = load_settings(PathSettings).data_dir, get_known_secrets() | sandbox_settings.get_secrets()
    backend = create_sandbox_backend(sandbox_settings, data_dir)
    return WorkerDependencies(
        db=db,
        clock=clock,
        gitlab=GitLabClient(gitlab_settings),
        checkouts=CheckoutManager(backend, sandbox_settings, load_settings(CheckoutSettings), secrets),
        data_dir=data_dir,
        settings=load_settings(JobSettings),
        budgets=load_settings(BudgetSettings),
        default_model=load_settings(AgentSettings).model,
        secrets=secrets,
    )


def build_periodic_tasks(dependencies: WorkerDependencies) -> list[PeriodicTask]:
    retention_settings = load_settings(RetentionSettings)

    async def apply_retention(_project_id: int) -> None:
        await prune_history(dependencies.db, dependencies.clock(), retention_settings)

    return [
        PeriodicTask("sweep", dependencies.settings.sweep_seconds, partial(sweep_project, dependencies)),
        PeriodicTask("retention", _RETENTION_INTERVAL_SECONDS, apply_retention, is_per_project=False),
        *build_automation_tasks(dependencies),
    ]


async def run_job(dependencies: WorkerDependencies, disk_full: asyncio.Event, job: Job) -> JobResult:
    """Run the handler of `job`. If it fails because of a full disk, set `disk_full` and raise `DiskFullError`."""
    try:
        return await handle_job(dependencies, job)
    except Exception as error:
        translated = translate_full_disk(error)
        # Not every program or library reports the errno of a failed write.
        if not isinstance(translated, TransientError | LeaseLostError | DiskLimitError) and is_disk_full(
            dependencies.data_dir
        ):
            translated = DiskFullError(str(error))
        if isinstance(translated, DiskFullError):
            disk_full.set()
        if translated is error:
            raise
        raise translated from error


async def _collect_garbage(dependencies: WorkerDependencies, disk_full: asyncio.Event) -> None:
    """Delete unused checkouts periodically and when `disk_full` is set. Each worker does so for its own host."""
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(disk_full.wait(), GARBAGE_COLLECTION_SECONDS)
        try:
            async with dependencies.db.begin() as conn:
                busy_lanes = await list_busy_lanes(conn)
            await dependencies.checkouts.collect_garbage(
                dependencies.clock(), retained_lanes=busy_lanes, is_disk_full=disk_full.is_set()
            )
        except (KitError, OSError) as error:
            log.warning("Old checkouts were not removed", error=str(error))
        await asyncio.sleep(_DELETION_SECONDS)
        disk_full.clear()


@asynccontextmanager
async def start_worker(db: Database, clock: Clock) -> AsyncIterator[WorkerDependencies]:
    """Run a worker until the block ends, and then release its jobs."""
    settings, dependencies = load_settings(WorkerSettings), build_dependencies(db, clock)
    await asyncio.gather(
        asyncio.to_thread(load_scanner), asyncio.to_thread(preload_model_libraries, dependencies.default_model)
    )
    disk_full, stop = asyncio.Event(), asyncio.Event()
    worker = Worker(
        db,
        clock,
        settings,
        run_job=partial(run_job, dependencies, disk_full),
        report_final_failure=partial(report_final_failure, dependencies),
        periodic_tasks=build_periodic_tasks(dependencies),
    )
    worker_task = asyncio.create_task(worker.serve_jobs(stop))
    garbage_task = asyncio.create_task(_collect_garbage(dependencies, disk_full))
    try:
        yield dependencies
    finally:
        stop.set()
        garbage_task.cancel()
        with suppress(asyncio.CancelledError):
            await garbage_task
        await worker_task
        dependencies.gitlab.close()
