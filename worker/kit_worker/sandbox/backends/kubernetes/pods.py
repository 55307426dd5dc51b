"""Polls and deletes pods. Every wait has a timeout, and reports the cluster's own reason when it expires."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

import structlog

from kit_core.errors import KitError
from kit_worker.sandbox.backends.kubernetes.api import POD_RESOURCE, KubernetesObject, NamespaceClient
from kit_worker.sandbox.backends.kubernetes.pod_status import get_pod_failure_reason, get_pod_pending_reason
from kit_worker.sandbox.interface import SandboxError

log = structlog.get_logger()

_MIN_POLL_INTERVAL_SECONDS = 0.1
_MAX_POLL_INTERVAL_SECONDS = 2


async def poll_with_backoff(timeout_seconds: float) -> AsyncIterator[None]:
    """Yield immediately, and then at growing intervals until `timeout_seconds` have passed."""
    start_time = time.monotonic()
    yield
    while (elapsed_seconds := time.monotonic() - start_time) < timeout_seconds:
        await asyncio.sleep(min(_MIN_POLL_INTERVAL_SECONDS + elapsed_seconds / 20, _MAX_POLL_INTERVAL_SECONDS))
        yield


async def refresh_pod(namespace: NamespaceClient, pod: KubernetesObject) -> KubernetesObject | None:
    """Return the current state of `pod`, or None if it was deleted or replaced by another of the same name."""
    current_pod = await namespace.get_object(POD_RESOURCE, pod["metadata"]["name"])
    return current_pod if current_pod and current_pod["metadata"]["uid"] == pod["metadata"]["uid"] else None


async def wait_for_pod(
    namespace: NamespaceClient,
    pod: KubernetesObject,
    predicate: Callable[[KubernetesObject], bool],
    timeout_seconds: float,
) -> KubernetesObject:
    """Return the first state of `pod` that satisfies `predicate`. Raises SandboxError on failure or timeout."""
    async for _ in poll_with_backoff(timeout_seconds):
        current_pod = await refresh_pod(namespace, pod)
        if current_pod and predicate(current_pod):
            return current_pod
        if not current_pod or get_pod_failure_reason(current_pod):
            raise SandboxError(f"The sandbox cannot start: {get_pod_failure_reason(current_pod)}")
        pod = current_pod
    # A claim has the same name as its pod, so this selects the warnings about both.
    selector = f"involvedObject.name={pod['metadata']['name']},type=Warning"
    reason = get_pod_pending_reason(pod, await namespace.list_objects("events", fieldSelector=selector))
    raise SandboxError(f"The sandbox did not start in {timeout_seconds} seconds: {reason}")


async def delete_pods(namespace: NamespaceClient, *pods: KubernetesObject) -> None:
    """Delete `pods`, and only log a failure, so that it cannot mask the caller's error.

    A pod that remains exits by itself, and is garbage-collected later.
    """
    for pod in pods:
        try:
            await namespace.delete_object(POD_RESOURCE, pod)
        except KitError:
            log.warning("sandbox pod deletion failed", pod=pod["metadata"]["name"])
