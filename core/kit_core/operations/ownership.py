"""Records in GitLab which installation serves a project, so that a second one does not process the same events.

The record is a label, since a Developer can create one and GitLab lets only one of two racing creations succeed.
An installation's id is stored in its database, so a restored backup is the same installation.
"""

import re

from kit_core.domain.gitlab import Project
from kit_core.errors import KitError
from kit_core.gitlab.client import GitLabClient
from kit_core.gitlab.errors import PermissionDeniedError
from kit_core.store.db import Database
from kit_core.store.installation import get_installation_id

OWNER_LABEL = "kit-installation"
_COLOR = "#89888d"
_INSTALLATION_ID = re.compile(r"\b[0-9a-f]{16}\b")


class OtherInstallationError(KitError):
    """Another installation serves the project."""


async def get_owner_installation_id(gitlab: GitLabClient, project: Project) -> str | None:
    """Return the id of the installation that serves `project`, or None if it has none."""
    description = await gitlab.get_project_setup(project).get_label_description(OWNER_LABEL)
    match = _INSTALLATION_ID.search(description or "")
    return match[0] if match else None


async def claim_project(
    db: Database, gitlab: GitLabClient, project: Project, *, should_take_over: bool = False
) -> None:
    """Record this installation as the one that serves `project`.

    Raises OtherInstallationError if another one does, unless `should_take_over`. Records nothing if `project` is
    archived, or if the token may not create the first label.
    """
    async with db.begin() as conn:
        own_id = await get_installation_id(conn)
    if (owner_id := await get_owner_installation_id(gitlab, project)) == own_id or project.archived:
        return
    setup = gitlab.get_project_setup(project)
    description = f"the installation {own_id} serves this project. Do not use this label."
    try:
        if owner_id is None:
            await setup.add_label(OWNER_LABEL, _COLOR, description)
            owner_id = await get_owner_installation_id(gitlab, project)
        if owner_id is None or (should_take_over and owner_id != own_id):
            await setup.set_label_description(OWNER_LABEL, description)
            return
    except PermissionDeniedError:
        if owner_id is not None:
            raise
        return  # a token that cannot create a label cannot do any other work either
    if owner_id != own_id:
        raise OtherInstallationError(
            f"another Kit Agency installation ({owner_id}) serves {project.path}, and two would answer everything "
            f"twice. To move the project to this installation ({own_id}), or if that one's database is lost, run "
            f"`kit reindex {project.path}`"
        )
