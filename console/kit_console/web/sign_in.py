"""Signs users in and out with GitLab's OAuth authorization code flow.

The `state` and the PKCE verifier are kept in a cookie, so a code is valid only in the browser that requested it.
"""

import secrets

from fastapi import APIRouter, HTTPException, Request
from starlette.responses import RedirectResponse, Response

from kit_console.web.context import (
    NOT_FOUND_MESSAGE,
    SESSION_COOKIE_NAME,
    RequestContext,
    get_console_context,
    get_request_path,
    is_equal_constant_time,
)
from kit_console.web.oauth import TokenRejectedError

OAUTH_CALLBACK_PATH = "/auth/callback"
_PENDING_COOKIE_NAME = "pending-sign-in"
_SIGN_IN_TIMEOUT_SECONDS = 900
_MAX_RETURN_PATH_LENGTH = 1000  # the path must fit in a cookie

router = APIRouter()


async def handle_unauthenticated_request(request: Request, _error: Exception) -> Response:
    """Redirect a page navigation to GitLab's sign-in. Any other request, or any without OAuth, gets a 401."""
    console = get_console_context(request)
    if console.oauth_client is None:
        text = "Open the link that `kit up`, `kit console` or `kit demo` printed when it started. It holds a token."
        return console.render_template("message.html", 401, title="This console needs its link", text=text)
    if request.method != "GET" or request.headers.get("sec-fetch-mode", "navigate") != "navigate":
        return console.render_template(
            "message.html", 401, title="Your session has ended", text="", should_link_sign_in=True
        )
    state, code_verifier = secrets.token_urlsafe(), secrets.token_urlsafe(48)
    response = RedirectResponse(await console.oauth_client.build_authorization_url(state, code_verifier), 303)
    pending_sign_in = {
        "state": state,
        "code_verifier": code_verifier,
        "return_path": get_request_path(request)[:_MAX_RETURN_PATH_LENGTH],
    }
    console.cookies.set_cookie(response, _PENDING_COOKIE_NAME, pending_sign_in, _SIGN_IN_TIMEOUT_SECONDS)
    return response


@router.get(OAUTH_CALLBACK_PATH)
async def handle_oauth_callback(request: Request, state: str = "", code: str = "", error: str = "") -> Response:
    """Exchange `code` for a token, start a session, and redirect to the page that the user first requested."""
    console = get_console_context(request)
    if console.oauth_client is None:
        raise HTTPException(404, NOT_FOUND_MESSAGE)

    def render_failure(text: str) -> Response:
        return console.render_template(
            "message.html", 403, title="You are not signed in", text=text, should_link_sign_in=True
        )

    pending_sign_in = console.cookies.get_cookie(request, _PENDING_COOKIE_NAME)
    if pending_sign_in is None or not is_equal_constant_time(state, pending_sign_in["state"]):
        return render_failure("This sign-in timed out, or it was started in another window.")
    if not code:
        return render_failure(f"GitLab returned the error: {error[:100]}")
    try:
        token = await console.oauth_client.exchange_code(code, pending_sign_in["code_verifier"])
        # Test the token now. One that GitLab issues but its API rejects would cause an endless redirect loop.
        await console.oauth_client.get_permissions(token.access_token, [1], should_refresh=True)
    except TokenRejectedError:
        return render_failure(
            "GitLab does not let this account use its API. The application needs `openid` and `read_api`."
        )
    response = console.redirect_to_path(pending_sign_in["return_path"])
    console.cookies.delete_cookie(response, _PENDING_COOKIE_NAME)
    session = {"username": token.username, "token": token.access_token, "csrf": secrets.token_urlsafe()}
    console.cookies.set_cookie(response, SESSION_COOKIE_NAME, session, token.lifetime_seconds)
    return response


@router.post("/auth/sign-out")
async def sign_out(request: RequestContext) -> Response:
    console = request.console
    if console.oauth_client:
        await console.oauth_client.revoke_token(request.session["token"])
    response = console.render_template(
        "message.html", title="You are signed out", text="", should_link_sign_in=bool(console.oauth_client)
    )
    console.cookies.delete_cookie(response, SESSION_COOKIE_NAME)
    return response
