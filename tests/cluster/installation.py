"""Installs the product with the Helm chart, connected to the simulated GitLab over TLS with a private CA."""

import base64
import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest import mock

from kit_simulator.gitlab import GitLab
from kit_simulator.model import ScriptedModel, call_tool, reply_with_text, select_next_reply
from kit_simulator.sample import FILES, generate_reply
from kit_simulator.serving import serve_in_thread
from kit_worker.checkout.volumes import get_lane_volume_name
from tests.cluster import cluster, images
from tests.cluster.cluster import NODE_ADDRESS, list_resources, run_kubectl, wait_until
from tests.support.system_harness import SystemHarness

TIMEOUT_SECONDS = 600
CONSOLE_URL = "http://console.test"
SMALL_RESOURCES = {"requests": {"cpu": "10m", "memory": "64Mi"}}


@contextmanager
def run_simulators(directory, *, tls):
    """Yield a simulated GitLab, with its state in `directory`, and a scripted model, both on the node's address."""
    with (
        cluster.enter_network(),
        mock.patch("kit_simulator.model.server.serve_in_thread", partial(serve_in_thread, host=NODE_ADDRESS)),
        GitLab(directory, host=NODE_ADDRESS, tls=tls) as gitlab,
        ScriptedModel(generate_reply) as model,
    ):
        yield gitlab, model


class HelmInstallation(SystemHarness):
    """A `SystemHarness` whose product runs as a Helm release in the test cluster."""

    def __init__(self, gitlab, model):
        super().__init__(gitlab, model, None, None, FILES)
        self.namespace = f"kit-{secrets.token_hex(2)}"
        self.sandbox_namespace = f"{self.namespace}-sandboxes"
        self.expected_failing_lanes = []
        application = gitlab.add_oauth_application(f"{CONSOLE_URL}/auth/callback")
        self.secrets = {
            "KIT_OAUTH_CLIENT_SECRET": application.client_secret,
            "KIT_SESSION_SECRET": secrets.token_hex(),
            "KIT_GITLAB_TOKEN": self.bot.token,
            "KIT_WEBHOOK_SECRET": secrets.token_hex(),
            "ANTHROPIC_API_KEY": model.api_key,
        }
        digests = {
            "kit": images.register_digest(images.build_product_image()),
            "sandbox": images.register_digest(images.build_sandbox_image()),
        }
        self.values = {
            # No image has this tag, so a pod starts only if it refers to its image by digest.
            "image": {"registry": "localhost", "tag": "absent", "digests": digests, "pullPolicy": "Never"},
            "gitlab": {"url": gitlab.url},
            "existingSecret": "kit",
            "ca": {"pem": gitlab.ca_bundle.read_text()},
            "postgres": {"enabled": True, "image": "localhost/postgres:test", "resources": SMALL_RESOURCES},
            "acceptor": {"resources": SMALL_RESOURCES},
            "worker": {
                "resources": SMALL_RESOURCES,
                "env": {"ANTHROPIC_BASE_URL": model.url, "KIT_BACKOFF_SECONDS": 1},
            },
            "console": {"resources": SMALL_RESOURCES, "oauthClientId": application.client_id, "url": CONSOLE_URL},
            "ingress": {"host": "kit.test", "consoleHost": "console.test"},
            "sandbox": {"cpuRequest": "10m", "memoryRequestMb": 64, "warmSeconds": 15},
        }

    def generate_reply(self, conversation):
        self.conversations.append(conversation)
        return self.role_scripts.get(conversation.role, generate_reply)(conversation)

    def run_kubectl(self, *arguments):
        return run_kubectl("--namespace", self.namespace, *arguments)

    def run_helm(self, subcommand, *options):
        target = ["kit", images.SOURCE_DIRECTORY / "deploy/chart", f"--namespace={self.namespace}"]
        wait_options = ["--wait", f"--timeout={TIMEOUT_SECONDS}s"]
        cluster.run_command(
            "helm", subcommand, *target, *wait_options, "--values=-", *options, stdin=json.dumps(self.values)
        )

    def install_chart(self):
        run_kubectl("create", "namespace", self.namespace)
        run_kubectl("label", "namespace", self.namespace, "pod-security.kubernetes.io/enforce=restricted")
        self.run_kubectl(
            "create",
            "secret",
            "generic",
            "kit",
            *(f"--from-literal={name}={value}" for name, value in self.secrets.items()),
        )
        self.run_helm("install")
        run_kubectl("label", "namespace", self.sandbox_namespace, "enforce-policy=true")
        encoded_password = self.run_kubectl(
            "get", "secret", "kit-postgres", "--output=jsonpath={.data.POSTGRES_PASSWORD}"
        )
        self.secrets["database"] = base64.b64decode(encoded_password).decode()
        self.database_url = f"postgresql://kit:{self.secrets['database']}@{self.get_service_address('postgres')}/kit"
        self.connect_project()

    def connect_project(self):
        # The simulator does not use the cluster's DNS, so its hook gets the Service's address.
        connect_command = [
            "env",
            f"KIT_PUBLIC_URL=http://{self.get_service_address('acceptor')}",
            "kit",
            "connect",
            self.project.path,
        ]
        self.run_kubectl(
            "exec", "deploy/kit-acceptor", "-c", "acceptor", "--", *connect_command, "--token", self.maintainer.token
        )

    def get_service_address(self, service):
        return self.run_kubectl("get", "service", f"kit-{service}", "--output=jsonpath={.spec.clusterIP}")

    def list_pods(self, component):
        return list_resources("pods", self.namespace, f"--selector=app.kubernetes.io/component={component}")

    def read_pod_log(self, pod):
        return [json.loads(line) for line in self.run_kubectl("logs", pod["metadata"]["name"]).splitlines()]

    def read_component_logs(self, component):
        return [line for pod in self.list_pods(component) for line in self.read_pod_log(pod)]

    def wait_until(self, predicate, description):
        """Return the first truthy result of `predicate`. Fails if a job outside `expected_failing_lanes` fails."""

        def check_predicate():
            query = "SELECT flow, error FROM jobs WHERE failures > 0 AND lane <> ALL(%s)"
            assert not self.execute_sql(query, self.expected_failing_lanes)
            return predicate()

        return wait_until(check_predicate, description, TIMEOUT_SECONDS)

    def get_running_job(self, role):
        [job] = self.execute_sql("SELECT * FROM jobs WHERE state = 'running' AND role = %s", role)
        return job

    def find_lane_resource(self, kind, merge_request):
        """Return the sandbox object of `kind`, "pods" or "pvc", of `merge_request`, or None."""
        name = "kit-" + get_lane_volume_name(self.project.id, f"!{merge_request.iid}")
        return next(iter(list_resources(kind, self.sandbox_namespace, f"--field-selector=metadata.name={name}")), None)

    def run_agent_command(self, merge_request, command):
        """Have the developer role run `command` in a new job on `merge_request`, and return the tool's result."""
        tool_results = []
        final_reply = f"Done: {secrets.token_hex(4)}"

        def generate_developer_reply(conversation):
            tool_results.extend(tool_call.result for tool_call in conversation.tool_calls)
            return select_next_reply(conversation, call_tool("shell", command=command), reply_with_text(final_reply))

        self.role_scripts["developer"] = generate_developer_reply
        merge_request.post_note("@kit-developer please look at something")
        self.wait_until(lambda: any(final_reply in note for note in merge_request.bot_notes), "the developer's reply")
        return tool_results[-1]

    @contextmanager
    def wait_for_pod_replacement(self, *components):
        """On exit, wait until every pod that `components` had on entry has been deleted."""

        def get_pod_uids():
            return {pod["metadata"]["uid"] for component in components for pod in self.list_pods(component)}

        old_uids = get_pod_uids()
        yield
        self.wait_until(lambda: not old_uids & get_pod_uids(), "the old pods to be deleted")

    @contextmanager
    def assert_no_webhook_loss(self):
        """Post ten notes per second during the block, and assert that each webhook is stored on its only attempt."""
        merge_request = self.open_merge_request()
        stop_event = threading.Event()
        self.gitlab.wait_for_hooks()
        first_index = len(self.gitlab.deliveries)

        def post_notes():
            note_count = 0
            while not stop_event.wait(0.1):
                note_count += 1
                merge_request.post_note(f"Remark {note_count}")
            return note_count

        with ThreadPoolExecutor() as executor:
            note_count_future = executor.submit(post_notes)
            try:
                yield
            finally:
                stop_event.set()
        self.gitlab.wait_for_hooks()
        deliveries = [delivery for delivery in self.gitlab.deliveries[first_index:] if b'"Remark ' in delivery.body]
        assert [(delivery.status, delivery.error) for delivery in deliveries if delivery.status != 200] == []
        assert len(deliveries) == note_count_future.result()
        assert len(deliveries) > 50
        stored_keys = {row["delivery"] for row in self.execute_sql("SELECT delivery FROM events")}
        assert {delivery.key for delivery in deliveries} <= stored_keys
        print(f"All {len(deliveries)} webhooks were stored.")

    def collect_diagnostics(self):
        """Yield listings of the pods, events and claims, and the tail of each container's log."""
        yield self.run_kubectl("get", "pods,events")
        yield run_kubectl("--namespace", self.sandbox_namespace, "get", "pods,pvc")
        log_options = ["--selector=app.kubernetes.io/instance=kit", "--all-containers", "--prefix", "--ignore-errors"]
        yield run_kubectl("--namespace", self.namespace, "logs", *log_options, "--tail=30", check=False)
