"""The product uses no optional feature of a Python build, and `.ci/find-python` obtains a usable interpreter."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.optional_python_features import OPTIONAL_ATTRIBUTES, OPTIONAL_MODULES

REPOSITORY = Path(__file__).parents[3]
OPTIONAL_NAMES = OPTIONAL_MODULES.keys() | {
    f"{module}.{attribute}" for module, attributes in OPTIONAL_ATTRIBUTES.items() for attribute in attributes
}


def find_optional_names(source):
    """Return the members of OPTIONAL_NAMES that `source` imports or refers to."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                names.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases):
                names.update([module, *(f"{module}.{alias.name}" for alias in aliases)])
            case ast.Attribute(value=ast.Name(id=module), attr=attribute):
                names.add(f"{module}.{attribute}")
    return names & OPTIONAL_NAMES


def test_optional_names_are_found_in_source():
    example = "import sqlite3\nfrom compression import zstd\nos.memfd_create('x')\nos.open('x', 0)"
    assert find_optional_names(example) == {"sqlite3", "compression.zstd", "os.memfd_create"}


def test_product_uses_no_optional_feature():
    paths = list(REPOSITORY.glob("[!.]*/kit_*/**/*.py"))
    assert REPOSITORY / "worker/kit_worker/guest/helper.py" in paths
    assert {path: names for path in paths if (names := find_optional_names(path.read_text()))} == {}


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_find_python(directory, available_sources):
    """Run a copy of `.ci/find-python` with mocks of uv and micromamba that succeed only for `available_sources`."""
    (directory / ".ci").mkdir(exist_ok=True)
    shutil.copy(REPOSITORY / ".ci/find-python", directory / ".ci")
    shutil.copy(REPOSITORY / ".python-version", directory)
    write_script(directory / "usable", f'exec "{sys.executable}" "$@"')
    # The script passes its check as `-I -c PROGRAM`.
    write_script(
        directory / "no-ctypes", f'exec "{sys.executable}" -c "import sys; sys.modules[\'_ctypes\'] = None; $3"'
    )

    def build_install_command(source, prefix):
        if source in available_sources:
            return f"mkdir -p {prefix}/bin && cp usable {prefix}/bin/python3"
        return f"echo {source} is unreachable >&2; exit 1"

    write_script(
        directory / "bin/uv",
        f"""for last_argument; do :; done
case "$*" in
  "python find"*--managed-python*) echo managed/bin/python3 ;;
  "python find"*) echo ./{"usable" if "system" in available_sources else "no-ctypes"} ;;
  "python install"*) {build_install_command("uv", "managed")} ;;
  run*) {build_install_command("rattler", '"$last_argument"')} ;;
esac""",
    )
    if "micromamba" in available_sources:
        write_script(directory / "bin/micromamba", build_install_command("micromamba", '"$5"'))
    for program in ("bash", "cat", "cp", "dirname", "mkdir", "rm", "tail"):
        if not (link := directory / "bin" / program).exists():
            link.symlink_to(shutil.which(program))
    environment = {"PATH": str(directory / "bin"), "XDG_CACHE_HOME": "cache"}
    return subprocess.run([directory / ".ci/find-python"], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("available_sources", "expected_path"),
    [
        (["system", "uv"], "./usable"),
        (["uv", "micromamba"], "managed/bin/python3"),
        (["micromamba"], "cache/kit-agency/python-3.15/bin/python3"),
        (["rattler"], "cache/kit-agency/python-3.15/bin/python3"),
    ],
)
def test_find_python_uses_first_available_source(tmp_path, available_sources, expected_path):
    result = run_find_python(tmp_path, available_sources)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{expected_path}\n"


def test_find_python_reuses_its_conda_installation(tmp_path):
    first_result = run_find_python(tmp_path, ["rattler"])
    second_result = run_find_python(tmp_path, [])
    assert second_result.returncode == 0
    assert second_result.stdout == first_result.stdout
    assert second_result.stderr == ""


def test_find_python_reports_both_failed_downloads(tmp_path):
    result = run_find_python(tmp_path, [])
    assert result.returncode == 1
    assert result.stdout == ""
    for expected in ("requires Python 3.15", "uv is unreachable", "rattler is unreachable"):
        assert expected in result.stderr
