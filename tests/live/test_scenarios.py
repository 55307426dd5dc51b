"""Runs the main workflows through `kit up`, and checks their results in GitLab. The model's requests are billed."""

import os
import secrets
import subprocess
import sys

import pytest

from kit_core.text.markers import parse_marker
from kit_simulator.sample import FIRST_TASK
from kit_simulator.sample.project import TASKS
from tests.live.harness import format_missing_variables, wait_until

pytestmark = [pytest.mark.live, pytest.mark.timeout(3600)]

KIT_COMMAND = (sys.executable, "-m", "kit_console")
# No other `KIT_` variable is inherited, so that the tests never use a real installation's database or projects.
INHERITED_PREFIXES = ("KIT_CA_BUNDLE", "KIT_SANDBOX", "KIT_BUDGET_")
DEFAULT_SETTINGS = frozendict(KIT_SWEEP_SECONDS="5", KIT_BUDGET_INSTALLATION_DAY_USD="10")
MODEL_VARIABLES = frozendict(KIT_LIVE_MODEL="the model, as provider/model, with its provider's key set too")


class LiveInstallation:
    """A `kit up` process that serves `project`. Each `path` is that of a merge request in the project's API."""

    def __init__(self, project, process, log_file):
        self._project, self._process, self._log_file = project, process, log_file

    def wait_until(self, get_value, description, path=None):
        """Poll `get_value`. Fail at once if `kit up` exits or the merge request at `path` is blocked."""

        def poll_value():
            assert self._process.poll() is None, f"`kit up` exited:\n{self._log_file.read_text()[-3000:]}"
            if path and "status::blocked" in self._project.get_json(path)["labels"]:
                pytest.fail(f"{path} is blocked: {self._project.list_bot_notes(path)[-1][1]}")
            return get_value()

        return wait_until(poll_value, f"{description} (the log is {self._log_file})")

    def get_gate_status(self, path):
        sha = self._project.get_json(path)["sha"]
        statuses = self._project.get_json(f"/repository/commits/{sha}/statuses", name="kit/gate")
        return max(statuses, key=lambda status: status["id"])["status"] if statuses else None

    def wait_for_approval(self, path):
        self.wait_until(lambda: self.get_gate_status(path) == "success", f"the gate of {path}", path)
        labels = self._project.get_json(path)["labels"]
        assert [label for label in labels if label.startswith("status::")] == ["status::approved"]

    def list_status_history(self, path):
        events = self._project.get_json(f"{path}/resource_label_events")
        added_labels = (event["label"]["name"] for event in events if event["action"] == "add")
        return [label.removeprefix("status::") for label in added_labels if label.startswith("status::")]

    def wait_for_issuable(self, collection, work_item_id):
        """Return the path of the only issuable of `work_item_id` in `collection`: `issues` or `merge_requests`."""

        def list_matches():
            return [
                issuable
                for issuable in self._project.get_json(f"/{collection}")
                if parse_marker(issuable["description"] or "").get("item") == work_item_id
            ]

        [issuable] = self.wait_until(list_matches, f"{collection} for {work_item_id}")
        return f"/{collection}/{issuable['iid']}"


def build_environment(data_directory):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(INHERITED_PREFIXES) or not name.startswith("KIT_")
    }
    return {
        **DEFAULT_SETTINGS,
        **inherited,
        "KIT_DATA_DIR": str(data_directory),
        "KIT_MODEL": os.environ["KIT_LIVE_MODEL"],
        "KIT_GITLAB_URL": os.environ["KIT_LIVE_GITLAB_URL"],
        "KIT_GITLAB_TOKEN": os.environ["KIT_LIVE_BOT_TOKEN"],
    }


@pytest.fixture(scope="module")
def live_installation(live_project, tmp_path_factory):
    if message := format_missing_variables(MODEL_VARIABLES):
        pytest.skip(message)
    directory = tmp_path_factory.mktemp("live")
    environment, log_file = build_environment(directory / "kit"), directory / "kit.log"
    command = [*KIT_COMMAND, "up", live_project.path, "--accept-variables", "--console-port", "0"]
    if public_url := os.environ.get("KIT_LIVE_PUBLIC_URL"):
        # With a sweep interval this long, only webhooks can start work.
        environment |= {
            "KIT_PUBLIC_URL": public_url,
            "KIT_WEBHOOK_SECRET": secrets.token_hex(),
            "KIT_SWEEP_SECONDS": "3600",
        }
        host, _, port = os.environ.get("KIT_LIVE_LISTEN", "127.0.0.1:8080").rpartition(":")
        command += ["--host", host, "--port", port]
    with log_file.open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        installation = LiveInstallation(live_project, process, log_file)
        installation.wait_until(lambda: "Console:" in log_file.read_text(), "`kit up` to start")
        if public_url:
            owner_environment = environment | {"KIT_GITLAB_TOKEN": os.environ["KIT_LIVE_OWNER_TOKEN"]}
            connect_command = [*KIT_COMMAND, "connect", live_project.path, "--accept-variables"]
            subprocess.run(connect_command, env=owner_environment, check=True)
        yield installation
        assert os.environ["KIT_LIVE_BOT_TOKEN"] not in log_file.read_text()
    finally:
        process.terminate()
        try:
            process.wait(120)
        finally:
            process.kill()


def test_command_and_mention_are_answered_once(live_installation, live_project):
    live_project.commit_files("question", {"QUESTION.md": "Are prices whole cents?\n"})
    path = live_project.open_merge_request("question", "Ask a question")
    live_project.send_request("POST", f"{path}/notes", body="@kit help")
    live_installation.wait_until(lambda: live_project.list_bot_notes(path), "the reply to the command")
    mention = "@kit-developer In one sentence: what does `total` return? Change nothing."
    live_project.send_request("POST", f"{path}/notes", body=mention)
    live_installation.wait_until(lambda: len(live_project.list_bot_notes(path)) > 1, "the developer's reply")
    (_, help_text), (reply_marker, reply_text) = live_project.list_bot_notes(path)
    assert "@kit retry" in help_text
    assert reply_marker["role"] == "developer"
    assert "From the worker" not in reply_text
    assert live_project.get_json(path)["labels"] == []


def test_labelled_task_is_approved_and_reviewed_again_after_a_push(live_installation, live_project):
    live_project.commit_files("discounts", {"PLANS.md": "Discounts come next.\n"})
    path = live_project.open_merge_request(
        "discounts", f"Draft: {FIRST_TASK.title}", description=FIRST_TASK.description
    )
    live_project.send_request("PUT", path, add_labels="kit::task")
    live_installation.wait_for_approval(path)
    assert live_installation.list_status_history(path)[:3] == ["planning", "developing", "review"]
    assert not live_project.get_json(path)["draft"]
    approvals = live_project.get_json(f"{path}/approvals")["approved_by"]
    assert [approval["user"]["id"] for approval in approvals] == [live_project.bot_id]
    [status_note] = [text for marker, text in live_project.list_bot_notes(path) if marker.get("note") == "status"]
    assert "python3 -m unittest" in status_note

    status_count = len(live_installation.list_status_history(path))
    pushed_sha = live_project.commit_files("discounts", {"CHANGES.md": "Discounts are new.\n"}, start_branch=None)
    live_installation.wait_until(
        lambda: "review" in live_installation.list_status_history(path)[status_count:], "a second review", path
    )
    live_installation.wait_for_approval(path)
    assert pushed_sha in [commit["id"] for commit in live_project.get_json(f"{path}/commits")]
    assert live_project.merge_when_ready(path)["state"] == "merged"


def test_pushed_task_gets_a_merge_request_whose_merge_closes_its_issue(live_installation, live_project):
    task = TASKS[1]
    live_project.commit_files("tax", {".slopkit/plans/tasks/tax/TASK.md": f"# {task.title}\n\n{task.description}\n"})
    issue_path = live_installation.wait_for_issuable("issues", "tax")
    merge_request_path = live_installation.wait_for_issuable("merge_requests", "tax")
    live_installation.wait_for_approval(merge_request_path)
    live_project.merge_when_ready(merge_request_path)
    live_installation.wait_until(lambda: live_project.get_json(issue_path)["state"] == "closed", "the issue to close")
