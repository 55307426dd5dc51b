"""Tests of the simulator against external references: python-gitlab, glab, GitLab's schemas and captured webhooks."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gitlab as python_gitlab
import jsonschema
import pytest
from referencing import Registry
from referencing.jsonschema import DRAFT7

SAMPLES = Path(__file__).parents[4] / "shared" / "gitlab-samples"
requires_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the GitLab samples are not beside the repository")


def test_python_gitlab_creates_a_project_and_merges_a_merge_request(simulator_harness, gitlab_simulator):
    user = simulator_harness.get_or_create_user("founder")
    developer = simulator_harness.get_or_create_user("developer")
    client = python_gitlab.Gitlab(gitlab_simulator.url, user.token)
    client.auth()
    assert client.user.username == "founder"
    assert client.version()[0] == gitlab_simulator.settings.version
    assert client.personal_access_tokens.get("self").scopes == ["api"]
    group = client.groups.create({"name": "Team", "path": "team"})
    group.labels.create({"name": "inherited", "color": "#112233"})
    client.projects.create({"name": "New App", "namespace_id": group.id, "initialize_with_readme": True})
    project = client.projects.get("team/new-app")
    project.merge_method = "ff"
    project.save()
    project.members.create({"user_id": developer.id, "access_level": 30})
    assert {member.username for member in project.members_all.list()} == {"founder", "developer"}
    project.variables.create({"key": "TOKEN", "value": "x", "protected": True})
    assert project.variables.get("TOKEN").protected
    project.protectedbranches.create({"name": "release/*", "push_access_level": 0})
    assert project.access_tokens.create({"name": "bot", "scopes": ["api"], "access_level": 30}).token

    project.branches.create({"branch": "work/one", "ref": "main"})
    project.files.create({"file_path": "src/a.py", "branch": "work/one", "content": "a\n", "commit_message": "Add"})
    file = project.files.get("src/a.py", ref="work/one")
    file.content = "b\n"
    file.save(branch="work/one", commit_message="Edit")
    assert project.files.raw("src/a.py", ref="work/one") == b"b\n"
    assert [commit.title for commit in project.commits.list(ref_name="work/one")] == ["Edit", "Add", "Initial commit"]
    assert project.repository_merge_base(["main", "work/one"])["title"] == "Initial commit"
    assert [entry["name"] for entry in project.repository_tree("src", ref="work/one")] == ["a.py"]

    issues = [project.issues.create({"title": f"Issue {index}"}) for index in range(25)]
    assert len(project.issues.list(get_all=True)) == 25
    assert [issue.iid for issue in project.issues.list(search="issue 24", iids=[1, 25])] == [25]
    issues[0].links.create({"target_project_id": project.id, "target_issue_iid": 2})
    assert [link.iid for link in issues[1].links.list()] == [1]

    parameters = {"source_branch": "work/one", "target_branch": "main", "title": "Work", "description": "Fixes #1"}
    mr = project.mergerequests.create(parameters)
    mr.labels = ["inherited", "new"]
    mr.save()
    assert [listed_mr.iid for listed_mr in project.mergerequests.list(labels=["new"], state="opened")] == [mr.iid]
    thread = mr.discussions.create({"body": "Why?"})
    thread.notes.create({"body": "Because"})
    thread.resolved = True
    thread.save()
    mr.notes.create({"body": "Thanks"}).awardemojis.create({"name": "eyes"}).delete()
    assert mr.diffs.get(mr.diffs.list()[0].id).diffs == mr.changes()["changes"]
    mr.approve()
    mr.merge(should_remove_source_branch=True)
    assert mr.state == "merged"
    assert project.branches.get("main").commit["id"] == mr.sha
    assert project.issues.get(1).state == "closed"


@pytest.mark.skipif(not shutil.which("glab"), reason="glab is not on PATH")
def test_glab_creates_an_issue_and_merges_a_merge_request(gitlab_simulator, simulated_project, git_client, tmp_path):
    host = gitlab_simulator.url.removeprefix("http://")
    token = simulated_project.users.maintainer.token
    config = tmp_path / "config.yml"
    hosts = {host: {"api_host": host, "api_protocol": "http", "git_protocol": "http", "token": token}}
    # By default, glab also contacts gitlab.com for updates and telemetry.
    config.write_text(json.dumps({"host": host, "check_update": False, "telemetry": False, "hosts": hosts}))
    config.chmod(0o600)
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "GLAB_CONFIG_DIR": str(tmp_path),
        "GITLAB_HOST": gitlab_simulator.url,
    }
    env |= {"GLAB_CHECK_UPDATE": "false", "GLAB_SEND_TELEMETRY": "false", "GITLAB_TOKEN": token}

    def run_glab(*args):
        process = subprocess.run(
            ["glab", *args], cwd=git_client.directory, env=env, capture_output=True, text=True, timeout=60
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    sha = simulated_project.commit_files("feature", {"new.txt": "hello\n"})
    git_client.run_command(
        "clone",
        "--branch",
        "feature",
        gitlab_simulator.clone_url(simulated_project.project, simulated_project.users.maintainer),
        ".",
    )
    assert json.loads(run_glab("api", "user"))["username"] == "maintainer"
    run_glab("label", "create", "--name", "kit::task", "--color", "#112233")
    run_glab("issue", "create", "--title", "Greet", "--description", "Say hello", "--yes")
    run_glab("issue", "note", "1", "--message", "Soon")
    assert "Greet" in run_glab("issue", "list")
    run_glab(
        "mr", "create", "--title", "Greeting", "--description", "Closes #1", "--draft", "--reviewer", "bot", "--yes"
    )
    run_glab("mr", "update", "1", "--label", "kit::task", "--ready")
    run_glab("mr", "note", "1", "--message", "Looks right")
    assert "Greeting" in run_glab("mr", "list", "--label", "kit::task")
    assert "Looks right" in run_glab("mr", "view", "1", "--comments")
    assert "+hello" in run_glab("mr", "diff", "1")
    gitlab_simulator.add_pipeline(simulated_project.project, "feature", sha, {"test": ("success", "fine")})
    assert "success" in run_glab("ci", "list")
    run_glab("mr", "approve", "1")
    run_glab("mr", "merge", "1", "--yes")
    assert simulated_project.get_merge_request()["state"] == "merged"
    assert simulated_project.bot.get("issues/1").json()["state"] == "closed"


def load_schema(name):
    """Load GitLab's schema `name`, relaxed to match current responses: null users, more keys and no `attachment`."""
    schema = json.loads((SAMPLES / "api" / "schemas" / name).read_text())
    if name == "user/basic.json":
        schema["type"] = ["object", "null"]
    if name == "notes.json":
        schema["items"]["additionalProperties"] = True
        schema["items"]["required"].remove("attachment")
    return schema


@requires_samples
def test_responses_match_gitlabs_schemas(simulated_project):
    simulated_project.open_merge_request(labels="a", assignee_id=simulated_project.users.bot.id)
    simulated_project.bot.post("merge_requests/1/discussions", json={"body": "A thread"})
    registry = Registry(retrieve=lambda name: DRAFT7.create_resource(load_schema(name)))
    for name, path in {
        "merge_request.json": "merge_requests/1",
        "notes.json": "merge_requests/1/notes",
        "members.json": "members/all",
        "labels/label.json": "labels/a",
    }.items():
        body = simulated_project.bot.get(path).raise_for_status().json()
        assert body
        jsonschema.Draft7Validator(load_schema(name), registry=registry).validate(body)


def iter_mismatched_keys(captured, simulated, path=""):
    """Yield the path of each key in `captured` that `simulated` lacks or has with another type."""
    if isinstance(captured, dict) and isinstance(simulated, dict):
        for key in captured.keys() - {"changes"}:
            yield from (
                iter_mismatched_keys(captured[key], simulated[key], f"{path}.{key}")
                if key in simulated
                else [f"{path}.{key}"]
            )
    elif isinstance(captured, list) and isinstance(simulated, list):
        for pair in zip(captured, simulated, strict=False):
            yield from iter_mismatched_keys(*pair, path)
    elif None not in (captured, simulated) and type(captured) is not type(simulated):
        yield path


@requires_samples
@pytest.mark.parametrize(
    ("sample", "kind"),
    [
        ("woodpecker__merge_request__labels-added", "merge_request"),
        ("woodpecker__push__branch", "push"),
        ("kariudo__emoji__award", "emoji"),
    ],
)
def test_payloads_have_the_keys_and_types_of_captured_ones(simulated_project, sample, kind):
    simulated_project.open_merge_request(labels="a")
    simulated_project.bot.post("issues", json={"title": "An issue"})
    note = simulated_project.bot.post("issues/1/notes", json={"body": "A note"}).json()
    simulated_project.bot.post(f"issues/1/notes/{note['id']}/award_emoji?name=eyes")
    captured = json.loads((SAMPLES / "webhooks" / f"{sample}.json").read_text())
    premium_keys = {f".issue.{key}" for key in ("weight", "health_status", "customer_relations_contacts", "status")}
    assert set(iter_mismatched_keys(captured, simulated_project.consume_events(kind)[0])) - premium_keys == set()
