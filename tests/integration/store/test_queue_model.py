"""Model-based test: after each action of a generated sequence, Postgres must match an in-memory queue."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from kit_core.domain.jobs import OPEN_JOB_STATES, JobScope, JobState
from kit_core.policy.scheduling import POOLS, SchedulingLimits
from kit_core.store import causes, claims, job_control, queue, schema
from tests.support.job_queue import CANCEL_REASON, PAUSE_REASON, build_job_request, get_time_after


class ModelRequest(NamedTuple):
    lane: str
    role: str
    cause_key: str
    delay_seconds: int
    is_mention: bool

    def build_request(self):
        return build_job_request(
            self.lane, self.role, self.cause_key, delay_seconds=self.delay_seconds, is_mention=self.is_mention
        )


LANES = st.sampled_from(["!1", "!1", "!2"])
REQUESTS = st.builds(
    ModelRequest,
    LANES,
    st.sampled_from(["a", "b", ""]),
    st.integers(0, 15).map(str),
    st.sampled_from([0, 0, 2]),
    st.booleans(),
)
INDEXES = st.integers(0, 9)
END_STATES = st.sampled_from(["done", "waiting", "parked"])
# Each action is the name of a method of `QueueModel`, followed by its arguments.
ACTIONS = st.one_of(
    st.tuples(st.just("enqueue_jobs"), st.lists(REQUESTS, min_size=1, max_size=3)),
    st.tuples(st.just("claim_jobs")),
    st.tuples(st.just("end_attempt"), INDEXES, END_STATES, st.lists(REQUESTS, max_size=1)),
    st.tuples(st.just("control_job"), INDEXES, st.sampled_from(["pause", "resume", "resume", "cancel"])),
    st.tuples(st.just("wake_lane"), LANES),
    st.tuples(st.just("advance_clock")),
)


@dataclass
class ModelJob:
    id: int | None  # None until it is read from Postgres
    lane: str
    role: str
    run_at: int
    is_mention: bool = False
    state: str = "waiting"
    attempt: int = 0
    stop: str | None = None
    is_wake_pending: bool = False
    cause_keys: list[str] = field(default_factory=list)


class QueueModel:
    """Each action changes both the database and the model. The private methods change only the model."""

    def __init__(self, conn):
        self.conn = conn
        self.elapsed_seconds = 0
        self.jobs = []
        self.heads_by_lane = {}
        self.attempts = []  # newest first, including those that have ended

    @property
    def now(self):
        return get_time_after(self.elapsed_seconds)

    def _list_jobs(self, lane, *states):
        return [job for job in self.jobs if job.lane == lane and job.state in states]

    def _is_delayed_system_job(self, job):
        return not job.role and job.run_at > self.elapsed_seconds

    def _update_head(self, lane):
        blocking_jobs = self._list_jobs(lane, "running") + self._list_jobs(lane, "paused")
        waiting_jobs = self._list_jobs(lane, "waiting")
        candidates = [
            job
            for index, job in enumerate(waiting_jobs)
            if job.is_mention or all(map(self._is_delayed_system_job, waiting_jobs[:index]))
        ]
        candidates.sort(key=lambda job: max(job.run_at, self.elapsed_seconds))
        self.heads_by_lane[lane] = next(iter(blocking_jobs + candidates), None)

    def _add_request(self, request):
        """Return the job that `request` creates or merges into, or None if its cause is known."""
        identical_jobs = [job for job in self.jobs if (job.lane, job.role) == (request.lane, request.role)]
        if any(request.cause_key in job.cause_keys for job in identical_jobs):
            return None
        run_at = self.elapsed_seconds + request.delay_seconds
        job = next((job for job in identical_jobs if job.state in ("waiting", "paused") and not job.attempt), None)
        if job is None:
            self.jobs.append(job := ModelJob(None, request.lane, request.role, run_at))
        job.run_at = min(job.run_at, run_at)
        job.is_mention |= request.is_mention
        job.cause_keys.append(request.cause_key)
        return job

    def _apply_action(self, job, action):
        """Pause, resume or cancel `job`, and return whether it changed."""
        previous = job.state, job.stop
        if job.state == "running":
            job.stop = "cancel" if "cancel" in (action, job.stop) else "pause" if action == "pause" else None
        elif action == "resume" and job.state == "paused":
            job.state, job.run_at = "waiting", self.elapsed_seconds
        elif action != "resume" and job.state in OPEN_JOB_STATES:
            job.state = "paused" if action == "pause" else "cancelled"
        return previous != (job.state, job.stop)

    async def enqueue_jobs(self, requests):
        job_ids = await queue.enqueue_jobs(self.conn, [request.build_request() for request in requests], self.now)
        jobs = [self._add_request(request) for request in requests]
        assert [bool(job) for job in jobs] == [bool(job_id) for job_id in job_ids]
        for job in filter(None, jobs):
            self._update_head(job.lane)

    async def claim_jobs(self):
        claimed_jobs = await claims.claim_jobs(
            self.conn,
            self.now,
            worker="test",
            slots=dict.fromkeys(POOLS, 9),
            lease_seconds=60,
            sharing=SchedulingLimits(),
        )
        heads = filter(None, self.heads_by_lane.values())
        ready_jobs = [job for job in heads if job.state == "waiting" and job.run_at <= self.elapsed_seconds]
        assert {job.id for job in claimed_jobs} == {job.id for job in ready_jobs}
        self.attempts = claimed_jobs + self.attempts
        for job in ready_jobs:
            job.state, job.attempt, job.is_wake_pending = "running", job.attempt + 1, False

    async def end_attempt(self, index, state, successor_requests):
        if not self.attempts:
            return
        if state != "done":
            successor_requests = []
        attempt = self.attempts[index % min(3, len(self.attempts))]
        run_at = self.elapsed_seconds + 3
        end = claims.AttemptEnd(
            attempt,
            JobState(state),
            run_at=get_time_after(run_at),
            successor_jobs=[request.build_request() for request in successor_requests],
        )
        [job] = [job for job in self.jobs if job.id == attempt.id]
        is_owned = job.state == "running" and job.attempt == attempt.attempt
        assert await claims.end_attempts(self.conn, [end], self.now) == [is_owned]
        if not is_owned:
            return
        stop = job.stop
        job.stop, job.state, job.run_at = None, state, run_at
        if stop and state != "done":
            self._apply_action(job, stop)
        elif state == "parked" and job.is_wake_pending:
            job.state, job.run_at = "waiting", self.elapsed_seconds
        for successor in filter(None, map(self._add_request, successor_requests)):
            if stop and successor.lane == job.lane:
                self._apply_action(successor, stop)
            self._update_head(successor.lane)
        self._update_head(job.lane)

    async def control_job(self, index, action):
        if not self.jobs:
            return
        job = self.jobs[index % len(self.jobs)]
        scope = JobScope(job_id=job.id)
        match action:
            case "pause":
                changed_ids = await job_control.pause_jobs(self.conn, scope, PAUSE_REASON, self.now)
            case "resume":
                changed_ids = await job_control.resume_jobs(self.conn, scope, self.now)
            case "cancel":
                changed_ids = await job_control.cancel_jobs(self.conn, scope, CANCEL_REASON, self.now)
        assert changed_ids == ([job.id] if self._apply_action(job, action) else [])
        if changed_ids:
            self._update_head(job.lane)

    async def wake_lane(self, lane):
        await queue.wake_parked_jobs(self.conn, self.now, project_id=1, lane=lane)
        woken_jobs = self._list_jobs(lane, "running", "parked")
        for job in woken_jobs:
            job.is_wake_pending = True
            if job.state == "parked":
                job.state, job.run_at = "waiting", self.elapsed_seconds
        if woken_jobs:
            self._update_head(lane)

    async def advance_clock(self):
        self.elapsed_seconds += 2

    async def assert_rows_match(self):
        rows = (await self.conn.execute(select(schema.jobs).order_by(schema.jobs.c.id))).all()
        for job, row in zip(self.jobs, rows, strict=True):
            job.id = row.id
            for column in ("lane", "role", "state", "attempt", "stop"):
                assert getattr(row, column) == getattr(job, column), f"{column} of job {job.id}"
            assert row.head == (self.heads_by_lane[job.lane] is job)


async def test_generated_action_sequences_match_model(db):
    loop = asyncio.get_running_loop()

    async def run_actions(actions):
        async with db.begin() as conn:
            model = QueueModel(conn)
            for method_name, *arguments in actions:
                await getattr(model, method_name)(*arguments)
                await model.assert_rows_match()
            for job in model.jobs:
                assert [key for key, _ in await causes.list_job_causes(conn, job.id)] == job.cause_keys
            await conn.rollback()

    @settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(ACTIONS, min_size=30, max_size=50))
    def check_actions(actions):
        asyncio.run_coroutine_threadsafe(run_actions(actions), loop).result()

    await asyncio.to_thread(check_actions)
