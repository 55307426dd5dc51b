"""The state of the simulated instance: its clock, ID sequences, rate limits, users, groups and projects."""

import itertools
import re
import secrets
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from kit_simulator.gitlab.background import BackgroundTasks
from kit_simulator.gitlab.errors import Refusal
from kit_simulator.gitlab.faults import Faults
from kit_simulator.gitlab.identity import IdentityProvider
from kit_simulator.gitlab.model import Group, Label, Namespace, Project, Protection, Push
from kit_simulator.gitlab.repository import Repository, is_valid_ref_name
from kit_simulator.gitlab.settings import Settings
from kit_simulator.gitlab.users import OWNER, Token, User
from kit_simulator.gitlab.webhooks import WebhookSender

# Global ID sequences start far apart, so that a client fails if it confuses two kinds of ID, or an ID and an IID.
FIRST_IDS = frozendict(group=101, merge_request=10_001, issue=20_001, note=30_001, pipeline=501, job=7001)


class GitLabState:
    def __init__(self, data_dir: Path, clock: Callable[[], datetime], settings: Settings):
        data_dir.mkdir(parents=True, exist_ok=True)
        # State is not persisted, so a second run in `data_dir` must not see the repositories of the first.
        self.directory = Path(tempfile.mkdtemp(prefix="repositories-", dir=data_dir)).resolve()
        self.clock = clock
        self.settings = settings
        self.served_url = ""
        self.lock = threading.RLock()
        self.users: dict[int, User] = {}
        self.tokens: dict[str, Token] = {}
        self.groups: dict[int, Group] = {}
        self.projects: dict[int, Project] = {}
        # Keyed by lowercase path. The former paths of a moved project remain, like GitLab's redirects.
        self.paths: dict[str, Namespace] = {}
        self.push_listeners: list[Callable[[Push], None]] = []
        self.faults = Faults(self.tokens)
        self.background = BackgroundTasks()
        self.identity = IdentityProvider()
        self.webhooks = WebhookSender(self)
        self._id_sequences: dict[Hashable, itertools.count[int]] = {}
        self._action_times: dict[Hashable, deque[datetime]] = {}
        self._request_windows: dict[User, tuple[int, int]] = {}  # the window's reset time and request count

    @property
    def url(self) -> str:
        return self.settings.external_url or self.served_url

    def get_time(self) -> datetime:
        """Return the time of `clock` in UTC, truncated to milliseconds."""
        timestamp = self.clock().astimezone(UTC)
        return timestamp.replace(microsecond=timestamp.microsecond // 1000 * 1000)

    def allocate_id(self, kind: str, project: Project | None = None) -> int:
        """Return the next global ID of `kind`, or its next IID in `project`."""
        first_id = 1 if project else FIRST_IDS.get(kind, 1)
        return next(self._id_sequences.setdefault((kind, project), itertools.count(first_id)))

    def enforce_rate_limit(self, key: Hashable, max_per_minute: int | None) -> None:
        """Record an action under `key`. Raise a 429 `Refusal` if the last 60 seconds already had `max_per_minute`."""
        if max_per_minute is None:
            return
        with self.lock:
            now = self.get_time()
            action_times = self._action_times.setdefault(key, deque())
            while action_times and now - action_times[0] >= timedelta(minutes=1):
                action_times.popleft()
            if len(action_times) >= max_per_minute:
                message = "This endpoint has been requested too many times. Try again later."
                raise Refusal(429, {"error": message}, headers={"Retry-After": "60"})
            action_times.append(now)

    def count_api_request(self, user: User) -> dict[str, str]:
        """Count a request of `user` in the current clock minute, and return the `RateLimit-*` headers.

        The headers include `Retry-After` if the request exceeds `Settings.requests_per_minute`.
        """
        if (limit := self.settings.requests_per_minute) is None:
            return {}
        now_seconds = int(self.get_time().timestamp())
        reset_seconds = now_seconds - now_seconds % 60 + 60
        with self.lock:
            previous_reset_seconds, count = self._request_windows.get(user, (reset_seconds, 0))
            count = count + 1 if previous_reset_seconds == reset_seconds else 1
            self._request_windows[user] = (reset_seconds, count)
        values = {"Limit": limit, "Observed": count, "Remaining": max(limit - count, 0), "Reset": reset_seconds}
        headers = {f"RateLimit-{name}": str(value) for name, value in values.items()}
        return headers | ({"Retry-After": str(reset_seconds - now_seconds)} if count > limit else {})

    def find_user(self, username: str) -> User | None:
        return next((user for user in list(self.users.values()) if user.username.lower() == username.lower()), None)

    def add_user(self, username: str, *, bot: bool = False, admin: bool = False, name: str | None = None) -> User:
        with self.lock:
            _validate_slug(username)
            if self.find_user(username):
                raise Refusal(409, "Username has already been taken")
            email = f"{username}@example.com"
            user = User(
                self.allocate_id("user"), username, name or username.capitalize(), email, self.get_time(), bot, admin
            )
            self.users[user.id] = user
            user.token = self.add_token(user).value
            return user

    def add_token(
        self, user: User, scopes: Sequence[str] = ("api",), expires_at: datetime | None = None, name: str = "simulator"
    ) -> Token:
        value = "glpat-" + secrets.token_hex(10)
        now = self.get_time()
        token = Token(
            self.allocate_id("token"), name, value, user, list(scopes), now, expires_at or now + timedelta(365)
        )
        self.tokens[value] = token
        return token

    def delete_user(self, user: User) -> None:
        """Revoke the tokens and memberships of `user`, and attribute the user's records to a ghost user."""
        with self.lock:
            del self.users[user.id]
            for token in list(self.tokens.values()):
                token.revoked |= token.user is user
            for namespace in self.paths.values():
                namespace.members.pop(user, None)
            user.id, user.username, user.name, user.bot = self.allocate_id("user"), "ghost", "Ghost User", False
            self.users[user.id] = user

    def add_group(self, slug: str, parent: Group | None, visibility: str, name: str | None = None) -> Group:
        with self.lock:
            self._validate_path_available(slug, parent)
            group = Group(
                instance=self,
                id=self.allocate_id("group"),
                slug=slug,
                name=name or slug,
                parent=parent,
                visibility=visibility,
                created_at=self.get_time(),
            )
            self.groups[group.id] = self.paths[group.path.lower()] = group
            return group

    def ensure_group(self, path: str, visibility: str = "internal") -> Group:
        """Return the group at `path`, creating the group and its ancestors if they are missing."""
        with self.lock:
            if isinstance(existing := self.paths.get(path.lower()), Group):
                return existing
            parent_path, _, slug = path.rpartition("/")
            return self.add_group(slug, self.ensure_group(parent_path, visibility) if parent_path else None, visibility)

    def ensure_personal_namespace(self, user: User) -> Group:
        with self.lock:
            if user.username.lower() not in self.paths:
                namespace = self.add_group(user.username, None, "public", user.name)
                namespace.personal, namespace.members[user] = True, OWNER
            return self.ensure_group(user.username)

    def add_project(self, slug: str, group: Group, visibility: str, default_branch: str, name: str | None) -> Project:
        with self.lock:
            self._validate_path_available(slug, group)
            if not is_valid_ref_name(default_branch):
                raise Refusal(400, {"default_branch": ["is invalid"]})
            project_id = self.allocate_id("project")
            project = Project(
                instance=self,
                id=project_id,
                slug=slug,
                name=name or slug,
                parent=group,
                visibility=visibility,
                created_at=self.get_time(),
                repository=Repository(self.directory / f"{project_id}.git", default_branch),
            )
            self.projects[project_id] = self.paths[project.path.lower()] = project
            return project

    def move_project(self, project: Project, group: Group | None, slug: str) -> None:
        with self.lock:
            if (group, slug) != (project.parent, project.slug):
                self._validate_path_available(slug, group)
                project.parent, project.slug = group, slug
                self.paths[project.path.lower()] = project

    def protect_branch(self, project: Project, branch: str) -> Protection:
        return project.protections.setdefault(branch, Protection(self.allocate_id("protection"), branch))

    def add_label(self, owner: Namespace, name: str, color: str = "#6699cc", description: str | None = None) -> Label:
        owner.labels[name] = Label(self.allocate_id("label"), name, color, description, self.get_time(), owner)
        return owner.labels[name]

    def _validate_path_available(self, slug: str, parent: Group | None) -> None:
        _validate_slug(slug)
        path = (f"{parent.path}/{slug}" if parent else slug).lower()
        if path in self.paths and self.paths[path].path.lower() == path:
            raise Refusal(400, {"path": ["has already been taken"]})


def _validate_slug(slug: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,254}", slug, re.ASCII) or slug.endswith((".", ".git")):
        raise Refusal(400, {"path": ["can only include non-accented letters, digits, '_', '-' and '.'"]})
