"""A project in the GitLab simulator, with a maintainer, a guest and the bot user."""

from contextlib import ExitStack, closing, contextmanager

import pytest

from kit_core.gitlab.client import GitLabClient
from kit_core.settings import GitLabSettings
from kit_simulator import gitlab


class HostedProject:
    """`server` and `project` are the simulator's objects. `gitlab` and `api` are the adapter, acting as `bot`."""

    def __init__(self, server, stack):
        self.server, self._stack = server, stack
        self.maintainer, self.guest = server.add_user("maintainer"), server.add_user("guest")
        self.bot = server.add_user("agency", bot=True)
        members = {self.maintainer: 40, self.bot: 30, self.guest: 10}
        self.project = server.add_project("group/team/shop", files={"README.md": "A shop.\n"}, members=members)
        self.gitlab = self.create_gitlab_client(self.bot.token)
        self.api = self.gitlab.get_project_api(self.project.id)
        self._clients_by_user = {}

    def create_gitlab_client(self, token, url=None, **options):
        settings = GitLabSettings(gitlab_url=url or self.server.url, gitlab_token=token)
        return self._stack.enter_context(closing(GitLabClient(settings, **options)))

    def send_request(self, method, path="", user=None, **fields):
        """Request `path` below the project as `user`, by default the maintainer, and return the JSON response."""
        user = user or self.maintainer
        if user not in self._clients_by_user:
            self._clients_by_user[user] = self.server.api(user)
        client = self._clients_by_user[user]
        response = client.request(method, f"/projects/{self.project.id}{path}", json=fields or None).raise_for_status()
        return response.json() if response.content else None

    def push_files(self, branch, files):
        return self.server.commit(self.project, self.maintainer, branch, files)

    def read_file(self, path, ref="main"):
        data = self.server.read_file(self.project, path, ref)
        return data and data.decode()

    @contextmanager
    def record_requests(self):
        """Yield a list that, after the block, contains the API requests made inside it."""
        start_index, requests = len(self.server.requests), []
        yield requests
        requests += list(self.server.requests)[start_index:]

    def build_environment(self, user, directory):
        return {
            "KIT_GITLAB_URL": self.server.url,
            "KIT_GITLAB_TOKEN": user.token,
            "KIT_DATA_DIR": str(directory / "kit"),
        }


@contextmanager
def serve_hosted_project(directory):
    """Yield a project whose GitLab is served under a URL prefix and reports an unreachable external URL."""
    with ExitStack() as stack:
        server = stack.enter_context(gitlab.GitLab(directory / "gitlab", sub_path="/code"))
        server.settings.external_url = "https://gitlab.invalid/code"
        yield HostedProject(server, stack)


def list_write_requests(requests):
    """Return the method and the project-relative path of each write in `requests`, such as "PUT issues/1"."""
    return [
        f"{request.method} {request.path.partition('/projects/')[2].partition('/')[2]}"
        for request in requests
        if request.method != "GET"
    ]


def list_note_bodies(issuable):
    return [note.body for note in issuable.notes.values() if not note.system]


@pytest.fixture
def hosted_project(tmp_path):
    with serve_hosted_project(tmp_path) as hosted_project:
        yield hosted_project
