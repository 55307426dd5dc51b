"""Tests of the simulator's webhook delivery and fault injection."""

import base64
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from standardwebhooks import Webhook

from kit_simulator.gitlab.webhooks import compute_signature

SIGNING_TOKEN = "whsec_" + base64.b64encode(bytes(range(32))).decode()


def create_issue(simulated_project, title="An issue"):
    return simulated_project.bot.post("issues", json={"title": title})


def consume_titles(simulated_project):
    return [event["object_attributes"]["title"] for event in simulated_project.consume_events()]


def test_the_signature_matches_a_known_vector():
    signature = compute_signature(
        SIGNING_TOKEN, "00000000-0000-4000-8000-000000000001", "1700000000", b'{"object_kind":"push"}'
    )
    assert signature == "v1,3VCXQKIG7oOGPWkhIqMsZaWIykLfiM2hGtH2mE9wXwo="


def test_a_delivery_carries_both_kinds_of_authentication_and_the_api_returns_neither(simulated_project):
    edited = simulated_project.maintainer.put(
        f"hooks/{simulated_project.hook.id}", json={"signing_token": SIGNING_TOKEN}
    )
    assert edited.json()["signing_token_present"]
    assert "whsec" not in edited.text
    assert "secret" not in edited.text
    create_issue(simulated_project)
    [delivery] = simulated_project.consume_deliveries()
    assert Webhook(SIGNING_TOKEN).verify(delivery.body, delivery.headers)["object_kind"] == "issue"
    assert delivery.headers["X-Gitlab-Token"] == "secret"
    assert delivery.status == 200
    assert delivery.response == "received"


@pytest.mark.parametrize(
    ("date_form", "expected_format"), [("iso", "%Y-%m-%dT%H:%M:%S.000Z"), ("legacy", "%Y-%m-%d %H:%M:%S UTC")]
)
def test_payloads_use_either_date_form(
    simulator_harness, gitlab_simulator, simulated_project, date_form, expected_format
):
    gitlab_simulator.settings.date_form = date_form
    create_issue(simulated_project)
    created_at = simulated_project.consume_events()[0]["object_attributes"]["created_at"]
    assert created_at == simulator_harness.clock.now.strftime(expected_format)


def test_open_event_has_no_label_changes_and_a_no_op_update_has_no_changes(simulated_project):
    simulated_project.open_merge_request(labels="a", client=simulated_project.bot)
    simulated_project.bot.put("merge_requests/1", json={"add_labels": "b"})
    simulated_project.bot.put("merge_requests/1", json={"add_labels": "b"})
    opened, labelled, unchanged = simulated_project.consume_events("merge_request")
    assert [label["title"] for label in opened["labels"]] == ["a"]
    assert "labels" not in opened["changes"]
    assert [label["title"] for label in labelled["changes"]["labels"]["current"]] == ["a", "b"]
    assert unchanged["changes"] == {}
    assert unchanged["user"]["username"] == "bot"


def test_an_edit_names_the_notes_author_and_internal_notes_have_their_own_event(simulated_project):
    create_issue(simulated_project)
    note = simulated_project.bot.post("issues/1/notes", json={"body": "Hidden", "internal": True}).json()
    for _ in range(2):
        simulated_project.maintainer.put(f"issues/1/notes/{note['id']}", json={"body": "Edited"})
    _, created, edited = simulated_project.consume_deliveries()
    assert created.event == "Confidential Note Hook"
    assert created.payload["event_type"] == "confidential_note"
    assert edited.payload["object_attributes"]["action"] == "update"
    assert edited.payload["user"]["username"] == "bot"
    assert simulated_project.guest.get("issues/1/notes").json() == []


def test_test_delivery_sends_real_data_as_the_requesting_user(simulated_project):
    test_path = f"hooks/{simulated_project.hook.id}/test/note_events"
    assert simulated_project.maintainer.post(test_path).status_code == 422
    create_issue(simulated_project)
    simulated_project.bot.post("issues/1/notes", json={"body": "From the bot"})
    simulated_project.consume_events()
    assert [simulated_project.maintainer.post(test_path).status_code for _ in range(5)] == [201, 201, 201, 201, 429]
    event = simulated_project.consume_events()[0]
    assert event["user"]["username"] == "maintainer"
    assert event["object_attributes"]["author_id"] == simulated_project.users.bot.id


def test_a_failed_delivery_is_not_retried_but_can_be_resent_under_its_key(simulated_project, hook_receiver_url):
    simulated_project.hook.url = f"{hook_receiver_url}/503"
    create_issue(simulated_project)
    [failed] = simulated_project.consume_deliveries()
    [logged] = simulated_project.maintainer.get(
        f"hooks/{simulated_project.hook.id}/events?status=server_failure"
    ).json()
    simulated_project.maintainer.post(f"hooks/{simulated_project.hook.id}/events/{logged['id']}/resend")
    [resent] = simulated_project.consume_deliveries()
    assert resent.headers["Idempotency-Key"] == failed.headers["Idempotency-Key"]
    assert resent.headers["X-Gitlab-Webhook-UUID"] != failed.headers["X-Gitlab-Webhook-UUID"]


def test_the_fourth_failure_disables_a_hook_for_a_minute(
    simulator_harness, gitlab_simulator, simulated_project, hook_receiver_url
):
    gitlab_simulator.settings.auto_disable_hooks = True
    simulated_project.hook.url = f"{hook_receiver_url}/401"
    for title in "abcde":
        create_issue(simulated_project, title)
    assert consume_titles(simulated_project) == list("abcd")
    assert simulated_project.maintainer.get("hooks").json()[0]["alert_status"] == "temporarily_disabled"
    simulator_harness.clock.advance(seconds=61)
    simulated_project.hook.url = f"{hook_receiver_url}/200"
    create_issue(simulated_project, "f")
    assert consume_titles(simulated_project) == ["f"]
    assert simulated_project.hook.failure_count == 0


def test_local_urls_can_be_refused_on_saving_and_on_delivery(gitlab_simulator, simulated_project, hook_receiver_url):
    gitlab_simulator.settings.allow_local_webhooks = False
    response = simulated_project.maintainer.post("hooks", json={"url": f"{hook_receiver_url}/200"})
    assert response.status_code == 422
    assert response.json() == {"error": "Invalid url given"}
    create_issue(simulated_project)
    assert "URL is blocked" in simulated_project.consume_deliveries()[0].error


@pytest.mark.parametrize(
    ("fault", "expected_titles"), [("drop_hooks", "b"), ("repeat_hooks", "aab"), ("reorder_hooks", "ba")]
)
def test_deliveries_can_be_dropped_repeated_and_reordered(gitlab_simulator, simulated_project, fault, expected_titles):
    getattr(gitlab_simulator.faults, fault)(**({"seconds": 60} if fault == "reorder_hooks" else {}))
    create_issue(simulated_project, "a")
    create_issue(simulated_project, "b")
    assert consume_titles(simulated_project) == list(expected_titles)


def test_injected_failure_applies_only_to_its_user_and_has_no_effect(gitlab_simulator, simulated_project):
    gitlab_simulator.faults.fail("POST", "/issues$", status=429, retry_after=7, user=simulated_project.users.bot)
    assert simulated_project.guest.post("issues", json={"title": "x"}).status_code == 201
    response = create_issue(simulated_project)
    assert response.status_code == 429
    assert response.headers["Retry-After"] == "7"
    assert len(simulated_project.project.issues) == 1
    logged = gitlab_simulator.requests[-1]
    assert logged.method == "POST"
    assert logged.username == "bot"
    assert logged.status == 429
    assert create_issue(simulated_project).status_code == 201


def test_a_write_takes_effect_although_its_reply_is_lost(gitlab_simulator, simulated_project):
    gitlab_simulator.faults.lose_reply("POST", "/issues$")
    with pytest.raises(httpx.TransportError):
        create_issue(simulated_project)
    assert len(simulated_project.bot.get("issues").json()) == 1


def test_hanging_request_blocks_no_other_and_resumes_when_the_fault_is_cancelled(gitlab_simulator, simulated_project):
    fault = gitlab_simulator.faults.hang("POST", "/issues$")
    with ThreadPoolExecutor() as pool:
        pending_response = pool.submit(create_issue, simulated_project)
        fault.wait()
        assert simulated_project.maintainer.get("issues").json() == []
        fault.cancel()
        assert pending_response.result().status_code == 201


def test_before_fault_runs_its_action_before_the_request(gitlab_simulator, simulated_project):
    sha = simulated_project.open_merge_request()["sha"]
    gitlab_simulator.faults.before(
        "POST", "/approve$", lambda: simulated_project.commit_files("feature", {"late": "1"})
    )
    assert simulated_project.bot.post("merge_requests/1/approve", json={"sha": sha}).status_code == 409


def test_a_merge_request_can_lag_behind_its_creation_and_a_push(gitlab_simulator, simulated_project):
    preparation_fault = gitlab_simulator.faults.lag_preparation()
    opened = simulated_project.open_merge_request()
    assert opened["detailed_merge_status"] == "preparing"
    assert opened["diff_refs"] is None
    assert simulated_project.consume_events("merge_request") == []
    preparation_fault.cancel()
    assert len(simulated_project.consume_events("merge_request")) == 1

    old_sha = simulated_project.get_merge_request()["sha"]
    head_fault = gitlab_simulator.faults.lag_head()
    new_sha = simulated_project.commit_files("feature", {"late": "1"})
    assert simulated_project.get_merge_request()["sha"] == old_sha
    assert simulated_project.consume_events("merge_request") == []
    head_fault.cancel()
    assert simulated_project.consume_events()[0]["object_attributes"]["last_commit"]["id"] == new_sha
    assert simulated_project.get_merge_request()["sha"] == new_sha


def test_random_faults_repeat_with_their_seed(gitlab_simulator, simulated_project):
    def collect_statuses(seed):
        gitlab_simulator.faults.clear()
        gitlab_simulator.faults.randomize(seed, user="bot", fail=0.3, rate_limit=0.2)
        assert simulated_project.guest.get("issues").status_code == 200
        return [simulated_project.bot.get("issues").status_code for _ in range(30)]

    first_statuses = collect_statuses(1)
    assert collect_statuses(1) == first_statuses
    assert collect_statuses(2) != first_statuses
    assert {200, 429} < set(first_statuses)


def test_notes_can_be_rate_limited(simulator_harness, gitlab_simulator, simulated_project):
    gitlab_simulator.settings.notes_per_minute = 1
    create_issue(simulated_project)
    assert [simulated_project.bot.post("issues/1/notes?body=x").status_code for _ in range(2)] == [201, 429]
    simulator_harness.clock.advance(minutes=1)
    assert simulated_project.bot.post("issues/1/notes?body=x").status_code == 201
