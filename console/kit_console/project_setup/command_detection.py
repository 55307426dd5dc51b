"""Infers a repository's `setup` and `test` commands from its manifests and lockfiles, without running anything."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class ProjectCommands(NamedTuple):
    setup: str | None
    test: str | None


# In both mappings, the first file that exists determines the commands.
_COMMANDS_BY_MANIFEST = frozendict(
    {
        "go.mod": ProjectCommands("go mod download", "go test ./..."),
        "Cargo.toml": ProjectCommands("cargo fetch", "cargo test"),
        "mvnw": ProjectCommands(None, "./mvnw -B test"),
        "pom.xml": ProjectCommands(None, "mvn -B test"),
        "gradlew": ProjectCommands(None, "./gradlew test"),
        "build.gradle": ProjectCommands(None, "gradle test"),
        "build.gradle.kts": ProjectCommands(None, "gradle test"),
        "mix.exs": ProjectCommands("mix deps.get", "mix test"),
        "composer.json": ProjectCommands("composer install --no-interaction", "vendor/bin/phpunit"),
    }
)
_NODE_COMMANDS_BY_FILE = frozendict(
    {
        "pnpm-lock.yaml": ProjectCommands("pnpm install --frozen-lockfile", "pnpm test"),
        "yarn.lock": ProjectCommands("yarn install --frozen-lockfile", "yarn test"),
        "bun.lock": ProjectCommands("bun install --frozen-lockfile", "bun run test"),
        "package-lock.json": ProjectCommands("npm ci", "npm test"),
        "package.json": ProjectCommands("npm install --no-package-lock", "npm test"),
    }
)
_REQUIREMENTS_FILES = ("requirements.txt", "requirements-dev.txt", "requirements-test.txt")
_SUBPROJECT_PATTERNS = ("*/", "apps/*/", "packages/*/", "services/*/")
_IGNORED_DIRECTORY_NAMES = frozenset({"node_modules", "vendor", "third_party", "docs", "examples"})


def detect_project_commands(root: Path) -> dict[str, ProjectCommands]:
    """Return commands by directory relative to `root`: "." if `root` is a project, else each monorepo subproject."""
    if root_commands := _detect_directory_commands(root):
        return {".": root_commands}
    commands_by_directory = {}
    for directory in sorted(path for pattern in _SUBPROJECT_PATTERNS for path in root.glob(pattern)):
        if directory.name in _IGNORED_DIRECTORY_NAMES or directory.name.startswith("."):
            continue
        if commands := _detect_directory_commands(directory):
            commands_by_directory[directory.relative_to(root).as_posix()] = commands
    return commands_by_directory


def _detect_directory_commands(directory: Path) -> ProjectCommands | None:
    """Join the commands of every toolchain in `directory`. The test command falls back to `make test`."""
    toolchain_commands = [
        _detect_python_commands(directory),
        _detect_ruby_commands(directory),
        _find_commands_by_file(directory, _COMMANDS_BY_MANIFEST),
        _detect_node_commands(directory),
    ]
    setup = " && ".join(commands.setup for commands in toolchain_commands if commands and commands.setup)
    test = " && ".join(commands.test for commands in toolchain_commands if commands and commands.test)
    if not test and re.search(r"^test\s*:(?!=)", _read_text_or_empty(directory / "Makefile"), re.MULTILINE):
        test = "make test"
    return ProjectCommands(setup or None, test or None) if setup or test else None


def _find_commands_by_file(directory: Path, commands_by_file: Mapping[str, ProjectCommands]) -> ProjectCommands | None:
    return next((commands for name, commands in commands_by_file.items() if (directory / name).is_file()), None)


def _detect_python_commands(directory: Path) -> ProjectCommands | None:
    metadata = "".join(_read_text_or_empty(directory / name) for name in ("pyproject.toml", "setup.cfg"))
    uses_django_runner = (directory / "manage.py").is_file() and "pytest" not in metadata
    test_runner = "python manage.py test" if uses_django_runner else "pytest"
    if (directory / "uv.lock").is_file():
        return ProjectCommands("uv sync --locked --all-extras", f"uv run {test_runner}")
    if (directory / "poetry.lock").is_file():
        return ProjectCommands("poetry install", f"poetry run {test_runner}")

    pip_arguments = [f"-r {name}" for name in _REQUIREMENTS_FILES if (directory / name).is_file()]
    if (directory / "setup.py").is_file() or re.search(r"^\[(project|build-system)\]", metadata, re.MULTILINE):
        test_extra = _find_test_extra(metadata)
        pip_arguments.append(f"-e '.[{test_extra}]'" if test_extra else "-e .")
    if not pip_arguments:
        return None
    if not uses_django_runner:
        pip_arguments.append("pytest")
    setup = f"python3 -m venv .venv && .venv/bin/pip install {' '.join(pip_arguments)}"
    return ProjectCommands(setup, f".venv/bin/{test_runner}")


def _find_test_extra(metadata: str) -> str | None:
    """Return the name of the optional dependency group for tests in the pyproject.toml text `metadata`."""
    section = re.search(r"^\[project\.optional-dependencies\]$(.*?)(?=^\[|\Z)", metadata, re.MULTILINE | re.DOTALL)
    match = section and re.search(r"^(tests?|testing|dev)\s*=", section[1], re.MULTILINE)
    return match[1] if match else None


def _detect_ruby_commands(directory: Path) -> ProjectCommands | None:
    if not (directory / "Gemfile").is_file():
        return None
    test = "bundle exec rspec" if (directory / "spec").is_dir() else "bundle exec rake test"
    return ProjectCommands("bundle install", test)


def _detect_node_commands(directory: Path) -> ProjectCommands | None:
    manifest_path = directory / "package.json"
    commands = _find_commands_by_file(directory, _NODE_COMMANDS_BY_FILE)
    if commands is None or not manifest_path.is_file():
        return None
    try:
        # `npm init` writes a placeholder script with this text.
        has_test_script = "no test specified" not in json.loads(_read_text_or_empty(manifest_path))["scripts"]["test"]
    except ValueError, LookupError, TypeError:
        has_test_script = False
    return ProjectCommands(commands.setup, commands.test if has_test_script else None)


def _read_text_or_empty(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
