"""The entry point of the GitLab adapter: a client for one instance and one token."""

from urllib.parse import quote

from cachetools import LRUCache

from kit_core.domain.gitlab import Project, User
from kit_core.git import Remote
from kit_core.gitlab.errors import NotFoundError
from kit_core.gitlab.parsing import parse_project, parse_user
from kit_core.gitlab.project import MAX_CACHED_USER_COUNT, GitLabProject
from kit_core.gitlab.setup import ProjectSetup
from kit_core.gitlab.transport import REQUEST_TIMEOUT_SECONDS, Transport
from kit_core.settings import GitLabSettings


class GitLabClient:
    def __init__(self, settings: GitLabSettings, *, timeout: float = REQUEST_TIMEOUT_SECONDS) -> None:
        self._settings = settings
        self._transport = Transport(settings, timeout)
        self._current_user: User | None = None
        # GitLab creates a new bot user for each project or group access token.
        self.former_account_ids: frozenset[int] = frozenset()
        self._bot_flags: LRUCache[int, bool] = LRUCache(MAX_CACHED_USER_COUNT)
        self._project_apis: dict[int, GitLabProject] = {}

    def close(self) -> None:
        self._transport.close()

    async def get_current_user(self) -> User:
        if self._current_user is None:
            self._current_user = parse_user(await self._transport.get("/user"))
        return self._current_user

    async def get_own_account_ids(self) -> frozenset[int]:
        """Return the id of the token's user, and of every user that this installation has acted as."""
        return self.former_account_ids | {(await self.get_current_user()).id or 0}

    async def is_bot(self, user_id: int) -> bool:
        """Return GitLab's `bot` flag for `user_id`, which webhooks and notes omit. False for a deleted user."""
        if user_id not in self._bot_flags:
            try:
                self._bot_flags[user_id] = bool((await self._transport.get(f"/users/{user_id}")).get("bot"))
            except NotFoundError:
                return False
        return self._bot_flags[user_id]

    async def find_project(self, id_or_path: int | str) -> Project:
        """Return the project with the id, path, web URL or clone URL `id_or_path`, or raise `NotFoundError`."""
        name = str(id_or_path).strip().removeprefix(f"{self._transport.url}/").strip("/").removesuffix(".git")
        try:
            return parse_project(await self._transport.get(f"/projects/{quote(name, safe='')}"))
        except NotFoundError as error:
            message = f"{self._transport.url} has no project {name} that this token can see"
            raise NotFoundError(message, error.reason) from None

    def build_git_remote(self, project: Project) -> Remote:
        """Return the remote of `project` at the configured URL. The URL that GitLab reports may be unreachable."""
        token = self._settings.gitlab_token.get_secret_value().strip()
        return Remote(f"{self._transport.url}/{project.path}.git", token, self._settings.ca_bundle)

    def get_project_api(self, project_id: int) -> GitLabProject:
        if project_id not in self._project_apis:
            self._project_apis[project_id] = GitLabProject(self._transport, project_id, self.get_current_user)
        return self._project_apis[project_id]

    def get_project_setup(self, project: Project) -> ProjectSetup:
        return ProjectSetup(self._transport, project)
