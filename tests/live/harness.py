"""Creates a temporary project in the GitLab that the environment names. The live tests write to nothing else."""

import os
import secrets
import ssl
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

import httpx

from kit_core.text.markers import parse_marker, strip_marker
from kit_simulator.sample import FILES

REQUIRED_VARIABLES = frozendict(
    KIT_LIVE_GITLAB_URL="GitLab's URL",
    KIT_LIVE_GROUP="the path of a group in which temporary projects may be created and deleted",
    KIT_LIVE_OWNER_TOKEN="the api token of a user who owns that group",
    KIT_LIVE_BOT_TOKEN="the api token of another account, for the worker",
)
PROJECT_CONFIG = 'export default {\n  test: "python3 -m unittest",\n  docs: "off",\n  cycleLimit: 12,\n};\n'
DEFAULT_TIMEOUT_SECONDS = 900
GITLAB_TIMEOUT_SECONDS = 120  # for a background job of GitLab
DEVELOPER_ACCESS_LEVEL = 30


def format_missing_variables(descriptions):
    """Return a message that lists the unset variables among the keys of `descriptions`, or "" if all are set."""
    lines = [f"  {name}: {description}" for name, description in descriptions.items() if not os.environ.get(name)]
    heading = "The live tests need these variables (docs/how-to/run-the-live-tests.md):"
    return "\n".join([heading, *lines]) if lines else ""


def wait_until(get_value, description, timeout_seconds=DEFAULT_TIMEOUT_SECONDS):
    """Poll `get_value` with exponential backoff, and return its first true result."""
    deadline, delay_seconds = time.monotonic() + timeout_seconds, 0.2
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} s while waiting for {description}"
        time.sleep(delay_seconds)
        delay_seconds = min(delay_seconds * 1.3, 3)
    return value


def create_api_client(token):
    url, ca_bundle = os.environ["KIT_LIVE_GITLAB_URL"].rstrip("/"), os.environ.get("KIT_CA_BUNDLE")
    verify = ssl.create_default_context(cafile=ca_bundle) if ca_bundle else True
    return httpx.Client(base_url=f"{url}/api/v4", headers={"PRIVATE-TOKEN": token}, timeout=65, verify=verify)


def parse_response(response):
    """Assert that `response` is successful, and return its JSON body, if any."""
    request = response.request
    assert response.is_success, f"{request.method} {request.url.path}: {response.status_code} {response.text[:500]}"
    return response.json() if response.content else None


@dataclass
class TemporaryProject:
    """The project's API, with its owner's token. A path is relative to the project, such as `/merge_requests/1`."""

    http: httpx.Client = field(repr=False)
    id: int
    path: str
    bot_id: int

    def send_request(self, method, path="", **fields):
        return parse_response(self.http.request(method, f"/projects/{self.id}{path}", json=fields or None))

    def get_json(self, path, **query):
        return parse_response(self.http.get(f"/projects/{self.id}{path}", params={"per_page": 100, **query}))

    def commit_files(self, branch, files, *, start_branch="main"):
        """Add `files` to `branch`, and return the commit's sha. Pass `start_branch=None` if `branch` exists."""
        actions = [{"action": "create", "file_path": path, "content": text} for path, text in files.items()]
        fields = {"branch": branch, "commit_message": "Add files", "actions": actions}
        if start_branch:
            fields["start_branch"] = start_branch
        return self.send_request("POST", "/repository/commits", **fields)["id"]

    def open_merge_request(self, branch, title, **fields):
        """Open a merge request once GitLab has processed the creation of `branch`, and return its path."""
        fields |= {"source_branch": branch, "target_branch": "main", "title": title}

        def try_create():
            response = self.http.post(f"/projects/{self.id}/merge_requests", json=fields)
            is_branch_missing = response.status_code == 400 and "does not exist" in response.text
            return None if is_branch_missing else parse_response(response)

        merge_request = wait_until(try_create, f"GitLab to find the branch {branch}", GITLAB_TIMEOUT_SECONDS)
        return f"/merge_requests/{merge_request['iid']}"

    def merge_when_ready(self, path):
        def is_mergeable():
            return self.get_json(path)["detailed_merge_status"] == "mergeable"

        wait_until(is_mergeable, f"{path} to be mergeable", GITLAB_TIMEOUT_SECONDS)
        return self.send_request("PUT", f"{path}/merge", sha=self.get_json(path)["sha"])

    def list_bot_notes(self, path):
        """Return the marker and the text of each of the bot's notes on the issuable at `path`, oldest first."""
        return [
            (parse_marker(note["body"]), strip_marker(note["body"]))
            for note in self.get_json(f"{path}/notes", sort="asc")
            if note["author"]["id"] == self.bot_id and not note["system"]
        ]


@contextmanager
def create_temporary_project():
    """Yield a private project with no CI. The bot is a Developer, unless it inherits a role from the group."""
    with (
        create_api_client(os.environ["KIT_LIVE_OWNER_TOKEN"]) as owner_client,
        create_api_client(os.environ["KIT_LIVE_BOT_TOKEN"]) as bot_client,
    ):
        owner, bot = parse_response(owner_client.get("/user")), parse_response(bot_client.get("/user"))
        assert owner["id"] != bot["id"], "KIT_LIVE_OWNER_TOKEN and KIT_LIVE_BOT_TOKEN must belong to two accounts"
        assert not owner.get("bot"), "KIT_LIVE_OWNER_TOKEN must not belong to a bot, since bots start no work"
        group = parse_response(owner_client.get(f"/groups/{quote(os.environ['KIT_LIVE_GROUP'], safe='')}"))
        fields = {
            "path": f"kit-live-{secrets.token_hex(4)}",
            "namespace_id": group["id"],
            "visibility": "private",
            "default_branch": "main",
            "auto_devops_enabled": False,
        }
        created = parse_response(owner_client.post("/projects", json=fields))
        project = TemporaryProject(owner_client, created["id"], created["path_with_namespace"], bot["id"])
        try:
            if owner_client.get(f"/projects/{project.id}/members/all/{bot['id']}").status_code == 404:
                project.send_request("POST", "/members", user_id=bot["id"], access_level=DEVELOPER_ACCESS_LEVEL)
            project.commit_files("main", FILES | {".slopkit/config.ts": PROJECT_CONFIG}, start_branch=None)
            branch_url = f"/projects/{project.id}/repository/branches/main"
            wait_until(lambda: bot_client.get(branch_url).is_success, "the bot to get access")
            yield project
        finally:
            _delete_project(project)


def _delete_project(project):
    """Newer GitLab versions only rename the project and schedule its deletion. Some then let an owner complete it."""
    project.send_request("DELETE")
    if (response := project.http.get(f"/projects/{project.id}")).is_success:
        query = {"permanently_remove": True, "full_path": response.json()["path_with_namespace"]}
        project.http.delete(f"/projects/{project.id}", params=query)
