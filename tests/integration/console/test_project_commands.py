"""`kit init` and `kit validate`, on a local repository."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from kit_console.project_setup import validation
from kit_console.project_setup.command_detection import ProjectCommands, detect_project_commands
from kit_console.project_setup.initial_files import write_initial_files
from kit_core.errors import KitError
from kit_core.formats.files import read_slopkit_directory
from kit_core.formats.loader import load_definitions, load_task_file
from kit_core.text.markdown_sections import parse_acceptance_criteria
from tests.support.project_files import write_project_files

TASK_PATH = ".slopkit/plans/tasks/a/TASK.md"


@pytest.fixture
def repository(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path / "shop"], check=True)
    return tmp_path / "shop"


def run_kit_process(*arguments, cwd):
    command = [sys.executable, "-m", "kit_console", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})


def test_init_then_validate_invalid_and_corrected_task(repository):
    write_project_files(repository, {"go.mod": "module shop", "cmd/main.go": ""})
    init_result = run_kit_process("init", "--url", "https://kit.example.com/", cwd=repository / "cmd")
    assert init_result.returncode == 0
    assert init_result.stderr == ""
    assert "test: go test ./..." in init_result.stdout
    assert load_definitions(read_slopkit_directory(repository)).config.test == "go test ./..."
    [include] = yaml.safe_load((repository / ".gitlab-ci.yml").read_text())["include"]
    assert include == {"local": ".gitlab/ci/kit-sync.yml", "inputs": {"url": "https://kit.example.com"}}

    write_project_files(repository, {TASK_PATH: "---\nrsik: low\n---\n# A\nBody"})
    invalid_result = run_kit_process("validate", cwd=repository / "cmd")
    assert invalid_result.returncode == 2
    assert (
        invalid_result.stdout
        == f'{TASK_PATH}:2: rsik: unknown key "rsik"; did you mean "risk"?\n1 problem in 1 file.\n'
    )

    write_project_files(repository, {TASK_PATH: "---\nrisk: low\n---\n# A\nBody"})
    valid_result = run_kit_process("validate", "shop", "--json", cwd=repository.parent)
    report = json.loads(valid_result.stdout)
    assert valid_result.returncode == 0
    assert report["valid"] is True
    assert report["work_items"][0]["risk"] == "low"


def test_include_matches_template_inputs_without_url(repository):
    assert "replace https://kit.invalid" in "\n".join(write_initial_files(repository, None))
    [include] = yaml.safe_load((repository / ".gitlab-ci.yml").read_text())["include"]
    header, _ = yaml.safe_load_all((repository / include["local"]).read_text())
    inputs = header["spec"]["inputs"]
    assert {name for name, declaration in inputs.items() if "default" not in declaration} <= set(include["inputs"])
    assert set(include["inputs"]) <= set(inputs)


def test_init_keeps_existing_files_and_prints_include(repository):
    existing_files = {".slopkit/config.ts": "export default {}", ".gitlab-ci.yml": "test: {script: make}"}
    write_project_files(repository, existing_files)
    (repository / ".slopkit/README.md").symlink_to(repository.parent / "outside")
    output = "\n".join(write_initial_files(repository, None))
    assert {name: (repository / name).read_text() for name in existing_files} == existing_files
    assert not (repository.parent / "outside").exists()
    assert "- local: .gitlab/ci/kit-sync.yml" in output


def test_init_is_idempotent(repository):
    assert "No test command was found" in "\n".join(write_initial_files(repository, "https://kit.example.com"))
    second_output = "\n".join(write_initial_files(repository, "https://kit.example.com"))
    assert "created" not in second_output
    assert "Add this" not in second_output
    assert validation.validate_path(repository).format_text() == "No problems. Found no work items."


def test_init_writes_nothing_with_invalid_url_or_symlinked_directory(repository):
    with pytest.raises(KitError, match="acceptor's URL"):
        list(write_initial_files(repository, "kit.example.com"))
    (repository / ".gitlab").symlink_to(repository.parent)
    with pytest.raises(KitError, match="symlink"):
        list(write_initial_files(repository, None))
    assert not (repository / ".slopkit").exists()


def test_generated_readme_example_is_valid_task(repository):
    list(write_initial_files(repository, None))
    example = (repository / ".slopkit/README.md").read_text().split("```markdown\n")[1].split("```")[0]
    assert len(parse_acceptance_criteria(load_task_file("example.md", example.encode()).body)) == 1


def test_init_configures_each_monorepo_subproject(repository):
    write_project_files(repository, {"api/go.mod": "", "apps/wéb/Cargo.toml": "", "node_modules/package.json": "{}"})
    list(write_initial_files(repository, None))
    assert load_definitions(read_slopkit_directory(repository)).config.test == {
        "api": "go test ./...",
        "apps/wéb": "cargo test",
    }


@pytest.mark.parametrize(
    ("files", "expected_setup", "expected_test"),
    [
        ({"package.json": '\ufeff{"scripts": {"test": "vitest"}}', "package-lock.json": ""}, "npm ci", "npm test"),
        ({"package.json": "{broken", "pnpm-lock.yaml": ""}, "pnpm install --frozen-lockfile", None),
        ({"pyproject.toml": "[project]", "uv.lock": ""}, "uv sync --locked --all-extras", "uv run pytest"),
        (
            {"pyproject.toml": "[project]\r\n[project.optional-dependencies]\r\ntest = []"},
            "python3 -m venv .venv && .venv/bin/pip install -e '.[test]' pytest",
            ".venv/bin/pytest",
        ),
        ({"Gemfile": "", "spec/a_spec.rb": ""}, "bundle install", "bundle exec rspec"),
        ({"Makefile": "all:\ntest: all\n"}, None, "make test"),
    ],
)
def test_commands_are_detected_from_files(repository, files, expected_setup, expected_test):
    write_project_files(repository, files)
    assert detect_project_commands(repository) == {".": ProjectCommands(expected_setup, expected_test)}


def test_blocker_may_be_on_remote_tracking_branch(repository):
    write_project_files(repository, {TASK_PATH: "---\nblocked_by: b\n---\n# A\nBody"})
    assert 'unknown blocker "b"' in validation.validate_path(repository).format_text()
    git_command = ["git", "-C", repository, "-c", "user.name=maintainer", "-c", "user.email=maintainer@example.com"]
    subprocess.run([*git_command, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    subprocess.run([*git_command, "update-ref", "refs/remotes/origin/kit/b", "HEAD"], check=True)
    assert validation.validate_path(repository / TASK_PATH).format_text() == "No problems. Found 1 task."


def test_standalone_task_is_validated_against_project(repository):
    write_project_files(repository, {".slopkit/config.ts": "", "ticket.md": "---\nname: A\nflow: nope\n---\nBody"})
    [problem] = json.loads(validation.validate_path(repository / "ticket.md").format_json())["problems"]
    assert problem["path"] == str(repository / "ticket.md")
    assert problem["line"] == 3


def test_symlinks_and_named_pipes_are_never_opened(repository):
    write_project_files(
        repository.parent, {"outside/a/SPEC.md": "# A\nBody", "shop/.slopkit/plans/tasks/a/notes.md": ""}
    )
    (repository / ".slopkit/specs").symlink_to(repository.parent / "outside")
    os.mkfifo(repository / TASK_PATH)
    assert [problem.path for problem in validation.validate_path(repository).diagnostics] == [
        TASK_PATH,
        ".slopkit/specs",
    ]


def test_symlinked_slopkit_directory_is_rejected(repository):
    (repository / ".slopkit").symlink_to(repository.parent)
    assert [problem.path for problem in validation.validate_path(repository / ".slopkit").diagnostics] == [".slopkit"]


@pytest.mark.parametrize(("name", "expected_message"), [(".", "`kit init` creates one"), ("nope", "does not exist")])
def test_path_with_nothing_to_validate_is_error(repository, name, expected_message):
    with pytest.raises(KitError, match=expected_message):
        validation.validate_path(repository / name)
