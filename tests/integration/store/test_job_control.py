"""Pausing, cancelling and retrying jobs."""

import pytest

from kit_core.domain.jobs import JobKind, JobScope
from kit_core.domain.reasons import ReasonCode
from kit_core.messages.reasons import format_reason
from kit_core.store import job_control, steps
from tests.support.job_queue import (
    CANCEL_REASON,
    NOW,
    PAUSE_REASON,
    build_job_request,
    cancel_jobs,
    claim_job_ids,
    claim_jobs,
    create_running_job,
    end_job,
    enqueue_jobs,
    fetch_rows,
    get_time_after,
    list_cause_keys,
    pause_jobs,
    resume_jobs,
    run_in_transaction,
)

RECONCILIATIONS = [(JobKind.RECONCILE, "!1"), (JobKind.RECONCILE_ISSUE, "#1"), (JobKind.HEALING, "healing")]


async def list_retryable_ids(db, **scope):
    return await run_in_transaction(db, job_control.list_retryable_job_ids, JobScope(**scope))


async def test_paused_job_blocks_lane_and_still_merges_requests(db):
    [job_id] = await enqueue_jobs(db, build_job_request("!1", "a", "x"))
    assert await pause_jobs(db, job_id=job_id) == [job_id]
    merged_id, _ = await enqueue_jobs(
        db, build_job_request("!1", "a", "y"), build_job_request("!1", "b", is_mention=True)
    )
    assert merged_id == job_id
    assert await claim_jobs(db) == []
    assert await resume_jobs(db, job_id=job_id) == [job_id]
    assert await claim_job_ids(db) == [job_id]


@pytest.mark.parametrize(
    ("stop_jobs", "expected_state", "expected_reason"),
    [(pause_jobs, "paused", PAUSE_REASON), (cancel_jobs, "cancelled", CANCEL_REASON)],
)
async def test_stop_request_of_completed_job_passes_to_successor(db, stop_jobs, expected_state, expected_reason):
    job = await create_running_job(db)
    await stop_jobs(db, project_id=1, lane="!1")
    await end_job(db, job, successor_jobs=[build_job_request(role="reviewer")])
    completed, successor = await fetch_rows(db)
    assert completed.state == "done"
    assert completed.reason == ""
    assert successor.state == expected_state
    assert successor.reason == format_reason(expected_reason)


@pytest.mark.parametrize(("end_state", "cancelled_id"), [("waiting", 1), ("done", 2)])
async def test_cancellation_of_running_job_keeps_reason_code_for_retry(db, end_state, cancelled_id):
    job = await create_running_job(db)
    await cancel_jobs(db, project_id=1, lane="!1")
    successors = [build_job_request(role="reviewer")] if end_state == "done" else []
    await end_job(db, job, end_state, reason_code=ReasonCode.TEXT, successor_jobs=successors)
    assert await list_retryable_ids(db, project_id=1) == [cancelled_id]


async def test_installation_cancel_excludes_commands(db):
    agent_id, command_id = await enqueue_jobs(db, build_job_request(), build_job_request("commands!1", ""))
    assert await cancel_jobs(db) == [agent_id]
    assert await claim_job_ids(db) == [command_id]


@pytest.mark.parametrize(("kind", "lane"), RECONCILIATIONS)
async def test_project_cancel_excludes_reconciliation_that_holds_lane_pause(db, kind, lane):
    _, agent_id = await enqueue_jobs(db, build_job_request(lane, "", kind=kind), build_job_request(lane))
    await pause_jobs(db, project_id=1, lane=lane)
    assert await cancel_jobs(db, project_id=1) == [agent_id]
    await enqueue_jobs(db, build_job_request(lane))
    assert await claim_jobs(db) == []


@pytest.mark.parametrize(("kind", "lane"), RECONCILIATIONS)
async def test_project_retry_excludes_reconciliation(db, kind, lane):
    agent_kind = JobKind.HEALING if kind == JobKind.HEALING else JobKind.TURN
    _, agent_id = await enqueue_jobs(
        db, build_job_request(lane, "", kind=kind), build_job_request(lane, kind=agent_kind)
    )
    await cancel_jobs(db, project_id=1)
    assert await list_retryable_ids(db, project_id=1) == [agent_id]


async def test_retry_moves_causes_to_one_new_job_without_steps(db):
    await end_job(db, await create_running_job(db, "!1", "a", "old"), "failed")
    job = await create_running_job(db, "!1", "b", "x", "y")
    await run_in_transaction(db, steps.save_step, job, "build", "stage", "done", {"ok": False}, NOW)
    await end_job(db, job, "failed", now=get_time_after(1))

    retry_id = await run_in_transaction(db, job_control.retry_job, job.id, NOW)
    assert await run_in_transaction(db, job_control.retry_job, job.id, NOW) is None
    assert await list_cause_keys(db, retry_id) == ["x", "y"]
    assert await run_in_transaction(db, steps.list_job_steps, retry_id) == {}
    [retry] = await claim_jobs(db)
    assert retry.id == retry_id
    assert retry.role == "b"
    assert retry.kind is job.kind
