"""Pushes a job's commits to the merge request's source branch, and never overwrites another author's commit."""

from contextlib import suppress

from kit_core.domain.status import Status
from kit_core.git import PushRejectedError, StaleRefError
from kit_core.text.gitlab_text import strip_draft_prefix
from kit_core.text.markdown import format_code, join_paragraphs
from kit_core.text.markers import strip_marker
from kit_worker.jobs.publishing import ProtectedBranchError, create_merge_request, push_agent_commits
from kit_worker.merge_requests.snapshot import BranchDeletedError, MergeRequestSnapshot

MAX_PUSH_ATTEMPT_COUNT = 3


class NotPushedError(Exception):
    """The source branch did not get the commits. The message says where they are."""

    def __init__(self, message: str, *, should_repeat_turn: bool) -> None:
        super().__init__(message)
        self.should_repeat_turn = should_repeat_turn


async def push_turn_commits(snapshot: MergeRequestSnapshot, start_sha: str, sha: str, *, is_final: bool = True) -> None:
    """Push the commits `start_sha..sha`. If the branch is protected and `is_final`, offer them as a merge request.

    Raises NotPushedError or BranchDeletedError.
    """

    async def push_with_retries() -> None:
        for _ in range(MAX_PUSH_ATTEMPT_COUNT):
            remote_sha, _ = await snapshot.get_branch_heads()
            with suppress(StaleRefError):
                await _merge_and_push(snapshot, start_sha, sha, remote_sha)
                return
            snapshot.heads = None
        branch = format_code(snapshot.merge_request.source_branch)
        raise NotPushedError(f"{branch} keeps moving. {await _save_commits(snapshot, sha)}", should_repeat_turn=True)

    try:
        await snapshot.context.effects.apply_once(f"push.{sha[:12]}", push_with_retries)
    except ProtectedBranchError as error:
        location = await _offer_commits(snapshot, sha) if is_final else ""
        raise NotPushedError(f"{error}. {location}", should_repeat_turn=False) from None
    except PushRejectedError as error:
        raise NotPushedError(
            f"{str(error).rstrip('.')}. {await _save_commits(snapshot, sha)}", should_repeat_turn=False
        ) from None
    except BranchDeletedError as error:
        raise BranchDeletedError(f"{error}. {await _save_commits(snapshot, sha)}") from None
    snapshot.state.has_unreviewed_work = True


async def _merge_and_push(snapshot: MergeRequestSnapshot, start_sha: str, sha: str, remote_sha: str) -> None:
    """Push `sha` onto the source branch's head `remote_sha`, with a merge commit if that has moved since `start_sha`.

    Raises NotPushedError after a conflict or a force-push, and StaleRefError if the branch moves again.
    """
    context, branch = snapshot.context, snapshot.merge_request.source_branch
    repo, role = context.repo, context.job.role
    if await repo.is_ancestor(sha, remote_sha):  # an earlier attempt's push succeeded
        return
    head: str | None = sha
    if not await repo.is_ancestor(remote_sha, sha):
        # After a force-push, a merge would restore the commits that the user removed.
        is_rewritten = not await repo.is_ancestor(start_sha, remote_sha)
        head = None if is_rewritten else (await repo.merge_commits(remote_sha, sha, f"Merge the {role}'s work")).sha
    if head is None:
        message = f"{format_code(branch)} changed under the {role}. {await _save_commits(snapshot, sha)}"
        raise NotPushedError(message, should_repeat_turn=True)
    await push_agent_commits(context, head, branch, expected_sha=remote_sha)
    snapshot.heads = {**(snapshot.heads or {}), branch: head}


async def _offer_commits(snapshot: MergeRequestSnapshot, sha: str) -> str:
    """Open a merge request of `sha` into the protected source branch. Returns a sentence that says where it is."""
    context, merge_request = snapshot.context, snapshot.merge_request
    origin = f"The {context.job.role}'s commits for {snapshot.reference}, whose source branch is protected."
    try:
        offer = await create_merge_request(
            context,
            sha,
            f"{context.config.branch_prefix}for/{merge_request.iid}-{sha[:8]}",
            target_branch=merge_request.source_branch,
            title=strip_draft_prefix(merge_request.title),
            description=join_paragraphs(origin, strip_marker(merge_request.description)),
            labels=[snapshot.labels.kind.label, Status.REVIEW.label] if snapshot.is_managed else [],
        )
    except PushRejectedError as error:
        return f"{str(error).rstrip('.')}. The transcript has the diff."
    branch = format_code(merge_request.source_branch)
    return f"The commits are in {offer.reference}. Merge that into {branch} to take them."


async def _save_commits(snapshot: MergeRequestSnapshot, sha: str) -> str:
    """Push `sha` to a new branch. Returns a sentence that says where it is."""
    branch = f"{snapshot.context.config.branch_prefix}saved/{snapshot.reference.iid}-{sha[:8]}"
    try:
        await push_agent_commits(snapshot.context, sha, branch, expected_sha=None)
    except PushRejectedError, StaleRefError:
        return f"Its commit {sha[:8]} could not be pushed to another branch either. The transcript has the diff."
    return f"Its commits are kept on {format_code(branch)}."


async def merge_target_branch(snapshot: MergeRequestSnapshot) -> tuple[str, str]:
    """Merge the target into the source branch, unless they conflict or it is protected. Returns both heads."""
    context = snapshot.context
    source, target = snapshot.merge_request.source_branch, snapshot.merge_request.target_branch
    snapshot.heads = None  # a blocker may have been merged since this job's first fetch
    head, target_sha = await snapshot.get_branch_heads()
    merged_sha = (await context.repo.merge_commits(head, target_sha, f"Merge {target} into {source}")).sha
    if not merged_sha or merged_sha == head or await context.gitlab.is_branch_protected(source):
        return head, target_sha
    await context.effects.apply_change(
        "merge-target", lambda: context.repo.push_commit(merged_sha, source, expected=head)
    )
    snapshot.heads = {source: merged_sha, target: target_sha}
    return merged_sha, target_sha
