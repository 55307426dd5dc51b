"""Describes pauses, and the commands that lift them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from kit_core.domain.references import IssuableReference
from kit_core.messages.reasons import format_reason
from kit_core.policy.pauses import PAUSE_SCOPES, PauseScope, get_project_pause_reason


def describe_project_pause(scopes: Collection[PauseScope]) -> str:
    return format_reason(get_project_pause_reason(scopes))


def format_resume_command(scope: PauseScope, project_path: str, lane: str = "", job_id: int | None = None) -> str:
    """Return the command, as a Markdown code span, that lifts the pause of `scope`."""
    match scope:
        case "installation":
            return "`kit resume --all`"
        case "project":
            return f"`kit resume {project_path}`"
        case "lane" if IssuableReference.from_lane(lane):
            return "`@kit resume`"
        case "job" if lane.startswith(("!", "#")):
            return f"`@kit resume {job_id}`"
    return f"`kit resume {job_id}`"


def format_project_resume_commands(scopes: Iterable[PauseScope], project_path: str) -> str:
    return " and ".join(format_resume_command(scope, project_path) for scope in scopes)


def list_job_pauses(
    job_views: Collection[Mapping[str, Any]], scopes: Collection[PauseScope] = PAUSE_SCOPES
) -> dict[str, str]:
    """Map the resume command of each pause of `job_views` in `scopes` to that pause's reason."""
    return {
        format_resume_command(scope, job["project"], job["lane"], job["id"]): job["pauses"][scope]
        for scope in PAUSE_SCOPES
        for job in job_views
        if scope in scopes and scope in job["pauses"]
    }
