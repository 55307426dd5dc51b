"""The connections, settings and caches that all jobs of a worker share."""

from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from cachetools import TTLCache
from pydantic import Field

from kit_core.clock import Clock
from kit_core.domain.definitions import Definitions
from kit_core.domain.gitlab import DEVELOPER_ACCESS, Project, User
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.git import Repository
from kit_core.gitlab.client import GitLabClient
from kit_core.operations.ownership import claim_project
from kit_core.settings import BudgetSettings, Settings
from kit_core.store.db import Database
from kit_core.store.installation import register_account
from kit_core.store.projects import get_project_row, upsert_project
from kit_worker.checkout.checkout import CheckoutManager

PROJECT_CACHE_SECONDS = 60


class JobSettings(Settings):
    min_access: int = Field(
        DEVELOPER_ACCESS,
        ge=10,
        le=50,
        description="The access level that a user needs to start work; 30 is Developer.",
    )
    console_url: str | None = Field(None, description="The console's address, for links in the status note.")
    sweep_seconds: float = Field(
        60, gt=0, description="How often each project is read for work that no webhook brought."
    )


@dataclass
class WorkerDependencies:
    db: Database
    clock: Clock
    gitlab: GitLabClient
    checkouts: CheckoutManager
    data_dir: Path
    settings: JobSettings
    budgets: BudgetSettings
    default_model: str | None
    secrets: frozenset[str]
    # By project id: a commit of the default branch, and what it defines.
    definitions_cache: dict[int, tuple[str, Definitions | InvalidFilesError]] = field(default_factory=dict)
    _bot_user: User | None = None
    _projects: TTLCache[int, Project] = field(default_factory=lambda: TTLCache(inf, PROJECT_CACHE_SECONDS))

    async def get_bot_user(self) -> User:
        """Return the token's user. The first call stores its id for the acceptor, which makes no GitLab request."""
        if self._bot_user is None:
            user = await self.gitlab.get_current_user()
            async with self.db.begin() as conn:
                self.gitlab.former_account_ids = await register_account(conn, user.id or 0)
            self._bot_user = user
        return self._bot_user

    async def load_project(self, project_id: int) -> Project:
        """Return the project's metadata. On a cache miss, also claim it for this installation and update its row.

        Raises OtherInstallationError if another installation serves it.
        """
        if project := self._projects.get(project_id):
            return project
        project = await self.gitlab.find_project(project_id)
        await claim_project(self.db, self.gitlab, project)
        async with self.db.begin() as conn:
            row = await get_project_row(conn, project_id)
        kinds_only = None  # whether `status::` labels are ignored without a `kit::` label; None keeps the stored value
        if row is None or not row.web_url:  # only a webhook has enrolled it
            kinds_only = bool(await self.gitlab.get_project_api(project_id).list_foreign_status_labels())
        async with self.db.begin() as conn:
            await upsert_project(conn, project, self.clock(), kinds_only=kinds_only)
        self._projects[project_id] = project
        return project

    def invalidate_cache(self, project_id: int) -> None:
        self._projects.pop(project_id, None)

    def get_repository_path(self, project_id: int) -> Path:
        return self.data_dir / "repositories" / f"{project_id}.git"

    async def open_repository(self, project: Project) -> Repository:
        return await Repository.open_bare(self.get_repository_path(project.id), self.gitlab.build_git_remote(project))
