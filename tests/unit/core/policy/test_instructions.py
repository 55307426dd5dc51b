"""Parsing of imports in instruction files, and resolution of symlinks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit_core.policy.instructions import parse_imports
from kit_core.policy.symlinks import Symlinks

FRAGMENTS = ["@", "\n", "-", "+", "`", "```", "> ", "/", "..", "a", "b", "\\", " ", "\0", "é"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join)


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("@a.md\n# @b.md#section\n> - @c\\ d.md", {"a.md", "b.md", "c d.md"}),
        ("(see @docs/__init__.md).", {"docs/__init__.md).", "docs/__init__.md"}),
        ("user@example.com `@a.md`\n```\n@b.md\n```", set()),
    ],
)
def test_parse_imports_ignores_code_and_email_addresses(markdown, expected):
    assert parse_imports(markdown) == expected


@settings(derandomize=True, max_examples=500, deadline=None)
@given(TEXTS)
def test_parse_imports_never_returns_an_empty_path(markdown):
    assert "" not in parse_imports(markdown)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(TEXTS, TEXTS, TEXTS)
def test_resolved_path_is_normalized(first_target, second_target, suffix):
    path = Symlinks({"a": first_target, "b": second_target}, "/repo").resolve_path(f"a/{suffix}").path
    assert path is None or not {"", ".", ".."} & set(path.split("/"))
