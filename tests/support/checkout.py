"""A harness that opens checkouts in real sandboxes, with no GitLab or database."""

from contextlib import asynccontextmanager
from itertools import count

import pytest

from kit_core.domain.config import Config
from kit_core.git import Remote, Repository
from kit_worker.checkout import CheckoutManager, CheckoutSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.settings import SandboxSettings
from tests.support.git import OriginRepository

OPERATOR_SECRET = "operators-own-secret"


class CheckoutHarness:
    """An origin repository with the branches `main` and `work`, and a `CheckoutManager` for it."""

    def __init__(self, directory):
        self.directory = directory
        self.origin = OriginRepository(directory / "origin")
        self.origin.commit_files({"app.txt": "one\n", ".gitignore": "ignored/\n", "requirements.txt": "a\n"}, "First")
        self.origin.run_git("branch", "work")
        self.backend = create_sandbox_backend(SandboxSettings(), directory / "data")
        self.checkouts = self.create_checkout_manager()
        self.log_messages = []
        self._job_numbers = count()

    def create_checkout_manager(self, **settings):
        return CheckoutManager(self.backend, SandboxSettings(), CheckoutSettings(**settings), {OPERATOR_SECRET})

    def push_files(self, branch, files, message="Change"):
        """Commit `files` to `branch` of the origin, and return the SHA."""
        self.origin.run_git("checkout", "-q", branch)
        return self.origin.commit_files(files, message)

    def count_setup_runs(self):
        return sum(message.startswith("Running `setup`") for message in self.log_messages)

    @asynccontextmanager
    async def open_checkout(self, lane="mr/1", *, job=None, checkouts=None, config=None, own="own.git", **options):
        """Fetch both branches, and yield a ready checkout of `work`. Sets `repo`, `start_sha` and `target_sha`.

        `job` defaults to a new job key. `own` is the directory name of the worker's bare repository.
        """

        async def append_log_message(message):
            self.log_messages.append(message)

        self.repo = await Repository.open_bare(self.directory / own, Remote(str(self.origin.path)))
        heads = await self.repo.fetch_branches("main", "work")
        self.start_sha = heads["work"]
        self.target_sha = heads["main"]
        async with (checkouts or self.checkouts).open_checkout(
            self.repo,
            1,
            lane,
            start_sha=self.start_sha,
            target_sha=self.target_sha,
            default_sha=self.target_sha,
            branch="kit/été#1",
            target_branch="main",
            config=Config.model_validate(config or {}),
            job_key=job or str(next(self._job_numbers)),
            log=append_log_message,
            **options,
        ) as checkout:
            await checkout.wait_until_ready()
            yield checkout


async def run_checkout_command(checkout, command):
    """Run the shell `command` in the sandbox of `checkout`, assert that it succeeds, and return its output."""
    result = await checkout.sandbox.run_command(f"set -e; {command}")
    assert result.is_success, result.output
    return result.output.strip()


@pytest.fixture
async def checkout_harness(tmp_path):
    harness = CheckoutHarness(tmp_path)
    yield harness
    for name in await harness.backend.list_volumes():
        await harness.backend.delete_volume(name)
