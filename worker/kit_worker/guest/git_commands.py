"""Runs git operations on a checkout, inside its sandbox: one JSON request on stdin, one JSON response on stdout.

It uses only the standard library of Python 3.7. An agent can change everything that it reads, so the worker
(`checkout/guest_git_client.py`) treats its responses as untrusted hints about that agent's own volume.

Every request has the keys `do` (`export_commits` or a key of `ACTIONS`), and the directories `checkout`, `home` and
`own` (the state directory). The method of each action documents its other keys.

`state.json` in the state directory persists between jobs, with these keys:

    job          The key of the job whose work is in the checkout
    have         Commits that the checkout is known to contain
    setup        The digest of each completed setup step, by directory
    tried        Present once `setup` has started
    built        The commit at which `setup` last ran
    failure      The result of `setup`, if it failed
    before       The untracked paths before `setup`, while it runs
    products     The untracked paths that `setup` created. If one is missing, `setup` runs again
    leftovers    The untracked paths after `setup` that git does not ignore. They are excluded from commits
    config       The content of `.git/config` after `setup`
    user_config  The content of `~/.gitconfig` after `setup`
"""

from __future__ import annotations

import errno
import json
import os
import re
import stat
import subprocess
import sys
from contextlib import suppress
from itertools import islice

TYPE_CHECKING = False  # avoids importing `typing` on every request
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Json = dict[str, Any]

# A copied volume has new inodes and ctimes. `checkStat` and `trustctime` keep git from rehashing every file.
DEFAULT_GIT_CONFIG = """[core]
repositoryformatversion = 0
bare = false
checkStat = minimal
trustctime = false
quotePath = false
[gc]
auto = 0
[maintenance]
auto = false
[pack]
threads = 2
"""
DEFAULT_EXCLUDE_PATTERNS = ["__pycache__/", ".pytest_cache/", "/.devenv/", "/.devenv.flake.nix"]
PACKAGE_CACHE_NAMES = {".cache", ".npm", ".m2"}
INSTRUCTION_NAMES = ["AGENTS.md", "AGENTS.override.md", "CLAUDE.md", "CLAUDE.local.md"]
INSTRUCTION_NAMES += [".agents", ".claude", ".codex", ".opencode"]
# The entries of `.git` that a repair keeps, by repair level. They are expensive to recreate.
PRESERVED_GIT_ENTRIES: list[set[str]] = [{"objects", "modules", "index"}, {"objects"}, set()]
MAX_REPAIR_LEVEL = len(PRESERVED_GIT_ENTRIES) - 1
MAX_LISTED_PATH_COUNT = 1000
MAX_KNOWN_COMMIT_COUNT = 20
MAX_PACK_FILE_COUNT = 150  # 50 packs, each with an index and a reverse index
MAX_SMALL_DIRECTORY_FILE_COUNT = 50
# Git has no exit code for a full disk.
FULL_DISK_MESSAGE = re.compile(rb"(?m)(?:: No space left on device|: Disk quota exceeded|\. Out of diskspace)$")


class GitCommandError(Exception):
    """A git command failed, or the repository's state does not allow it."""


def remove_paths(*paths: str) -> None:
    """Delete each of `paths` if it exists, recursively and regardless of its permissions. Symlinks are not followed."""
    for path in paths:
        try:
            os.unlink(path)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            subprocess.run(["sh", "-c", 'rm -rf "$0" 2>&- || { chmod -R u+rwX "$0"; rm -rf "$0"; }', path], check=False)


def ensure_directory(path: str) -> None:
    """Make `path` a writable directory, replacing a file or a symlink."""
    if os.path.islink(path) or not os.path.isdir(path):
        remove_paths(path)
        os.makedirs(path, exist_ok=True)
    elif not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(path, 0o755)


def read_text(path: str) -> str:
    """Return the content of `path`, or "" unless it is a readable regular file. Reading a FIFO would block."""
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, encoding="utf-8", errors="surrogateescape") as file:
                return file.read()
    return ""


def write_text(path: str, text: str) -> None:
    """Replace whatever is at `path` with a regular file that contains `text`."""
    remove_paths(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)


def iter_leaf_paths(path: str) -> Iterator[str]:
    """Yield each file, symlink and empty directory at or below `path`."""
    names = os.listdir(path) if os.path.isdir(path) and not os.path.islink(path) else []
    if not names:
        yield path
    for name in names:
        yield from iter_leaf_paths(f"{path}/{name}")


class RequestHandler:
    """Handles one `request` against the checkout, the home directory and the state file of a volume."""

    def __init__(self, request: Json) -> None:
        self.request = request
        self.work_tree = request["checkout"]
        self.git_directory = f"{self.work_tree}/.git"
        self.home_directory = request["home"]
        self.state_directory = request["own"]
        self.state_path = f"{self.state_directory}/state.json"
        for path in (self.work_tree, self.home_directory, self.state_directory):
            ensure_directory(path)
        os.chdir(self.work_tree)
        self.state: Json = {}
        with suppress(ValueError, TypeError):
            self.state = dict(json.loads(read_text(self.state_path)))

    # Actions

    def restore_checkout(self) -> Json:
        """Reset `branch` and the working tree to `head`, unless they hold the work of `job`. Update the remote `refs`.

        `depth` is the repair level. `untouched` means that the volume is an unused copy of a prepared one. The files
        are assigned to the job `mark` if `setup` is null or equals the digests of the completed steps.
        """
        request = self.request
        repair_level = request["depth"]
        is_resumed = repair_level == 0 and self.is_owned_by_job()
        if is_resumed:
            self.remove_lock_files()
        else:
            self.save_state(job=None)
            # At the highest level, the request without a pack has already deleted all objects.
            is_repeated_request = request["parts"] and repair_level == MAX_REPAIR_LEVEL
            self.repair_git_directory(0 if is_repeated_request else repair_level)
        upload_request = self.import_uploaded_pack([request["head"], *request["refs"].values()])
        if upload_request:
            return upload_request
        if is_resumed:
            self.update_refs(request["refs"])
            return {"kept": True, "failure": self.state.get("failure")}

        self.update_refs({**request["refs"], request["branch"]: request["head"]})
        if not (request["untouched"] and self.try_incremental_reset()):
            self.reset_work_tree()
        if len(os.listdir(f"{self.git_directory}/objects/pack")) > MAX_PACK_FILE_COUNT:
            self.run_git("repack", "-adkq")
        completed_digests = self.state.get("setup", {})
        if not all(map(os.path.lexists, self.state.get("products", []))):
            completed_digests = dict.fromkeys(completed_digests, "")  # matches no digest, so every step runs again
        is_setup_complete = request["setup"] in (None, completed_digests)
        self.save_state(job=request["mark"] if is_setup_complete else None, failure=None, setup=completed_digests)
        return {"setup": completed_digests, "built": self.state.get("built"), "tried": "tried" in self.state}

    def begin_setup(self) -> Json:
        """Record the untracked paths and the completed steps `setup`. If `afresh`, first delete all setup output."""
        if self.request["afresh"]:
            self.save_state(setup={}, leftovers=[], products=[], config=None, user_config="")
            home_names = set(os.listdir(self.home_directory)) - PACKAGE_CACHE_NAMES
            remove_paths(*self.list_untracked_paths(), *(f"{self.home_directory}/{name}" for name in home_names))
        setup_outputs = set(self.state.get("products", []))
        other_paths = [path for path in self.list_untracked_paths() if path not in setup_outputs]
        self.save_state(setup=self.request["setup"], before=other_paths, tried=True)
        return {}

    def finish_setup(self) -> Json:
        """Exclude the output of `setup` from git, revert its tracked changes, remove its hooks, and save `state`."""
        excluded_paths = set(self.state.get("leftovers", []))
        for path in self.list_untracked_paths("--exclude-standard"):
            # A small directory is excluded file by file, so that an agent can still commit new files in it.
            file_paths = list(islice(iter_leaf_paths(path), MAX_SMALL_DIRECTORY_FILE_COUNT + 1))
            excluded_paths.update(file_paths if len(file_paths) <= MAX_SMALL_DIRECTORY_FILE_COUNT else [path])
        self.state["leftovers"] = sorted(excluded_paths)
        self.write_exclude_file()
        changed_paths = self.list_git_records("diff", "HEAD", "--name-only", "--ignore-submodules")
        if changed_paths:
            self.run_git("read-tree", "--reset", "-u", "HEAD")
        self.run_git("config", "--local", "--unset-all", "core.hooksPath", should_check=False)
        remove_paths(f"{self.git_directory}/hooks")
        ensure_directory(f"{self.git_directory}/hooks")
        setup_outputs = set(self.list_untracked_paths()) - set(self.state.pop("before", []))
        self.save_state(
            products=sorted(setup_outputs)[:MAX_LISTED_PATH_COUNT],
            config=read_text(f"{self.git_directory}/config"),
            user_config=read_text(f"{self.home_directory}/.gitconfig"),
            **self.request["state"],
        )
        return {"paths": changed_paths[:MAX_LISTED_PATH_COUNT]}

    def create_bundle(self) -> Json:
        """Write the commits of HEAD beyond `known`, if there are any, to the path `bundle`."""
        head, revisions = self.find_new_commits()
        remove_paths(self.request["bundle"])
        if revisions:
            self.run_git("bundle", "create", self.request["bundle"], *revisions, "--")
        return {"head": head, "bundled": bool(revisions)}

    def export_commits(self) -> None:
        """Write a bundle of the new commits of `job`, if it has any, to stdout. This needs no free disk space."""
        revisions = self.find_new_commits()[1] if self.is_owned_by_job() else []
        if revisions:
            self.run_git("bundle", "create", "-", *revisions, "--", stdout=sys.stdout)

    def list_dirty_paths(self) -> Json:
        records = self.list_git_records(
            "status", "--porcelain", "--no-renames", "-unormal", "--ignore-submodules=dirty"
        )
        return {"paths": [record[len("XY ") :] for record in records[:MAX_LISTED_PATH_COUNT]]}

    def move_branch(self) -> Json:
        """Point `branch` and HEAD at `head`, which has the same tree as the current HEAD."""
        upload_request = self.import_uploaded_pack([self.request["head"]])
        if upload_request:
            return upload_request
        self.update_refs({self.request["branch"]: self.request["head"]})
        self.run_git("symbolic-ref", "HEAD", self.request["branch"])
        return {}

    def merge_commit(self) -> Json:
        """Merge `target` with `message`, unless a merge is in progress, and respond with the conflicted paths."""
        merge_error = None
        if not os.path.exists(f"{self.git_directory}/MERGE_HEAD"):
            try:
                self.run_git("merge", "--no-edit", "-m", self.request["message"], self.request["target"])
            except GitCommandError as error:
                merge_error = error
        conflicts = self.list_git_records("diff", "--name-only", "--diff-filter=U")
        if merge_error and not conflicts:
            raise merge_error
        return {"paths": conflicts[:MAX_LISTED_PATH_COUNT]}

    # Steps of the actions

    def is_owned_by_job(self) -> bool:
        """Return whether the checkout holds the work of the request's `job`, including the commit `head`."""
        if not self.request["job"] or self.state.get("job") != self.request["job"]:
            return False
        # If the checkpoint's commit is missing, another worker has continued the job since, and these files are stale.
        return len(self.find_present_commits([self.request["head"], "HEAD"])) == 2

    def remove_lock_files(self) -> None:
        """Delete the lock files that a killed git process left in `.git`."""
        for parent, directory_names, file_names in os.walk(self.git_directory):
            directory_names[:] = [name for name in directory_names if name != "objects"]
            remove_paths(*(f"{parent}/{name}" for name in file_names if name.endswith(".lock")))

    def repair_git_directory(self, repair_level: int) -> None:
        """Recreate `.git` and `~/.gitconfig`, keeping only `PRESERVED_GIT_ENTRIES[repair_level]`.

        The request's `identity` is the `[user]` section of the configuration, and `shallow` is git's shallow file.
        """
        git_directory = self.git_directory
        ensure_directory(git_directory)
        preserved_names = PRESERVED_GIT_ENTRIES[repair_level]
        remove_paths(*(f"{git_directory}/{name}" for name in os.listdir(git_directory) if name not in preserved_names))
        if repair_level:
            subprocess.run(["chmod", "-R", "u+rwX", self.work_tree], check=False)
        ensure_directory(f"{git_directory}/objects")
        remove_paths(f"{git_directory}/objects/info", f"{self.home_directory}/.config/git")
        for name in ("refs", "refs/heads", "hooks", "objects/pack"):
            ensure_directory(f"{git_directory}/{name}")
        write_text(f"{git_directory}/HEAD", f"ref: {self.request['branch']}\n")
        write_text(f"{git_directory}/config", self.state.get("config") or DEFAULT_GIT_CONFIG + self.request["identity"])
        write_text(f"{self.home_directory}/.gitconfig", self.state.get("user_config", ""))
        if self.request["shallow"]:
            write_text(f"{git_directory}/shallow", self.request["shallow"])
        self.write_exclude_file()

    def write_exclude_file(self) -> None:
        escaped_paths = ["/" + re.sub(r"([\\*?\[ ])", r"\\\1", path) for path in self.state.get("leftovers", [])]
        patterns = DEFAULT_EXCLUDE_PATTERNS + escaped_paths
        write_text(f"{self.git_directory}/info/exclude", "".join(f"{pattern}\n" for pattern in patterns))

    def import_uploaded_pack(self, required_shas: list[str]) -> Json | None:
        """Index the pack that the worker uploaded in the request's number of `parts`, if any.

        Returns None if all `required_shas` are present. Otherwise it returns the response that requests an upload,
        which lists the commits that the pack may omit.
        """
        upload_directory = f"{self.state_directory}/incoming"
        part_paths = [f"{upload_directory}/{index}" for index in range(self.request["parts"])]
        if part_paths:
            with subprocess.Popen(["cat", *part_paths], stdout=subprocess.PIPE) as cat_process:
                self.run_git("index-pack", "--stdin", "--fix-thin", stdin=cat_process.stdout)
        remove_paths(upload_directory)
        present_shas = self.find_present_commits([*required_shas, *self.state.get("have", [])])
        if not set(required_shas) <= set(present_shas):
            return {"have": present_shas}
        self.state["have"] = list(dict.fromkeys(present_shas))[:MAX_KNOWN_COMMIT_COUNT]
        return None

    def try_incremental_reset(self) -> bool:
        """Update a clean working tree to HEAD, visiting only the files that differ. Returns whether it succeeded."""
        try:
            changes = self.run_git("diff-index", "--cached", "--raw", "-z", "HEAD")
            # A changed `.gitignore` or submodule can leave untracked files, which only a full reset deletes.
            if ".gitignore" in changes or ":160000 " in changes:
                return False
            if changes:
                self.run_git("read-tree", "-m", "-u", "HEAD")
        except GitCommandError:
            return False
        return True

    def reset_work_tree(self) -> None:
        """Reset the index and the working tree to HEAD, and delete the untracked files that git does not ignore."""
        # A tag other than "H" marks an unmerged entry, or one whose changes git is configured to ignore.
        if any(not record.startswith("H ") for record in self.list_git_records("ls-files", "-v")):
            remove_paths(f"{self.git_directory}/index")
        self.run_git("read-tree", "--reset", "-u", "HEAD")
        self.run_git("clean", "-ffdq")
        self.remove_untracked_instructions()

    def remove_untracked_instructions(self) -> None:
        """Delete instruction files that an earlier role left outside git, since agent programs would load them."""
        if any(map(os.path.lexists, INSTRUCTION_NAMES)):
            self.run_git("clean", "-ffdxq", "--", *INSTRUCTION_NAMES)
        remove_paths(*(f"{os.path.dirname(self.work_tree)}/{name}" for name in INSTRUCTION_NAMES))
        remove_paths(*(f"{self.home_directory}/{name}" for name in (".agents", ".claude/CLAUDE.md", ".claude/skills")))

    def find_new_commits(self) -> tuple[str, list[str]]:
        """Return HEAD, and the revision arguments for its commits beyond `known`, or [] if there are none."""
        if any(os.path.exists(f"{self.git_directory}/{name}") for name in ("rebase-merge", "rebase-apply")):
            raise GitCommandError("a rebase is in progress; finish it, or run `git rebase --abort`")
        head = self.run_git("rev-parse", "--verify", "HEAD^{commit}").strip()
        known_shas = self.request["known"]
        revisions = ["HEAD", "--not", *self.find_present_commits(known_shas)]
        has_new_commits = head not in known_shas and bool(self.run_git("rev-list", "-1", *revisions, "--"))
        return head, revisions if has_new_commits else []

    # State and git primitives

    def save_state(self, **changes: Any) -> None:
        """Apply `changes` to the state, and replace the state file atomically."""
        self.state.update(changes)
        temporary_path = f"{self.state_directory}/state.new"
        write_text(temporary_path, json.dumps(self.state))
        if os.path.isdir(self.state_path):
            remove_paths(self.state_path)
        os.replace(temporary_path, self.state_path)

    def run_git(
        self,
        *args: str,
        should_check: bool = True,
        input_text: str = "",
        stdin: Any = None,
        stdout: Any = subprocess.PIPE,
    ) -> str:
        """Run `git *args` without hooks, and return its output. It reads the file `stdin`, or else `input_text`.

        Raises OSError if the disk is full, and GitCommandError for another failure if `should_check` is set.
        """
        environment = {
            "PATH": os.environ["PATH"],
            "GIT_DIR": self.git_directory,
            "GIT_WORK_TREE": self.work_tree,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
            "GIT_LFS_SKIP_SMUDGE": "1",
            "GIT_OPTIONAL_LOCKS": "0",  # so that killing `list_dirty_paths` leaves no lock file
        }
        command = ["git", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=", *args]
        input_bytes = None if stdin else os.fsencode(input_text)
        result = subprocess.run(
            command, env=environment, stdin=stdin, input=input_bytes, stdout=stdout, stderr=subprocess.PIPE, check=False
        )
        output = result.stdout or b""
        if result.returncode and FULL_DISK_MESSAGE.search(result.stderr):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if should_check and result.returncode:
            message = (result.stderr + output).decode(errors="replace")[-2000:].strip()
            raise GitCommandError(f"git {args[0]}: {message}")
        return os.fsdecode(output)

    def list_git_records(self, *args: str) -> list[str]:
        """Run `git *args -z`, and return its NUL-terminated records."""
        return self.run_git(*args, "-z").split("\0")[:-1]

    def list_untracked_paths(self, *options: str) -> list[str]:
        """List the untracked paths, including ignored ones by default. An untracked directory is one path."""
        paths = self.list_git_records("ls-files", "--others", "--directory", *options)
        return [path.rstrip("/") for path in paths if "\n" not in path and "__pycache__" not in path]

    def find_present_commits(self, revisions: list[str]) -> list[str]:
        """Return the SHAs of those `revisions` that are commits in the checkout."""
        output = self.run_git("cat-file", "--batch-check", input_text="\n".join(revisions), should_check=False)
        return [line.split()[0] for line in output.splitlines() if " commit " in line]

    def update_refs(self, shas_by_ref: dict[str, str]) -> None:
        commands = "".join(f"update {ref} {sha}\n" for ref, sha in shas_by_ref.items())
        self.run_git("update-ref", "--stdin", input_text=commands)


ACTIONS = {
    "wake": RequestHandler.restore_checkout,
    "before_setup": RequestHandler.begin_setup,
    "after_setup": RequestHandler.finish_setup,
    "collect": RequestHandler.create_bundle,
    "dirty": RequestHandler.list_dirty_paths,
    "adopt": RequestHandler.move_branch,
    "merge": RequestHandler.merge_commit,
}


def main() -> None:
    request = json.load(sys.stdin)
    if request["do"] == "export_commits":  # its output is binary, so it reports a failure by its exit code
        RequestHandler(request).export_commits()
        return
    try:
        response = ACTIONS[request["do"]](RequestHandler(request))
    except (GitCommandError, OSError) as error:
        response = {"error": str(error), "errno": getattr(error, "errno", None)}
    # The worker only displays paths, so one that is not UTF-8 may be encoded lossily.
    sys.stdout.buffer.write(json.dumps(response, ensure_ascii=False).encode(errors="replace"))


if __name__ == "__main__":
    main()
