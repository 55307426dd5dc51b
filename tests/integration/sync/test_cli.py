"""`kit sync` and `kit post`, run in a user's clone with that user's token."""

import subprocess

import pytest
from typer.testing import CliRunner

from kit_console.cli.main import build_cli_app
from kit_core.errors import KitError
from kit_sync.trees import get_notes_path
from tests.support.sync_project import (
    SHOP_SPEC_PATH,
    SyncHarness,
    build_spec_files,
    build_task_path,
    build_work_item_source,
)


def run_git(*args):
    identity = ["-c", "user.name=Maintainer", "-c", "user.email=maintainer@example.com"]
    return subprocess.run(["git", *identity, *args], check=True, capture_output=True, text=True).stdout


def run_kit(*args):
    return CliRunner().invoke(build_cli_app(), args, catch_exceptions=False).output


@pytest.fixture
def sync_harness(hosted_project, tmp_path, monkeypatch):
    clone_url = hosted_project.server.clone_url(hosted_project.project, hosted_project.maintainer)
    run_git("clone", clone_url, str(tmp_path / "clone"))
    monkeypatch.chdir(tmp_path / "clone")
    for name, value in hosted_project.build_environment(hosted_project.maintainer, tmp_path).items():
        monkeypatch.setenv(name, value)
    return SyncHarness(hosted_project, None)


def test_push_syncs_the_remote_branch_and_pull_writes_the_comments(sync_harness, tmp_path, monkeypatch):
    spec = tmp_path / "clone" / SHOP_SPEC_PATH
    spec.parent.mkdir(parents=True)
    spec.write_text(build_work_item_source("A shop"))
    with pytest.raises(KitError, match="commit and push"):
        run_kit("sync", "push")
    run_git("switch", "-c", "spécification")
    run_git("add", ".")
    run_git("commit", "-m", "Add a spec")
    with pytest.raises(KitError, match="push it first"):
        run_kit("sync", "push")
    run_git("push", "origin", "HEAD")
    monkeypatch.chdir(spec.parent)
    assert (
        run_kit("sync", "push", "--dry-run") == "would open the issue for shop\nwould open the merge request for shop\n"
    )
    assert run_kit("sync", "push") == "open the issue for shop: #1\nopen the merge request for shop: !1\n"
    assert run_kit("sync", "push") == "GitLab is up to date.\n"

    sync_harness.server.add_note(sync_harness.get_issue("shop"), sync_harness.maintainer, "Sell hats too.")
    assert run_kit("sync", "pull") == f"wrote {get_notes_path(SHOP_SPEC_PATH)}\n"
    assert "> Sell hats too." in (spec.parent / "notes.md").read_text()
    assert run_kit("sync", "pull") == "The notes are up to date.\n"

    sync_harness.push_files("spécification", {SHOP_SPEC_PATH: "# No body\n"})
    with pytest.raises(KitError, match=r"SPEC\.md:1: the body is empty"):
        run_kit("sync", "push", "--branch", "spécification")


def test_pull_does_not_follow_a_symlink(sync_harness, tmp_path):
    sync_harness.push_files("main", build_spec_files("A shop"))
    run_git("pull")
    (tmp_path / "clone" / get_notes_path(SHOP_SPEC_PATH)).symlink_to(tmp_path / "outside")
    with pytest.raises(KitError, match="symlinks"):
        run_kit("sync", "pull")


def test_posting_a_file_again_updates_its_task(sync_harness, tmp_path, monkeypatch):
    task_file = tmp_path / "Add Search.md"
    task_file.write_bytes("\ufeff---\r\nname: Add search\r\n---\r\nFind things.\r\n".encode())
    assert run_kit("post", str(task_file)).endswith("/merge_requests/1\n")
    merge_request = sync_harness.get_merge_request("add-search")
    assert merge_request.title == "Draft: Add search"
    assert merge_request.source_branch == "kit/add-search"
    assert merge_request.author == sync_harness.maintainer

    monkeypatch.chdir(tmp_path)
    with pytest.raises(KitError, match="--project"):
        run_kit("post", task_file.name)
    project_options = ("--project", sync_harness.project.path)
    assert "add-search is unchanged" in run_kit("post", task_file.name, *project_options)
    with pytest.raises(KitError, match='unknown flow "nothing"'):
        run_kit("post", task_file.name, "--flow", "nothing", *project_options)
    task_file.write_text(build_work_item_source("Add search", "Find more things."))
    run_kit("post", task_file.name, "--flow", "develop", *project_options)
    assert "flow: develop" in sync_harness.read_file(build_task_path("add-search"), "kit/add-search")
    assert "Find more things." in sync_harness.get_issue("add-search").description
    assert len(merge_request.commits) == 2
    with pytest.raises(KitError, match=r"cannot read missing\.md"):
        run_kit("post", "missing.md", *project_options)
