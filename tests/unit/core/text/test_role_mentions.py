"""Recognition of role mentions in a note."""

import pytest

from kit_core.domain.status import ROLE_FLOWS
from kit_core.text.mentions import parse_mentions


@pytest.mark.parametrize(
    ("text", "is_mention"),
    [
        ("(@kit-developer)", True),
        ("@kit-developer.", True),
        ("**@kit-developer**\r\n", True),
        ("- [ ] @kit-developer", True),
        ("> quoted\n\n@kit-developer", True),
        ("a@kit-developer", False),
        ("@kit-developer2 @kit-developer-x @kit-developer.x @kit-developer/x", False),
        ("`@kit-developer`", False),
        ("```\n@kit-developer\n```", False),
        ("    @kit-developer", False),
        ("> @kit-developer", False),
        (">>>\n@kit-developer\n>>>", False),
        ("[@kit-developer](https://example.com)", False),
        ("<!-- @kit-developer -->", False),
    ],
)
def test_mention_counts_only_outside_code_quotes_and_links(text, is_mention):
    assert parse_mentions(text, ROLE_FLOWS).roles == (("developer",) if is_mention else ())
