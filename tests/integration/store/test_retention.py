"""Retention deletes old history, and keeps what open jobs and deduplication need."""

from sqlalchemy import insert

from kit_core.domain.causes import Cause, FlowRunPayload
from kit_core.domain.events import Event
from kit_core.domain.jobs import JobKind, JobRequest, Routing
from kit_core.domain.merge_request_state import MergeRequestState
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.policy.healing import HealingState
from kit_core.policy.watches import WatchProgress
from kit_core.store import causes, events, merge_requests, retention, schema, sessions, steps
from kit_core.store.key_value import get_value, list_family_values, put_value
from kit_core.store.keys import HEALING_KEY, WATCH_KEYS
from tests.support.job_queue import (
    NOW,
    build_job_request,
    claim_jobs,
    create_running_job,
    end_job,
    enqueue_jobs,
    fetch_rows,
    get_time_after,
    run_in_transaction,
)

DAY_SECONDS = 86_400


async def prune_after_days(db, day_count, **settings):
    """Apply retention `day_count` days after `NOW`, and return the nonzero row counts by table."""
    now = get_time_after(day_count * DAY_SECONDS)
    row_counts = await retention.prune_history(db, now, retention.RetentionSettings(**settings))
    return {table: row_count for table, row_count in row_counts.items() if row_count}


async def test_tables_expire_separately_and_open_jobs_and_causes_remain(db):
    finished_job = await create_running_job(db, "!1", "a", "note:1")
    open_job = await create_running_job(db, "!2")
    async with db.begin() as conn:
        for job in (finished_job, open_job):
            await steps.save_checkpoint(conn, job, b"bundle")
            await conn.execute(insert(schema.transcript).values(job_id=job.id, step="s", kind="k", text="t", at=NOW))
    await end_job(db, finished_job)
    event = events.RoutedEvent(Event(summary="old"), Routing(Reason(ReasonCode.NO_PROJECT)), "webhook")
    await run_in_transaction(db, events.record_events, [event] * 2500, NOW)

    assert await prune_after_days(db, 29) == {}
    assert await prune_after_days(db, 31, keep_events_days=0) == {}
    assert await prune_after_days(db, 31) == {"events": 2500}
    assert await prune_after_days(db, 91) == {"transcript": 1, "checkpoints": 1}
    assert await prune_after_days(db, 366) == {"jobs": 1}
    assert [entry.job_id for entry in await fetch_rows(db, schema.transcript)] == [open_job.id]
    assert await enqueue_jobs(db, build_job_request("!1", "a", "note:1")) == [None]


async def test_old_sessions_are_deleted_unless_open_job_can_load_them(db):
    async def save_session(lane, name_template, job_state, saved_at=NOW):
        job = await create_running_job(db, lane)
        name, turn_key = name_template.format(job.id), f"{job.id}.1/build.1"
        await run_in_transaction(db, sessions.save_session, job, name, "builtin", turn_key, b"text", saved_at)
        await end_job(db, job, job_state)

    await save_session("!1", "developer", "done")
    await save_session("run:event", "developer", "failed")
    await save_session("docs", "documenter:{}", "done")
    await save_session("docs", "documenter:{}", "parked")
    await save_session("!2", "developer", "done")
    await save_session("!3", "developer", "done", saved_at=get_time_after(80 * DAY_SECONDS))
    await enqueue_jobs(db, build_job_request("!2"))

    assert await prune_after_days(db, 89) == {}
    assert await prune_after_days(db, 91, keep_transcripts_days=0) == {}
    assert await prune_after_days(db, 91) == {"sessions": 3}
    remaining_sessions = {(session.lane, session.name) for session in await fetch_rows(db, schema.sessions)}
    assert remaining_sessions == {("!2", "developer"), ("!3", "developer"), ("docs", "documenter:4")}


async def test_active_watch_loses_only_old_rows_and_unused_values_lose_output(db):
    job = await create_running_job(db, "watch:alerts", "", kind=JobKind.WATCH, flow="watch")
    progress = WatchProgress(cursor=5, error="Output")
    async with db.begin() as conn:
        for key, at in (("old", NOW), ("recent", get_time_after(360 * DAY_SECONDS))):
            await steps.save_step(conn, job, key, "effect", "done", "text", at)
            await conn.execute(insert(schema.transcript).values(job_id=job.id, step=key, kind="k", text="t", at=at))
        for watch_id in ("alerts", "removed"):
            await put_value(conn, 1, WATCH_KEYS.add_suffix(watch_id), progress)
        await put_value(conn, 1, HEALING_KEY, HealingState(fix_iid=7, test_result=("sha", "Output")))
    await end_job(db, job, "parked")

    assert await prune_after_days(db, 366) == {"transcript": 1, "steps": 1, "key_values": 2}
    assert [step.key for step in await fetch_rows(db, schema.steps)] == ["recent"]
    assert await run_in_transaction(db, get_value, 1, HEALING_KEY) == HealingState(fix_iid=7)
    assert await run_in_transaction(db, list_family_values, [1], WATCH_KEYS) == {
        (1, "alerts"): progress,
        (1, "removed"): WatchProgress(cursor=5),
    }


async def test_cause_of_deleted_job_loses_text_and_still_deduplicates(db):
    cause = Cause("event:1", FlowRunPayload(input="Text", username="user"))
    requests = [JobRequest(1, JobKind.FLOW_RUN, lane, (cause,)) for lane in ("run:1", "run:2")]
    await enqueue_jobs(db, *requests)
    finished_job, _ = await claim_jobs(db)
    await run_in_transaction(db, causes.reject_cause, finished_job, cause.key, Reason.from_text("A reason"))
    await end_job(db, finished_job)

    assert await prune_after_days(db, 366) == {"jobs": 1, "causes": 1}
    expired_row, open_row = await fetch_rows(db, schema.causes)
    assert expired_row.data == {}
    assert expired_row.dropped is None
    assert open_row.data == {"input": "Text", "username": "user"}
    assert open_row.dropped is None
    assert await enqueue_jobs(db, requests[0]) == [None]


async def test_ended_merge_request_loses_text_and_keeps_read_positions(db):
    read_positions = {"last_read_note_id": 9, "user_label_event_ids": [3]}
    verdicts = {"review": {"patch": "p", "passed": True, "summary": "Text"}}
    workflow_state = MergeRequestState(**read_positions, plan="Text", verdicts=verdicts, weakened_tests=["Text"])
    for iid, state in enumerate(("merged", "closed", "opened", "closed"), 1):
        row = merge_requests.MergeRequestRow(1, iid, "Text", state=state, workflow_state=workflow_state)
        await run_in_transaction(db, merge_requests.save_merge_request_row, row, NOW, ())
    await enqueue_jobs(db, build_job_request("!4"))

    assert await prune_after_days(db, 364) == {}
    assert await prune_after_days(db, 366) == {"merge_requests": 2}
    assert await prune_after_days(db, 366) == {}
    rows = [await run_in_transaction(db, merge_requests.get_merge_request_row, 1, iid) for iid in (1, 2, 3, 4)]
    assert [row.title for row in rows] == ["", "", "Text", "Text"]
    assert [row.workflow_state for row in rows] == [MergeRequestState(**read_positions)] * 2 + [workflow_state] * 2
