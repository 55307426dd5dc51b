"""Read and control permissions in the web console with GitLab sign-in."""

# The console runs in its own thread, so blocking calls in these tests cannot deadlock it.
# ruff: noqa: ASYNC210

import re
from contextlib import ExitStack

import httpx
import pytest

from kit_console.web import oauth, pages
from kit_core.store.schema import events
from kit_simulator.gitlab import GitLab
from tests.support.job_queue import fetch_job_row, fetch_rows
from tests.support.web_data import (
    add_merge_request,
    add_project,
    add_transcript_entry,
    create_running_developer_job,
    post_form,
)

ACCESS_LEVELS = {"developer": 30, "reporter": 20, "guest": 10}
PRIVATE_TEXTS = ["the private words", "Add totals", "demo/shop", "anthropic/claude", "Checkout", "$0.25"]


@pytest.fixture
def gitlab(tmp_path):
    with GitLab(tmp_path / "gitlab") as gitlab:
        yield gitlab


@pytest.fixture
def users(gitlab):
    return {username: gitlab.add_user(username) for username in (*ACCESS_LEVELS, "non-member")}


@pytest.fixture(autouse=True)
async def project(db, gitlab, users):
    """Return the connected project, which has the merge request !1 and the running job 1."""
    members = {users[username]: level for username, level in ACCESS_LEVELS.items()}
    project = gitlab.add_project("demo/shop", members=members)
    await add_project(db, project.id)
    await add_merge_request(db, project_id=project.id, waiting="a user", requires_human=True)
    await add_transcript_entry(db, await create_running_developer_job(db, project_id=project.id), "the private words")
    return project


@pytest.fixture
async def other_project(db, gitlab, users):
    """Return a second connected project, whose only member is the user `non-member`."""
    other_project = gitlab.add_project("demo/other", members={users["non-member"]: 40})
    await add_project(db, other_project.id, "demo/other")
    return other_project


@pytest.fixture
def sign_in(gitlab, start_console):
    """Return a function that signs `username` in, starting at `path`, and returns an HTTP client with the session."""
    console_url = start_console(gitlab).url
    with ExitStack() as stack:

        def sign_in(username, path="/"):
            client = stack.enter_context(httpx.Client(base_url=console_url, timeout=60))
            authorization_url = client.get(path).headers["location"]
            client.callback_url = httpx.post(authorization_url, data={"username": username}).headers["location"]
            assert client.get(client.callback_url).headers["location"] == path
            return client

        yield sign_in


def fetch_all_pages(client, project_id):
    """Request every page route, without and with query parameters, and return the responses."""
    parameters = {"project_id": project_id, "job_id": 1, "entry_id": 1, "iid": 1, "issuable_type": "merge_requests"}
    responses = []
    for route in pages.router.routes:
        path = route.path.format(**parameters, name="checkout" if "specs" in route.path else "develop")
        for query in ("", f"?project={project_id}&to=1&stage=build&by=model"):
            responses.append(client.get(path + query, follow_redirects=True))
    return responses


def list_private_texts(responses):
    return [text for text in PRIVATE_TEXTS if any(text in response.text for response in responses)]


async def test_reporter_reads_every_page(project, sign_in):
    responses = fetch_all_pages(sign_in("reporter", "/jobs/1?stage=build"), project.id)
    assert {response.status_code for response in responses} == {200}
    assert list_private_texts(responses) == PRIVATE_TEXTS


@pytest.mark.parametrize("username", ["guest", "non-member"])
async def test_user_below_reporter_reads_and_controls_nothing(db, project, sign_in, username):
    client = sign_in(username)
    assert list_private_texts(fetch_all_pages(client, project.id)) == []
    assert client.get("/jobs/1").text == client.get("/jobs/2").text
    assert post_form(client, "/steer/cancel?job=1").status_code == 404
    assert (await fetch_job_row(db, 1)).stop is None


async def test_access_to_one_project_grants_none_to_another(db, other_project, sign_in):
    own_job = await create_running_developer_job(db, project_id=other_project.id)
    client = sign_in("non-member")
    assert client.get(f"/jobs/{own_job.id}").status_code == 200
    assert client.get(f"/jobs/{own_job.id}/entries/1").status_code == 404
    assert post_form(client, f"/steer/cancel?job=1&project={other_project.id}").status_code == 404


async def test_reporter_cannot_submit_forms(db, project, sign_in):
    reporter = sign_in("reporter")
    assert "/steer/" not in reporter.get("/jobs/1").text
    form_paths = (
        "/steer/pause?job=1",
        f"/steer/pause?project={project.id}",
        "/jobs/1/settle",
        f"/projects/{project.id}/flows/develop",
    )
    assert {path: post_form(reporter, path).status_code for path in form_paths} == dict.fromkeys(form_paths, 403)
    assert await fetch_rows(db, events) == []


async def test_developer_controls_jobs_but_not_the_installation(db, sign_in):
    developer = sign_in("developer")
    assert post_form(developer, "/steer/pause").status_code == 403
    assert post_form(developer, "/steer/pause?job=1").status_code == 303
    assert [(event.source, event.actor) for event in await fetch_rows(db, events)] == [("person", "developer")]


async def test_form_submission_rereads_revoked_permissions(project, users, sign_in):
    developer = sign_in("developer")
    assert developer.get("/jobs/1").status_code == 200
    del project.members[users["developer"]]
    assert post_form(developer, "/steer/pause?job=1").status_code == 404
    assert developer.get("/jobs/1").status_code == 404


async def test_memberships_are_read_across_pages(other_project, users, sign_in, monkeypatch):
    monkeypatch.setattr(oauth, "PROJECT_PAGE_SIZE", 1)
    other_project.members[users["reporter"]] = ACCESS_LEVELS["reporter"]
    project_links = set(re.findall(r'href="/projects/\d+"', sign_in("reporter").get("/").text))
    assert len(project_links) == 2


async def test_callback_is_rejected_in_another_browser(sign_in):
    assert httpx.get(sign_in("developer").callback_url).status_code == 403


async def test_sign_out_ends_the_session(sign_in):
    client = sign_in("developer")
    assert client.get("/?token=x").status_code == 200
    assert "signed out" in post_form(client, "/auth/sign-out").text
    assert "/oauth/authorize" in client.get("/jobs/1").headers["location"]
    assert client.get("/jobs/1/entries", headers={"sec-fetch-mode": "cors"}).status_code == 401
