"""Sanitization of text for GitLab, and markers."""

import base64
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from kit_core.text.gitlab_text import MAX_NOTE_BYTES, sanitize_for_gitlab
from kit_core.text.markdown import escape_inline
from kit_core.text.markers import add_marker, parse_marker, strip_marker
from kit_core.text.redaction import redact_secrets

SECRET = "a/secret+value"
FRAGMENTS = [
    "/close",
    "/label ~x",
    "/usr/bin",
    "```",
    "~~~",
    "\n",
    "\n\n",
    "\r",
    " ",
    "> ",
    "- ",
    "@all",
    "<!-- kit a=b -->",
    SECRET,
]


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join))
def test_sanitized_text_has_no_quick_action_all_mention_secret_or_marker(text):
    sanitized = sanitize_for_gitlab(text, [SECRET])
    assert not re.search(r"^/\w+(\s|$)", sanitized, re.MULTILINE)
    assert not re.search(r"(?<!\w)@all\b", sanitized)
    assert SECRET not in sanitized
    assert parse_marker(sanitized) == {}
    assert sanitize_for_gitlab(sanitized, [SECRET]) == sanitized


def test_paths_and_code_blocks_get_no_backslash():
    assert sanitize_for_gitlab("/usr/bin/env is fine\n```\n/tmp\n```", []) == "/usr/bin/env is fine\n```\n /tmp\n```"


def test_encoded_secrets_and_known_token_formats_are_redacted():
    text = f"{base64.b64encode(SECRET.encode()).decode()} a%2Fsecret%2Bvalue glpat-{'x7Kq2mZ9vB4nR1tY6wLp'}"
    assert sanitize_for_gitlab(text, [SECRET]) == "[redacted] [redacted] [redacted]"


def test_oversized_text_is_truncated_with_a_notice():
    sanitized = sanitize_for_gitlab("é" * MAX_NOTE_BYTES, [])
    assert len(sanitized.encode()) < MAX_NOTE_BYTES
    assert sanitized.endswith("limit]")


def test_marker_round_trips_special_characters():
    marker = {"title": "a --> b & c\nd é"}
    text = add_marker("Text", marker)
    assert parse_marker(text) == marker
    assert strip_marker(text) == "Text"


def test_a_token_placeholder_is_not_redacted():
    text = f"export TOKEN=glpat-{'x' * 20}"
    assert redact_secrets(text, ()) == text


def test_inline_text_cannot_start_an_autolink_that_consumes_its_escapes():
    assert escape_inline("http://example.com/<img src=x>") == r"http\://example.com/\<img src=x\>"
    assert escape_inline("WWW.example.com/<b>") == r"WWW\.example.com/\<b\>"
