"""`POST /sync` and the CI templates."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import resources
from pathlib import Path

import httpx
import jwt
import pytest
import yaml
from fastapi import FastAPI
from sqlalchemy import text as sql

from kit_acceptor.sync_endpoint import ID_TOKEN_AUDIENCE, SyncEndpointSettings, create_sync_router
from kit_core.clock import get_current_time
from kit_core.store import projects
from tests.support.sync_project import SHOP_SPEC_PATH, build_work_item_source

TEMPLATES = Path(__file__).parents[3] / "ci-templates"


def render_template(name, **inputs):
    """A template's header, and its jobs as GitLab sees them."""
    header, jobs = (TEMPLATES / name).read_text().split("\n---\n")
    values = {key: spec.get("default") for key, spec in yaml.safe_load(header)["spec"]["inputs"].items()} | inputs
    return header, re.sub(r"\$\[\[ inputs\.(\w+) \]\]", lambda found: values[found[1]], jobs)


def test_the_templates_pass_gitlabs_schema(tmp_path):
    for template in TEMPLATES.glob("*.yml"):
        for number, part in enumerate(render_template(template.name, url="https://kit.example.com")):
            (tmp_path / f"{number}-{template.name}").write_text(part)
    (tmp_path / "wrong.yml").write_text("job: {script: [a], id_tokens: {A: 1}}")
    options = "--builtin-schema vendor.gitlab-ci --data-transform gitlab-ci --regex-variant nonunicode"
    files = sorted(map(str, tmp_path.glob("*.yml")))
    checked = subprocess.run([sys.executable, "-m", "check_jsonschema", *options.split(), *files], capture_output=True)
    assert len(files) == 7
    assert set(re.findall(r"([\w-]+\.yml)::", checked.stdout.decode())) == {"wrong.yml"}, checked.stdout


def test_the_package_ships_the_template_and_its_job_cannot_make_a_pipeline_alone():
    assert (resources.files("kit_sync") / "templates/kit-sync.yml").read_text() == (
        TEMPLATES / "kit-sync.yml"
    ).read_text()
    [job] = yaml.safe_load(render_template("kit-sync.yml", url="https://kit.example.com")[1]).values()
    assert (job["stage"], job["id_tokens"]["KIT_ID_TOKEN"]["aud"]) == (".post", ID_TOKEN_AUDIENCE)


def run_release_job(template_name, directory, program, program_script):
    """Run the job of `template_name` in `directory`, with `program` replaced by the shell script `program_script`."""
    [job] = yaml.safe_load(render_template(template_name)[1]).values()
    (directory / program).write_text(f"#!/bin/sh\n{program_script}\n")
    (directory / program).chmod(0o755)
    environment = {"PATH": f"{directory}:{os.environ['PATH']}", "TMPDIR": str(directory), "CI_COMMIT_SHA": "c0ffee"}
    command = ["sh", "-ec", *job["script"]]
    return subprocess.run(command, cwd=directory, env=environment | job["variables"], capture_output=True, text=True)


def run_package_job(directory, metadata):
    """Run kit:package with a mock of BuildKit that writes `metadata` to its --metadata-file."""
    (directory / "expected-metadata.json").write_text(json.dumps(metadata, indent=2))
    script = 'while [ "$1" != --metadata-file ]; do shift || exit; done; cp expected-metadata.json "$2"'
    return run_release_job("kit-package.yml", directory, "buildctl-daemonless.sh", script)


def run_deploy_job(directory):
    """Run kit:deploy with a mock of Helm that prints its arguments."""
    return run_release_job("kit-deploy.yml", directory, "helm", 'echo helm "$@"')


def test_deploy_job_installs_digest_that_package_job_built(tmp_path):
    digest = "sha256:" + "a" * 64
    metadata = {"containerimage.config.digest": "sha256:" + "b" * 64, "containerimage.digest": digest}
    assert run_package_job(tmp_path, metadata).returncode == 0

    [(package_name, package_job)] = yaml.safe_load(render_template("kit-package.yml")[1]).items()
    [deploy_job] = yaml.safe_load(render_template("kit-deploy.yml")[1]).values()
    assert deploy_job["dependencies"] == [package_name] and "needs" not in deploy_job
    (deploy_directory := tmp_path / "deploy").mkdir()
    for path in package_job["artifacts"]["paths"]:
        shutil.copy(tmp_path / path, deploy_directory)
    assert f"image.tag=c0ffee@{digest}" in run_deploy_job(deploy_directory).stdout.split()


def test_package_job_fails_without_digest(tmp_path):
    result = run_package_job(tmp_path, {"containerimage.config.digest": "sha256:" + "b" * 64})
    assert result.returncode == 1 and "no containerimage.digest" in result.stdout


@pytest.mark.parametrize("artifact", [None, "", "latest", "sha256:" + "a" * 64 + ",image.repository=other"])
def test_deploy_job_never_falls_back_to_tag(tmp_path, artifact):
    if artifact is not None:
        (tmp_path / "kit-image.digest").write_text(artifact)
    result = run_deploy_job(tmp_path)
    assert result.returncode == 1 and "kit-image.digest" in result.stdout and "helm" not in result.stdout


@pytest.fixture
async def request_sync(hosted_project, db):
    app = FastAPI()
    app.include_router(
        create_sync_router(
            db, get_current_time, SyncEndpointSettings(gitlab_url=hosted_project.server.url), timeout_seconds=0
        )
    )
    async with db.begin() as conn:
        await projects.upsert_project(
            conn, await hosted_project.gitlab.find_project(hosted_project.project.id), get_current_time()
        )
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://acceptor") as client:
        yield lambda token, **options: client.post("/sync", headers={"Authorization": f"Bearer {token}"}, **options)


async def list_queued_syncs(db):
    async with db.begin() as conn:
        return [tuple(row) for row in await conn.execute(sql("SELECT project_id, flow, data FROM causes"))]


async def test_only_a_valid_token_enqueues_a_sync_of_its_own_branch(hosted_project, db, request_sync):
    def build_token(project=hosted_project.project, aud=ID_TOKEN_AUDIENCE, **claims):
        return hosted_project.server.id_token(project, hosted_project.maintainer, ref="mine", aud=aud, **claims)

    valid_token = build_token()
    claims, header = (
        jwt.decode(valid_token, options={"verify_signature": False}),
        jwt.get_unverified_header(valid_token),
    )
    hmac_key = jwt.Key.load("k" * 32, "HS256")
    head, _, signature = valid_token.split(".")
    refused = [
        "nonsense",
        build_token(aud="https://another.example.com"),
        build_token(iss="https://another.example.com"),
        build_token(expires_in=-60),
        build_token(job_id=None),
        f"{head}.{build_token().split('.')[1]}.{signature}",
        jwt.encode(claims, None, "none", {"kid": header["kid"]}),
        jwt.encode(claims, hmac_key, "HS256", {"kid": header["kid"]}),
        *(jwt.encode(claims, hmac_key, "HS256", {"kid": str(number)}) for number in range(5)),
    ]
    assert [(await request_sync(token)).status_code for token in refused] == [401] * len(refused)
    other = hosted_project.server.add_project(
        "other/project", files={"a": "a"}, members={hosted_project.maintainer: 40}
    )
    assert (await request_sync(build_token(other), json={"project_id": hosted_project.project.id})).status_code == 403
    assert (await request_sync(build_token(ref_type="tag"))).status_code == 200
    assert await list_queued_syncs(db) == []

    assert [(await request_sync(valid_token, json={"branch": "main"})).status_code for _ in range(2)] == [202, 202]
    assert await list_queued_syncs(db) == [(hosted_project.project.id, "sync", {"branch": "mine"})]


async def test_unavailable_signing_keys_give_503(hosted_project, request_sync):
    hosted_project.server.faults.fail("GET", "discovery/keys", 502)
    assert (
        await request_sync(
            hosted_project.server.id_token(hosted_project.project, hosted_project.maintainer, aud=ID_TOKEN_AUDIENCE)
        )
    ).status_code == 503


def run_in_shell(directory, url, token):
    [job] = yaml.safe_load(render_template("kit-sync.yml", url=url)[1]).values()
    env = {"PATH": os.environ["PATH"], "TMPDIR": str(directory), **job["variables"], "KIT_ID_TOKEN": token}
    process = subprocess.run(["sh", "-ec", *job["script"]], env=env, capture_output=True, text=True)
    allowed = process.returncode in job["allow_failure"]["exit_codes"]
    return "PASS" if process.returncode == 0 else "WARN" if allowed else "FAIL", process.stdout


def run_in_gitlab_ci_local(directory, url, token):
    shutil.copy(TEMPLATES / "kit-sync.yml", directory)
    pipeline = {"include": [{"local": "kit-sync.yml", "inputs": {"url": url}}], "test": {"script": ["true"]}}
    (directory / ".gitlab-ci.yml").write_text(yaml.safe_dump(pipeline))
    commit = "git -c user.name=ci -c user.email=ci@example.com commit -q --allow-empty -m CI"
    subprocess.run(f"git init -q && git add *.yml .gitlab-ci.yml && {commit}", shell=True, cwd=directory, check=True)
    program = "gitlab-ci-local@4.75.1"
    command = ["npx", "--yes", program, "--force-shell-executor", "--variable", f"KIT_ID_TOKEN={token}"]
    output = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    # Its own exit code ignores every job that has allow_failure, but its summary respects `exit_codes`.
    return "".join(re.findall(r"(PASS|WARN|FAIL) +kit:sync-push", output)), output


def require_programs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")


@pytest.mark.parametrize(
    "runner",
    [
        pytest.param(run_in_shell, marks=require_programs("curl")),
        pytest.param(run_in_gitlab_ci_local, marks=[pytest.mark.slow, require_programs("curl", "npx", "rsync")]),
    ],
)
def test_the_job_prints_the_sync_and_fails_only_on_an_invalid_file(system, tmp_path, runner):
    system.gitlab.faults.drop_hooks(None)
    (directory := tmp_path / "runner").mkdir()

    def run_job(sha, aud=ID_TOKEN_AUDIENCE):
        token = system.gitlab.id_token(system.project, system.maintainer, sha=sha, aud=aud)
        return runner(directory, f"{system.installation.acceptor_url}/", token)

    old = system.commit_to_default_branch({SHOP_SPEC_PATH: build_work_item_source("A shop", "Old.")})
    new = system.commit_to_default_branch({SHOP_SPEC_PATH: build_work_item_source("A shop", "New.")})
    for sha in (new, old):  # the older pipeline's job runs late
        result, output = run_job(sha)
        assert result == "PASS" and "open the issue for shop: #1" in output, output
        assert "New." in system.project.issues[1].description

    result, output = run_job(system.commit_to_default_branch({SHOP_SPEC_PATH: "# No body\n"}))
    assert result == "FAIL" and f"{SHOP_SPEC_PATH}:1: the body is empty" in output, output
    result, output = run_job(new, aud="another")
    assert result == "WARN" and "ID token is refused" in output, output
