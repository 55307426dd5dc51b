"""Enforces budgets against the usage that is stored in Postgres."""

from dataclasses import asdict
from datetime import datetime

from kit_core.clock import Clock
from kit_core.domain.config import Budget
from kit_core.domain.jobs import Job
from kit_core.domain.usage import BudgetCeilings, LimitViolation
from kit_core.store import spend
from kit_core.store.db import Database
from kit_worker.agent.interface import ModelUsage
from kit_worker.agent.usage_limits import BaseUsageLimiter


class PostgresUsageLimiter(BaseUsageLimiter):
    def __init__(
        self, db: Database, job: Job, clock: Clock, ceilings: BudgetCeilings, budget: Budget, spec: str | None = None
    ) -> None:
        super().__init__(ceilings, budget, clock)
        self._db, self._job, self._spec = db, job, spec

    async def record_usage(self, role: str, model: str, usage: ModelUsage) -> None:
        self.record_progress()
        async with self._db.begin() as conn:
            await spend.record_spend(
                conn, self._job, self._clock(), spec=self._spec, role=role, model=model, **asdict(usage)
            )

    async def _load_limit_state(self, provider: str, now: datetime) -> tuple[LimitViolation | None, datetime | None]:
        job = self._job
        async with self._db.begin() as conn:
            violation = await spend.find_limit_violation(
                conn, job.project_id, job.lane, now, self._ceilings, self._budget, job_id=job.id, spec=self._spec
            )
            return violation, await spend.get_provider_pause(conn, provider)

    async def _pause_provider(self, provider: str, until: datetime) -> None:
        async with self._db.begin() as conn:
            await spend.pause_provider(conn, provider, until)
