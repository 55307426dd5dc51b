"""Adds and revokes the bot's approval. Each function reads GitLab's approvals first, so a retry repeats no write."""

from kit_core.errors import TransientError
from kit_core.gitlab.errors import ConflictError, PermissionDeniedError, RequestRefusedError
from kit_core.messages.merge_requests import format_stale_approval_note
from kit_worker.merge_requests.snapshot import MergeRequestSnapshot


async def ensure_approval(snapshot: MergeRequestSnapshot) -> None:
    """Make GitLab show the bot's approval exactly if the patch has its final verdict. A label alone brings none."""
    context, state, iid = snapshot.context, snapshot.state, snapshot.reference.iid
    if (head := state.head) is None or not state.has_final_verdict(snapshot.labels.kind):
        await revoke_approval(snapshot)
        return
    approver_ids = await snapshot.get_approver_ids()
    if context.bot_user.id in approver_ids or state.is_approval_refused:
        return
    await snapshot.save_state()  # the verdict must survive a crash, or the retry would revoke this approval
    try:
        await context.effects.apply_change("approve", lambda: context.gitlab.approve_merge_request(iid, head))
    except ConflictError:
        raise TransientError("GitLab does not show the examined commit as the head", retry_after=2) from None
    except PermissionDeniedError:
        # GitLab also answers 401 to a second approval, as when an earlier attempt's request arrived late.
        state.is_approval_refused = context.bot_user.id not in [
            user.id for user in await context.gitlab.list_approvers(iid)
        ]
    if not state.is_approval_refused:
        approver_ids.add(context.bot_user.id)


async def revoke_approval(snapshot: MergeRequestSnapshot) -> None:
    """Revoke each approval by one of the bot's accounts, whether or not the stored state knows of it."""
    context, approver_ids = snapshot.context, await snapshot.get_approver_ids()
    if context.bot_user.id in approver_ids:
        await context.effects.apply_change("unapprove", lambda: context.gitlab.revoke_approval(snapshot.reference.iid))
        approver_ids.discard(context.bot_user.id)
    for account_id in context.own_account_ids & approver_ids:
        if await context.dependencies.gitlab.is_bot(account_id):
            await _reset_approvals(snapshot)
            approver_ids.clear()
            break


async def _reset_approvals(snapshot: MergeRequestSnapshot) -> None:
    """Remove all approvals, which is the only way to revoke a former account's. Warn once if GitLab refuses."""
    context = snapshot.context
    try:
        await context.effects.apply_change(
            "reset-approvals", lambda: context.gitlab.reset_approvals(snapshot.reference.iid)
        )
    except RequestRefusedError:
        if not snapshot.discussion.list_marked_notes("stale-approval"):
            text = format_stale_approval_note(snapshot.notified_username)
            await context.effects.post_note("stale-approval", snapshot.reference, text, note="stale-approval")
