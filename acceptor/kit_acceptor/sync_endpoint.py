"""`POST /sync`: syncs the branch of the CI job that presents an ID token, and returns the result.

The project and the branch come from the signed token alone. A repeated request joins the same job, so a caller
polls by repeating it while the status is 202.
"""

import asyncio
import time
from pathlib import Path
from typing import Annotated

import jwt
import structlog
from fastapi import APIRouter, Header
from fastapi.responses import PlainTextResponse
from pydantic import Field, ValidationError

from kit_acceptor.id_tokens import ID_TOKEN_AUDIENCE, IdTokenVerifier, JobClaims
from kit_core.clock import Clock
from kit_core.domain.events import Event
from kit_core.domain.gitlab import User
from kit_core.domain.jobs import OPEN_JOB_STATES, JobRequest, Routing
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.errors import TransientError
from kit_core.policy.job_requests import build_sync_request
from kit_core.settings import Settings, load_settings
from kit_core.store.causes import get_cause_owner, get_cause_result
from kit_core.store.db import Database
from kit_core.store.events import RoutedEvent, record_events
from kit_core.store.projects import get_project_row

_LONG_POLL_SECONDS = 20.0  # below the idle timeout of common proxies
_POLL_INTERVAL_SECONDS = 0.25

log = structlog.get_logger()


class SyncEndpointSettings(Settings):
    gitlab_url: str | None = Field(None, pattern=r"^https?://", description="GitLab's address; /sync needs it.")
    ca_bundle: Path | None = Field(None, description="A PEM file of the authorities that sign GitLab's certificate.")


def create_sync_router(
    db: Database,
    clock: Clock,
    settings: SyncEndpointSettings | None = None,
    *,
    timeout_seconds: float = _LONG_POLL_SECONDS,
) -> APIRouter:
    settings = settings or load_settings(SyncEndpointSettings)
    verifier = IdTokenVerifier(settings.gitlab_url, settings.ca_bundle) if settings.gitlab_url else None
    router = APIRouter()

    @router.post("/sync")
    async def sync_branch(authorization: Annotated[str, Header()] = "") -> PlainTextResponse:
        if verifier is None:
            return _build_response(501, "The acceptor has no KIT_GITLAB_URL, so it cannot check ID tokens.")
        try:
            claims = await verifier.verify_token(authorization.partition(" ")[2].strip())
            if claims.ref_type != "branch":
                return _build_response(200, "Nothing to sync: this pipeline is not for a branch.")
            request = build_sync_request(claims.project_id, claims.ref, f"ci:{claims.job_id}")
            if not await _enqueue_sync(db, clock, claims, request):
                return _build_response(403, "This project is not connected to Kit Agency: run `kit connect`.")
            return await _wait_for_result(db, request, claims.ref, timeout_seconds)
        except jwt.PyJWTError as error:
            return _build_response(401, f"The ID token is refused: {error}. Its audience must be {ID_TOKEN_AUDIENCE}.")
        except ValidationError:
            return _build_response(401, "The ID token is refused: it is not a CI job's.")
        except TransientError as error:
            log.warning("Sync request failed", error=str(error))  # the error can name internal hosts
            return _build_response(
                503, "Postgres or GitLab's signing keys cannot be read. The acceptor's log has details."
            )

    return router


async def _enqueue_sync(db: Database, clock: Clock, claims: JobClaims, request: JobRequest) -> bool:
    """Enqueue `request` unless it has a job already. Returns False if its project is not connected."""
    event = Event(
        summary=f"CI job {claims.job_id} asks to sync {claims.ref}",
        project_id=claims.project_id,
        lane=request.lane,
        actor=User(None, claims.user_login),
    )
    routing = Routing(Reason(ReasonCode.CI_SYNC_REQUEST), (request,))
    async with db.begin() as conn:
        # On a shared GitLab, any project can get a token for our audience.
        if await get_project_row(conn, claims.project_id) is None:
            return False
        if await get_cause_owner(conn, request.project_id, request.lane, request.causes[0].key) is None:
            delivery_id = f"ci:{claims.project_id}:{claims.job_id}"
            await record_events(conn, [RoutedEvent(event, routing, "ci", delivery_id)], clock())
    return True


async def _wait_for_result(db: Database, request: JobRequest, branch: str, timeout_seconds: float) -> PlainTextResponse:
    deadline = time.monotonic() + timeout_seconds
    cause_id = (request.project_id, request.lane, request.causes[0].key)
    while True:
        async with db.begin() as conn:
            job = await get_cause_owner(conn, *cause_id)
            if job is None or job.state not in OPEN_JOB_STATES:
                results_by_branch = await get_cause_result(conn, *cause_id) or {}
                break
        if time.monotonic() >= deadline:
            return _build_response(202, f"The sync is {job.state}. {job.reason}")
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    if result := results_by_branch.get(branch):
        return _build_response(200 if result["valid"] else 422, "\n".join(result["lines"]))
    return _build_response(500, f"The sync did not run: {(job and job.reason) or 'its job is no longer kept'}")


def _build_response(status_code: int, text: str) -> PlainTextResponse:
    return PlainTextResponse(f"{text.strip()}\n", status_code)
