"""Grants a lane more budget. The caller checks the user's access."""

from datetime import datetime

from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.usage import BudgetCeilings, format_usd
from kit_core.messages.reasons import format_reason
from kit_core.store.db import Connection
from kit_core.store.events import record_user_action
from kit_core.store.queue import wake_parked_jobs
from kit_core.store.spend import save_grant


async def grant_budget(
    conn: Connection, actor: str, now: datetime, project_id: int, lane: str, ceilings: BudgetCeilings, amount: str = ""
) -> str:
    """Allow `lane` to spend `amount` more, and wake its parked jobs. Returns a message that names the grant."""
    grant = await save_grant(conn, project_id, lane, ceilings, amount)
    message = format_reason(Reason(ReasonCode.GRANTED, usd=format_usd(grant.usd), token_count=grant.tokens))
    job_ids = await wake_parked_jobs(conn, now, project_id=project_id, lane=lane)
    summary = f"Grant {lane} more budget"
    await record_user_action(conn, actor, now, summary, message, project_id=project_id, lane=lane, job_ids=job_ids)
    return message
