"""The Compose file, run by Docker's Compose with Podman as the engine."""

import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from kit_simulator.sample import FILES, FIRST_TASK
from tests.cluster import cluster, images, podman
from tests.cluster.cluster import NODE_ADDRESS, STATE_DIRECTORY, wait_until
from tests.cluster.installation import TIMEOUT_SECONDS, run_simulators
from tests.support.system_harness import SystemHarness

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(3600)]

PODMAN_SOCKET_URL = "unix:///run/podman.sock"


@pytest.fixture
def compose_directory(running_cluster):
    """A directory with a copy of compose.yaml. Its images are loaded, and the Podman service is running."""
    compose_directory = STATE_DIRECTORY / f"compose-{secrets.token_hex(2)}"
    compose_directory.mkdir()
    shutil.copy(images.SOURCE_DIRECTORY / "deploy/compose.yaml", compose_directory)
    # Podman ignores systempaths=unconfined. Its equivalent is unmask=ALL.
    (compose_directory / "compose.override.yaml").write_text("services: {worker: {security_opt: [unmask=ALL]}}")
    services = yaml.safe_load((compose_directory / "compose.yaml").read_text())["services"]
    for service, image in {"worker": images.build_product_image(), "postgres": images.build_postgres_image()}.items():
        podman.run_podman("tag", podman.load_image(image), services[service]["image"])
    (socket_path := STATE_DIRECTORY / "root/run/podman.sock").unlink(missing_ok=True)
    with cluster.run_in_background(*podman.build_command(), "system", "service", "--time=0", PODMAN_SOCKET_URL):
        wait_until(socket_path.exists, "Podman's socket")
        yield compose_directory


def test_task_label_leads_to_approval(compose_directory, tmp_path):
    def run_compose(*arguments):
        return cluster.run_command(
            "env",
            f"DOCKER_HOST={PODMAN_SOCKET_URL}",
            "docker-compose",
            "--project-directory",
            compose_directory,
            *arguments,
        )

    def poll_startup(startup_future):
        # Podman leaves health checks to systemd, which the cluster does not have.
        cluster.run_command(*podman.build_command(), "healthcheck", "run", "kit-agency-postgres-1", check=False)
        return startup_future.done()

    with run_simulators(tmp_path, tls=False) as (gitlab, model):
        system = SystemHarness(gitlab, model, None, None, FILES)
        variables = {
            "KIT_GITLAB_URL": gitlab.url,
            "KIT_GITLAB_TOKEN": system.bot.token,
            "ANTHROPIC_API_KEY": model.api_key,
            "POSTGRES_PASSWORD": secrets.token_hex(),
            "KIT_WEBHOOK_SECRET": secrets.token_hex(),
            "KIT_LISTEN": NODE_ADDRESS,
            "KIT_PUBLIC_URL": f"http://{NODE_ADDRESS}:8080",
        }
        (compose_directory / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        (compose_directory / "worker.env").write_text(f"ANTHROPIC_BASE_URL={model.url}\n")
        try:
            with ThreadPoolExecutor() as executor:
                startup_future = executor.submit(run_compose, "up", "--detach", "--no-build")
                wait_until(lambda: poll_startup(startup_future), "Compose", TIMEOUT_SECONDS)
                startup_future.result()
            readiness_command = [
                "curl",
                "--silent",
                "--write-out",
                " %{http_code}",
                f"http://{NODE_ADDRESS}:8080/readyz",
            ]
            wait_until(lambda: cluster.run_command(*readiness_command, check=False).endswith(" 200"), "the acceptor")
            run_compose(
                "exec", "-T", "acceptor", "kit", "connect", system.project.path, "--token", system.maintainer.token
            )

            merge_request = system.open_merge_request(
                title=f"Draft: {FIRST_TASK.title}", description=FIRST_TASK.description
            )
            merge_request.update_labels("kit::task")
            wait_until(lambda: merge_request.status in ("approved", "blocked"), "a verdict", TIMEOUT_SECONDS)
            assert merge_request.status == "approved", merge_request.bot_notes
            assert merge_request.read_file(FIRST_TASK.path) == FIRST_TASK.code
        finally:
            print(run_compose("logs", "--tail=20"))  # shown only if the test failed
            run_compose("down", "--volumes")
