"""The sandbox backend that runs each sandbox as a pod with a PersistentVolumeClaim, in a dedicated namespace."""

from kit_worker.sandbox.backends.kubernetes.backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
