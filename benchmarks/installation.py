"""Runs the product as deployed: `kit acceptor` and `kit worker` processes on Postgres, with the default sandbox.

GitLab and the model are simulated in the benchmark's process, and respond without delay.
"""

import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psycopg

import kit_migrations
from benchmarks import harness
from kit_core.clock import get_current_time
from kit_simulator.gitlab import GitLab
from kit_simulator.gitlab.model import MergeRequest, Project
from kit_simulator.model import (
    Conversation,
    RecordedRequest,
    Reply,
    Script,
    ScriptedModel,
    call_tool,
    reply_with_text,
    select_next_reply,
)

WEBHOOK_SECRET = "the-benchmark-secret"
MODEL = "anthropic/claude-sonnet-4-6"
SMALL_PROJECT_FILES = {
    "README.md": "A project.\n",
    ".slopkit/config.ts": 'export default { test: "test -f README.md" }\n',
}
READ_COMMAND = "cat README.md"
_unique_ids = itertools.count(1)


def build_large_project_files(file_count: int) -> dict[str, str]:
    return SMALL_PROJECT_FILES | {
        f"src/{index % 50}/{index % 1500}/{index}.py": f"value = {index}\n" * 100
        for index in range(file_count - len(SMALL_PROJECT_FILES))
    }


def call_set_status(status: str, summary: str = "Done.") -> Reply:
    return call_tool("mr_set_status", status=status, summary=summary)


def respond_with_approval(conversation: Conversation) -> Reply:
    """Run one command and request the next status. The developer also commits one file."""
    read_call = call_tool("shell", command=READ_COMMAND)
    if "owe a verdict" not in conversation.prompt:
        return select_next_reply(conversation, read_call, reply_with_text("It is a project."))
    next_status = next(
        status for status in ("developing", "review", "testing", "approved") if f"- `{status}`:" in conversation.prompt
    )
    commit_call = call_tool(
        "shell", command=f"echo {next(_unique_ids)} > work.txt && git add work.txt && git commit -qm Work"
    )
    return select_next_reply(
        conversation, read_call, *([commit_call] if next_status == "review" else []), call_set_status(next_status)
    )


class Installation:
    def __init__(self, stack: ExitStack, script: Script, cache_clock: Callable[[], float]) -> None:
        self._stack = stack
        self.directory = stack.enter_context(harness.create_temporary_directory())
        self.postgres = stack.enter_context(harness.run_postgres())
        self.database_url = stack.enter_context(self.postgres.create_database())
        kit_migrations.upgrade_database(self.database_url)
        self._conn = stack.enter_context(psycopg.connect(self.database_url, autocommit=True))
        self.gitlab = stack.enter_context(GitLab(self.directory / "gitlab"))
        self.model = stack.enter_context(ScriptedModel(script, seconds=cache_clock))
        self.maintainer, self.bot = self.gitlab.add_user("maintainer"), self.gitlab.add_user("agency", bot=True)
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("KIT_")} | {
            **self.model.env,
            "KIT_GITLAB_URL": self.gitlab.url,
            "KIT_GITLAB_TOKEN": self.bot.token,
            "KIT_WEBHOOK_SECRET": WEBHOOK_SECRET,
            "KIT_DATABASE_URL": self.database_url,
            "KIT_DATA_DIR": str(self.directory / "kit"),
            "KIT_MODEL": MODEL,
            "KIT_SWEEP_SECONDS": "1e6",  # after the first sweep, only `run_sweep` triggers one
        }
        self._port = harness.find_free_port()
        self.acceptor_pid = stack.enter_context(
            self._run_process(["acceptor", "--port", str(self._port)], "is listening", {})
        )
        self.worker_pids: list[int] = []

    @contextmanager
    def _run_process(self, arguments: Sequence[str], ready_text: str, settings: Mapping[str, object]) -> Iterator[int]:
        """Run `kit` with `arguments`, and yield its process id once it has logged `ready_text`."""
        env = self._env | {name: str(value) for name, value in settings.items()}
        with (
            tempfile.NamedTemporaryFile(dir=self.directory) as log_file,
            subprocess.Popen([*harness.KIT_COMMAND, *arguments], env=env, stderr=log_file) as process,
        ):
            try:
                harness.wait_until(lambda: ready_text in Path(log_file.name).read_text() or process.poll() is not None)
                assert process.poll() is None, Path(log_file.name).read_text()
                yield process.pid
            finally:
                process.terminate()

    def add_worker(self, **settings: object) -> None:
        self.worker_pids.append(
            self._stack.enter_context(self._run_process(["worker"], "The worker started", settings))
        )

    def execute_sql(self, query: str, *parameters: object) -> list[Any]:
        cursor = self._conn.execute(query.encode(), parameters or None)
        return cursor.fetchall() if cursor.description else []

    def add_project(self, files: Mapping[str, str]) -> Project:
        project = self.gitlab.add_project(f"bench/p{next(_unique_ids)}", files, {self.maintainer: 40, self.bot: 30})
        self.gitlab.add_hook(project, f"http://127.0.0.1:{self._port}/webhook", token=WEBHOOK_SECRET)
        self.execute_sql(
            "INSERT INTO projects (id, path, connected_at) VALUES (%s, %s, now())", project.id, project.path
        )
        return project

    def open_merge_request(self, project: Project, description: str = "Do the work.") -> MergeRequest:
        """Create a merge request with one commit and no label."""
        branch = f"work-{next(_unique_ids)}"
        self.gitlab.commit(project, self.maintainer, branch, {f"notes/{branch}.txt": "To do.\n"})
        return self.gitlab.add_merge_request(project, self.maintainer, branch, "Draft: A task", description=description)

    def start_task(self, merge_request: MergeRequest) -> None:
        self.gitlab.set_labels(merge_request, self.maintainer, add=["kit::task"])

    def count_approved(self) -> int:
        return int(self.execute_sql("SELECT count(*) FROM merge_requests WHERE status = 'approved'")[0][0])

    def skip_initial_sweep(self, project: Project) -> None:
        """Skip the sweep at a worker's start. A worker ignores `run_sweep` for a project that it is still sweeping."""
        self.execute_sql(
            "INSERT INTO periodic_tasks (project_id, name, due_at) VALUES (%s, 'sweep', 'infinity')", project.id
        )

    def run_sweep(self) -> None:
        """Make every project's sweep due, and wait until each has advanced its cursor, which is its last write."""
        start_time = get_current_time()
        self.execute_sql("UPDATE periodic_tasks SET due_at = now() WHERE name = 'sweep'")
        swept_count = "SELECT count(*) FROM key_values WHERE name = 'sweep' AND (value ->> 'at')::timestamptz >= %s"

        def is_finished() -> bool:
            errors = self.execute_sql("SELECT error FROM periodic_tasks WHERE error IS NOT NULL")
            assert not errors, errors[0]
            return bool(self.execute_sql(f"SELECT ({swept_count}) = count(*) FROM projects", start_time)[0][0])

        harness.wait_until(is_finished, interval_seconds=0.1)

    def drain_queue(self) -> None:
        """Wait until no webhook or job is pending. Assert that no job fails or is deferred."""

        def is_idle() -> bool:
            self.gitlab.wait_for_hooks()
            jobs = self.execute_sql("SELECT state, backoff_count, role, reason FROM jobs WHERE state <> 'done'")
            assert all(state in ("waiting", "running") and not backoff_count for state, backoff_count, *_ in jobs), jobs
            if jobs and all(state == "waiting" and not role for state, _, role, _ in jobs):
                # Skip the three-second debounce of the reconcile job after the worker's push, which no user waits for.
                self.execute_sql(
                    "UPDATE jobs SET run_at = now() WHERE state = 'waiting' AND role = ''; NOTIFY kit_jobs"
                )
            return not jobs

        harness.wait_until(lambda: is_idle() and is_idle(), interval_seconds=0.05)

    def list_model_requests(self, start_time: float) -> list[RecordedRequest]:
        return [request for request in self.model.requests if request.received_at >= start_time]


@contextmanager
def run_installation(
    script: Script = respond_with_approval,
    *,
    worker_count: int = 1,
    cache_clock: Callable[[], float] = time.monotonic,
    **settings: object,
) -> Iterator[Installation]:
    """Run an installation. `cache_clock` is the model's prompt cache clock, and `settings` apply to the workers."""
    with ExitStack() as stack:
        installation = Installation(stack, script, cache_clock)
        for _ in range(worker_count):
            installation.add_worker(**settings)
        yield installation
