"""Creates commits and validates new branches for the API. A commit applies all of its file actions or none."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from kit_simulator.gitlab.actions import pushes
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error
from kit_simulator.gitlab.model import Project
from kit_simulator.gitlab.repository import (
    ZERO_SHA,
    File,
    Repository,
    Signature,
    TreeEntry,
    is_valid_file_path,
    is_valid_ref_name,
)
from kit_simulator.gitlab.users import User


@dataclass(frozen=True)
class FileAction:
    """One file change. `action` is one of GitLab's commit actions, or `write` to create or update."""

    action: str
    path: str
    content: bytes | None = None
    previous_path: str | None = None
    executable: bool | None = None
    last_commit_id: str | None = None


def validate_new_branch(project: Project, branch: str) -> None:
    if branch in project.repository.branches:
        raise Refusal(400, "Branch already exists")
    if not is_valid_ref_name(branch):
        raise Refusal(400, "Branch name is invalid")
    if any(name.startswith(f"{branch}/") or branch.startswith(f"{name}/") for name in project.repository.branches):
        raise Refusal(400, f"Failed to create branch '{branch}': it collides with an existing branch")


def create_commit(
    project: Project,
    user: User,
    branch: str,
    message: str,
    actions: Sequence[FileAction],
    *,
    start: str | None = None,
    force: bool = False,
    author: Signature | None = None,
) -> str:
    """Commit `actions` to `branch` with the effects of a push, and return the SHA.

    `start` is the parent revision of a new branch, or of an existing branch that `force` overwrites. Raises `Refusal`
    if an action is invalid or `user` cannot push.
    """
    repository = project.repository
    head_sha = repository.branches.get(branch)
    if not project.can_push(user, branch):
        raise build_forbidden_error("You are not allowed to push into this branch")
    parent_sha = head_sha
    if start and start != branch and repository.branches:
        if head_sha and not force:
            raise Refusal(
                400, f"A branch called '{branch}' already exists. Switch to that branch in order to make changes"
            )
        if head_sha and not pushes.can_force_push(project, branch):
            raise Refusal(400, pushes.FORCE_PUSH_MESSAGE)
        parent_sha = repository.resolve_ref(start)
    if parent_sha is None and repository.branches:
        raise Refusal(400, "You can only create or edit files when you are on a branch")
    if head_sha is None:
        validate_new_branch(project, branch)
    files: dict[str, File | None] = {}
    tree = {entry.path: entry for entry in repository.list_entries(parent_sha, recursive=True)} if parent_sha else {}
    for action in actions:
        _apply_file_action(repository, tree, files, action)
        if parent_sha and action.last_commit_id and (path := action.previous_path or action.path) in tree:
            _require_file_unchanged(repository, parent_sha, action.last_commit_id, path)
    committer = user.signature(project.instance.get_time())
    sha = repository.write_commit(parent_sha, files, message, author or committer, committer)
    if reason := pushes.get_rejection_reason(project, user, branch, head_sha or ZERO_SHA, sha):
        raise Refusal(400, reason)
    pushes.update_branch(project, user, branch, sha)
    return sha


def _apply_file_action(
    repository: Repository, tree: dict[str, TreeEntry], files: dict[str, File | None], action: FileAction
) -> None:
    """Validate `action` against `tree` and the pending changes in `files`, then add its change to `files`."""

    def is_file(path: str) -> bool:
        return files[path] is not None if path in files else path in tree and tree[path].type != "tree"

    source_path = (action.previous_path or "") if action.action == "move" else action.path
    for path in (source_path, action.path):
        if not is_valid_file_path(path) or any(is_file(str(directory)) for directory in PurePosixPath(path).parents):
            raise Refusal(400, f"Invalid path: {path!r}")
        if path in tree and tree[path].type == "tree":
            raise Refusal(400, "A directory with this name already exists")
    if action.action in ("create", "move") and is_file(action.path):
        raise Refusal(400, "A file with this name already exists")
    if action.action not in ("create", "write") and not is_file(source_path):
        raise Refusal(400, "A file with this name doesn't exist")
    old_file = files.get(source_path)
    if old_file is None and is_file(source_path):
        keeps_content = action.content is None and action.action != "delete"
        old_file = File(repository.read_blob(tree[source_path].sha) if keeps_content else b"", tree[source_path].mode)
    old_file = old_file or File(b"")
    mode = {None: old_file.mode, True: "100755", False: "100644"}[action.executable]
    files[source_path] = None
    if action.action != "delete":
        files[action.path] = File(old_file.content if action.content is None else action.content, mode)


def _require_file_unchanged(repository: Repository, parent_sha: str, last_commit_id: str, path: str) -> None:
    known_sha = repository.resolve_ref(last_commit_id)
    if not known_sha or repository.list_commits("-1", parent_sha, "--", path) != repository.list_commits(
        "-1", known_sha, "--", path
    ):
        raise Refusal(400, f"The file has changed since you started editing it: {path}")
