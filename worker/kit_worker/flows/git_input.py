"""Reads the fields of a FlowInput that come from the git repository."""

import asyncio
from typing import TypedDict

from kit_core.git import Repository
from kit_core.text.diffs import find_weakened_tests

GUIDANCE_FILES = ("AGENTS.md", "CLAUDE.md")  # in order of precedence
_SYMLINK_MODE = "120000"


class GitFlowInput(TypedDict):
    """Keyword arguments for FlowInput."""

    base: str
    head: str
    diff: str
    weakened_tests: tuple[str, ...]
    guidance: str


async def read_git_flow_input(repo: Repository, *, default_sha: str, target_sha: str, head: str) -> GitFlowInput:
    """Return the diff from the merge base of `target_sha` to `head`, and the repository's guidance for agents.

    Agents follow the guidance, so like the configuration it is read from the default branch, at `default_sha`.
    """
    base, files = await asyncio.gather(
        repo.find_merge_base(target_sha, head), repo.read_files(default_sha, *GUIDANCE_FILES)
    )
    base = base or target_sha
    diff = await repo.get_diff(base, head) if base != head else ""
    contents = (files[name].data for name in GUIDANCE_FILES if name in files and files[name].mode != _SYMLINK_MODE)
    guidance = next(contents, b"").decode("utf-8-sig", errors="replace")
    weakened_tests = tuple(find_weakened_tests(diff))
    return GitFlowInput(base=base, head=head, diff=diff, weakened_tests=weakened_tests, guidance=guidance)


async def compute_interdiff(repo: Repository, *, old_base: str, old_head: str, base: str, head: str) -> str | None:
    """Return the diff from `old_head` to `head`, without the target branch's changes from `old_base` to `base`.

    Returns None if `repo` no longer has `old_head`.
    """
    if old_head == head:
        return ""
    if not await repo.has_commit(old_head):
        return None
    if old_base != base:
        old_head, _ = await repo.merge_trees(old_head, base)
    return await repo.get_diff(old_head, head)
