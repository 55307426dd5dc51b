"""A project as one job sees it: its metadata, its repository, and its definitions at one default-branch commit."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from kit_core.domain.config import Config
from kit_core.domain.definitions import Definitions
from kit_core.domain.gitlab import Project
from kit_core.domain.paths import DEFINITION_PATHS, SLOPKIT_DIRECTORY
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import ROLE_FLOWS
from kit_core.errors import KitError
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.formats.loader import load_definitions
from kit_core.git import Repository
from kit_core.messages.reasons import format_reason
from kit_core.policy.routing import RoutingConfig
from kit_core.store.key_value import put_value
from kit_core.store.keys import FLOWS_KEY
from kit_core.store.projects import ProjectRow, get_routing_config, update_project
from kit_core.store.queue import wake_parked_jobs
from kit_core.text.redaction import redact_secrets
from kit_worker.jobs.dependencies import WorkerDependencies


@dataclass
class ProjectContext:
    dependencies: WorkerDependencies
    metadata: Project
    row: ProjectRow
    routing_config: RoutingConfig
    repo: Repository
    default_sha: str | None = field(default=None, init=False)  # as of this job's last fetch

    @property
    def id(self) -> int:
        return self.metadata.id

    @property
    def default_branch(self) -> str:
        """Empty while the repository is empty."""
        return self.metadata.default_branch or ""

    @property
    def config(self) -> Config:
        """The last valid configuration, as of the last `refresh_definitions` of any worker."""
        return self.row.config

    async def refresh_metadata(self) -> None:
        """Read the project's settings from GitLab, since the cached ones can be a minute old."""
        cached_metadata, self.metadata = self.metadata, await self.dependencies.gitlab.find_project(self.id)
        if self.metadata != cached_metadata:
            self.dependencies.invalidate_cache(self.id)

    async def fetch_branches(self, *branches: str) -> dict[str, str | None]:
        """Fetch `branches` and the default branch in one round trip. Returns each head, or None if it is missing."""
        if not self.default_branch:
            raise KitError(format_reason(Reason(ReasonCode.EMPTY_REPOSITORY)))
        heads = await self.repo.fetch_branches(*dict.fromkeys((self.default_branch, *branches)))
        self.default_sha = heads[self.default_branch]
        return heads

    async def get_default_sha(self) -> str:
        """Return the default branch's head, which is fetched on first use."""
        if self.default_sha is None:
            await self.fetch_branches()
        if self.default_sha is None:
            raise KitError(f"the default branch {self.default_branch} does not exist")
        return self.default_sha

    async def refresh_definitions(self) -> Definitions:
        """Parse the default branch's definitions, and store their configuration or error if that commit is new.

        Raises InvalidFilesError.
        """
        sha = await self.get_default_sha()
        definitions = await self._load_definitions(sha)
        if self.row.config_sha != sha:
            await self._store_definitions(sha, definitions)
        if isinstance(definitions, InvalidFilesError):
            raise InvalidFilesError(definitions.diagnostics)
        return definitions

    async def try_refresh_definitions(self) -> Definitions | None:
        """Like `refresh_definitions`, but return None for invalid files. `config` then stays the last valid one."""
        with suppress(InvalidFilesError):
            return await self.refresh_definitions()
        return None

    async def have_definitions_changed(self, since_sha: str | None) -> bool:
        """Return whether `.slopkit/` on the default branch differs from the commit `since_sha`, or that is unknown."""
        if since_sha is None or not await self.repo.has_commit(since_sha):
            return True
        return bool(
            await self.repo.get_diff(since_sha, await self.get_default_sha(), paths=[SLOPKIT_DIRECTORY], limit=1)
        )

    async def _load_definitions(self, sha: str) -> Definitions | InvalidFilesError:
        cached = self.dependencies.definitions_cache.get(self.id)
        if cached is None or cached[0] != sha:
            try:
                cached = (sha, load_definitions(await self.repo.read_files(sha, *DEFINITION_PATHS)))
            except InvalidFilesError as error:
                cached = (sha, error)
            self.dependencies.definitions_cache[self.id] = cached
        return cached[1]

    async def _store_definitions(self, sha: str, definitions: Definitions | InvalidFilesError) -> None:
        old_row = self.row
        if isinstance(definitions, InvalidFilesError):
            row = replace(
                old_row, config_sha=sha, config_error=redact_secrets(str(definitions), self.dependencies.secrets)
            )
        else:
            roles = frozenset(definitions.roles.keys() - ROLE_FLOWS.keys())
            row = replace(old_row, config_sha=sha, config_error=None, config=definitions.config, roles=roles)
        self.row = row
        async with self.dependencies.db.begin() as conn:
            await update_project(
                conn, self.id, config_sha=sha, config_error=row.config_error, config=row.config, roles=row.roles
            )
            if isinstance(definitions, Definitions):
                flows = {
                    name: flow.model_dump(mode="json", exclude_defaults=True)
                    for name, flow in definitions.flows.items()
                }
                await put_value(conn, self.id, FLOWS_KEY, flows)
            self.routing_config = await get_routing_config(conn, self.id)
            if (row.config, row.config_error) != (old_row.config, old_row.config_error):
                await wake_parked_jobs(conn, self.dependencies.clock(), project_id=self.id)
