"""Names, initializes and garbage-collects the volumes of checkouts.

There are three kinds, distinguished by the prefix of their names:

- `p-`: a project's prepared volume. It is provisioned from the default branch alone, and is never opened afterwards.
- `l-`: a lane's volume, which persists between the lane's jobs.
- `t-`: a temporary volume, for one clean checkout or for building a prepared volume.

Lane volumes and clean checkouts start as copies of the prepared volume, so nothing that an agent wrote can reach
another lane or a check.
"""

import asyncio
import fcntl
import hashlib
import json
import math
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import structlog
from cachetools import TTLCache

from kit_core.errors import KitError
from kit_worker.async_tasks import run_in_background
from kit_worker.checkout.guest_git_client import CheckoutPosition, PreparedVolume, VolumeContents
from kit_worker.checkout.provisioning import ProvisioningContext, provision_checkout, start_project_sandbox
from kit_worker.checkout.settings import CheckoutSettings
from kit_worker.sandbox.interface import SandboxBackend

log = structlog.get_logger()

_PREPARED_VOLUME_NAME = re.compile(r"p-(?P<project_id>\d+)-[0-9a-f]{16}-(?P<timestamp>[0-9a-f]{8})")
_MAX_TEMPORARY_IDLE_TIME = timedelta(hours=12)
# A job that started before the default branch moved may still copy an outdated prepared volume.
_OUTDATED_GRACE_PERIOD = timedelta(minutes=10)
_PREPARATION_RETRY_SECONDS = 600
_LOCK_HEARTBEAT_TIMEOUT_SECONDS = 30
_LOCK_POLL_INTERVAL_SECONDS = 0.05
_SMALL_REPOSITORY_BYTES = 4 * 2**20


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def get_lane_volume_name(project_id: int, lane: str) -> str:
    return f"l-{project_id}-{_compute_digest(lane)}"


def select_garbage_volumes(
    last_use_times: Mapping[str, datetime],
    now: datetime,
    retained_volumes: Collection[str],
    settings: CheckoutSettings,
    *,
    is_disk_full: bool = False,
) -> list[str]:
    """Return the names of the volumes in `last_use_times` to delete, never one of `retained_volumes`.

    They are the expired volumes, then the least recently used ones beyond `settings.checkout_keep_count`. If
    `is_disk_full`, they include the older half of the remaining lane volumes and prepared volumes.
    """
    max_age = timedelta(days=settings.checkout_keep_days)
    prepared_matches = sorted(
        filter(None, map(_PREPARED_VOLUME_NAME.fullmatch, last_use_times)),
        key=lambda match: (match["timestamp"], last_use_times[match.string]),
    )
    newest_name_by_project = {match["project_id"]: match.string for match in prepared_matches}

    def is_expired(name: str) -> bool:
        idle_time = now - last_use_times[name]
        if match := _PREPARED_VOLUME_NAME.fullmatch(name):
            created_at = datetime.fromtimestamp(int(match["timestamp"], 16), UTC)
            is_outdated = now - created_at > max_age or newest_name_by_project[match["project_id"]] != name
            return is_outdated and idle_time > _OUTDATED_GRACE_PERIOD
        return idle_time > (max_age if name.startswith("l-") else _MAX_TEMPORARY_IDLE_TIME)

    idle_names = sorted(
        (name for name in last_use_times if name not in retained_volumes), key=last_use_times.__getitem__
    )
    expired_names = [name for name in idle_names if is_expired(name)]
    # An unexpired volume of any other kind may belong to another worker's running check.
    evictable_names = [name for name in idle_names if not is_expired(name) and name.startswith(("l-", "p-"))]
    surplus_count = len(last_use_times) - len(expired_names) - settings.checkout_keep_count
    min_eviction_count = (len(evictable_names) + 1) // 2 if is_disk_full else 0
    return expired_names + evictable_names[: max(surplus_count, min_eviction_count)]


class VolumeManager:
    """Creates and deletes the volumes of one worker process, and tracks which of them the process is using."""

    def __init__(self, backend: SandboxBackend, settings: CheckoutSettings) -> None:
        self._backend = backend
        self._settings = settings
        self._reservation_counts: Counter[str] = Counter()
        # The name prefixes whose preparation failed recently.
        self._failed_prefixes: TTLCache[str, bool] = TTLCache(math.inf, _PREPARATION_RETRY_SECONDS)
        self._prepared_volumes: dict[int, PreparedVolume] = {}  # the most recently copied one, by project ID

    @contextmanager
    def reserve_volume(self, name: str) -> Iterator[None]:
        """Exclude the volume `name` from this process's garbage collection for the duration of the context."""
        self._reservation_counts[name] += 1
        try:
            yield
        finally:
            self._reservation_counts -= Counter([name])  # also removes a key whose count reaches zero

    @asynccontextmanager
    async def reserve_temporary_volume(self, project_id: int) -> AsyncIterator[str]:
        """Yield a new volume name, and delete that volume on exit, also after a cancellation."""
        name = f"t-{project_id}-{uuid.uuid4().hex[:20]}"
        with self.reserve_volume(name):
            try:
                yield name
            finally:
                await asyncio.shield(self.delete_volume(name))

    async def initialize_volume(self, project: ProvisioningContext, name: str) -> VolumeContents:
        """Create the volume `name` as a copy of the prepared volume, unless it exists, and return its contents.

        Nothing is copied for a small project without `setup`, or if the preparation or the copy fails. The backend
        then creates an empty volume when the sandbox starts.
        """
        existing_names = await self._backend.list_volumes()
        if name in existing_names:
            return "unknown"
        plan = await project.get_setup_plan(project.default_sha)
        if not plan.steps and plan.is_small_tree and await project.repo.get_size_bytes() < _SMALL_REPOSITORY_BYTES:
            return "empty"
        # The project's path determines which private registries `setup` could read.
        inputs = [project.path, str(project.repo.path), project.config.sandbox.image, plan.digests]
        prefix = f"p-{project.id}-{_compute_digest(inputs)}-"
        prepared_name = _find_newest_name(existing_names, prefix) or await self._ensure_prepared_volume(project, prefix)
        if not prepared_name:
            return "unknown"
        with self.reserve_volume(prepared_name):
            if not await self._backend.copy_volume(prepared_name, name):
                return "unknown"
        prepared_volume = self._prepared_volumes.get(project.id)
        if prepared_volume is None or prepared_volume.name != prepared_name:
            prepared_volume = self._prepared_volumes[project.id] = PreparedVolume(prepared_name)
        return prepared_volume

    async def collect_garbage(
        self, now: datetime, retained_volumes: Collection[str], *, is_disk_full: bool
    ) -> list[str]:
        """Delete the unreserved volumes that `select_garbage_volumes` selects, and return the deleted names."""
        last_use_times = await self._backend.list_volumes()
        protected_names = {*retained_volumes, *self._reservation_counts}
        names = select_garbage_volumes(last_use_times, now, protected_names, self._settings, is_disk_full=is_disk_full)
        # A job can reserve a volume while an earlier one is being deleted.
        return [name for name in names if name not in self._reservation_counts and await self.delete_volume(name)]

    async def delete_volume(self, name: str) -> bool:
        """Delete the volume `name`, and return whether that succeeded. A failure is logged, not raised."""
        try:
            await self._backend.delete_volume(name)
        except (KitError, OSError) as error:
            log.warning("Could not delete a volume; garbage collection will retry", volume=name, error=str(error))
            return False
        return True

    async def _ensure_prepared_volume(self, project: ProvisioningContext, prefix: str) -> str | None:
        """Return the name of a prepared volume with `prefix`, building it unless another job has just done so.

        Returns None if the build fails, or has failed within the last `_PREPARATION_RETRY_SECONDS`.
        """
        async with _hold_advisory_lock(project.repo.path / "preparing"):
            if prepared_name := _find_newest_name(await self._backend.list_volumes(), prefix):
                return prepared_name
            if prefix in self._failed_prefixes:
                return None
            prepared_name = await self._build_prepared_volume(project, prefix)
            if prepared_name is None:
                self._failed_prefixes[prefix] = True
            return prepared_name

    async def _build_prepared_volume(self, project: ProvisioningContext, prefix: str) -> str | None:
        """Provision the default branch on a temporary volume, and copy it to a new name with `prefix`.

        Returns that name, or None if `setup` or the copy fails.
        """
        await project.log("Preparing the project's environment from its default branch.")
        position = CheckoutPosition(project.default_sha, "prepared", {})
        async with self.reserve_temporary_volume(project.id) as temporary_name:
            async with start_project_sandbox(project, temporary_name, "empty") as guest_git:
                _, setup_result = await provision_checkout(project, guest_git, position, None)
                # Git rehashes each file whose mtime is in the same second as the index's, and would do so in every
                # copy. So the index is rewritten in the next second.
                if not (await project.get_setup_plan(project.default_sha)).is_small_tree:
                    await asyncio.sleep(1.02 - time.time() % 1)
                await guest_git.restore_checkout(position)  # also cleans the working tree, so that copies need not
            if setup_result is not None and not setup_result.is_success:
                return None
            prepared_name = f"{prefix}{int(time.time()):08x}"
            return prepared_name if await self._backend.copy_volume(temporary_name, prepared_name) else None


def _find_newest_name(names: Collection[str], prefix: str) -> str | None:
    """Return the newest of the prepared volume `names` with `prefix`. Each ends in a fixed-width timestamp."""
    return max((name for name in names if name.startswith(prefix)), default=None)


@asynccontextmanager
async def _hold_advisory_lock(path: Path) -> AsyncIterator[None]:
    """Serialize the context among the jobs and workers that share the lock file `path`, on a best-effort basis.

    The lock only avoids duplicate work, so it must not block forever. The kernel releases a dead holder's lock. A
    suspended holder stops updating the file's mtime, and a waiter then proceeds without the lock.
    """
    lock_fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)

    async def send_heartbeats() -> None:
        while True:
            os.utime(lock_fd)
            await asyncio.sleep(_LOCK_HEARTBEAT_TIMEOUT_SECONDS / 10)

    try:
        wait_start_time = time.time()
        while time.time() - max(wait_start_time, os.fstat(lock_fd).st_mtime) < _LOCK_HEARTBEAT_TIMEOUT_SECONDS:
            with suppress(BlockingIOError):
                fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(_LOCK_POLL_INTERVAL_SECONDS)
        async with run_in_background(send_heartbeats()):
            yield
    finally:
        os.close(lock_fd)
