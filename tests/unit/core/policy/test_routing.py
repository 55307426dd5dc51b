"""The jobs that each webhook payload requests."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit_core.gitlab.webhook import parse_webhook
from kit_core.policy.routing import RoutingConfig, route_event

SAMPLE_DIRECTORY = Path(__file__).parents[5] / "shared/gitlab-samples/webhooks"
PROJECT = {"id": 7, "path_with_namespace": "group/project", "default_branch": "main"}
USER = {"id": 1, "username": "maintainer"}
BOT = {"id": 5, "username": "project_7_bot_abc123"}


def build_label_objects(labels):
    return [{"title": label} for label in labels]


def build_change(labels, previous=None, action="update", user=USER, kind="merge_request", **attributes):
    changes = (
        {}
        if previous is None
        else {"labels": {"previous": build_label_objects(previous), "current": build_label_objects(labels)}}
    )
    attributes = {"iid": 3, "action": action, "target_branch": "main", "last_commit": {"id": "a" * 40}} | attributes
    return {
        "object_kind": kind,
        "user": user,
        "project": PROJECT,
        "labels": build_label_objects(labels),
        "changes": changes,
        "object_attributes": attributes,
    }


def build_note(text, labels=(), user=USER, **attributes):
    attributes = {"id": 9, "note": text, "noteable_type": "MergeRequest", "action": "create"} | attributes
    return {
        "object_kind": "note",
        "user": user,
        "project": PROJECT,
        "object_attributes": attributes,
        "merge_request": {"iid": 3, "labels": build_label_objects(labels)},
    }


def build_push(branch, *paths):
    commits = [{"added": list(paths)}]
    return {
        "object_kind": "push",
        "project": PROJECT,
        "user_username": "maintainer",
        "ref": f"refs/heads/{branch}",
        "after": "b" * 40,
        "commits": commits,
        "total_commits_count": 1,
    }


def format_routed_jobs(payload, **config_fields):
    routing = route_event(parse_webhook(payload), RoutingConfig(**config_fields))
    assert routing.reason
    return " ".join(f"{job.role}/{job.flow}" if job.role else job.flow for job in routing.jobs)


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (build_change(["kit::task"], []), "planner/plan"),
        (build_change(["kit::spec"], action="open"), "scaffolder/scaffold"),
        (build_change(["kit::docs", "status::changes-requested"], ["kit::docs"]), "documenter/document"),
        (build_change(["status::review", "status::testing"], ["status::testing"]), "reviewer/review"),
        (build_change(["status::blocked", "kit::task"], ["status::blocked"]), "reconcile"),
        (build_change(["kit::task"], ["kit::task", "status::blocked"]), "reconcile"),
        (build_change(["status::blocked", "status::review"], ["status::blocked"]), "reviewer/review"),
        (build_change(["status::blocked", "status::review"], ["status::blocked"], user=BOT), "reconcile"),
        (build_change(["status::unheard-of", "bug"], []), ""),
        (build_change(["kit::task"]), ""),
        (build_change(["kit::task"], [], user=BOT), ""),
        (build_change(["kit::task"], [], user={"id": 6, "username": "Kit-Developer"}), ""),
        (build_change(["kit::task"], user=BOT, oldrev="c" * 40), "reconcile"),
        (build_change(["kit::spec"], action="merge", user=BOT), "halt default_branch_update scaffolder/split"),
        (build_change(["kit::epic"], action="merge"), "halt default_branch_update scaffolder/epic-split"),
        (build_change(["kit::docs"], action="merge"), "halt default_branch_update"),
        (build_change([], action="merge"), "default_branch_update documenter/docs"),
        (build_change([], action="merge", target_branch="release"), ""),
        (build_change(["kit::task"], [], kind="issue"), "issue_to_task"),
        (build_note("@kit-tester and @KIT-Reviewer."), "tester/test reviewer/review"),
        (build_note("@kit-tester", action="update"), ""),
        (build_note("@kit-tester", internal=True), ""),
        (build_note("@kit-tester", user=BOT), ""),
        (build_note("Looks odd.", ["status::review"]), "reconcile reviewer/review"),
        (build_note("@colleague what do you think?", ["status::review"]), ""),
        (build_note("Looks odd."), ""),
        (build_note("Why?", type="DiscussionNote"), "reconcile"),
        (build_note("@kit why", ["status::review"]), "command"),
        (build_note("@kit-develper fix it", ["status::review"]), "command"),
        (build_push("main", "src/a.py"), "default_branch_update documenter/docs"),
        (build_push("main", ".slopkit/specs/a/SPEC.md"), "default_branch_update scaffolder/split"),
        (build_push("topic", ".slopkit/specs/a/SPEC.md"), "sync"),
        (build_push("topic", "src/a.py"), ""),
        ({"object_kind": "wiki_page", "project": PROJECT}, ""),
    ],
)
def test_webhook_is_routed_to_its_jobs(payload, expected):
    assert format_routed_jobs(payload) == expected


def test_routing_config_adds_roles_and_filters_events():
    assert (
        format_routed_jobs(build_note("@kit-security review this"), roles=frozenset({"security"})) == "security/answer"
    )
    assert format_routed_jobs(build_change(["status::review"], []), kinds_only=True) == ""
    assert format_routed_jobs(build_note("@kit-tester", author_id=8), own_account_ids=frozenset({8})) == ""


def test_merge_and_its_push_request_the_same_jobs():
    merge, push = build_change([], action="merge", merge_commit_sha="b" * 40), build_push("main", "a")
    assert (
        route_event(parse_webhook(merge), RoutingConfig()).jobs
        == route_event(parse_webhook(push), RoutingConfig()).jobs
    )


SAMPLE_JOBS = {
    "drone__note__diff-note": "reconcile",
    "woodpecker__merge_request__merge": "default_branch_update documenter/docs",
    "drone__push__from-merge": "default_branch_update documenter/docs",
    "go-gitlab__pipeline__finished": "pipeline",
}


@pytest.mark.skipif(not SAMPLE_DIRECTORY.is_dir(), reason="needs the sample payloads")
def test_sample_webhooks_are_routed():
    payloads = {path.stem: json.loads(path.read_bytes()) for path in SAMPLE_DIRECTORY.glob("*.json")}
    jobs_by_sample = {name: format_routed_jobs(payload) for name, payload in payloads.items()}
    assert {name: jobs for name, jobs in jobs_by_sample.items() if jobs} == SAMPLE_JOBS
    unparsed_names = [name for name, payload in payloads.items() if "unexpected" in parse_webhook(payload).summary]
    assert unparsed_names == ["go-gitlab__merge_request__group-hook-merge"]  # its payload names no merge request


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.text(), children, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from([build_change(["kit::task"], []), build_note("@kit-tester"), build_push("main", "a")]), st.data()
)
def test_malformed_payload_is_routed_without_an_exception(payload, data):
    container = payload = copy.deepcopy(payload)
    key = data.draw(st.sampled_from(sorted(container)))
    while isinstance(container[key], dict) and container[key] and data.draw(st.booleans()):
        container = container[key]
        key = data.draw(st.sampled_from(sorted(container)))
    container[key] = data.draw(JSON_VALUES)
    assert route_event(parse_webhook(payload), RoutingConfig()).reason


def test_every_edit_of_a_work_item_note_is_a_new_cause():
    def get_cause_key(text, updated_at):
        payload = build_note(text, action="update", updated_at=updated_at)
        payload["merge_request"]["description"] = "<!-- kit item=export -->"
        [job] = route_event(parse_webhook(payload), RoutingConfig()).jobs
        return job.causes[0].key

    assert get_cause_key("12", "10:00") == get_cause_key("12", "10:00")
    assert len({get_cause_key("12", "10:00"), get_cause_key("21", "10:00"), get_cause_key("12", "10:05")}) == 3
