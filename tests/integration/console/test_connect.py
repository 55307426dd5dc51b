"""`kit connect` creates a project's labels, webhook and database row, and checks its CI variables."""

import base64
import os
import subprocess
import sys

import pytest
from fastapi import FastAPI, Request, Response

from kit_console.project_setup.connection import (
    LABEL_DEFINITIONS,
    ConnectSettings,
    MaintainerRequiredError,
    connect_gitlab_project,
)
from kit_core.errors import KitError
from kit_core.store import projects
from kit_simulator.serving import serve_in_thread
from tests.support.hosted_project import list_write_requests

WEBHOOK_SECRET = "a-secret-for-the-hook"
SIGNING_TOKEN = "whsec_" + base64.b64encode(bytes(32)).decode()
DELIVERY_SUCCESS_TEXT = "GitLab reached the acceptor"


@pytest.fixture(scope="module")
def acceptor_url():
    """The URL of a mock acceptor that requires `WEBHOOK_SECRET` or any signature."""
    app = FastAPI()

    @app.post("/{prefix:path}webhook")
    async def receive_webhook(request: Request):
        has_secret = request.headers.get("x-gitlab-token") == WEBHOOK_SECRET
        return Response(status_code=200 if has_secret or "webhook-signature" in request.headers else 401)

    with serve_in_thread(app, "127.0.0.1", 0) as url:
        yield url


@pytest.fixture
def project_with_variables(hosted_project):
    """`hosted_project` with the unprotected variable DEPLOY_KEY in two scopes, and one protected variable."""
    hosted_project.send_request("POST", "/variables", key="DEPLOY_KEY", value="the-deploy-key")
    hosted_project.send_request(
        "POST", "/variables", key="DEPLOY_KEY", value="the-staging-key", environment_scope="staging"
    )
    hosted_project.send_request("POST", "/variables", key="SAFE", value="x", protected=True)
    return hosted_project


async def connect_project(
    hosted_project, public_url=None, *, user=None, secret=WEBHOOK_SECRET, signing_token=None, **options
):
    """Connect `hosted_project` as `user`, by default its Maintainer, and return the printed output."""
    output_lines = []
    settings = ConnectSettings(public_url=public_url, webhook_secret=secret, webhook_signing_token=signing_token)
    gitlab = hosted_project.create_gitlab_client((user or hosted_project.maintainer).token)
    await connect_gitlab_project(
        gitlab, hosted_project.project.path, settings, print_line=output_lines.append, **options
    )
    return "\n".join(output_lines)


async def fetch_project_row(db, hosted_project):
    async with db.begin() as conn:
        return await projects.get_project_row(conn, hosted_project.project.id)


def run_connect_command(hosted_project, *arguments, **variables):
    command = [sys.executable, "-m", "kit_console", "connect", hosted_project.project.path, *arguments]
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)


async def test_second_run_updates_hook_and_keeps_labels_and_row(hosted_project, acceptor_url, db):
    assert DELIVERY_SUCCESS_TEXT in await connect_project(hosted_project, acceptor_url, db=db)
    first_row = await fetch_project_row(db, hosted_project)
    assert not first_row.kinds_only

    rotating_secrets = f"{WEBHOOK_SECRET},the-old-secret"
    output = await connect_project(hosted_project, f"{acceptor_url}/moved/", secret=rotating_secrets, db=db)
    assert "Labels: 0 created" in output
    assert DELIVERY_SUCCESS_TEXT in output
    [hook] = hosted_project.send_request("GET", "/hooks")
    assert hook["url"] == f"{acceptor_url}/moved/webhook"
    assert all(hook[f"{name}_events"] for name in ("push", "merge_requests", "note", "issues", "pipeline", "job"))
    assert hosted_project.project.labels.keys() == {*LABEL_DEFINITIONS, "kit-installation"}
    assert await fetch_project_row(db, hosted_project) == first_row


async def test_project_with_existing_status_labels_requires_kind_label(hosted_project, db):
    hosted_project.send_request("POST", "/labels", name="status::review", color="#000000")
    assert "has its own status::review" in await connect_project(hosted_project, db=db)
    assert (await fetch_project_row(db, hosted_project)).kinds_only
    assert hosted_project.project.labels["status::review"].color == "#000000"


async def test_signing_token_without_secret_requires_gitlab_19(hosted_project, acceptor_url):
    hosted_project.server.settings.version = "18.11.0"
    with pytest.raises(KitError, match=r"only from 19\.0"):
        await connect_project(hosted_project, acceptor_url, secret=None, signing_token=SIGNING_TOKEN)
    hosted_project.server.settings.version = "19.1.0"
    output = await connect_project(hosted_project, acceptor_url, secret=None, signing_token=SIGNING_TOKEN)
    assert DELIVERY_SUCCESS_TEXT in output


async def test_wrong_secret_and_rejected_url_are_explained(hosted_project, acceptor_url):
    with pytest.raises(KitError, match=r"hook is saved, but a test delivery.*same webhook secret"):
        await connect_project(hosted_project, acceptor_url, secret="another-secret")
    hosted_project.server.settings.allow_local_webhooks = False
    with pytest.raises(KitError, match="Outbound requests"):
        await connect_project(hosted_project, f"{acceptor_url}/other")


async def test_unprotected_variables_fail_before_any_write(project_with_variables):
    with (
        project_with_variables.record_requests() as requests,
        pytest.raises(KitError, match=r"variables: DEPLOY_KEY\. Protect them"),
    ):
        await connect_project(project_with_variables)
    assert list_write_requests(requests) == []


async def test_accept_policy_lists_unprotected_variables(project_with_variables):
    assert "can read: DEPLOY_KEY" in await connect_project(project_with_variables, variable_policy="accept")


async def test_protect_policy_protects_every_scope_and_keeps_values(project_with_variables):
    await connect_project(project_with_variables, variable_policy="protect")
    variables = project_with_variables.send_request("GET", "/variables")
    assert all(variable["protected"] for variable in variables)
    assert sorted(variable["value"] for variable in variables) == ["the-deploy-key", "the-staging-key", "x"]


async def test_protect_policy_fails_for_group_variable(hosted_project):
    group = hosted_project.server.add_group("group", {hosted_project.maintainer: 50})
    hosted_project.server.api(hosted_project.maintainer).post(
        f"/groups/{group.id}/variables", json={"key": "SHARED", "value": "x"}
    )
    with pytest.raises(KitError, match=r"protect SHARED \(group group\) in the group"):
        await connect_project(hosted_project, variable_policy="protect")


async def test_developer_token_changes_nothing(hosted_project, acceptor_url):
    with (
        hosted_project.record_requests() as requests,
        pytest.raises(MaintainerRequiredError, match="@agency is not a Maintainer"),
    ):
        await connect_project(hosted_project, acceptor_url, user=hosted_project.bot)
    assert list_write_requests(requests) == []


def test_command_names_missing_token(hosted_project):
    result = run_connect_command(hosted_project, KIT_GITLAB_URL=hosted_project.server.url)
    assert result.returncode == 2
    assert result.stderr == "kit: KIT_GITLAB_TOKEN is not set\n"


def test_command_creates_no_hook_without_public_url(hosted_project, tmp_path):
    variables = hosted_project.build_environment(hosted_project.bot, tmp_path)
    result = run_connect_command(hosted_project, "--token", hosted_project.maintainer.token, **variables)
    assert result.returncode == 0, result.stderr
    assert "Hook: none" in result.stdout
    assert "Connected group/team/shop" in result.stdout
    assert not hosted_project.project.hooks
