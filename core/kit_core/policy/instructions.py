"""Identifies the repository files that agent programs load as instructions, and the files that those import."""

import re
from collections.abc import Collection
from functools import cache

lazy from markdown_it import MarkdownIt

from kit_core.policy.symlinks import Symlinks

CODEOWNERS_PATHS = ("CODEOWNERS", "docs/CODEOWNERS", ".gitlab/CODEOWNERS")

# The conventions of Claude Code, Codex and OpenCode, which apply in any directory. OpenCode's CONTEXT.md is matched
# case-sensitively, because `context.md` is a common name for a documentation page.
_INSTRUCTION_PATH = re.compile(
    r"""(?:^|/)(?:
      (?:agents(?:\.override)?\.md | claude(?:\.local)?\.md | (?-i:CONTEXT\.md) | \.mcp\.json | opencode\.jsonc?)\Z
    | \.(?:claude|agents|codex|opencode)(?:/|\Z)
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_IMPORT = re.compile(r"(?<!\w)@((?:\\ |[^\s\\#]){1,4096})")
_TRAILING_PUNCTUATION = ".,;:!?)]}>*_~\"'"


def is_instruction_path(path: str) -> bool:
    """Return whether an agent program loads `path` as instructions or as configuration."""
    return _INSTRUCTION_PATH.search(path) is not None


def find_instruction_files(paths: Collection[str], symlinks: Symlinks) -> set[str]:
    """Return those of `paths` that can contain imports: Markdown instruction files, and symlinks to files."""
    pending_paths = list(filter(is_instruction_path, paths))
    visited_paths: set[str] = set()
    instruction_files = set()
    while pending_paths:
        if (path := pending_paths.pop()) in visited_paths:
            continue
        visited_paths.add(path)
        if path not in symlinks.targets:
            if path.casefold().endswith(".md"):
                instruction_files.add(path)
        elif (target := symlinks.resolve_path(path).path) in paths:
            instruction_files.add(path)
        elif target:  # a symlink to a directory
            pending_paths += [child for child in paths if child.startswith(f"{target}/")]
    return instruction_files


@cache
def _get_parser() -> MarkdownIt:
    return MarkdownIt("zero").enable(["backticks", "blockquote", "fence", "heading", "list"])


def parse_imports(markdown: str) -> set[str]:
    """Return the paths of the `@path` imports in `markdown`, as written. Fenced code and code spans import nothing.

    A path that ends in punctuation is returned with and without it.
    """
    if not _IMPORT.search(markdown):
        return set()
    texts = (
        child.content
        for token in _get_parser().parse(markdown)
        for child in token.children or ()
        if child.type == "text"
    )
    paths = {path.replace("\\ ", " ") for text in texts for path in _IMPORT.findall(text)}
    return (paths | {path.rstrip(_TRAILING_PUNCTUATION) for path in paths}) - {""}
