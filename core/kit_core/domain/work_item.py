"""Work items: specs, epics and tasks."""

import re
from dataclasses import dataclass, field

from kit_core.domain.config import AgentChoice
from kit_core.domain.diagnostics import Diagnostic
from kit_core.domain.status import Kind
from kit_core.domain.syntax_node import SyntaxNode
from kit_core.domain.values import Effort, Risk

MAX_WORK_ITEM_TITLE_LENGTH = 240  # GitLab allows 255, and a merge request's title is prefixed with "Draft: ".

_WORK_ITEM_PATH_PATTERN = re.compile(
    r"\.slopkit/(?i:(?P<spec>specs/[^/]+/spec)|(?P<epic>plans/epics/[^/]+/epic)"
    r"|(?P<task>plans/(?:[^/]+/)*tasks/[^/]+/task))\.(?i:md)"
)


@dataclass(frozen=True)
class WorkItem:
    """A parsed SPEC.md, EPIC.md or TASK.md file."""

    kind: Kind
    id: str
    path: str
    title: str
    body: str  # Excludes the front matter and the title heading.
    blocked_by: tuple[str, ...] = ()
    target: str | None = None
    model: str | None = None
    effort: Effort | None = None
    flow: str | None = None
    risk: Risk | None = None
    parent: str | None = None  # The id of a task's epic, or of an epic's spec.
    front_matter: SyntaxNode = field(default=SyntaxNode({}, 1), compare=False, repr=False, kw_only=True)

    @property
    def agent_choice(self) -> AgentChoice:
        return AgentChoice(model=self.model, effort=self.effort, target=self.target)

    def build_diagnostic(self, key: str, message: str) -> Diagnostic:
        """Return a diagnostic with `message`, located at `key` in the front matter."""
        return self.front_matter.build_diagnostic(self.path, (key,), message)


def get_work_item_kind(path: str) -> Kind | None:
    """Return the kind that the repository path `path` implies, or None if it is not a work item path."""
    match = _WORK_ITEM_PATH_PATTERN.fullmatch(path)
    return Kind(match.lastgroup) if match and match.lastgroup and "/../" not in path else None
