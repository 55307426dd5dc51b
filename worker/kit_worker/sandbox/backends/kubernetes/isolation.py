"""Checks that the cluster enforces NetworkPolicy. Every cluster accepts such objects, but some ignore them.

The check uses three short-lived pods, and contacts nothing else. A control pod must reach a listener pod, so that a
broken network is not mistaken for an enforced policy. A pod with a sandbox's label must then fail to reach it.
"""

import secrets

from kit_worker.guest.pod_runtime import UNEXPECTED_STATE_EXIT_CODE
from kit_worker.sandbox.backends.kubernetes import manifests, pods
from kit_worker.sandbox.backends.kubernetes.api import POD_RESOURCE, KubernetesObject, NamespaceClient
from kit_worker.sandbox.backends.kubernetes.pod_status import get_pod_failure_reason, is_pod_finished, is_pod_running
from kit_worker.sandbox.backends.kubernetes.settings import KubernetesSettings
from kit_worker.sandbox.interface import SandboxError


async def verify_network_isolation(namespace: NamespaceClient, settings: KubernetesSettings) -> None:
    """Raise SandboxError unless the check proves that a sandbox pod in `namespace` cannot reach other pods."""
    timeout_seconds = settings.kubernetes_start_seconds
    name_prefix = f"probe-{secrets.token_hex(4)}"
    created_pods: list[KubernetesObject] = []

    async def create_probe(role: str, *arguments: str) -> KubernetesObject:
        manifest = manifests.build_probe_pod(settings, f"{name_prefix}-{role}", role, arguments)
        pod = await namespace.create_object(POD_RESOURCE, manifest)
        created_pods.append(pod)
        return pod

    async def check_port_state(role: str, address: str, expected_state: str) -> bool:
        """Return whether a pod labelled `role` finds the listener at `address` in `expected_state`."""
        pod = await create_probe(role, "expect", expected_state, address)
        pod = await pods.wait_for_pod(namespace, pod, is_pod_finished, timeout_seconds)
        container_state = pod["status"].get("containerStatuses", [{}])[0].get("state", {})
        exit_code = container_state.get("terminated", {}).get("exitCode")
        if exit_code not in (0, UNEXPECTED_STATE_EXIT_CODE):
            raise SandboxError(f"The check of the sandbox's network failed: {get_pod_failure_reason(pod)}")
        return bool(exit_code == 0)

    try:
        listener = await create_probe("listener", "listen")
        listener = await pods.wait_for_pod(namespace, listener, is_pod_running, timeout_seconds)
        address = listener["status"]["podIP"]
        is_reachable = await check_port_state("control", address, "open")
        if is_reachable and not await check_port_state("sandbox", address, "closed"):
            raise SandboxError(
                f"No agent was started: the cluster does not enforce NetworkPolicy in the namespace {namespace.name}, "
                "so a sandbox could reach other pods. Use a network plugin that enforces it, or accept this with "
                "the chart's sandbox.acceptOpenNetwork (KIT_KUBERNETES_ACCEPT_OPEN_NETWORK)."
            )
        # A listener that has terminated meanwhile would also appear as closed.
        if not is_reachable or not is_pod_running(await pods.refresh_pod(namespace, listener) or {}):
            raise SandboxError(
                f"No agent was started: whether the namespace {namespace.name} enforces NetworkPolicy is unknown, "
                "since the check's own listener could not be reached. The chart's policies allow that connection."
            )
    finally:
        await pods.delete_pods(namespace, *created_pods)
