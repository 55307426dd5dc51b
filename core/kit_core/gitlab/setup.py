"""The API calls that configure a project's labels, webhook and CI variables. The last two need the Maintainer role."""

import contextlib
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import quote

from kit_core.domain.gitlab import Project
from kit_core.domain.status import KINDS_BY_LABEL, STATUSES_BY_LABEL
from kit_core.gitlab.errors import ConflictError, NotFoundError, PermissionDeniedError
from kit_core.gitlab.project import LABEL_SIGNATURE
from kit_core.gitlab.transport import Transport

HOOK_NAME = "Kit Agency"
# Job events are needed because a pipeline reports no result while Kit Agency's commit status in it is pending.
HOOK_EVENTS = tuple(f"{name}_events" for name in ("push", "merge_requests", "note", "issues", "pipeline", "job"))


@dataclass(frozen=True, slots=True)
class Hook:
    id: int
    url: str
    name: str
    disabled: bool  # GitLab disables a webhook after repeated delivery failures.


@dataclass(frozen=True, slots=True)
class Variable:
    """A CI variable, without its value."""

    key: str
    scope: str
    group: str | None  # None for a project variable.

    @property
    def display_name(self) -> str:
        return f"{self.key} (group {self.group})" if self.group else self.key


class ProjectSetup:
    def __init__(self, transport: Transport, project: Project) -> None:
        self._transport = transport
        self._project = project
        self._base_path = f"/projects/{project.id}"

    async def add_label(self, name: str, color: str, description: str) -> None:
        """Create the label `name`, unless it exists."""
        with contextlib.suppress(ConflictError):
            await self._transport.post(
                f"{self._base_path}/labels", name=name, color=color, description=f"{LABEL_SIGNATURE} {description}"
            )

    async def get_label_description(self, name: str) -> str | None:
        """Return the description of the project's own label `name`, or None if it has no such label."""
        try:
            label = await self._transport.get(
                f"{self._base_path}/labels/{quote(name, safe='')}", include_ancestor_groups=False
            )
        except NotFoundError:
            return None
        if not label.get("is_project_label", True):
            return None
        return label.get("description") or ""

    async def set_label_description(self, name: str, description: str) -> None:
        await self._transport.put(
            f"{self._base_path}/labels/{quote(name, safe='')}", description=f"{LABEL_SIGNATURE} {description}"
        )

    async def has_own_labels(self) -> bool:
        """Return whether `kit connect` or `kit up` created a label here, which they do after checking the variables."""
        rows = await self._transport.get_all_pages(f"{self._base_path}/labels", include_ancestor_groups=False)
        kit_labels = (row for row in rows if row["name"] in KINDS_BY_LABEL or row["name"] in STATUSES_BY_LABEL)
        return any((row.get("description") or "").startswith(LABEL_SIGNATURE) for row in kit_labels)

    async def list_ci_errors(self) -> list[str]:
        """Return the errors of the default branch's CI configuration, with includes resolved as the token's user."""
        errors: list[str] = (await self._transport.get(f"{self._base_path}/ci/lint"))["errors"]
        return errors

    async def list_hooks(self) -> list[Hook]:
        rows = await self._transport.get_all_pages(f"{self._base_path}/hooks")
        return [
            Hook(row["id"], row["url"], row.get("name") or "", row.get("alert_status", "executable") != "executable")
            for row in rows
        ]

    async def save_hook(self, hook_id: int | None, url: str, secret: str | None, signing_token: str | None) -> int:
        """Update the webhook `hook_id`, or create one if that is None, and return its id.

        The secrets are always sent, because GitLab never returns them and clears them when the URL changes.
        """
        fields = dict.fromkeys(HOOK_EVENTS, True) | {
            "name": HOOK_NAME,
            "url": url,
            "token": secret,
            "signing_token": signing_token,
        }
        if hook_id:
            hook = await self._transport.put(f"{self._base_path}/hooks/{hook_id}", **fields)
        else:
            hook = await self._transport.post(f"{self._base_path}/hooks", **fields)
        return int(hook["id"])

    async def trigger_hook_test(self, hook_id: int) -> None:
        """Make GitLab send a test push event, which is the only test event that starts no agent.

        Raises `RequestRefusedError` with status 422 unless the receiver responds with 2xx.
        """
        await self._transport.post(f"{self._base_path}/hooks/{hook_id}/test/push_events")

    async def list_unprotected_variables(self) -> tuple[list[Variable], list[str]]:
        """Return the unprotected variables of the project and its groups, and the groups that the token cannot read."""
        variables: list[Variable] = []
        inaccessible_groups: list[str] = []
        for group in [None, *map(str, PurePosixPath(self._project.path).parents[:-1])]:
            try:
                rows = await self._transport.get_all_pages(self._get_variables_path(group))
            except NotFoundError:  # The namespace belongs to a user, not to a group.
                continue
            except PermissionDeniedError:
                if group:  # For the project itself, a Maintainer gets 403 only if CI is disabled.
                    inaccessible_groups.append(group)
                continue
            variables += [
                Variable(row["key"], row.get("environment_scope", "*"), group) for row in rows if not row["protected"]
            ]
        return variables, inaccessible_groups

    async def protect_variable(self, variable: Variable) -> None:
        path = f"{self._get_variables_path(variable.group)}/{quote(variable.key, safe='')}"
        await self._transport.put(path, protected=True, filter={"environment_scope": variable.scope})

    def _get_variables_path(self, group: str | None) -> str:
        return f"/groups/{quote(group, safe='')}/variables" if group else f"{self._base_path}/variables"
