"""The entry point of the Kubernetes backend's containers. It runs on the interpreter that the helper image provides.

keep SECONDS            Run as the pod's PID 1, and exit once the pod has been idle for SECONDS. This needs no worker.
serve UID               Run the helper if this pod has that UID. All other processes are killed before and after it.
nix                     Copy the image's /nix to the volume, unless the volume has a copy from the same image.
listen                  Accept connections for the NetworkPolicy check.
expect STATE ADDRESS    Wait until the listener at ADDRESS is `open` or `closed` to this pod.
"""

import ctypes
import fcntl
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

EXIT_REASON_PREFIX = "kit-reason: "  # marks the part of stderr that the worker reports to users
UNEXPECTED_STATE_EXIT_CODE = 3
PROBE_PORT = 8099  # also in the chart's NetworkPolicies
_FIRST_USE_TIMEOUT_SECONDS = 120
_POLICY_DELAY_SECONDS = 15  # Some network plugins apply a policy shortly after the pod has started.
_MIN_FREE_BYTES = 1 << 20
_OOM_POLL_MILLISECONDS = 200
_PR_SET_DUMPABLE = 4


def _exit_with_reason(reason: str) -> NoReturn:
    sys.exit(EXIT_REASON_PREFIX + reason)


def _disable_tracing() -> None:
    """Make this process non-dumpable. Commands run as the same user, and could ptrace it or open its descriptors."""
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        _exit_with_reason("prctl failed, so the helper cannot be protected from the commands")


def wait_until_idle(idle_timeout_seconds: float) -> None:
    """Return once no helper has run for `idle_timeout_seconds`. On SIGTERM, exit with a nonzero code.

    `run_helper` holds a shared lock on this file while it runs, and restarts the timer with SIGUSR1.
    """
    _disable_tracing()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps orphans.
    awaited_signals = {signal.SIGTERM, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited_signals)
    lock_fd = os.open(__file__, os.O_RDONLY)
    signal_info = signal.sigtimedwait(awaited_signals, _FIRST_USE_TIMEOUT_SECONDS)
    while signal_info is None or signal_info.si_signo != signal.SIGTERM:
        if signal_info is None:
            with suppress(BlockingIOError):
                # The lock is held until exit, so that a late `run_helper` cannot start in a terminating pod.
                fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
        signal_info = signal.sigtimedwait(awaited_signals, max(idle_timeout_seconds, 1))
    sys.exit(128 + signal.SIGTERM)  # The kubelet drops the eviction reason of a pod that exits with 0.


def run_helper(expected_pod_uid: str) -> None:
    """Clean the pod, write one byte to signal readiness, and run the helper until it exits or stdin is closed."""
    # Exec addresses a pod by name, which its replacement shares. A fenced-out worker must not kill that pod's commands.
    if os.environ.get("KIT_POD_UID") != expected_pod_uid:
        _exit_with_reason("another worker took over its volume")
    _disable_tracing()
    fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_SH)
    _kill_other_processes()
    for directory in ("/tmp", "/dev/shm"):
        shutil.rmtree(directory, ignore_errors=True)  # The mount point itself cannot be removed.
    if _is_volume_full():
        shutil.rmtree("home/.cache", ignore_errors=True)
    initial_oom_kill_count = _count_oom_kills()
    _exit_if_out_of_memory(initial_oom_kill_count)
    os.write(1, b"\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("KIT_", "KUBERNETES_"))}
    helper = subprocess.Popen([sys.executable, "-I", str(Path(__file__).with_name("helper.py"))], env=environment)
    hangup_poller = select.poll()
    hangup_poller.register(0, select.POLLHUP)
    try:
        while not hangup_poller.poll(_OOM_POLL_MILLISECONDS) and helper.poll() is None:
            _exit_if_out_of_memory(initial_oom_kill_count)
        _exit_if_out_of_memory(initial_oom_kill_count)
        if helper.poll():
            _exit_with_reason(f"its helper exited with code {helper.returncode}")
    finally:
        _kill_other_processes()


def _kill_other_processes() -> None:
    """Kill every process in the pod except this one and PID 1, and restart the idle timer of PID 1."""
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    os.kill(1, signal.SIGUSR1)


def _exit_if_out_of_memory(initial_oom_kill_count: int) -> None:
    if _count_oom_kills() > initial_oom_kill_count:
        _exit_with_reason("it ran out of memory")


def _is_volume_full() -> bool:
    stats = os.statvfs(".")
    return stats.f_bavail * stats.f_frsize < _MIN_FREE_BYTES or (stats.f_files > 0 and stats.f_favail == 0)


def _count_oom_kills() -> int:
    """Return the container's OOM kill count under cgroup v1, else 0.

    Under v1 the kernel kills one process and nothing reports it. Under v2 it kills the whole container, and the pod's
    status has the reason.
    """
    with suppress(OSError, ValueError):
        fields = Path("/sys/fs/cgroup/memory/memory.oom_control").read_text().split()
        return int(fields[fields.index("oom_kill") + 1])
    return 0


def copy_nix_store() -> None:
    """Copy the image's /nix to ./nix, unless ./nix was copied from an image with the same store paths.

    Another image has another store database, so the previous copy is deleted with everything that was built in it.
    """
    source, destination = Path("/nix"), Path("nix")
    stamp_path = destination / ".copied"
    store_listing = "\n".join(sorted(path.name for path in source.glob("store/*"))).encode()
    if destination.is_symlink() or destination.is_file():
        destination.unlink()
    with suppress(OSError):
        if stamp_path.read_bytes() == store_listing:
            return
    if destination.exists():
        stamp_path.unlink(missing_ok=True)
        for parent, directory_names, _ in os.walk(destination):
            for directory in (Path(parent, name) for name in directory_names):
                if not directory.is_symlink():
                    directory.chmod(0o700)  # The store's directories are read-only.
        shutil.rmtree(destination)
    if source.is_dir():
        shutil.copytree(source, destination, symlinks=True, ignore=_list_unreadable_names)
    destination.mkdir(exist_ok=True)
    for directory in (destination, *destination.glob("store")):
        directory.chmod(0o755)
    stamp_path.write_bytes(store_listing)


def _list_unreadable_names(directory: str, names: list[str]) -> list[str]:
    """Return the `names` in `directory` that this user cannot read: root's lock files, which Nix recreates."""
    paths = (Path(directory, name) for name in names)
    return [path.name for path in paths if not path.is_symlink() and not os.access(path, os.R_OK)]


def run_probe_listener() -> None:
    """Accept and close connections on `PROBE_PORT` until SIGTERM."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    is_dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
    server = socket.create_server(("", PROBE_PORT), family=family, dualstack_ipv6=is_dual_stack)
    while True:
        server.accept()[0].close()


def wait_for_port_state(expected_state: str, address: str) -> None:
    """Return once `PROBE_PORT` at `address` is in `expected_state`. On timeout, exit with UNEXPECTED_STATE_EXIT_CODE.

    The state is "open" after one successful connection, and "closed" after three consecutive failures.
    """
    deadline = time.monotonic() + _POLICY_DELAY_SECONDS
    failure_count = 0
    while time.monotonic() < deadline:
        try:
            socket.create_connection((address, PROBE_PORT), timeout=1).close()
            failure_count = 0
        except OSError:
            failure_count += 1
        if (expected_state, failure_count) in (("open", 0), ("closed", 3)):
            return
        time.sleep(0.2)
    sys.exit(UNEXPECTED_STATE_EXIT_CODE)


def main() -> None:
    match sys.argv[1:]:
        case ["keep", idle_timeout_seconds]:
            wait_until_idle(float(idle_timeout_seconds))
        case ["serve", pod_uid]:
            run_helper(pod_uid)
        case ["nix"]:
            copy_nix_store()
        case ["listen"]:
            run_probe_listener()
        case ["expect", expected_state, address]:
            wait_for_port_state(expected_state, address)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
