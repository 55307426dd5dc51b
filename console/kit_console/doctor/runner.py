"""Runs every check. A failure skips only the checks that depend on it, so that one run lists every problem."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from pydantic import SecretStr

from kit_console.doctor.agent_requirements import list_required_models, list_required_programs
from kit_console.doctor.database_checks import StoredState, check_database, check_stored_project
from kit_console.doctor.gitlab_checks import (
    check_ci_configuration,
    check_ci_variables,
    check_gitlab_token,
    check_owning_installation,
    check_project_access,
    check_project_hook,
    check_project_labels,
)
from kit_console.doctor.host_checks import check_data_directory, check_git_version, check_settings
from kit_console.doctor.model_checks import check_model_access
from kit_console.doctor.results import DoctorResult, build_failed_result, build_skipped_result, build_warning_result
from kit_console.doctor.sandbox_checks import check_sandboxes
from kit_core.clock import get_current_time
from kit_core.errors import KitError
from kit_core.gitlab.client import GitLabClient
from kit_core.gitlab.transport import Transport
from kit_core.settings import GitLabSettings, get_known_secrets, load_settings
from kit_core.text.redaction import redact_secrets
from kit_core.views.project_health import ProjectHealth
from kit_worker.agent.settings import AgentSettings

_MAX_CONCURRENT_PROJECT_COUNT = 8


async def run_all_checks(project_names: Sequence[str], maintainer_token: str | None) -> list[DoctorResult]:
    """Check the installation and `project_names`, or all connected projects if it is empty.

    `maintainer_token` enables the checks that require a Maintainer. Secrets are redacted from the results.
    """
    secrets = get_known_secrets() | ({maintainer_token} if maintainer_token else set())
    results = [check_settings(), check_git_version(), check_data_directory()]
    database_results, stored_state = await check_database(project_names)
    results += database_results
    results += await _check_gitlab(project_names, stored_state, maintainer_token)
    for project in stored_state.projects:
        results += check_stored_project(project)
    results += await _check_models(stored_state.projects)
    results += await check_sandboxes(list_required_programs(stored_state.projects))
    return [replace(result, detail=redact_secrets(result.detail, secrets)) for result in results]


async def _check_models(projects: Sequence[ProjectHealth]) -> list[DoctorResult]:
    try:
        model_names = list_required_models(projects, load_settings(AgentSettings).model)
        return await asyncio.gather(*map(check_model_access, model_names))
    except KitError:  # `check_settings` reports invalid settings
        return []


async def _check_gitlab(
    project_names: Sequence[str], stored_state: StoredState, maintainer_token: str | None
) -> list[DoctorResult]:
    """Check the workers' token and, if it works, each of `project_names` or else each stored project."""
    try:
        settings = load_settings(GitLabSettings)
    except KitError:
        return [build_skipped_result("token", "the GitLab settings are missing or invalid")]
    try:
        worker_transport = maintainer_transport = Transport(settings)
        if maintainer_token:
            maintainer_transport = Transport(settings.model_copy(update={"gitlab_token": SecretStr(maintainer_token)}))
    except KitError as error:
        return [build_failed_result("token", error, "Check KIT_GITLAB_TOKEN, KIT_CA_BUNDLE and --token.")]

    with closing(worker_transport), closing(maintainer_transport), closing(GitLabClient(settings)) as gitlab:
        token_result = await check_gitlab_token(worker_transport, get_current_time().date())
        if token_result.result == "failed":
            return [token_result, build_skipped_result("projects", "the token does not work")]
        if not project_names and not stored_state.projects:
            return [token_result, build_warning_result("projects", "none is connected", "Run `kit connect PROJECT`.")]

        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_PROJECT_COUNT)

        async def check_project(name_or_id: int | str, display_name: str) -> list[DoctorResult]:
            async with semaphore:
                return await _check_gitlab_project(gitlab, maintainer_transport, stored_state, name_or_id, display_name)

        if project_names:
            project_checks = [check_project(name, name) for name in project_names]
        else:
            project_checks = [check_project(project.row.id, project.row.path) for project in stored_state.projects]
        results = [token_result]
        for project_results in await asyncio.gather(*project_checks):
            results += project_results
        return results


async def _check_gitlab_project(
    gitlab: GitLabClient,
    maintainer_transport: Transport,
    stored_state: StoredState,
    name_or_id: int | str,
    display_name: str,
) -> list[DoctorResult]:
    """Run one project's GitLab checks. A request error ends them, and is reported under `display_name`."""
    results = []
    try:
        project = await gitlab.find_project(name_or_id)
        stored_project = stored_state.find_project(project.id)
        last_webhook_at = stored_project.last_webhook_at if stored_project else None
        installation_id = stored_state.installation_id if stored_project else None
        accepted_variables = stored_project.accepted_variables if stored_project else None
        public_url = os.environ.get("KIT_PUBLIC_URL")

        results.append(await check_project_access(gitlab, project))
        results.append(await check_project_labels(gitlab, project))
        results.append(await check_project_hook(maintainer_transport, project, public_url, last_webhook_at))
        results.append(await check_owning_installation(gitlab, project, installation_id))
        results.append(await check_ci_configuration(gitlab, project))
        results.append(await check_ci_variables(maintainer_transport, project, accepted_variables))
    except KitError as error:
        fix = "Check the project's path, and that each token's account is a member of it."
        return [*results, build_failed_result(display_name, error, fix)]
    if stored_project is None:
        fix = f"Run `kit connect {project.path}`, or `kit up {project.path}`."
        results.append(build_warning_result(f"{project.path}: connection", "the project is not in the database", fix))
    return results
