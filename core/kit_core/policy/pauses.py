"""Pause scopes. Each scope is paused and resumed independently, and a job starts only when no pause applies to it."""

from collections.abc import Collection
from typing import Literal

from kit_core.domain.reasons import Reason, ReasonCode

type PauseScope = Literal["job", "lane", "project", "installation"]
PAUSE_SCOPES: tuple[PauseScope, ...] = ("job", "lane", "project", "installation")  # narrowest first


def get_pause_scope(job_id: int | None, project_id: int | None, lane: str | None) -> PauseScope:
    """Return the scope of the narrowest argument that is not None."""
    if job_id is not None:
        return "job"
    if lane is not None:
        return "lane"
    return "installation" if project_id is None else "project"


def list_project_pause_scopes(is_project_paused: bool, is_installation_paused: bool) -> tuple[PauseScope, ...]:
    """Return the scopes of the pauses that apply to a whole project, narrowest first."""
    flags: dict[PauseScope, bool] = {"project": is_project_paused, "installation": is_installation_paused}
    return tuple(scope for scope, is_paused in flags.items() if is_paused)


def get_project_pause_reason(scopes: Collection[PauseScope]) -> Reason:
    """Return why a project with the nonempty pause `scopes` starts no agent."""
    if "installation" not in scopes:
        return Reason(ReasonCode.PROJECT_PAUSED)
    return Reason(ReasonCode.PROJECT_AND_INSTALLATION_PAUSED if "project" in scopes else ReasonCode.INSTALLATION_PAUSED)
