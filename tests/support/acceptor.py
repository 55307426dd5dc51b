"""An in-process HTTP client for the acceptor."""

import json

import httpx

from kit_acceptor.app import create_acceptor_app
from kit_acceptor.settings import AcceptorSettings
from tests.support.job_queue import NOW
from tests.support.webhooks import ACCEPTOR_SECRET


def create_acceptor_client(db, **settings):
    app = create_acceptor_app(db, AcceptorSettings(**{"webhook_secret": ACCEPTOR_SECRET, **settings}), lambda: NOW)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://acceptor")


async def post_webhook(client, payload, key=None, token=ACCEPTOR_SECRET, headers=None):
    """Post `payload`, a dictionary or a raw body, with the idempotency `key`. A header that is None is omitted."""
    all_headers = {"X-Gitlab-Token": token, "Idempotency-Key": key, **(headers or {})}
    content = json.dumps(payload).encode() if isinstance(payload, dict) else payload
    headers = {name: value for name, value in all_headers.items() if value is not None}
    return await client.post("/webhook", content=content, headers=headers)


async def post_webhook_and_get_outcome(client, *args, **options):
    response = await post_webhook(client, *args, **options)
    assert response.status_code == 200
    return response.json()["outcome"]
