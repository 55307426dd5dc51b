"""Opens a job's checkout on its lane's volume, collects its commits, and opens clean checkouts for checks."""

import asyncio
import errno
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime

from kit_core.disk import translate_full_disk
from kit_core.domain.config import Config
from kit_core.errors import DiskFullError
from kit_core.git import GitError, Repository
from kit_core.text.redaction import redact_secrets
from kit_worker.async_tasks import run_in_background
from kit_worker.checkout.commit_validator import CollectedCommits, CommitsRejectedError, CommitValidator
from kit_worker.checkout.deferred_sandbox import DeferredSandbox
from kit_worker.checkout.guest_git_client import CheckoutPosition, CorruptCheckoutError, GuestGitClient
from kit_worker.checkout.provisioning import (
    LogCallback,
    ProvisioningContext,
    provision_checkout,
    run_project_services,
    start_project_sandbox,
)
from kit_worker.checkout.settings import CheckoutSettings
from kit_worker.checkout.setup_plan import SetupPlanCache
from kit_worker.checkout.volumes import VolumeManager, get_lane_volume_name
from kit_worker.sandbox.disk import DiskStop
from kit_worker.sandbox.interface import CommandResult, DiskLimitError, Sandbox, SandboxBackend, SandboxError
from kit_worker.sandbox.remote import RemoteSandbox
from kit_worker.sandbox.settings import SandboxSettings

_GUEST_BUNDLE_PATH = "/tmp/kit-outgoing.bundle"
_FULL_DISK_RETRY_DELAYS_SECONDS = (0.25, 0.5, 1, 2, 4, 8)


@dataclass(frozen=True, slots=True)
class CleanCheckout:
    """A single-use sandbox at one commit, which holds nothing that an agent wrote outside that commit."""

    sandbox: Sandbox
    setup_result: CommandResult | None  # None if `setup` did not have to run


@dataclass(frozen=True, slots=True)
class ExportedCommits:
    """The commits that were read from a volume before it was deleted to reclaim its space."""

    job_key: str
    bundle: bytes


class Checkout:
    """A job's working copy in a sandbox.

    A background task starts the sandbox, provisions the files, runs the project's services and then keeps the sandbox
    open. Each method waits for the phase that it needs, and raises the task's error if the task has failed.

    If the sandbox is stopped for its disk usage (a disk stop), the task exports the job's commits before it deletes
    the volume, so that `collect_commits` and the job's next attempt still have them.
    """

    def __init__(
        self,
        project: ProvisioningContext,
        volumes: VolumeManager,
        validator: CommitValidator,
        position: CheckoutPosition,
        target_branch: str,
        job_key: str,
        exports_by_volume: dict[str, ExportedCommits],
    ) -> None:
        self._project = project
        self._volumes = volumes
        self._validator = validator
        self._position = position
        self._target_branch = target_branch
        self._job_key = job_key
        self._exports_by_volume = exports_by_volume  # shared with the manager, so that it outlives this checkout

        self._lifecycle_task: asyncio.Task[None] | None = None
        self._lifecycle_error: Exception | None = None
        self._sandbox_started = asyncio.Event()
        self._provisioning_finished = asyncio.Event()
        self._lifecycle_ended = asyncio.Event()
        self._guest_git: GuestGitClient | None = None
        self._git_lock = asyncio.Lock()  # parallel stages would otherwise fail on git's lock files
        self._disk_stop_bundle: bytes | CommitsRejectedError = b""
        self._is_disk_error_reported = False

        self.sandbox = DeferredSandbox(self._use_sandbox)
        self.is_resumed = False  # whether the volume held the files of an earlier attempt of this job
        self.setup_result: CommandResult | None = None

    @asynccontextmanager
    async def run_lifecycle(self, volume_name: str) -> AsyncIterator[None]:
        """Start the background task on `volume_name`. On exit, cancel it and wait until the sandbox has stopped."""
        task = self._lifecycle_task = asyncio.create_task(self._run_sandbox(volume_name))
        try:
            yield
        finally:
            self.close()
            await asyncio.gather(task, return_exceptions=True)

    def close(self) -> None:
        """Begin stopping the sandbox. Unmounting its volume can take seconds, which only `run_lifecycle` awaits."""
        # After a disk stop the task ends by itself, once it has reclaimed the space.
        if self._lifecycle_task and not self._get_disk_stop():
            self._lifecycle_task.cancel()
            self._lifecycle_task = None

    async def wait_until_ready(self) -> None:
        """Wait for the files, `setup` and the services. A failure of the last two is stored in `setup_result`."""
        async with self._use_guest_git(self._provisioning_finished):
            pass

    async def collect_commits(self) -> CollectedCommits:
        """Import the new commits of HEAD into the worker's repository, and validate them.

        After a call has raised a disk error, this returns the commits that were exported from the stopped sandbox.
        Raises CommitsRejectedError if they may not be pushed.
        """
        dirty_paths: list[str] = []
        if self._is_disk_error_reported:
            head = await self._collect_exported_commits()
        else:
            async with self._use_guest_git(self._provisioning_finished) as guest_git:
                head, dirty_paths = await self._collect_from_sandbox(guest_git)
        if head == self._validator.start_sha:
            return CollectedCommits(head, dirty_paths, b"")
        bundle = await self._project.repo.create_bundle(head, self._validator.known_shas)
        return CollectedCommits(head, dirty_paths, bundle)

    async def reset_to_commit(self, sha: str) -> None:
        """Reset the branch to `sha`, discarding all local commits and changes except ignored files."""
        async with self._use_guest_git(self._provisioning_finished) as guest_git, self._git_lock:
            await guest_git.restore_checkout(replace(self._position, head=sha), job_key=self._job_key)

    async def merge_target_branch(self) -> list[str]:
        """Merge the target branch into HEAD. Returns the conflicted paths, which are left for the agent to resolve."""
        message = f"Merge branch '{self._target_branch}' into {self._position.branch}"
        async with self._use_guest_git(self._provisioning_finished) as guest_git, self._git_lock:
            return await guest_git.merge_commit(self._validator.target_sha, message)

    @asynccontextmanager
    async def open_clean_checkout(self, sha: str) -> AsyncIterator[CleanCheckout]:
        """Yield a provisioned sandbox at `sha`, on a temporary volume that is deleted on exit."""
        project = self._project
        async with self._volumes.reserve_temporary_volume(project.id) as volume_name:
            volume_contents = await self._volumes.initialize_volume(project, volume_name)
            async with start_project_sandbox(project, volume_name, volume_contents) as guest_git:
                _, setup_result = await provision_checkout(project, guest_git, replace(self._position, head=sha), None)
                async with run_project_services(project, guest_git.sandbox, setup_result) as startup_result:
                    yield CleanCheckout(guest_git.sandbox, startup_result)

    def _get_disk_stop(self) -> DiskStop | None:
        return self._guest_git.sandbox.disk_stop if self._guest_git else None

    async def _run_sandbox(self, volume_name: str) -> None:
        """Run the sandbox until it stops or this task is cancelled. An error is stored in `_lifecycle_error`."""
        try:
            volume_contents = await self._volumes.initialize_volume(self._project, volume_name)
            async with start_project_sandbox(self._project, volume_name, volume_contents) as guest_git:
                self._guest_git = guest_git
                try:
                    await self._serve_until_stopped(volume_name, guest_git)
                finally:
                    if self._get_disk_stop():
                        await self._export_commits(guest_git)
        except Exception as error:
            self._lifecycle_error = translate_full_disk(error)
            await self._reclaim_volume(volume_name)
        finally:
            if not self._lifecycle_error:
                self._lifecycle_error = SandboxError("The sandbox is closed, since its job has ended.")
            for event in (self._sandbox_started, self._provisioning_finished, self._lifecycle_ended):
                event.set()

    async def _serve_until_stopped(self, volume_name: str, guest_git: GuestGitClient) -> None:
        self.sandbox.attach_sandbox(guest_git.sandbox)
        self._sandbox_started.set()
        self.is_resumed, setup_result = await provision_checkout(
            self._project, guest_git, self._position, self._job_key
        )
        self._exports_by_volume.pop(volume_name, None)  # the volume has these commits again
        async with run_project_services(self._project, guest_git.sandbox, setup_result) as startup_result:
            self.setup_result = startup_result
            self._provisioning_finished.set()
            await guest_git.sandbox.raise_when_stopped()

    async def _export_commits(self, guest_git: GuestGitClient) -> None:
        """Store a bundle of the job's commits, or the error that prevented reading it, in `_disk_stop_bundle`."""
        max_bytes = self._validator.settings.commit_limit_mb * 2**20
        try:
            self._disk_stop_bundle = await guest_git.export_commits(
                self._job_key, self._position.head, self._validator.known_shas, max_bytes
            )
        except (OSError, SandboxError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            self._disk_stop_bundle = CommitsRejectedError(
                f"The commits could not be read from the stopped sandbox: {reason}."
            )

    async def _reclaim_volume(self, volume_name: str) -> None:
        """Delete `volume_name` if a disk stop requires it, and keep its exported commits for the job's next attempt."""
        disk_stop, bundle = self._get_disk_stop(), self._disk_stop_bundle
        if not (disk_stop and disk_stop.should_reclaim):
            return
        if isinstance(bundle, CommitsRejectedError):
            if isinstance(disk_stop.error, DiskFullError):
                return  # the job did not exceed its own limit, and the volume has the only copy of its commits
        elif bundle:
            self._exports_by_volume[volume_name] = ExportedCommits(self._job_key, bundle)
        await self._volumes.delete_volume(volume_name)

    @asynccontextmanager
    async def _use_guest_git(self, phase_event: asyncio.Event) -> AsyncIterator[GuestGitClient]:
        """Yield the client once `phase_event` is set. A disk error is raised only after the commits are exported."""
        await phase_event.wait()
        try:
            if self._lifecycle_error:
                raise self._lifecycle_error
            assert self._guest_git
            yield self._guest_git
        except (SandboxError, DiskFullError) as error:
            if disk_stop := self._get_disk_stop():
                await self._lifecycle_ended.wait()
                self._is_disk_error_reported = True
                raise disk_stop.error from None  # also if this call only observed that the sandbox stopped
            is_disk_error = isinstance(error, DiskLimitError | DiskFullError)
            self._is_disk_error_reported = is_disk_error and error is self._lifecycle_error
            raise

    @asynccontextmanager
    async def _use_sandbox(self) -> AsyncIterator[RemoteSandbox]:
        async with self._use_guest_git(self._sandbox_started) as guest_git:
            yield guest_git.sandbox

    async def _collect_exported_commits(self) -> str:
        """Import and validate `_disk_stop_bundle`, and return the accepted head."""
        bundle = self._disk_stop_bundle
        if isinstance(bundle, CommitsRejectedError):
            raise bundle
        try:
            head = await _import_bundle_with_retries(self._project.repo, bundle) if bundle else self._position.head
            return await self._validator.validate_commits(head)
        except (GitError, CommitsRejectedError) as error:
            raise CommitsRejectedError(redact_secrets(str(error), self._validator.secrets)) from None

    async def _collect_from_sandbox(self, guest_git: GuestGitClient) -> tuple[str, list[str]]:
        """Return the accepted head and the paths with uncommitted changes."""
        # On a large checkout, `git status` takes as long as the whole validation, so they run concurrently.
        async with self._git_lock, run_in_background(guest_git.list_dirty_paths()) as (dirty_paths_task,):
            try:
                guest_head = await self._import_guest_head(guest_git)
                accepted_head = await self._validator.validate_commits(guest_head)
                dirty_paths = await dirty_paths_task
                if accepted_head != guest_head:
                    await guest_git.move_branch(self._position.branch, accepted_head)
                    await self._project.log("Pushed commits were rewritten. The result is kept on top of them instead.")
            except (CorruptCheckoutError, GitError, CommitsRejectedError) as error:
                raise CommitsRejectedError(redact_secrets(str(error), self._validator.secrets)) from None
        return accepted_head, dirty_paths

    async def _import_guest_head(self, guest_git: GuestGitClient) -> str:
        """Import the new commits of the sandbox's HEAD into the worker's repository, and return its SHA."""
        repo = self._project.repo
        response = await guest_git.create_bundle(_GUEST_BUNDLE_PATH, self._validator.known_shas)
        if response.has_bundle:
            return await repo.import_bundle(await self._read_guest_bundle(guest_git))
        if not response.head or not await repo.find_present_commits([response.head]):
            raise CommitsRejectedError("The checkout's HEAD is not a commit.")
        return response.head

    async def _read_guest_bundle(self, guest_git: GuestGitClient) -> bytes:
        limit_mb = self._validator.settings.commit_limit_mb
        try:
            return await guest_git.sandbox.read_file(_GUEST_BUNDLE_PATH, max_bytes=limit_mb * 2**20)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise CommitsRejectedError(
                    f"The commits add more than the limit of {limit_mb} MB. {self._validator.rewrite_instructions}"
                ) from None
            raise CorruptCheckoutError(f"The commits cannot be read from the checkout: {error.strerror}") from None


async def _discard_log_message(message: str) -> None:
    pass


class CheckoutManager:
    """Opens and deletes the checkouts of one worker process. `secrets` are the values that no commit may contain."""

    def __init__(
        self,
        backend: SandboxBackend,
        sandbox_settings: SandboxSettings,
        settings: CheckoutSettings,
        secrets: Collection[str],
    ) -> None:
        self._backend = backend
        self._sandbox_settings = sandbox_settings
        self._settings = settings
        self._secrets = frozenset(filter(None, secrets)) | sandbox_settings.get_secrets()
        self._volumes = VolumeManager(backend, settings)
        self._setup_plans = SetupPlanCache()
        self._exports_by_volume: dict[str, ExportedCommits] = {}  # in memory, since the disk may be full

    @asynccontextmanager
    async def open_checkout(
        self,
        repo: Repository,
        project_id: int,
        lane: str,
        *,
        start_sha: str,
        target_sha: str,
        branch: str,
        target_branch: str,
        default_sha: str,
        config: Config,
        job_key: str,
        checkpoint: bytes | None = None,
        project_path: str | None = None,
        ci_path: str | None = None,
        log: LogCallback = _discard_log_message,
    ) -> AsyncIterator[Checkout]:
        """Yield a checkout of `branch` on the volume of `lane`, while its sandbox starts in the background.

        `start_sha`, `target_sha` and `default_sha` are the pushed heads of `branch`, `target_branch` and the default
        branch. If the volume was last used with the same `job_key` and `start_sha`, its files are kept. `checkpoint`
        is a bundle from an earlier attempt, whose commits are imported into `repo` before this yields.
        """
        project = ProvisioningContext(
            id=project_id,
            path=project_path,
            repo=repo,
            default_sha=default_sha,
            config=config,
            log=log,
            backend=self._backend,
            settings=self._sandbox_settings,
            setup_plans=self._setup_plans,
        )
        validator = CommitValidator(
            repo, start_sha, target_sha, default_sha, config, ci_path, self._secrets, self._settings
        )
        # Resuming from files that are based on another `start_sha` would revert what a user has pushed since.
        job_key = f"{job_key} {start_sha}"
        volume_name = get_lane_volume_name(project_id, lane)
        head = await _restore_commits(project, checkpoint, start_sha) if checkpoint else start_sha
        if (export := self._exports_by_volume.get(volume_name)) and export.job_key == job_key:
            head = await _restore_commits(project, export.bundle, head)
        position = CheckoutPosition(head, branch, {branch: start_sha, target_branch: target_sha})
        checkout = Checkout(
            project, self._volumes, validator, position, target_branch, job_key, self._exports_by_volume
        )
        with self._volumes.reserve_volume(volume_name):
            async with checkout.run_lifecycle(volume_name):
                yield checkout

    async def delete_checkout(self, project_id: int, lane: str) -> None:
        await self._backend.delete_volume(get_lane_volume_name(project_id, lane))

    async def collect_garbage(
        self, now: datetime, retained_lanes: Collection[tuple[int, str]], *, is_disk_full: bool = False
    ) -> list[str]:
        """Delete expired, surplus and orphaned volumes, and return their names.

        The volumes of `retained_lanes`, which are pairs of a project ID and a lane, are never deleted.
        """
        retained_volumes = {get_lane_volume_name(project_id, lane) for project_id, lane in retained_lanes}
        for volume_name in self._exports_by_volume.keys() - retained_volumes:
            del self._exports_by_volume[volume_name]
        return await self._volumes.collect_garbage(now, retained_volumes, is_disk_full=is_disk_full)


async def _import_bundle_with_retries(repo: Repository, bundle: bytes) -> str:
    """Import `bundle`, retrying on a full disk, since a deleted volume's space is freed in the background."""
    for delay_seconds in _FULL_DISK_RETRY_DELAYS_SECONDS:
        with suppress(DiskFullError):
            return await repo.import_bundle(bundle)
        await asyncio.sleep(delay_seconds)
    return await repo.import_bundle(bundle)


async def _restore_commits(project: ProvisioningContext, bundle: bytes, base_sha: str) -> str:
    """Import `bundle` and return its head if that descends from `base_sha`. Otherwise return `base_sha`."""
    try:
        bundle_head = await project.repo.import_bundle(bundle)
    except GitError as error:
        await project.log(f"The saved commits could not be restored: {error}")
        return base_sha
    if await project.repo.is_ancestor(base_sha, bundle_head):
        return bundle_head
    if not await project.repo.is_ancestor(bundle_head, base_sha):
        await project.log("The branch has moved since this job's commits were saved, so they are not restored.")
    return base_sha
