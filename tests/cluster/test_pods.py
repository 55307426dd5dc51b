"""The Kubernetes backend on a real cluster: the conformance suite, and then the behaviour that is specific to pods."""

import asyncio
import hashlib
import json
import random
import secrets
import sys
from datetime import timedelta

import pytest

from kit_core.clock import get_current_time
from kit_core.errors import TransientError
from kit_worker.guest.pod_runtime import PROBE_PORT
from kit_worker.sandbox.backends.kubernetes import KubernetesBackend
from kit_worker.sandbox.backends.kubernetes.manifests import INCOMPLETE_ANNOTATION
from kit_worker.sandbox.backends.kubernetes.settings import KubernetesSettings
from kit_worker.sandbox.interface import HOME_DIRECTORY, DiskLimitError, SandboxError, SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox
from kit_worker.sandbox.settings import SandboxSettings
from tests.cluster import cluster, images, sandboxes
from tests.support.sandbox_conformance import SandboxConformanceSuite

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

WORKER_SCRIPT = """
import asyncio, sys
from kit_worker.sandbox.backends.kubernetes import KubernetesBackend
from kit_worker.sandbox.backends.kubernetes.settings import KubernetesSettings
from kit_worker.sandbox.interface import SandboxSpec
from kit_worker.sandbox.lifecycle import start_sandbox
from kit_worker.sandbox.settings import SandboxSettings

async def main():
    settings = SandboxSettings()
    kubernetes_settings = KubernetesSettings(kubernetes_accept_open_network=True, kubernetes_warm_seconds=1)
    backend = KubernetesBackend(settings, kubernetes_settings)
    async with start_sandbox(backend, sys.argv[1], SandboxSpec(), settings) as sandbox:
        print("ready", flush=True)
        await sandbox.run_command("sleep 987")

asyncio.run(main())
"""
# Not every Python build has os.memfd_create, so the script calls the C library.
FILL_MEMFD_SCRIPT = """
import ctypes, os
descriptor = ctypes.CDLL(None).memfd_create(b"x", 0)
for _ in range(600):
    os.write(descriptor, bytes(1 << 20))
"""


@pytest.fixture(scope="module")
def backend_environment(running_cluster):
    """The variables that configure the backend for a namespace that this module's tests share."""
    images.build_busybox_image()
    name = f"pods-{secrets.token_hex(2)}"
    with sandboxes.create_namespace(name) as kubeconfig:
        yield sandboxes.build_environment(name, kubeconfig)


@pytest.fixture
def namespace(backend_environment, cluster_network, monkeypatch):
    """The name of the sandbox namespace. The backend's variables are set for the test."""
    for name, value in backend_environment.items():
        monkeypatch.setenv(name, value)
    return backend_environment["KIT_KUBERNETES_NAMESPACE"]


@pytest.fixture
def volume_name(namespace):
    """An unused volume name. All pods and claims are deleted after the test."""
    yield f"s{secrets.token_hex(4)}"
    cluster.run_kubectl("delete", "pods,pvc", "--all", "--wait=false", "--namespace", namespace)


def create_backend(clock=get_current_time, **overrides):
    """Create a backend, as a separate worker would. `overrides` are settings without their `kubernetes_` prefix.

    The NetworkPolicy check is disabled by default, because it has its own tests.
    """
    overrides = {"accept_open_network": True} | overrides
    settings = KubernetesSettings(**{f"kubernetes_{name}": value for name, value in overrides.items()})
    return KubernetesBackend(SandboxSettings(), settings, clock)


def start_pod_sandbox(volume_name, image=None, memory_mb=None, should_mount_nix=False, **overrides):
    spec = SandboxSpec(image, memory_mb, should_mount_nix)
    return start_sandbox(create_backend(**overrides), volume_name, spec, SandboxSettings())


def find_pod(namespace, volume_name):
    pods = cluster.list_resources("pods", namespace, f"--field-selector=metadata.name=kit-{volume_name}")
    return pods[0] if pods else None


async def wait_in_thread(predicate, description):
    return await asyncio.to_thread(cluster.wait_until, predicate, description)


async def wait_for_pod_exit(namespace, volume_name):
    await wait_in_thread(lambda: find_pod(namespace, volume_name)["status"]["phase"] == "Succeeded", "the pod to exit")


async def wait_for_pod_deletion(namespace, volume_name):
    await wait_in_thread(lambda: not find_pod(namespace, volume_name), "the pod to be deleted")


class TestConformance(SandboxConformanceSuite):
    # KIT_SANDBOX_DISK_MB does not apply to pods. The tests of a full volume and of /tmp below cover their limits.
    test_disk_limit_stops_the_sandbox_but_allows_reads = None

    @pytest.fixture
    def settings(self, namespace):
        return SandboxSettings()

    @pytest.fixture
    def backend(self, namespace):
        return create_backend()

    @pytest.fixture
    def second_backend(self, namespace):
        return create_backend()


async def test_volume_can_be_copied(volume_name):
    """The conformance suite would only skip its copy test if this failed."""
    async with start_pod_sandbox(volume_name):
        pass
    assert await create_backend().copy_volume(volume_name, f"{volume_name}-copy")


async def test_default_image_and_bundled_interpreter_have_required_versions(volume_name):
    async with start_pod_sandbox(volume_name) as sandbox:
        assert (await sandbox.run_command([*sandbox.python_argv, "--version"])).output.startswith("Python 3.15.")
        assert (await sandbox.run_command("python --version")).output.startswith("Python 3.15.")
        assert (await sandbox.run_command("node --version")).output.startswith("v26.")
        result = await sandbox.run_command(
            "npm --version && cc --version && python3 -m venv venv && venv/bin/pip --version"
        )
        assert result.is_success, result


async def test_image_needs_only_a_static_shell(volume_name):
    async with start_pod_sandbox(volume_name, images.build_busybox_image()) as sandbox:
        assert (await sandbox.run_command("ls /lib /usr 2>/dev/null; echo $((6 * 7))")).output == "42\n"
        script = "import asyncio, gzip, hashlib, json, tarfile; print('ok')"
        assert (await sandbox.run_command([*sandbox.python_argv, "-c", script])).output == "ok\n"


async def test_nix_store_is_writable_and_persists_until_the_image_changes(volume_name):
    copy_name = f"{volume_name}-copy"
    first_image = images.build_nix_image(1)
    async with start_pod_sandbox(volume_name, first_image, should_mount_nix=True, warm_seconds=0) as sandbox:
        result = await sandbox.run_command(
            "hello && touch /nix/var/nix/db/big-lock && mkdir /nix/store/built && chmod 555 /nix/store/built"
        )
        assert result.is_success, result
        assert result.output == "1\n"
    assert await create_backend().copy_volume(volume_name, copy_name)
    for name in (volume_name, copy_name):
        async with start_pod_sandbox(name, first_image, should_mount_nix=True) as sandbox:
            assert (await sandbox.run_command("ls /nix/store")).output == "built\nhello-1\n"
    async with start_pod_sandbox(volume_name, images.build_nix_image(2), should_mount_nix=True) as sandbox:
        assert (await sandbox.run_command("hello")).output == "2\n"
        assert (await sandbox.run_command("ls /nix/store")).output == "hello-2\n"
    async with start_pod_sandbox(volume_name, images.build_busybox_image(), should_mount_nix=True) as sandbox:
        assert (await sandbox.run_command("mkdir /nix/store")).is_success


async def test_stream_preserves_binary_data_in_both_directions(volume_name):
    data = random.Random(7).randbytes(20_000_000)
    async with start_pod_sandbox(volume_name) as sandbox:
        await sandbox.write_file("blob", data)
        assert (await sandbox.run_command("sha256sum blob")).output.split()[0] == hashlib.sha256(data).hexdigest()
        assert await sandbox.read_file("blob", max_bytes=len(data)) == data


async def test_suspended_helper_applies_back_pressure(volume_name, namespace):
    async with create_backend().open_stream(volume_name, SandboxSpec()) as stream:
        suspend_command = ["pkill", "-STOP", "-f", "runtime/helper[.]py"]
        cluster.run_kubectl("exec", f"kit-{volume_name}", "--namespace", namespace, "--", *suspend_command)
        with pytest.raises(TimeoutError):
            for _ in range(300):
                stream.writer.write(bytes(1 << 20))
                await asyncio.wait_for(stream.writer.drain(), 5)


async def test_idle_pod_is_reused_without_its_processes_and_temporary_files(volume_name, namespace):
    async with start_pod_sandbox(volume_name) as sandbox:
        result = await sandbox.run_command("echo kept >note; touch /tmp/file; setsid sleep 987 >/dev/null 2>&1 &")
        assert result.is_success
        first_uid = find_pod(namespace, volume_name)["metadata"]["uid"]
    async with start_pod_sandbox(volume_name) as sandbox:
        assert find_pod(namespace, volume_name)["metadata"]["uid"] == first_uid
        assert (await sandbox.run_command("cat note")).output == "kept\n"
        assert (await sandbox.run_command("ls /tmp")).output == ""
        assert (await sandbox.run_command("pgrep sleep")).output == ""


async def test_idle_pod_exits_and_is_collected_but_its_volume_persists(volume_name, namespace):
    async with start_pod_sandbox(volume_name, warm_seconds=1) as sandbox:
        await sandbox.run_command("sleep 3; echo kept >note")
    await wait_for_pod_exit(namespace, volume_name)
    assert volume_name in await create_backend().list_volumes()
    await wait_for_pod_deletion(namespace, volume_name)
    async with start_pod_sandbox(volume_name) as sandbox:
        assert await sandbox.read_file("note") == b"kept\n"


async def test_pod_is_not_reused_for_another_image(volume_name):
    async with start_pod_sandbox(volume_name):
        pass
    async with start_pod_sandbox(volume_name, images.build_busybox_image()) as sandbox:
        assert (await sandbox.run_command("test -e /bin/busybox")).is_success


async def test_cleanup_of_a_fenced_worker_does_not_affect_the_new_pod(volume_name):
    old_context = start_pod_sandbox(volume_name)
    old_sandbox = await old_context.__aenter__()
    writer_task = asyncio.create_task(old_sandbox.run_command("while true; do echo old >>log; sleep 0.05; done"))
    async with start_pod_sandbox(volume_name) as new_sandbox:
        with pytest.raises(SandboxError, match="took over its volume"):
            await writer_task
        await old_context.__aexit__(None, None, None)
        assert (await new_sandbox.run_command("rm -f log; sleep 1; ls")).output == ""


async def test_pod_of_a_killed_worker_exits_and_is_collected(volume_name, namespace):
    argv = [sys.executable, "-c", WORKER_SCRIPT, volume_name]
    worker = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE)
    assert await worker.stdout.readline() == b"ready\n"
    worker.kill()
    await worker.wait()
    await wait_for_pod_exit(namespace, volume_name)
    assert volume_name in await create_backend(clock=lambda: get_current_time() + timedelta(hours=1)).list_volumes()
    await wait_for_pod_deletion(namespace, volume_name)


async def test_volume_in_use_is_neither_collected_nor_copied(volume_name):
    future_time = get_current_time() + timedelta(days=30)
    async with start_pod_sandbox(volume_name) as sandbox:
        assert (await create_backend(clock=lambda: future_time).list_volumes())[volume_name] == future_time
        assert not await create_backend().copy_volume(volume_name, f"{volume_name}-copy")
        assert (await sandbox.run_command("true")).is_success


async def test_incomplete_copy_is_replaced_by_an_empty_volume(volume_name, namespace):
    async with start_pod_sandbox(volume_name) as sandbox:
        await sandbox.write_file("partial", b"")
    annotation = f"{INCOMPLETE_ANNOTATION}=true"
    cluster.run_kubectl("annotate", "pvc", f"kit-{volume_name}", annotation, "--namespace", namespace)
    async with start_pod_sandbox(volume_name) as sandbox:
        assert (await sandbox.run_command("ls")).output == ""


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"image": "localhost/absent:test"}, "the image localhost/absent:test cannot be pulled"),
        ({"image": "Not An Image"}, "the image Not An Image cannot be pulled"),
        ({"node_selector": {"pool": "absent"}, "start_seconds": 10}, "no node can take its pod.*node affinity"),
        ({"storage_class": "absent", "start_seconds": 10}, 'storageclass.* "absent" not found'),
        ({"runtime_class": "gvisor"}, 'RuntimeClass "gvisor" not found'),
    ],
)
async def test_pod_that_cannot_start_is_reported_and_deleted(volume_name, namespace, options, expected_error):
    with pytest.raises(SandboxError, match=expected_error):
        async with start_pod_sandbox(volume_name, **options):
            pass
    await wait_for_pod_deletion(namespace, volume_name)


async def test_eviction_for_the_tmp_size_limit_is_reported(volume_name):
    async with start_pod_sandbox(volume_name, tmp_size="5Mi") as sandbox:
        with pytest.raises(SandboxError, match=r'evicted: Usage of EmptyDir volume "tmp" exceeds the limit "5Mi"'):
            await sandbox.run_command("head -c 20M /dev/zero >/tmp/big; sleep 500")


async def test_eviction_by_a_node_drain_is_reported(volume_name, namespace):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": f"kit-{volume_name}"}}
    path = f"/api/v1/namespaces/{namespace}/pods/kit-{volume_name}/eviction"
    async with start_pod_sandbox(volume_name) as sandbox:
        with pytest.raises(SandboxError, match="evicted"):
            await asyncio.gather(
                sandbox.run_command("sleep 500"),
                asyncio.to_thread(cluster.run_kubectl, "create", "--raw", path, "-f", "-", stdin=json.dumps(eviction)),
            )


async def test_oom_kill_for_memory_that_the_helper_cannot_measure_is_reported(volume_name):
    async with start_pod_sandbox(volume_name, memory_mb=64) as sandbox:
        with pytest.raises(SandboxError, match="ran out of memory"):
            await sandbox.run_command(["python3", "-c", FILL_MEMFD_SCRIPT])
            await sandbox.run_command("sleep 500")


async def test_full_volume_is_reported_and_its_cache_is_deleted_on_the_next_start(volume_name):
    async with start_pod_sandbox(volume_name, volume_size="20Mi") as sandbox:
        await sandbox.write_file("work", b"kept")
        with pytest.raises(DiskLimitError, match="disk is full"):
            await sandbox.run_command(f"mkdir ~/.cache; cat /dev/zero >{HOME_DIRECTORY}/.cache/big; sleep 500")
    async with start_pod_sandbox(volume_name) as sandbox:
        assert await sandbox.read_file("work") == b"kept"


async def test_enforced_policy_passes_the_check_and_the_probes_are_deleted(volume_name, namespace):
    async with start_pod_sandbox(volume_name, accept_open_network=False) as sandbox:
        assert (await sandbox.run_command("true")).is_success

    def list_pod_names():
        return [pod["metadata"]["name"] for pod in cluster.list_resources("pods", namespace)]

    await wait_in_thread(lambda: list_pod_names() == [f"kit-{volume_name}"], "the probe pods to be deleted")


async def test_unenforced_policy_prevents_the_start_unless_accepted(volume_name, monkeypatch):
    namespace = f"open-{volume_name}"
    with sandboxes.create_namespace(namespace, should_enforce_policy=False) as kubeconfig:
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        with pytest.raises(SandboxError, match="does not enforce NetworkPolicy"):
            async with start_pod_sandbox(volume_name, namespace=namespace, accept_open_network=False):
                pass
        assert cluster.list_resources("pvc", namespace) == []
        async with start_pod_sandbox(volume_name, namespace=namespace, accept_open_network=True) as sandbox:
            assert (await sandbox.run_command("true")).is_success


async def test_broken_network_is_not_mistaken_for_an_enforced_policy(volume_name, monkeypatch):
    namespace = f"broken-{volume_name}"
    drop_rule = ["FORWARD", "-p", "tcp", "--dport", PROBE_PORT, "-j", "DROP"]
    with sandboxes.create_namespace(namespace) as kubeconfig:
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        cluster.run_command("iptables", "--wait", "-I", *drop_rule)
        try:
            with pytest.raises(SandboxError, match="is unknown"):
                async with start_pod_sandbox(volume_name, namespace=namespace, accept_open_network=False):
                    pass
        finally:
            cluster.run_command("iptables", "--wait", "-D", *drop_rule)


async def test_quota_limits_the_number_of_volumes(volume_name, monkeypatch):
    namespace = f"quota-{volume_name}"
    with sandboxes.create_namespace(namespace, "sandbox.volume.keep=1", "sandbox.volume.quota=2") as kubeconfig:
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        for name in ("one", "two"):
            async with start_pod_sandbox(name, namespace=namespace):
                pass
        with pytest.raises(SandboxError, match="exceeded quota: volumes"):
            async with start_pod_sandbox("three", namespace=namespace):
                pass


async def test_worker_has_no_permissions_in_another_namespace(namespace):
    with pytest.raises(SandboxError, match="forbidden"):
        await create_backend(namespace="default").list_volumes()


async def test_unreachable_api_server_raises_a_transient_error(namespace, monkeypatch, tmp_path):
    kubeconfig = tmp_path / "config"
    kubeconfig.write_text(cluster.KUBECONFIG.read_text().replace(":6443", ":6444"))
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    with pytest.raises(TransientError, match="does not answer"):
        await create_backend().list_volumes()
