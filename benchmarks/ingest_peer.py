"""The baseline for `ingest.py`: FastAPI checks the token, parses the body, and enqueues it with pgqueuer on asyncpg.

It does no routing and keeps no record of events.
"""

import hmac
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import asyncpg
import orjson
import uvicorn
from fastapi import FastAPI, Request, Response
from pgqueuer import Queries


@asynccontextmanager
async def open_queue(app: FastAPI) -> AsyncIterator[None]:
    async with asyncpg.create_pool(os.environ["KIT_DATABASE_URL"]) as pool:
        app.state.queries = Queries.from_asyncpg_pool(pool)
        await app.state.queries.install()
        yield


app = FastAPI(lifespan=open_queue)
SECRET = os.environ["KIT_WEBHOOK_SECRET"]


@app.post("/webhook")
async def receive_webhook(request: Request) -> Response:
    if not hmac.compare_digest(request.headers["x-gitlab-token"], SECRET):
        return Response(status_code=401)
    body = await request.body()
    kind = orjson.loads(body)["object_kind"]
    await app.state.queries.enqueue(kind, body, dedupe_key=request.headers["idempotency-key"])
    return Response(b'{"outcome":"queued"}', media_type="application/json")


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[-1]), access_log=False, log_level="warning")
