"""Fixtures for the simulator's own tests: a project with three members, a webhook receiver and a git client."""

import os
import subprocess
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from kit_simulator.gitlab import GitLab
from kit_simulator.gitlab.users import DEVELOPER, GUEST, MAINTAINER
from kit_simulator.serving import serve_in_thread


class ManualClock:
    def __init__(self):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)

    def __call__(self):
        return self.now

    def advance(self, **duration):
        self.now += timedelta(**duration)


class SimulatorHarness:
    """The simulator and the clock that the tests of one module share."""

    def __init__(self, gitlab, clock):
        self.gitlab = gitlab
        self.clock = clock
        self.project_count = 0

    def get_or_create_user(self, username, **options):
        return self.gitlab.state.find_user(username) or self.gitlab.add_user(username, **options)


class SimulatedProject:
    """A project with one webhook. `maintainer`, `bot` and `guest` are API clients with the project as base URL."""

    def __init__(self, harness, path, receiver_url):
        self._gitlab = harness.gitlab
        self.users = SimpleNamespace(
            maintainer=harness.get_or_create_user("maintainer"),
            bot=harness.get_or_create_user("bot", bot=True),
            guest=harness.get_or_create_user("guest"),
        )
        members = {self.users.maintainer: MAINTAINER, self.users.bot: DEVELOPER, self.users.guest: GUEST}
        self.project = self._gitlab.add_project(path, {"README.md": "one\ntwo\nthree\n"}, members)
        self.hook = self._gitlab.add_hook(self.project, f"{receiver_url}/200", token="secret")
        self.maintainer = self._create_client(self.users.maintainer)
        self.bot = self._create_client(self.users.bot)
        self.guest = self._create_client(self.users.guest)
        self._consumed_count = 0

    def _create_client(self, user):
        client = self._gitlab.api(user)
        client.base_url = f"{client.base_url}projects/{self.project.id}"
        return client

    def commit_files(self, branch, files, message="Change files"):
        return self._gitlab.commit(self.project, self.users.maintainer, branch, files, message)

    def open_merge_request(self, branch="feature", files=None, client=None, **fields):
        """Commit `files` to `branch` and open a merge request through `client`, by default as the maintainer."""
        self.commit_files(branch, files or {f"{branch}.txt": "new\n"})
        parameters = {"source_branch": branch, "target_branch": "main", "title": "A feature", **fields}
        return (client or self.maintainer).post("merge_requests", json=parameters).raise_for_status().json()

    def get_merge_request(self, iid=1):
        return self.maintainer.get(f"merge_requests/{iid}").json()

    def consume_deliveries(self):
        """Wait for pending webhooks, and return the project's deliveries since the previous call."""
        self._gitlab.wait_for_hooks()
        deliveries = [delivery for delivery in self._gitlab.deliveries if delivery.hook.project is self.project]
        new_deliveries = deliveries[self._consumed_count :]
        self._consumed_count = len(deliveries)
        return new_deliveries

    def consume_events(self, kind=None):
        """Consume all new deliveries and return their payloads, filtered by `object_kind` if `kind` is given."""
        payloads = [delivery.payload for delivery in self.consume_deliveries()]
        return [payload for payload in payloads if kind in (None, payload["object_kind"])]


class GitClient:
    """Runs git in `directory` without the user's configuration."""

    def __init__(self, home_directory):
        self.directory = home_directory / "clone"
        self.directory.mkdir()
        identity = {f"GIT_{role}_{key}": "someone" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
        self._env = {"PATH": os.environ["PATH"], "HOME": str(home_directory), "GIT_TERMINAL_PROMPT": "0", **identity}

    def run_command(self, *args):
        """Run git, assert that it succeeds and return its stdout."""
        process = self._run_process(args)
        assert process.returncode == 0, process.stderr
        return process.stdout.strip()

    def run_failing_command(self, *args):
        """Run git, assert that it fails and return its stderr."""
        process = self._run_process(args)
        assert process.returncode != 0, process.stderr
        return process.stderr

    def commit_file(self, path="a.txt", content=b"a\n"):
        """Write `content` to `path`, commit all changes and return the SHA."""
        (self.directory / path).write_bytes(content)
        self.run_command("add", ".")
        self.run_command("commit", "-m", "Add a file")
        return self.run_command("rev-parse", "HEAD")

    def _run_process(self, args):
        return subprocess.run(["git", *args], cwd=self.directory, env=self._env, capture_output=True, text=True)


@pytest.fixture(scope="session")
def hook_receiver_url():
    """The URL of a server that responds to `POST /<status>` with that status."""

    async def handle_request(request):
        return PlainTextResponse("received", request.path_params["status"])

    with serve_in_thread(Starlette(routes=[Route("/{status:int}", handle_request, methods=["POST"])])) as url:
        yield url


@pytest.fixture(scope="module")
def simulator_harness(tmp_path_factory):
    clock = ManualClock()
    with GitLab(tmp_path_factory.mktemp("gitlab"), clock=clock) as gitlab:
        yield SimulatorHarness(gitlab, clock)


@pytest.fixture
def gitlab_simulator(simulator_harness):
    """The module's simulator. Its faults are cleared and its settings restored after the test."""
    gitlab = simulator_harness.gitlab
    original_settings = asdict(gitlab.settings)
    yield gitlab
    gitlab.faults.clear()
    gitlab.wait_for_hooks()
    for name, value in original_settings.items():
        setattr(gitlab.settings, name, value)


@pytest.fixture
def simulated_project(simulator_harness, gitlab_simulator, hook_receiver_url):
    simulator_harness.project_count += 1
    return SimulatedProject(simulator_harness, f"demo{simulator_harness.project_count}/shop", hook_receiver_url)


@pytest.fixture
def git_client(tmp_path):
    return GitClient(tmp_path)
