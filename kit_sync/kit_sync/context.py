"""The dependencies of a sync. They include no database, so the CLI can supply them as well as a worker."""

from dataclasses import dataclass

from kit_core.domain.config import Config
from kit_core.domain.gitlab import Project
from kit_core.errors import KitError
from kit_core.git import Repository
from kit_core.gitlab.client import GitLabClient
from kit_core.gitlab.project import GitLabProject


@dataclass(frozen=True)
class SyncContext:
    gitlab: GitLabClient
    project: Project
    repo: Repository  # A bare repository that Kit Agency owns, with the project as its remote.
    config: Config

    @property
    def api(self) -> GitLabProject:
        return self.gitlab.get_project_api(self.project.id)

    @property
    def default_branch(self) -> str:
        if self.project.default_branch is None:
            raise KitError(f"{self.project.path} is empty: push a first commit")
        return self.project.default_branch
