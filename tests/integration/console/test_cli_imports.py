"""The command line imports slow libraries lazily, and every lazy import resolves."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

from kit_console import cli
from kit_console.cli.main import build_cli_app

COMMAND_MODULE_NAMES = sorted(
    {module.name for module in pkgutil.iter_modules(cli.__path__)} - {"completion", "main", "options"}
)
PRINT_MODULES_SCRIPT = """
import sys
from kit_console.cli.main import main

try:
    main()
finally:
    print(*sys.modules, file=sys.stderr)
"""


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_global_option_imports_no_slow_module(option):
    command = [sys.executable, "-c", PRINT_MODULES_SCRIPT, option]
    module_names = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    package_names = {name.partition(".")[0] for name in module_names}
    assert "typer" in package_names
    assert package_names & {"asyncio", "kit_acceptor", "kit_sync", "kit_worker", "pydantic", "sqlalchemy"} == set()


def test_each_module_registers_one_command_with_its_name():
    app = build_cli_app()
    command_names = [command.name for command in (*app.registered_commands, *app.registered_groups)]
    assert sorted(command_names) == [name.removesuffix("_") for name in COMMAND_MODULE_NAMES]


@pytest.mark.parametrize("module_name", [*COMMAND_MODULE_NAMES, "completion", "main", "options"])
def test_lazy_imports_resolve(module_name):
    module = importlib.import_module(f"kit_console.cli.{module_name}")
    for attribute_name in list(vars(module)):
        getattr(module, attribute_name)  # raises ImportError for a misspelled lazy import
