"""The OpenID provider: the authorization code flow with PKCE. The sign-in page selects a user without a password."""

import base64
import hashlib
import secrets
import time
from datetime import timedelta
from typing import Any

from starlette.datastructures import URL
from starlette.responses import RedirectResponse, Response

from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal
from kit_simulator.gitlab.identity import AuthorizationGrant
from kit_simulator.gitlab.rendering import render_page
from kit_simulator.gitlab.routing import RequestContext, build_json_response, register_route, require_found
from kit_simulator.gitlab.state import GitLabState
from kit_simulator.gitlab.users import User

SCOPES = ("api", "read_api", "read_user", "read_repository", "write_repository", "openid", "profile", "email")
ACCESS_TOKEN_LIFETIME_SECONDS = 7200
ID_TOKEN_LIFETIME_SECONDS = 120


@register_route("GET", r"/\.well-known/openid-configuration")
def get_openid_configuration(context: RequestContext) -> Json:
    url = context.instance.url
    return {
        "issuer": url,
        "authorization_endpoint": f"{url}/oauth/authorize",
        "token_endpoint": f"{url}/oauth/token",
        "userinfo_endpoint": f"{url}/oauth/userinfo",
        "jwks_uri": f"{url}/oauth/discovery/keys",
        "scopes_supported": SCOPES,
        "response_types_supported": ["code"],
        "grant_types_supported": ["authorization_code"],
        "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"],
        "subject_types_supported": ["public"],
        "id_token_signing_alg_values_supported": ["RS256"],
        "code_challenge_methods_supported": ["plain", "S256"],
    }


@register_route("GET", "/oauth/discovery/keys")
def get_signing_keys(context: RequestContext) -> Json:
    return context.instance.identity.get_public_keys()


@register_route("GET POST", "/oauth/authorize")
def authorize_client(context: RequestContext) -> Response:
    """Show the sign-in page (GET), or redirect to the client with an authorization code (POST)."""
    instance = context.instance
    scopes = (context.get_string("scope") or "openid").split()
    application = instance.identity.applications.get(context.get_string("client_id") or "")
    if application is None:
        raise Refusal(401, "invalid_client", key="error")
    if context.get_string("redirect_uri") != application.redirect_uri:
        raise Refusal(400, "invalid_redirect_uri", key="error")
    if context.get_string("response_type") != "code":
        redirect_parameters = {"error": "unsupported_response_type"}
    elif not set(scopes) <= set(SCOPES):
        redirect_parameters = {"error": "invalid_scope"}
    elif context.request.method != "POST":
        return render_page(context, "sign_in.html", title="Sign in")
    else:
        user = require_found(instance.find_user(context.require_string("username")), "User")
        redirect_parameters = {"code": secrets.token_hex(32)}
        method = context.get_choice("code_challenge_method", ("S256",), "plain")
        grant = AuthorizationGrant(
            application, user, scopes, context.get_string("nonce"), context.get_string("code_challenge"), method
        )
        instance.identity.grants[redirect_parameters["code"]] = grant
    state = {"state": context.get_string("state")} if "state" in context.values else {}
    return RedirectResponse(URL(application.redirect_uri).include_query_params(**redirect_parameters, **state), 302)


def _extract_client_credentials(context: RequestContext) -> tuple[str | None, str | None]:
    scheme, _, value = context.request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return context.get_string("client_id"), context.get_string("client_secret")
    try:
        client_id, _, secret = base64.b64decode(value).decode().partition(":")
    except ValueError:
        return None, None
    return client_id, secret


def _is_valid_code_verifier(grant: AuthorizationGrant, verifier: str) -> bool:
    if grant.challenge_method == "S256":
        verifier = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
    return grant.challenge in (None, verifier)


@register_route("POST", "/oauth/token")
def create_tokens(context: RequestContext) -> Response:
    """Exchange an authorization code, which is valid once, for an access token and an ID token."""
    instance = context.instance
    client_id, secret = _extract_client_credentials(context)
    application = instance.identity.applications.get(client_id or "")
    if application is None or secret != application.client_secret:
        raise Refusal(401, "invalid_client", key="error")
    if context.get_string("grant_type") != "authorization_code":
        raise Refusal(400, "unsupported_grant_type", key="error")
    grant = instance.identity.grants.pop(context.get_string("code") or "", None)
    if (
        grant is None
        or (grant.application, context.get_string("redirect_uri")) != (application, application.redirect_uri)
        or not _is_valid_code_verifier(grant, context.get_string("code_verifier") or "")
    ):
        raise Refusal(400, "invalid_grant", key="error")
    access_token = instance.add_token(
        grant.user, grant.scopes, instance.get_time() + timedelta(seconds=ACCESS_TOKEN_LIFETIME_SECONDS), "oauth"
    )
    body: Json = {
        "access_token": access_token.value,
        "token_type": "Bearer",
        "expires_in": ACCESS_TOKEN_LIFETIME_SECONDS,
    }
    if "openid" in grant.scopes:
        claims = _build_user_claims(instance, grant.user, grant.scopes) | {"iss": instance.url, "aud": client_id}
        claims |= {"auth_time": int(time.time())} | ({"nonce": grant.nonce} if grant.nonce else {})
        body["id_token"] = instance.identity.sign_token(claims, ID_TOKEN_LIFETIME_SECONDS)
    return build_json_response(body | {"scope": " ".join(grant.scopes), "created_at": int(time.time())})


def _build_user_claims(instance: GitLabState, user: User, scopes: list[str]) -> Json:
    return {
        "sub": str(user.id),
        "name": user.name,
        "nickname": user.username,
        "preferred_username": user.username,
        "profile": f"{instance.url}/{user.username}",
        **({"email": user.email, "email_verified": True} if "email" in scopes else {}),
    }


@register_route("GET POST", "/oauth/userinfo")
def get_user_info(context: RequestContext) -> Any:
    instance = context.instance
    access_token = context.token
    if access_token is None or not access_token.is_active(instance.get_time()):
        raise Refusal(401, "invalid_token", key="error")
    if "openid" not in access_token.scopes:
        raise Refusal(403, "insufficient_scope", key="error")
    groups = [
        group.path
        for group in list(instance.groups.values())
        if not group.personal and access_token.user in group.get_all_members()
    ]
    return build_json_response(
        _build_user_claims(instance, access_token.user, access_token.scopes) | {"groups": groups}
    )
