"""The committed source installs into a new virtual environment, where `kit demo` runs without the repository."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.optional_python_features import REMOVAL_SCRIPT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

REPOSITORY_ROOT = Path(__file__).parents[2]
EXCLUDED_VARIABLE_PREFIXES = ("KIT_", "PYTHON", "VIRTUAL_ENV", "ANTHROPIC_", "OPENAI_")


@pytest.mark.parametrize("package_source", ["wheel", "git"])
def test_installed_package_runs_demo(tmp_path, package_source):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(EXCLUDED_VARIABLE_PREFIXES)}

    def run_command(*command):
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
        return process.stdout

    clone_directory = tmp_path / "clone"
    run_command("git", "clone", "--quiet", REPOSITORY_ROOT, clone_directory)
    run_command(sys.executable, "-m", "venv", "venv")
    requirement = f"git+{clone_directory.as_uri()}"
    if package_source == "wheel":
        run_command("venv/bin/pip", "wheel", "--no-deps", "--wheel-dir", "dist", clone_directory)
        [requirement] = (tmp_path / "dist").glob("kit_agency-*.whl")
    run_command("venv/bin/pip", "install", "--no-compile", requirement)
    shutil.rmtree(clone_directory)
    [site_packages] = tmp_path.glob("venv/lib/python3.*/site-packages")
    (site_packages / "sitecustomize.py").write_text(REMOVAL_SCRIPT)

    assert run_command("venv/bin/python", "-c", "import sys; print(sys.modules['_sqlite3'])") == "None\n"
    assert run_command("venv/bin/python", "-c", "import kit_core; print(kit_core.__file__)").startswith(str(tmp_path))
    demo_output = run_command("venv/bin/kit", "demo")
    assert "scripted" in demo_output
    assert "!1 is now changes-requested" in demo_output
    assert "!1 is approved by" in demo_output
