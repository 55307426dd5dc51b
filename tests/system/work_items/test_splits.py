"""The split job, which turns a merged spec into epics and a merged epic into tasks."""

from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from kit_simulator.sample import SPEC, SPEC_PATH
from tests.support.automation import commit_and_drain, list_project_resources
from tests.support.sync_project import build_task_path
from tests.support.work_item_jobs import (
    NO_DOCS_FILES,
    build_task_source,
    index_merge_requests,
    list_work_item_comments,
    stop_tasks_at_planning,
)


def build_epic_files(epic_id="e", body="Do things."):
    return {f".slopkit/plans/epics/{epic_id}/EPIC.md": f"# An epic\n\n{body}\n"}


def reply_with_commit(conversation, files, removed_paths=()):
    """Return the next reply of an agent that writes `files`, deletes `removed_paths` and commits."""
    writes = [call_tool("write", path=path, content=text) for path, text in files.items()]
    commit = call_tool("shell", command=f"rm -f {' '.join(removed_paths)}; git add -A; git commit -m Split")
    return select_next_reply(conversation, *writes, commit, reply_with_text("Split."))


def test_invalid_or_excess_files_are_returned_to_agent_before_anything_opens(create_system):
    system = create_system({".slopkit/config.ts": "export default { docs: 'off', splitLimit: 2 }"})
    stop_tasks_at_planning(system)
    paths = [build_task_path(task_id, epic="e") for task_id in "abc"]

    def reply_as_scaffolder(conversation):
        assert list_project_resources(system) == []
        if "unknown blocker" in conversation.prompt:
            return reply_with_commit(conversation, dict.fromkeys(paths, build_task_source()))
        if "one split may open 2" in conversation.prompt:
            return reply_with_commit(conversation, {}, removed_paths=paths[2:])
        return reply_with_commit(conversation, {paths[0]: build_task_source(blocked_by="nothing")})

    system.role_scripts["scaffolder"] = reply_as_scaffolder
    commit_and_drain(system, build_epic_files())
    assert sorted(index_merge_requests(system)) == ["a", "b"]
    assert len(system.list_turns("scaffolder")) == 3


def test_task_id_collision_loses_no_task_and_lost_response_duplicates_none(create_system):
    system = create_system(NO_DOCS_FILES)
    stop_tasks_at_planning(system)

    def reply_as_scaffolder(conversation):
        epic_id = "one" if "the epic `one`" in conversation.text else "two"
        path = build_task_path("setup", epic=epic_id)
        if "is taken" in conversation.prompt:
            unique_path = build_task_path(f"{epic_id}-setup", epic=epic_id)
            return reply_with_commit(conversation, {unique_path: build_task_source()}, removed_paths=[path])
        return reply_with_commit(conversation, {path: build_task_source()})

    system.role_scripts["scaffolder"] = reply_as_scaffolder
    system.gitlab.faults.lose_reply("POST", r"/merge_requests$")
    commit_and_drain(system, build_epic_files("one") | build_epic_files("two"))
    merge_requests = index_merge_requests(system)
    assert sorted(merge_requests) == ["setup", "two-setup"]
    assert len(list_project_resources(system)) == 2
    assert len(list_project_resources(system, "issues")) == 4
    assert all(merge_request.bot_notes for merge_request in merge_requests.values())


def test_edited_epic_is_split_by_diff(create_system):
    system = create_system(NO_DOCS_FILES)
    paths = {task_id: build_task_path(task_id, epic="e") for task_id in ("done", "amended", "dropped", "added")}
    initial_files = {paths[task_id]: build_task_source() for task_id in ("done", "amended", "dropped")}
    system.role_scripts["scaffolder"] = lambda conversation: reply_with_commit(conversation, initial_files)
    commit_and_drain(system, build_epic_files())
    index_merge_requests(system)["done"].merge()
    system.drain_queue()

    def reply_as_scaffolder(conversation):
        if "this task is merged" in conversation.prompt:
            return reply_with_commit(conversation, {paths["done"]: build_task_source()})
        files = {
            paths["done"]: build_task_source("Again."),
            paths["amended"]: build_task_source("Do it better."),
            paths["added"]: build_task_source(),
        }
        return reply_with_commit(conversation, files, removed_paths=[paths["dropped"]])

    system.role_scripts["scaffolder"] = reply_as_scaffolder
    commit_and_drain(system, build_epic_files(body="Do other things."))
    merge_requests = index_merge_requests(system, state="opened")
    assert "+Do other things." in system.list_turns("scaffolder")[1].prompt
    assert sorted(merge_requests) == ["added", "amended", "dropped"]
    assert len(list_project_resources(system)) == 4
    assert "Do it better." in merge_requests["amended"].get_json()["description"]
    assert "no longer needed" in merge_requests["dropped"].bot_notes[-1]
    assert "proposed for closing" in list_work_item_comments(system, "e")[-1]


def test_failed_split_is_reported_on_issue(create_system):
    system = create_system(NO_DOCS_FILES)
    commit_and_drain(system, {SPEC_PATH: SPEC})
    assert "No epic is committed" in list_work_item_comments(system, "checkout")[-1]


def test_spec_that_predates_connection_is_not_split(create_system):
    system = create_system(NO_DOCS_FILES | {SPEC_PATH: SPEC})
    commit_and_drain(system, {"other.txt": "x"})
    assert system.conversations == []


def test_split_with_issues_disabled_opens_merge_requests_and_comments_on_commit(create_system):
    system = create_system(NO_DOCS_FILES)
    system.api.put(f"/projects/{system.project.id}", json={"issues_enabled": False})
    stop_tasks_at_planning(system)
    files = {
        build_task_path("a", epic="e"): build_task_source(),
        build_task_path("b", epic="e"): build_task_source(blocked_by="a"),
    }
    system.role_scripts["scaffolder"] = lambda conversation: reply_with_commit(conversation, files)
    sha = commit_and_drain(system, build_epic_files())
    assert sorted(index_merge_requests(system)) == ["a", "b"]
    assert system.project.issues == {}
    [comment] = list_project_resources(system, f"repository/commits/{sha}/comments")
    assert "!1 `a`" in comment["note"]


def test_epic_with_confidential_issue_is_not_split(create_system):
    system = create_system(NO_DOCS_FILES | build_epic_files())
    commit_and_drain(system, {".slopkit/README.md": "Starts a sync.\n"})
    system.api.put(f"/projects/{system.project.id}/issues/1", json={"confidential": True}).raise_for_status()
    commit_and_drain(system, build_epic_files(body="Do other things."))
    assert system.conversations == []
