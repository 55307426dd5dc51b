"""Builds in-memory `.slopkit/` files, and asserts on their diagnostics."""

import pytest

from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.formats.files import LocalFile
from kit_core.formats.loader import load_project_files

SYMLINK_FILE = LocalFile("120000", b"/somewhere/else")


def build_project_files(contents):
    """Return a `FileMapping` for `contents`, whose keys are paths relative to `.slopkit/`."""
    return {f".slopkit/{path}": _build_file(content) for path, content in contents.items()}


def _build_file(content):
    if isinstance(content, LocalFile):
        return content
    return LocalFile("100644", content.encode() if isinstance(content, str) else content)


def collect_diagnostics(contents):
    """Load `contents`, which must be invalid, and return the diagnostics."""
    with pytest.raises(InvalidFilesError) as raised:
        load_project_files(build_project_files(contents))
    return raised.value.diagnostics


def assert_file_rejected(path, content, expected_line, expected_message):
    """Assert that `content` at `path` has exactly one diagnostic, which contains `expected_message`."""
    [diagnostic] = collect_diagnostics({path: content})
    assert diagnostic.path == f".slopkit/{path}"
    assert diagnostic.line == expected_line, diagnostic
    assert expected_message in diagnostic.message


def write_project_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(_build_file(content).data)


# Differences in encoding and whitespace that must not affect parsing.
TEXT_FILE_VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines above": lambda text: "\n \n" + text,
    "blank lines below": lambda text: text + "\n\n",
    "no final newline": lambda text: text.rstrip("\n"),
    "combined": lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n"),
}
