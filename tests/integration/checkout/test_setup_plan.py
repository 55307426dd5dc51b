"""The steps of `setup` and their digests, computed from real git trees."""

import pytest

from kit_core.domain.config import Config
from kit_core.errors import KitError
from kit_core.git import Repository
from kit_worker.checkout.setup_plan import SetupPlanCache, list_directory_commands


@pytest.fixture
async def repo(tmp_path):
    return await Repository.open_bare(tmp_path / "worker.git", None)


async def build_setup_step(repo, command, files):
    sha = await repo.commit_files(None, files, "First")
    [step] = (await SetupPlanCache().get_plan(repo, sha, Config(setup=command), has_devenv=False)).steps
    return step


@pytest.mark.parametrize(
    ("value", "expected"),
    [({"api/": "a", "./api2": "b"}, [("api", "a"), ("api2", "b")]), ("t", [(".", "t")]), (None, [])],
)
def test_commands_are_listed_by_normalized_directory(value, expected):
    assert list_directory_commands(value) == expected


def test_directory_outside_the_repository_is_rejected():
    with pytest.raises(KitError, match="outside"):
        list_directory_commands({"../x": "a"})


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("pip install .", True),
        ("pip install -q '.[test]'", True),
        ("npm ci && npm run build", True),
        ("make deps", True),
        ("./bootstrap.sh", True),
        ("python -m venv .venv && .venv/bin/pip install -e '.[test]'", False),
        ("pip install -r ./requirements.txt", False),
        ("uv sync && npm ci && go mod download", False),
    ],
)
async def test_build_is_detected_from_the_command(repo, command, expected):
    step = await build_setup_step(repo, command, {"bootstrap.sh": b"cargo build"})
    assert step.is_build is expected


@pytest.mark.parametrize(
    ("command", "path", "manifest", "expected"),
    [
        ("npm ci", "package.json", b'{"scripts": {"prepare": "tsc"}}', True),
        ("npm ci", "package.json", b'{"scripts": {"prepare": "husky install", "build": "tsc"}}', False),
        ("uv sync", "pyproject.toml", b'build-backend = "maturin"', True),
        ("uv sync", "package.json", b'{"scripts": {"prepare": "tsc"}}', False),
    ],
)
async def test_build_is_detected_from_a_manifest_hook(repo, command, path, manifest, expected):
    step = await build_setup_step(repo, command, {path: manifest})
    assert step.is_build is expected


@pytest.mark.parametrize(
    ("path", "is_input"),
    [
        ("web/init.sh", True),
        ("web/tools.list", True),
        ("pnpm-lock.yaml", True),
        ("web/a/package.json", True),
        ("web/requirements/dev.txt", True),
        ("web/index.js", False),
        ("api/go.mod", False),
    ],
)
async def test_digest_depends_on_manifests_and_referenced_files(repo, path, is_input):
    base = await repo.commit_files(None, {"web/init.sh": b"cat tools.list", "web/tools.list": b""}, "First")
    head = await repo.commit_files(base, {path: b"new"}, "Change")
    cache, config = SetupPlanCache(), Config(setup={"web": "sh init.sh"})
    base_plan = await cache.get_plan(repo, base, config, has_devenv=False)
    head_plan = await cache.get_plan(repo, head, config, has_devenv=False)
    assert (head_plan.digests != base_plan.digests) is is_input
