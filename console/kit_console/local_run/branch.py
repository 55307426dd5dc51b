"""Creates the result branch, the only change that `kit try` makes to a repository. It never moves an existing ref."""

from itertools import count

from kit_console.local_run.repository import LocalRepository, run_local_git
from kit_core.git import GitError


def find_unused_branch_name(source: LocalRepository, preferred_name: str) -> str:
    """Return `preferred_name`, with a numeric suffix if a branch conflicts with it, ignoring case.

    Remote-tracking branches count too, because a later push would conflict with them.
    """
    refs = run_local_git(source.root, "for-each-ref", "--format=%(refname)", "refs/heads", "refs/remotes")
    used_names = {
        ref.split("/", 3 if ref.startswith("refs/remotes/") else 2)[-1] for ref in refs.casefold().split("\n")
    }
    used_names.add(source.branch.casefold())
    # git cannot have both `kit` and `kit/a`.
    if any(preferred_name.casefold().startswith(f"{name}/") for name in used_names):
        preferred_name = preferred_name.replace("/", "-")

    def is_unused(candidate: str) -> bool:
        return not any(f"{name}/".startswith(f"{candidate.casefold()}/") for name in used_names)

    candidates = (preferred_name if suffix == 1 else f"{preferred_name}-{suffix}" for suffix in count(1))
    return next(filter(is_unused, candidates))


def create_result_branch(source: LocalRepository, preferred_name: str, head: str) -> str:
    """Fetch `head` into the user's repository, create a new branch at it, and return the branch's name."""
    options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-maintenance")
    fetch_arguments = ("fetch", *options, "--", str(source.repo.path), head)
    try:
        run_local_git(source.root, *fetch_arguments, env={"GIT_ALLOW_PROTOCOL": "file"})
        name = find_unused_branch_name(source, preferred_name)
        run_local_git(source.root, "update-ref", "-m", "kit try", f"refs/heads/{name}", head, "")
    except GitError as error:
        raise GitError(
            f"The branch could not be created. Get its commits with `git fetch {source.repo.path} {head}`. {error}"
        ) from None
    return name
