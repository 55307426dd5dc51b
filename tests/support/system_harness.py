"""Runs the acceptor and a worker in a thread, against a simulated GitLab and a scripted model.

    def test_tester_can_block(system):
        system.role_scripts["tester"] = lambda _: call_set_status("blocked", "No database is available.")
        mr = system.open_merge_request(["kit::task"])
        system.drain_queue()
        assert mr.status == "blocked"

`drain_queue` advances the shared clock over short delays, so that no test sleeps through one.
"""

import asyncio
import itertools
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
import structlog
from psycopg.rows import dict_row

from kit_console.installation import start_installation
from kit_console.project_setup.connection import LABEL_DEFINITIONS
from kit_core.text.markers import parse_marker, strip_marker
from kit_simulator.gitlab import GitLab
from kit_simulator.model import ScriptedModel, call_tool, reply_with_text, select_next_reply
from kit_worker.periodic_tasks.sweep import sweep_project

WEBHOOK_SECRET = "the-webhook-secret-of-the-tests"
DEFAULT_PROJECT_FILES = {
    "README.md": "A project.\n",
    ".slopkit/config.ts": 'export default { test: "! grep -rs BUG src" }\n',
}
WAIT_TIMEOUT_SECONDS = 120
_FORWARD_STATUSES = ("developing", "review", "testing", "approved")
_unique_numbers = itertools.count(1)


def call_set_status(status, summary="Done."):
    return call_tool("mr_set_status", status=status, summary=summary)


def call_git_commit(path=None, content=None):
    """Return a tool call that commits `content` to `path`. Both default to values that no earlier call has used."""
    number = next(_unique_numbers)
    path, content = path or f"src/work{number}.txt", content or f"work {number}"
    return call_tool(
        "shell", command=f"mkdir -p $(dirname {path}) && echo '{content}' > {path} && git add -A && git commit -m Work"
    )


def is_verdict_required(conversation):
    return "owe a verdict" in conversation.prompt


def get_forward_status(conversation):
    """Return the status with which the role of `conversation` advances the merge request."""
    return next(status for status in _FORWARD_STATUSES if f"- `{status}`:" in conversation.prompt)


def respond_with_approval(conversation):
    """Request the forward status, after a commit if the role is the author. This is the default role script."""
    if not is_verdict_required(conversation):
        return reply_with_text(f"The {conversation.role} answers.")
    status = get_forward_status(conversation)
    commit_calls = [call_git_commit()] if status == "review" else []
    return select_next_reply(conversation, *commit_calls, call_set_status(status))


class OffsetClock:
    """The real time plus an offset that a test can increase."""

    def __init__(self):
        self.offset = timedelta()

    def __call__(self):
        return datetime.now(UTC) + self.offset

    def advance(self, **duration):
        self.offset += timedelta(**duration)

    def advance_to(self, timestamp):
        self.offset += max(timedelta(), timestamp - self())


class BlockingScript:
    """A role script that blocks its model requests, so that a test can act during the turn.

    Entering the context waits for the first request. Leaving it unblocks all requests, which `script` answers.
    """

    def __init__(self, script=respond_with_approval):
        self.script, self.started, self.released = script, threading.Event(), threading.Event()

    def __call__(self, conversation):
        self.started.set()
        assert self.released.wait(WAIT_TIMEOUT_SECONDS), "The test did not unblock the script"
        return self.script(conversation)

    def __enter__(self):
        assert self.started.wait(WAIT_TIMEOUT_SECONDS), f"The agent sent no request in {WAIT_TIMEOUT_SECONDS} s"

    def __exit__(self, *_):
        self.released.set()


class MergeRequestClient:
    """Reads and changes one merge request through GitLab's API, by default as the maintainer."""

    def __init__(self, system, iid):
        self.system, self.iid = system, iid
        self.url = f"/projects/{system.project.id}/merge_requests/{iid}"

    def get_json(self, path=""):
        """Return the resource at `path` below the merge request's URL, with all pages if it is a list."""
        rows = []
        for page in itertools.count(1):
            response = self.system.api.get(self.url + path, params={"per_page": 100, "page": page}).raise_for_status()
            if not isinstance(response.json(), list):
                return response.json()
            rows += response.json()
            if not response.headers.get("x-next-page"):
                return rows
        return None

    def update(self, user=None, **fields):
        return self.system.get_api_client(user).put(self.url, json=fields).raise_for_status().json()

    def update_labels(self, add=None, remove=None, user=None):
        fields = {"add_labels": add, "remove_labels": remove}
        self.update(user, **{name: labels for name, labels in fields.items() if labels})

    def post_note(self, body, user=None, thread=None, **fields):
        path = f"/discussions/{thread}/notes" if thread else "/notes"
        return (
            self.system.get_api_client(user)
            .post(self.url + path, json={"body": body, **fields})
            .raise_for_status()
            .json()
        )

    def push_files(self, files, user=None, message="A user's change"):
        system = self.system
        return system.gitlab.commit(system.project, user or system.maintainer, self.branch, files, message)

    def merge(self, **fields):
        return self.system.api.put(f"{self.url}/merge", json=fields).raise_for_status().json()

    def read_file(self, path):
        data = self.system.gitlab.read_file(self.system.project, path, self.branch)
        return data and data.decode()

    @property
    def branch(self):
        return self.get_json()["source_branch"]

    @property
    def head_sha(self):
        return self.get_json()["sha"]

    @property
    def labels(self):
        return self.get_json()["labels"]

    @property
    def threads(self):
        return [thread for thread in self.get_json("/discussions") if not thread["notes"][0]["system"]]

    @property
    def approvers(self):
        return [approval["user"]["username"] for approval in self.get_json("/approvals")["approved_by"]]

    @property
    def status(self):
        return " ".join(label.removeprefix("status::") for label in self.labels if label.startswith("status::"))

    @property
    def status_history(self):
        """Every status whose label was added, oldest first."""
        events = self.get_json("/resource_label_events")
        added_labels = (event["label"]["name"] for event in events if event["action"] == "add")
        return [name.removeprefix("status::") for name in added_labels if name.startswith("status::")]

    def _list_bot_note_bodies(self):
        notes = sorted(self.get_json("/notes"), key=lambda note: note["id"])
        return [note["body"] for note in notes if note["author"]["id"] == self.system.bot.id and not note["system"]]

    @property
    def bot_notes(self):
        """The text of the bot's notes other than the status note, oldest first."""
        return [
            strip_marker(body) for body in self._list_bot_note_bodies() if parse_marker(body).get("note") != "status"
        ]

    @property
    def status_note(self):
        [body] = [body for body in self._list_bot_note_bodies() if parse_marker(body).get("note") == "status"]
        return strip_marker(body)

    def get_gate_status(self, sha=None):
        """Return the latest state of `kit/gate` on `sha`, which defaults to the head, or None."""
        response = self.system.api.get(
            f"/projects/{self.system.project.id}/repository/commits/{sha or self.head_sha}/statuses"
        )
        gates = [status for status in response.json() if status["name"] == "kit/gate"]
        return max(gates, key=lambda status: status["id"])["status"] if gates else None


class SystemHarness:
    """One GitLab project and its users, with the installation that serves it.

    `role_scripts` maps a role to the function that answers its model requests, and `conversations` records those.
    """

    SHORT_SKIP_INTERVAL = timedelta(seconds=10)  # for `drain_queue`, where a test must not skip a long backoff

    def __init__(self, gitlab, model, database_url, clock, files):
        self.gitlab, self.model, self.database_url, self.clock = gitlab, model, database_url, clock
        self.maintainer, self.guest = gitlab.add_user("maintainer"), gitlab.add_user("guest")
        self.bot, self.other_bot = gitlab.add_user("agency", bot=True), gitlab.add_user("triage", bot=True)
        self.members = {self.maintainer: 40, self.bot: 30, self.other_bot: 30}
        self.project = gitlab.add_project("group/project", files=files, members=self.members)
        self._clients = {}
        self.api = self.get_api_client(self.maintainer)
        self.role_scripts = {}
        self.conversations = []
        self.installation = self.loop = None

    def generate_reply(self, conversation):
        self.conversations.append(conversation)
        return self.role_scripts.get(conversation.role, respond_with_approval)(conversation)

    def list_turns(self, role=None):
        """Return the first model request of each turn of `role`, or of all roles."""
        return [request for request in self.conversations if not request.tool_calls and role in (None, request.role)]

    def get_api_client(self, user):
        user = user or self.maintainer
        if user.id not in self._clients:
            self._clients[user.id] = self.gitlab.api(user)
        return self._clients[user.id]

    def commit_config(self, config, **files):
        """Commit `config`, the properties of the configuration object, and `files` to the default branch."""
        self.commit_to_default_branch({".slopkit/config.ts": f"export default {{ {config} }}\n", **files})

    def commit_to_default_branch(self, files):
        return self.gitlab.commit(self.project, self.maintainer, self.project.default_branch, files)

    def open_merge_request(self, labels=(), files=None, title="Draft: A task", description="Do the work.", branch=None):
        branch = branch or f"work-{next(_unique_numbers)}"
        self.gitlab.commit(
            self.project, self.maintainer, branch, files or {f"notes/{next(_unique_numbers)}.txt": "To do.\n"}
        )
        mr = self.gitlab.add_merge_request(
            self.project, self.maintainer, branch, title, description=description, labels=labels
        )
        return MergeRequestClient(self, mr.iid)

    def execute_sql(self, query, *parameters):
        with psycopg.connect(self.database_url, row_factory=dict_row) as conn:
            cursor = conn.execute(query, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def run_coroutine(self, coroutine):
        """Run `coroutine` on the installation's event loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(WAIT_TIMEOUT_SECONDS)

    def run_sweep(self, project=None):
        """Poll `project` once, and drain the jobs that this enqueues."""
        self.clock.advance(seconds=1)
        self.run_coroutine(sweep_project(self.installation.dependencies, (project or self.project).id))
        self.drain_queue()

    def drain_queue(self, timeout=180, skip=timedelta(minutes=6)):
        """Wait up to `timeout` seconds until no webhook is in flight, and no job runs or is due within `skip`."""
        deadline = time.monotonic() + timeout
        query = "SELECT id, flow, state, run_at, reason FROM jobs WHERE state IN ('waiting', 'running')"
        query += " OR (state = 'parked' AND run_at <= %s)"
        with psycopg.connect(self.database_url, row_factory=dict_row, autocommit=True) as conn:
            while True:
                self.gitlab.wait_for_hooks()
                delivery_count = len(self.gitlab.deliveries)
                jobs = conn.execute(query, [self.clock()]).fetchall()
                skip_until = self.clock() + skip
                due_jobs = [
                    job for job in jobs if job["state"] == "running" or not job["run_at"] or job["run_at"] <= skip_until
                ]
                self.gitlab.wait_for_hooks()
                if not due_jobs and delivery_count == len(self.gitlab.deliveries):
                    return
                assert time.monotonic() < deadline, f"Jobs remain after {timeout} s: {jobs}"
                future_run_times = [job["run_at"] for job in due_jobs if job["run_at"] and job["run_at"] > self.clock()]
                if future_run_times and all(job["state"] != "running" for job in due_jobs):
                    self.clock.advance_to(min(future_run_times))
                time.sleep(0.02)

    @contextmanager
    def run_services(self):
        """Run the acceptor and a worker as `kit up` does, and connect the project."""
        ready = Future()

        async def run_installation():
            stop = asyncio.Event()
            try:
                async with start_installation(
                    host="127.0.0.1", port=0, console_port=0, clock=self.clock
                ) as installation:
                    self.loop, self.installation = asyncio.get_running_loop(), installation
                    ready.set_result(stop)
                    await stop.wait()
            except BaseException as error:
                if not ready.done():
                    ready.set_exception(error)
                raise

        thread = threading.Thread(target=lambda: asyncio.run(run_installation()))
        thread.start()
        stop = ready.result(WAIT_TIMEOUT_SECONDS)
        try:
            self.connect_project(self.project)
            yield self
        finally:
            for script in self.role_scripts.values():
                if isinstance(script, BlockingScript):
                    script.released.set()
            self.loop.call_soon_threadsafe(stop.set)
            thread.join(60)

    def connect_project(self, project):
        for name, (color, _) in LABEL_DEFINITIONS.items():
            label = {"name": name, "color": color, "description": "Kit Agency: a label"}
            self.api.post(f"/projects/{project.id}/labels", json=label)
        project.hooks.clear()
        self.gitlab.add_hook(project, f"{self.installation.acceptor_url}/webhook", token=WEBHOOK_SECRET)
        self.run_coroutine(self.installation.dependencies.load_project(project.id))
        self.run_sweep(project)


@pytest.fixture(scope="session")
def scripted_model():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with ScriptedModel(respond_with_approval) as model:
        yield model


@pytest.fixture
def create_system(tmp_path, database_url, scripted_model, monkeypatch):
    """Yield a factory for a `SystemHarness`. With `start=False`, the test starts the services itself."""
    with ExitStack() as stack:

        def create_harness(files=DEFAULT_PROJECT_FILES, *, start=True, gitlab_options=None, **settings):
            clock = OffsetClock()
            gitlab = stack.enter_context(GitLab(tmp_path / "gitlab", clock=clock, **(gitlab_options or {})))
            system = SystemHarness(gitlab, scripted_model, database_url, clock, files)
            scripted_model.script = system.generate_reply
            scripted_model.requests.clear()
            environment = {
                **scripted_model.env,
                "KIT_GITLAB_URL": gitlab.url,
                "KIT_GITLAB_TOKEN": system.bot.token,
                "KIT_WEBHOOK_SECRET": WEBHOOK_SECRET,
                "KIT_DATABASE_URL": database_url,
                "KIT_DATA_DIR": str(tmp_path / "kit"),
                "KIT_MODEL": "anthropic/claude-sonnet-4-6",
                "KIT_POLL_SECONDS": "0.1",
                "KIT_SWEEP_SECONDS": "1e9",
                **({"KIT_CA_BUNDLE": gitlab.ca_bundle} if gitlab.ca_bundle else {}),
            }
            for name, value in (environment | settings).items():
                monkeypatch.setenv(name, str(value))
            return stack.enter_context(system.run_services()) if start else system

        yield create_harness


@pytest.fixture
def system(create_system):
    """Yield a running harness, and assert that no job crashed. A test that expects a crash uses `create_system`."""
    system = create_system()
    yield system
    assert not system.execute_sql("SELECT id, flow, error FROM jobs WHERE failures > 0")
