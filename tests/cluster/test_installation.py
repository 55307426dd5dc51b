"""The chart and the images on a real cluster. The tests share one installation, as users and as its operator."""

import json
import secrets
import threading
from dataclasses import replace

import httpx
import pytest
import yaml

from kit_simulator.model import call_tool, reply_with_text, select_next_reply
from kit_simulator.sample import FILES, FIRST_TASK, generate_reply
from tests.cluster import cluster, images
from tests.cluster.cluster import NODE_ADDRESS, STATE_DIRECTORY, list_resources, run_kubectl, wait_until
from tests.cluster.installation import CONSOLE_URL, TIMEOUT_SECONDS, HelmInstallation, run_simulators

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600), pytest.mark.usefixtures("cluster_network")]

PROMETHEUS_ADDRESS = f"{NODE_ADDRESS}:9091"


class InterruptibleScript:
    """Wraps the model's `script`, and blocks once, after the agent's first tool call, until `released` is set.

    The notice that the job was resumed is hidden from `script`, so it continues with its next call. What the first
    call wrote therefore reaches GitLab only if the volume preserved it.
    """

    def __init__(self, script):
        self.script = script
        self.blocked = threading.Event()
        self.released = threading.Event()

    def __call__(self, conversation):
        if conversation.tool_calls and not self.blocked.is_set():
            self.blocked.set()
            self.released.wait(TIMEOUT_SECONDS)
        messages = tuple(
            message for message in conversation.messages if not message.text.startswith("The worker was interrupted.")
        )
        return self.script(replace(conversation, messages=messages))


@pytest.fixture(scope="module")
def shared_installation(running_cluster, tmp_path_factory):
    images.build_product_image()
    images.build_sandbox_image()
    images.build_postgres_image()
    with run_simulators(tmp_path_factory.mktemp("gitlab"), tls=True) as (gitlab, model):
        installation = HelmInstallation(gitlab, model)
        model.script = installation.generate_reply
        try:
            try:
                installation.install_chart()
            except Exception:
                print(*installation.collect_diagnostics(), sep="\n")
                raise
            yield installation
        finally:
            namespaces = [installation.namespace, installation.sandbox_namespace]
            run_kubectl("delete", "namespace", *namespaces, "--wait=false", "--ignore-not-found")


@pytest.fixture
def installation(shared_installation):
    """The shared installation. Its role scripts are released and reset after the test."""
    yield shared_installation
    for script in shared_installation.role_scripts.values():
        if isinstance(script, InterruptibleScript):
            script.released.set()
    shared_installation.role_scripts.clear()
    print(*shared_installation.collect_diagnostics(), sep="\n")  # shown only if the test failed


def test_task_survives_worker_deletion_and_merge_deletes_its_volume(installation):
    developer_script = installation.role_scripts["developer"] = InterruptibleScript(generate_reply)
    merge_request = installation.open_merge_request(
        title=f"Draft: {FIRST_TASK.title}", description=FIRST_TASK.description
    )
    merge_request.update_labels("kit::task")

    installation.wait_until(developer_script.blocked.is_set, "the developer to start")
    job = installation.get_running_job("developer")
    claim = installation.find_lane_resource("pvc", merge_request)
    assert claim["spec"]["resources"]["requests"]["storage"] == "50Gi"
    assert installation.find_lane_resource("pods", merge_request)["status"]["phase"] == "Running"
    deleted_pod_name = job["worker"].partition(":")[0]
    installation.run_kubectl("delete", "pod", deleted_pod_name)
    developer_script.released.set()

    installation.wait_until(lambda: merge_request.status in ("approved", "blocked"), "a verdict")
    assert merge_request.status == "approved", merge_request.bot_notes
    installation.wait_until(lambda: merge_request.approvers == [installation.bot.username], "the approval")
    assert merge_request.read_file(FIRST_TASK.path) == FIRST_TASK.code
    [finished_job] = installation.execute_sql("SELECT * FROM jobs WHERE id = %s", job["id"])
    assert finished_job["state"] == "done"
    assert finished_job["attempt"] == job["attempt"] + 1

    def has_completed_job(pod):
        log_records = installation.read_pod_log(pod)
        return any(record.get("job_id") == job["id"] and record.get("outcome") == "done" for record in log_records)

    [completing_pod] = filter(has_completed_job, installation.list_pods("worker"))
    assert completing_pod["metadata"]["name"] != deleted_pod_name
    assert installation.find_lane_resource("pvc", merge_request)["metadata"]["uid"] == claim["metadata"]["uid"]

    installation.wait_until(
        lambda: merge_request.get_json()["detailed_merge_status"] == "mergeable", "GitLab to allow the merge"
    )
    merge_request.merge()
    installation.wait_until(
        lambda: not any(installation.find_lane_resource(kind, merge_request) for kind in ("pods", "pvc")),
        "the pod and its claim to be deleted",
    )


def test_next_job_reuses_the_volume_after_the_idle_pod_has_exited(installation):
    merge_request, token = installation.open_merge_request(), secrets.token_hex()

    def is_pod_running():
        pod = installation.find_lane_resource("pods", merge_request) or {}
        return pod.get("status", {}).get("phase") == "Running"

    write_command = f"mkdir -p ~/.cache && echo {token} >~/.cache/token && stat -c %i.%W .git >~/.cache/clone"
    installation.run_agent_command(merge_request, write_command)
    first_uid = installation.find_lane_resource("pods", merge_request)["metadata"]["uid"]
    installation.wait_until(lambda: not is_pod_running(), "the idle pod to exit")

    read_command = "stat -c %i.%W .git | cmp - ~/.cache/clone && cat ~/.cache/token"
    assert token in installation.run_agent_command(merge_request, read_command)
    assert installation.find_lane_resource("pods", merge_request)["metadata"]["uid"] != first_uid


def test_sandbox_pod_has_no_secret_or_service_account_token(installation):
    merge_request = installation.open_merge_request()
    output = installation.run_agent_command(
        merge_request, "env; cat .git/config; grep -c serviceaccount /proc/mounts; ls /var/run/secrets"
    )
    assert "HOME=/workspace/home" in output
    assert "\n0\n" in output
    assert "No such file" in output
    pod = installation.find_lane_resource("pods", merge_request)
    assert pod["spec"]["automountServiceAccountToken"] is False
    assert all(volume.keys() <= {"name", "emptyDir", "persistentVolumeClaim"} for volume in pod["spec"]["volumes"])
    assert list_resources("secrets", installation.sandbox_namespace) == []

    volume_directory = f"/var/lib/volumes/{installation.find_lane_resource('pvc', merge_request)['metadata']['uid']}"

    def search_volume(text):
        return cluster.run_command("grep", "-rlF", "-e", text, volume_directory, check=False)

    assert volume_directory in search_volume("To do.")  # The search does find the merge request's own file.
    for secret in installation.secrets.values():
        assert secret not in output
        assert secret not in json.dumps(pod)
        assert search_volume(secret) == ""


def test_upgrade_loses_no_webhook_and_resumes_a_running_job(installation):
    def generate_developer_reply(conversation):
        return select_next_reply(conversation, call_tool("shell", command="ls"), reply_with_text("All read."))

    def count_replies():
        return sum("All read." in note for note in merge_request.bot_notes)

    merge_request = installation.open_merge_request()
    developer_script = installation.role_scripts["developer"] = InterruptibleScript(generate_developer_reply)
    merge_request.post_note("@kit-developer please read this")
    installation.wait_until(developer_script.blocked.is_set, "the developer to start")
    with installation.assert_no_webhook_loss(), installation.wait_for_pod_replacement("acceptor", "worker", "console"):
        installation.run_helm("upgrade", "--set=env.KIT_LOG_LEVEL=info")
    developer_script.released.set()
    installation.wait_until(count_replies, "the resumed job's reply")
    assert count_replies() == 1


def test_webhook_secret_rotation_rejects_no_delivery(installation):
    old_secret, new_secret = installation.secrets["KIT_WEBHOOK_SECRET"], secrets.token_hex()

    def restart_acceptor(accepted_secrets):
        patch = json.dumps({"stringData": {"KIT_WEBHOOK_SECRET": accepted_secrets}})
        installation.run_kubectl("patch", "secret", "kit", "--patch", patch)
        with installation.wait_for_pod_replacement("acceptor"):
            installation.run_kubectl("rollout", "restart", "deployment/kit-acceptor")

    with installation.assert_no_webhook_loss():
        restart_acceptor(f"{new_secret},{old_secret}")
        installation.connect_project()
        restart_acceptor(new_secret)
    installation.secrets["KIT_WEBHOOK_SECRET"] = new_secret
    webhook_url = f"http://{installation.get_service_address('acceptor')}/webhook"
    assert httpx.post(webhook_url, headers={"X-Gitlab-Token": old_secret}).status_code == 401


def test_pod_start_failure_is_reported_on_the_merge_request(installation):
    def is_absent_image_configured():
        return bool(installation.execute_sql("SELECT id FROM projects WHERE config::text LIKE '%absent:test%'"))

    # A configuration change voids approvals, so other approved merge requests would also run on the absent image.
    api, path = installation.api, f"/projects/{installation.project.id}/merge_requests"
    for approved in api.get(path, params={"state": "opened", "labels": "status::approved"}).json():
        api.put(f"{path}/{approved['iid']}", json={"state_event": "close"}).raise_for_status()
    installation.commit_config('sandbox: { image: "localhost/absent:test" }')
    merge_request = installation.open_merge_request()
    installation.expected_failing_lanes.append(f"!{merge_request.iid}")
    try:
        installation.wait_until(is_absent_image_configured, "the new configuration")
        merge_request.update_labels("kit::task")
        installation.wait_until(lambda: merge_request.status == "blocked", "the job's final failure")
        installation.wait_until(
            lambda: any("localhost/absent:test cannot be pulled" in note for note in merge_request.bot_notes),
            "the note with the reason",
        )
    finally:
        installation.commit_to_default_branch({".slopkit/config.ts": FILES[".slopkit/config.ts"]})
        installation.wait_until(lambda: not is_absent_image_configured(), "the restored configuration")


def test_maintainer_can_sign_in_to_the_console(installation):
    username = installation.maintainer.username
    with httpx.Client(base_url=f"http://{installation.get_service_address('console')}", timeout=60) as browser:
        authorization_url = browser.get("/").headers["location"]
        callback_url = installation.api.post(authorization_url, data={"username": username}).headers["location"]
        page = browser.get(callback_url.removeprefix(CONSOLE_URL), follow_redirects=True)
    assert page.status_code == 200
    assert username in page.text
    assert installation.project.path in page.text


def test_doctor_passes_in_a_worker_pod(installation):
    output = installation.run_kubectl("exec", "deploy/kit-worker", "--", "kit", "doctor")
    assert "kubernetes starts and runs commands" in output


def call_prometheus_api(path, **parameters):
    """Return the `data` of the response for `path`, or None if Prometheus is not ready."""
    try:
        response = httpx.get(f"http://{PROMETHEUS_ADDRESS}/api/v1/{path}", params=parameters, timeout=30)
        return response.raise_for_status().json()["data"]
    except httpx.HTTPError:
        return None


def query_metric(query):
    """Return the first value of the PromQL `query`, or None if it has no result."""
    samples = (call_prometheus_api("query", query=query) or {}).get("result", [])
    return float(samples[0]["value"][1]) if samples else None


def get_alert_states():
    rules = call_prometheus_api("rules")["groups"][0]["rules"]
    return {rule["name"]: (rule["health"], rule["state"]) for rule in rules}


def test_prometheus_scrapes_the_pods_and_evaluates_the_alerts(installation):
    pods = installation.list_pods("acceptor") + installation.list_pods("worker")
    targets = [f"{pod['status']['podIP']}:9090" for pod in pods]
    rules_path = images.SOURCE_DIRECTORY / "deploy/chart/alerts.yaml"
    config = {
        "global": {"scrape_interval": "5s", "evaluation_interval": "2s"},
        "rule_files": [str(rules_path)],
        "scrape_configs": [{"job_name": "kit", "static_configs": [{"targets": targets}]}],
    }
    config_path = STATE_DIRECTORY / "prometheus.yaml"
    config_path.write_text(json.dumps(config))
    options = [
        f"--config.file={config_path}",
        f"--storage.tsdb.path=/run/{installation.namespace}",
        f"--web.listen-address={PROMETHEUS_ADDRESS}",
    ]
    rules = yaml.safe_load(rules_path.read_text())["groups"][0]["rules"]
    expected_states = {rule["alert"]: ("ok", "inactive") for rule in rules}

    with cluster.run_in_background("prometheus", "--log.level=warn", *options):
        wait_until(lambda: query_metric("sum(kit_database_up)") == len(targets), "every pod to be scraped")
        assert query_metric("min(kit_workers_alive)") == 1
        assert query_metric("count(kit_jobs_claimable)") == len(targets)
        wait_until(lambda: get_alert_states() == expected_states, "every alert to be evaluated and inactive")


def test_logs_are_json_with_delivery_and_job_ids(installation):
    installation.run_agent_command(installation.open_merge_request(), "true")
    [job] = installation.execute_sql("SELECT id FROM jobs WHERE role = 'developer' ORDER BY id DESC LIMIT 1")
    delivery_key = next(
        delivery.key
        for delivery in reversed(installation.gitlab.deliveries)
        if b"@kit-developer please" in delivery.body
    )
    assert delivery_key in [record.get("delivery") for record in installation.read_component_logs("acceptor")]
    installation.wait_until(
        lambda: job["id"] in [record.get("job_id") for record in installation.read_component_logs("worker")],
        "the job's log record",
    )


def test_installation_continues_from_a_restored_backup(installation):
    def run_in_postgres_pod(*command):
        variables = ["PGUSER=kit", f"PGPASSWORD={installation.secrets['database']}"]
        installation.run_kubectl("exec", "kit-postgres-0", "--", "env", *variables, *command)

    def list_job_ids(state):
        return {row["id"] for row in installation.execute_sql("SELECT id FROM jobs WHERE state = %s", state)}

    merge_request = installation.open_merge_request()
    installation.run_agent_command(merge_request, "true")
    installation.wait_until(lambda: not list_job_ids("running"), "the jobs to finish")
    done_job_ids = list_job_ids("done")
    run_in_postgres_pod("pg_dump", "--format=custom", "--file=/tmp/kit.dump", "kit")

    deployments = ["deployment/kit-acceptor", "deployment/kit-worker"]
    with installation.wait_for_pod_replacement("acceptor", "worker"):
        installation.run_kubectl("scale", "--replicas=0", *deployments)
    run_in_postgres_pod("sh", "-ec", "dropdb --force kit; createdb kit")
    run_in_postgres_pod("pg_restore", "--no-owner", "--single-transaction", "--dbname=kit", "/tmp/kit.dump")
    installation.run_kubectl("scale", "--replicas=2", *deployments)
    installation.run_kubectl("rollout", "status", *deployments)

    assert done_job_ids <= list_job_ids("done")
    assert "restored" in installation.run_agent_command(merge_request, "echo restored")
    assert len(merge_request.bot_notes) == 2
