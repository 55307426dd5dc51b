"""The manual's links and repository paths exist, its index is complete, and its settings page is current."""

import re
import runpy
from pathlib import Path

import pytest

from kit_core.settings import Settings

REPOSITORY = Path(__file__).parents[3]
INDEX_PAGE = REPOSITORY / "docs/README.md"
MANUAL_PAGES = sorted((REPOSITORY / "docs").rglob("*.md"))
ALL_PAGES = [*sorted(REPOSITORY.glob("*.md")), *MANUAL_PAGES]
CODE_BLOCK_PATTERN = re.compile(r"^(`{3,}).*?^\1", flags=re.DOTALL | re.MULTILINE)


def read_without_code_blocks(page: Path) -> str:
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def list_links(page: Path) -> list[tuple[Path, str]]:
    """Return the resolved path and the anchor, which may be empty, of each relative link in `page`."""
    prose = re.sub(r"`[^`\n]*`", "", read_without_code_blocks(page))
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def list_anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", read_without_code_blocks(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def format_page_id(page: Path) -> str:
    return str(page.relative_to(REPOSITORY))


@pytest.fixture(scope="module")
def settings_script():
    return runpy.run_path(str(REPOSITORY / "scripts/settings.py"))


@pytest.mark.parametrize("page", ALL_PAGES, ids=format_page_id)
def test_links_resolve(page):
    broken_links = [
        (path, anchor)
        for path, anchor in list_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]
    assert broken_links == []


@pytest.mark.parametrize("page", ALL_PAGES, ids=format_page_id)
def test_cited_repository_paths_exist(page):
    paths = re.findall(r"(?<![\w/])(?:tests|scripts|benchmarks|migrations/kit_\w+)/[\w/.]*\w", page.read_text())
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_index_links_to_every_page():
    linked_paths = {path for path, _ in list_links(INDEX_PAGE)}
    assert set(MANUAL_PAGES) - linked_paths == {INDEX_PAGE}


def test_settings_script_covers_every_settings_class(settings_script):
    sections = settings_script["SECTIONS"].values()
    listed_classes = {base for section in sections for settings_class in section for base in settings_class.__mro__}
    product_classes = {subclass for subclass in Settings.__subclasses__() if subclass.__module__.startswith("kit_")}
    assert product_classes <= listed_classes


def test_settings_page_is_current(settings_script):
    expected = "\n".join(settings_script["render_settings_lines"]()) + "\n"
    assert (REPOSITORY / "docs/reference/settings.md").read_text() == expected, (
        "run: python scripts/settings.py > docs/reference/settings.md"
    )
