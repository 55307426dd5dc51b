"""How a worker retries a job after an error."""

from kit_core.errors import KitError, TransientError
from kit_core.store import queue, waits
from kit_worker.runtime.results import Completed
from tests.support.job_queue import NOW, build_job_request, enqueue_jobs, fetch_rows, get_time_after, run_in_transaction
from tests.support.worker import SUCCESS_REASON, FixedClock, run_worker, wait_for_job_state


async def test_failures_back_off_exponentially_and_end_with_redacted_report(db, monkeypatch):
    monkeypatch.setenv("KIT_GITLAB_TOKEN", "a-secret-token")
    clock, reported_errors = FixedClock(), []

    async def run_job(job):
        raise ValueError("cannot use a-secret-token\0")

    async def report_final_failure(job):
        await run_in_transaction(db, queue.assert_job_ownership, job)
        reported_errors.append(job.error)
        if len(reported_errors) == 1:
            raise TransientError("GitLab is down")

    [job_id] = await enqueue_jobs(db, build_job_request())
    async with run_worker(
        db, run_job, clock=clock, report_final_failure=report_final_failure, job_retries=2, backoff_seconds=10
    ):
        clock.now = (await wait_for_job_state(db, job_id, failures=1, run_at=get_time_after(10))).run_at
        clock.now = (await wait_for_job_state(db, job_id, failures=2, run_at=get_time_after(30))).run_at
        clock.now = (await wait_for_job_state(db, job_id, failures=3, reason="GitLab is down")).run_at
        row = await wait_for_job_state(db, job_id, state="failed")
    assert row.reason == "ValueError: cannot use [redacted]"
    assert reported_errors == [row.reason] * 2


async def test_transient_error_respects_retry_after_and_counts_no_failure(db):
    async def run_job(job):
        raise TransientError("GitLab is rate limiting us", retry_after=900)

    [job_id] = await enqueue_jobs(db, build_job_request())
    async with run_worker(db, run_job):
        await wait_for_job_state(db, job_id, attempt=1, state="waiting", failures=0)
    message = await run_in_transaction(db, waits.explain_wait, job_id, NOW)
    assert message == "GitLab is rate limiting us (until 2030-01-01 00:15:00 UTC)"


def build_handler_with_commit_error(error):
    """Return a handler whose `on_commit` raises `error` in the lane `!1`."""

    async def raise_error(conn):
        raise error

    async def run_job(job):
        return Completed(SUCCESS_REASON, on_commit=raise_error if job.lane == "!1" else None)

    return run_job


async def test_on_commit_error_fails_only_one_job_of_batch(db):
    run_job = build_handler_with_commit_error(KitError("The row is invalid"))
    job_ids = await enqueue_jobs(db, *(build_job_request(f"!{iid}") for iid in range(3)))
    async with run_worker(db, run_job, job_retries=0):
        await wait_for_job_state(db, job_ids[1], state="failed", reason="The row is invalid")
    assert [row.state for row in await fetch_rows(db)] == ["done", "failed", "done"]


async def test_repeated_transient_error_in_on_commit_backs_off_and_releases_slot(db):
    run_job = build_handler_with_commit_error(TransientError("The table is unavailable"))
    failing_id, other_id = await enqueue_jobs(db, build_job_request("!1"), build_job_request("!2"))
    async with run_worker(db, run_job, lease_seconds=3, backoff_seconds=60):
        await wait_for_job_state(db, other_id, state="done", attempt=1)
        await wait_for_job_state(db, failing_id, state="waiting", reason="The table is unavailable", failures=0)
