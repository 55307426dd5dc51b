"""The reliability page cites only test functions that exist."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[3]


def list_cited_tests() -> list[tuple[str, str]]:
    """Return the file path and name of each cited test. A name belongs to the last path before it."""
    page_text = (REPOSITORY / "docs/explanation/reliability.md").read_text()
    cited_tests, current_path = [], ""
    for citation in re.findall(r"`(tests/[\w/.]+|test_\w+)`", page_text):
        if citation.startswith("tests/"):
            current_path = citation
        else:
            cited_tests.append((current_path, citation))
    return cited_tests


def test_citations_are_parsed():
    assert len(list_cited_tests()) > 50


def test_cited_tests_exist():
    missing_tests = [
        (path, name) for path, name in list_cited_tests() if f"def {name}(" not in (REPOSITORY / path).read_text()
    ]
    assert missing_tests == []
