"""Interprets a pod's status, and describes its failures for the merge request."""

from kit_worker.sandbox.backends.kubernetes.api import KubernetesObject

# The `waiting` reasons of a container that will not start.
_IMAGE_FAILURE_REASONS = frozenset({"ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError"})
_START_FAILURE_REASONS = frozenset({"CreateContainerConfigError", "RunContainerError"})
_DELETED_POD_REASON = "its pod was deleted, by a user or by another worker that took over its volume"
_MAX_MESSAGE_LENGTH = 500
_MAX_WARNING_COUNT = 3


def get_pod_phase(pod: KubernetesObject) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def is_pod_running(pod: KubernetesObject) -> bool:
    """Whether `pod` is in the Running phase, and has not failed or been evicted or deleted."""
    return get_pod_phase(pod) == "Running" and not get_pod_failure_reason(pod)


def is_pod_finished(pod: KubernetesObject) -> bool:
    return get_pod_phase(pod) in ("Succeeded", "Failed")


def has_pod_succeeded(pod: KubernetesObject) -> bool:
    return get_pod_phase(pod) == "Succeeded"


def is_being_deleted(kubernetes_object: KubernetesObject) -> bool:
    return "deletionTimestamp" in kubernetes_object["metadata"]


def get_pod_failure_reason(pod: KubernetesObject | None) -> str | None:
    """Return why `pod` has terminated or cannot start, or None if it runs or can still start. None means deleted."""
    if pod is None:
        return _DELETED_POD_REASON
    status = pod.get("status", {})
    if status.get("reason") == "Evicted":
        return f"its pod was evicted: {status.get('message', '').strip()}"
    if disruption_message := _get_condition_message(pod, "DisruptionTarget", "True"):
        return f"its pod was evicted: {disruption_message}"
    for container_status in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if reason := _get_container_failure_reason(pod, container_status):
            return reason
    if is_being_deleted(pod):
        return _DELETED_POD_REASON
    if is_pod_finished(pod):
        return f"its pod ended: {_get_message(status) or get_pod_phase(pod)}"
    return None


def get_pod_pending_reason(pod: KubernetesObject, warning_events: list[KubernetesObject]) -> str:
    """Return why `pod` has not started yet. Failures of its volume appear only in `warning_events`."""
    warnings = (_get_message(event) for event in warning_events if event.get("reason") != "FailedScheduling")
    messages = list(dict.fromkeys(warnings))[-_MAX_WARNING_COUNT:]
    if scheduling_message := _get_condition_message(pod, "PodScheduled", "False"):
        messages.insert(0, f"no node can take its pod: {scheduling_message}")
    return "; ".join(messages) or f"its pod is still {get_pod_phase(pod)}"


def _get_container_failure_reason(pod: KubernetesObject, container_status: KubernetesObject) -> str | None:
    state = container_status.get("state", {})
    waiting, terminated = state.get("waiting", {}), state.get("terminated", {})
    if waiting.get("reason") in _IMAGE_FAILURE_REASONS:
        return f"the image {container_status['image']} cannot be pulled: {_get_message(waiting)}"
    if waiting.get("reason") in _START_FAILURE_REASONS:
        return f"its container cannot start: {_get_message(waiting)}"
    if terminated.get("reason") == "OOMKilled":
        memory_limit = pod["spec"]["containers"][0]["resources"]["limits"]["memory"]
        return f"it ran out of memory (its pod's limit is {memory_limit})"
    if (exit_code := terminated.get("exitCode")) and is_pod_finished(pod) and not is_being_deleted(pod):
        return f"its container {container_status['name']} exited with code {exit_code}: {_get_message(terminated)}"
    return None


def _get_condition_message(pod: KubernetesObject, condition_type: str, condition_status: str) -> str | None:
    """Return the message of the condition `condition_type` of `pod` if it has `condition_status`, else None."""
    for condition in pod.get("status", {}).get("conditions", []):
        if condition["type"] == condition_type and condition["status"] == condition_status:
            return _get_message(condition)
    return None


def _get_message(status: KubernetesObject) -> str:
    """Return the truncated `message`, or else the `reason`, of a pod status, container state, condition or event."""
    return str(status.get("message") or status.get("reason") or "").strip()[:_MAX_MESSAGE_LENGTH]
