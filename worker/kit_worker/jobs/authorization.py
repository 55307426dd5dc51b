"""Validates causes in GitLab. A webhook is only a hint: its note must exist, and its author must be authorized."""

from typing import Any

from kit_core.domain.causes import Cause
from kit_core.domain.gitlab import Note, User
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.store.causes import reject_cause
from kit_core.text.mentions import has_bot_name
from kit_worker.jobs.context import JobContext


async def get_authorization_failure(context: JobContext, user: User | None) -> Reason | None:
    """Return why the text of `user` starts no work and reaches no prompt, or None for a user with enough access."""
    if user is None or user.id is None:
        return Reason(ReasonCode.AUTHOR_DELETED)
    if user.id == context.bot_user.id:
        return Reason(ReasonCode.OWN_ACCOUNT)
    if has_bot_name(user) or await context.dependencies.gitlab.is_bot(user.id):
        return Reason(ReasonCode.BOT_ACCOUNT, username=user.username)
    if await context.gitlab.get_access_level(user.id) < context.dependencies.settings.min_access:
        return Reason(ReasonCode.INSUFFICIENT_ACCESS, username=user.username)
    return None


async def is_authorized(context: JobContext, user: User | None) -> bool:
    return await get_authorization_failure(context, user) is None


async def validate_note_cause(context: JobContext, note: Note | None) -> Reason | None:
    """Return why `note`, which is None if GitLab does not have it, may not start work. Return None if it may."""
    if note is None:
        return Reason(ReasonCode.NOTE_MISSING)
    if note.internal or note.system:
        return Reason(ReasonCode.INTERNAL_NOTE)
    if note.created_at < context.project.row.connected_at:
        return Reason(ReasonCode.NOTE_BEFORE_CONNECTION)
    return await get_authorization_failure(context, note.author)


async def record_rejection(context: JobContext, cause: Cause[Any], reason: Reason) -> None:
    async with context.begin_write() as conn:
        await reject_cause(conn, context.job, cause.key, reason)
