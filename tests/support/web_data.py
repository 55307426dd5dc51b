"""Populates the database through the store, as a worker would, for tests of views and of the web console."""

import re

from kit_core.domain.config import Config
from kit_core.domain.merge_request_state import CheckResult, MergeRequestState, Proof, Verdict
from kit_core.store import merge_requests, projects, queue, spend, steps, transcript
from kit_core.store.key_value import put_value
from kit_core.store.keys import FLOWS_KEY, WORK_ITEMS_KEY
from kit_core.store.merge_requests import MergeRequestRow
from tests.support.job_queue import NOW, create_running_job

XSS_PAYLOAD = "<script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">"
DEVELOP_FLOW = {
    "stages": [
        {"name": "build", "action": "agent"},
        {"name": "lint", "action": {"exec": ["ruff", "check"]}, "fail_action": {"return_to": "build"}},
    ]
}
RELEASE_FLOW = {
    "description": "Publish a release",
    "input": {"type": "object", "required": ["tag"], "properties": {"tag": {"type": "string"}}},
    "stages": [{"name": "publish", "action": {"tool": "publish"}}],
}
PROJECT_CONFIG = {
    "tools": {
        "publish": {
            "description": "Publishes",
            "command": ["./publish"],
            "writes": True,
            "output": {"type": "object", "required": ["url"]},
        }
    },
    "schedules": [{"id": "weekly", "cron": "0 6 * * 1", "title": "Update dependencies", "prompt": "Update them."}],
    "watches": [{"id": "alerts", "command": ["./alerts"], "flow": "release"}],
}


def build_work_item(work_item_id, kind, parent_id=None, merge_request_iid=None, *, blocked_by=(), is_done=False):
    """Return a work item in the form that the sync job stores."""
    return {
        "id": work_item_id,
        "kind": kind,
        "title": work_item_id.capitalize(),
        "path": f".slopkit/{work_item_id}.md",
        "parent": parent_id,
        "blocked_by": list(blocked_by),
        "state": "merged" if is_done else "open",
        "done": is_done,
        "issue": None,
        "confidential": False,
        "merge_request": merge_request_iid,
    }


WORK_ITEMS = [
    build_work_item("checkout", "spec", is_done=True),
    build_work_item("cart", "epic", "checkout", is_done=True),
    build_work_item("totals", "task", "cart", 1),
    build_work_item("prices", "task", "cart", is_done=True),
    build_work_item("coupons", "task", "cart", 2, blocked_by=["totals", "prices"]),
]


async def add_project(db, project_id=1, path="demo/shop"):
    """Add a project that has `PROJECT_CONFIG`, `WORK_ITEMS`, and the flows `develop` and `release`."""
    config = Config.model_validate(PROJECT_CONFIG)
    async with db.begin() as conn:
        await projects.insert_webhook_project(conn, project_id, path, NOW)
        await projects.update_project(conn, project_id, web_url=f"https://gitlab.example/{path}", config=config)
        await put_value(conn, project_id, FLOWS_KEY, {"develop": DEVELOP_FLOW, "release": RELEASE_FLOW})
        await put_value(conn, project_id, WORK_ITEMS_KEY, WORK_ITEMS)


async def add_merge_request(db, iid=1, project_id=1, status="developing", title="Add totals", **columns):
    """Add a task's merge request with a passed check, a proof and a review verdict."""
    state = MergeRequestState(
        head="a" * 40,
        patch_id="p",
        plan="Sum the lines.",
        check=CheckResult(sha="a" * 40, command="pytest", passed=True),
        proofs=[Proof(criterion="Totals add up", test="test_totals", before="failed", after="passed")],
        verdicts={"review": Verdict(patch="p", passed=True, summary="Reads well")},
    )
    row = MergeRequestRow(project_id, iid, title, kind="task", status=status, workflow_state=state, **columns)
    async with db.begin() as conn:
        await merge_requests.save_merge_request_row(conn, row, NOW, ())


async def add_transcript_entry(db, job, text, kind="text", step="build.1", **data):
    async with db.begin() as conn:
        await transcript.add_transcript_entry(conn, job, step, kind, text, data, NOW)


async def create_running_developer_job(db, lane="!1", project_id=1):
    """Create a job that is running `build` for the second time, after `lint` failed, and has spent $0.25."""
    job = await create_running_job(db, lane, flow="develop", project=project_id)
    async with db.begin() as conn:
        await queue.save_flow_definition(conn, job, DEVELOP_FLOW)
        await steps.save_step(conn, job, "build.1", "stage", "done", {"stage": "build"}, NOW)
        await steps.save_step(conn, job, "lint.1", "stage", "done", {"passed": False, "failure": "E501 too long"}, NOW)
        await steps.save_step(conn, job, "build.2", "stage", "started", None, NOW)
        token_counts = {"input_tokens": 900, "cached_tokens": 0, "output_tokens": 100}
        await spend.record_spend(conn, job, NOW, role="developer", model="anthropic/claude", usd=0.25, **token_counts)
    return job


def post_form(client, path, **fields):
    """Post `fields` to `path`, with the CSRF token from the console's home page."""
    csrf_token = re.search(r'name="csrf" value="([^"]+)"', client.get("/").text)[1]
    return client.post(path, data={"csrf": csrf_token, **fields})
