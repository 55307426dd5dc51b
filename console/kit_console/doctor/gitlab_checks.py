"""Read-only checks of GitLab: the token, and each project's access, labels, webhook, owner and CI."""

from collections.abc import Collection
from datetime import date, datetime

from kit_console.doctor.results import (
    DoctorResult,
    build_failed_result,
    build_ok_result,
    build_skipped_result,
    build_warning_result,
)
from kit_console.project_setup.connection import LABEL_DEFINITIONS, build_webhook_url
from kit_core.domain.gitlab import DEVELOPER_ACCESS, MAINTAINER_ACCESS, Project
from kit_core.errors import KitError
from kit_core.gitlab.client import GitLabClient
from kit_core.gitlab.errors import AuthenticationError, NotFoundError, PermissionDeniedError, RequestRefusedError
from kit_core.gitlab.setup import HOOK_EVENTS, HOOK_NAME, ProjectSetup
from kit_core.gitlab.transport import Json, Transport
from kit_core.operations.ownership import get_owner_installation_id
from kit_core.policy.commits import get_local_ci_path

_EXPIRY_WARNING_DAYS = 14
_NEW_TOKEN_FIX = "Create a token with the api scope and the Developer role, and set KIT_GITLAB_TOKEN."
_MAINTAINER_TOKEN_FIX = "Run this again with --token and a Maintainer's token."


async def check_gitlab_token(transport: Transport, today: date) -> DoctorResult:
    """Check that the token of `transport` is valid, has the `api` scope, and does not expire soon after `today`."""
    try:
        try:
            token_metadata = await transport.get("/personal_access_tokens/self")
        except RequestRefusedError:  # an OAuth token, or GitLab before 15.5
            username = (await transport.get("/user"))["username"]
            detail = f"it authenticates as @{username}, but GitLab does not report its scopes or expiry"
            return build_warning_result("token", detail, _NEW_TOKEN_FIX)
        if "api" not in token_metadata["scopes"]:
            detail = f"it has the scopes {', '.join(token_metadata['scopes'])}, and not api"
            return build_failed_result("token", detail, _NEW_TOKEN_FIX)
        username = (await transport.get("/user"))["username"]
    except AuthenticationError as error:
        return build_failed_result("token", error, _NEW_TOKEN_FIX)
    except KitError as error:
        return build_failed_result("token", error, "Check KIT_GITLAB_URL, KIT_CA_BUNDLE and the network.")

    expiry_date = token_metadata.get("expires_at")
    if not expiry_date:
        return build_ok_result("token", f"@{username}, with the api scope, with no expiry")
    remaining_days = (date.fromisoformat(expiry_date) - today).days
    if remaining_days <= _EXPIRY_WARNING_DAYS:
        detail = f"it expires in {remaining_days} days, on {expiry_date}, and all work stops then"
        return build_warning_result("token", detail, _NEW_TOKEN_FIX)
    return build_ok_result("token", f"@{username}, with the api scope, until {expiry_date}")


async def check_project_access(gitlab: GitLabClient, project: Project) -> DoctorResult:
    """Check that the bot can push to `project`, and warn if it has more than the Developer role."""
    check_name = f"{project.path}: access"
    bot_user = await gitlab.get_current_user()
    access_level = await gitlab.get_project_api(project.id).get_access_level(bot_user.id or 0)
    if project.archived:
        return build_failed_result(check_name, "the project is archived", "Unarchive it in its settings.")
    if access_level < DEVELOPER_ACCESS:
        fix = f"Add @{bot_user.username} to the project as a Developer."
        return build_failed_result(check_name, f"@{bot_user.username} cannot push", fix)
    if access_level >= MAINTAINER_ACCESS:
        fix = "The Developer role is sufficient, and safer."
        return build_warning_result(check_name, f"@{bot_user.username} is a Maintainer", fix)
    return build_ok_result(check_name, f"@{bot_user.username} is a Developer")


async def check_project_labels(gitlab: GitLabClient, project: Project) -> DoctorResult:
    check_name = f"{project.path}: labels"
    existing_labels = await gitlab.get_project_api(project.id).list_labels()
    if missing_labels := [label for label in LABEL_DEFINITIONS if label not in existing_labels]:
        fix = f"Run `kit connect {project.path}`."
        return build_failed_result(check_name, f"missing: {', '.join(missing_labels)}", fix)
    return build_ok_result(check_name, f"all {len(LABEL_DEFINITIONS)} exist")


async def check_owning_installation(
    gitlab: GitLabClient, project: Project, installation_id: str | None
) -> DoctorResult:
    """Check that no installation other than `installation_id` has claimed `project`."""
    check_name = f"{project.path}: installation"
    owner_id = await get_owner_installation_id(gitlab, project)
    if installation_id is None:
        return build_skipped_result(check_name, "the project is not in the database")
    if owner_id not in (None, installation_id):
        detail = f"the installation {owner_id} serves it, and this is {installation_id}"
        fix = f"Stop one of the two. `kit reindex {project.path}` moves the project to this one."
        return build_failed_result(check_name, detail, fix)
    return build_ok_result(check_name, "no other installation serves it")


async def check_ci_configuration(gitlab: GitLabClient, project: Project) -> DoctorResult:
    """Lint the CI file as the bot, because GitLab resolves `include: project:` with the pushing user's access."""
    check_name = f"{project.path}: CI configuration"
    config_path = project.ci_config_path
    if not project.ci_enabled or project.default_branch is None:
        return build_skipped_result(check_name, "the project has no CI")
    if config_path != get_local_ci_path(config_path):
        reason = f"GitLab's API cannot lint {config_path}, which is outside the repository"
        return build_skipped_result(check_name, reason)
    if not await gitlab.get_project_api(project.id).has_file(config_path, project.default_branch):
        return build_skipped_result(check_name, f"the default branch has no {config_path}")
    if errors := await gitlab.get_project_setup(project).list_ci_errors():
        detail = f"every pipeline that the bot starts would fail: {'; '.join(errors)}"
        fix = "Correct the file. If it includes another project's file, add the bot to that project as a Reporter."
        return build_failed_result(check_name, detail, fix)
    return build_ok_result(check_name, "it is valid for the bot")


async def check_ci_variables(
    transport: Transport, project: Project, accepted_variables: Collection[str] | None
) -> DoctorResult:
    """Check that every unprotected CI variable is in `accepted_variables`, which `kit connect` recorded."""
    check_name = f"{project.path}: CI variables"
    setup = ProjectSetup(transport, project)
    try:
        # Tests for Maintainer access: a 403 from the variables endpoint can also mean that CI is disabled.
        await setup.list_hooks()
    except PermissionDeniedError:
        if accepted_variables is None and not await setup.has_own_labels():
            detail = "they were never checked, so agents cannot push if the project has CI"
            return build_warning_result(check_name, detail, _MAINTAINER_TOKEN_FIX)
        return build_skipped_result(check_name, "only a Maintainer may list them; --token checks them")

    unprotected_variables, unreadable_groups = await setup.list_unprotected_variables()
    unprotected_names = {variable.display_name for variable in unprotected_variables}
    if unaccepted_names := sorted(unprotected_names.difference(accepted_variables or ())):
        detail = f"agents' code can read the unprotected {', '.join(unaccepted_names)}"
        fix = f"Run `kit connect {project.path}` with --protect-variables, or --accept-variables if none is a secret."
        return build_failed_result(check_name, detail, fix)
    if unreadable_groups:
        detail = f"only an Owner may list the variables of {', '.join(unreadable_groups)}"
        return build_warning_result(check_name, detail, "Check that the group's secrets are protected.")
    return build_ok_result(check_name, "each is protected, or was accepted")


async def check_project_hook(
    transport: Transport, project: Project, public_url: str | None, last_webhook_at: datetime | None
) -> DoctorResult:
    """Check that `project` has an enabled webhook to `public_url`, and that its last delivery succeeded.

    Without Maintainer access, reports only `last_webhook_at`.
    """
    check_name = f"{project.path}: hook"
    connect_fix = _format_connect_fix(project)
    try:
        hooks = await transport.get_all_pages(f"/projects/{project.id}/hooks")
    except PermissionDeniedError:
        if last_webhook_at:
            detail = f"the last webhook arrived at {last_webhook_at:%Y-%m-%d %H:%M %Z}; --token checks more"
            return build_ok_result(check_name, detail)
        fix = f"{_MAINTAINER_TOKEN_FIX} Until a hook works, the sweep polls for work."
        return build_warning_result(check_name, "no webhook has arrived, and only a Maintainer may read the hook", fix)

    if public_url:
        expected_url = build_webhook_url(public_url)
        hook = next((hook for hook in hooks if hook["url"] == expected_url), None)
        if hook is None:
            return build_failed_result(check_name, f"no hook points at {expected_url}", connect_fix)
    else:
        hook = next((hook for hook in hooks if hook.get("name") == HOOK_NAME), None)
        if hook is None:
            detail = "there is none, so only the sweep finds work"
            return build_warning_result(check_name, detail, f"Set KIT_PUBLIC_URL. {connect_fix}")
    if missing_events := [event for event in HOOK_EVENTS if not hook.get(event)]:
        return build_failed_result(check_name, f"it does not send {', '.join(missing_events)}", connect_fix)
    if hook.get("alert_status", "executable") != "executable":
        fix = f"Start the acceptor at {hook['url']}. {connect_fix} Its test delivery enables the hook again."
        return build_failed_result(check_name, "GitLab has disabled it, after failed deliveries", fix)
    return await _check_last_delivery(transport, project, hook, check_name)


async def _check_last_delivery(transport: Transport, project: Project, hook: Json, check_name: str) -> DoctorResult:
    hook_url = hook["url"]
    try:
        deliveries = await transport.get(f"/projects/{project.id}/hooks/{hook['id']}/events", per_page=1)
    except NotFoundError:  # GitLab before 17.3
        deliveries = []
    if not deliveries:
        return build_ok_result(check_name, f"it is enabled, to {hook_url}; GitLab lists no recent delivery")
    response_status = str(deliveries[0]["response_status"])
    if response_status.startswith("2"):
        return build_ok_result(check_name, f"it is enabled, and {hook_url} accepted the last delivery")
    if response_status == "401":
        detail = "the acceptor rejected the last delivery's secret"
        return build_failed_result(check_name, detail, _format_connect_fix(project))
    fix = f"Check that the acceptor runs at {hook_url}, that GitLab can reach it, and that its /readyz responds."
    return build_failed_result(check_name, f"the last delivery failed ({response_status})", fix)


def _format_connect_fix(project: Project) -> str:
    return f"Run `kit connect {project.path}` with a Maintainer's token."
