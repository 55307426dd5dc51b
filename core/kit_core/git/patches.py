"""Compares two versions of a merge request's patch."""

from kit_core.git.repository import Repository


async def is_same_patch(repo: Repository, *, old_base: str, old_head: str, base: str, head: str) -> bool:
    """Return whether applying `old_base..old_head` to `base` gives the files of `head`, ignoring `notes.md`."""
    expected_tree = old_head
    if old_base != base:
        # Before git 2.40, merge-tree takes no merge base, so both trees are committed on a synthetic parent.
        root = await repo.commit_tree(f"{old_base}^{{tree}}", [], "Old base")
        ours = await repo.commit_tree(f"{old_head}^{{tree}}", [root], "Old head")
        theirs = await repo.commit_tree(f"{base}^{{tree}}", [root], "New base")
        expected_tree, conflicts = await repo.merge_trees(ours, theirs)
        if not all(map(_is_notes_path, conflicts)):
            return False
    return not await repo.get_diff(expected_tree, head, limit=1)


def _is_notes_path(path: str) -> bool:
    return path.startswith(".slopkit/") and path.endswith("/notes.md")
