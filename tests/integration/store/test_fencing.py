"""Only the attempt that owns a job can write its steps or end it."""

import pytest

from kit_core.domain.jobs import JobState
from kit_core.errors import LeaseLostError
from kit_core.store import claims, queue, steps
from tests.support.job_queue import (
    NOW,
    build_job_request,
    claim_jobs,
    create_running_job,
    end_job,
    enqueue_jobs,
    fetch_rows,
    run_in_transaction,
)


async def test_attempt_that_lost_lease_cannot_write(db):
    await enqueue_jobs(db, build_job_request())
    [stale_attempt] = await claim_jobs(db, lease=-1)
    async with db.begin() as conn:
        ends = [claims.AttemptEnd(job, JobState.WAITING) for job in await claims.lock_expired_jobs(conn)]
        await claims.end_attempts(conn, ends, NOW)
    [current_attempt] = await claim_jobs(db)

    with pytest.raises(LeaseLostError):
        await run_in_transaction(db, steps.save_step, stale_attempt, "push", "effect", "done", None, NOW)
    with pytest.raises(LeaseLostError):
        await run_in_transaction(db, steps.save_checkpoint, stale_attempt, b"bundle")
    assert not await end_job(
        db,
        stale_attempt,
        successor_jobs=[build_job_request("!2")],
        on_commit=lambda conn: pytest.fail("on_commit ran for a stale attempt"),
    )
    [row] = await fetch_rows(db)
    assert row.state == "running"
    assert row.attempt == current_attempt.attempt


async def test_expired_job_is_not_recovered_during_fenced_write(db):
    await enqueue_jobs(db, build_job_request())
    [job] = await claim_jobs(db, lease=-1)
    async with db.begin() as conn:
        await queue.assert_job_ownership(conn, job)
        assert await run_in_transaction(db, claims.lock_expired_jobs) == []
    assert await run_in_transaction(db, claims.lock_expired_jobs) == [job]


async def test_on_commit_error_rolls_back_completion_and_successors(db):
    job = await create_running_job(db)

    async def save_step_and_raise(conn):
        await steps.save_step(conn, job, "a", "fact", "done", None, NOW)
        raise ValueError

    with pytest.raises(ValueError):
        await end_job(db, job, successor_jobs=[build_job_request("!2")], on_commit=save_step_and_raise)
    assert [row.state for row in await fetch_rows(db)] == ["running"]
    assert await run_in_transaction(db, steps.list_job_steps, job.id) == {}
