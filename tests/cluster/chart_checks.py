"""Checks the manifests that the Helm chart renders, without a cluster. `.ci/chart` installs helm and runs this file."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache

import pytest
import yaml
from kubernetes import client

from kit_core.settings import load_settings
from kit_worker.guest.pod_runtime import PROBE_PORT
from kit_worker.sandbox.backends.kubernetes import manifests
from kit_worker.sandbox.backends.kubernetes.settings import KubernetesSettings
from kit_worker.sandbox.settings import SandboxSettings
from tests.cluster.cluster import REPOSITORY_ROOT

CHART_DIRECTORY = REPOSITORY_ROOT / "deploy/chart"
EXAMPLE_VALUES = yaml.safe_load((REPOSITORY_ROOT / "deploy/values.example.yaml").read_text())
SPECIAL_CHARACTERS = 'a "b": {c} #d\né'
SECRET_NAMES = [
    "KIT_GITLAB_TOKEN",
    "KIT_WEBHOOK_SECRET",
    "KIT_OAUTH_CLIENT_SECRET",
    "KIT_SESSION_SECRET",
    "XAI_API_KEY",
]
FULL_VALUES = {
    "image": {"registry": "registry.example.com/kit", "tag": "1.2", "pullSecrets": ["registry"]},
    "gitlab": {"url": "https://gitlab.example.com"},
    "secrets": dict.fromkeys(SECRET_NAMES, SPECIAL_CHARACTERS),
    "ca": {"pem": "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n"},
    "proxy": {"url": "http://proxy.example.com:3128", "except": ["gitlab.example.com"]},
    "env": {"KIT_LOG_LEVEL": "debug", "NOTE": SPECIAL_CHARACTERS},
    "worker": {
        "env": {"KIT_BUDGET_JOB_TOKENS": 20_000_000},
        "podAnnotations": {"team": "platform"},
        "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus.example.com"},
    },
    "console": {"oauthClientId": "0123"},
    "ingress": {"host": "kit.example.com", "consoleHost": "console.example.com", "className": "public"},
    "sandbox": {
        "runtimeClassName": "gvisor",
        "cpuLimit": 2,
        "warmSeconds": 0,
        "pullSecrets": ["registry"],
        "nodeSelector": {"pool": "agents"},
        "tolerations": [{"key": "agents", "operator": "Exists"}],
    },
    "postgres": {"enabled": True, "storageClass": "fast"},
    "monitoring": {"enabled": True},
}
DIGESTS = {"kit": "sha256:" + "a" * 64, "sandbox": "sha256:" + "b" * 64}
parametrize_values = pytest.mark.parametrize("values", [EXAMPLE_VALUES, FULL_VALUES], ids=["example", "full"])


@cache
def run_helm_template(values_json, chart=CHART_DIRECTORY):
    command = ["helm", "template", "kit", chart, "--namespace=kit", "--kube-version=1.34.0", "--values=-"]
    return subprocess.run(command, input=values_json, text=True, capture_output=True)


def render_manifests(values, kind=None):
    """Return the objects that the chart renders for `values`: all of them, or those of `kind`."""
    result = run_helm_template(json.dumps(values))
    assert result.returncode == 0, result.stderr
    return [manifest for manifest in yaml.safe_load_all(result.stdout) if manifest and kind in (None, manifest["kind"])]


def render_pod_specs(values):
    """Return the pod spec of each Deployment and StatefulSet, by component name."""
    workloads = render_manifests(values, "Deployment") + render_manifests(values, "StatefulSet")
    return {
        workload["metadata"]["name"].removeprefix("kit-"): workload["spec"]["template"]["spec"]
        for workload in workloads
    }


def get_literal_variables(pod_spec):
    return {variable["name"]: variable["value"] for variable in pod_spec["containers"][0]["env"] if "value" in variable}


def get_secret_names(container):
    """Return the variables of `container` that come from a Secret, except the database URL, which all of them get."""
    return {variable["name"] for variable in container["env"] if "valueFrom" in variable} - {"KIT_DATABASE_URL"}


def collect_leaf_paths(value, prefix=""):
    """Return the path, such as `/spec/ports/0`, of each scalar other than null in the JSON `value`."""
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return {path for key, child in children for path in collect_leaf_paths(child, f"{prefix}/{key}")}
    return set() if value is None else {prefix}


@parametrize_values
def test_built_in_objects_match_the_api_schema(values):
    for manifest in render_manifests(values):
        if not manifest["apiVersion"].startswith(("keda.sh", "monitoring.coreos.com")):
            parsed = getattr(client, f"V1{manifest['kind']}").from_dict(manifest)
            known_paths = collect_leaf_paths(client.ApiClient().sanitize_for_serialization(parsed))
            assert collect_leaf_paths(manifest) - known_paths == set()


@parametrize_values
def test_pods_are_restricted_and_request_resources(values):
    for pod_spec in render_pod_specs(values).values():
        assert pod_spec["securityContext"]["runAsNonRoot"]
        assert pod_spec["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert all(volume.keys() <= {"name", "emptyDir", "configMap"} for volume in pod_spec["volumes"])
        for container in pod_spec["containers"] + pod_spec.get("initContainers", []):
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
            assert container["resources"]["requests"].keys() == {"cpu", "memory"}


def test_components_get_only_their_own_secrets():
    pod_specs = render_pod_specs(FULL_VALUES)
    acceptor, console, worker = (pod_specs[name]["containers"][0] for name in ("acceptor", "console", "worker"))
    assert get_secret_names(acceptor) == {"KIT_WEBHOOK_SECRET", "KIT_WEBHOOK_SIGNING_TOKEN"}
    assert get_secret_names(console) == {"KIT_OAUTH_CLIENT_SECRET", "KIT_SESSION_SECRET"}
    assert get_secret_names(worker) & set(SECRET_NAMES) == {"KIT_GITLAB_TOKEN", "XAI_API_KEY"}
    assert get_secret_names(pod_specs["worker"]["initContainers"][0]) == set()
    assert [name for name, pod_spec in pod_specs.items() if pod_spec["automountServiceAccountToken"]] == ["worker"]


def test_worker_role_is_limited_to_the_sandbox_namespace_and_excludes_secrets():
    [role] = render_manifests(FULL_VALUES, "Role") + render_manifests(FULL_VALUES, "ClusterRole")
    assert role["metadata"]["namespace"] == "kit-sandboxes"
    resources = {resource for rule in role["rules"] for resource in rule["resources"]}
    assert resources == {"pods", "pods/exec", "persistentvolumeclaims", "events"}


def test_values_reach_the_worker_settings_unchanged(monkeypatch):
    variables = get_literal_variables(render_pod_specs(FULL_VALUES)["worker"])
    assert variables["NOTE"] == SPECIAL_CHARACTERS
    assert variables["KIT_BUDGET_JOB_TOKENS"] == "20000000"

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = load_settings(KubernetesSettings)
    assert load_settings(SandboxSettings).sandbox_image == "registry.example.com/kit/sandbox:1.2"
    assert settings.kubernetes_cpu_limit == "2"
    assert settings.kubernetes_warm_seconds == 0
    assert settings.kubernetes_volume_size == "50Gi"
    assert settings.kubernetes_accept_open_network is False

    spec = manifests.build_sandbox_pod(settings, "lane", "image", 512)["spec"]
    assert spec["runtimeClassName"] == "gvisor"
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["nodeSelector"] == FULL_VALUES["sandbox"]["nodeSelector"]
    assert spec["tolerations"] == FULL_VALUES["sandbox"]["tolerations"]


def test_network_policies_deny_everything_but_the_probe_port():
    policies = render_manifests(EXAMPLE_VALUES, "NetworkPolicy")
    specs = {policy["metadata"]["name"]: policy["spec"] for policy in policies}
    assert specs.pop("deny-all") == {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
    selected_roles = {spec["podSelector"]["matchLabels"][manifests.ROLE_LABEL] for spec in specs.values()}
    assert selected_roles == {"listener", "control"}
    for spec in specs.values():
        assert [rule["ports"] for rule in spec.get("ingress") or spec["egress"]] == [[{"port": PROBE_PORT}]]


def test_release_pipeline_matches_the_gitlab_ci_schema():
    options = "--builtin-schema vendor.gitlab-ci --data-transform gitlab-ci --regex-variant nonunicode"
    command = [sys.executable, "-m", "check_jsonschema", *options.split(), REPOSITORY_ROOT / ".gitlab-ci.yml"]
    result = subprocess.run(command, text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr


def list_image_references(values, chart=CHART_DIRECTORY):
    """Return every reference to the images `kit` and `sandbox` that `chart` renders, in containers and in variables."""
    result = run_helm_template(json.dumps(values), chart)
    assert result.returncode == 0, result.stderr
    return set(re.findall(r'registry\.example\.com/kit/([^"\s]+)', result.stdout))


def test_digests_pin_every_image_reference():
    values = FULL_VALUES | {"image": FULL_VALUES["image"] | {"digests": DIGESTS}}
    assert list_image_references(values) == {f"{name}:1.2@{digest}" for name, digest in DIGESTS.items()}


def run_chart_job(directory, digests):
    """Run the job `chart` in `directory` up to `helm package`, with `digests` as the artifacts of the job `images`."""
    shutil.copytree(CHART_DIRECTORY, directory / "deploy/chart")
    pipeline = yaml.safe_load((REPOSITORY_ROOT / ".gitlab-ci.yml").read_text())
    [digest_directory] = [directory / path for path in pipeline["images"]["artifacts"]["paths"]]
    digest_directory.mkdir()
    for name, digest in digests.items():
        (digest_directory / name).write_text(digest)
    script = "\n".join(line for line in pipeline["chart"]["script"] if not re.search("helm (registry|push)", line))
    variables = {"CI_COMMIT_TAG": "v1.2.3", "CI_REGISTRY_IMAGE": "registry.example.com/kit"}
    return subprocess.run(["sh", "-ec", script], cwd=directory, env=os.environ | variables, capture_output=True)


def test_published_chart_pins_its_images_unless_tag_is_set(tmp_path):
    assert run_chart_job(tmp_path, DIGESTS).returncode == 0
    chart = tmp_path / "kit-agency-1.2.3.tgz"
    expected = {f"{name}:1.2.3@{digest}" for name, digest in DIGESTS.items()}
    assert list_image_references(FULL_VALUES | {"image": {}}, chart) == expected
    assert list_image_references(FULL_VALUES | {"image": {"tag": "custom"}}, chart) == {"kit:custom", "sandbox:custom"}


def test_chart_is_not_published_without_both_digests(tmp_path):
    assert run_chart_job(tmp_path, {"sandbox": DIGESTS["sandbox"]}).returncode != 0
    assert list(tmp_path.glob("*.tgz")) == []


def test_console_is_omitted_without_an_oauth_application():
    assert render_pod_specs(EXAMPLE_VALUES).keys() == {"acceptor", "worker"}


def test_alerts_and_scaling_name_only_metrics_that_exist():
    source = "".join((REPOSITORY_ROOT / f"core/kit_core/{name}.py").read_text() for name in ("metrics", "monitoring"))
    [rules], [scaled_object] = (
        render_manifests(FULL_VALUES, "PrometheusRule"),
        render_manifests(FULL_VALUES, "ScaledObject"),
    )
    queries = [rule["expr"] for rule in rules["spec"]["groups"][0]["rules"]]
    for query in (*queries, scaled_object["spec"]["triggers"][0]["metadata"]["query"]):
        names = {re.sub("_(total|count)$", "", name) for name in re.findall(r"kit_\w+", query)}
        assert names, query
        for name in names:
            assert f'"{name}"' in source, query


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"gitlab": {}}, "gitlab.url is required"),
        ({"gitlab": {"url": "gitlab.example.com"}}, "url"),
        ({"image": {}}, "image.registry is required"),
        ({"image": {"registry": "localhost", "digests": {"kit": "latest"}}}, "digests"),
        ({"existingSecret": ""}, "secrets.KIT_GITLAB_TOKEN"),
        ({"secrets": {"KIT_GITLAB_TOKEN": "token"}}, "not both"),
        ({"workers": {"replicas": 3}}, "workers"),
        ({"sandbox": {"volume": {"size": 50}}}, "size"),
        ({"sandbox": {"volume": {"keep": 100}}}, "quota must be above"),
        ({"sandbox": {"namespace": "kit"}}, "must differ"),
        ({"ingress": {"consoleHost": "console.example.com"}}, "console.oauthClientId"),
        ({"console": {"oauthClientId": "0123"}}, "ingress.consoleHost or console.url"),
    ],
)
def test_invalid_values_are_rejected_with_a_reason(overrides, expected_error):
    result = run_helm_template(json.dumps(EXAMPLE_VALUES | overrides))
    assert result.returncode != 0
    assert expected_error in result.stderr
