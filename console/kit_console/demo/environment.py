"""Starts a simulated GitLab with a sample project, and an installation that serves it, in a temporary directory."""

import os
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

import psycopg

from kit_console.installation import RunningInstallation, start_installation
from kit_console.project_setup.connection import ConnectSettings, connect_gitlab_project
from kit_core.domain.gitlab import DEVELOPER_ACCESS, MAINTAINER_ACCESS
from kit_core.gitlab.client import GitLabClient
from kit_core.settings import GitLabSettings, load_settings
from kit_simulator.gitlab import GitLab, Project, User
from kit_simulator.model import ScriptedModel
from kit_simulator.sample import FILES, generate_reply
from kit_worker.agent.providers import load_model

_SCRIPTED_MODEL_NAME = "anthropic/scripted"
# These are removed from the environment, so that the demo never uses the services of a real installation.
_IGNORED_VARIABLES = (
    "KIT_DATABASE_URL",
    "KIT_WEBHOOK_SIGNING_TOKEN",
    "KIT_PUBLIC_URL",
    "KIT_CONSOLE_URL",
    "KIT_OAUTH_CLIENT_ID",
    "FLUE_MODEL",
)


@dataclass(frozen=True)
class DemoEnvironment:
    gitlab: GitLab
    project: Project
    users: dict[str, User]
    installation: RunningInstallation
    model: str | None  # None for the scripted model

    def has_active_jobs(self) -> bool:
        with psycopg.connect(self.installation.database_url) as conn:
            return conn.execute("SELECT FROM jobs WHERE state IN ('waiting', 'running')").fetchone() is not None

    def get_connection_details(self) -> dict[str, object]:
        """Return the output of `kit demo --serve --json`."""
        return {
            "gitlab_url": self.gitlab.url,
            "project_id": self.project.id,
            "project_path": self.project.path,
            "acceptor_url": self.installation.acceptor_url,
            "console_url": self.installation.console_url,
            "database_url": self.installation.database_url,
            "tokens": {name: user.token for name, user in self.users.items()},
        }


@asynccontextmanager
async def start_demo_environment(model: str | None) -> AsyncIterator[DemoEnvironment]:
    """Start the demo's components with `model`, or else a scripted model, and delete their data on exit.

    Overwrites this process's KIT_* environment variables, from which the components read their settings.
    """
    async with AsyncExitStack() as stack:
        temporary_directory = tempfile.TemporaryDirectory(prefix="kit-demo-", ignore_cleanup_errors=True)
        directory = Path(stack.enter_context(temporary_directory))
        gitlab = stack.enter_context(GitLab(directory / "gitlab"))
        users = {name: gitlab.add_user(name) for name in ("maintainer", "guest")}
        users["bot"] = gitlab.add_user("kit-bot", bot=True, name="Kit Agency")
        members = {users["maintainer"]: MAINTAINER_ACCESS, users["bot"]: DEVELOPER_ACCESS}
        project = gitlab.add_project("demo/shop", files=FILES, members=members)

        for name in _IGNORED_VARIABLES:
            os.environ.pop(name, None)
        if model:
            await load_model(model)  # report an unknown model or a missing key before the first job
        else:
            model_server = stack.enter_context(ScriptedModel(generate_reply))
            os.environ.update({name: value for name, value in model_server.env.items() if name.startswith("ANTHROPIC")})
        os.environ.setdefault("KIT_SWEEP_SECONDS", "15")
        os.environ.setdefault("KIT_WEBHOOK_SECRET", secrets.token_urlsafe())
        os.environ.update(
            KIT_GITLAB_URL=gitlab.url,
            KIT_GITLAB_TOKEN=users["bot"].token,
            KIT_DATA_DIR=str(directory / "kit"),
            KIT_MODEL=model or _SCRIPTED_MODEL_NAME,
        )

        installation = await stack.enter_async_context(start_installation(host="127.0.0.1", port=0, console_port=0))
        environment = DemoEnvironment(gitlab, project, users, installation, model)
        await _connect_sample_project(environment)
        yield environment


async def _connect_sample_project(environment: DemoEnvironment) -> None:
    installation = environment.installation
    maintainer_settings = GitLabSettings.model_validate(
        {"gitlab_url": environment.gitlab.url, "gitlab_token": environment.users["maintainer"].token}
    )
    connect_settings = load_settings(ConnectSettings).model_copy(update={"public_url": installation.acceptor_url})
    with closing(GitLabClient(maintainer_settings)) as maintainer_client:
        await connect_gitlab_project(
            maintainer_client,
            environment.project.id,
            connect_settings,
            db=installation.db,
            should_test_hook=False,
            print_line=lambda _: None,
        )
