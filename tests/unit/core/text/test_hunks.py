"""Parsing of zero-context diffs."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kit_core.text.hunks import parse_hunks

FRAGMENTS = ["@", "@@ -1,2 +3 @@", "\n", "-", "+", "a", "\\", " ", "\0", "é"]


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join))
def test_malformed_diff_gives_at_most_one_hunk_per_header(text):
    assert len(parse_hunks(text.encode())) <= text.count("@@ -")
