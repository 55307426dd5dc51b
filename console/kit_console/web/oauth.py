"""The GitLab OAuth client. It reads a user's identity and project permissions with that user's own token."""

import ssl
import time
from bisect import bisect_right
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx
from authlib.integrations.base_client import OAuthError
from authlib.integrations.httpx_client import AsyncOAuth2Client

from kit_console.web.settings import ConsoleSettings
from kit_core.domain.gitlab import DEVELOPER_ACCESS
from kit_core.errors import KitError, TransientError

PROJECT_PAGE_SIZE = 100
_REPORTER_ACCESS = 20
_PERMISSION_CACHE_SECONDS = 60
_DEFAULT_TOKEN_LIFETIME_SECONDS = 7200
_REQUEST_TIMEOUT_SECONDS = 10


class TokenRejectedError(Exception):
    """GitLab no longer accepts the user's token."""


class GitLabUnavailableError(TransientError):
    """GitLab could not be queried about a user's access."""


@dataclass(frozen=True, slots=True)
class ProjectPermissions:
    readable_project_ids: frozenset[int]  # the user is at least a Reporter
    controllable_project_ids: frozenset[int]  # the user is at least a Developer


class UserToken(NamedTuple):
    username: str
    access_token: str
    lifetime_seconds: int


class _CachedPermissions(NamedTuple):
    expiry_time: float  # of `time.monotonic`
    project_ids: Sequence[int]
    permissions: ProjectPermissions


class GitLabOAuthClient:
    def __init__(self, settings: ConsoleSettings, redirect_uri: str) -> None:
        assert settings.gitlab_url and settings.oauth_client_secret
        self._gitlab_url = settings.gitlab_url.rstrip("/")
        try:
            self._ssl_context = ssl.create_default_context(cafile=settings.ca_bundle)
        except OSError as error:
            raise KitError(f"KIT_CA_BUNDLE cannot be read: {error}") from None
        self._client_options: dict[str, Any] = {
            "client_id": settings.oauth_client_id,
            "client_secret": settings.oauth_client_secret.get_secret_value(),
            "redirect_uri": redirect_uri,
            "scope": "openid read_api",
            "code_challenge_method": "S256",
        }
        self._cache_by_token: dict[str, _CachedPermissions] = {}

    @asynccontextmanager
    async def _open_client(self, access_token: str | None = None) -> AsyncIterator[Any]:
        """Yield an HTTP client, and translate its errors to KitError, TokenRejectedError or GitLabUnavailableError."""
        token = {"access_token": access_token, "token_type": "Bearer"} if access_token else None
        try:
            async with AsyncOAuth2Client(
                **self._client_options, token=token, verify=self._ssl_context, timeout=_REQUEST_TIMEOUT_SECONDS
            ) as client:
                yield client
        except OAuthError as error:
            raise KitError(f"GitLab refused the sign-in: {error.error}") from None
        except httpx.HTTPStatusError as error:
            status_code = error.response.status_code
            if status_code in (401, 403):
                raise TokenRejectedError from None
            raise GitLabUnavailableError(f"The access check failed: GitLab returned HTTP {status_code}") from None
        except (httpx.HTTPError, ValueError) as error:
            cause = str(error) or type(error).__name__
            raise GitLabUnavailableError(f"The access check in GitLab failed: {cause}") from None

    async def build_authorization_url(self, state: str, code_verifier: str) -> str:
        async with self._open_client() as client:
            url, _ = client.create_authorization_url(f"{self._gitlab_url}/oauth/authorize", state, code_verifier)
        return str(url)

    async def exchange_code(self, code: str, code_verifier: str) -> UserToken:
        """Exchange the authorization `code` for an access token, and read the username that it belongs to."""
        async with self._open_client() as client:
            token = await client.fetch_token(f"{self._gitlab_url}/oauth/token", code=code, code_verifier=code_verifier)
            claims = (await client.get(f"{self._gitlab_url}/oauth/userinfo")).raise_for_status().json()
        lifetime_seconds = token.get("expires_in") or _DEFAULT_TOKEN_LIFETIME_SECONDS
        return UserToken(claims["nickname"], token["access_token"], lifetime_seconds)

    async def revoke_token(self, access_token: str) -> None:
        self._cache_by_token.pop(access_token, None)
        with suppress(KitError):  # the caller deletes the cookie regardless, and the token expires
            async with self._open_client() as client:
                await client.revoke_token(f"{self._gitlab_url}/oauth/revoke", access_token)

    async def get_permissions(
        self, access_token: str, project_ids: Sequence[int], *, should_refresh: bool
    ) -> ProjectPermissions:
        """Return the user's permissions in `project_ids`, which must be sorted.

        Unless `should_refresh`, the result may be up to `_PERMISSION_CACHE_SECONDS` old.
        """
        now = time.monotonic()
        self._cache_by_token = {
            token: entry for token, entry in self._cache_by_token.items() if entry.expiry_time > now
        }
        cached = self._cache_by_token.get(access_token)
        if cached and cached.project_ids == project_ids and not should_refresh:
            return cached.permissions
        async with self._open_client(access_token) as client:
            readable_ids = await self._filter_by_access_level(client, _REPORTER_ACCESS, project_ids)
            controllable_ids = await self._filter_by_access_level(client, DEVELOPER_ACCESS, sorted(readable_ids))
        permissions = ProjectPermissions(readable_ids, controllable_ids)
        self._cache_by_token[access_token] = _CachedPermissions(
            now + _PERMISSION_CACHE_SECONDS, project_ids, permissions
        )
        return permissions

    async def _filter_by_access_level(
        self, client: Any, min_access_level: int, project_ids: Sequence[int]
    ) -> frozenset[int]:
        """Return those of the sorted `project_ids` in which the user has at least `min_access_level`.

        Each page starts at the next unchecked id, so thousands of other memberships add few requests.
        """
        accessible_ids: set[int] = set()
        unchecked_ids = project_ids
        query = {"min_access_level": min_access_level, "order_by": "id", "sort": "asc", "per_page": PROJECT_PAGE_SIZE}
        while unchecked_ids:
            response = await client.get(
                f"{self._gitlab_url}/api/v4/projects", params={**query, "id_after": unchecked_ids[0] - 1}
            )
            page = response.raise_for_status().json()
            page_ids = {project["id"] for project in page if project.get("repository_access_level") != "disabled"}
            accessible_ids |= page_ids.intersection(unchecked_ids)
            if len(page) != PROJECT_PAGE_SIZE:
                break
            unchecked_ids = unchecked_ids[bisect_right(unchecked_ids, page[-1]["id"]) :]
        return frozenset(accessible_ids)
