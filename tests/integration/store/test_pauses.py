"""Pauses of different scopes are independent."""

from itertools import permutations

import pytest

from kit_core.domain.jobs import JobKind
from kit_core.operations.job_control import apply_user_action
from kit_core.store import projects
from tests.support.job_queue import (
    NOW,
    build_job_request,
    claim_job_ids,
    claim_jobs,
    connect_projects,
    create_running_job,
    end_job,
    enqueue_jobs,
    fetch_job_row,
    fetch_rows,
    pause_jobs,
    run_in_transaction,
)

SCOPE_ARGUMENTS = frozendict(
    installation={}, project={"project_id": 1}, lane={"project_id": 1, "lane": "!1"}, job={"job_id": 1}
)


@pytest.fixture
async def project(db):
    await connect_projects(db, [1])


async def apply_action(db, action, scope):
    return await run_in_transaction(db, apply_user_action, action, f"{scope}-user", NOW, **SCOPE_ARGUMENTS[scope])


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize(("resumed_scope", "other_scope"), list(permutations(SCOPE_ARGUMENTS, 2)))
async def test_job_with_two_pauses_starts_after_both_are_lifted(db, project, resumed_scope, other_scope, is_running):
    [job_id] = await enqueue_jobs(db, build_job_request())
    running_jobs = await claim_jobs(db) if is_running else []
    for scope in sorted((resumed_scope, other_scope)):
        await apply_action(db, "pause", scope)
    for _ in range(2):
        await apply_action(db, "resume", resumed_scope)
    for job in running_jobs:
        await end_job(db, job, "waiting")
    row = await fetch_job_row(db, job_id)
    assert row.state == "paused"
    assert row.reason == f"Paused by {other_scope}-user"
    assert job_id not in await claim_job_ids(db)
    await apply_action(db, "resume", other_scope)
    assert job_id in await claim_job_ids(db)


async def test_installation_pause_applies_to_project_connected_later(db):
    await apply_action(db, "pause", "installation")
    await run_in_transaction(db, projects.insert_webhook_project, 1, "group/project", NOW)
    job_ids = await enqueue_jobs(db, build_job_request(), build_job_request(project=2))
    await apply_action(db, "resume", "project")
    assert await claim_jobs(db) == []
    assert (await run_in_transaction(db, projects.get_project_row, 1)).pause_scopes == ("installation",)
    await apply_action(db, "resume", "installation")
    assert await claim_job_ids(db) == job_ids


async def test_successor_inherits_all_pause_scopes(db, project):
    job = await create_running_job(db)
    for scope in ("installation", "lane"):
        await pause_jobs(db, **SCOPE_ARGUMENTS[scope])
    await end_job(db, job, successor_jobs=[build_job_request(role="reviewer")])
    completed, successor = await fetch_rows(db)
    assert completed.pauses == {}
    assert set(successor.pauses) == {"installation", "lane"}


async def test_installation_cancel_keeps_merge_request_pause(db, project):
    await apply_action(db, "pause", "lane")
    await apply_action(db, "cancel", "installation")
    [job_id] = await enqueue_jobs(db, build_job_request())
    assert job_id not in await claim_job_ids(db)


@pytest.mark.parametrize(("kind", "lane"), [(JobKind.WATCH, "watch:alerts"), (JobKind.MERGE, "train")])
async def test_resume_wakes_system_job_that_parked_for_pause(db, project, kind, lane):
    await apply_action(db, "pause", "installation")
    job = await create_running_job(db, lane, "", kind=kind, flow=kind.value)
    await end_job(db, job, "parked", reason="the project to be resumed")
    await apply_action(db, "resume", "installation")
    assert await claim_job_ids(db) == [job.id]
