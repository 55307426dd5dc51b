"""Fixtures that start bubblewrap sandboxes."""

import os

import pytest

from kit_worker.sandbox import SandboxSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.interface import SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox


@pytest.fixture
def open_sandbox(tmp_path):
    """A function that starts a sandbox with the data directory `tmp_path / "data"` and the given settings."""

    def open_sandbox(volume_name="lane", project=None, **setting_values):
        settings = SandboxSettings(**setting_values)
        backend = create_sandbox_backend(settings, tmp_path / "data")
        return start_sandbox(backend, volume_name, SandboxSpec(), settings, project)

    return open_sandbox


@pytest.fixture
def no_upstream_proxy(monkeypatch):
    """Remove the host's proxy variables, so that the egress proxy connects directly."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
