"""Merges and rebases merge requests, writing real commits for each merge method."""

from collections.abc import Callable

from kit_simulator.gitlab import mergeability
from kit_simulator.gitlab.actions import pushes
from kit_simulator.gitlab.actions.timeline import add_system_note
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error, build_unauthorized_error
from kit_simulator.gitlab.model import FINISHED_STATUSES, MergeRequest, Project
from kit_simulator.gitlab.repository import ZERO_SHA
from kit_simulator.gitlab.users import User


def can_merge(mr: MergeRequest, user: User | None) -> bool:
    return mr.project.can_push(user, mr.target_branch, by_merging=True)


def validate_head_sha(mr: MergeRequest, sha: str | None) -> None:
    if sha and sha != mr.sha:
        raise Refusal(409, f"SHA does not match HEAD of source branch: {mr.sha}")


def validate_merge(mr: MergeRequest, user: User, sha: str | None, *, is_auto_merge: bool = False) -> bool:
    """Raise GitLab's `Refusal` if `user` cannot merge `mr`. Return whether the merge must wait for its pipeline."""
    if not can_merge(mr, user):
        raise build_unauthorized_error()
    mergeability.refresh_mergeability(mr)
    must_wait = is_auto_merge and mergeability.get_pipeline_status(mr) not in (None, *FINISHED_STATUSES)
    if mergeability.get_detailed_status(mr, skip_ci=must_wait) != "mergeable":
        raise Refusal(405, "405 Method Not Allowed")
    validate_head_sha(mr, sha)
    return must_wait


def enable_auto_merge(mr: MergeRequest, user: User) -> None:
    mr.project.auto_merges[mr] = user
    add_system_note(mr, user, f"enabled an automatic merge when all merge checks for {mr.sha} pass")


def run_auto_merges(project: Project) -> None:
    """Merge each merge request of `project` that has auto-merge enabled and is now mergeable."""
    for mr, user in list(project.auto_merges.items()):
        mergeability.refresh_mergeability(mr)
        if mr.state != "opened":
            project.auto_merges.pop(mr, None)
        elif mergeability.get_detailed_status(mr) == "mergeable":
            del project.auto_merges[mr]
            execute_merge(mr, user)


def execute_merge(mr: MergeRequest, user: User) -> bool:
    """Merge `mr`, which has passed `validate_merge`.

    Returns False and sets `mr.merge_error` if the source branch has moved or a server hook rejects the merge.
    """
    project = mr.project
    old_sha = mr.target_branch_sha
    assert old_sha is not None
    if mr.source_branch_sha != mr.sha:
        mr.merge_error = "Branch has been updated since the merge was requested."
        return False
    mr.merge_error = pushes.get_server_hook_rejection(project, user, mr.target_branch)
    if mr.merge_error:
        return False
    new_sha = _write_merge_commits(mr, user, old_sha)
    project.repository.set_ref(f"refs/heads/{mr.target_branch}", new_sha)
    mr.state = "locked"
    steps: list[Callable[[], None]] = [
        lambda: pushes.handle_branch_update(project, user, mr.target_branch, old_sha, new_sha),
        lambda: pushes.mark_merged(mr, user),
    ]
    for step in reversed(steps) if mr.instance.settings.merge_hook_first else steps:
        step()
    should_remove_branch = (
        mr.remove_source_branch if mr.should_remove_source_branch is None else mr.should_remove_source_branch
    )
    source_project = mr.source_project
    branch = mr.source_branch
    if (
        should_remove_branch
        and not source_project.list_protections(branch)
        and branch != source_project.default_branch
        and source_project.can_push(user, branch)
    ):
        pushes.update_branch(source_project, user, branch, ZERO_SHA)
    return True


def should_squash(mr: MergeRequest) -> bool:
    return {"always": True, "never": False}.get(mr.project.options["squash_option"], mr.squash)


def _write_merge_commits(mr: MergeRequest, user: User, target_sha: str) -> str:
    """Write the squash and merge commits that the project's options require, and return the new target head."""
    project = mr.project
    repository = project.repository
    now = mr.instance.get_time()
    head_sha = mr.versions[-1].head
    committer = user.signature(now)
    tree = repository.merge_trees(target_sha, head_sha) if mr.is_behind_target else repository.commit(head_sha).tree
    assert tree is not None
    if should_squash(mr):
        base = repository.find_merge_base(target_sha, head_sha) or target_sha
        message = mr.squash_message or mr.title
        source_tree = repository.commit(head_sha).tree
        head_sha = mr.squash_commit_sha = repository.commit_tree(
            source_tree, [base], message, mr.author.signature(now), committer
        )
    if project.options["merge_method"] != "ff":
        issue_references = [
            issue.reference for issue in pushes.find_closed_issues(project, pushes.list_closing_texts(mr))
        ]
        paragraphs = [
            f"Merge branch '{mr.source_branch}' into '{mr.target_branch}'",
            mr.title,
            *([f"Closes {', '.join(issue_references)}"] if issue_references else []),
            f"See merge request {project.path}{mr.reference}",
        ]
        message = mr.merge_message or "\n\n".join(paragraphs)
        head_sha = mr.merge_commit_sha = repository.commit_tree(
            tree, [target_sha, head_sha], message, committer, committer
        )
    return head_sha


def rebase_source_branch(mr: MergeRequest, user: User, *, skip_ci: bool = False) -> None:
    source_project = mr.source_project
    head_sha = mr.source_branch_sha
    target_sha = mr.target_branch_sha
    if not head_sha or not target_sha or mr.state != "opened":
        raise build_forbidden_error("Source branch does not exist")
    if not source_project.can_push(user, mr.source_branch) or not pushes.can_force_push(
        source_project, mr.source_branch
    ):
        raise build_forbidden_error("Cannot push to source branch")
    if source_project is not mr.project:
        source_project.repository.fetch_refs(mr.project.repository, target_sha)
    rebased_sha = source_project.repository.rebase_commit(head_sha, target_sha, user.signature(mr.instance.get_time()))
    mr.merge_error = (
        None if rebased_sha else "Rebase failed: Rebase locally, resolve all conflicts, then push the branch."
    )
    if rebased_sha and rebased_sha != head_sha:
        pushes.update_branch(source_project, user, mr.source_branch, rebased_sha, skip_ci=skip_ci)
