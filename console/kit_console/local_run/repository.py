"""Opens sandboxed checkouts of a user's local repository, for commands that need neither GitLab nor a database.

The user's working tree, index and refs are only read. All writes go to a bare copy in the data directory.
"""

import asyncio
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kit_core.domain.definitions import Definitions
from kit_core.errors import KitError
from kit_core.formats.files import read_slopkit_directory
from kit_core.formats.loader import load_definitions
from kit_core.git import AUTHOR_EMAIL, AUTHOR_NAME, GitError, Remote, Repository
from kit_core.settings import PathSettings, get_known_secrets, load_settings
from kit_worker.checkout import Checkout, CheckoutManager, CheckoutSettings, CleanCheckout
from kit_worker.checkout.guest_git_client import CheckoutPosition
from kit_worker.checkout.provisioning import (
    LogCallback,
    ProvisioningContext,
    provision_checkout,
    run_project_services,
    start_project_sandbox,
)
from kit_worker.checkout.setup_plan import SetupPlanCache
from kit_worker.checkout.volumes import get_lane_volume_name
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import SandboxBackend
from kit_worker.sandbox.settings import SandboxSettings

_PROJECT_PATH_PATTERN = re.compile(r"(?:\w+://[^/]+/|[^/:]+:)(.+?)(?:\.git)?/?")


async def _discard_log(text: str) -> None:
    pass


@dataclass(frozen=True, slots=True)
class LocalRepository:
    """One commit of a user's repository, and the dependencies that open checkouts of it."""

    root: Path
    branch: str  # the current branch, which substitutes for the default branch
    head: str
    repo: Repository  # the bare copy, whose remote is the user's repository
    definitions: Definitions  # always the working tree's, so that a config can be tried before it is committed
    secrets: frozenset[str]
    project_id: int
    project_path: str | None  # the path in the URL of `origin`, which selects private registries
    checkouts: CheckoutManager
    backend: SandboxBackend
    settings: SandboxSettings

    @asynccontextmanager
    async def open_lane(self) -> AsyncIterator[str]:
        """Yield a new lane's name. Its checkouts share their files, which are deleted when the block ends."""
        lane = f"local:{uuid.uuid4().hex}"
        try:
            yield lane
        finally:
            await asyncio.shield(self.checkouts.delete_checkout(self.project_id, lane))

    @asynccontextmanager
    async def open_checkout(
        self,
        lane: str,
        *,
        job: str,
        start: str | None = None,
        branch: str | None = None,
        log: LogCallback = _discard_log,
    ) -> AsyncIterator[Checkout]:
        async with self.checkouts.open_checkout(
            self.repo,
            self.project_id,
            lane,
            start_sha=start or self.head,
            target_sha=self.head,
            branch=branch or self.branch,
            target_branch=self.branch,
            default_sha=self.head,
            config=self.definitions.config,
            job_key=job,
            project_path=self.project_path,
            log=log,
        ) as checkout:
            yield checkout

    @asynccontextmanager
    async def open_clean_checkout(self, log: LogCallback) -> AsyncIterator[CleanCheckout]:
        """Yield a new sandbox in which `setup` has run without a cached result, and the services have started."""
        config = self.definitions.config
        context = ProvisioningContext(
            self.project_id,
            self.project_path,
            self.repo,
            self.head,
            config,
            log,
            self.backend,
            self.settings,
            SetupPlanCache(),
        )
        async with (
            self.open_lane() as lane,
            start_project_sandbox(context, get_lane_volume_name(self.project_id, lane)) as git_client,
        ):
            _, setup = await provision_checkout(
                context, git_client, CheckoutPosition(self.head, self.branch, {self.branch: self.head}), None
            )
            async with run_project_services(context, git_client.sandbox, setup) as setup_result:
                yield CleanCheckout(git_client.sandbox, setup_result)


@dataclass(frozen=True, slots=True)
class LocalCheckout:
    local_repository: LocalRepository
    checkout: Checkout

    @property
    def repo(self) -> Repository:
        return self.local_repository.repo

    @property
    def definitions(self) -> Definitions:
        return self.local_repository.definitions


@asynccontextmanager
async def open_local_checkout(
    path: Path, *, should_include_working_tree: bool, log: LogCallback = _discard_log
) -> AsyncIterator[LocalCheckout]:
    """Yield a temporary checkout. It is provisioned in the background, so await its `wait_until_ready()`."""
    source = await load_local_repository(path, should_include_working_tree=should_include_working_tree)
    async with source.open_lane() as lane, source.open_checkout(lane, job=lane, log=log) as checkout:
        yield LocalCheckout(source, checkout)


async def load_local_repository(path: Path, *, should_include_working_tree: bool) -> LocalRepository:
    """Load the repository that contains `path`, at HEAD.

    With `should_include_working_tree`, its head also has every change that `git add --all` would stage.
    """
    root = find_git_root(path)
    head = run_local_git(root, "rev-parse", "--verify", "--quiet", "HEAD^{commit}", check=False)
    if not head:
        raise KitError(f"The repository at {root} has no commit yet. Create one first.")
    definitions = load_definitions(read_slopkit_directory(root))
    sandbox_settings, data_dir = load_settings(SandboxSettings), get_local_data_directory()
    project_id = int(hashlib.sha256(bytes(root)).hexdigest()[:8], 16)
    repo = await Repository.open_bare(data_dir / "repositories" / f"{project_id}.git", Remote(str(root)))
    await repo.fetch_commit(head)
    if should_include_working_tree:
        head = await asyncio.to_thread(_commit_working_tree, root, head, repo.path)
    secrets = get_known_secrets() | sandbox_settings.get_secrets()
    backend = create_sandbox_backend(sandbox_settings, data_dir)
    checkouts = CheckoutManager(backend, sandbox_settings, load_settings(CheckoutSettings), secrets)
    if (
        sandbox_settings.sandbox != "kubernetes"
    ):  # a cluster's volumes are shared, and only workers know which are in use
        await checkouts.collect_garbage(datetime.now(UTC), retained_lanes=())
    branch = run_local_git(root, "branch", "--show-current") or "main"
    origin_match = _PROJECT_PATH_PATTERN.fullmatch(run_local_git(root, "remote", "get-url", "origin", check=False))
    project_path = origin_match[1] if origin_match else None
    return LocalRepository(
        root, branch, head, repo, definitions, secrets, project_id, project_path, checkouts, backend, sandbox_settings
    )


def get_local_data_directory() -> Path:
    return load_settings(PathSettings).data_dir / "local"


def find_git_root(path: Path) -> Path:
    if not path.exists():
        raise KitError(f"{path} does not exist.")
    try:
        return Path(run_local_git(path if path.is_dir() else path.parent, "rev-parse", "--show-toplevel"))
    except GitError as error:
        if "not a git repository" in str(error):
            raise KitError(f"{path.resolve()} is not in a git repository.") from None
        raise


def run_local_git(
    directory: Path, *args: str, check: bool = True, stdin: str = "", env: Mapping[str, str] | None = None
) -> str:
    """Run git in `directory` and return its output. With `check`, raise GitError for a nonzero exit code.

    The user's git configuration applies, because it defines ignored files and line-ending conversion.
    """
    try:
        process = subprocess.run(
            ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-c", "core.splitIndex=false", *args],
            cwd=directory,
            env={**os.environ, "LC_ALL": "C", **(env or {})},
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
        )
    except FileNotFoundError:
        raise GitError("git is not installed. Kit Agency needs git 2.38 or later.") from None
    if check and process.returncode:
        raise GitError(f"git {args[0]} failed in {directory}: {' '.join(process.stderr.split())}")
    return process.stdout.removesuffix("\n")


def _commit_working_tree(root: Path, head: str, bare_path: Path) -> str:
    """Commit the working tree on top of `head` into `bare_path`, and return the SHA, or `head` if nothing changed.

    A temporary index and object directory keep the user's repository unchanged.
    """
    index_path, objects_path = run_local_git(
        root, "rev-parse", "--path-format=absolute", "--git-path", "index", "--git-path", "objects"
    ).split("\n")
    with tempfile.TemporaryDirectory(dir=bare_path) as temporary_directory:
        if os.path.exists(index_path):
            # copy2 keeps the modification time, which git needs to detect racily clean entries.
            shutil.copy2(index_path, f"{temporary_directory}/index")
        os.mkdir(f"{temporary_directory}/info")
        Path(temporary_directory, "info/alternates").write_bytes(os.fsencode(objects_path))
        env = {"GIT_INDEX_FILE": f"{temporary_directory}/index", "GIT_OBJECT_DIRECTORY": temporary_directory}
        run_local_git(root, "add", "--all", env=env)
        tree = run_local_git(root, "write-tree", env=env)
        if tree == run_local_git(root, "rev-parse", f"{head}^{{tree}}"):
            return head
        # With a fixed date, identical files give the same SHA, so the cached result of `setup` applies.
        for identity in ("AUTHOR", "COMMITTER"):
            env |= {
                f"GIT_{identity}_NAME": AUTHOR_NAME,
                f"GIT_{identity}_EMAIL": AUTHOR_EMAIL,
                f"GIT_{identity}_DATE": "@0 +0000",
            }
        commit = run_local_git(
            root, "commit-tree", "--no-gpg-sign", "-p", head, "-m", "The working tree", tree, env=env
        )
        run_local_git(
            root,
            "pack-objects",
            "--revs",
            "--quiet",
            f"{bare_path}/objects/pack/pack",
            stdin=f"{commit}\n^{head}\n",
            env=env,
        )
        return commit
