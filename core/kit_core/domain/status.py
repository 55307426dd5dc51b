"""Kinds of merge request, statuses, and the role that each status selects."""

from dataclasses import dataclass
from enum import StrEnum

DESIGN_APPROVED_LABEL = "design::approved"


class Kind(StrEnum):
    SPEC = "spec"
    EPIC = "epic"
    TASK = "task"
    DOCS = "docs"

    @property
    def label(self) -> str:
        return f"kit::{self}"

    @property
    def author_role(self) -> str:
        """The role that commits on a merge request of this kind."""
        return {Kind.TASK: "developer", Kind.DOCS: "documenter"}.get(self, "scaffolder")


class Status(StrEnum):
    PROPOSED = "proposed"
    PLANNING = "planning"
    DEVELOPING = "developing"
    REVIEW = "review"
    TESTING = "testing"
    CHANGES_REQUESTED = "changes-requested"
    APPROVED = "approved"
    BLOCKED = "blocked"

    @property
    def label(self) -> str:
        return f"status::{self}"


@dataclass(frozen=True, slots=True)
class StatusDefinition:
    label_color: str
    label_description: str
    request_condition: str = ""  # tells an agent when to request this status
    role: str | None = None  # for a task
    next_statuses: tuple[Status, ...] = ()  # for a task; the forward move is first


STATUS_DEFINITIONS = frozendict(
    {
        Status.PROPOSED: StatusDefinition("#89888d", "waits for a user to start it"),
        Status.PLANNING: StatusDefinition(
            "#5b8ba8", "an agent is planning", role="planner", next_statuses=(Status.DEVELOPING,)
        ),
        Status.DEVELOPING: StatusDefinition(
            "#1068bf",
            "an agent is writing",
            "the plan is ready; your summary is the plan, whole",
            role="developer",
            next_statuses=(Status.REVIEW,),
        ),
        Status.REVIEW: StatusDefinition(
            "#c17d10",
            "the reviewer is reviewing",
            "your work is committed and ready for review",
            role="reviewer",
            next_statuses=(Status.TESTING, Status.CHANGES_REQUESTED),
        ),
        Status.TESTING: StatusDefinition(
            "#ab6100",
            "the tester is testing",
            "nothing blocking is left",
            role="tester",
            next_statuses=(Status.APPROVED, Status.CHANGES_REQUESTED),
        ),
        Status.CHANGES_REQUESTED: StatusDefinition(
            "#d14e00",
            "returned to its author for changes",
            "at least one blocking finding stands",
            role="developer",
            next_statuses=(Status.REVIEW,),
        ),
        Status.APPROVED: StatusDefinition("#108548", "ready to merge", "nothing blocking is left"),
        Status.BLOCKED: StatusDefinition(
            "#dd2b0e",
            "stopped until a user sets another status",
            "only a person can get this moving; say what they must do",
        ),
    }
)
KINDS_BY_LABEL = frozendict({kind.label: kind for kind in Kind})
STATUSES_BY_LABEL = frozendict({status.label: status for status in Status})
# A change of the patch voids what was concluded in these statuses.
EXAMINED_STATUSES = frozenset({Status.REVIEW, Status.TESTING, Status.APPROVED})
# The flow that each built-in role runs for its turn on a merge request.
ROLE_FLOWS = frozendict(
    scaffolder="scaffold", planner="plan", developer="develop", reviewer="review", tester="test", documenter="document"
)
AUTHOR_ROLES = frozenset(kind.author_role for kind in Kind)


def get_role_flow(role: str) -> str:
    """Return the flow for a turn of `role`. A project's own role runs `answer`."""
    return ROLE_FLOWS.get(role, "answer")


def get_responsible_role(kind: Kind, status: Status | None) -> str | None:
    """Return the role that `status` selects. In a merge request other than a task, the author also plans."""
    role = STATUS_DEFINITIONS[status].role if status else None
    return kind.author_role if kind is not Kind.TASK and role in ("planner", "developer") else role


def get_next_statuses(kind: Kind, status: Status | None) -> tuple[Status, ...]:
    """Return what the role of `status` may request besides `blocked`. The forward move is first."""
    if kind is not Kind.TASK:  # only a task has separate planning and testing
        status = (
            {Status.PLANNING: Status.DEVELOPING, Status.REVIEW: Status.TESTING}.get(status, status) if status else None
        )
    return STATUS_DEFINITIONS[status].next_statuses if status else ()


def get_required_verdicts(kind: Kind) -> tuple[Status, ...]:
    """Return the statuses whose role must pass a patch of `kind`, in order."""
    return (Status.REVIEW, Status.TESTING) if kind is Kind.TASK else (Status.REVIEW,)
