"""Enqueueing, deduplication, and the order of jobs in a lane."""

import asyncio
import random

from kit_core.domain.causes import Cause, FlowRunPayload
from kit_core.domain.jobs import JobKind, JobRequest
from kit_core.store import causes, queue
from tests.support.job_queue import (
    NOW,
    build_job_request,
    claim_job_ids,
    claim_jobs,
    create_running_job,
    end_job,
    enqueue_jobs,
    fetch_job_row,
    fetch_rows,
    get_time_after,
    list_cause_keys,
    run_in_transaction,
)


async def test_lane_runs_one_job_at_a_time_in_order(db):
    first_id, second_id, other_lane_id = await enqueue_jobs(
        db, build_job_request("!1", "a"), build_job_request("!1", "b"), build_job_request("!2", "a")
    )
    jobs = await claim_jobs(db)
    assert [job.id for job in jobs] == [first_id, other_lane_id]
    assert await claim_jobs(db) == []
    await end_job(db, jobs[0])
    assert await claim_job_ids(db) == [second_id]


async def test_identical_unstarted_jobs_merge_and_keep_causes_in_order(db):
    [job_id] = await enqueue_jobs(db, build_job_request("!1", "a", "z"))
    requests = [build_job_request("!1", "a", *keys) for keys in (["z", "y"], ["x"], ["x"])]
    assert await enqueue_jobs(db, *requests) == [job_id, job_id, None]
    assert await list_cause_keys(db, job_id) == ["z", "y", "x"]


async def test_cause_of_finished_job_is_not_enqueued_again(db):
    await end_job(db, await create_running_job(db, "!1", "a", "note:1"))
    assert await enqueue_jobs(db, build_job_request("!1", "a", "note:1")) == [None]
    assert len(await fetch_rows(db)) == 1


async def test_started_job_does_not_merge_and_can_requeue_beside_identical_job(db):
    job = await create_running_job(db)
    [identical_id] = await enqueue_jobs(db, build_job_request())
    await end_job(db, job, "waiting")
    assert identical_id != job.id
    assert await claim_job_ids(db) == [job.id]


async def test_debounce_lasts_until_undelayed_request_merges(db):
    [job_id] = await enqueue_jobs(db, build_job_request(delay_seconds=5))
    await enqueue_jobs(db, build_job_request(delay_seconds=5), now=get_time_after(4))
    assert await claim_jobs(db, now=get_time_after(4)) == []
    assert (await fetch_job_row(db, job_id)).run_at == get_time_after(5)
    await enqueue_jobs(db, build_job_request(is_mention=True), now=get_time_after(4))
    [job] = await claim_jobs(db, now=get_time_after(4))
    assert job.id == job_id
    assert job.mention


async def test_only_mention_precedes_job_in_backoff(db):
    job = await create_running_job(db)
    await end_job(db, job, "waiting", run_at=get_time_after(60))
    await enqueue_jobs(db, build_job_request(role="reviewer"))
    assert await claim_jobs(db) == []
    [mention_id] = await enqueue_jobs(db, build_job_request(role="tester", is_mention=True))
    [mention_job] = await claim_jobs(db)
    assert mention_job.id == mention_id
    assert await claim_jobs(db, now=get_time_after(60)) == []
    await end_job(db, mention_job)
    assert await claim_job_ids(db, now=get_time_after(60)) == [job.id]


async def test_delayed_job_without_role_does_not_block_lane(db):
    system_id, first_id, second_id = await enqueue_jobs(
        db,
        build_job_request(role="", delay_seconds=20),
        build_job_request(role="a"),
        build_job_request(role="b", delay_seconds=30),
    )
    [job] = await claim_jobs(db)
    assert job.id == first_id
    await end_job(db, job)
    assert await claim_jobs(db, now=get_time_after(19)) == []
    [job] = await claim_jobs(db, now=get_time_after(20))
    assert job.id == system_id
    await end_job(db, job, now=get_time_after(30))
    assert await claim_job_ids(db, now=get_time_after(30)) == [second_id]


async def test_mention_does_not_precede_ready_job(db):
    first_id, _ = await enqueue_jobs(db, build_job_request(role="a"), build_job_request(role="b", is_mention=True))
    assert await claim_job_ids(db) == [first_id]


async def test_parked_job_releases_lane_and_requeues_when_due_or_woken(db):
    async def wake_jobs(seconds, **options):
        return await run_in_transaction(db, queue.wake_parked_jobs, get_time_after(seconds), **options)

    first_job = await create_running_job(db)
    await enqueue_jobs(db, build_job_request(role="b"))
    await end_job(db, first_job, "parked", reason="Waiting for hours", run_at=get_time_after(60))
    [second_job] = await claim_jobs(db)
    await end_job(db, second_job, "parked", reason="Waiting for an answer")
    assert await wake_jobs(59, is_due_only=True) == []
    assert await wake_jobs(60, is_due_only=True) == [first_job.id]
    assert await wake_jobs(60, project_id=1, lane="!2") == []
    assert await wake_jobs(60, project_id=1, lane="!1") == [second_job.id]
    assert await claim_job_ids(db, now=get_time_after(60)) == [first_job.id]


async def test_wake_of_running_job_prevents_one_park(db):
    job = await create_running_job(db)
    await run_in_transaction(db, queue.wake_parked_jobs, NOW, project_id=1)
    await end_job(db, job, "parked", run_at=get_time_after(600))
    [second_attempt] = await claim_jobs(db)
    await end_job(db, second_attempt, "parked")
    assert (await fetch_job_row(db, job.id)).state == "parked"


async def test_nuls_and_surrogates_in_cause_are_sanitized(db):
    payload = FlowRunPayload(input={"body": "x\0y\ud800", "literal": "\\u0000"}, username="user")
    request = JobRequest(1, JobKind.FLOW_RUN, "run:1", (Cause("k\0\ud800", payload),))
    [job_id] = await enqueue_jobs(db, request)
    assert await enqueue_jobs(db, request) == [None]
    expected_data = {"input": {"body": "xy?", "literal": "\\u0000"}, "username": "user"}
    assert await run_in_transaction(db, causes.list_job_causes, job_id) == [("k?", expected_data)]


async def test_cause_result_is_result_of_owning_job(db):
    for key in ("first", "second"):
        await end_job(db, await create_running_job(db, "!1", "a", key), result={"key": key})
    assert await run_in_transaction(db, causes.get_cause_result, 1, "!1", "second") == {"key": "second"}
    assert await run_in_transaction(db, causes.get_cause_result, 1, "!1", "unknown") is None


async def test_concurrent_enqueues_and_successors_run_every_cause_once_and_keep_lanes_exclusive(db):
    generator = random.Random(1)
    requested_keys, executed_keys, busy_lanes = set(), [], set()

    def build_random_request():
        request = build_job_request(
            generator.choice(["!1", "!2"]),
            generator.choice("ab"),
            project=generator.choice([1, 2]),
            is_mention=generator.random() < 0.3,
            delay_seconds=generator.choice([0, 1]),
        )
        requested_keys.add(request.causes[0].key)
        return request

    async def produce_jobs():
        for _ in range(25):
            await enqueue_jobs(db, build_random_request(), build_random_request())

    async def consume_jobs():
        while (jobs := await claim_jobs(db, 2, now=get_time_after(1))) or not producers.done():
            for job in jobs:
                lane = job.project_id, job.lane
                assert lane not in busy_lanes
                busy_lanes.add(lane)
                executed_keys.extend(await list_cause_keys(db, job.id))
                busy_lanes.remove(lane)
                successors = [build_random_request()] if generator.random() < 0.4 else []
                assert await end_job(db, job, successor_jobs=successors)

    producers = asyncio.gather(*(produce_jobs() for _ in range(3)))
    await asyncio.gather(producers, *(consume_jobs() for _ in range(3)))
    assert sorted(executed_keys) == sorted(requested_keys)
    assert {job.state for job in await fetch_rows(db)} == {"done"}
