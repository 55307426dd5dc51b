"""Runs Postgres, `kit acceptor` and `kit worker` as separate processes, which a test can kill or suspend."""

import itertools
import multiprocessing
import os
import secrets
import signal
import socket
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psycopg

from kit_core.store import embedded
from tests.fault_injection.entrypoint import run_kit_process

SHUTDOWN_TIMEOUT_SECONDS = 40
_SWEEP_RETRY_SECONDS = 15
_IS_DUE_SOON = "state IN ('waiting', 'parked') AND run_at < now() + interval '6 minutes'"

# A worker takes seconds to import its libraries, so each process is forked from a server that has imported them.
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(
    [
        "kit_console.cli.main",
        "kit_console.installation",
        "kit_worker.agent.builtin.loop",
        "genai_prices.data",
        "pydantic_ai.models.anthropic",
        "anthropic.resources.beta",
    ]
)


def wait_until(get_value, description, timeout_seconds=120):
    """Poll `get_value` and return its first true result."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} s while waiting for {description}"
        time.sleep(0.05)
    return value


class RestartablePostgres:
    def __init__(self, directory):
        self._directory, self._cleanup = directory, ExitStack()

    def start(self):
        self.url = self._cleanup.enter_context(embedded.run_embedded_postgres(self._directory, is_durable=False))

    def stop(self):
        self._cleanup.close()

    def crash(self):
        """Stop with no checkpoint, so that the next start recovers from the write-ahead log."""
        pid = int((self._directory / "postgres/data/postmaster.pid").read_text().split()[0])
        os.kill(pid, signal.SIGQUIT)
        self.stop()


class ProcessManager:
    """Starts and stops `kit` processes. The `name` of a process is the path of its log in `directory`."""

    def __init__(self, system, directory, disabled_safeguard=None):
        self.system, self.directory, self.disabled_safeguard = system, directory, disabled_safeguard
        self.workers_by_token = {}  # each worker has its own GitLab token, which identifies its writes
        self.acceptor = None
        self._processes, self._log_numbers = [], itertools.count(1)
        self._process_tag = 10**12 + secrets.randbelow(10**12)
        # This socket never listens. It reserves the port while the acceptor is down.
        self._port_reservation = socket.socket()
        self._port_reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_reservation.bind(("127.0.0.1", 0))
        self._port = self._port_reservation.getsockname()[1]
        self.acceptor_url = f"http://127.0.0.1:{self._port}"

    def _start_kit(self, *arguments, **settings):
        log_file = self.directory / f"{next(self._log_numbers):03}-{arguments[0]}.log"
        process = _FORK_SERVER.Process(
            target=run_kit_process,
            args=(arguments, {**os.environ, **settings}, log_file, self._process_tag, self.disabled_safeguard),
            name=str(log_file),
        )
        process.start()
        self._processes.append(process)
        return process

    def connect_project(self):
        path, token = self.system.project.path, self.system.maintainer.token
        process = self._start_kit("connect", path, "--token", token, KIT_PUBLIC_URL=self.acceptor_url)
        process.join(120)
        assert process.exitcode == 0, Path(process.name).read_text()

    def start_acceptor(self):
        self.acceptor = self._start_kit("acceptor", "--port", str(self._port))

        def is_listening():
            assert self.acceptor.is_alive(), Path(self.acceptor.name).read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.acceptor_url}/healthz", trust_env=False, verify=False).is_success
            return False

        wait_until(is_listening, "the acceptor to listen")

    def start_worker(self, host="a"):
        """Start a worker. Workers with the same `host` share a data directory, with its repositories and checkouts."""
        token = self.system.gitlab.add_token(self.system.bot)
        process = self._start_kit("worker", KIT_GITLAB_TOKEN=token, KIT_DATA_DIR=str(self.directory / f"host-{host}"))
        process.host = host
        self.workers_by_token[token] = process
        return process

    @property
    def host_directories(self):
        return sorted(self.directory.glob("host-*"))

    @property
    def live_workers(self):
        return [worker for worker in list(self.workers_by_token.values()) if worker.is_alive()]

    @staticmethod
    def is_serving(worker):
        log_file = Path(worker.name)
        return log_file.exists() and "The worker started" in log_file.read_text()

    @staticmethod
    def kill_process(process):
        process.kill()
        process.join()

    @staticmethod
    def suspend_process(process):
        os.kill(process.pid, signal.SIGSTOP)

    @staticmethod
    def resume_process(process):
        os.kill(process.pid, signal.SIGCONT)

    def expire_leases(self, worker):
        """Expire the leases of `worker` now, so that a test need not wait for them."""
        query = "UPDATE jobs SET lease_until = now() WHERE lease_until IS NOT NULL AND worker LIKE %s"
        self.system.execute_sql(query, f"%:{worker.pid}:%")

    def drain_queue(self, timeout_seconds=120):
        """Wait until no job runs or is due soon. Short delays are skipped."""
        gitlab, execute_sql = self.system.gitlab, self.system.execute_sql

        def is_idle():
            gitlab.wait_for_hooks()
            delivery_count = len(gitlab.deliveries)
            jobs = execute_sql(f"SELECT state FROM jobs WHERE state = 'running' OR {_IS_DUE_SOON}")
            if jobs and all(job["state"] != "running" for job in jobs):
                with suppress(psycopg.errors.DeadlockDetected):
                    execute_sql(f"UPDATE jobs SET run_at = now() WHERE {_IS_DUE_SOON} AND run_at > now()")
            gitlab.wait_for_hooks()
            return not jobs and delivery_count == len(gitlab.deliveries)

        wait_until(is_idle, "the queue to become idle", timeout_seconds)

    def run_sweep(self):
        """Make the sweep due, and wait until one that started after this call has stored its cursor."""
        execute_sql, requested_at, retry_time = self.system.execute_sql, datetime.now(UTC), 0

        def has_finished():
            nonlocal retry_time
            query = "SELECT 1 FROM key_values WHERE name = 'sweep' AND CAST(value ->> 'at' AS timestamptz) >= %s"
            if execute_sql(query, requested_at):
                return True
            # A worker skips a due sweep while it still runs the previous one, so the request is repeated.
            if time.monotonic() >= retry_time:
                execute_sql("UPDATE periodic_tasks SET due_at = now() WHERE name = 'sweep'")
                retry_time = time.monotonic() + _SWEEP_RETRY_SECONDS
            return False

        wait_until(has_finished, "a sweep to finish")

    def stop_processes(self):
        """Stop all processes gracefully, with SIGTERM."""
        live_processes = [process for process in self._processes if process.is_alive()]
        for process in live_processes:
            process.terminate()
        for process in live_processes:
            process.join(SHUTDOWN_TIMEOUT_SECONDS)

    def list_descendants(self):
        """Return the command lines, by process id, of the started processes and their descendants that still run."""
        commands = {}
        for directory in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                limits = (directory / "limits").read_text().splitlines()
                tag_line = next((line for line in limits if "realtime timeout" in line), "")
                if str(self._process_tag) in tag_line.split() and (command := (directory / "cmdline").read_bytes()):
                    commands[int(directory.name)] = command.replace(b"\0", b" ").decode(errors="replace")[:200]
        return commands

    def close(self):
        for process in self._processes:
            self.kill_process(process)
        for pid in self.list_descendants():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._port_reservation.close()
