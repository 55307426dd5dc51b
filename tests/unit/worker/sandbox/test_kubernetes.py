"""The pure functions of the Kubernetes backend. `tests/cluster` tests the whole backend on a real cluster."""

import re

import pytest

from kit_core.errors import KitError
from kit_worker.sandbox import SandboxSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.backends.kubernetes import manifests
from kit_worker.sandbox.backends.kubernetes.pod_status import get_pod_failure_reason
from kit_worker.sandbox.backends.kubernetes.settings import KubernetesSettings

SETTINGS = KubernetesSettings(kubernetes_namespace="sandboxes", kubernetes_helper_image="kit")
SANDBOX_POD = manifests.build_sandbox_pod(SETTINGS, "lane", "image", 512)


def build_pod(phase, container_state=None, is_being_deleted=False, **status_fields):
    """Return `SANDBOX_POD` as the API server reports it in `phase`."""
    container_statuses = [{"name": "sandbox", "image": "image", "state": container_state}] if container_state else []
    metadata = {"deletionTimestamp": "2027-01-01T00:00:00Z"} if is_being_deleted else {}
    status = {"phase": phase, "containerStatuses": container_statuses, **status_fields}
    return SANDBOX_POD | {"metadata": metadata, "status": status}


@pytest.mark.parametrize(
    "pod",
    [
        SANDBOX_POD,
        manifests.build_copy_pod(SETTINGS, "a", "b"),
        manifests.build_probe_pod(SETTINGS, "probe", "control", ["listen"]),
    ],
    ids=["sandbox", "copy", "probe"],
)
def test_pod_has_no_credentials_or_privileges(pod):
    spec = pod["spec"]
    assert not spec["automountServiceAccountToken"]
    assert not spec["enableServiceLinks"]
    assert spec["securityContext"]["runAsNonRoot"]
    for volume in spec.get("volumes", []):
        assert volume.keys() <= {"name", "emptyDir", "persistentVolumeClaim"}
    for container in spec["containers"] + spec.get("initContainers", []):
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert not container["securityContext"]["allowPrivilegeEscalation"]
        assert [variable["name"] for variable in container.get("env", [])] in ([], ["KIT_POD_UID"])


def test_resource_names_are_valid_and_unique():
    volume_names = ["a", "a-", "a-0", "a--0", "a-0-0", "-", "0", "x" * 49 + "-"]
    resource_names = {manifests.get_resource_name(volume_name) for volume_name in volume_names}
    assert len(resource_names) == len(volume_names)
    for resource_name in resource_names:
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", resource_name)


def test_memory_request_is_capped_at_the_limit():
    assert SANDBOX_POD["spec"]["containers"][0]["resources"]["requests"]["memory"] == "512Mi"


@pytest.mark.parametrize(
    ("pod", "expected_reason"),
    [
        (build_pod("Failed", {"terminated": {"reason": "OOMKilled", "exitCode": 137}}), "out of memory"),
        (build_pod("Pending", {"waiting": {"reason": "ImagePullBackOff", "message": "denied"}}), "pulled: denied"),
        (build_pod("Failed", reason="Evicted", message="The node was low on memory. "), "evicted: The node was low"),
        (build_pod("Failed", {"terminated": {"exitCode": 255, "message": "exec format error"}}), "exec format"),
        (build_pod("Failed", reason="OutOfcpu"), "its pod ended: OutOfcpu"),
        (build_pod("Running", {"running": {}}, is_being_deleted=True), "was deleted"),
    ],
)
def test_failure_reason_describes_the_pod_status(pod, expected_reason):
    assert expected_reason in get_pod_failure_reason(pod)


@pytest.mark.parametrize("waiting_reason", ["ContainerCreating", "PodInitializing", "ErrImagePull"])
def test_pod_that_can_still_start_has_no_failure_reason(waiting_reason):
    assert get_pod_failure_reason(build_pod("Pending", {"waiting": {"reason": waiting_reason}})) is None


def test_error_names_the_missing_setting(tmp_path):
    with pytest.raises(KitError, match="KIT_KUBERNETES_NAMESPACE is not set"):
        create_sandbox_backend(SandboxSettings(sandbox="kubernetes"), tmp_path)
