# /// script
# requires-python = ">=3.10"
# dependencies = ["py-rattler~=0.28.0"]
# ///
"""Installs Python from conda-forge on a machine that has no conda client. It runs on that machine's older Python.

Usage: install_conda_python.py VERSION PREFIX
"""

import asyncio
import sys

import rattler


async def install_python(version: str, prefix: str) -> None:
    """Create a conda environment in `prefix` with Python `version` and pip."""
    records = await rattler.solve(
        ["conda-forge"], [f"python {version}.*", "pip"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install_python(*sys.argv[1:]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
