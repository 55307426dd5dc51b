"""A volume provisioner and a NetworkPolicy controller for the test cluster, which has neither. Runs in the cluster.

A volume is a directory, or a tmpfs of the claim's size if that size is in Mi, so that a test can fill it.
NetworkPolicy is enforced only in namespaces labelled `enforce-policy`, and only in one case: all traffic is dropped
from a pod that is selected by egress policies without rules.
"""

import json
import os
import shutil
import ssl
import subprocess
import time
import traceback
from pathlib import Path

import httpx

VOLUME_DIRECTORY = Path("/var/lib/volumes")
NODE_SELECTOR_TERM = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}]}


def list_items(api, path):
    return api.get(path).raise_for_status().json()["items"]


def provision_volumes(api):
    """Create a PersistentVolume for each new claim without a storage class."""
    for claim in list_items(api, "/api/v1/persistentvolumeclaims"):
        directory = VOLUME_DIRECTORY / claim["metadata"]["uid"]
        if directory.exists() or claim["spec"].get("storageClassName"):
            continue
        directory.mkdir(parents=True)
        size = claim["spec"]["resources"]["requests"]["storage"]
        if size.endswith("Mi"):
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size[:-1]}", "tmpfs", directory], check=True)
        spec = {
            "capacity": {"storage": size},
            "accessModes": claim["spec"]["accessModes"],
            "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
            "local": {"path": str(directory)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [NODE_SELECTOR_TERM]}},
        }
        volume = {"metadata": {"name": directory.name}, "spec": spec}
        api.post("/api/v1/persistentvolumes", json=volume).raise_for_status()


def delete_released_volumes(api):
    for volume in list_items(api, "/api/v1/persistentvolumes"):
        directory = VOLUME_DIRECTORY / volume["metadata"]["name"]
        if volume["status"]["phase"] == "Released" and directory.exists():
            if directory.is_mount():
                subprocess.run(["umount", "--lazy", directory], check=True)
            shutil.rmtree(directory)
            api.delete(f"/api/v1/persistentvolumes/{directory.name}")


def iter_isolated_addresses(api):
    """Yield the IP address of each pod whose egress the policies deny."""
    for namespace in list_items(api, "/api/v1/namespaces?labelSelector=enforce-policy"):
        name = namespace["metadata"]["name"]
        policy_path = f"/apis/networking.k8s.io/v1/namespaces/{name}/networkpolicies"
        policies = [policy["spec"] for policy in list_items(api, policy_path)]
        for pod in list_items(api, f"/api/v1/namespaces/{name}/pods"):
            labels = pod["metadata"].get("labels", {}).items()
            matching_policies = [
                policy
                for policy in policies
                if "Egress" in policy["policyTypes"] and policy["podSelector"].get("matchLabels", {}).items() <= labels
            ]
            is_isolated = matching_policies and not any(policy.get("egress") for policy in matching_policies)
            if is_isolated and pod["status"].get("podIP"):
                yield pod["status"]["podIP"]


def main():
    config = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
    cluster = config["clusters"][0]["cluster"]
    api = httpx.Client(
        base_url=cluster["server"],
        verify=ssl.create_default_context(cafile=cluster["certificate-authority"]),
        headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
        timeout=60,
    )
    subprocess.run(["iptables", "--wait", "-N", "POLICY"], check=True)
    for chain in ("FORWARD", "INPUT"):
        subprocess.run(["iptables", "--wait", "-I", chain, "-j", "POLICY"], check=True)
    blocked_addresses = set()
    while True:
        try:
            provision_volumes(api)
            delete_released_volumes(api)
            for address in set(iter_isolated_addresses(api)) ^ blocked_addresses:
                action = "-D" if address in blocked_addresses else "-A"
                subprocess.run(["iptables", "--wait", action, "POLICY", "-s", address, "-j", "DROP"], check=True)
                blocked_addresses ^= {address}
        except httpx.HTTPError:
            traceback.print_exc()
        time.sleep(0.5)


if __name__ == "__main__":
    main()
