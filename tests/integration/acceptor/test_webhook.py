"""`POST /webhook` authenticates, validates, deduplicates and stores each delivery."""

import asyncio
import base64
import hmac
import json
import time
from pathlib import Path

import pytest
from sqlalchemy import text

from kit_acceptor.settings import AcceptorSettings
from kit_core.errors import KitError
from kit_core.settings import load_settings
from kit_core.store import causes, projects, schema
from kit_core.store.db import Database
from kit_core.store.key_value import INSTALLATION_SCOPE, put_value
from kit_core.store.keys import OWN_ACCOUNT_IDS_KEY
from tests.support.acceptor import create_acceptor_client, post_webhook, post_webhook_and_get_outcome
from tests.support.job_queue import claim_jobs, end_job, fetch_rows, get_time_after, run_in_transaction
from tests.support.webhooks import ACCEPTOR_SECRET, build_label_change_payload, build_note_payload

SAMPLES_DIRECTORY = Path(__file__).parents[4] / "shared/gitlab-samples/webhooks"
SIGNING_KEYS = [bytes(range(32)), bytes(range(1, 33))]
SIGNING_TOKENS = ",".join("whsec_" + base64.b64encode(key).decode() for key in SIGNING_KEYS)


def build_signature_headers(key, body, age_seconds=0):
    timestamp = str(int(time.time()) - age_seconds)
    signature = base64.b64encode(hmac.digest(key, f"id.{timestamp}.".encode() + body, "sha256")).decode()
    return {"webhook-id": "id", "webhook-timestamp": timestamp, "webhook-signature": f"v1,AAAA v1,{signature}"}


@pytest.fixture
def client(db):
    return create_acceptor_client(db)


async def test_mention_is_committed_before_response(db, client):
    response_body = (await post_webhook(client, build_note_payload())).json()
    assert response_body.keys() == {"outcome", "reason", "jobs"}
    assert response_body["outcome"] == "queued"
    assert response_body["jobs"] == [{"role": "developer", "flow": "develop"}]
    [job], [event] = await claim_jobs(db), await fetch_rows(db, schema.events)
    assert job.lane == "!7"
    assert job.mention is True
    assert event.jobs == [job.id]
    assert event.actor == "maintainer"


async def test_response_lists_only_jobs_with_role(db, client):
    response_body = (await post_webhook(client, build_note_payload("@kit status"))).json()
    assert response_body["outcome"] == "queued"
    assert response_body["jobs"] == []
    assert len(await fetch_rows(db)) == 1


async def test_first_webhook_inserts_project_and_later_ones_use_stored_settings(db, client):
    assert await post_webhook_and_get_outcome(client, build_note_payload("@kit-security review")) == "ignored"
    project = await run_in_transaction(db, projects.find_project_row, "Demo/Shop")
    assert project.id == 1
    assert project.connected_at == get_time_after(-60)
    await run_in_transaction(db, projects.update_project, 1, roles={"security"})
    assert await post_webhook_and_get_outcome(client, build_note_payload("@kit-security review", id=2)) == "queued"
    await run_in_transaction(db, put_value, INSTALLATION_SCOPE, OWN_ACCOUNT_IDS_KEY, [2])
    assert await post_webhook_and_get_outcome(client, build_note_payload(id=3)) == "ignored"


async def test_redelivery_or_second_hook_creates_no_second_job(db):
    first_client, second_client = create_acceptor_client(db), create_acceptor_client(db)
    requests = [
        post_webhook_and_get_outcome(client, build_note_payload(), key)
        for client in (first_client, second_client)
        for key in ("a", "a", "b", None, None)
    ]
    assert sorted(await asyncio.gather(*requests)) == ["duplicate"] * 9 + ["queued"]
    assert len(await fetch_rows(db)) == 1
    assert len(await fetch_rows(db, schema.events)) == 10


async def test_label_removed_and_added_in_one_batch_runs_again(db, client):
    addition, removal = build_label_change_payload([], ["kit::task"]), build_label_change_payload(["kit::task"], [])
    await post_webhook(client, addition, "1")
    await end_job(db, *await claim_jobs(db))
    requests = [
        post_webhook_and_get_outcome(client, payload, str(key))
        for key, payload in enumerate([addition, removal, addition], 2)
    ]
    assert await asyncio.gather(*requests) == ["duplicate", "queued", "queued"]
    planner_job = (await fetch_rows(db))[-1]
    assert planner_job.role == "planner"
    assert len(await run_in_transaction(db, causes.list_job_causes, planner_job.id)) == 1


async def test_only_configured_secrets_are_accepted(db):
    client = create_acceptor_client(db, webhook_secret=f"the-next-secret, {ACCEPTOR_SECRET}")
    for token in (None, "", "wrong", ACCEPTOR_SECRET[:-1], "é".encode()):
        assert (await post_webhook(client, b"not even JSON", token=token)).status_code == 401
    assert await fetch_rows(db, schema.events) == []
    for token in (ACCEPTOR_SECRET, "the-next-secret"):
        assert (await post_webhook(client, build_note_payload(), token=token)).status_code == 200


async def test_signing_token_requires_valid_recent_signature(db):
    client, body = (
        create_acceptor_client(db, webhook_signing_token=SIGNING_TOKENS),
        json.dumps(build_note_payload()).encode(),
    )
    malformed_headers = {**build_signature_headers(SIGNING_KEYS[0], body), "webhook-timestamp": "nan"}
    for headers in (
        {},
        build_signature_headers(b"other", body),
        build_signature_headers(SIGNING_KEYS[0], body + b" "),
        build_signature_headers(SIGNING_KEYS[0], body, 600),
        malformed_headers,
    ):
        assert (await post_webhook(client, body, headers=headers)).status_code == 401
    outcomes = [
        await post_webhook_and_get_outcome(client, body, token=None, headers=build_signature_headers(key, body))
        for key in SIGNING_KEYS
    ]
    assert outcomes == ["queued", "duplicate"]


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({}, "Neither KIT_WEBHOOK_SECRET nor KIT_WEBHOOK_SIGNING_TOKEN is set"),
        ({"KIT_WEBHOOK_SECRET": " , "}, "Neither"),
        ({"KIT_WEBHOOK_SECRET": "x,the-rest-of-a-password"}, "KIT_WEBHOOK_SECRET: a comma separates"),
        ({"KIT_WEBHOOK_SIGNING_TOKEN": "whsec_!"}, "KIT_WEBHOOK_SIGNING_TOKEN: a signing token is"),
    ],
)
def test_settings_require_usable_secret(monkeypatch, variables, expected_message):
    for name in ("KIT_WEBHOOK_SECRET", "KIT_WEBHOOK_SIGNING_TOKEN"):
        monkeypatch.setenv(name, variables.get(name, ""))
    with pytest.raises(KitError, match=expected_message):
        load_settings(AcceptorSettings)


async def test_body_that_is_not_json_object_gets_400(client):
    for body in (b"", b"[]", b"null", b"{", b'{"a": "\xff"}', b'{"a":' * 100_000 + b"1" + b"}" * 100_000):
        assert (await post_webhook(client, body)).status_code == 400


async def test_oversized_or_infinite_body_gets_413(db):
    async def generate_infinite_body():
        while True:
            yield b" " * 100

    client = create_acceptor_client(db, webhook_max_bytes=1000)
    assert [(await post_webhook(client, body)).status_code for body in (b" " * 1001, generate_infinite_body())] == [
        413,
        413,
    ]
    assert await post_webhook_and_get_outcome(client, b"{}".ljust(1000)) == "ignored"


async def test_unknown_kinds_and_malformed_payloads_are_ignored_with_reason(client):
    malformed_payloads = [
        {},
        {"object_kind": []},
        {"object_kind": "wiki_page"},
        {**build_note_payload(), "project": {"id": 2**70}},
    ]
    for payload in [
        *malformed_payloads,
        {**build_note_payload(), "object_attributes": 5},
        build_note_payload(username="project_1_bot_ab12"),
    ]:
        response = await post_webhook(client, payload, key="long" * 2000 + repr(payload))
        assert response.status_code == 200
        assert response.json()["outcome"] == "ignored"
        assert bool(response.json()["reason"]) is True


async def test_mention_with_nul_or_lone_surrogate_is_queued(db, client):
    assert (
        await post_webhook_and_get_outcome(client, build_note_payload("@kit-developer \0", username="main\0tainer"))
        == "queued"
    )
    assert (
        await post_webhook_and_get_outcome(
            client, build_note_payload("@kit-developer \ud83d", id=2, username="gu\udc00est")
        )
        == "queued"
    )
    assert [event.actor for event in await fetch_rows(db, schema.events)] == ["maintainer", "gu?est"]


async def test_unstorable_event_does_not_fail_batch(db, client):
    async with db.begin() as conn:
        await conn.execute(text("ALTER TABLE jobs ADD CHECK (lane <> '!3')"))
    outcomes = await asyncio.gather(
        *(post_webhook_and_get_outcome(client, build_note_payload(iid=iid)) for iid in range(1, 6))
    )
    assert outcomes == ["queued", "queued", "ignored", "queued", "queued"]
    assert len(await fetch_rows(db, schema.events)) == 5


async def test_unavailable_database_gives_503_except_for_liveness(tmp_path, client):
    assert (await client.get("/readyz")).status_code == 200
    disconnected_client = create_acceptor_client(Database(f"postgresql:///kit?host={tmp_path}"))
    responses = await asyncio.gather(
        disconnected_client.get("/healthz"),
        disconnected_client.get("/readyz"),
        post_webhook(disconnected_client, build_note_payload()),
    )
    assert [response.status_code for response in responses] == [200, 503, 503]
    assert str(tmp_path) not in responses[1].text + responses[2].text


@pytest.mark.skipif(not SAMPLES_DIRECTORY.is_dir(), reason="needs the sample webhooks")
async def test_every_sample_is_stored_once(db, client):
    bodies = [path.read_bytes() for path in sorted(SAMPLES_DIRECTORY.glob("*.json"))]
    assert {await post_webhook_and_get_outcome(client, body) for body in bodies} >= {"queued", "ignored"}
    assert {await post_webhook_and_get_outcome(client, body) for body in bodies} == {"duplicate"}
    assert not [event for event in await fetch_rows(db, schema.events) if "could not be handled" in event.summary]
