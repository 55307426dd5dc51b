"""The read models in `kit_core.views`."""

import json

import pytest

from kit_core import views
from kit_core.domain.references import IssuableReference
from kit_core.errors import KitError
from kit_core.operations.job_control import apply_user_action
from kit_core.store import projects, spend, steps
from kit_core.views.errors import JobNotFoundError, ProjectNotConnectedError
from kit_core.views.explanations import explain_reference
from kit_core.views.insights import query_insights, summarize_insights
from kit_core.views.references import InvalidReferenceError
from kit_worker.flows.models import StepResult
from tests.support.job_queue import (
    NOW,
    build_job_request,
    create_running_job,
    end_job,
    enqueue_jobs,
    run_in_transaction,
)
from tests.support.web_data import add_merge_request, add_project, add_transcript_entry, create_running_developer_job


@pytest.fixture(autouse=True)
async def project_with_merge_request(db):
    await add_project(db)
    await add_merge_request(db)


async def load_view(db, get_view, *arguments, **options):
    """Return the result of `get_view`, after asserting that it holds only JSON values."""
    view = await run_in_transaction(db, get_view, *arguments, **options)
    assert json.loads(json.dumps(view)) == view
    return view


def list_ids(job_views):
    return [job["id"] for job in job_views]


async def list_attention_kinds(db):
    return [item["kind"] for item in await load_view(db, views.list_attention_items)]


async def test_job_view_has_its_stages_causes_and_cost(db):
    job = await create_running_developer_job(db)
    view = await load_view(db, views.get_job_view, job.id, NOW)
    stages = [(stage["name"], stage["state"], len(stage["runs"])) for stage in view["graph"]["stages"]]
    assert stages == [("build", "running", 2), ("lint", "failed", 1), ("kit-test", "pending", 0)]
    assert view["title"] == "Add totals"
    assert view["project"] == "demo/shop"
    assert view["cost"]["text"] == "$0.25 and 1,000 tokens"
    assert len(view["causes"]) == 1


async def test_cost_is_unpriced_if_a_request_has_no_price(db):
    job = await create_running_developer_job(db)
    token_counts = {"input_tokens": 1, "cached_tokens": 0, "output_tokens": 1}
    await run_in_transaction(db, spend.record_spend, job, NOW, role="developer", model="x", usd=None, **token_counts)
    view = await load_view(db, views.get_job_view, job.id, NOW)
    assert view["cost"]["unpriced"] is True


async def test_step_view_has_a_key_for_every_field_of_a_stage_result(db):
    job = await create_running_job(db)
    result = StepResult().model_dump(mode="json")
    await run_in_transaction(db, steps.save_step, job, "build.1", "stage", "done", result, NOW)
    [step] = (await load_view(db, views.get_job_view, job.id, NOW))["steps"]
    assert len(step["result"]) == len(result)
    assert len(step["result"]["report"]) == len(StepResult().report.model_dump())


async def test_open_jobs_are_grouped_and_have_wait_reasons(db):
    running_job = await create_running_developer_job(db)
    waiting_id, housekeeping_id = await enqueue_jobs(
        db, build_job_request("!1", "reviewer"), build_job_request("!1", "", flow="reconcile")
    )
    installation = await load_view(db, views.get_installation_view, NOW)
    project = await load_view(db, views.get_project_view, 1, NOW)
    for view in (installation, project):
        assert list_ids(view["running"]) == [running_job.id]
        assert list_ids(view["waiting"]) == [waiting_id]
        assert list_ids(view["housekeeping"]) == [housekeeping_id]
        assert f"job {running_job.id}" in view["waiting"][0]["waits_for"]
    issuable = await load_view(db, views.get_issuable_view, 1, IssuableReference("!", 1), NOW)
    assert list_ids(issuable["jobs"]) == [waiting_id, running_job.id]


async def test_issuable_view_has_evidence(db):
    view = await load_view(db, views.get_issuable_view, 1, IssuableReference("!", 1), NOW)
    assert view["evidence"]["proofs"][0]["proves"] is True


async def test_installation_view_excludes_other_projects(db):
    await create_running_developer_job(db)
    await enqueue_jobs(db, build_job_request("!1", "reviewer"))
    view = await load_view(db, views.get_installation_view, NOW, [2])
    assert view["running"] == []
    assert view["waiting"] == []
    assert view["projects"] == []
    assert view["today"]["usd"] == 0


@pytest.mark.parametrize(
    ("options", "expected_texts", "has_more"),
    [
        ({}, ["3", "4"], True),
        ({"after": 0}, ["0", "1"], True),
        ({"after": 4}, ["4"], False),
        ({"before": 3}, ["0", "1"], False),
        ({"stage": "lint"}, ["1"], False),
    ],
)
async def test_transcript_is_paginated_from_either_end(db, options, expected_texts, has_more):
    job = await create_running_developer_job(db)
    for index in range(5):
        await add_transcript_entry(db, job, str(index), step="lint.1" if index == 1 else "build.1")
    page = await load_view(db, views.get_transcript_page, job.id, limit=2, **options)
    assert [entry["text"] for entry in page["entries"]] == expected_texts
    assert page["more"] is has_more


async def test_work_item_tree_has_blockers_progress_and_cost(db):
    await create_running_developer_job(db)
    view = await load_view(db, views.get_work_item_tree_view, 1, "checkout")
    totals, _, coupons = view["tree"]["children"][0]["children"]
    assert view["tree"]["tasks"] == 3
    assert view["tree"]["tasks_done"] == 1
    assert view["cost"]["usd"] == 0.25
    assert totals["status"] == "developing"
    assert {blocker["id"]: blocker["done"] for blocker in coupons["blockers"]} == {"totals": False, "prices": True}


async def test_failed_job_needs_attention_until_it_is_retried(db):
    await add_merge_request(db, 2, status="approved", waiting="a user to merge", requires_human=True)
    await run_in_transaction(db, projects.update_project, 1, config_error="flows/x.yaml:3: no stages")
    failed_job = await create_running_job(db, "docs", "documenter")
    await end_job(db, failed_job, "failed", reason="no model")
    assert await list_attention_kinds(db) == ["config", "merge_request", "failed"]
    await run_in_transaction(db, apply_user_action, "retry", "maintainer", NOW, job_id=failed_job.id)
    assert await list_attention_kinds(db) == ["config", "merge_request"]


async def test_uncertain_effect_needs_attention(db):
    job = await create_running_job(db)
    await run_in_transaction(db, steps.save_step, job, "build.1/publish:abc", "effect", "uncertain", None, NOW)
    await end_job(db, job, "parked", reason="a user")
    assert await list_attention_kinds(db) == ["uncertain"]


async def test_board_groups_merge_requests_by_status(db):
    await add_merge_request(db, 2, status="approved")
    board = await load_view(db, views.get_board_view)
    assert [merge_request["iid"] for merge_request in board["approved"]["rows"]] == [2]


@pytest.mark.parametrize(
    ("grouping", "expected_name"), [("project", "demo/shop"), ("role", "developer"), ("model", "anthropic/claude")]
)
async def test_insights_cover_only_the_selected_projects(db, grouping, expected_name):
    await add_project(db, 2, "other/secret")
    for project_id, iid, state, cycle_count in ((1, 1, "merged", 2), (1, 2, "closed", 4), (2, 1, "merged", 1)):
        await add_merge_request(db, iid, project_id, state=state, cycles=cycle_count)
        await create_running_developer_job(db, f"!{iid}", project_id)
    data = await run_in_transaction(db, query_insights, NOW, 7, grouping)
    [group] = summarize_insights(data, {1})["groups"]
    assert group["name"] == expected_name
    assert group["merge_rate"] == 0.5
    assert group["cycles"] == 3
    assert group["daily"]["usd"] == [0] * 6 + [0.5]


async def test_every_form_of_reference_is_resolved(db):
    job = await create_running_developer_job(db)
    expected_references = {
        "": "everything",
        str(job.id): f"job {job.id}",
        f"https://kit.example/jobs/{job.id}?stage=build": f"job {job.id}",
        " Demo/Shop ": "demo/shop",
        "shop": "demo/shop",
        "demo/shop!12": "demo/shop!12",
        "#12": "demo/shop#12",
        "checkout": "demo/shop:checkout",
        "https://git.example/gitlab/demo/shop/-/merge_requests/12/diffs#note_3": "demo/shop!12",
        "https://git.example/demo/shop/-/issues/4": "demo/shop#4",
        "https://git.example/demo/shop/-/jobs/999": "demo/shop",
        "https://git.example/demo/shop.git": "demo/shop",
        "http://localhost:8081/projects/1/merge_requests/3": "demo/shop!3",
        "http://localhost:8081/projects/1/specs/cart": "demo/shop:cart",
    }
    references = {
        text: str(await run_in_transaction(db, views.resolve_reference, text)) for text in expected_references
    }
    assert references == expected_references


@pytest.mark.parametrize(
    ("text", "error_type"),
    [
        ("a/b!1", ProjectNotConnectedError),
        ("https://git.example/a/b", ProjectNotConnectedError),
        ("999", JobNotFoundError),
        ("demo/shop!x", InvalidReferenceError),
    ],
)
async def test_unresolvable_reference_raises_a_specific_error(db, text, error_type):
    with pytest.raises(error_type):
        await run_in_transaction(db, views.resolve_reference, text)


async def test_ambiguous_reference_names_the_candidate_projects(db):
    await add_project(db, 2, "other/shop")
    with pytest.raises(KitError, match="demo/shop or other/shop"):
        await run_in_transaction(db, views.resolve_reference, "!1")


async def test_job_of_a_hidden_project_is_not_found(db):
    job = await create_running_job(db)
    with pytest.raises(JobNotFoundError):
        await run_in_transaction(db, views.resolve_reference, str(job.id), visible_project_ids=[2])


async def test_explanation_of_an_unconnected_project_suggests_kit_connect(db):
    explanation = await load_view(db, explain_reference, "a/b!1", NOW)
    assert "`kit connect`" in explanation["answer"][-1]
