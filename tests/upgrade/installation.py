"""An installation that is driven only from outside: by the `kit` command, HTTP, the simulator and the model."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import UTC, datetime, timedelta
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kit_simulator.gitlab import GitLab
from kit_simulator.model import ScriptedModel
from tests.upgrade import launcher
from tests.upgrade.agents import Agents

GITLAB_URL = "https://gitlab.example.com"
WEBHOOK_SECRET = "the-webhook-secret-of-the-upgrade-tests"
POLL_SECONDS = 0.05
TIMEOUT_SECONDS = 300
# Longer than the longest debounce delay. It is also shorter than half of the interval at which a parked merge train
# is retried, so that `process_jobs` ends.
CLOCK_STEP = timedelta(seconds=21)
IDLE_SCRAPE_COUNT = 4


def wait_until(get_value, description, timeout_seconds=TIMEOUT_SECONDS):
    """Poll `get_value` and return its first true result."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := get_value()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds} s while waiting for {description}")
        time.sleep(POLL_SECONDS)
    return value


def run_kit(arguments, environment, get_time):
    """Run `kit` in this process with `environment`, and return a CompletedProcess."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with mock.patch.dict(os.environ, environment), redirect_stdout(stdout), redirect_stderr(stderr):
        exit_code = launcher.call_kit(arguments, get_time)
    return subprocess.CompletedProcess(arguments, exit_code, stdout.getvalue(), stderr.getvalue())


class Clock:
    """Real time plus an offset, which child processes read from `offset_file`."""

    def __init__(self, offset_file, start_time):
        self.offset_file = offset_file
        self.set_time(start_time)

    def get_time(self):
        return datetime.now(UTC) + self._offset

    def set_time(self, new_time):
        self._offset = new_time - datetime.now(UTC)
        temporary_file = self.offset_file.with_suffix(".new")
        temporary_file.write_text(str(self._offset.total_seconds()))
        temporary_file.replace(self.offset_file)

    def advance_time(self, duration):
        self.set_time(self.get_time() + duration)


class Installation:
    """The simulated GitLab with its users, the scripted model, and at most one `kit` server process."""

    def __init__(self, directory, database_url, start_time, settings):
        self.directory = directory
        self.clock = Clock(directory / "clock-offset", start_time)
        self.agents = Agents()
        self.gitlab = GitLab(directory / "gitlab", clock=self.clock.get_time)
        self.gitlab.settings.external_url = GITLAB_URL
        self.maintainer = self.gitlab.add_user("maintainer")
        self.bot = self.gitlab.add_user("agency", bot=True)
        self.guest = self.gitlab.add_user("guest")
        self._settings = {"KIT_DATABASE_URL": database_url, **settings}
        self._process = None

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.gitlab)
            model = stack.enter_context(ScriptedModel(self.agents.get_reply))
            self.api = self.gitlab.api(self.maintainer)
            self._http = stack.enter_context(httpx.Client(trust_env=False, timeout=60))
            self._webhook_port, self._metrics_port = (stack.enter_context(_reserve_port()) for _ in range(2))
            self.environment = {
                **model.env,
                "LOGNAME": "operator",
                "KIT_GITLAB_URL": self.gitlab.url,
                "KIT_GITLAB_TOKEN": self.bot.token,
                "KIT_PUBLIC_URL": f"http://127.0.0.1:{self._webhook_port}",
                "KIT_WEBHOOK_SECRET": WEBHOOK_SECRET,
                "KIT_CONSOLE_URL": "https://kit.example.com",
                "KIT_DATA_DIR": str(self.directory / "kit"),
                "KIT_METRICS_HOST": "127.0.0.1",
                "KIT_METRICS_PORT": str(self._metrics_port),
                "KIT_POLL_SECONDS": str(2 * POLL_SECONDS),
                **self._settings,
            }
            stack.callback(self.stop_server)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add_project(self, path, files=None):
        return self.gitlab.add_project(path, files=files, members={self.maintainer: 40, self.bot: 30})

    def add_webhook(self, project):
        self.gitlab.add_hook(project, f"{self.environment['KIT_PUBLIC_URL']}/webhook", token=WEBHOOK_SECRET)

    def run_kit(self, *arguments):
        """Return the standard output of a command that must exit 0."""
        result = run_kit(arguments, self.environment, self.clock.get_time)
        if result.returncode:
            raise RuntimeError(f"The command failed: {result}")
        return result.stdout

    def run_kit_json(self, *arguments):
        return json.loads(self.run_kit(*arguments, "--json"))

    def start_server(self, command="up"):
        """Start `kit up` or `kit acceptor` as a child process, and wait until it accepts webhooks."""
        options = ["--port", str(self._webhook_port), *(["--console-port", "0"] if command == "up" else [])]
        log_file = self.directory / f"{command}.log"
        with log_file.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", launcher.__file__, self.clock.offset_file, command, *options],
                env=os.environ | self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        def is_listening():
            if self._process.poll() is not None:
                raise RuntimeError(f"kit {command} exited with {self._process.returncode}: {log_file.read_text()}")
            try:
                return all(
                    self._http.get(f"http://127.0.0.1:{port}/healthz").is_success
                    for port in (self._webhook_port, self._metrics_port)
                )
            except httpx.TransportError:
                return False

        wait_until(is_listening, f"kit {command} to listen")

    def stop_server(self, signal_number=signal.SIGTERM):
        if self._process:
            self._process.send_signal(signal_number)
            self._process.wait(TIMEOUT_SECONDS)
            self._process = None

    def scrape_metrics(self):
        """Return the product's own metric families by name."""
        text = self._http.get(f"http://127.0.0.1:{self._metrics_port}/metrics").raise_for_status().text
        return {
            family.name: family for family in text_string_to_metric_families(text) if family.name.startswith("kit_")
        }

    def describe_metrics(self):
        """Return the type and the label names of each metric."""
        return {
            name: {"type": family.type, "labels": sorted({key for sample in family.samples for key in sample.labels})}
            for name, family in self.scrape_metrics().items()
        }

    def process_jobs(self):
        """Wait until no job runs or is claimable, and advance the clock past debounce delays and short backoffs."""
        attempt_count = self._wait_until_idle()
        while True:
            self.clock.advance_time(CLOCK_STEP)
            previous_count, attempt_count = attempt_count, self._wait_until_idle()
            if attempt_count == previous_count:
                return

    def process_jobs_until(self, get_value, description):
        """Call `process_jobs` until `get_value` is true. For work that a periodic task or a long backoff starts."""

        def is_finished():
            self.process_jobs()
            return get_value()

        wait_until(is_finished, description, timeout_seconds=60)

    def _wait_until_idle(self):
        """Return the number of finished attempts, once several scrapes in a row show no work.

        One scrape is not enough: it is not atomic, and a parked job that is due is not claimable until the next poll.
        """
        attempt_counts = []

        def is_idle():
            self.gitlab.wait_for_hooks()
            metrics = self.scrape_metrics()
            job_counts = {sample.labels["state"]: sample.value for sample in metrics["kit_jobs"].samples}
            if job_counts["running"] or metrics["kit_jobs_claimable"].samples[0].value:
                attempt_counts.clear()
                time.sleep(6 * POLL_SECONDS)  # scrapes take CPU time from the jobs
                return False
            samples = metrics["kit_job_seconds"].samples
            attempt_counts.append(sum(sample.value for sample in samples if sample.name.endswith("_count")))
            return attempt_counts.count(attempt_counts[-1]) >= IDLE_SCRAPE_COUNT

        wait_until(is_idle, "the queue to become idle")
        return attempt_counts[-1]


@contextmanager
def _reserve_port():
    """Yield a port that is bound and not listening, so that only a server with SO_REUSEADDR can take it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]
