"""Stores volumes as host directories that all workers on the host can share.

    <name>/hold         A FIFO. A running sandbox holds its flock, and a write to it asks that sandbox to exit.
    <name>/own/files    The files that the sandbox writes: the overlay's upper directory, if there are layers.
    <name>/own/work     The overlay's work directory.
    <name>/own/scratch  The sandbox's /tmp and /dev/shm, which are emptied after each use.
    <name>/layers/      Numbered symlinks to the read-only layers under `own/files`.
    .layers/            The layers. Each is immutable, and is kept while any volume links to it.
    .trash/             Directories that a background process is deleting.
    .lock               Serializes all changes to this layout.

The worker never follows a path that an agent created: it only renames these directories, and `rm` deletes them.
"""

import fcntl
import os
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from kit_worker.sandbox.interface import validate_volume_name

_MAX_LAYER_COUNT = 12
_SANDBOX_OWNED_DIRECTORIES = ("own", "own/files", "own/work", "own/scratch", "own/scratch/tmp", "own/scratch/shm")
# chmod is for directories that an agent, Go's module cache or overlayfs made read-only. Neither program follows links.
_EMPTY_TRASH_SCRIPT = "cd -- \"$1\" && { nice flock . sh -c 'rm -rf ./* || { chmod -R u+rwX .; rm -rf ./*; }' & }"


class HostVolumeStore:
    """The volumes under `root`, owned by `owner_uid` or else by this process's user. The methods block on I/O."""

    def __init__(self, root: Path, owner_uid: int | None) -> None:
        self.root = root
        self._owner_uid = owner_uid
        self._layer_directory = root / ".layers"
        self._trash_directory = root / ".trash"

    def get_directory(self, volume_name: str) -> Path:
        return self.root / validate_volume_name(volume_name)

    def get_identity(self, volume_name: str) -> int | None:
        """Return a value that distinguishes the volume from a later one named `volume_name`, or None if missing."""
        with suppress(FileNotFoundError):
            return (self.get_directory(volume_name) / "hold").stat().st_ctime_ns
        return None

    def get_last_use_times(self) -> dict[str, datetime]:
        with self._lock_store():
            directories = [fifo_path.parent for fifo_path in self.root.glob("*/hold")]
            return {directory.name: datetime.fromtimestamp(directory.stat().st_mtime, UTC) for directory in directories}

    def list_layers(self, volume_name: str) -> list[Path]:
        """Return the layers of `volume_name`, lowest first. A crash in `share_layers` can leave a dangling link."""
        links = sorted((self.get_directory(volume_name) / "layers").iterdir())
        return [link.resolve() for link in links if link.exists()]

    def acquire_volume(self, volume_name: str) -> BinaryIO | None:
        """Lock `volume_name`, created if missing, and return the locked file.

        If a sandbox holds the lock, ask that sandbox to exit and return None.
        """
        directory = self.get_directory(volume_name)
        with self._lock_store():
            self._create_layout(directory)
            if lock_file := _try_lock_volume(directory, should_evict=True):
                self._clear_scratch(directory)
            return lock_file

    def release_volume(self, volume_name: str) -> None:
        """Record the use of `volume_name` and delete its temporary files, unless it is deleted or locked again.

        `acquire_volume` repeats this work, so an OSError, as on a full disk, is ignored and cannot mask a job's result.
        """
        directory = self.get_directory(volume_name)
        with suppress(OSError), self._lock_store():
            if lock_file := _try_lock_volume(directory, should_evict=False):
                with lock_file:
                    self._clear_scratch(directory)

    def share_layers(self, source_name: str, volume_name: str) -> bool:
        """Turn the files of `source_name` into a new layer, and create `volume_name` on all of the source's layers.

        Returns False if the source is in use, or would exceed `_MAX_LAYER_COUNT`.
        """
        source_directory, directory = self.get_directory(source_name), self.get_directory(volume_name)
        source_files = source_directory / "own/files"
        with self._lock_store():
            if not (lock_file := _try_lock_volume(source_directory, should_evict=False)):
                return False
            with lock_file:
                if not _is_empty(source_files):
                    if len(self.list_layers(source_name)) >= _MAX_LAYER_COUNT:
                        return False
                    new_layer = self._layer_directory / uuid.uuid4().hex
                    _link_layer(source_directory, new_layer)
                    # Moving a directory needs write permission on it, which the last sandbox may have removed.
                    source_files.chmod(0o755)
                    source_files.rename(new_layer)
                self._create_layout(source_directory)
                self._create_layout(directory)
                for layer in self.list_layers(source_name):
                    _link_layer(directory, layer)
        return True

    def publish_volume(self, draft_name: str, volume_name: str, source_name: str, source_identity: int) -> bool:
        """Rename the finished copy `draft_name` to `volume_name`.

        Returns False if that name exists, or if `source_name` no longer has `source_identity` because it was deleted.
        """
        with self._lock_store():
            if self.get_directory(volume_name).exists() or self.get_identity(source_name) != source_identity:
                return False
            self.get_directory(draft_name).rename(self.get_directory(volume_name))
            os.utime(self.get_directory(source_name))
            return True

    def delete_volume(self, volume_name: str) -> bool:
        """Delete `volume_name` and all unreferenced layers. If a sandbox uses it, ask that to exit and return False."""
        directory = self.get_directory(volume_name)
        with self._lock_store():
            if not directory.exists():
                return True
            self._create_layout(directory)
            if not (lock_file := _try_lock_volume(directory, should_evict=True)):
                return False
            with lock_file:
                other_links = (link for link in self.root.glob("*/layers/*") if link.parents[1] != directory)
                used_names = {link.readlink().name for link in other_links}
                unused_layers = [layer for layer in self._layer_directory.iterdir() if layer.name not in used_names]
                self._move_to_trash(directory, *unused_layers)
        return True

    @contextmanager
    def _lock_store(self) -> Iterator[None]:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._layer_directory.mkdir(exist_ok=True)
        self._trash_directory.mkdir(exist_ok=True)
        with open(self.root / ".lock", "w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield

    def _create_layout(self, directory: Path) -> None:
        """Create the missing entries of the volume in `directory`."""
        (directory / "layers").mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.mkfifo(directory / "hold", 0o600)
        for relative_path in _SANDBOX_OWNED_DIRECTORIES:
            (directory / relative_path).mkdir(exist_ok=True)
            if self._owner_uid is not None:
                os.chown(directory / relative_path, self._owner_uid, self._owner_uid)

    def _clear_scratch(self, directory: Path) -> None:
        """Empty the scratch and work directories of the volume in `directory`, and update its time of last use."""
        scratch_directory, work_directory = directory / "own/scratch", directory / "own/work"
        dirty_directories = []
        if not all(map(_is_empty, scratch_directory.iterdir())):
            dirty_directories.append(scratch_directory)
        if not _is_empty(work_directory):  # A volatile overlay leaves a file there that makes the next mount fail.
            dirty_directories.append(work_directory)
        if dirty_directories:
            self._move_to_trash(*dirty_directories)
            self._create_layout(directory)
        os.utime(directory)

    def _move_to_trash(self, *directories: Path) -> None:
        """Move `directories` to the trash, and start a background process that empties it."""
        for directory in directories:
            directory.rename(self._trash_directory / uuid.uuid4().hex)
        subprocess.run(
            ["/bin/sh", "-c", _EMPTY_TRASH_SCRIPT, "sh", str(self._trash_directory)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            check=False,
        )


def _try_lock_volume(directory: Path, *, should_evict: bool) -> BinaryIO | None:
    """Return the locked FIFO of the volume in `directory`, or None if a sandbox holds it.

    With `should_evict`, also ask that sandbox to exit.
    """
    fifo = open(os.open(directory / "hold", os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0)  # noqa: SIM115
    try:
        fcntl.flock(fifo, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with fifo:
            if should_evict:
                fifo.write(b"!")
        return None
    fifo.read(1 << 20)  # Discard the eviction requests for the previous holder.
    return fifo


def _link_layer(directory: Path, layer: Path) -> None:
    """Add `layer` as the top layer of the volume in `directory`."""
    index = len(os.listdir(directory / "layers"))
    (directory / "layers" / f"{index:04}").symlink_to(f"../../.layers/{layer.name}")


def _is_empty(directory: Path) -> bool:
    """Whether `directory` has no entries. An unreadable directory counts as not empty."""
    with suppress(PermissionError), os.scandir(directory) as entries:
        return next(entries, None) is None
    return False
