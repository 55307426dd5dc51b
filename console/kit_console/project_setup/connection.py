"""Connects a GitLab project: creates its labels, its webhook and its database row. Every step is idempotent."""

from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import Field, SecretStr

from kit_acceptor.settings import split_secrets
from kit_core.clock import Clock, get_current_time
from kit_core.domain.gitlab import DEVELOPER_ACCESS, MAINTAINER_ACCESS, Project, User
from kit_core.domain.status import DESIGN_APPROVED_LABEL, STATUS_DEFINITIONS, Kind
from kit_core.errors import KitError, TransientError
from kit_core.gitlab.client import GitLabClient
from kit_core.gitlab.errors import InvalidRequestError, NotFoundError, PermissionDeniedError, RequestRefusedError
from kit_core.gitlab.setup import HOOK_NAME, Hook, ProjectSetup
from kit_core.operations.ownership import claim_project
from kit_core.settings import Settings
from kit_core.store import projects, queue
from kit_core.store.db import Database
from kit_core.store.key_value import put_value
from kit_core.store.keys import ACCEPTED_VARIABLES_KEY

type LinePrinter = Callable[[str], None]
# How to handle unprotected CI variables. `stop` raises an error; `keep` skips the check that an earlier run made.
type CiVariablePolicy = Literal["stop", "protect", "accept", "keep"]

# The color and description of each label.
LABEL_DEFINITIONS = frozendict(
    {
        Kind.SPEC.label: ("#6e49cb", "a spec; merging it opens its epics"),
        Kind.EPIC.label: ("#9475db", "an epic; merging it opens its tasks"),
        Kind.TASK.label: ("#1f75cb", "a task that agents plan, write, review and test"),
        Kind.DOCS.label: ("#428fdc", "documentation that follows merged changes"),
        **{
            status.label: (definition.label_color, definition.label_description)
            for status, definition in STATUS_DEFINITIONS.items()
        },
        DESIGN_APPROVED_LABEL: ("#2da160", "a user has approved the plan"),
    }
)

_PRIVATE_URL_HINT = (
    "GitLab sends no webhook to a private or local address, or to a host name that it cannot resolve. An administrator "
    "can allow this one under Admin > Settings > Network > Outbound requests. Or set KIT_PUBLIC_URL to a public URL, "
    "or unset it to rely on the sweep's polling"
)


class ConnectSettings(Settings):
    public_url: str | None = Field(
        None, pattern=r"^https?://\S+$", description="The acceptor's address, as GitLab reaches it."
    )
    webhook_secret: SecretStr | None = Field(None, description="The secret that GitLab sends with each webhook.")
    webhook_signing_token: SecretStr | None = Field(
        None, description="The whsec_ token with which GitLab 19 or later signs each webhook."
    )


class MaintainerRequiredError(KitError):
    """The token may not manage the project's webhooks. Nothing was changed."""


def build_webhook_url(public_url: str) -> str:
    return f"{public_url.rstrip('/')}/webhook"


async def connect_gitlab_project(
    gitlab: GitLabClient,
    name_or_id: int | str,
    settings: ConnectSettings,
    *,
    db: Database | None = None,
    clock: Clock = get_current_time,
    variable_policy: CiVariablePolicy = "stop",
    should_test_hook: bool = True,
    worker_user: User | None = None,
    print_line: LinePrinter = print,
) -> Project:
    """Apply `variable_policy`, create the labels, store the project in `db`, and save and test its webhook.

    `worker_user` is the workers' account, whose access level is checked if it is given. Raises
    MaintainerRequiredError unless `gitlab` has a Maintainer's token.
    """
    if settings.public_url and not (settings.webhook_secret or settings.webhook_signing_token):
        raise KitError("KIT_WEBHOOK_SECRET is not set, nor KIT_WEBHOOK_SIGNING_TOKEN: the hook needs one of them")
    project = await gitlab.find_project(name_or_id)
    if project.archived:
        raise KitError(f"{project.path} is archived, so it is read-only")
    setup = gitlab.get_project_setup(project)
    try:
        # This also tests access. The member list would not, because an administrator needs no membership.
        hooks = await setup.list_hooks()
    except PermissionDeniedError:
        current_user = await gitlab.get_current_user()
        raise MaintainerRequiredError(
            f"@{current_user.username} is not a Maintainer of {project.path}: "
            "give `kit connect` a Maintainer's token with --token"
        ) from None

    accepted_variables = await _apply_variable_policy(setup, variable_policy, print_line)
    await prepare_gitlab_project(
        gitlab, project, db=db, clock=clock, print_line=print_line, accepted_variables=accepted_variables
    )
    if worker_user:
        await _report_worker_access(gitlab, project, worker_user, print_line)
    if settings.public_url:
        webhook_url = build_webhook_url(settings.public_url)
        hook_id = await _save_hook(setup, hooks, webhook_url, settings, print_line)
        if should_test_hook:
            await _send_test_delivery(setup, hook_id, webhook_url, settings, print_line)
    else:
        print_line("Hook: none, because KIT_PUBLIC_URL is not set. The sweep will poll for work, with a short delay.")
    return project


async def prepare_gitlab_project(
    gitlab: GitLabClient,
    project: Project,
    *,
    db: Database | None = None,
    clock: Clock = get_current_time,
    print_line: LinePrinter = print,
    accepted_variables: Sequence[str] | None = None,
) -> None:
    """Create the missing labels and store `project` in `db`, which requires only a Developer's token.

    `accepted_variables` names the unprotected CI variables that a Maintainer accepted. None keeps the stored names.
    """
    if db:
        await claim_project(db, gitlab, project)
    project_api = gitlab.get_project_api(project.id)
    foreign_labels = await project_api.list_foreign_status_labels()
    existing_labels = await project_api.list_labels()
    missing_labels = [label for label in LABEL_DEFINITIONS if label not in existing_labels]
    for label in missing_labels:
        await gitlab.get_project_setup(project).add_label(label, *LABEL_DEFINITIONS[label])
    existing_count = len(LABEL_DEFINITIONS) - len(missing_labels)
    print_line(f"Labels: {len(missing_labels)} created, {existing_count} already existed.")
    if foreign_labels:
        print_line(
            f"{project.path} has its own {', '.join(foreign_labels)}, "
            "so agents act on a status only together with a kit:: label."
        )
    if db:
        async with db.begin() as conn:
            await projects.upsert_project(conn, project, clock(), kinds_only=bool(foreign_labels))
            if accepted_variables is not None:
                await put_value(conn, project.id, ACCEPTED_VARIABLES_KEY, list(accepted_variables))
            # Jobs can be parked until the CI variables are checked.
            await queue.wake_parked_jobs(conn, clock(), project_id=project.id)


async def _apply_variable_policy(
    setup: ProjectSetup, policy: CiVariablePolicy, print_line: LinePrinter
) -> list[str] | None:
    """Apply `policy` to the unprotected CI variables. Returns the accepted names, or None for `keep`."""
    if policy == "keep":
        return None
    unprotected_variables, unreadable_groups = await setup.list_unprotected_variables()
    if unreadable_groups:
        print_line(
            f"Only an Owner can list the CI variables of {', '.join(unreadable_groups)}. "
            "Check that its secrets are protected."
        )
    if not unprotected_variables:
        return []
    unprotected_names = list(dict.fromkeys(variable.display_name for variable in unprotected_variables))
    formatted_names = ", ".join(unprotected_names)
    if policy == "stop":
        raise KitError(
            "agents' code will run in this project's CI, where it can read these unprotected variables: "
            f"{formatted_names}. Protect them, as `kit connect --protect-variables` does, or add --accept-variables "
            "if none is a secret"
        )
    if policy == "accept":
        print_line(f"CI variables that agents' code can read: {formatted_names}.")
        return unprotected_names
    # Protecting a group's variable could break the pipelines of the group's other projects.
    if group_variable_names := [variable.display_name for variable in unprotected_variables if variable.group]:
        raise KitError(
            f"protect {', '.join(group_variable_names)} in the group's CI/CD settings, "
            "or run again with --accept-variables"
        )
    for variable in unprotected_variables:
        await setup.protect_variable(variable)
    print_line(f"CI variables now protected: {formatted_names}.")
    return []


async def _report_worker_access(
    gitlab: GitLabClient, project: Project, worker_user: User, print_line: LinePrinter
) -> None:
    """Print a warning if `worker_user` has less or more than the Developer role in `project`."""
    access_level = await gitlab.get_project_api(project.id).get_access_level(worker_user.id or 0)
    username = worker_user.username
    if access_level < DEVELOPER_ACCESS:
        print_line(f"Workers act as @{username}, who cannot push here yet. Add that account as a Developer.")
    elif access_level >= MAINTAINER_ACCESS:
        print_line(f"Workers act as @{username}, a Maintainer. The Developer role is sufficient, and safer.")


async def _save_hook(
    setup: ProjectSetup, hooks: list[Hook], webhook_url: str, settings: ConnectSettings, print_line: LinePrinter
) -> int:
    """Update the hook in `hooks` that has `webhook_url` or else `HOOK_NAME`, or create one. Returns its id."""
    matching_hooks = [hook for hook in hooks if hook.url == webhook_url]
    matching_hooks = matching_hooks or [hook for hook in hooks if hook.name == HOOK_NAME]
    existing_hook_id = matching_hooks[0].id if matching_hooks else None
    # During a rotation, each setting lists the new secret first.
    secret = next(iter(split_secrets(settings.webhook_secret)), None)
    signing_token = next(iter(split_secrets(settings.webhook_signing_token)), None)
    try:
        hook_id = await setup.save_hook(existing_hook_id, webhook_url, secret, signing_token)
    except InvalidRequestError as error:
        if "url" in error.reason.lower():
            raise KitError(
                f"GitLab rejects the hook's URL {webhook_url} ({error.reason}). {_PRIVATE_URL_HINT}"
            ) from None
        raise
    print_line(f"Hook: {'updated' if matching_hooks else 'created'}, to {webhook_url}.")
    return hook_id


async def _send_test_delivery(
    setup: ProjectSetup, hook_id: int, webhook_url: str, settings: ConnectSettings, print_line: LinePrinter
) -> None:
    """Have GitLab call the hook `hook_id`. Raises KitError if the delivery fails, but not if GitLab cannot test it."""
    try:
        await setup.trigger_hook_test(hook_id)
    except TransientError as error:  # GitLab allows five tests per minute
        print_line(f"Delivery: not tested. {error}")
    except NotFoundError:
        print_line("Delivery: not tested, because this GitLab has no API for it. Use the hook's Test button.")
    except RequestRefusedError as error:
        hint = "Check that `kit acceptor` runs there with the same webhook secret, then run this again"
        if "blocked" in error.reason.lower():
            hint = _PRIVATE_URL_HINT
        elif settings.webhook_signing_token:
            hint += ". GitLab signs webhooks only from 19.0; before that, use KIT_WEBHOOK_SECRET alone"
        raise KitError(
            f"the hook is saved, but a test delivery to {webhook_url} failed ({error.reason}). {hint}"
        ) from None
    else:
        print_line("Delivery: GitLab reached the acceptor.")
