"""Creates the files of `kit init`. It never overwrites a file, and never writes through a symlink."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path

from kit_console.project_setup.command_detection import detect_project_commands
from kit_console.project_setup.editor_schemas import render_config_types, render_flow_schema
from kit_console.project_setup.repository import find_project_root
from kit_core.domain.paths import CONFIG_PATH, SLOPKIT_DIRECTORY
from kit_core.errors import KitError

_CI_TEMPLATE_PATH = ".gitlab/ci/kit-sync.yml"
_CI_CONFIG_PATH = ".gitlab-ci.yml"
_PLACEHOLDER_URL = "https://kit.invalid"  # never resolves, so the CI job only warns and never sends its ID token
_URL_PATTERN = re.compile(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?")
_CONFIG_TEMPLATE = """\
// Kit Agency reads this file from the default branch and never runs it. Check it with `kit validate`.
import type {{ Config }} from "./kit.js";

export default {{
  // Defaults to the installation's model.
  // model: "anthropic/claude-sonnet-4-6",

  // Installs the tests' dependencies in the sandbox.
  {setup},

  // Must pass on a clean checkout before a change advances. Run both with `kit try --check`.
  {test},
}} satisfies Config;
"""
_README_TEXT = """\
# Work for Kit Agency

| To | Write |
|---|---|
| Have a feature split into epics and tasks | `specs/<name>/SPEC.md` |
| Have one change made | `plans/tasks/<name>/TASK.md` |
| Tell a role about this project | `agents/<role>.md` |
| Change what a role does in its turn | `flows/<name>.yaml` |
| Set the model, the test command or a budget | `config.ts` |

A spec or a task is Markdown. Pushing one starts the work.

```markdown
# Reject negative quantities

`Cart.add` accepts a quantity below zero, which lowers the total.

## Acceptance criteria

- Adding a negative quantity raises an error and leaves the cart as it was.
```

`kit validate` checks these files offline. `kit.d.ts` and `flow.schema.json` are only for editors.
"""


def write_initial_files(path: Path, acceptor_url: str | None) -> Iterator[str]:
    """Create the missing files in the repository that contains `path`, and yield the lines to print."""
    if acceptor_url is not None and not _URL_PATTERN.fullmatch(acceptor_url):
        raise KitError("--url (or KIT_PUBLIC_URL) must be the acceptor's URL, such as https://kit.example.com")
    root = find_project_root(path)
    detected_commands = detect_project_commands(root)
    setup_commands = {directory: commands.setup for directory, commands in detected_commands.items() if commands.setup}
    test_commands = {directory: commands.test for directory, commands in detected_commands.items() if commands.test}
    contents_by_path = {
        CONFIG_PATH: _CONFIG_TEMPLATE.format(
            setup=_render_config_entry("setup", setup_commands), test=_render_config_entry("test", test_commands)
        ),
        f"{SLOPKIT_DIRECTORY}/README.md": _README_TEXT,
        f"{SLOPKIT_DIRECTORY}/kit.d.ts": render_config_types(),
        f"{SLOPKIT_DIRECTORY}/flow.schema.json": render_flow_schema(),
        _CI_TEMPLATE_PATH: (resources.files("kit_sync") / "templates" / "kit-sync.yml").read_text(encoding="utf-8"),
        _CI_CONFIG_PATH: _render_ci_include(acceptor_url),
    }
    _validate_parent_directories(root, contents_by_path)

    yield f"In {root}:"
    created_paths = set()
    for relative_path, content in contents_by_path.items():
        if _create_file_if_missing(root / relative_path, content):
            created_paths.add(relative_path)
            yield f"  created  {relative_path}"
        else:
            yield f"  kept     {relative_path}"

    yield ""
    if CONFIG_PATH in created_paths:
        yield from _describe_detected_commands(setup_commands, test_commands)
    yield from _describe_remaining_ci_steps(root, acceptor_url, was_ci_config_created=_CI_CONFIG_PATH in created_paths)
    yield "Next: commit and push these files, then run `kit connect <group/project>`."


def _validate_parent_directories(root: Path, relative_paths: Iterable[str]) -> None:
    """Raise KitError if a parent directory of any of `relative_paths` is a symlink or a file."""
    for directory in sorted({root / parent for path in relative_paths for parent in Path(path).parents}):
        if directory.is_symlink() or directory.is_file():
            raise KitError(f"{directory} is a file or a symlink, but must be a directory; nothing was written")


def _describe_detected_commands(setup_commands: Mapping[str, str], test_commands: Mapping[str, str]) -> Iterator[str]:
    if not test_commands:
        yield f"No test command was found. Set `test` in {CONFIG_PATH}, or changes advance untested."
        return
    yield "Inferred from the repository's files, and not yet run (`kit try --check` runs them):"
    for config_key, commands_by_directory in (("setup", setup_commands), ("test", test_commands)):
        for directory, command in commands_by_directory.items():
            location = "" if directory == "." else f" in {directory}"
            yield f"  {config_key}{location}: {command}"


def _describe_remaining_ci_steps(root: Path, acceptor_url: str | None, *, was_ci_config_created: bool) -> Iterator[str]:
    """Yield the edits that the user must still make to the CI configuration."""
    if not was_ci_config_created:
        ci_config_path = root / _CI_CONFIG_PATH
        if ci_config_path.is_file() and b"kit-sync.yml" in ci_config_path.read_bytes():
            return
        include = _render_ci_include(acceptor_url)
        yield f"Add this to {_CI_CONFIG_PATH}, under its `include:` if it has one:\n\n{include}"
    if acceptor_url is None:
        yield (
            f"In {_CI_CONFIG_PATH}, replace {_PLACEHOLDER_URL} with the acceptor's URL. "
            "Until then kit:sync-push only warns."
        )


def _render_config_entry(config_key: str, commands_by_directory: Mapping[str, str]) -> str:
    """Return the config.ts property `config_key`, or a commented-out example if there are no commands."""
    if not commands_by_directory:
        return f'// {config_key}: "make {config_key}"'
    value = json.dumps(commands_by_directory.get(".", commands_by_directory), indent=2, ensure_ascii=False)
    return f"{config_key}: " + value.replace("\n", "\n  ")


def _render_ci_include(acceptor_url: str | None) -> str:
    quoted_url = json.dumps(acceptor_url.rstrip("/") if acceptor_url else _PLACEHOLDER_URL)
    return f"include:\n  - local: {_CI_TEMPLATE_PATH}\n    inputs:\n      url: {quoted_url}\n"


def _create_file_if_missing(path: Path, content: str) -> bool:
    """Write `content` to a new file at `path`. Returns False if `path` already exists."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:  # mode "x" also fails on a dangling symlink
            file.write(content)
    except FileExistsError:
        return False
    except OSError as error:
        raise KitError(f"cannot write {path}: {error.strerror}") from None
    return True
