"""Parsing of `@kit` commands."""

import pytest

from kit_core.policy.commands import parse_command, parse_job_id


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", ("help", "")),
        ("?", ("help", "")),
        ("please", ("help", "")),
        ("Status", ("status", "")),
        ("why?", ("why", "")),
        ("/retry", ("retry", "")),
        ("Please, STOP!", ("stop", "")),
        ("cancel", ("stop", "")),
        ("continue", ("resume", "")),
        ("unpause job 41", ("resume", "job 41")),
        ("grant   5M tokens", ("grant", "5M tokens")),
        ("pleased", ("pleased", "")),
        ("don't stop", ("don't", "stop")),
    ],
)
def test_parse_command_normalizes_only_the_name(line, expected):
    assert parse_command(line) == expected


@pytest.mark.parametrize(
    ("argument", "expected"),
    [("41", 41), (" Job 41. ", 41), ("", None), ("-1", None), ("41 42", None), ("٤١", None), ("9" * 19, None)],
)
def test_parse_job_id_accepts_one_ascii_integer(argument, expected):
    assert parse_job_id(argument) == expected
