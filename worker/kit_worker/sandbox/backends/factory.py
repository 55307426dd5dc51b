"""Creates the backend that KIT_SANDBOX selects. The imports are lazy, so the other backends are never loaded."""

import resource
from pathlib import Path

from kit_worker.sandbox.interface import SandboxBackend
from kit_worker.sandbox.settings import SandboxSettings
lazy from kit_worker.sandbox.backends.bubblewrap import BubblewrapBackend
lazy from kit_worker.sandbox.backends.container import ContainerBackend
lazy from kit_worker.sandbox.backends.kubernetes import KubernetesBackend

# Each connection from a sandbox uses descriptors in the worker. The usual limit of 1,024 is too low for two busy jobs.
_OPEN_FILE_LIMIT = 65536


def create_sandbox_backend(settings: SandboxSettings, data_dir: Path) -> SandboxBackend:
    """Return the backend for `settings.sandbox`, and raise this process's soft limit on open files."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _OPEN_FILE_LIMIT)), hard_limit))
    if settings.sandbox == "kubernetes":
        return KubernetesBackend(settings)
    if settings.sandbox == "container":
        return ContainerBackend(settings, data_dir)
    return BubblewrapBackend(settings, data_dir)
