"""Tests of the simulator's permissions, tokens, OpenID sign-in and HTML pages."""

import base64
import hashlib

import httpx
import jwt
import pytest


def test_access_is_inherited_from_groups_and_private_projects_are_hidden(simulator_harness, gitlab_simulator):
    member = simulator_harness.get_or_create_user("member")
    non_member = simulator_harness.get_or_create_user("stranger")
    gitlab_simulator.add_group("top", {member: 30})
    project = gitlab_simulator.add_project("top/inner/secret", {"a": "1"}, {member: 10}, visibility="private")
    api = gitlab_simulator.api(member)
    assert api.get(f"projects/top%2Finner%2Fsecret/members/all/{member.id}").json()["access_level"] == 30
    assert api.get(f"projects/{project.id}/members/{member.id}").json()["access_level"] == 10
    assert api.get(f"projects/{project.id}/members/all/{non_member.id}").status_code == 404
    assert api.get(f"projects/{project.id}/variables").status_code == 403
    assert gitlab_simulator.api(non_member).get(f"projects/{project.id}").status_code == 404
    assert project.id not in [row["id"] for row in gitlab_simulator.api(non_member).get("projects").json()]


def test_tokens_are_checked_for_existence_scope_and_expiry(gitlab_simulator, simulated_project):
    url = f"{gitlab_simulator.url}/api/v4/projects/{simulated_project.project.id}/issues"
    read_token = gitlab_simulator.add_token(simulated_project.users.bot, ["read_api"])
    bearer = {"Authorization": f"Bearer {read_token}"}
    with httpx.Client(trust_env=False) as client:
        assert client.get(url).status_code == 404
        assert client.get(url, headers={"PRIVATE-TOKEN": "wrong"}).status_code == 401
        assert client.get(url, headers=bearer).status_code == 200
        assert client.post(url, headers=bearer, data={"title": "x"}).json()["error"] == "insufficient_scope"
        gitlab_simulator.faults.expire_token(read_token)
        assert client.get(url, headers=bearer).status_code == 401


def test_a_confidential_issue_is_hidden_from_other_guests(simulated_project):
    simulated_project.maintainer.post("issues", json={"title": "Secret", "confidential": True})
    assert simulated_project.guest.get("issues").json() == []
    assert simulated_project.guest.get("issues/1").status_code == 404
    assert simulated_project.consume_deliveries()[0].event == "Confidential Issue Hook"


def test_moved_project_is_readable_by_its_old_path_and_archived_project_rejects_writes(
    simulator_harness, gitlab_simulator, simulated_project
):
    old_path = simulated_project.project.path.replace("/", "%2F")
    admin = gitlab_simulator.api(simulator_harness.get_or_create_user("root", admin=True))
    gitlab_simulator.add_group("elsewhere")
    admin.put(f"projects/{old_path}/transfer", json={"namespace": "elsewhere"})
    assert admin.get(f"projects/{old_path}").json()["path_with_namespace"] == "elsewhere/shop"
    assert admin.post(f"projects/{old_path}/archive").status_code == 405
    admin.post("projects/elsewhere%2Fshop/archive")
    assert simulated_project.maintainer.post("issues", json={"title": "x"}).status_code == 403


def test_records_of_a_deleted_user_belong_to_the_ghost_user(simulator_harness, gitlab_simulator, simulated_project):
    user = simulator_harness.get_or_create_user("leaver")
    simulated_project.project.members[user] = 30
    gitlab_simulator.add_issue(simulated_project.project, user, "Left behind", labels=["x"])
    gitlab_simulator.delete_user(user)
    assert simulated_project.bot.get("issues/1").json()["author"]["username"] == "ghost"
    assert simulated_project.bot.get("issues/1/resource_label_events").json()[0]["user"] is None


@pytest.mark.parametrize(
    ("method", "path", "request_options", "expected_status"),
    [
        ("POST", "issues", {"json": {}}, 400),
        ("POST", "issues", {"json": {"title": ["a"]}}, 400),
        ("POST", "issues", {"json": {"title": "x" * 256}}, 400),
        ("POST", "issues", {"content": "{", "headers": {"Content-Type": "application/json"}}, 400),
        ("POST", "issues?a=1&a[b]=2", {}, 400),
        ("POST", "issues", {"files": {"title": (None, "From a multipart form")}}, 201),
        ("GET", "issues?updated_after=yesterday", {}, 400),
        ("GET", "issues?per_page=many", {}, 400),
        ("GET", "issues/" + "9" * 30, {}, 404),
        ("GET", "repository/commits/--all", {}, 404),
        ("GET", "repository/files/..%2Fconfig?ref=main", {}, 404),
        ("GET", "repository/tree?ref=a%00b", {}, 404),
        ("POST", "repository/branches?branch=a..b&ref=main", {}, 400),
        ("POST", "repository/branches?branch=main/below&ref=main", {}, 400),
        ("POST", "hooks", {"json": {"url": "nonsense"}}, 422),
    ],
)
def test_unusual_input_gets_a_json_response(simulated_project, method, path, request_options, expected_status):
    response = simulated_project.maintainer.request(method, path, **request_options)
    assert response.status_code == expected_status
    assert isinstance(response.json(), dict)


def verify_id_token(gitlab_simulator, client, token, audience):
    keys = client.get(client.get(f"{gitlab_simulator.url}/.well-known/openid-configuration").json()["jwks_uri"]).json()
    key = jwt.PyJWKSet.from_dict(keys)[jwt.get_unverified_header(token)["kid"]]
    return jwt.decode(token, key, ["RS256"], audience=audience, issuer=gitlab_simulator.url)


def test_a_ci_id_token_verifies_against_the_published_keys(gitlab_simulator, simulated_project):
    project = simulated_project.project
    bot = simulated_project.users.bot
    token = gitlab_simulator.id_token(project, bot, aud="kit")
    claims = verify_id_token(gitlab_simulator, simulated_project.guest, token, "kit")
    assert claims["project_id"] == str(project.id)
    assert claims["ref_protected"] == "true"
    expired_token = gitlab_simulator.id_token(project, bot, aud="kit", expires_in=-1)
    with pytest.raises(jwt.ExpiredSignatureError):
        verify_id_token(gitlab_simulator, simulated_project.guest, expired_token, "kit")


def test_authorization_code_is_valid_once_and_requires_the_pkce_verifier(
    gitlab_simulator, simulated_project, hook_receiver_url
):
    application = gitlab_simulator.add_oauth_application(f"{hook_receiver_url}/back")
    challenge = base64.urlsafe_b64encode(hashlib.sha256(b"verifier").digest()).decode().rstrip("=")
    query = {
        "client_id": application.client_id,
        "redirect_uri": application.redirect_uri,
        "response_type": "code",
        "state": "s",
    }
    query |= {"scope": "openid read_api", "nonce": "n", "code_challenge": challenge, "code_challenge_method": "S256"}
    with httpx.Client(base_url=gitlab_simulator.url, trust_env=False) as client:

        def request_code():
            response = client.post("oauth/authorize", params=query, data={"username": "guest"})
            redirect_url = httpx.URL(response.headers["Location"])
            assert redirect_url.params["state"] == "s"
            return redirect_url.params["code"]

        def redeem_code(code, verifier):
            form = {"grant_type": "authorization_code", "code": code, "redirect_uri": application.redirect_uri}
            return client.post(
                "oauth/token",
                data=form | {"code_verifier": verifier},
                auth=(application.client_id, application.client_secret),
            )

        assert 'value="guest"' in client.get("oauth/authorize", params=query).text
        assert client.get("oauth/authorize", params=query | {"redirect_uri": gitlab_simulator.url}).status_code == 400
        assert redeem_code(request_code(), "wrong").status_code == 400
        code = request_code()
        tokens = redeem_code(code, "verifier").json()
        assert redeem_code(code, "verifier").status_code == 400
        assert verify_id_token(gitlab_simulator, client, tokens["id_token"], application.client_id)["nonce"] == "n"
        client.headers["Authorization"] = f"Bearer {tokens['access_token']}"
        assert client.get("oauth/userinfo").json()["nickname"] == "guest"
        assert client.get("api/v4/user").json()["username"] == "guest"


def test_page_renders_markdown_and_escapes_html(gitlab_simulator, simulated_project):
    text = (
        "<!-- marker -->\n\n| a |\n|---|\n| b |\n\n<script>alert(1)</script>\n\n[x](javascript:alert(1)) <b onclick=x>"
    )
    mr = simulated_project.open_merge_request(title="<i>Title</i>", description=text, files={"<u>.md": "<script>"})
    page = simulated_project.guest.get(mr["web_url"]).text
    assert "<td>b</td>" in page
    assert "&lt;script&gt;alert(1)" in page
    for forbidden_text in ("<script>", "<i>", "<u>", "marker", 'href="javascript', "<b onclick"):
        assert forbidden_text not in page
    project_url = simulated_project.project.web_url
    for url in (
        gitlab_simulator.url,
        project_url,
        f"{project_url}/-/commit/{mr['sha']}",
        f"{project_url}/-/blob/main/README.md",
    ):
        assert simulated_project.guest.get(url).status_code == 200


def test_page_comments_labels_and_merges_as_the_selected_user(simulated_project):
    url = simulated_project.open_merge_request()["web_url"]
    simulated_project.consume_events()
    with httpx.Client(trust_env=False) as browser:
        browser.get(url, params={"as": "guest"})
        assert browser.post(url, data={"body": "Hello"}).status_code == 303
        assert browser.post(url, data={"add": "x"}).status_code == 403
        browser.get(url, params={"as": "maintainer"})
        assert browser.post(url, data={"add": "y"}, headers={"Origin": "null"}).status_code == 403
        browser.post(url, data={"add": "x"})
        assert [event["user"]["username"] for event in simulated_project.consume_events()] == ["guest", "maintainer"]
        browser.post(url, data={"merge": simulated_project.get_merge_request()["sha"]})
    assert simulated_project.get_merge_request()["labels"] == ["x"]
    assert simulated_project.get_merge_request()["state"] == "merged"
