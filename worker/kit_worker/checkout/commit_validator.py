"""Validates an agent's commits in the worker's repository, before they may be pushed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from kit_core.domain.config import Config
from kit_core.errors import KitError
from kit_core.git import Commit, OutputTooLargeError, Repository
from kit_core.git.history import NewObject, TreeEntry
from kit_core.git.values import SUBMODULE_MODE
from kit_core.policy.commits import (
    ProtectedPaths,
    count_conflict_markers,
    find_message_problem,
    format_path_list,
    is_lfs_pointer,
)
from kit_core.text.secrets import find_secrets
from kit_worker.checkout.dropped_changes import find_reverted_paths, find_rewritten_paths
from kit_worker.checkout.protected_paths import load_protected_paths
from kit_worker.checkout.settings import CheckoutSettings

_MAX_PATHSPEC_COUNT = 100
_MAX_LISTING_BYTES = 128 * 2**20  # the paths of about two million files
_MAX_REPORTED_COUNT = 20
_SECRET_LOCATION_BY_OBJECT_TYPE = frozendict(commit="a commit's message or author", tree="a file's name")


class CommitsRejectedError(KitError):
    """The commits may not be pushed. The message gives the agent the reason and the remedy."""


@dataclass(frozen=True, slots=True)
class CollectedCommits:
    """The validated state of a checkout."""

    head: str
    dirty_paths: list[str]  # the paths with uncommitted changes
    bundle: bytes  # the new commits of `head`; empty if there are none


@dataclass(frozen=True, slots=True)
class CommitValidator:
    """Validates the commits of one job. Each `_check_*` method returns problem messages for the agent."""

    repo: Repository
    start_sha: str  # the branch's pushed head when the job started
    target_sha: str
    default_sha: str
    config: Config
    ci_path: str | None  # GitLab's `ci_config_path` setting
    secrets: Collection[str]
    settings: CheckoutSettings

    @property
    def known_shas(self) -> list[str]:
        """The pushed commits. Their history is not the agent's work."""
        return list(dict.fromkeys([self.start_sha, self.target_sha, self.default_sha]))

    @property
    def rewrite_instructions(self) -> str:
        return (
            f"Rewrite your own commits, those after {self.start_sha[:12]}: use `git commit --amend`, or if you merged "
            f"nothing, `git reset --soft {self.start_sha[:12]}` and commit again."
        )

    async def validate_commits(self, head: str) -> str:
        """Validate the sandbox's `head`, and return the commit to push. Raises CommitsRejectedError.

        That commit is `head`, or if `head` rewrote the pushed history, a commit of its tree on top of `start_sha`.
        """
        if head == self.start_sha:
            return head
        try:
            # Reject a tree bomb first: a few small trees that reference each other can expand to billions of files.
            await self.repo.git("ls-tree", "-r", "-t", "--name-only", head, max_output_bytes=_MAX_LISTING_BYTES)
            merged_shas = await self._find_merged_commits(head)
            if not await self.repo.is_ancestor(self.start_sha, head):
                head = await self._squash_onto_start(head, merged_shas)
            problems = (
                await self._check_history(head)
                or await self._check_merges(head, merged_shas)
                or await self._check_final_tree(head, merged_shas)
            )
        except OutputTooLargeError:
            problems = [f"The commits hold too many files. {self.rewrite_instructions}"]
        if problems:
            raise CommitsRejectedError("\n".join(problems))
        return head

    async def _find_merged_commits(self, head: str) -> list[str]:
        """Return the newest commits of the target or default branch that `head` contains and `start_sha` does not."""
        bases = await self.repo.find_merge_bases(head, [self.target_sha, self.default_sha])
        return [base for base in bases if not await self.repo.is_ancestor(base, self.start_sha)]

    async def _list_new_commits(self, head: str) -> list[Commit]:
        """List the agent's commits in `head`. Raises CommitsRejectedError beyond `commit_limit_count`."""
        max_count = self.settings.commit_limit_count
        commits = await self.repo.list_commits(self.known_shas, head, limit=max_count + 1)
        if len(commits) > max_count:
            raise CommitsRejectedError(f"There are more than {max_count} new commits. {self.rewrite_instructions}")
        return commits

    async def _squash_onto_start(self, head: str, merged_shas: list[str]) -> str:
        """Return a commit with the tree of the amended or rebased `head`, on top of `start_sha` and `merged_shas`.

        Raises CommitsRejectedError if `head` drops or edits pushed changes.
        """
        short_start_sha = self.start_sha[:12]
        commits = await self._list_new_commits(head)
        base = await self.repo.find_merge_base(self.start_sha, head)
        if not commits or not base:
            raise CommitsRejectedError(
                f"HEAD no longer contains {short_start_sha}, which is already pushed. Run "
                f"`git reset --hard {short_start_sha}`. To undo a pushed commit, then use `git revert`."
            )
        if paths := await find_rewritten_paths(self.repo, base=base, pushed=self.start_sha, head=head):
            raise CommitsRejectedError(
                f"HEAD rewrites the pushed history, and drops or edits pushed changes in {format_path_list(paths)}. "
                f"Run `git reset --hard {short_start_sha}` and apply your own changes as new commits; your current "
                f"HEAD is {head[:12]}. Update the branch with `git merge`, not `git rebase`. If the task requires "
                "changing or reverting pushed work, do so in a new commit whose message gives the reason."
            )
        if not merged_shas and not await self.repo.list_changes(self.start_sha, head):
            return self.start_sha
        # A rebase also replays the pushed commits, whose messages do not describe the new changes.
        pushed_commits = await self.repo.list_commits([self.target_sha, self.default_sha], self.start_sha)
        pushed_messages = {commit.message for commit in pushed_commits}
        new_messages = [commit.message.strip() for commit in commits if commit.message not in pushed_messages]
        default_message = "Merge the target branch" if merged_shas else f"Amend: {commits[-1].subject}"
        message = "\n\n".join(new_messages) or default_message
        return await self.repo.commit_tree(f"{head}^{{tree}}", [self.start_sha, *merged_shas], message)

    async def _check_history(self, head: str) -> list[str]:
        """Check for what a later commit cannot undo: size, secrets, commit messages and Git LFS pointers."""
        commits = await self._list_new_commits(head)
        objects = await self.repo.list_new_objects(head, self.known_shas, max_output_bytes=_MAX_LISTING_BYTES)
        if problems := self._check_size(objects):
            return problems
        max_content_bytes = 2 * self.settings.commit_limit_mb * 2**20 + _MAX_LISTING_BYTES
        contents = await self.repo.read_objects([git_object.oid for git_object in objects], limit=max_content_bytes)
        if problems := await self._check_secrets(objects, contents):
            return problems
        problems = [problem for commit in commits if (problem := find_message_problem(commit.sha, commit.message))]
        if lfs_paths := [git_object.path for git_object in objects if is_lfs_pointer(contents[git_object.oid])]:
            problems.append(f"Agents cannot add or change Git LFS files: {format_path_list(lfs_paths)}.")
        return [*problems[:_MAX_REPORTED_COUNT], self.rewrite_instructions] if problems else []

    def _check_size(self, objects: Sequence[NewObject]) -> list[str]:
        limit_mb = self.settings.commit_limit_mb
        size_mb = sum(git_object.size_bytes for git_object in objects) / 2**20
        if size_mb <= limit_mb:
            return []
        blobs = [git_object for git_object in objects if git_object.object_type == "blob"]
        largest_blobs = sorted(blobs, key=lambda blob: blob.size_bytes)[-3:]
        return [
            f"The commits add {size_mb:,.0f} MB, and the limit is {limit_mb} MB. "
            f"The largest files are {format_path_list(blob.path for blob in largest_blobs)}. "
            f"{self.rewrite_instructions}"
        ]

    async def _check_secrets(self, objects: Sequence[NewObject], contents: Mapping[str, bytes]) -> list[str]:
        secrets_by_object = {
            git_object: set(find_secrets(contents[git_object.oid], self.secrets)) for git_object in objects
        }
        # An operator's password may be a common word. If the default branch contains it, a commit discloses nothing.
        leaked_secrets = {
            secret
            for secret in set().union(*secrets_by_object.values())
            if not await self.repo.contains_text(self.default_sha, secret)
        }
        locations = {
            _SECRET_LOCATION_BY_OBJECT_TYPE.get(git_object.object_type) or f"`{git_object.path}`"
            for git_object in objects
            if secrets_by_object[git_object] & leaked_secrets
        }
        if not locations:
            return []
        # A path can itself contain the secret.
        safe_locations = sorted(
            location for location in locations if not any(find_secrets(location.encode(), leaked_secrets))
        )
        location_list = ", ".join(safe_locations[:_MAX_REPORTED_COUNT])
        return [f"One of the operator's secrets is in {location_list}. {self.rewrite_instructions}"]

    async def _check_merges(self, head: str, merged_shas: list[str]) -> list[str]:
        """Check for a merge that reverts changes of one of its parents, such as `git merge -s ours`."""
        commits = await self._list_new_commits(head)
        # `git reset --soft` onto a target that is ahead of `start_sha` has the same effect, with no merge commit.
        fast_forward_shas = [sha for sha in merged_shas if await self.repo.is_ancestor(self.start_sha, sha)]
        for commit in commits:
            parents = commit.parents
            if len(parents) == 1 and parents[0] in fast_forward_shas:
                parents = (self.start_sha, *parents)
            for other_parent in parents[1:]:
                if paths := await self._find_reverted_paths(parents[0], other_parent, commit.sha, head):
                    return [
                        f"Combining {parents[0][:12]} and {other_parent[:12]} discards changes in "
                        f"{format_path_list(paths)} that do not conflict. Run `git reset --hard {parents[0][:12]}` and "
                        f"`git merge --no-ff {other_parent[:12]}` with no strategy option, resolve only the "
                        f"conflicting lines, and apply your later changes again; your current HEAD is {head[:12]}. "
                        "If the task requires reverting a change, do so in a separate commit after the merge."
                    ]
        return []

    async def _find_reverted_paths(self, ours: str, theirs: str, merge_sha: str, head: str) -> set[str]:
        """Return the paths in which `merge_sha` reverts a change of `ours` or `theirs` that `head` does not restore."""
        tree, conflicts = await self.repo.merge_trees(ours, theirs)
        paths: set[str] = set()
        for parent in (ours, theirs):
            find_paths = partial(find_reverted_paths, self.repo, before=parent, after=tree, conflicts=set(conflicts))
            reverted_paths = await find_paths(actual=merge_sha)
            if reverted_paths and merge_sha != head:
                reverted_paths &= await find_paths(actual=head)
            paths |= reverted_paths
        if conflicted_paths := paths.intersection(conflicts):
            # The only permitted resolution for a protected file is one whole side, which reverts the other.
            protected_paths = await self._load_protected_paths()
            paths -= {path for path in conflicted_paths if protected_paths.is_protected(path)}
        return paths

    async def _check_final_tree(self, head: str, merged_shas: list[str]) -> list[str]:
        """Check the agent's own changes for protected paths, conflict markers and nested repositories.

        Its own changes are the difference between `head` and git's automatic merge of `start_sha` and `merged_shas`.
        """
        baseline_sha, conflicts = await self._create_automatic_merge(merged_shas)
        changes = await self.repo.list_changes(baseline_sha, head)
        changed_paths = conflicts | {path for change in changes for path in (change.path, change.old_path) if path}
        if not changed_paths:
            return []
        prefixes = _select_listing_prefixes(changed_paths)
        head_entries = await self.repo.list_tree_entries(head, *prefixes)
        parent_trees = [await self.repo.list_tree_entries(sha, *prefixes) for sha in (self.start_sha, *merged_shas)]

        def matches_parent(path: str) -> bool:
            return any(head_entries.get(path) == entries.get(path) for entries in parent_trees)

        problems = []
        protected_paths = await self._load_protected_paths()
        if forbidden_paths := [
            path
            for path in changed_paths
            if protected_paths.is_protected(path) and not (path in conflicts and matches_parent(path))
        ]:
            source = (
                f"<{self.start_sha[:12]}, or the target branch if it changed them>" if merged_shas else baseline_sha
            )
            problems.append(
                f"Agents may not change {format_path_list(forbidden_paths)}. Restore each with "
                f"`git restore --source={source} -SW -- <path>` and commit; in a conflict, take one side whole. "
                "If the task needs the change, ask a user."
            )
        authored_entries = {
            path: head_entries[path] for path in changed_paths if path in head_entries and not matches_parent(path)
        }
        if unresolved_paths := await self._find_unresolved_paths(authored_entries, parent_trees):
            problems.append(
                f"Conflict markers are left in {format_path_list(unresolved_paths)}. Resolve the conflicts and commit."
            )
        new_submodule_paths = [
            path
            for path, entry in authored_entries.items()
            if entry.mode == SUBMODULE_MODE and not any(path in entries for entries in parent_trees)
        ]
        if new_submodule_paths and ".gitmodules" not in changed_paths:
            problems.append(
                f"{format_path_list(new_submodule_paths)}: a nested git repository, so none of its files were "
                "committed. Run `git rm --cached` on it, and remove it or its `.git`."
            )
        return problems

    async def _create_automatic_merge(self, merged_shas: list[str]) -> tuple[str, set[str]]:
        """Merge `merged_shas` into `start_sha`. Returns the commit, with conflict markers, and the conflicted paths."""
        merge_sha = self.start_sha
        conflicts: set[str] = set()
        for sha in merged_shas:
            tree, conflicted_paths = await self.repo.merge_trees(merge_sha, sha)
            merge_sha = await self.repo.commit_tree(tree, [merge_sha, sha], "Merge")
            conflicts.update(conflicted_paths)
        return merge_sha, conflicts

    async def _find_unresolved_paths(
        self, entries: Mapping[str, TreeEntry], parent_trees: Sequence[Mapping[str, TreeEntry]]
    ) -> list[str]:
        """Return the paths of `entries` that have more conflict markers than in every one of `parent_trees`.

        Some files, such as test fixtures, contain conflict markers on purpose.
        """

        async def count_markers_by_oid(tree_entries: Collection[TreeEntry]) -> dict[str, int]:
            blobs = await self.repo.read_objects([entry.oid for entry in tree_entries if entry.mode != SUBMODULE_MODE])
            return {oid: count_conflict_markers(data) for oid, data in blobs.items()}

        counts = await count_markers_by_oid(entries.values())
        parent_versions = {
            path: [tree[path] for tree in parent_trees if path in tree]
            for path, entry in entries.items()
            if counts.get(entry.oid)
        }
        parent_counts = await count_markers_by_oid(
            [entry for versions in parent_versions.values() for entry in versions]
        )
        return [
            path
            for path, versions in parent_versions.items()
            if counts[entries[path].oid] > max((parent_counts.get(entry.oid, 0) for entry in versions), default=0)
        ]

    async def _load_protected_paths(self) -> ProtectedPaths:
        return await load_protected_paths(
            self.repo, self.config, self.ci_path, default_sha=self.default_sha, start_sha=self.start_sha
        )


def _select_listing_prefixes(paths: Collection[str]) -> list[str]:
    """Return `paths` as the prefixes for `list_tree_entries`, which is faster, or [] if it must list the whole tree."""
    # A path that is not UTF-8 was decoded lossily, so git would not find it. "." is a conflict that names no file.
    if len(paths) > _MAX_PATHSPEC_COUNT or any(path == "." or "\ufffd" in path for path in paths):
        return []
    return sorted(paths)
