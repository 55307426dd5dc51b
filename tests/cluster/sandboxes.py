"""Creates a sandbox namespace from the chart, and a kubeconfig that has only a worker's permissions."""

import json
from contextlib import contextmanager

from tests.cluster import cluster, images


@contextmanager
def create_namespace(name, *chart_values, should_enforce_policy=True):
    """Create the namespace `name`, and yield the path of a kubeconfig for the worker's service account."""
    required_values = ["image.registry=localhost", "gitlab.url=http://localhost", "existingSecret=unused"]
    options = [f"--set={value}" for value in (*required_values, f"sandbox.namespace={name}", *chart_values)]
    chart = images.SOURCE_DIRECTORY / "deploy/chart"
    manifests = cluster.run_command("helm", "template", name, chart, "--show-only=templates/sandboxes.yaml", *options)
    cluster.run_kubectl("apply", "--filename=-", stdin=manifests)
    try:
        if should_enforce_policy:
            cluster.run_kubectl("label", "namespace", name, "enforce-policy=true")
        cluster.wait_until(lambda: cluster.list_resources("serviceaccounts", name), "the default service account")
        cluster.wait_until(lambda: cluster.list_resources("resourcequotas", name)[0]["status"].get("used"), "the quota")
        config = json.loads(cluster.KUBECONFIG.read_text())
        config["users"][0]["user"]["token"] = cluster.run_kubectl("create", "token", f"{name}-worker").strip()
        path = cluster.STATE_DIRECTORY / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        yield path
    finally:
        cluster.run_kubectl("delete", "namespace", name, "--wait=false")


def build_environment(name, kubeconfig):
    """Return the variables that configure the Kubernetes backend for the namespace `name`."""
    return {
        "KUBECONFIG": str(kubeconfig),
        "KIT_KUBERNETES_NAMESPACE": name,
        "KIT_KUBERNETES_HELPER_IMAGE": images.build_runtime_image(),
        "KIT_KUBERNETES_PULL_POLICY": "Never",
        "KIT_KUBERNETES_CPU_REQUEST": "10m",
        "KIT_KUBERNETES_MEMORY_REQUEST_MB": "32",
        "KIT_KUBERNETES_START_SECONDS": "180",
        "KIT_SANDBOX": "kubernetes",
        "KIT_SANDBOX_IMAGE": images.build_sandbox_image(),
    }
