"""Runs the live tests against the simulator and the scripted model."""

import os
import socket
import subprocess
import sys

import pytest

from kit_simulator.gitlab import GitLab
from kit_simulator.model import ScriptedModel
from kit_simulator.sample import generate_reply

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def run_live_tests(variables, *options):
    """Run `tests/live` with `variables` as its only `KIT_` variables, so that it cannot use a real GitLab."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("KIT_", "PYTEST_"))}
    command = [sys.executable, "-m", "pytest", "-m", "live", "tests/live", *options]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)


def test_missing_variables_are_listed_in_a_usage_error():
    result = run_live_tests({"KIT_LIVE_GROUP": "scratch"})
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "KIT_LIVE_BOT_TOKEN" in result.stdout
    assert "KIT_LIVE_GROUP" not in result.stdout


@pytest.mark.parametrize("uses_webhooks", [False, True], ids=["sweep", "webhooks"])
def test_live_tests_pass_and_delete_their_projects(tmp_path, uses_webhooks):
    with GitLab(tmp_path) as gitlab, ScriptedModel(generate_reply) as model:
        owner, bot = gitlab.add_user("owner"), gitlab.add_user("agency", bot=True)
        gitlab.add_group("team/scratch", {owner: 50})
        variables = model.env | {
            "KIT_LIVE_GITLAB_URL": gitlab.url,
            "KIT_LIVE_GROUP": "team/scratch",
            "KIT_LIVE_OWNER_TOKEN": owner.token,
            "KIT_LIVE_BOT_TOKEN": bot.token,
            "KIT_LIVE_MODEL": "anthropic/scripted",
        }
        if uses_webhooks:
            with socket.create_server(("127.0.0.1", 0)) as unused_socket:
                address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
            variables |= {"KIT_LIVE_LISTEN": address, "KIT_LIVE_PUBLIC_URL": f"http://{address}"}
        result = run_live_tests(variables, "-x")
        assert result.returncode == 0, result.stdout[-6000:]
        assert "skipped" not in result.stdout
        assert bool(gitlab.deliveries) == uses_webhooks
        assert not gitlab.state.projects
