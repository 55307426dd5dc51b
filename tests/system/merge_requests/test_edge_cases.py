"""Unusual changes, settings and data in GitLab."""

from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from tests.support.merge_request_scenarios import (
    DEVELOPING_LABELS,
    REVIEW_LABELS,
    ask_question,
    open_with_blocked_developer,
    run_in_user_clone,
    send_project_request,
)
from tests.support.system_harness import (
    DEFAULT_PROJECT_FILES,
    MergeRequestClient,
    call_set_status,
    respond_with_approval,
)


def test_title_and_target_changed_during_turn_are_preserved(system):
    system.gitlab.commit(system.project, system.maintainer, "release", {"release.txt": "1"})
    mr, developer_turn = open_with_blocked_developer(system)
    with developer_turn:
        mr.update(title="Draft: A better title", target_branch="release")
    system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_json()["title"] == "A better title"
    assert mr.get_json()["target_branch"] == "release"


def test_retargeting_that_changes_approved_patch_repeats_review(system):
    send_project_request(system, "POST", "/repository/branches", branch="old", ref="main")
    system.commit_to_default_branch({"newer.txt": "x"})
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    mr.update(target_branch="old")
    system.drain_queue()
    assert mr.status_history.count("review") == 2


def test_project_transfer_during_turn_repeats_no_work(create_system):
    system = create_system()
    system.gitlab.add_group("elsewhere/nested", {system.maintainer: 50})
    system.project.members[system.maintainer] = 50
    mr, developer_turn = open_with_blocked_developer(system)
    with developer_turn:
        send_project_request(system, "PUT", name="renamed")
        send_project_request(system, "PUT", "/transfer", namespace="elsewhere/nested")
    system.drain_queue()
    assert mr.status == "approved"
    assert len(system.list_turns("developer")) == 1


def test_project_archived_during_turn_defers_job_until_unarchived(create_system):
    system = create_system()
    system.project.members[system.maintainer] = 50
    mr, developer_turn = open_with_blocked_developer(system)
    with developer_turn:
        send_project_request(system, "POST", "/archive")
    system.drain_queue()
    assert "archived" in system.execute_sql("SELECT reason FROM jobs WHERE role = 'developer'")[0]["reason"]
    send_project_request(system, "POST", "/unarchive")
    system.installation.dependencies.invalidate_cache(system.project.id)
    system.clock.advance(hours=1)
    system.run_sweep()
    assert mr.status == "approved"
    assert len(system.list_turns("developer")) == 1


def test_reply_to_status_note_is_routed_to_responsible_role(system):
    def approve_after_answer(conversation):
        return respond_with_approval(conversation) if "Go on" in conversation.prompt else ask_question(conversation)

    system.role_scripts["reviewer"] = approve_after_answer
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    status_thread = next(thread for thread in mr.threads if "Kit Agency:" in thread["notes"][0]["body"])
    mr.post_note("Go on.", thread=status_thread["id"])
    system.drain_queue()
    assert mr.status == "approved"
    assert "Kit Agency: approved" in mr.status_note


def test_issue_and_merge_request_with_same_iid_share_no_notes(system):
    issue = system.gitlab.add_issue(system.project, system.maintainer, "An issue")
    mr = system.open_merge_request()
    assert issue.iid == mr.iid
    system.gitlab.add_note(issue, system.maintainer, "ISSUE-WORDS")
    mr.post_note("@kit-reviewer check this")
    system.run_sweep()
    assert len(mr.bot_notes) == 1
    assert "ISSUE-WORDS" not in system.conversations[0].text


def test_access_inherited_from_group_authorizes_mention(system):
    system.gitlab.add_group("group", {system.guest: 30})
    mr = system.open_merge_request()
    mr.post_note("@kit-reviewer check this", user=system.guest)
    system.drain_queue()
    assert len(mr.bot_notes) == 1


def test_sweep_replaces_webhook_that_gitlab_disabled(system):
    system.gitlab.settings.auto_disable_hooks = True
    [hook] = system.project.hooks.values()
    hook.token = "no longer the right secret"
    mr = system.open_merge_request()
    for index in range(5):
        mr.post_note(f"Remark {index}")
        system.gitlab.wait_for_hooks()
    delivery_count = len(system.gitlab.deliveries)
    mr.update_labels("status::review")
    system.run_sweep()
    assert mr.status == "approved"
    assert len(system.gitlab.deliveries) == delivery_count


def test_refused_author_approval_is_reported_and_does_not_block(create_system):
    system = create_system(gitlab_options={"premium": True})
    send_project_request(system, "POST", "/approvals", merge_requests_author_approval=False)
    system.gitlab.add_issue(system.project, system.maintainer, "Do it", labels=["kit::task"])
    system.drain_queue()
    mr = MergeRequestClient(system, 1)
    assert mr.status == "approved"
    assert mr.approvers == []
    assert "did not let the bot" in mr.status_note


def test_finding_threads_do_not_prevent_merge_that_requires_resolution(system):
    def reject_then_pass_with_nit(conversation):
        if len(conversation.prompts) == 1:
            return select_next_reply(conversation, call_set_status("changes-requested"))
        nit_call = call_tool("report_finding", severity="nit", title="A nit")
        return select_next_reply(conversation, nit_call, call_set_status("testing"))

    send_project_request(system, "PUT", only_allow_merge_if_all_discussions_are_resolved=True)
    system.role_scripts["reviewer"] = reject_then_pass_with_nit
    mr = system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    assert mr.merge()["state"] == "merged"


def test_stale_head_reported_by_api_is_not_approved(system):
    mr, developer_turn = open_with_blocked_developer(system)
    with developer_turn:
        lag = system.gitlab.faults.lag_head(seconds=3, branch=mr.branch)
    system.drain_queue(skip=system.SHORT_SKIP_INTERVAL)
    lag.wait()
    assert mr.status_history == ["developing", "review", "testing", "approved"]
    assert mr.approvers == ["agency"]
    assert mr.get_gate_status() == "success"


def test_long_history_with_deleted_label_and_user_is_reviewed(create_system):
    system = create_system(start=False)
    former_member = system.gitlab.add_user("former-member")
    system.project.members[former_member] = 30
    mr = system.open_merge_request()
    simulated_mr = system.project.merge_requests[mr.iid]
    for index in range(500):
        author = former_member if index % 2 else system.maintainer
        system.gitlab.add_note(simulated_mr, author, f"Remark {index}. " + "Words. " * 30)
    for _ in range(150):
        system.gitlab.set_labels(simulated_mr, former_member, add=["temporary"])
        system.gitlab.set_labels(simulated_mr, former_member, remove=["temporary"])
    send_project_request(system, "DELETE", "/labels/temporary")
    system.gitlab.delete_user(former_member)
    system.clock.advance(seconds=5)
    with system.run_services():
        mr.update_labels("status::review")
        system.drain_queue()
    prompt = system.list_turns("reviewer")[0].prompt
    assert mr.status == "approved"
    assert "Remark 498." in prompt
    assert "Remark 499." not in prompt
    assert len(prompt) < 60_000


def test_empty_diff_is_blocked_without_model_request(system):
    send_project_request(system, "POST", "/repository/branches", branch="empty", ref="main")
    iid = system.gitlab.add_merge_request(
        system.project, system.maintainer, "empty", "Nothing", labels=REVIEW_LABELS
    ).iid
    mr = MergeRequestClient(system, iid)
    system.drain_queue()
    assert mr.status == "blocked"
    assert system.conversations == []
    assert "changes nothing" in mr.bot_notes[0]


def test_large_diff_with_binaries_renames_symlinks_and_submodules_is_reviewed(system, tmp_path):
    script = """
        mkdir many; for n in $(seq 5000); do echo "line $n" > many/$n.txt; done
        head -c 100000 /dev/urandom > picture.bin; git mv README.md READ.md; ln -s /etc/passwd link
        printf 'version https://git-lfs.github.com/spec/v1\\noid sha256:%064d\\nsize 9\\n' 0 > big.psd
        echo '*.psd filter=lfs diff=lfs merge=lfs -text' > .gitattributes
        git add -A; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),vendor/lib
        git commit -qm Many; git push -q origin HEAD:many
    """
    run_in_user_clone(system, tmp_path, script)
    iid = system.gitlab.add_merge_request(
        system.project, system.maintainer, "many", "Many", labels=DEVELOPING_LABELS
    ).iid
    mr = MergeRequestClient(system, iid)
    system.drain_queue()
    assert mr.status == "approved"
    assert "cut short" in system.list_turns("reviewer")[0].prompt
    assert system.project.repository.get_entry(mr.head_sha, "vendor/lib").mode == "160000"


def test_reply_over_gitlab_size_limit_is_truncated(create_system):
    system = create_system(KIT_COMPACT_TOKENS=10**7)
    system.role_scripts["reviewer"] = lambda _: reply_with_text("Many words. " * 100_000)
    mr = system.open_merge_request()
    mr.post_note("@kit-reviewer talk")
    system.drain_queue()
    assert "cut to fit" in mr.bot_notes[0][-100:]


def test_sub_path_private_ca_nested_groups_and_unusual_branch_names_are_supported(create_system):
    system = create_system(gitlab_options={"sub_path": "/tools/gitlab", "tls": True}, start=False)
    system.gitlab.settings.external_url = "https://gitlab.invalid/elsewhere"
    system.project = system.gitlab.add_project(
        "a/b/c/deep", DEFAULT_PROJECT_FILES, system.members, default_branch="trunk/stable"
    )
    with system.run_services():
        mr = system.open_merge_request(DEVELOPING_LABELS, branch="fix/#12-crème")
        system.drain_queue()
    assert mr.status == "approved"
    assert mr.get_gate_status() == "success"


def test_merge_request_from_fork_is_refused_once(system):
    response = system.api.post(f"/projects/{system.project.id}/fork", json={"path": "fork", "name": "fork"})
    fork_id = response.raise_for_status().json()["id"]
    action = {"action": "create", "file_path": "x", "content": "x"}
    commit = {"branch": "topic", "start_branch": "main", "commit_message": "X", "actions": [action]}
    system.api.post(f"/projects/{fork_id}/repository/commits", json=commit).raise_for_status()
    fields = {"source_branch": "topic", "target_branch": "main", "title": "X", "target_project_id": system.project.id}
    mr = MergeRequestClient(system, system.api.post(f"/projects/{fork_id}/merge_requests", json=fields).json()["iid"])
    mr.update_labels("kit::task")
    system.drain_queue()
    system.run_sweep()
    [note] = mr.bot_notes
    assert "fork" in note
    assert system.conversations == []
    assert mr.status == ""


def test_duplicate_status_note_is_deleted(system):
    mr = system.open_merge_request(["kit::task", "status::proposed"])
    system.drain_queue()
    simulated_mr = system.project.merge_requests[mr.iid]
    [status_note] = [note for note in simulated_mr.notes.values() if not note.system]
    system.gitlab.add_note(simulated_mr, system.bot, status_note.body)
    system.run_sweep()
    assert [note.id for note in simulated_mr.notes.values() if not note.system] == [status_note.id]


def test_error_for_one_merge_request_does_not_stop_sweep(system):
    system.open_merge_request(REVIEW_LABELS)
    system.drain_queue()
    system.clock.advance(minutes=5)
    system.run_sweep()
    system.gitlab.faults.drop_hooks(times=None)
    system.gitlab.faults.fail("GET", r"/merge_requests/1/approvals$", 403, user=system.bot)
    second_mr = system.open_merge_request(REVIEW_LABELS)
    system.run_sweep()
    assert second_mr.status == "approved"
