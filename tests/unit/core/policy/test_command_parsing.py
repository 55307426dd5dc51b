"""Parsing of the text after `@kit`."""

import pytest

from kit_core.policy.commands import is_bare_command, parse_command


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("STOP!", ("stop", "")),
        ("please, pause now", ("pause", "now")),
        ("", ("help", "")),
        ("grant  $10", ("grant", "$10")),
    ],
)
def test_command_is_normalized_and_split_from_argument(line, expected):
    assert parse_command(line) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("@kit pause", True),
        ("@Kit grant 5M tokens\r\n", True),
        ("@kit retry\n\nAlso keep the old name.", False),
        ("@kit use tabs", False),
        ("@kit-developer stop", False),
        ("", False),
    ],
)
def test_only_a_known_command_without_other_text_is_bare(body, expected):
    assert is_bare_command(body) is expected
