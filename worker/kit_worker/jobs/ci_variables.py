"""Decides whether agents may push to a project, whose CI would run their code with its unprotected variables."""

from kit_core.domain.gitlab import MAINTAINER_ACCESS, Project
from kit_core.git import Repository
from kit_core.policy.commits import DEFAULT_CI_PATH
from kit_core.store.keys import ACCEPTED_VARIABLES_KEY
from kit_worker.jobs.context import JobContext


async def has_ci(project: Project, repo: Repository, *shas: str) -> bool:
    """Return whether a push on top of any of the commits `shas` could start a pipeline."""
    if not project.ci_enabled:
        return False
    if project.auto_devops_enabled or project.ci_config_path != DEFAULT_CI_PATH:
        return True
    return any([await repo.list_tree_entries(sha, DEFAULT_CI_PATH) for sha in shas])


async def requires_variable_check(context: JobContext, head: str | None) -> bool:
    """Return whether the project has CI, and its variables have neither passed the check nor been accepted.

    That is so in a project that only a webhook has enrolled. `head` is the commit that the agent would build on.
    """
    project = context.project
    if await context.get_value(ACCEPTED_VARIABLES_KEY) is not None:
        return False
    if not await has_ci(project.metadata, project.repo, *filter(None, (await project.get_default_sha(), head))):
        return False
    setup = context.dependencies.gitlab.get_project_setup(project.metadata)
    if not await setup.has_own_labels():  # which `kit connect` creates, also without access to the database
        if await context.gitlab.get_access_level(context.bot_user.id or 0) < MAINTAINER_ACCESS:
            return True
        variables, unreadable_groups = await setup.list_unprotected_variables()
        if variables or unreadable_groups:
            return True
    await context.put_value(ACCEPTED_VARIABLES_KEY, [])
    return False
