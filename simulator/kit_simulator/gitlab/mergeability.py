"""Computes the merge status of a merge request. Only `refresh_mergeability` runs git."""

from kit_simulator.gitlab.model import FINISHED_STATUSES, MergeRequest


def refresh_mergeability(mr: MergeRequest) -> None:
    """Recompute `has_conflicts` and `is_behind_target` if the head or the target branch of `mr` has changed."""
    head, target = shas = mr.sha, mr.target_branch_sha
    if mr.state != "opened" or mr.checked_shas == shas:
        return
    repository = mr.project.repository
    mr.has_conflicts = mr.is_behind_target = False
    if head and target and target != mr.versions[-1].base:
        base = repository.find_merge_base(head, target)
        mr.is_behind_target = base != target
        mr.has_conflicts = mr.is_behind_target and (base is None or repository.merge_trees(target, head) is None)
    mr.checked_shas = shas


def get_merge_status(mr: MergeRequest) -> str:
    """Return GitLab's `merge_status`."""
    if mr.prepared_at is None:
        return "preparing"
    if mr.state == "opened" and mr.checked_shas != (mr.sha, mr.target_branch_sha):
        return "unchecked"
    return "cannot_be_merged" if mr.has_conflicts or not mr.commits else "can_be_merged"


def get_detailed_status(mr: MergeRequest, *, skip_ci: bool = False) -> str:
    """Return GitLab's `detailed_merge_status`: the first failing merge check, or `mergeable`."""
    options = mr.project.options
    if mr.state != "opened":
        return "not_open"
    if (status := get_merge_status(mr)) in ("preparing", "unchecked"):
        return status
    if mr.draft:
        return "draft_status"
    if not (mr.commits and mr.source_branch_sha and mr.target_branch_sha):
        return "commits_status"
    if options["only_allow_merge_if_all_discussions_are_resolved"] and not mr.are_threads_resolved:
        return "discussions_not_resolved"
    if mr.instance.settings.premium and "requested_changes" in mr.reviewers.values():
        return "requested_changes"
    if mr.has_conflicts:
        return "conflict"
    if mr.is_behind_target and options["merge_method"] != "merge":
        return "need_rebase"
    if not skip_ci and (options["only_allow_merge_if_pipeline_succeeds"] or mr in mr.project.auto_merges):
        ci_status = get_pipeline_status(mr)
        if ci_status != "success" and not (ci_status == "skipped" and options["allow_merge_on_skipped_pipeline"]):
            return "ci_must_pass" if ci_status in (None, "manual", *FINISHED_STATUSES) else "ci_still_running"
    return "mergeable"


def get_pipeline_status(mr: MergeRequest) -> str | None:
    """Return the status of the head commit's pipeline, or None if that commit has none."""
    pipeline = mr.head_pipeline
    return pipeline.status if pipeline and (pipeline.source_sha or pipeline.sha) == mr.sha else None
