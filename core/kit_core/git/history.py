"""Read-only queries on commits, trees and diffs. No file in a commit can change the format of their output."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache

from kit_core.git.process import MAX_GIT_OUTPUT_BYTES, GitError, GitOutput, GitRunner, OutputTooLargeError
from kit_core.git.values import SUBMODULE_MODE, Change, ChangeStatus, Commit, GitFile, is_object_id, validate_revision

MAX_DIFF_BYTES = 1_000_000
_MAX_CACHE_BYTES = 8 * 2**20
_MAX_CACHED_OUTPUT_BYTES = 2**18
_CACHE_ENTRY_OVERHEAD_BYTES = 1000
_EXCLUDE_NOTES_PATHSPEC = ":(top,exclude,glob).slopkit/**/notes.md"
_STATUS_BY_LETTER: frozendict[str, ChangeStatus] = frozendict(A="added", D="deleted", R="renamed")


class TreeEntry(NamedTuple):
    mode: str
    oid: str


@dataclass(frozen=True, slots=True)
class NewObject:
    """A git object that a push would add to the remote."""

    oid: str
    object_type: str  # blob, tree or commit
    size_bytes: int
    path: str  # one of the object's paths; empty for a commit or a root tree


# Git's output for commits that are named by object ID never changes, and successive jobs repeat many queries.
_output_cache: LRUCache[tuple[GitRunner, tuple[str, ...], int], GitOutput] = LRUCache(
    _MAX_CACHE_BYTES, getsizeof=lambda output: len(output.data) + _CACHE_ENTRY_OVERHEAD_BYTES
)


class CommitHistory:
    """The read-only half of `Repository`."""

    def __init__(self, git: GitRunner) -> None:
        self.git = git

    async def _run_cached(
        self,
        revisions: Collection[str],
        *args: str,
        ok: tuple[int, ...] = (0,),
        max_output_bytes: int = MAX_GIT_OUTPUT_BYTES,
    ) -> GitOutput:
        """Run `git *args`, whose output must depend only on `revisions` and their history.

        The output is cached if all `revisions` are object IDs and the repository is not shallow, since a fetch can
        extend a shallow history.
        """
        is_immutable = (
            self.git.is_bare and all(map(is_object_id, revisions)) and not (self.git.directory / "shallow").exists()
        )
        cache_key = self.git, args, max_output_bytes
        if is_immutable and (cached_output := _output_cache.get(cache_key)):
            return cached_output
        output = await self.git(*args, ok=ok, max_output_bytes=max_output_bytes)
        # In a corrupt repository, git can print an error and still exit with the accepted code 1.
        if is_immutable and not output.stderr and len(output.data) <= _MAX_CACHED_OUTPUT_BYTES:
            _output_cache[cache_key] = output
        return output

    async def resolve_commit(self, name: str) -> str | None:
        """Return the SHA of the revision `name`, such as HEAD, or None if it is not a commit in this repository."""
        output = await self.git("rev-parse", "--verify", "--quiet", f"{validate_revision(name)}^{{commit}}", ok=(0, 1))
        return output.text or None

    async def has_commit(self, sha: str) -> bool:
        return await self.resolve_commit(sha) is not None

    async def list_tree_entries(self, sha: str, *prefixes: str) -> dict[str, TreeEntry]:
        """Map the path of each file of `sha` at or below `prefixes` to its entry. No prefix, or "", selects all."""
        pathspecs = [f":(literal){prefix}" for prefix in prefixes] if all(prefixes) else []
        output = await self._run_cached(
            [sha], "ls-tree", "-r", "-z", "--full-tree", validate_revision(sha), "--", *pathspecs
        )
        # Each record is "<mode> <type> <oid>\t<path>".
        records = (record.split("\t", 1) for record in output.text.split("\0") if record)
        return {path: TreeEntry(metadata[:6], metadata.rpartition(" ")[2]) for metadata, path in records}

    async def read_objects(self, oids: Collection[str], *, limit: int = MAX_GIT_OUTPUT_BYTES) -> dict[str, bytes]:
        """Map each of `oids` to its content.

        Raises GitError if an object is missing, and OutputTooLargeError if the total exceeds `limit` bytes.
        """
        if not oids:
            return {}
        stdin = "\n".join(set(oids)).encode()
        data = (await self.git("cat-file", "--batch", stdin=stdin, max_output_bytes=limit)).data
        contents = {}
        header_start = 0
        # Each record is "<oid> <type> <size>\n<content>\n", or "<oid> missing\n".
        while header_start < len(data):
            content_start = data.index(b"\n", header_start) + 1
            oid, *_, size = data[header_start:content_start].decode().split()
            if not size.isdigit():
                raise GitError(f"The object {oid} is missing from the repository.")
            content_end = content_start + int(size)
            contents[oid] = data[content_start:content_end]
            header_start = content_end + 1
        return contents

    async def read_files(self, sha: str, *prefixes: str) -> dict[str, GitFile]:
        """Map the full path of each file of `sha` at or below `prefixes` to its content. Symlinks are not followed."""
        entries = await self.list_tree_entries(sha, *prefixes)
        blobs = await self.read_objects([entry.oid for entry in entries.values() if entry.mode != SUBMODULE_MODE])
        return {path: GitFile(entry.mode, blobs.get(entry.oid, b"")) for path, entry in entries.items()}

    async def read_file(self, sha: str, path: str) -> bytes | None:
        """Return the content of `path` in `sha`, or None if it is missing, a directory or a submodule."""
        entry = (await self.list_tree_entries(sha, path)).get(path)
        if entry is None or entry.mode == SUBMODULE_MODE:
            return None
        return (await self.read_objects([entry.oid]))[entry.oid]

    async def find_merge_base(self, first: str, second: str) -> str | None:
        """Return the best common ancestor of the commits `first` and `second`, or None if they are unrelated."""
        revisions = [validate_revision(first), validate_revision(second)]
        output = await self._run_cached(revisions, "merge-base", *revisions, ok=(0, 1))
        return output.text or None

    async def find_merge_bases(self, head: str, others: Collection[str]) -> list[str]:
        """Return the newest commits that `head` has in common with any of `others`."""
        output = await self.git("merge-base", "--all", *map(validate_revision, (head, *others)), ok=(0, 1))
        return output.text.split()

    async def list_new_objects(
        self, head: str, known_shas: Collection[str], *, max_output_bytes: int = MAX_GIT_OUTPUT_BYTES
    ) -> list[NewObject]:
        """List the objects that are reachable from `head` but not from `known_shas`, in any commit between them."""
        revisions = _build_revision_range(head, known_shas)
        listing = await self.git("rev-list", "--objects", *revisions, "--", max_output_bytes=max_output_bytes)
        format_option = "--batch-check=%(objectname) %(objecttype) %(objectsize) %(rest)"
        output = await self.git("cat-file", format_option, stdin=listing.data)
        rows = (line.split(" ", 3) for line in output.text.split("\n") if line)
        return [NewObject(oid, object_type, int(size), path) for oid, object_type, size, path in rows]

    async def contains_text(self, sha: str, text: str) -> bool:
        """Return whether a file of `sha` contains `text`, or any line of it. `text` does not appear in git's argv."""
        output = await self.git(
            "grep", "-q", "-F", "-f", "-", validate_revision(sha), "--", stdin=text.encode(), ok=(0, 1)
        )
        return output.exit_code == 0

    async def is_ancestor(self, ancestor: str, descendant: str) -> bool:
        """Return whether `ancestor` is in the history of `descendant`. A commit is its own ancestor."""
        revisions = [validate_revision(ancestor), validate_revision(descendant)]
        output = await self._run_cached(revisions, "merge-base", "--is-ancestor", *revisions, ok=(0, 1))
        return output.exit_code == 0

    async def list_commits(self, base: str | Sequence[str] | None, head: str, *, limit: int = 10_000) -> list[Commit]:
        """List the newest `limit` commits that are reachable from `head` but not from any `base`, oldest first."""
        bases = [base] if isinstance(base, str) else base or []
        options = ("-z", "--no-show-signature", "--topo-order", "--reverse", f"--max-count={limit}")
        format_option = "--format=%H%n%an%n%ae%n%P%n%s%n%B"
        output = await self.git("log", *options, format_option, *_build_revision_range(head, bases), "--")
        rows = (record.split("\n", 5) for record in output.text.split("\0") if record)
        return [
            Commit(sha, author, subject, tuple(parents.split()), message, email)
            for sha, author, email, parents, subject, message in rows
        ]

    async def list_changes(self, base: str, head: str) -> list[Change]:
        """List the files that differ between `base` and `head`. For a merge request's changes, pass its merge base."""
        revisions = [validate_revision(base), validate_revision(head)]
        output = await self._run_cached(revisions, "diff-tree", "-r", "-z", "-M", "--raw", "--numstat", *revisions)
        return list(_parse_changes(output.text))

    async def get_diff(self, base: str, head: str, *, paths: Sequence[str] = (), limit: int = MAX_DIFF_BYTES) -> str:
        """Return the diff from `base` to `head`, restricted to `paths` if given, without `.slopkit/**/notes.md`.

        A diff over `limit` bytes is truncated at a line boundary, and ends with a notice.
        """
        args = _build_diff_args(base, head, paths)
        with suppress(OutputTooLargeError):
            output = await self._run_cached([base, head], *args, max_output_bytes=limit)
            return output.data.decode(errors="replace")
        diff = bytearray()

        def append_chunk(chunk: bytes) -> None:
            diff.extend(chunk)
            if len(diff) > limit:
                diff[diff.rfind(b"\n", 0, limit) + 1 :] = f"[… the diff is cut at {limit:,} bytes]\n".encode()
                raise OutputTooLargeError  # stops git

        with suppress(OutputTooLargeError):
            await self.git(*args, sink=append_chunk)
        return diff.decode(errors="replace")

    async def compute_patch_digest(self, target_sha: str, head: str) -> str:
        """Return a digest of the lines that `head` changes and their context, or "" if it changes nothing.

        Line numbers are excluded, so that a rebase keeps the digest. An edit that moves to another position with the
        same context keeps it too, so equal digests do not prove equal patches.
        """
        base = await self.find_merge_base(target_sha, head) or await self.get_empty_tree()
        hasher = _PatchHasher()
        await self.git(*_build_diff_args(base, head, (), "--full-index"), sink=hasher.update)
        return hasher.get_digest()

    async def get_empty_tree(self) -> str:
        """Return the object ID of the empty tree."""
        return (await self.git("hash-object", "-t", "tree", "--stdin")).text


def _build_revision_range(head: str, excluded_shas: Collection[str]) -> list[str]:
    return [validate_revision(head), *(f"^{validate_revision(sha)}" for sha in excluded_shas)]


def _build_diff_args(base: str, head: str, paths: Sequence[str], *options: str) -> list[str]:
    revisions = [validate_revision(base), validate_revision(head)]
    pathspecs = [f":(top,literal){path}" for path in paths] or [":(top)"]
    return ["diff-tree", "-r", "-p", "-M", *options, *revisions, "--", *pathspecs, _EXCLUDE_NOTES_PATHSPEC]


def _parse_changes(output: str) -> Iterator[Change]:
    """Parse the `output` of `git diff-tree -z --raw --numstat`: all raw records, then all counts in the same order."""
    fields = iter(output.split("\0")[:-1])
    raw_records: list[tuple[str, str | None, ChangeStatus]] = []
    record_index = 0
    for field in fields:
        if field.startswith(":"):
            status = _STATUS_BY_LETTER.get(field.rpartition(" ")[2][0], "modified")
            old_path = next(fields) if status == "renamed" else None
            raw_records.append((next(fields), old_path, status))
            continue
        added_count, removed_count, path = field.split("\t", 2)
        if not path:  # a rename, whose old and new paths follow as separate fields
            next(fields)
            next(fields)
        if added_count == "-":
            yield Change(*raw_records[record_index], added=0, removed=0, binary=True)
        else:
            yield Change(*raw_records[record_index], added=int(added_count), removed=int(removed_count))
        record_index += 1


class _PatchHasher:
    """Hashes a streamed diff, excluding line numbers, similarity scores and the blob IDs of text files.

    Unlike `git patch-id`, it distinguishes patches that differ only in whitespace, which can change a program.
    """

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self._partial_line = bytearray()
        self._index_line = b""  # the current file's blob IDs, which identify a change to a binary file
        self._is_empty = True

    def update(self, chunk: bytes) -> None:
        self._is_empty = False
        *line_ends, remainder = chunk.split(b"\n")
        for line_end in line_ends:
            line = bytes(self._partial_line) + line_end
            self._partial_line.clear()
            if line.startswith(b"index "):
                self._index_line = line
            elif line.startswith(b"Binary files "):
                self._hash.update(self._index_line + b"\n")
            elif line.startswith(b"@@"):
                self._hash.update(b"@@\n")
            elif not line.startswith(b"similarity index "):
                self._hash.update(line + b"\n")
        self._partial_line += remainder

    def get_digest(self) -> str:
        return "" if self._is_empty else self._hash.hexdigest()[:40]
