"""The pages and forms of the web console, opened with the operator token, and the offline report."""

# The console runs in its own thread, so blocking calls in these tests cannot deadlock it.
# ruff: noqa: ASYNC210, ASYNC212

import html
import json
import os
import re
import subprocess
import sys

import httpx
import pytest

from kit_console.web import context
from kit_console.web.oauth import GitLabUnavailableError
from kit_console.web.server import serve_console
from kit_console.web.settings import ConsoleSettings
from kit_core.errors import KitError, TransientError
from kit_core.settings import load_settings
from kit_core.store import projects, steps
from kit_core.store.causes import list_job_causes
from kit_core.store.key_value import delete_value
from kit_core.store.keys import FLOWS_KEY
from kit_core.store.schema import events
from tests.support.job_queue import NOW, create_running_job, end_job, fetch_job_row, fetch_rows, run_in_transaction
from tests.support.web_data import (
    XSS_PAYLOAD,
    add_merge_request,
    add_project,
    add_transcript_entry,
    create_running_developer_job,
    post_form,
)

ENTRY_KINDS = ("prompt", "thinking", "text", "tool_call", "tool_result", "output", "diff", "notice")


@pytest.fixture
async def job(db):
    """Return the running job 1, whose merge request and transcript contain markup in every displayed field."""
    await add_project(db)
    await add_merge_request(db, title=f"Add totals {XSS_PAYLOAD}", waiting=f"`{XSS_PAYLOAD}`", requires_human=True)
    job = await create_running_developer_job(db)
    entry_data = {"command": XSS_PAYLOAD, "path": XSS_PAYLOAD, "arguments": {"a": XSS_PAYLOAD}}
    for kind in ENTRY_KINDS:
        await add_transcript_entry(db, job, f"{kind} {XSS_PAYLOAD} [a](javascript:b) ![c](//d/e)", kind, **entry_data)
    return job


@pytest.fixture
def operator(start_console):
    """Yield an HTTP client with the operator's session."""
    console = start_console()
    with httpx.Client(base_url=console.url, timeout=60) as client:
        client.get(console.operator_url).raise_for_status()
        yield client


def assert_markup_is_escaped(page):
    assert not re.search(r"<script>|<img|href=\"(javascript|//)", page)


def start_kit_process(database_url, *arguments, **options):
    command = [sys.executable, "-m", "kit_console", *arguments]
    environment = os.environ | {"KIT_DATABASE_URL": database_url}
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, **options)


async def add_numbered_entries(db, job):
    """Add more transcript entries than fit on one page: "line 0." to "line 119."."""
    for index in range(120):
        await add_transcript_entry(db, job, f"line {index}.")


@pytest.mark.parametrize("base_path", ["", "/tools/kit"])
async def test_every_link_leads_to_a_page_that_escapes_markup(job, start_console, base_path):
    console = start_console(path=base_path)
    origin = console.url.removesuffix(base_path)
    discovered_links = {f"{base_path}/"}
    pending_urls = [console.operator_url]
    with httpx.Client(timeout=60) as client:
        while pending_urls:
            response = client.get(pending_urls.pop()).raise_for_status()
            assert "default-src 'none'" in response.headers["content-security-policy"]
            assert_markup_is_escaped(response.text)
            links = {html.unescape(link) for link in re.findall(r'(?:href|src)="(/[^"]*)"', response.text)}
            pending_urls += (origin + link for link in links - discovered_links if not re.search("days=(7|90)", link))
            discovered_links |= links
    expected_paths = (
        "jobs/1?stage=lint",
        "projects/1/specs/checkout",
        "projects/1/flows/release",
        "projects/1/merge_requests/1",
    )
    assert {f"{base_path}/{path}" for path in expected_paths} <= discovered_links


async def test_only_the_health_check_is_served_without_the_token(job, start_console):
    url = start_console().url
    assert httpx.get(f"{url}/healthz").status_code == 200
    for path in ("/", "/?token=", "/?token=wrøng", "/jobs/1", "/jobs/1/entries", "/jobs/1/entries/1", "/go?to=1"):
        assert httpx.get(url + path).status_code == 401
    assert httpx.post(f"{url}/steer/cancel").status_code == 401


async def test_console_without_oauth_binds_only_to_loopback(db):
    with pytest.raises(KitError, match="only with sign-in"):
        async with serve_console(db, ConsoleSettings(), lambda: NOW, "0.0.0.0", 0):
            pass


def test_oauth_client_id_requires_the_other_sign_in_settings(monkeypatch):
    monkeypatch.setenv("KIT_OAUTH_CLIENT_ID", "id")
    with pytest.raises(KitError, match="KIT_OAUTH_CLIENT_SECRET and KIT_CONSOLE_URL"):
        load_settings(ConsoleSettings)


@pytest.mark.parametrize(("error_type", "is_shown"), [(TransientError, False), (GitLabUnavailableError, True)])
async def test_error_page_hides_the_cause_of_a_database_outage(operator, monkeypatch, error_type, is_shown):
    async def raise_error(_conn):
        raise error_type("host db.internal refused the connection")

    monkeypatch.setattr(context, "list_project_views", raise_error)
    response = operator.get("/")
    assert response.status_code == 503
    assert ("db.internal" in response.text) is is_shown


async def test_form_requires_the_csrf_token_of_its_session(db, job, operator):
    assert operator.post("/steer/pause?job=1", data={"csrf": "other"}).status_code == 403
    assert operator.post("/steer/pause?job=1").status_code == 403
    assert (await fetch_job_row(db, job.id)).stop is None


async def test_pause_form_applies_once_and_redirects_only_within_the_console(db, job, operator):
    assert post_form(operator, "/steer/pause?job=1", back="//elsewhere.example/").headers["location"] == "/"
    assert (await fetch_job_row(db, job.id)).stop == "pause"
    assert "nothing to pause" in post_form(operator, "/steer/pause?job=1").text


async def test_each_pause_has_its_own_resume_button(db, job, operator):
    def list_resume_actions(path):
        return [html.unescape(url) for url in re.findall(r'action="(/steer/resume[^"]*)"', operator.get(path).text)]

    job_action, lane_action = "/steer/resume?job=1", "/steer/resume?project=1&lane=%211"
    post_form(operator, "/steer/pause")
    assert list_resume_actions("/") == ["/steer/resume"]
    assert list_resume_actions("/projects/1") == []
    assert list_resume_actions("/jobs/1") == []
    assert "Everything is paused" in operator.get("/jobs/1").text
    for query in ("job=1", "project=1&lane=%211", "project=1"):
        post_form(operator, f"/steer/pause?{query}")
    post_form(operator, "/steer/resume")
    assert list_resume_actions("/") == []
    assert list_resume_actions("/projects/1") == ["/steer/resume?project=1"]
    for path in ("/jobs/1", "/projects/1/merge_requests/1"):
        assert list_resume_actions(path) == [lane_action, job_action]


async def test_retry_redirects_to_the_new_job_and_records_the_operator(db, job, operator):
    await end_job(db, job, "failed", reason="no model")
    assert "Retry" in operator.get("/jobs/1").text
    assert post_form(operator, "/steer/retry?job=1").headers["location"] == "/jobs/2"
    assert {event.actor for event in await fetch_rows(db, events)} == {"operator"}


@pytest.mark.parametrize(
    ("flow_input", "expected_error"),
    [('{"tag": 7}', "is not of type"), ("{tag", "is not JSON"), ('{"tag": NaN}', "is not JSON")],
)
async def test_invalid_flow_input_is_shown_again_with_its_error(job, operator, flow_input, expected_error):
    response = post_form(operator, "/projects/1/flows/release", input=flow_input)
    assert response.status_code == 400
    assert expected_error in response.text
    assert flow_input in html.unescape(response.text)


async def test_valid_flow_input_starts_a_job(db, job, operator):
    assert post_form(operator, "/projects/1/flows/release", input='{"tag": "é"}').headers["location"] == "/jobs/2"
    [(_, payload)] = await run_in_transaction(db, list_job_causes, 2)
    assert payload["input"] == {"tag": "é"}


async def test_uncertain_effect_is_resolved_from_the_job_page(db, job, operator):
    await run_in_transaction(db, steps.save_step, job, "build.2/publish", "effect", "uncertain", None, NOW)
    await end_job(db, job, "parked", reason="a user")
    assert "Did this take effect?" in operator.get("/jobs/1").text
    fields = {"key": "build.2/publish", "happened": "yes"}
    assert post_form(operator, "/jobs/1/settle", **fields, output="{}").status_code == 400
    assert post_form(operator, "/jobs/1/settle", **fields, output='{"url": "x"}').status_code == 303
    assert (await fetch_job_row(db, job.id)).state == "waiting"


async def test_config_error_is_shown_on_project_pages(db, job, operator):
    config_error = ".slopkit/flows/develop.yaml:3: stages is missing"
    await run_in_transaction(db, projects.update_project, 1, config_error=config_error)
    for path in ("/", "/projects/1", "/projects/1/flows/develop"):
        assert "develop.yaml:3" in operator.get(path).text


async def test_finished_job_is_readable_after_its_flow_is_removed(db, job, operator):
    await end_job(db, job)
    await run_in_transaction(db, delete_value, 1, FLOWS_KEY)
    assert "E501 too long" in operator.get("/jobs/1?stage=lint").text


async def test_long_transcript_is_paginated(db, job, operator):
    await add_numbered_entries(db, job)
    last_page = operator.get("/jobs/1").text
    assert "line 119." in last_page
    assert "line 0." not in last_page
    previous_page_url = re.search(r'href="([^"]*before=\d+)"', last_page)[1]
    assert "line 0." in operator.get(previous_page_url).text


async def test_long_entry_links_to_its_full_text(db, job, operator):
    await add_transcript_entry(db, job, "x" * 50_000, "tool_result")
    page = operator.get("/jobs/1").text
    assert "Read all 50,000 characters" in page
    response = operator.get(re.search(r'href="([^"]*entries/\d+)"', page)[1])
    assert len(response.text) == 50_000
    assert response.headers["content-type"] == "text/plain; charset=utf-8"


async def test_invalid_urls_return_client_errors(job, operator):
    expected_status_codes = {
        "/jobs/2": 404,
        f"/jobs/{10**30}": 404,
        "/jobs/1?before=x": 400,
        "/jobs/1?stage=%00": 400,
        "/projects/2": 404,
        "/projects/1/specs/%00": 404,
        "/projects/1/flows/none": 404,
        "/insights?days=9999": 400,
        "/insights?by=lane": 400,
        "/go?to=%00!x": 400,
        "/static/none": 404,
        "/go?to=demo/shop!1": 303,
    }
    assert {path: operator.get(path).status_code for path in expected_status_codes} == expected_status_codes


async def test_kit_console_prints_a_working_url_and_exits_cleanly(job, database_url):
    with start_kit_process(database_url, "console", "--port", "0", "--json") as process:
        try:
            console_url = json.loads(process.stdout.readline())["console_url"]
            assert "Add totals" in httpx.get(console_url, timeout=60).text
        finally:
            process.terminate()
    assert process.returncode == 0


async def test_kit_report_writes_a_spec_with_full_transcripts(db, job, database_url, tmp_path):
    await add_numbered_entries(db, job)
    await add_transcript_entry(db, await create_running_job(db, "!1x"), "another lane")
    await add_transcript_entry(db, await create_running_developer_job(db, "!2"), "x" * 50_000, "tool_result")
    stdout, _ = start_kit_process(database_url, "report", "checkout", "--json", cwd=tmp_path).communicate()
    report = (tmp_path / json.loads(stdout)["path"]).read_text()
    assert_markup_is_escaped(report)
    for expected_text in ("line 0.", "line 119.", "x" * 50_000, "E501 too long", "Totals add up", "$0.50", "Coupons"):
        assert expected_text in report
    assert "another lane" not in report
    assert not re.search(r'src="|href="/|<form|<script', report)


async def test_failed_kit_report_keeps_the_existing_file(job, database_url, tmp_path):
    report_path = tmp_path / "report.html"
    report_path.write_text("previous report")
    process = start_kit_process(database_url, "report", "demo/shop!77", "-o", report_path, stderr=subprocess.PIPE)
    _, stderr = process.communicate()
    assert "Nothing is recorded about demo/shop!77" in stderr
    assert process.returncode == 2
    assert report_path.read_text() == "previous report"
