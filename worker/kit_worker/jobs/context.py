"""The context of one attempt at a job."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from datetime import datetime

from kit_core.domain.config import Config
from kit_core.domain.gitlab import Note, User
from kit_core.domain.jobs import Job, JobRequest
from kit_core.domain.references import IssuableReference
from kit_core.git import Repository
from kit_core.gitlab.project import GitLabProject
from kit_core.policy.discussion import Discussion
from kit_core.store.db import Connection
from kit_core.store.key_value import Key, get_value, put_value
from kit_core.store.projects import get_project_row, get_routing_config
from kit_core.store.queue import assert_job_ownership, enqueue_jobs
from kit_core.store.steps import list_job_steps
from kit_worker.jobs.dependencies import WorkerDependencies
from kit_worker.jobs.effects import EffectExecutor
from kit_worker.jobs.project_context import ProjectContext
from kit_worker.jobs.steps import StepStore


@dataclass(frozen=True)
class JobContext:
    dependencies: WorkerDependencies
    job: Job
    project: ProjectContext
    gitlab: GitLabProject
    bot_user: User
    steps: StepStore
    effects: EffectExecutor

    @property
    def config(self) -> Config:
        return self.project.config

    @property
    def repo(self) -> Repository:
        return self.project.repo

    @property
    def now(self) -> datetime:
        return self.dependencies.clock()

    @property
    def secrets(self) -> frozenset[str]:
        return self.dependencies.secrets

    @property
    def issuable(self) -> IssuableReference:
        """The merge request or issue of the job's lane."""
        issuable = IssuableReference.from_lane(self.job.lane)
        assert issuable, f"The lane {self.job.lane} belongs to no merge request or issue"
        return issuable

    @property
    def own_account_ids(self) -> frozenset[int]:
        """The id of every user that this installation has acted as."""
        return self.effects.own_account_ids

    def build_discussion(self, notes: Sequence[Note]) -> Discussion:
        return Discussion(notes, self.bot_user.id, self.own_account_ids)

    async def load_discussion(self) -> Discussion:
        return self.build_discussion(await self.gitlab.list_notes(self.issuable))

    def begin_read(self) -> AbstractAsyncContextManager[Connection]:
        return self.dependencies.db.begin()

    @asynccontextmanager
    async def begin_write(self) -> AsyncIterator[Connection]:
        """Open a fenced transaction. Raises LeaseLostError unless this attempt still owns the job."""
        async with self.dependencies.db.begin() as conn:
            await assert_job_ownership(conn, self.job)
            yield conn

    async def get_value[ValueT](self, key: Key[ValueT]) -> ValueT | None:
        async with self.begin_read() as conn:
            return await get_value(conn, self.project.id, key)

    async def put_value[ValueT](self, key: Key[ValueT], value: ValueT) -> None:
        async with self.begin_write() as conn:
            await put_value(conn, self.project.id, key, value)

    async def enqueue_jobs(self, requests: Sequence[JobRequest]) -> None:
        """Enqueue `requests` now, for a job that may not end soon. Otherwise use `Completed.successor_jobs`."""
        async with self.begin_write() as conn:
            await enqueue_jobs(conn, requests, self.now)

    async def delete_checkout(self) -> None:
        await self.dependencies.checkouts.delete_checkout(self.project.id, self.job.lane)


async def load_job_context(
    dependencies: WorkerDependencies, job: Job, *, should_open_repository: bool = True
) -> JobContext:
    """Load the context of `job`. Without `should_open_repository` nothing is written to disk, which may be full."""
    bot_user, metadata = await dependencies.get_bot_user(), await dependencies.load_project(job.project_id)
    async with dependencies.db.begin() as conn:
        row = await get_project_row(conn, job.project_id)
        steps = StepStore(dependencies, job, await list_job_steps(conn, job.id))
        routing_config = await get_routing_config(conn, job.project_id)
    assert row
    if should_open_repository:
        repo = await dependencies.open_repository(metadata)
    else:
        repo = Repository.open_local(dependencies.get_repository_path(job.project_id))
    project = ProjectContext(dependencies, metadata, row, routing_config, repo)
    gitlab = dependencies.gitlab.get_project_api(job.project_id)
    effects = EffectExecutor(job, steps, gitlab, dependencies.gitlab.former_account_ids | {bot_user.id or 0})
    return JobContext(dependencies, job, project, gitlab, bot_user, steps, effects)
