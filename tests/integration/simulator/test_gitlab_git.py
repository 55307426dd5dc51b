"""Tests of the simulator's git HTTP endpoint, with a real git client, and of its repository API."""

import base64
import random

import httpx

from kit_simulator.gitlab import GitLab

ZERO_SHA = "0" * 40


def clone_project(gitlab_simulator, simulated_project, git_client, username="bot"):
    git_client.run_command(
        "clone", gitlab_simulator.clone_url(simulated_project.project, getattr(simulated_project.users, username)), "."
    )


def test_push_updates_the_merge_request_and_sends_both_webhooks(gitlab_simulator, simulated_project, git_client):
    old_sha = simulated_project.open_merge_request("kit/é#1")["sha"]
    simulated_project.consume_events()
    clone_project(gitlab_simulator, simulated_project, git_client)
    git_client.run_command("checkout", "kit/é#1")
    new_sha = git_client.commit_file()
    git_client.run_command("push")

    push, update = simulated_project.consume_events()
    assert push["before"] == old_sha
    assert push["after"] == new_sha
    assert push["user_username"] == "bot"
    assert push["commits"][0]["added"] == ["a.txt"]
    assert update["object_attributes"]["oldrev"] == old_sha
    assert simulated_project.get_merge_request()["diff_refs"]["head_sha"] == new_sha
    assert git_client.run_command("ls-remote", "origin", "refs/merge-requests/1/head").startswith(new_sha)
    assert simulated_project.bot.get("merge_requests/1/notes").json()[0]["body"].startswith("added 1 commit\n")
    assert simulated_project.bot.get("repository/branches/kit%2F%C3%A9%231").json()["commit"]["id"] == new_sha


def test_a_chunked_push_and_a_gzipped_fetch_work(gitlab_simulator, simulated_project, git_client):
    clone_project(gitlab_simulator, simulated_project, git_client)
    content = random.Random(1).randbytes(2_000_000)
    git_client.commit_file("large.bin", content)
    git_client.run_command("push", "origin", "HEAD:refs/heads/large")
    assert gitlab_simulator.read_file(simulated_project.project, "large.bin", "large") == content
    # Git compresses a request once it wants more than about twenty commits.
    for index in range(25):
        simulated_project.commit_files(f"many/{index}", {"n": str(index)})
    git_client.run_command("fetch")
    assert git_client.run_command("show", "origin/many/24:n") == "24"


def test_protected_branch_rejects_developers_force_pushes_and_deletion(gitlab_simulator, simulated_project, git_client):
    clone_project(gitlab_simulator, simulated_project, git_client)
    maintainer_url = gitlab_simulator.clone_url(simulated_project.project, simulated_project.users.maintainer)
    sha = git_client.commit_file()
    assert "not allowed to push code to protected" in git_client.run_failing_command("push")
    git_client.run_command("push", maintainer_url, "main")
    git_client.run_command("commit", "--amend", "-m", "Rewritten")
    assert "not allowed to force push" in git_client.run_failing_command("push", "--force", maintainer_url, "main")
    assert "cannot be deleted" in git_client.run_failing_command("push", maintainer_url, ":main")
    assert "hidden ref" in git_client.run_failing_command("push", maintainer_url, "HEAD:refs/merge-requests/1/head")
    assert [event["after"] for event in simulated_project.consume_events()] == [sha]


def test_git_requires_an_active_token_and_a_sufficient_access_level(gitlab_simulator, simulated_project, git_client):
    git_client.run_failing_command("clone", simulated_project.project.http_url, ".")
    clone_project(gitlab_simulator, simulated_project, git_client, "guest")
    assert "not allowed to push code" in git_client.run_failing_command("push", "origin", "HEAD:refs/heads/new")
    simulated_project.project.visibility = "private"
    assert "not allowed to download" in git_client.run_failing_command("fetch")
    token = gitlab_simulator.add_token(simulated_project.users.bot)
    url = simulated_project.project.http_url.replace("://", f"://oauth2:{token}@")
    git_client.run_command("fetch", url)
    gitlab_simulator.faults.expire_token(token)
    assert "Authentication failed" in git_client.run_failing_command("fetch", url)


def test_a_server_hook_refuses_one_push(gitlab_simulator, simulated_project, git_client):
    clone_project(gitlab_simulator, simulated_project, git_client)
    gitlab_simulator.faults.refuse_pushes("Commits must be signed")
    assert "GitLab: Commits must be signed" in git_client.run_failing_command("push", "origin", "HEAD:refs/heads/new")
    assert "new" not in simulated_project.project.repository.branches
    git_client.run_command("push", "origin", "HEAD:refs/heads/new")


def test_pushing_four_branches_sends_no_push_hook(gitlab_simulator, simulated_project, git_client):
    clone_project(gitlab_simulator, simulated_project, git_client)
    git_client.run_command("push", "origin", *(f"HEAD:refs/heads/{name}" for name in "abcd"))
    assert simulated_project.consume_events() == []


def test_push_options_open_a_labelled_merge_request(gitlab_simulator, simulated_project, git_client):
    clone_project(gitlab_simulator, simulated_project, git_client)
    git_client.commit_file()
    git_client.run_command(
        "push", "-o", "merge_request.create", "-o", "merge_request.label=x", "origin", "HEAD:refs/heads/new"
    )
    assert simulated_project.get_merge_request()["title"] == "Add a file"
    assert simulated_project.get_merge_request()["labels"] == ["x"]


def test_a_direct_push_of_the_head_merges_and_deleting_the_source_closes(
    gitlab_simulator, simulated_project, git_client
):
    simulated_project.open_merge_request("one")
    simulated_project.open_merge_request("two")
    clone_project(gitlab_simulator, simulated_project, git_client, "maintainer")
    git_client.run_command("push", "origin", "origin/one:main", ":two")
    assert simulated_project.get_merge_request(1)["state"] == "merged"
    assert simulated_project.get_merge_request(2)["state"] == "closed"
    assert ZERO_SHA in [event["after"] for event in simulated_project.consume_events("push")]


def test_api_commit_is_atomic(simulated_project):
    def post_commit(*actions):
        parameters = {"branch": "work", "commit_message": "Work", "actions": actions}
        return simulated_project.bot.post("repository/commits", json=parameters)

    create_action = {"action": "create", "file_path": 'dir/a "b".bin', "content": "AAE=", "encoding": "base64"}
    assert post_commit(create_action).status_code == 400
    simulated_project.bot.post("repository/branches", params={"branch": "work", "ref": "main"})
    assert post_commit(create_action, {"action": "delete", "file_path": "absent"}).status_code == 400
    assert post_commit({**create_action, "file_path": "../out"}).status_code == 400
    assert (
        post_commit(create_action, {"action": "move", "previous_path": "README.md", "file_path": "doc.md"}).status_code
        == 201
    )

    tree = simulated_project.bot.get("repository/tree", params={"ref": "work", "recursive": True}).json()
    assert [entry["path"] for entry in tree] == ["dir", 'dir/a "b".bin', "doc.md"]
    file = simulated_project.bot.get("repository/files/dir%2Fa%20%22b%22.bin", params={"ref": "work"}).json()
    assert base64.b64decode(file["content"]) == b"\0\1"
    comparison = simulated_project.bot.get("repository/compare", params={"from": "main", "to": "work"}).json()
    assert comparison["diffs"][1]["old_path"] == "README.md"
    assert comparison["diffs"][1]["renamed_file"] is True
    assert len(comparison["commits"]) == 1


def test_file_write_is_rejected_for_a_stale_last_commit_id_or_a_protected_branch(simulated_project):
    initial_sha = simulated_project.project.repository.branches["main"]
    parameters = {"branch": "main", "commit_message": "Edit", "content": "x", "last_commit_id": initial_sha}
    assert simulated_project.bot.put("repository/files/README.md", json=parameters).status_code == 403
    assert simulated_project.maintainer.put("repository/files/README.md", json=parameters).status_code == 200
    assert simulated_project.maintainer.put("repository/files/README.md", json=parameters).status_code == 400


def test_directory_is_copied_with_modes_and_symlinks(gitlab_simulator, simulated_project, tmp_path):
    (tmp_path / "run.sh").write_text("true\n")
    (tmp_path / "run.sh").chmod(0o755)
    (tmp_path / "link").symlink_to("run.sh")
    project = gitlab_simulator.add_project("copied/tree", tmp_path, default_branch="trunk")
    client = gitlab_simulator.api(simulated_project.users.guest)
    tree = client.get(f"projects/{project.id}/repository/tree?ref=trunk").json()
    assert {entry["name"]: entry["mode"] for entry in tree} == {"link": "120000", "run.sh": "100755"}


def test_git_and_api_work_under_a_sub_path_with_a_private_ca(tmp_path, git_client):
    with GitLab(tmp_path / "data", sub_path="/gitlab/", tls=True) as gitlab:
        user = gitlab.add_user("maintainer")
        project = gitlab.add_project("a/b/c", {"x": "1"}, {user: 40})
        assert "certificate" in git_client.run_failing_command("clone", gitlab.clone_url(project, user), ".")
        git_client.run_command(
            "-c", f"http.sslCAInfo={gitlab.ca_bundle}", "clone", gitlab.clone_url(project, user), "."
        )
        api = gitlab.api(user)
        assert api.get("projects/a%2Fb%2Fc").json()["web_url"] == f"{gitlab.url}/a/b/c"
        assert api.get("projects").links["first"]["url"].startswith(f"{gitlab.url}/api/v4/projects?")
        assert api.get(httpx.URL(gitlab.url).copy_with(path="/api/v4/user")).status_code == 404


def test_commit_comment_is_stored_and_sends_a_webhook(simulated_project):
    response = simulated_project.bot.post("repository/commits/main/comments", json={"note": "Invalid file"})
    assert response.status_code == 201
    comments = simulated_project.guest.get("repository/commits/main/comments").json()
    assert [comment["note"] for comment in comments] == ["Invalid file"]
    assert simulated_project.consume_events()[0]["object_attributes"]["noteable_type"] == "Commit"


def test_diff_reports_binary_files_type_changes_and_overflow(gitlab_simulator, simulated_project, git_client):
    gitlab_simulator.settings.diff_max_files = 2
    clone_project(gitlab_simulator, simulated_project, git_client)
    (git_client.directory / "README.md").unlink()
    (git_client.directory / "README.md").symlink_to("z.txt")
    (git_client.directory / "z.txt").write_text("diff --git a b\n")
    git_client.commit_file("image.png", b"\0\1")
    git_client.run_command("push", "-o", "merge_request.create", "origin", "HEAD:refs/heads/new")
    body = simulated_project.bot.get("merge_requests/1/changes").json()
    link, image = body["changes"]
    assert link["b_mode"] == "120000"
    assert image["diff"][:12] == "Binary files"
    assert body["changes_count"] == "2+"
    assert body["overflow"] is True
