"""Enqueues the jobs of schedules, watches and modes. These tasks read only Postgres."""

from collections.abc import Awaitable, Callable

from kit_core.domain.causes import Cause, TickPayload
from kit_core.domain.jobs import JobKind, JobRequest
from kit_core.policy.modes import IdleRun, choose_next_work
from kit_core.policy.schedules import find_due_tick
from kit_core.policy.watches import build_poll_request, get_watch_lane
from kit_core.store.automation import get_watch_progress, list_configs_with_key, load_project_activity
from kit_core.store.job_queries import list_open_lanes
from kit_core.store.key_value import list_family_values, put_value
from kit_core.store.keys import IDLE_KEY, SCHEDULE_KEYS, ScheduleCursor
from kit_core.store.projects import get_project_row
from kit_core.store.queue import enqueue_jobs
from kit_worker.jobs.dependencies import WorkerDependencies
from kit_worker.runtime.periodic import PeriodicTask

AUTOMATION_INTERVAL_SECONDS = 30


def build_automation_tasks(dependencies: WorkerDependencies) -> list[PeriodicTask]:
    def build_task(name: str, run_task: Callable[[WorkerDependencies], Awaitable[None]]) -> PeriodicTask:
        return PeriodicTask(name, AUTOMATION_INTERVAL_SECONDS, lambda _: run_task(dependencies), is_per_project=False)

    return [
        build_task("schedules", enqueue_due_schedules),
        build_task("watches", start_watches),
        build_task("modes", enqueue_mode_work),
    ]


async def enqueue_due_schedules(dependencies: WorkerDependencies) -> None:
    """Enqueue a job for each due tick. The tick's time is its cause key, so it runs once."""
    now = dependencies.clock()
    async with dependencies.db.begin() as conn:
        configs = await list_configs_with_key(conn, "schedules")
        cursors = await list_family_values(conn, configs, SCHEDULE_KEYS)
    for project_id, config in configs.items():
        for schedule in config.schedules:
            key, cursor = SCHEDULE_KEYS.add_suffix(schedule.id), cursors.get((project_id, schedule.id))
            if cursor is None:  # a new schedule has no ticks before now
                async with dependencies.db.begin() as conn:
                    await put_value(conn, project_id, key, ScheduleCursor(since=now))
            elif tick_at := find_due_tick(schedule, cursor.last or cursor.since or now, now):
                cause = Cause(f"tick:{tick_at.isoformat()}", TickPayload(tick_at=tick_at))
                async with dependencies.db.begin() as conn:
                    await enqueue_jobs(
                        conn, [JobRequest(project_id, JobKind.SCHEDULE, f"schedule:{schedule.id}", (cause,))], now
                    )
                    await put_value(conn, project_id, key, ScheduleCursor(last=tick_at))


async def start_watches(dependencies: WorkerDependencies) -> None:
    """Enqueue a job for each running watch that has none. That job parks between polls."""
    async with dependencies.db.begin() as conn:
        if not (configs := await list_configs_with_key(conn, "watches")):
            return
        open_lanes = await list_open_lanes(conn, JobKind.WATCH)
        requests = [
            build_poll_request(project_id, watch.id)
            for project_id, config in configs.items()
            for watch in config.watches
            if (project_id, get_watch_lane(watch.id)) not in open_lanes
            and (await get_watch_progress(conn, project_id, watch.id)).state == "running"
        ]
        await enqueue_jobs(conn, requests, dependencies.clock())


async def enqueue_mode_work(dependencies: WorkerDependencies) -> None:
    """Enqueue a planning or idle job in each project whose modes call for one."""
    async with dependencies.db.begin() as conn:
        configs = await list_configs_with_key(conn, "modes")
    for project_id, config in configs.items():
        if not (config.modes.plan or config.modes.idle):
            continue
        async with dependencies.db.begin() as conn:
            row, now = await get_project_row(conn, project_id), dependencies.clock()
            if row and (request := choose_next_work(await load_project_activity(conn, row, now)).request):
                await enqueue_jobs(conn, [request], now)
                if request.kind is JobKind.IDLE and row.config_sha:
                    await put_value(conn, project_id, IDLE_KEY, IdleRun(row.config_sha, now))
