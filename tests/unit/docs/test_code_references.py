"""The pages for contributors cite only modules, classes and functions that exist."""

import pkgutil
import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[3]


def list_dotted_names(page_path: str) -> list[str]:
    """Return the qualified names in `page_path`. Under the heading "In `package`", names are relative to it."""
    names = []
    for section in re.split(r"^#+ ", (REPOSITORY / page_path).read_text(), flags=re.MULTILINE):
        package_match = re.match(r"In `(\w+)`", section)
        for name in re.findall(r"`(\w+(?:\.\w+)+)`", section):
            if name.startswith("kit_"):
                names.append(name)
            elif package_match:
                names.append(f"{package_match[1]}.{name}")
    return names


@pytest.mark.parametrize(
    "name", [*list_dotted_names("docs/explanation/architecture.md"), *list_dotted_names("CONTRIBUTING.md")]
)
def test_cited_name_exists(name):
    assert pkgutil.resolve_name(name) is not None
