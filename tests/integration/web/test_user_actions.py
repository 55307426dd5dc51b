"""The operations behind the console's forms."""

import pytest

from kit_core.domain.jobs import JobKind
from kit_core.errors import KitError
from kit_core.operations.flow_runs import resolve_uncertain_effect, start_flow_run
from kit_core.operations.grants import grant_budget
from kit_core.operations.job_control import apply_user_action
from kit_core.settings import BudgetSettings
from kit_core.store import steps
from kit_core.store.causes import list_job_causes
from kit_core.store.schema import events
from kit_core.views import get_job_view
from tests.support.job_queue import (
    NOW,
    build_job_request,
    claim_jobs,
    create_running_job,
    end_job,
    enqueue_jobs,
    fetch_job_row,
    fetch_rows,
    run_in_transaction,
)
from tests.support.web_data import add_merge_request, add_project

ACTOR = "maintainer"


@pytest.fixture(autouse=True)
async def project_with_merge_request(db):
    await add_project(db)
    await add_merge_request(db)


async def test_job_actions_record_their_actor_and_enqueue_a_reconciliation(db):
    async def apply_action(action, **scope):
        return await run_in_transaction(db, apply_user_action, action, ACTOR, NOW, **scope)

    [job_id] = await enqueue_jobs(db, build_job_request("!1"))
    await apply_action("pause", job_id=job_id)
    await apply_action("cancel", project_id=1, lane="!1")
    [retry_job_id] = await apply_action("retry", project_id=1, lane="!1")
    assert await apply_action("resume", job_id=job_id) == []
    assert (await fetch_job_row(db, retry_job_id)).role == "developer"
    assert (JobKind.RECONCILE, "waiting") in [(job.kind, job.state) for job in await fetch_rows(db)]
    event_rows = await fetch_rows(db, events)
    assert [event.outcome for event in event_rows] == ["applied", "applied", "applied", "ignored"]
    assert {(event.source, event.actor, event.lane) for event in event_rows} == {("person", ACTOR, "!1")}


async def test_grant_wakes_the_parked_job(db):
    job = await create_running_job(db)
    await end_job(db, job, "parked", reason="more budget")
    assert "$5.00" in await run_in_transaction(db, grant_budget, ACTOR, NOW, 1, "!1", BudgetSettings(), "$5")
    assert (await fetch_job_row(db, job.id)).state == "waiting"


@pytest.mark.parametrize(
    ("has_happened", "expected_state", "expected_result"), [(True, "done", {"url": "x"}), (False, "again", None)]
)
async def test_uncertain_effect_is_resolved_once(db, has_happened, expected_state, expected_result):
    async def resolve_effect(**options):
        await run_in_transaction(db, resolve_uncertain_effect, ACTOR, NOW, job.id, **options)

    job = await create_running_job(db)
    await run_in_transaction(db, steps.save_step, job, "build.1/publish:abc", "effect", "uncertain", None, NOW)
    await end_job(db, job, "parked", reason="a user")
    with pytest.raises(KitError, match="'url' is a required"):
        await resolve_effect(has_happened=True, output={})
    await resolve_effect(has_happened=has_happened, output={"url": "x"})
    [step] = (await run_in_transaction(db, steps.list_job_steps, job.id)).values()
    assert step.state == expected_state
    assert step.result == expected_result
    assert [claimed_job.id for claimed_job in await claim_jobs(db)] == [job.id]
    with pytest.raises(KitError, match="no uncertain effect"):
        await resolve_effect(has_happened=False)


async def test_flow_run_requires_valid_input(db):
    with pytest.raises(KitError, match="'tag' is a required"):
        await run_in_transaction(db, start_flow_run, ACTOR, NOW, 1, "release")


async def test_flow_run_without_an_agent_has_no_role_and_is_not_housekeeping(db):
    job_id = await run_in_transaction(db, start_flow_run, ACTOR, NOW, 1, "release", {"tag": "v1"})
    [(_, payload)] = await run_in_transaction(db, list_job_causes, job_id)
    assert payload == {"input": {"tag": "v1"}, "username": ACTOR}
    view = await run_in_transaction(db, get_job_view, job_id, NOW)
    assert view["role"] == ""
    assert view["housekeeping"] is False
    assert view["graph"]["stages"][0]["state"] == "pending"


async def test_flow_run_with_an_agent_has_the_developer_role(db):
    job_id = await run_in_transaction(db, start_flow_run, ACTOR, NOW, 1, "develop")
    assert (await fetch_job_row(db, job_id)).role == "developer"
