"""Voids the verdicts and the test result of a merge request once the patch or another of their inputs changes."""

from contextlib import suppress
from pathlib import PurePosixPath

from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.status import EXAMINED_STATUSES, Status
from kit_core.formats.diagnostics import InvalidFilesError
from kit_core.git import GitError
from kit_core.git.patches import is_same_patch
from kit_core.policy.patch_change import Patch, apply_patch_change, is_review_required
from kit_core.policy.validity import build_patch_id, compute_check_basis, compute_verdict_basis, get_content_digest
from kit_core.text.diffs import find_weakened_tests
from kit_core.text.markdown_sections import parse_acceptance_criteria
from kit_worker.merge_requests.approval import revoke_approval
from kit_worker.merge_requests.labels import set_status
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot
from kit_worker.merge_requests.task import read_description, read_work_item


async def invalidate_stale_results(snapshot: MergeRequestSnapshot) -> None:
    """Compare the branches, configuration and criteria with the stored ones, and apply what a difference requires."""
    state, merge_request, labels = snapshot.state, snapshot.merge_request, snapshot.labels
    is_examined = not EXAMINED_STATUSES.isdisjoint((labels.status, labels.pending_status))
    has_verdicts = is_examined or any(map(state.has_passed, state.verdicts))
    is_unchanged = (merge_request.sha, merge_request.target_branch) == (state.head, state.target_branch)
    if snapshot.heads is None and not has_verdicts and is_unchanged:
        return
    patch = await _read_patch(snapshot, has_verdicts=has_verdicts)
    if patch.is_content_changed:  # a force-push can change a work item without listing it in the webhook
        snapshot.request_sync(patch.head)
    # The new patch is stored only after its consequences, so that a crash in between finds it changed again.
    if patch.voids_verdicts:
        await revoke_approval(snapshot)
    if requires_review := is_review_required(state, patch, labels, is_user_design=snapshot.is_user_design):
        await set_status(snapshot, Status.REVIEW)
    snapshot.state = apply_patch_change(
        snapshot.state, patch, snapshot.labels.status, snapshot.context.now, has_entered_review=requires_review
    )
    snapshot.state.source_branch = merge_request.source_branch
    snapshot.state.target_branch = merge_request.target_branch


async def _read_patch(snapshot: MergeRequestSnapshot, *, has_verdicts: bool) -> Patch:
    """Return the current patch. It keeps the stored identifier if its content and its verdict basis are unchanged."""
    state, repo = snapshot.state, snapshot.context.repo
    head, target_sha = await snapshot.get_branch_heads()
    base = await repo.find_merge_base(target_sha, head)
    basis = await _update_bases(snapshot, head, target_sha, has_verdicts=has_verdicts)
    is_basis_changed = None not in (basis, state.verdict_basis) and basis != state.verdict_basis
    stored_patch = Patch(head, base, state.patch_id or "", basis, state.weakened_tests)
    is_reusable = state.patch_id is not None and not is_basis_changed
    if is_reusable and (head, base) == (state.head, state.base):
        return stored_patch
    digest = await repo.compute_patch_digest(target_sha, head)
    is_content_changed = state.patch_id is not None and not await _is_stored_patch(
        snapshot, digest, base, head, target_sha
    )
    if is_reusable and not is_content_changed:
        return stored_patch
    return Patch(
        head,
        base,
        build_patch_id(digest, head, basis),
        basis,
        find_weakened_tests(await repo.get_diff(base, head)) if base else [],
        is_content_changed=is_content_changed,
        is_basis_changed=is_basis_changed,
    )


async def _update_bases(
    snapshot: MergeRequestSnapshot, head: str, target_sha: str, *, has_verdicts: bool
) -> str | None:
    """Drop a test result from another configuration. Returns the verdict basis, or None unless `has_verdicts`."""
    project, state = snapshot.context.project, snapshot.state
    if (definitions := await project.try_refresh_definitions()) is None:
        return state.verdict_basis  # no job starts until the definitions are valid again
    flow_paths = await project.repo.list_tree_entries(await project.get_default_sha(), f"{SLOPKIT_DIRECTORY}/flows")
    own_flow_names = {PurePosixPath(path).stem for path in flow_paths}
    own_flows = {name: flow for name, flow in definitions.flows.items() if name in own_flow_names}
    check_basis = compute_check_basis(project.config, own_flows)
    if state.check_basis != check_basis:
        state.check = None
    state.check_basis, state.default_sha = check_basis, project.default_sha
    if not has_verdicts:
        return None
    criteria: tuple[str, ...] = ()
    with suppress(InvalidFilesError):  # the next turn reports an invalid work item
        work_item = await read_work_item(snapshot, head, target_sha)
        criteria = parse_acceptance_criteria(work_item.body if work_item else await read_description(snapshot))
    return compute_verdict_basis(project.config, own_flows, criteria)


async def _is_stored_patch(
    snapshot: MergeRequestSnapshot, digest: str, base: str | None, head: str, target_sha: str
) -> bool:
    """Return whether `base..head`, whose content digest is `digest`, is the stored patch or a plain rebase of it."""
    repo, state = snapshot.context.repo, snapshot.state
    if digest != get_content_digest(state.patch_id or ""):
        return False
    if state.head is None or not digest:  # a version 1 status note names no head
        return True
    try:
        await repo.fetch_commit(state.head)
    except GitError:  # a force-push removed it, so the two cannot be compared
        return False
    old_base = state.base or await repo.find_merge_base(target_sha, state.head)
    if old_base is None or base is None:
        return head == state.head
    return await is_same_patch(repo, old_base=old_base, old_head=state.head, base=base, head=head)
