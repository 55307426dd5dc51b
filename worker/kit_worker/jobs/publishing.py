"""Pushes an agent's commits, and opens merge requests for them."""

from collections.abc import Sequence

from kit_core.domain.gitlab import MergeRequest
from kit_core.domain.status import Kind, Status
from kit_core.git import PushRejectedError
from kit_core.policy.job_requests import build_reconcile_request
from kit_core.text.markdown import format_code
from kit_worker.jobs.context import JobContext


class ProtectedBranchError(PushRejectedError):
    """The branch is protected. GitLab may allow the push, but agents' code must not run in that branch's CI."""


async def push_agent_commits(context: JobContext, sha: str, branch: str, *, expected_sha: str | None) -> None:
    """Move `branch` from `expected_sha` to `sha`. Raises ProtectedBranchError, PushRejectedError or StaleRefError."""
    if await context.gitlab.is_branch_protected(branch):
        raise ProtectedBranchError(
            f"Agents do not push to the protected branch {format_code(branch)}, whose pipelines get the protected "
            "CI variables"
        )
    await context.repo.push_commit(sha, branch, expected=expected_sha)


async def create_merge_request(
    context: JobContext,
    head: str,
    branch: str,
    *,
    target_branch: str,
    title: str,
    description: str,
    labels: Sequence[str],
) -> MergeRequest:
    """Push the agent's commit `head` to the new `branch`, and open its merge request unless an earlier attempt did."""
    gitlab = context.gitlab
    await context.effects.apply_once("push", lambda: push_agent_commits(context, head, branch, expected_sha=None))
    if not await gitlab.list_merge_requests(source_branch=branch):
        await context.effects.apply_change(
            "open",
            lambda: gitlab.create_merge_request(branch, target_branch, title, description, labels, {"by": "agent"}),
        )
    [merge_request, *_] = await gitlab.list_merge_requests(source_branch=branch)
    await context.enqueue_jobs([build_reconcile_request(context.project.id, merge_request.reference, "opened")])
    return merge_request


async def create_draft_merge_request(
    context: JobContext, head: str, branch: str, *, title: str, description: str, kind: Kind, status: Status
) -> MergeRequest:
    """Open a draft into the default branch, with the labels of `kind` and `status`."""
    return await create_merge_request(
        context,
        head,
        branch,
        target_branch=context.project.default_branch,
        title=f"Draft: {title}",
        description=description,
        labels=[kind.label, status.label],
    )
