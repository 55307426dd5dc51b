"""Verifies the ID token with which a CI job proves its project and ref."""

import asyncio
import ssl
import time
from math import inf
from pathlib import Path

import httpx
import jwt
import structlog
from pydantic import BaseModel, Field

from kit_core.errors import TransientError

_KEY_CACHE_SECONDS = 3600
_MIN_FETCH_INTERVAL_SECONDS = 10  # any caller can name an unknown key, and so request a fetch
_FETCH_TIMEOUT_SECONDS = 10
_CLOCK_SKEW_SECONDS = 10
ID_TOKEN_AUDIENCE = "kit-agency"

log = structlog.get_logger()


class JobClaims(BaseModel):
    project_id: int = Field(gt=0, lt=2**63)
    job_id: int
    ref: str = Field(max_length=1000)
    ref_type: str
    user_login: str = ""


class IdTokenVerifier:
    """Verifies tokens against the signing keys of the GitLab at `url`, and caches those keys."""

    def __init__(self, url: str, ca_bundle: Path | None) -> None:
        self._url = url.rstrip("/")
        self._ca_bundle = ca_bundle
        self._issuers = [self._url]
        self._keys_by_id: dict[str | None, jwt.PyJWK] = {}
        self._requested_at = self._fetched_at = -inf
        self._fetch_lock = asyncio.Lock()

    async def verify_token(self, token: str) -> JobClaims:
        """Return the claims of `token`.

        Raises PyJWTError for an invalid token, ValidationError for one that is not a CI job's, and TransientError if
        its key is unknown and GitLab's keys cannot be fetched.
        """
        key_id = jwt.get_unverified_header(token).get("kid")
        async with self._fetch_lock:
            is_stale = key_id not in self._keys_by_id or time.monotonic() > self._fetched_at + _KEY_CACHE_SECONDS
            if is_stale and time.monotonic() > self._requested_at + _MIN_FETCH_INTERVAL_SECONDS:
                await self._fetch_keys()
        if key_id not in self._keys_by_id:
            if self._fetched_at < self._requested_at:
                raise TransientError(f"GitLab's signing keys cannot be read from {self._url}")
            raise jwt.InvalidTokenError("it is not signed with one of GitLab's keys")
        payload = jwt.decode(
            token,
            self._keys_by_id[key_id],
            algorithms=["RS256"],
            audience=ID_TOKEN_AUDIENCE,
            issuer=self._issuers,
            leeway=_CLOCK_SKEW_SECONDS,
            options={"require": ["exp", "iss", "aud"]},
        )
        return JobClaims.model_validate(payload)

    async def _fetch_keys(self) -> None:
        """Fetch the keys from the configured URL. The issuer is GitLab's public URL, which may be unreachable."""
        self._requested_at = time.monotonic()
        try:
            verify = ssl.create_default_context(cafile=self._ca_bundle) if self._ca_bundle else True
            async with httpx.AsyncClient(base_url=self._url, verify=verify, timeout=_FETCH_TIMEOUT_SECONDS) as client:
                discovery = (await client.get("/.well-known/openid-configuration")).raise_for_status().json()
                key_set = (await client.get("/oauth/discovery/keys")).raise_for_status().json()
            keys = jwt.PyJWKSet.from_dict(key_set).keys
            self._keys_by_id = {key.key_id: key for key in keys if key.key_type == "RSA"}
            self._issuers = [self._url, discovery["issuer"]]
        except (httpx.HTTPError, jwt.PyJWTError, OSError, ValueError, KeyError) as error:
            log.warning("GitLab's signing keys cannot be read", error=str(error))
        else:
            self._fetched_at = time.monotonic()
