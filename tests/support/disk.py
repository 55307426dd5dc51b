"""A small tmpfs for full-disk tests."""

import subprocess

import pytest


@pytest.fixture
def small_tmpfs(tmp_path):
    """The mount point of an empty 64 MB tmpfs that is private to the test."""
    (mount_point := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", mount_point], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)
