"""A bare git repository. Branch and tag SHAs are cached in memory, so reading them starts no process.

Ref names from a request must be resolved to a SHA before they are passed to git's command line.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

ZERO_SHA = "0" * 40
EMPTY_TREE_SHA = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
GIT_ENVIRONMENT = frozendict(
    PATH=os.environ.get("PATH", os.defpath),
    GIT_CONFIG_GLOBAL=os.devnull,
    GIT_CONFIG_NOSYSTEM="1",
    GIT_LITERAL_PATHSPECS="1",
    LC_ALL="C",
)
GIT_CONFIG = """\
[core]
bare = true
fsync = none
[gc]
auto = 0
[receive]
autogc = false
advertisePushOptions = true
hideRefs = refs/merge-requests
[uploadpack]
allowAnySHA1InWant = true
allowFilter = true
"""
_INVALID_REF_PATTERN = re.compile(
    r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|(^|/)\.|\.lock($|/)|^[-/]|[/.]$|^(HEAD|@|)$|^refs/"
)


@dataclass(frozen=True)
class Signature:
    name: str
    email: str
    time: datetime

    def __str__(self) -> str:
        name, email = (re.sub(r"[<>\n\0]", "", text) for text in (self.name, self.email))
        return f"{name} <{email}> {int(self.time.timestamp())} +0000"


@dataclass(frozen=True)
class Commit:
    sha: str
    tree: str
    parents: list[str]
    author: Signature
    committer: Signature
    message: str

    @property
    def title(self) -> str:
        return self.message.partition("\n")[0]


@dataclass(frozen=True)
class FileDiff:
    status: str
    old_path: str
    new_path: str
    old_mode: str
    new_mode: str
    patch: str


@dataclass(frozen=True)
class TreeEntry:
    mode: str
    type: str
    sha: str
    path: str


@dataclass(frozen=True)
class File:
    content: bytes
    mode: str = "100644"


def is_valid_ref_name(name: str) -> bool:
    return len(name.encode()) < 250 and not _INVALID_REF_PATTERN.search(name)


def is_valid_file_path(path: str) -> bool:
    return "\0" not in path and not {"", ".", "..", ".git"} & set(path.lower().split("/"))


class Repository:
    def __init__(self, path: Path, default_branch: str):
        self.path = path
        self.branches: dict[str, str] = {}
        self.tags: dict[str, str] = {}
        self._commits: dict[str, Commit] = {}
        for directory in ("objects", "refs"):
            (path / directory).mkdir(parents=True)
        (path / "config").write_text(GIT_CONFIG)
        self.set_head(default_branch)

    def set_head(self, branch: str) -> None:
        self.head = branch
        (self.path / "HEAD").write_bytes(f"ref: refs/heads/{branch}\n".encode())

    def run_git(self, *args: str, stdin: bytes = b"", env: dict[str, str] | None = None) -> tuple[int, bytes]:
        """Run git and return its exit code and stdout. Raise RuntimeError for an exit code other than 0 or 1."""
        process = subprocess.run(
            ["git", *args], cwd=self.path, input=stdin, capture_output=True, env=GIT_ENVIRONMENT | (env or {})
        )
        if process.returncode not in (0, 1):
            raise RuntimeError(f"git {args[0]} failed: {process.stderr.decode(errors='replace')}")
        return process.returncode, process.stdout

    def _run_git_text(self, *args: str, stdin: bytes = b"") -> str:
        return self.run_git(*args, stdin=stdin)[1].decode(errors="replace")

    def reload_refs(self) -> None:
        rows = [line.split(" ") for line in self._run_git_text("show-ref", "--heads", "--tags").split("\n") if line]
        self.branches = {ref.removeprefix("refs/heads/"): sha for sha, ref in rows if ref.startswith("refs/heads/")}
        self.tags = {ref.removeprefix("refs/tags/"): sha for sha, ref in rows if ref.startswith("refs/tags/")}

    def set_ref(self, ref: str, sha: str) -> None:
        """Point `ref` at `sha`, or delete `ref` if `sha` is `ZERO_SHA`."""
        self.run_git("update-ref", ref, sha)
        for prefix, shas in (("refs/heads/", self.branches), ("refs/tags/", self.tags)):
            if ref.startswith(prefix) and sha == ZERO_SHA:
                del shas[ref.removeprefix(prefix)]
            elif ref.startswith(prefix):
                shas[ref.removeprefix(prefix)] = sha

    def resolve_ref(self, name: str) -> str | None:
        """Return the commit SHA of the revision `name`, or None if it is invalid or unknown."""
        name = self.head if name == "HEAD" else name
        if sha := self.branches.get(name.removeprefix("refs/heads/")):
            return sha
        if name in self._commits:
            return name
        if not is_valid_ref_name(re.sub(r"^refs/|([~^]\d*)+$", "", name)):
            return None
        return self._run_git_text("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}").strip() or None

    def list_commits(self, *args: str) -> list[Commit]:
        """Return the commits that `git log` lists for `args`, newest first."""
        output = self._run_git_text(
            "log", "-z", "--format=%H%x00%T%x00%P%x00%an%x00%ae%x00%aI%x00%cn%x00%ce%x00%cI%x00%B", *args
        )
        values = output.split("\0")
        commits = []
        for start in range(0, len(values) - 1, 10):
            sha, tree, parents, *signature_fields, message = values[start : start + 10]
            author = Signature(signature_fields[0], signature_fields[1], datetime.fromisoformat(signature_fields[2]))
            committer = Signature(signature_fields[3], signature_fields[4], datetime.fromisoformat(signature_fields[5]))
            commits.append(
                self._commits.setdefault(sha, Commit(sha, tree, parents.split(), author, committer, message))
            )
        return commits

    def commit(self, sha: str) -> Commit:
        """Return the commit `sha`, from the cache if possible."""
        return self._commits.get(sha) or self.list_commits("-1", sha, "--")[0]

    def find_merge_base(self, *shas: str) -> str | None:
        return self._run_git_text("merge-base", *shas).strip() or None

    def list_entries(self, sha: str, *paths: str, recursive: bool = False) -> list[TreeEntry]:
        output = self._run_git_text("ls-tree", "-z", *(["-r", "-t"] if recursive else []), sha, "--", *paths)
        rows = (row.split("\t", 1) for row in output.split("\0") if row)
        # Each row is "<mode> <type> <sha>\t<path>".
        return [TreeEntry(metadata[:6], metadata[7:-41], metadata[-40:], path) for metadata, path in rows]

    def get_entry(self, sha: str, path: str) -> TreeEntry | None:
        return next(iter(self.list_entries(sha, path)), None) if is_valid_file_path(path) else None

    def read_blob(self, sha: str) -> bytes:
        return self.run_git("cat-file", "blob", sha)[1]

    def diff_commits(self, old_sha: str, new_sha: str) -> list[FileDiff]:
        raw_records, _, patch_text = self._run_git_text(
            "diff-tree", "-r", "-M", "-z", "--raw", "-p", old_sha, new_sha
        ).partition("\0\0")
        patches = iter(re.split(r"(?m)^diff --git ", patch_text)[1:])
        fields = iter(raw_records.split("\0") if raw_records else [])
        diffs = []
        for record in fields:
            old_mode, new_mode, _, _, status = record[1:].split()
            old_path = next(fields)
            new_path = next(fields) if status[0] == "R" else old_path
            # Git prints a change of type (file to symlink) as a deletion and an addition.
            parts = [next(patches) for _ in range(2 if status == "T" else 1)]
            patch = "".join(hunks[0] for part in parts if (hunks := re.search(r"(?ms)^(@@ |Binary files ).*", part)))
            modes = (str(int(old_mode)), str(int(new_mode)))
            diffs.append(FileDiff(status[0], old_path, new_path, *modes, patch))
        return diffs

    def list_changed_paths(self, commits: Sequence[Commit]) -> dict[str, list[tuple[str, str]]]:
        """Map the SHA of each of `commits` to the status letters and paths that differ from its first parent."""
        pairs = "".join(" ".join([commit.sha, *commit.parents[:1]]) + "\n" for commit in commits)
        output = self._run_git_text("diff-tree", "--stdin", "--root", "-r", "-z", "--name-status", stdin=pairs.encode())
        changes: dict[str, list[tuple[str, str]]] = {commit.sha: [] for commit in commits}
        fields = iter(output.split("\0")[:-1])
        sha = ""
        for field in fields:
            if field in changes:
                sha = field
            else:
                changes[sha].append((field, next(fields)))
        return changes

    def write_commit(
        self, parent: str | None, files: dict[str, File | None], message: str, author: Signature, committer: Signature
    ) -> str:
        """Commit `files` on top of `parent` and return the SHA. A None value deletes the file. No ref is updated."""

        def encode_data(content: bytes) -> bytes:
            return b"data %d\n%b\n" % (len(content), content)

        stream = [f"commit refs/import\nmark :1\nauthor {author}\ncommitter {committer}\n".encode()]
        stream += [encode_data(message.replace("\0", "").encode()), f"from {parent}\n".encode() if parent else b""]
        for path, file in files.items():
            quoted_path = b'"%b"\n' % re.sub(rb'["\\\n]', lambda match: b"\\%03o" % match[0][0], path.encode())
            stream.append(
                b"M %b inline %b%b" % (file.mode.encode(), quoted_path, encode_data(file.content))
                if file
                else b"D " + quoted_path
            )
        stream.append(b"\nget-mark :1\nreset refs/import\n")
        return self._run_git_text(
            "-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", stdin=b"".join(stream)
        ).strip()

    def commit_tree(self, tree: str, parents: list[str], message: str, author: Signature, committer: Signature) -> str:
        lines = [f"tree {tree}", *(f"parent {sha}" for sha in parents), f"author {author}", f"committer {committer}"]
        text = "\n".join([*lines, "", message.replace("\0", "")])
        return self._run_git_text("hash-object", "-w", "-t", "commit", "--stdin", stdin=text.encode()).strip()

    def merge_trees(self, ours: str, theirs: str) -> str | None:
        """Return the SHA of the tree that merges the commits `ours` and `theirs`, or None on a conflict."""
        exit_code, output = self.run_git("merge-tree", "--write-tree", "--no-messages", ours, theirs)
        return None if exit_code else output.decode().strip()

    def rebase_commit(self, sha: str, onto: str, committer: Signature) -> str | None:
        """Rebase `sha` on `onto` and return the new SHA, or None on a conflict. No ref is updated."""
        identity = {"GIT_COMMITTER_NAME": committer.name, "GIT_COMMITTER_EMAIL": committer.email}
        with tempfile.TemporaryDirectory(dir=self.path) as directory:
            self.run_git("worktree", "add", "--detach", directory, sha)
            exit_code, _ = self.run_git("-C", directory, "rebase", onto, env=identity)
            rebased_sha = None if exit_code else self._run_git_text("-C", directory, "rev-parse", "HEAD").strip()
        self.run_git("worktree", "prune")
        return rebased_sha

    def fetch_refs(self, source: Repository, *refspecs: str) -> None:
        self.run_git("fetch", "--quiet", "--no-tags", str(source.path), *refspecs)
