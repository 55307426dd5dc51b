"""The operator's settings for sandbox pods. The Helm chart sets all of them."""

from typing import Any, Literal

from pydantic import Field

from kit_core.settings import Settings

_QUANTITY_REGEX = r"^\d+(\.\d+)?(m|[KMGT]i|[kMGT])?$"


class KubernetesSettings(Settings):
    kubernetes_namespace: str = Field(
        pattern=r"^[a-z0-9-]{1,63}$", description="The namespace for one installation's sandboxes, and nothing else."
    )
    kubernetes_helper_image: str = Field(description="The product's image, which brings the helper into each pod.")
    kubernetes_pull_policy: Literal["Always", "IfNotPresent", "Never"] = Field(
        "IfNotPresent", description="When a node pulls a sandbox's images."
    )
    kubernetes_pull_secrets: list[str] = Field([], description="Names of image pull Secrets, as a JSON list.")
    kubernetes_runtime_class: str | None = Field(None, description="A RuntimeClass, such as gvisor or kata.")
    kubernetes_node_selector: dict[str, str] = Field({}, description="Labels of the nodes for sandboxes, as JSON.")
    kubernetes_tolerations: list[dict[str, Any]] = Field([], description="The pods' tolerations, as JSON.")
    kubernetes_user: int = Field(10001, gt=0, description="The user and group id of every process in a sandbox.")
    kubernetes_cpu_request: str = Field("500m", pattern=_QUANTITY_REGEX, description="The CPU reserved for a sandbox.")
    kubernetes_cpu_limit: str = Field("4", pattern=_QUANTITY_REGEX, description="The most CPU that a sandbox may use.")
    kubernetes_memory_request_mb: int = Field(1024, gt=0, description="The memory reserved for a sandbox.")
    kubernetes_tmp_size: str = Field(
        "10Gi", pattern=_QUANTITY_REGEX, description="A sandbox is evicted if /tmp passes this."
    )
    kubernetes_volume_size: str = Field("50Gi", pattern=_QUANTITY_REGEX, description="The size of each new volume.")
    kubernetes_storage_class: str | None = Field(
        None, description="The volumes' class; the cluster's default if unset."
    )
    kubernetes_warm_seconds: int = Field(120, ge=0, description="How long an idle pod waits for its lane's next job.")
    kubernetes_start_seconds: int = Field(600, gt=0, description="How long a pod may take to get a node and start.")
    kubernetes_accept_open_network: bool = Field(
        False,
        description="Run agents even if the cluster does not enforce NetworkPolicy, so that they can reach it all.",
    )
