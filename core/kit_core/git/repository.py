"""The worker's bare repository, which many tasks and processes may use concurrently.

No operation waits for a lock that another process holds: objects are append-only, callers name commits by SHA, and
the few refs are replaced by an atomic rename. So a killed or suspended worker cannot block the others.
"""

import asyncio
import fcntl
import hashlib
import shutil
import time
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from kit_core.disk import translate_full_disk
from kit_core.errors import DiskFullError, KitError, TransientError
from kit_core.git.history import CommitHistory, TreeEntry
from kit_core.git.process import GitError, GitOutput, GitRunner, OutputSink
from kit_core.git.remote import PushRejectedError, Remote, StaleRefError
from kit_core.git.values import (
    AUTHOR_EMAIL,
    AUTHOR_NAME,
    EXECUTABLE_MODE,
    REGULAR_FILE_MODE,
    MergeResult,
    format_branch_ref,
    validate_object_id,
    validate_revision,
    validate_tree_path,
)
from kit_core.stalls import track_request

_MAX_PACK_COUNT = 40
_MAX_TIP_COUNT = 200
_STALE_FILE_AGE_SECONDS = 24 * 3600
_MAX_INDEX_PACK_MEMORY_BYTES = 512 * 2**20
_BUNDLE_SIGNATURE = b"# v2 git bundle\n"
_USAGE_ERROR_EXIT_CODE = 129

# By repository path. These locks only keep the jobs of one process from fetching the same commits repeatedly.
_fetch_locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


class Repository(CommitHistory):
    """Adds fetching, pushing, committing, merging and bundles to the queries of `CommitHistory`.

    It has no branches. Its only refs are tips, below `refs/tips/`, which record fetched and pushed commits so that
    git can exclude their history from later fetches.
    """

    def __init__(self, git: GitRunner, remote: Remote | None) -> None:
        super().__init__(git)
        self.path = git.directory
        self.remote = remote

    @classmethod
    async def open_bare(cls, path: Path, remote: Remote | None) -> Self:
        """Open the bare repository at `path`, creating it atomically if it does not exist."""
        path = Path(path).absolute()
        if not (path / "HEAD").exists():
            temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
            try:
                temporary_path.mkdir(mode=0o700, parents=True)
                await GitRunner(temporary_path)("init", "--quiet", "--bare", "--template=")
                temporary_path.rename(path)
            except OSError as error:
                if isinstance(full_disk_error := translate_full_disk(error), DiskFullError):
                    raise full_disk_error from None
                # The rename also fails if another task or process has created the repository first.
                if not (path / "HEAD").exists():
                    raise GitError(f"Could not create a repository at {path}: {error.strerror}.") from None
            finally:
                shutil.rmtree(temporary_path, ignore_errors=True)
        return cls(GitRunner(path), remote)

    @classmethod
    def open_local(cls, path: Path) -> Self:
        """Open the user's clone that contains `path`, for reading."""
        return cls(GitRunner(Path(path).absolute(), is_bare=False), None)

    async def list_remote_branches(self, prefix: str = "") -> dict[str, str]:
        """Map each remote branch whose name starts with `prefix` to its head."""
        heads = await self._get_remote().list_heads(self.git)
        return {branch: sha for branch, sha in heads.items() if branch.startswith(prefix)}

    async def fetch_branches(self, *branches: str) -> dict[str, str | None]:
        """Fetch `branches`, and map each to its head, or to None if the remote has no such branch."""
        for branch in branches:
            format_branch_ref(branch)  # raises for an invalid name
        heads = await self._get_remote_heads(branches)
        while True:
            try:
                await self._fetch_tips({branch: sha for branch, sha in heads.items() if sha})
                return heads
            except GitError:
                # A force-push between the listing and the fetch can make a commit unreachable.
                previous_heads = heads
                heads = await self._get_remote_heads(branches)
                if heads == previous_heads:
                    raise

    async def fetch_commit(self, sha: str) -> None:
        await self._fetch_tips({sha: validate_object_id(sha)})

    async def push_commit(self, sha: str, branch: str, *, expected: str | None) -> None:
        """Move the remote `branch` to `sha`, only if it is at `expected`. None means that it must not exist.

        It is idempotent. Raises StaleRefError if `branch` is at another commit, and PushRejectedError or
        TransientError if the remote does not accept the push.
        """
        ref = format_branch_ref(branch)
        lease_option = f"--force-with-lease={ref}:{validate_object_id(expected) if expected else ''}"
        refspec = f"{validate_object_id(sha)}:{ref}"
        output = await self._get_remote().run_git(self.git, "push", ["--porcelain", lease_option], [refspec])
        if output.exit_code:
            # The response may have been lost after the push took effect, and servers report a lost race in many ways.
            remote_head = (await self._get_remote_heads([branch]))[branch]
            if remote_head not in (sha, expected):
                change = f"moved to {remote_head[:8]}" if remote_head else "was deleted"
                raise StaleRefError(f"The branch {branch} {change} in the meantime.")
            if remote_head != sha:
                raise self._classify_push_failure(branch, output)
        self._record_tip(branch, sha)

    def _classify_push_failure(self, branch: str, output: GitOutput) -> KitError:
        # In porcelain format, a rejected ref is "!\t<refspec>\t<reason>".
        reason = next((line.rpartition("\t")[2] for line in output.text.split("\n") if line.startswith("!")), "")
        message = f"{output.stderr} {reason}".strip()
        if "stale info" in message or ".lock': File exists" in message:
            return TransientError(f"Another push to {branch} is in progress.")
        return self._get_remote().classify_failure(f"push to {branch}", message, PushRejectedError)

    async def commit_files(self, parent: str | None, files: Mapping[str, bytes | None], message: str) -> str:
        """Create a commit on `parent` that writes `files`, and return its SHA. A content of None deletes the file."""
        # `git fast-import` requires a ref. The final `reset` command discards it, so it is never written.
        ref = f"refs/drafts/{uuid.uuid4().hex}"
        commands = [
            f"commit {ref}\nmark :1\ncommitter {AUTHOR_NAME} <{AUTHOR_EMAIL}> {int(time.time())} +0000\n".encode(),
            _format_data_command(_encode_commit_message(message)),
        ]
        parent_entries: dict[str, TreeEntry] = {}
        if parent:
            commands.append(f"from {validate_revision(parent)}\n".encode())
            top_level_names = {validate_tree_path(path).partition("/")[0] for path in files}
            parent_entries = await self.list_tree_entries(parent, *top_level_names)
        for path, data in files.items():
            escaped_path = "".join(f"\\{byte:03o}" for byte in validate_tree_path(path).encode())
            if data is None:
                commands.append(f'D "{escaped_path}"\n'.encode())
            else:
                is_executable = path in parent_entries and parent_entries[path].mode == EXECUTABLE_MODE
                mode = EXECUTABLE_MODE if is_executable else REGULAR_FILE_MODE
                commands += [f'M {mode} inline "{escaped_path}"\n'.encode(), _format_data_command(data)]
        commands.append(f"\nget-mark :1\nreset {ref}\n".encode())
        return (await self.git("fast-import", "--quiet", stdin=b"".join(commands))).text

    async def commit_tree(self, tree: str, parents: Collection[str], message: str) -> str:
        """Create a commit of `tree` with `parents`, and return its SHA."""
        parent_options = [argument for parent in parents for argument in ("-p", validate_revision(parent))]
        stdin = _encode_commit_message(message)
        return (await self.git("commit-tree", *parent_options, validate_revision(tree), stdin=stdin)).text

    async def merge_trees(self, ours: str, theirs: str) -> tuple[str, list[str]]:
        """Merge the commits `ours` and `theirs`. Returns the tree, with conflict markers, and the conflicted paths."""
        options = ("--write-tree", "-z", "--name-only", "--no-messages", "--allow-unrelated-histories")
        output = await self.git("merge-tree", *options, validate_revision(ours), validate_revision(theirs), ok=None)
        if not output.data:
            is_unsupported = output.exit_code == _USAGE_ERROR_EXIT_CODE
            reason = "Kit Agency needs git 2.38 or later." if is_unsupported else output.stderr
            raise GitError(f"Could not merge {theirs} into {ours}: {reason}")
        tree, *conflicts = output.text.split("\0")[:-1]
        if output.exit_code and not conflicts:  # a conflict between two directory renames names no file
            conflicts = ["."]
        return tree, conflicts

    async def merge_commits(self, ours: str, theirs: str, message: str) -> MergeResult:
        """Create a merge commit unless there are conflicts. The result is `ours` if it already contains `theirs`."""
        if await self.is_ancestor(theirs, ours):
            return MergeResult(ours, [])
        tree, conflicts = await self.merge_trees(ours, theirs)
        if conflicts:
            return MergeResult(None, conflicts)
        return MergeResult(await self.commit_tree(tree, [ours, theirs], message), [])

    async def find_present_commits(self, shas: Collection[str]) -> set[str]:
        """Return those of `shas` that are commits in this repository."""
        stdin = "\n".join(map(validate_object_id, shas)).encode()
        output = await self.git("cat-file", "--batch-check=%(objecttype) %(objectname)", stdin=stdin)
        return {line.removeprefix("commit ") for line in output.text.split("\n") if line.startswith("commit ")}

    async def write_pack(self, shas: Collection[str], known_shas: Collection[str], sink: OutputSink) -> None:
        """Stream to `sink` a thin pack of the objects that are reachable from `shas` but not from `known_shas`."""
        revisions = [*map(validate_object_id, shas), *(f"^{validate_object_id(sha)}" for sha in known_shas)]
        options = ("--revs", "--thin", "--delta-base-offset", "--stdout", "--quiet")
        await self.git("pack-objects", *options, stdin="\n".join(revisions).encode() + b"\n", sink=sink)

    async def create_bundle(self, head: str, known_shas: Collection[str], *, extra_shas: Collection[str] = ()) -> bytes:
        """Return a bundle of `head` and `extra_shas`, without the objects that are reachable from `known_shas`."""
        header = "".join(f"-{sha}\n" for sha in known_shas) + f"{head} HEAD\n\n"
        chunks = [_BUNDLE_SIGNATURE, header.encode()]
        await self.write_pack([head, *extra_shas], known_shas, chunks.append)
        return b"".join(chunks)

    async def import_bundle(self, bundle: bytes) -> str:
        """Import the untrusted `bundle`, and return its head.

        Raises GitError if any object is malformed or missing, in which case none is imported.
        """
        header, _, pack = bundle.partition(b"\n\n")
        if not bundle.startswith(_BUNDLE_SIGNATURE) or not header.endswith(b" HEAD"):
            raise GitError("The data is not a git bundle of HEAD.")
        head = validate_object_id(header.rpartition(b"\n")[2].removesuffix(b" HEAD").decode(errors="replace"))
        options = ("--stdin", "--fix-thin", "--strict", "--threads=1")
        await self.git("index-pack", *options, stdin=pack, max_memory_bytes=_MAX_INDEX_PACK_MEMORY_BYTES)
        if not await self.find_present_commits([head]):
            raise GitError(f"The bundle does not contain its head commit {head}.")
        await self._repack_if_needed()
        return head

    async def get_size_bytes(self) -> int:
        """Return the disk usage of the loose objects and the packs."""
        output = await self.git("count-objects", "-v")
        rows = (line.split(": ") for line in output.text.split("\n"))
        return 1024 * sum(int(value) for name, value in rows if name in ("size", "size-pack"))

    def read_shallow_commits(self) -> str:
        """Return the content of git's `shallow` file, which is empty unless the remote is a shallow clone."""
        path = self.path / "shallow"
        return path.read_text() if path.exists() else ""

    def _get_remote(self) -> Remote:
        if self.remote is None:
            raise KitError(f"The repository at {self.path} has no remote.")
        return self.remote

    async def _get_remote_heads(self, branches: Collection[str]) -> dict[str, str | None]:
        heads = await self._get_remote().list_heads(self.git) if branches else {}
        return {branch: heads.get(branch) for branch in branches}

    async def _fetch_tips(self, tips: Mapping[str, str]) -> None:
        """Fetch the missing commits among `tips`, which maps names to SHAs, and record each as a tip."""
        # A tip is recorded only after its commit is present, so a recorded tip needs no fetch.
        new_tips = {name: sha for name, sha in tips.items() if not self._has_tip(name, sha)}
        required_shas = set(new_tips.values())
        if not required_shas:
            return
        lock = _fetch_locks.setdefault(self.path, asyncio.Lock())
        if lock.locked() and required_shas <= await self.find_present_commits(required_shas):
            return
        with track_request():  # the lock's holder may be waiting for an unresponsive remote
            await lock.acquire()
        try:
            if missing_shas := sorted(required_shas - await self.find_present_commits(required_shas)):
                remote = self._get_remote()
                options = ["--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"]
                output = await remote.run_git(self.git, "fetch", [*options, "--update-shallow"], missing_shas)
                if output.exit_code:
                    raise remote.classify_failure("fetch", output.stderr)
            for name, sha in new_tips.items():
                self._record_tip(name, sha)
        finally:
            lock.release()
        await self._repack_if_needed()

    def _get_tip_path(self, name: str) -> Path:
        # `name` is hashed, since the ref of a branch `a/b` would conflict with that of a deleted branch `a`.
        return self.path / "refs/tips" / hashlib.sha256(name.encode()).hexdigest()[:20]

    def _has_tip(self, name: str, sha: str) -> bool:
        with suppress(OSError):
            return self._get_tip_path(name).read_bytes() == f"{sha}\n".encode()
        return False

    def _record_tip(self, name: str, sha: str) -> None:
        tip_path = self._get_tip_path(name)
        temporary_path = self.path / f"tmp_{uuid.uuid4().hex}"
        try:
            tip_path.parent.mkdir(exist_ok=True)
            temporary_path.write_text(sha + "\n")
            temporary_path.replace(tip_path)
        except OSError:  # a tip only shortens later fetches, so a full disk must not fail a push that succeeded
            temporary_path.unlink(missing_ok=True)

    async def _repack_if_needed(self) -> None:
        """If there are more than `_MAX_PACK_COUNT` packs, combine the small ones and delete stale files and tips.

        No object is pruned, since a commit that has not been pushed yet has no ref.
        """
        pack_directory = self.path / "objects/pack"
        if len(list(pack_directory.glob("*.pack"))) <= _MAX_PACK_COUNT:
            return
        # Another process may hold the lock or delete a file concurrently. The next fetch or import retries.
        with suppress(OSError, GitError, DiskFullError), (self.path / "tidying").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in [path for pattern in ("tmp_*", ".tmp-*", "*.keep") for path in pack_directory.glob(pattern)]:
                if path.stat().st_mtime < time.time() - _STALE_FILE_AGE_SECONDS:
                    path.unlink()
            tip_paths = sorted(self.path.glob("refs/tips/*"), key=lambda path: path.stat().st_mtime)
            for path in tip_paths[:-_MAX_TIP_COUNT]:
                path.unlink()
            # Another worker that fetches the same pack marks it as kept. Without `--pack-kept-objects`, git would then
            # omit that pack's objects and still delete it.
            await self.git(
                "repack", "-d", "-n", "--quiet", "--geometric=2", "--pack-kept-objects", "--no-write-bitmap-index"
            )


def _encode_commit_message(message: str) -> bytes:
    return message.replace("\0", "").strip().encode(errors="replace") + b"\n"


def _format_data_command(data: bytes) -> bytes:
    """Wrap `data` in the length-prefixed `data` command of `git fast-import`."""
    return b"data %d\n%b\n" % (len(data), data)
