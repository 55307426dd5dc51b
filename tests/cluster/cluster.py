"""A real single-node Kubernetes cluster, with no external route and no writes outside `TOOLS_DIRECTORY`.

It needs root, cgroup v1, Debian 12 and micromamba. To control it manually:

    python -m tests.cluster.cluster start          # runs until Ctrl-C or `stop`
    python -m tests.cluster.cluster run kubectl get pods -A
    python -m tests.cluster.cluster stop
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

HARNESS_DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = HARNESS_DIRECTORY.parent.parent
TOOLS_DIRECTORY = REPOSITORY_ROOT / ".tools/cluster"
STATE_DIRECTORY = TOOLS_DIRECTORY / "state"
KUBECONFIG = STATE_DIRECTORY / "kubeconfig"
NODE_ADDRESS = "10.200.0.1"
CLONE_NEWNET = 0x40000000

ENVIRONMENT = {
    "PATH": (
        f"{TOOLS_DIRECTORY}/bin:{TOOLS_DIRECTORY}/conda/bin:"
        f"{TOOLS_DIRECTORY}/debian/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    ),
    "KUBECONFIG": str(KUBECONFIG),
    "HOME": str(STATE_DIRECTORY / "home"),
    "PYTHONDONTWRITEBYTECODE": "1",
}


def wait_until(predicate, description, timeout_seconds=300):
    """Return the first truthy result of `predicate`. On timeout, raise a TimeoutError that names `description`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds} seconds waiting for {description}")
        time.sleep(0.5)
    return result


def install_tools():
    subprocess.run([HARNESS_DIRECTORY / "install.sh", TOOLS_DIRECTORY], check=True)


def find_init_pid():
    """Return the host PID of the init process of the cluster's namespaces, or None if the cluster is not running."""
    with suppress(OSError, IndexError):
        launcher_pid = (STATE_DIRECTORY / "launcher").read_text()
        if str(STATE_DIRECTORY) in Path(f"/proc/{launcher_pid}/cmdline").read_text():
            return int(Path(f"/proc/{launcher_pid}/task/{launcher_pid}/children").read_text().split()[0])
    return None


def build_nsenter_command():
    """Return the argv prefix that runs a command in the cluster's namespaces."""
    return ["nsenter", f"--target={find_init_pid()}", "--all"]


def run_command(*command, stdin=None, check=True):
    """Run `command` in the cluster's namespaces.

    With `check`, returns its stdout and raises RuntimeError if it fails. Otherwise returns its stdout and stderr.
    """
    result = subprocess.run(
        [*build_nsenter_command(), *map(str, command)],
        input=stdin,
        env=ENVIRONMENT | {"TMPDIR": "/run/tmp"},
        text=True,
        capture_output=True,
    )
    if check and result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout if check else result.stdout + result.stderr


@contextmanager
def run_in_background(*command):
    """Run `command` in the cluster's namespaces until the block exits. It inherits the test's stdout and stderr."""
    with subprocess.Popen(
        [*build_nsenter_command(), *map(str, command)], env=ENVIRONMENT, start_new_session=True
    ) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def run_kubectl(*arguments, **options):
    return run_command("kubectl", *arguments, **options)


def list_resources(kind, namespace, *arguments):
    return json.loads(run_kubectl("get", kind, "--namespace", namespace, "--output=json", *arguments))["items"]


def apply_manifests(*objects):
    run_kubectl("apply", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


@contextmanager
def enter_network():
    """Move this thread, and the threads and processes that it starts, into the cluster's network."""
    libc = ctypes.CDLL(None, use_errno=True)

    def set_namespace(namespace_file):
        if libc.setns(namespace_file.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "Cannot change the network namespace")

    with (
        open("/proc/thread-self/ns/net") as host_namespace,
        open(f"/proc/{find_init_pid()}/ns/net") as cluster_namespace,
    ):
        set_namespace(cluster_namespace)
        try:
            yield
        finally:
            set_namespace(host_namespace)


def _create_cgroups():
    """Create a child of each of this process's cgroups, and record and return their paths."""
    cgroups = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        parent = Path("/sys/fs/cgroup", controllers.removeprefix("name=") or "unified", path.lstrip("/"))
        cgroups.append(parent / f"kit-cluster-{os.getpid()}")
    (STATE_DIRECTORY / "cgroups").write_text("\n".join(map(str, cgroups)))
    for cgroup in cgroups:
        cgroup.mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (cgroup / name).exists():
                (cgroup / name).write_text((cgroup.parent / name).read_text())
    return cgroups


def _launch_node():
    """Start `node.sh` in new namespaces and cgroups, and return the process. The node runs until its stdin closes."""
    cgroups = _create_cgroups()
    namespace_options = ["--net", "--mount", "--pid", "--ipc", "--uts", "--cgroup", "--propagation=private"]
    node_command = [
        "catatonit",
        "--",
        HARNESS_DIRECTORY / "node.sh",
        STATE_DIRECTORY,
        TOOLS_DIRECTORY,
        NODE_ADDRESS,
        sys.executable,
        HARNESS_DIRECTORY / "fake_controllers.py",
    ]
    # The user namespace is created first, and waits for its ID maps, so that it owns the other namespaces.
    user_namespace_command = ["unshare", "--user", "sh", "-c", 'read -r _ && exec "$@"', "-"]
    with open(STATE_DIRECTORY / "node.log", "w") as log_file:
        launcher = subprocess.Popen(
            [
                *user_namespace_command,
                "unshare",
                *namespace_options,
                "--fork",
                "--kill-child",
                "--mount-proc",
                *node_command,
            ],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env=ENVIRONMENT,
            start_new_session=True,
        )
    (STATE_DIRECTORY / "launcher").write_text(str(launcher.pid))
    proc_directory = Path(f"/proc/{launcher.pid}")
    wait_until(
        lambda: (proc_directory / "ns/user").readlink() != Path("/proc/self/ns/user").readlink(), "a user namespace"
    )
    for cgroup in cgroups:
        (cgroup / "cgroup.procs").write_text(str(launcher.pid))
    for name in ("uid_map", "gid_map"):
        (proc_directory / name).write_text("0 0 65536")
    launcher.stdin.write(b"\n")
    launcher.stdin.flush()
    return launcher


@contextmanager
def run_cluster():
    """Start the cluster unless it is already running. A cluster started here also stops if this process is killed."""
    if find_init_pid():
        yield
        return
    install_tools()
    stop_cluster()
    STATE_DIRECTORY.mkdir(mode=0o700)
    try:
        launcher = _launch_node()

        def is_node_ready():
            if launcher.poll() is not None:
                raise RuntimeError(f"The cluster did not start:\n{(STATE_DIRECTORY / 'node.log').read_text()}")
            return find_init_pid() and " Ready " in run_kubectl("get", "nodes", check=False)

        wait_until(is_node_ready, "the node to be ready")
        yield
    finally:
        stop_cluster()


def stop_cluster():
    """Kill the cluster if it is running, and delete its cgroups and its state."""
    if pid := find_init_pid():
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not find_init_pid(), "the cluster to stop")

    def try_remove_cgroup(cgroup):
        with suppress(OSError):  # a cgroup is busy until its last process has been reaped
            for directory, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(directory)
        return not os.path.exists(cgroup)

    with suppress(FileNotFoundError):
        for cgroup in (STATE_DIRECTORY / "cgroups").read_text().splitlines():
            wait_until(lambda cgroup=cgroup: try_remove_cgroup(cgroup), f"{cgroup} to be removed")
    shutil.rmtree(STATE_DIRECTORY, ignore_errors=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["start"]:
            with suppress(KeyboardInterrupt), run_cluster():
                print("The cluster is running.", flush=True)
                wait_until(lambda: not find_init_pid(), "the cluster to stop", timeout_seconds=86400)
        case ["stop"]:
            stop_cluster()
        case ["run", *command] if find_init_pid():
            print(run_command(*command, check=False), end="")
        case _:
            sys.exit(__doc__)
