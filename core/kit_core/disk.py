"""Recognizes a full disk from an errno, from another program's stderr, or from a file system's free space."""

import errno
import os
import re
from pathlib import Path

from kit_core.errors import DiskFullError

# A disk counts as full while it still has this reserve, which is left for Postgres and for the worker's own files.
MAX_RESERVE_BYTES = 256 * 2**20
RESERVE_FRACTION = 0.05
RESERVE_INODE_COUNT = 100
_FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
# Anchored to the end of a line, since a message can also quote a file name.
_FULL_DISK_MESSAGE = re.compile(r"(?im)(?:: no space left on device|: disk quota exceeded|\. Out of diskspace)\.?$")


def is_disk_full(path: Path) -> bool:
    """Return whether the file system of `path` is below its reserve of space or inodes. False if `path` is missing."""
    try:
        stats = os.statvfs(path)
    except OSError:
        return False
    reserve_bytes = min(MAX_RESERVE_BYTES, RESERVE_FRACTION * stats.f_blocks * stats.f_frsize)
    return stats.f_bavail * stats.f_frsize < reserve_bytes or stats.f_favail < min(RESERVE_INODE_COUNT, stats.f_files)


def is_full_disk_message(stderr: str) -> bool:
    """Return whether `stderr`, from a program that has no exit code for it, reports ENOSPC or EDQUOT."""
    return _FULL_DISK_MESSAGE.search(stderr) is not None


def translate_full_disk[Error: BaseException](error: Error) -> Error | DiskFullError:
    """Return a `DiskFullError` if `error` is, or groups, an OSError for a full disk. Otherwise return `error`."""
    if isinstance(error, OSError) and error.errno in _FULL_DISK_ERRNOS:
        return DiskFullError(error.strerror or "")
    members = map(translate_full_disk, error.exceptions if isinstance(error, BaseExceptionGroup) else ())
    return next((member for member in members if isinstance(member, DiskFullError)), error)
