"""Builds the manifests of pods and volume claims.

Every pod meets the `restricted` Pod Security Standard and receives no credentials.
"""

import hashlib
import json
from collections.abc import Sequence

from kit_worker.sandbox.backends.kubernetes.api import KubernetesObject
from kit_worker.sandbox.backends.kubernetes.settings import KubernetesSettings
from kit_worker.sandbox.interface import WORKSPACE_DIRECTORY

ROLE_LABEL = "kit-agency/role"  # The chart's NetworkPolicies select pods by this label.

# Annotations of a pod
IN_USE_ANNOTATION = "kit-agency/held"  # present until the worker has confirmed that the pod's commands have exited
SPEC_DIGEST_ANNOTATION = "kit-agency/shape"  # A pod is reused only for a manifest with the same digest.
# Annotations of a volume claim
VOLUME_ANNOTATION = "kit-agency/storage"  # the volume name
LAST_USED_ANNOTATION = "kit-agency/used"
INCOMPLETE_ANNOTATION = "kit-agency/incomplete"  # present until a copy into the claim has finished

# The interpreter is linked against this path, so it is the same in the helper image and in a sandbox container.
RUNTIME_DIRECTORY = "/opt/kit/runtime"
POD_RUNTIME_ARGV = (f"{RUNTIME_DIRECTORY}/bin/python3", "-I", f"{RUNTIME_DIRECTORY}/pod_runtime.py")
_RUNTIME_COPY_DIRECTORY = "/brought"  # where the init container mounts the emptyDir that it copies the runtime to
# The helper's limit must trigger first: it kills one command and reports why, but the kernel kills the whole pod.
_MEMORY_HEADROOM_MB = 256


def get_resource_name(volume_name: str) -> str:
    """Return the name of both the claim and the pod of `volume_name`, so that no two pods can write to one volume."""
    # A Kubernetes name cannot end in a dash. Names that end in "-0" also get the suffix, to keep the mapping injective.
    return f"kit-{volume_name}-0" if volume_name.endswith(("-", "-0")) else f"kit-{volume_name}"


def build_volume_claim(settings: KubernetesSettings, volume_name: str, annotations: dict[str, str]) -> KubernetesObject:
    return {
        "metadata": {
            "name": get_resource_name(volume_name),
            "labels": {ROLE_LABEL: "sandbox"},
            "annotations": {VOLUME_ANNOTATION: volume_name} | annotations,
        },
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": settings.kubernetes_volume_size}},
            "storageClassName": settings.kubernetes_storage_class,
        },
    }


def build_sandbox_pod(
    settings: KubernetesSettings, volume_name: str, image: str, memory_mb: int, *, should_mount_nix: bool = False
) -> KubernetesObject:
    """Build a pod that runs `image` on `volume_name`. An init container copies the helper and its interpreter in."""
    command = [*POD_RUNTIME_ARGV, "keep", str(settings.kubernetes_warm_seconds)]
    mounts = [
        _build_mount("runtime", RUNTIME_DIRECTORY, is_read_only=True),
        _build_mount("storage", WORKSPACE_DIRECTORY),
        _build_mount("tmp", "/tmp"),
    ]
    memory_request_mb = min(settings.kubernetes_memory_request_mb, memory_mb)
    container = _build_container(settings, "sandbox", command, mounts) | {
        "image": image,
        "workingDir": WORKSPACE_DIRECTORY,
        "env": [{"name": "KIT_POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
        "resources": {
            "requests": {"cpu": settings.kubernetes_cpu_request, "memory": f"{memory_request_mb}Mi"},
            "limits": {"cpu": settings.kubernetes_cpu_limit, "memory": f"{memory_mb + _MEMORY_HEADROOM_MB}Mi"},
        },
    }
    copy_runtime_command = _build_copy_command(RUNTIME_DIRECTORY, _RUNTIME_COPY_DIRECTORY)
    init_containers = [
        _build_container(settings, "helper", copy_runtime_command, [_build_mount("runtime", _RUNTIME_COPY_DIRECTORY)])
    ]
    if should_mount_nix:
        # Nix's programs work only at /nix. The mount hides the image's /nix, so that is copied to the volume first.
        nix_container = _build_container(settings, "nix", [*POD_RUNTIME_ARGV, "nix"], mounts)
        init_containers.append(nix_container | {"image": image, "workingDir": WORKSPACE_DIRECTORY})
        container["volumeMounts"] = [*mounts, _build_mount("storage", "/nix") | {"subPath": "nix"}]
    volumes = [
        {"name": "runtime", "emptyDir": {}},
        {"name": "tmp", "emptyDir": {"sizeLimit": settings.kubernetes_tmp_size}},
        _build_claim_reference("storage", volume_name),
    ]
    pod_name = get_resource_name(volume_name)
    return _build_pod(settings, pod_name, "sandbox", container, initContainers=init_containers, volumes=volumes)


def build_copy_pod(settings: KubernetesSettings, source_name: str, volume_name: str) -> KubernetesObject:
    """Build a pod that copies the files of the volume `source_name` to `volume_name`."""
    mounts = [_build_mount("source", "/source", is_read_only=True), _build_mount("storage", WORKSPACE_DIRECTORY)]
    return _build_pod(
        settings,
        get_resource_name(volume_name),
        "sandbox",
        _build_container(settings, "copy", _build_copy_command("/source", WORKSPACE_DIRECTORY), mounts),
        volumes=[_build_claim_reference("source", source_name), _build_claim_reference("storage", volume_name)],
        activeDeadlineSeconds=settings.kubernetes_start_seconds,
    )


def build_probe_pod(
    settings: KubernetesSettings, pod_name: str, role: str, arguments: Sequence[str]
) -> KubernetesObject:
    """Build a pod for the NetworkPolicy check, labelled `role`, that runs `pod_runtime.py` with `arguments`."""
    container = _build_container(settings, "probe", [*POD_RUNTIME_ARGV, *arguments], [])
    return _build_pod(settings, pod_name, role, container, activeDeadlineSeconds=3 * settings.kubernetes_start_seconds)


def _build_copy_command(source_directory: str, target_directory: str) -> list[str]:
    """Return an argv that copies the entries of `source_directory`. Root owns a volume's top level and lost+found."""
    find_entries = ["find", source_directory, "-mindepth", "1", "-maxdepth", "1", "!", "-name", "lost+found"]
    return [*find_entries, "-exec", "cp", "--archive", "--target-directory", target_directory, "{}", "+"]


def _build_mount(pod_volume_name: str, path: str, *, is_read_only: bool = False) -> KubernetesObject:
    return {"name": pod_volume_name, "mountPath": path, "readOnly": is_read_only}


def _build_claim_reference(pod_volume_name: str, volume_name: str) -> KubernetesObject:
    return {"name": pod_volume_name, "persistentVolumeClaim": {"claimName": get_resource_name(volume_name)}}


def _build_container(
    settings: KubernetesSettings, name: str, command: list[str], mounts: list[KubernetesObject]
) -> KubernetesObject:
    """Build an unprivileged container with the helper image and small resources, which a caller can override."""
    return {
        "name": name,
        "image": settings.kubernetes_helper_image,
        "imagePullPolicy": settings.kubernetes_pull_policy,
        "command": command,
        "volumeMounts": mounts,
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }


def _build_pod(
    settings: KubernetesSettings, pod_name: str, role: str, container: KubernetesObject, **spec_fields: object
) -> KubernetesObject:
    """Build a pod that runs `container` and is marked as in use. `spec_fields` are added to its spec."""
    uid = settings.kubernetes_user
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 2,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # The worker's proxy resolves names. Queries to the cluster's DNS could exfiltrate data.
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
        "runtimeClassName": settings.kubernetes_runtime_class,
        "nodeSelector": settings.kubernetes_node_selector,
        "tolerations": settings.kubernetes_tolerations,
        "imagePullSecrets": [{"name": secret} for secret in settings.kubernetes_pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": uid,
            "runAsGroup": uid,
            "fsGroup": uid,
            "fsGroupChangePolicy": "OnRootMismatch",  # Otherwise each start would traverse the whole volume.
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **spec_fields,
    }
    # Linkerd and Istio are disabled, because a service mesh's sidecar would give the pod an identity and a network.
    annotations = {
        IN_USE_ANNOTATION: "true",
        SPEC_DIGEST_ANNOTATION: hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest(),
        "linkerd.io/inject": "disabled",
    }
    labels = {ROLE_LABEL: role, "sidecar.istio.io/inject": "false"}
    return {"metadata": {"name": pod_name, "labels": labels, "annotations": annotations}, "spec": spec}
