"""Computes the `setup` steps of a commit, each with a digest of its inputs, so that unchanged steps are skipped."""

import hashlib
import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from kit_core.domain.config import Config
from kit_core.domain.values import normalize_directory
from kit_core.errors import KitError
from kit_core.git import Repository
from kit_core.git.history import TreeEntry
from kit_core.git.values import SUBMODULE_MODE
from kit_core.policy.affected_tests import is_within

_MANIFEST_PATH = re.compile(
    r"""(?:^|/)(?:
      [^/]*\.(?:lock|lockb|lockfile|gemspec|csproj|fsproj|cabal|nix|gradle|gradle\.kts|sbt)
    | [^/]*(?:requirements|constraints)[^/]*\.(?:txt|in) | requirements/[^/]+ | patches/[^/]+\.patch
    | pyproject\.toml | setup\.(?:py|cfg) | Pipfile | (?:pylock[^/]*|uv|poetry|pixi|\.?mise|bunfig)\.toml
    | (?:environment|conda-lock|pnpm-lock|pnpm-workspace|\.yarnrc|pubspec|stack|devenv)\.ya?ml
    | (?:package|package-lock|npm-shrinkwrap|composer|deno|global|packages\.lock|vcpkg)\.json | deno\.jsonc
    | Cargo\.toml | rust-toolchain(?:\.toml)? | go\.(?:mod|sum|work) | Gemfile | pom\.xml | mix\.exs | deps\.edn
    | libs\.versions\.toml | gradle(?:-wrapper)?\.properties | Directory\.Packages\.props | Package\.(?:swift|resolved)
    | conanfile\.(?:txt|py) | \.(?:npmrc|nvmrc|tool-versions|gitmodules|(?:python|node|ruby)-version)
    )$""",
    re.VERBOSE,
)
# A command that compiles or copies the project's own code, rather than only installing dependencies.
_BUILD_COMMAND = re.compile(
    r"(?<![\w./-])(?:make|cmake|ninja|meson|just|tsc|protoc|g?cc|mvnw?|gradlew?|\./(?:mvnw|gradlew)|maturin"
    r"|build|build_ext|compile|generate|codegen|(?:go|cargo) install|setup\.py install|--no-editable)(?![\w./-])"
    r"|pip3? install\b[^;&|\n]*(?<!-e)(?<!--editable) ['\"]?\.(?:/(?![^\s]*\.(?:txt|whl))[\w/-]*)?(?:[\s\[;'\"]|$)"
)
_SCRIPT_PATH = re.compile(r"(?:\.(?:sh|bash)|/[^./]+)$")
_PATH_WORD = re.compile(r"[\w./+@-]+")
_MAX_CACHE_ENTRY_COUNT = 256
_MAX_SMALL_TREE_FILE_COUNT = 500


class _BuildHook(NamedTuple):
    """Manifest content that makes an install command also build the project: a lifecycle script or an extension."""

    installer_pattern: re.Pattern[str]
    manifest_names: tuple[str, ...]
    content_pattern: re.Pattern[bytes]


_BUILD_HOOKS = (
    _BuildHook(
        re.compile(r"\b(?:npm|pnpm|yarn|bun)\b"),
        ("package.json",),
        re.compile(rb'"(?:prepare|prepublish|(?:pre|post)?install)"\s*:\s*"(?!husky[^"&;]*")'),
    ),
    _BuildHook(
        re.compile(r"\b(?:pip3?|uv|poetry|pdm)\b"),
        ("setup.py", "pyproject.toml"),
        re.compile(rb"ext[_-]modules|maturin|meson|scikit[_-]build|setuptools[_-]rust|[Cc]ython"),
    ),
)


@dataclass(frozen=True, slots=True)
class SetupStep:
    """The `setup` command of one directory."""

    directory: str
    command: str
    digest: str  # of the command, its environment and its input files
    is_build: bool  # whether its output contains the project's own code, and so is valid for only one commit


@dataclass(frozen=True, slots=True)
class SetupPlan:
    """The setup steps of the commit `sha`."""

    sha: str
    steps: tuple[SetupStep, ...]
    referenced_paths: frozenset[str]  # each word of the commands and their scripts as a path, even if it does not exist
    is_small_tree: bool

    @property
    def digests(self) -> dict[str, str]:
        return {step.directory: step.digest for step in self.steps}


def build_strict_script(script: str) -> str:
    """Prefix `script` so that any failed command fails it, as in a CI job. `pipefail` is set only if `sh` has it."""
    return f"set -e; if (set -o pipefail) 2>/dev/null; then set -o pipefail; fi; {script}"


def list_directory_commands(value: str | Mapping[str, str] | None) -> list[tuple[str, str]]:
    """Return the normalized directory and the command of each non-blank entry of `value`, a `setup` or `test` key.

    Raises KitError if a directory is repeated or is outside the repository.
    """
    entries = {".": value} if isinstance(value, str) else value or {}
    commands: dict[str, str] = {}
    for key, command in entries.items():
        directory = normalize_directory(key)
        if directory.split("/")[0] == "..":
            raise KitError(f"The directory {key!r} in config.ts is outside the repository.")
        if directory in commands:
            raise KitError(f"config.ts lists the directory {directory!r} twice.")
        if command.strip():
            commands[directory] = command
    return list(commands.items())


class SetupPlanCache:
    """Caches the latest plan of each repository and configuration, since building one lists the whole tree."""

    def __init__(self) -> None:
        self._plans: LRUCache[tuple[Path, str], SetupPlan] = LRUCache(_MAX_CACHE_ENTRY_COUNT)
        self._has_devenv_by_commit: LRUCache[tuple[Path, str], bool] = LRUCache(_MAX_CACHE_ENTRY_COUNT)

    async def has_devenv(self, repo: Repository, sha: str) -> bool:
        """Return whether the commit `sha` has a `devenv.nix` in its root."""
        has_devenv = self._has_devenv_by_commit.get((repo.path, sha))
        if has_devenv is None:
            has_devenv = bool(await repo.list_tree_entries(sha, "devenv.nix"))
            self._has_devenv_by_commit[repo.path, sha] = has_devenv
        return has_devenv

    async def get_plan(self, repo: Repository, sha: str, config: Config, *, has_devenv: bool) -> SetupPlan:
        """Return the plan for `sha`. The plan of another commit is reused if none of its inputs differ."""
        # Entering devenv's shell builds it, so a no-op step caches that build for a project without `setup`.
        commands = list_directory_commands(config.setup) or ([(".", "true")] if has_devenv else [])
        environment_key = json.dumps([config.env, config.sandbox.image, has_devenv], sort_keys=True)
        cache_key = repo.path, json.dumps([commands, environment_key])
        plan = self._plans.get(cache_key)
        if not plan or not await _is_plan_valid(plan, repo, sha):
            plan = await _build_plan(repo, sha, commands, environment_key)
        self._plans[cache_key] = replace(plan, sha=sha)
        return plan


async def _is_plan_valid(plan: SetupPlan, repo: Repository, sha: str) -> bool:
    """Return whether `plan` also applies to `sha`: no manifest, submodule or referenced path differs."""
    if plan.sha == sha:
        return True
    output = await repo.git("diff-tree", "-r", "-z", "--raw", plan.sha, sha, ok=None)
    if output.exit_code:
        return False
    # The fields alternate between ":<old mode> <new mode> <old oid> <new oid> <status>" and a path.
    fields = output.text.split("\0")
    records, paths = fields[:-1:2], fields[1::2]
    if plan.is_small_tree and len(paths) > _MAX_SMALL_TREE_FILE_COUNT:
        return False
    if any(SUBMODULE_MODE in record.removeprefix(":").split()[:2] for record in records):
        return False
    return not any(path in plan.referenced_paths or _is_manifest(path) for path in paths)


async def _build_plan(repo: Repository, sha: str, commands: list[tuple[str, str]], environment_key: str) -> SetupPlan:
    """Build a step for each of `commands`. Its inputs are the manifests, and the files that it or its scripts name."""
    entries = await repo.list_tree_entries(sha)
    manifest_paths = []
    if commands:
        manifest_paths = [path for path, entry in entries.items() if entry.mode == SUBMODULE_MODE or _is_manifest(path)]
    all_referenced_paths: set[str] = set()
    steps = []
    for directory, command in commands:
        source = await _expand_scripts(repo, entries, directory, command)
        referenced_paths = _extract_paths(source, directory)
        all_referenced_paths |= referenced_paths
        # A workspace's lock file is in a parent directory of its members.
        input_paths = {
            path
            for path in manifest_paths
            if is_within(path, directory) or is_within(directory, posixpath.dirname(path))
        }
        input_paths.update(path for path in referenced_paths if path in entries)
        inputs = sorted((path, entries[path].oid) for path in input_paths)
        digest = hashlib.sha256(json.dumps([command, environment_key, inputs]).encode()).hexdigest()[:32]
        is_build = _BUILD_COMMAND.search(source) is not None or await _has_build_hook(repo, source, inputs)
        steps.append(SetupStep(directory, command, digest, is_build))
    return SetupPlan(sha, tuple(steps), frozenset(all_referenced_paths), len(entries) <= _MAX_SMALL_TREE_FILE_COUNT)


async def _expand_scripts(repo: Repository, entries: Mapping[str, TreeEntry], directory: str, command: str) -> str:
    """Return `command`, followed by the content of each shell script among `entries` that it names."""
    script_entries = [
        entries[path]
        for path in _extract_paths(command, directory)
        if path in entries and _SCRIPT_PATH.search(f"/{path}")
    ]
    scripts = await repo.read_objects([entry.oid for entry in script_entries if entry.mode != SUBMODULE_MODE])
    return "\n".join([command, *(script.decode(errors="replace") for script in scripts.values())])


def _extract_paths(source: str, directory: str) -> set[str]:
    """Return each word of the shell `source` as a repository path, resolved against `directory`."""
    return {posixpath.normpath(posixpath.join(directory, word)) for word in _PATH_WORD.findall(source)}


async def _has_build_hook(repo: Repository, source: str, inputs: Sequence[tuple[str, str]]) -> bool:
    """Return whether `source` runs an installer whose manifest has a build hook. `inputs` pairs paths with OIDs."""
    for hook in _BUILD_HOOKS:
        oids = [oid for path, oid in inputs if posixpath.basename(path) in hook.manifest_names]
        if oids and hook.installer_pattern.search(source):
            manifests = await repo.read_objects(oids)
            if any(map(hook.content_pattern.search, manifests.values())):
                return True
    return False


def _is_manifest(path: str) -> bool:
    """Return whether `path` is a dependency manifest, a lock file or a toolchain configuration."""
    # Matching at the last two path components is much faster than a search, which would try every index.
    file_name_index = max(path.rfind("/"), 0)
    parent_name_index = max(path.rfind("/", 0, file_name_index), 0)
    return bool(_MANIFEST_PATH.match(path, file_name_index) or _MANIFEST_PATH.match(path, parent_name_index))
