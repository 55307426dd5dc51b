"""Manages sandbox pods and their volume claims. All state is in the cluster, so any worker can manage any volume.

A volume has at most one pod. An idle pod is reused only if its previous worker confirmed that all of its commands had
exited. Any other pod is deleted first, which closes its previous worker's stream and kills its processes.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import datetime, timedelta

import structlog

from kit_core.clock import Clock, get_current_time
from kit_core.errors import KitError
from kit_core.settings import load_settings
from kit_worker.sandbox.backends.kubernetes import isolation, manifests, pods
from kit_worker.sandbox.backends.kubernetes.api import (
    POD_RESOURCE,
    VOLUME_CLAIM_RESOURCE,
    KubernetesObject,
    NamespaceClient,
    ObjectChangedError,
    connect_to_namespace,
)
from kit_worker.sandbox.backends.kubernetes.manifests import (
    IN_USE_ANNOTATION,
    INCOMPLETE_ANNOTATION,
    LAST_USED_ANNOTATION,
    ROLE_LABEL,
    SPEC_DIGEST_ANNOTATION,
    VOLUME_ANNOTATION,
    get_resource_name,
)
from kit_worker.sandbox.backends.kubernetes.pod_status import (
    has_pod_succeeded,
    is_being_deleted,
    is_pod_finished,
    is_pod_running,
)
from kit_worker.sandbox.backends.kubernetes.settings import KubernetesSettings
from kit_worker.sandbox.backends.kubernetes.stream import PodStream, attach_to_pod
from kit_worker.sandbox.interface import HelperStream, SandboxError, SandboxSpec
from kit_worker.sandbox.settings import SandboxSettings

log = structlog.get_logger()

_ISOLATION_CHECK_INTERVAL_SECONDS = 3600


def _get_annotations(kubernetes_object: KubernetesObject) -> dict[str, str]:
    return dict(kubernetes_object["metadata"].get("annotations", {}))


def _is_pod_in_use(pod: KubernetesObject) -> bool:
    return IN_USE_ANNOTATION in _get_annotations(pod) and not is_pod_finished(pod)


def _can_reuse_pod(pod: KubernetesObject, manifest: KubernetesObject) -> bool:
    """Whether `pod` is running, idle, and was created from the same spec as `manifest`."""
    annotations = _get_annotations(pod)
    return (
        is_pod_running(pod)
        and IN_USE_ANNOTATION not in annotations
        and annotations.get(SPEC_DIGEST_ANNOTATION) == _get_annotations(manifest)[SPEC_DIGEST_ANNOTATION]
    )


def _is_claim_usable(claim: KubernetesObject) -> bool:
    return not is_being_deleted(claim) and INCOMPLETE_ANNOTATION not in _get_annotations(claim)


async def _delete_claim_and_pod(namespace: NamespaceClient, volume_name: str) -> None:
    for resource in (VOLUME_CLAIM_RESOURCE, POD_RESOURCE):
        observed = await namespace.get_object(resource, get_resource_name(volume_name))
        if observed and not is_being_deleted(observed):
            await namespace.delete_object(resource, observed)


class KubernetesBackend:
    """A `SandboxBackend` for the namespace in `kubernetes_settings`, which default to the environment's."""

    def __init__(
        self,
        settings: SandboxSettings,
        kubernetes_settings: KubernetesSettings | None = None,
        clock: Clock = get_current_time,
    ) -> None:
        self._settings = settings
        self._kubernetes_settings = kubernetes_settings or load_settings(KubernetesSettings)
        self._clock = clock
        self._namespace_name = self._kubernetes_settings.kubernetes_namespace
        self._start_timeout_seconds = self._kubernetes_settings.kubernetes_start_seconds
        self._isolation_check_lock = asyncio.Lock()
        self._next_isolation_check_time = 0.0

    @asynccontextmanager
    async def open_stream(self, volume_name: str, spec: SandboxSpec) -> AsyncIterator[HelperStream]:
        manifest = manifests.build_sandbox_pod(
            self._kubernetes_settings,
            volume_name,
            spec.image or self._settings.sandbox_image,
            self._settings.get_memory_limit_mb(spec),
            should_mount_nix=spec.should_mount_nix,
        )
        async with connect_to_namespace(self._namespace_name) as namespace:
            await self._require_network_isolation(namespace)
            claim = await self._ensure_claim(namespace, volume_name)
            while True:
                pod = await self._acquire_pod(namespace, manifest)
                is_reused = is_pod_running(pod)
                async with AsyncExitStack() as stack:
                    try:
                        stream = await stack.enter_async_context(self._open_pod_stream(namespace, pod, claim))
                    except KitError:
                        if is_reused:
                            continue  # The pod reached its idle timeout just now, and `_open_pod_stream` deleted it.
                        raise
                    yield stream
                    return

    async def copy_volume(self, source_name: str, volume_name: str) -> bool:
        """Copy the files of `source_name` to `volume_name` in a pod, which works with every storage class."""
        async with connect_to_namespace(self._namespace_name) as namespace:
            source_claim = await namespace.get_object(VOLUME_CLAIM_RESOURCE, get_resource_name(source_name))
            if not source_claim or not _is_claim_usable(source_claim):
                return False
            if not await self._try_detach_volume(namespace, source_name):
                return False
            annotations = {INCOMPLETE_ANNOTATION: "true", LAST_USED_ANNOTATION: self._clock().isoformat()}
            claim_manifest = manifests.build_volume_claim(self._kubernetes_settings, volume_name, annotations)
            try:
                claim = await namespace.create_object(VOLUME_CLAIM_RESOURCE, claim_manifest)
            except ObjectChangedError:
                return False
            try:
                pod_manifest = manifests.build_copy_pod(self._kubernetes_settings, source_name, volume_name)
                pod = await self._acquire_pod(namespace, pod_manifest)
                await pods.wait_for_pod(namespace, pod, has_pod_succeeded, self._start_timeout_seconds)
                await namespace.annotate_object(VOLUME_CLAIM_RESOURCE, claim, {INCOMPLETE_ANNOTATION: None})
                await namespace.delete_object(POD_RESOURCE, pod)
                await self._record_claim_use(namespace, source_claim)
            except (SandboxError, ObjectChangedError) as error:
                log.warning("volume copy failed", source=source_name, volume=volume_name, error=str(error))
                await _delete_claim_and_pod(namespace, volume_name)
                return False
            return True

    async def delete_volume(self, volume_name: str) -> None:
        async with connect_to_namespace(self._namespace_name) as namespace:
            await _delete_claim_and_pod(namespace, volume_name)

    async def list_volumes(self) -> dict[str, datetime]:
        """Return each volume's time of last use, which is the current time if it is in use.

        This also deletes finished and orphaned pods, so that each garbage collection of volumes removes them.
        """
        async with connect_to_namespace(self._namespace_name) as namespace:
            all_pods = await namespace.list_objects(POD_RESOURCE, labelSelector=ROLE_LABEL)
            all_claims = await namespace.list_objects(VOLUME_CLAIM_RESOURCE, labelSelector=ROLE_LABEL)
            claims = {claim["metadata"]["name"]: claim for claim in all_claims if not is_being_deleted(claim)}
            now = self._clock()
            names_in_use = set()
            for pod in all_pods:
                name = pod["metadata"]["name"]
                if self._is_pod_garbage(pod, now, has_claim=name in claims):
                    await namespace.delete_object(POD_RESOURCE, pod, should_match_version=True)
                elif _is_pod_in_use(pod):
                    names_in_use.add(name)
        last_use_times = {}
        for name, claim in claims.items():
            annotations = _get_annotations(claim)
            last_use_time = now if name in names_in_use else datetime.fromisoformat(annotations[LAST_USED_ANNOTATION])
            last_use_times[annotations[VOLUME_ANNOTATION]] = last_use_time
        return last_use_times

    def _is_pod_garbage(self, pod: KubernetesObject, now: datetime, *, has_claim: bool) -> bool:
        """Whether `pod` has finished and been released, or is old and not running on an existing claim."""
        if is_pod_finished(pod) and IN_USE_ANNOTATION not in _get_annotations(pod):
            return True
        # A worker may still be waiting for a younger pod, or reading its status.
        age = now - datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
        is_old = age > timedelta(seconds=3 * self._start_timeout_seconds)
        return is_old and not (is_pod_running(pod) and has_claim)

    async def _require_network_isolation(self, namespace: NamespaceClient) -> None:
        """Verify that NetworkPolicy is enforced, unless a recent check passed or the operator has opted out."""
        async with self._isolation_check_lock:
            is_check_due = time.monotonic() >= self._next_isolation_check_time
            if is_check_due and not self._kubernetes_settings.kubernetes_accept_open_network:
                await isolation.verify_network_isolation(namespace, self._kubernetes_settings)
                self._next_isolation_check_time = time.monotonic() + _ISOLATION_CHECK_INTERVAL_SECONDS

    async def _ensure_claim(self, namespace: NamespaceClient, volume_name: str) -> KubernetesObject:
        """Return the claim of `volume_name`, and record its use. A missing or incomplete claim is created anew."""
        claim_name = get_resource_name(volume_name)
        annotations = {LAST_USED_ANNOTATION: self._clock().isoformat()}
        async for _ in pods.poll_with_backoff(self._start_timeout_seconds):
            claim = await namespace.get_object(VOLUME_CLAIM_RESOURCE, claim_name)
            with suppress(ObjectChangedError):
                if claim is None:
                    manifest = manifests.build_volume_claim(self._kubernetes_settings, volume_name, annotations)
                    return await namespace.create_object(VOLUME_CLAIM_RESOURCE, manifest)
                if _is_claim_usable(claim):
                    return await namespace.annotate_object(VOLUME_CLAIM_RESOURCE, claim, dict(annotations))
                await _delete_claim_and_pod(namespace, volume_name)
        raise SandboxError(f"The sandbox cannot start: its old volume {claim_name} is still being deleted")

    async def _try_detach_volume(self, namespace: NamespaceClient, volume_name: str) -> bool:
        """Delete the idle pod of `volume_name`, which ties the volume to its node. Returns False if it is in use."""
        async for _ in pods.poll_with_backoff(self._start_timeout_seconds):
            pod = await namespace.get_object(POD_RESOURCE, get_resource_name(volume_name))
            # With `kubernetes_warm_seconds` at 0, the last pod is still terminating and still marked as in use.
            if not pod or not is_being_deleted(pod):
                break
        if pod:
            if _is_pod_in_use(pod):
                return False
            await namespace.delete_object(POD_RESOURCE, pod, should_match_version=True)
        return True

    async def _acquire_pod(self, namespace: NamespaceClient, manifest: KubernetesObject) -> KubernetesObject:
        """Return a pod for `manifest` that is marked as in use: the existing one if it is reusable, else a new one."""
        name = manifest["metadata"]["name"]
        async for _ in pods.poll_with_backoff(self._start_timeout_seconds):
            pod = await namespace.get_object(POD_RESOURCE, name)
            with suppress(ObjectChangedError):
                if pod is None:
                    return await namespace.create_object(POD_RESOURCE, manifest)
                if _can_reuse_pod(pod, manifest):
                    return await namespace.annotate_object(
                        POD_RESOURCE, pod, {IN_USE_ANNOTATION: "true"}, should_match_version=True
                    )
                if not is_being_deleted(pod):
                    # Never force the deletion: on a partitioned node, the pod would continue to write to the volume.
                    await namespace.delete_object(POD_RESOURCE, pod)
        raise SandboxError(f"The sandbox cannot start: its former pod {name} does not end. Its node may be down.")

    @asynccontextmanager
    async def _open_pod_stream(
        self, namespace: NamespaceClient, pod: KubernetesObject, claim: KubernetesObject
    ) -> AsyncIterator[PodStream]:
        """Start the helper in `pod`. On exit, mark `pod` as idle if it can be reused, and otherwise delete it."""
        stream = None
        try:
            await pods.wait_for_pod(namespace, pod, is_pod_running, self._start_timeout_seconds)
            async with attach_to_pod(namespace, pod) as stream:
                if not await stream.reader.read(1):  # `pod_runtime.run_helper` writes one byte when it is ready.
                    raise SandboxError(f"The sandbox cannot start: {await stream.get_exit_reason()}")
                yield stream
        finally:
            with suppress(KitError, ObjectChangedError):
                if stream and stream.has_exited_cleanly and self._kubernetes_settings.kubernetes_warm_seconds:
                    await namespace.annotate_object(POD_RESOURCE, pod, {IN_USE_ANNOTATION: None})
                else:
                    await pods.delete_pods(namespace, pod)
                await self._record_claim_use(namespace, claim)

    async def _record_claim_use(self, namespace: NamespaceClient, claim: KubernetesObject) -> None:
        with suppress(ObjectChangedError):
            await namespace.annotate_object(
                VOLUME_CLAIM_RESOURCE, claim, {LAST_USED_ANNOTATION: self._clock().isoformat()}
            )
