"""Decides whether a sandbox that was stopped for its disk usage is at fault, and whether to delete its volume."""

from dataclasses import dataclass

from kit_core.errors import DiskFullError
from kit_worker.guest.helper import MEGABYTE
from kit_worker.sandbox.interface import DiskLimitError

# Both are fractions of a full disk's capacity.
_AT_FAULT_FRACTION = 0.5  # above this, the sandbox uses more than all other users of the disk together
_RECLAIM_FRACTION = 0.05  # above this, deleting the volume frees enough space to be worthwhile


@dataclass(frozen=True, slots=True)
class DiskStop:
    error: DiskLimitError | DiskFullError  # DiskLimitError if the sandbox is at fault
    should_reclaim: bool  # whether to delete the sandbox's volume


def classify_disk_stop(usage_bytes: int, capacity_bytes: int, limit_mb: int | None) -> DiskStop:
    """Classify a stop by the sandbox's `usage_bytes`. If that is within `limit_mb`, the cause was a full disk."""
    usage, capacity = f"{usage_bytes // MEGABYTE} MB", f"{capacity_bytes // MEGABYTE} MB"
    if limit_mb is not None and usage_bytes > limit_mb * MEGABYTE:
        message = f"The sandbox stopped: it used {usage} of disk, and its limit is {limit_mb} MB (KIT_SANDBOX_DISK_MB)."
        return DiskStop(DiskLimitError(message), should_reclaim=True)
    if usage_bytes > _AT_FAULT_FRACTION * capacity_bytes:
        remedy = (
            "KIT_KUBERNETES_VOLUME_SIZE sets the size of new volumes."
            if limit_mb is None
            else f"Its limit of {limit_mb} MB (KIT_SANDBOX_DISK_MB) needs a larger disk."
        )
        message = f"The sandbox stopped: its disk is full, and it used {usage} of the disk's {capacity}. {remedy}"
        return DiskStop(DiskLimitError(message), should_reclaim=True)
    error = DiskFullError(f"this job's sandbox used {usage} of {capacity}")
    return DiskStop(error, should_reclaim=usage_bytes > _RECLAIM_FRACTION * capacity_bytes)
