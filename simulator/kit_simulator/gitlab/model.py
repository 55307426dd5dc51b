"""The records of the simulated GitLab: groups, projects, pipelines, issues, merge requests and notes.

A project and its records refer to each other, so they share one module. `Project.lock` guards every record of a
project.
"""

import re
from _thread import RLock
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar, Protocol

from kit_simulator.gitlab.background import BackgroundTasks
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.faults import Faults
from kit_simulator.gitlab.repository import Commit, FileDiff, Repository
from kit_simulator.gitlab.settings import Settings
from kit_simulator.gitlab.users import DEVELOPER, GUEST, MAINTAINER, OWNER, PLANNER, User

DRAFT_PREFIX = re.compile(r"(?i)\A(?:\[draft\]|\(draft\)|draft:)+\s*")
FINISHED_STATUSES = ("success", "failed", "canceled", "skipped")
DEFAULT_PROJECT_OPTIONS: frozendict[str, Any] = frozendict(
    {
        "description": None,
        "merge_method": "merge",
        "squash_option": "default_off",
        "only_allow_merge_if_pipeline_succeeds": False,
        "allow_merge_on_skipped_pipeline": False,
        "only_allow_merge_if_all_discussions_are_resolved": False,
        "remove_source_branch_after_merge": True,
        "autoclose_referenced_issues": True,
        "ci_config_path": "",
        "issues_enabled": True,
        "merge_requests_enabled": True,
        "jobs_enabled": True,
    }
)


class EventDispatcher(Protocol):
    def dispatch_event(self, project: Project, trigger: str, build_payload: Callable[[], Json]) -> None: ...


class Instance(Protocol):
    """The instance-wide services that are reachable from a record. `state.GitLabState` implements them."""

    settings: Settings
    faults: Faults
    background: BackgroundTasks
    paths: dict[str, Namespace]
    push_listeners: list[Callable[[Push], None]]

    @property
    def url(self) -> str: ...

    @property
    def webhooks(self) -> EventDispatcher: ...

    def get_time(self) -> datetime: ...

    def allocate_id(self, kind: str, project: Project | None = None) -> int: ...

    def enforce_rate_limit(self, key: Hashable, max_per_minute: int | None) -> None: ...

    def find_user(self, username: str) -> User | None: ...

    def protect_branch(self, project: Project, branch: str) -> Protection: ...

    def add_label(self, owner: Namespace, name: str) -> Label: ...


@dataclass(frozen=True)
class Push:
    """A branch update, as passed to `Instance.push_listeners`."""

    project: Project
    user: User
    branch: str
    sha: str
    skip_ci: bool


@dataclass(eq=False)
class Label:
    id: int
    name: str
    color: str
    description: str | None
    created_at: datetime
    owner: Namespace
    deleted: bool = False


@dataclass(eq=False, repr=False, kw_only=True)
class Namespace:
    """A group or a project: a node in the group tree, which inherits members and labels from its ancestors."""

    instance: Instance
    id: int
    slug: str
    name: str
    parent: Group | None
    visibility: str
    created_at: datetime
    members: dict[User, int] = field(default_factory=dict)
    labels: dict[str, Label] = field(default_factory=dict)
    variables: list[Json] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path}>"

    @property
    def hierarchy(self) -> list[Namespace]:
        """The ancestors from the top-level group down, followed by this namespace."""
        return [*(self.parent.hierarchy if self.parent else []), self]

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.slug}" if self.parent else self.slug

    @property
    def web_url(self) -> str:
        return f"{self.instance.url}/{self.path}"

    def get_all_members(self) -> dict[User, int]:
        """Return the highest access level of each direct or inherited member."""
        users = {user for namespace in self.hierarchy for user in list(namespace.members)}
        return {user: max(namespace.members.get(user, 0) for namespace in self.hierarchy) for user in users}

    def get_all_labels(self) -> dict[str, Label]:
        return {name: label for namespace in self.hierarchy for name, label in list(namespace.labels.items())}

    def get_access_level(self, user: User | None) -> int:
        """Return the effective access level of `user`, or 0 for a non-member or an anonymous user."""
        if user is None:
            return 0
        return OWNER if user.admin else max(namespace.members.get(user, 0) for namespace in self.hierarchy)

    def is_readable_without_membership(self, user: User | None) -> bool:
        return self.visibility == "public" or (self.visibility == "internal" and user is not None)

    def is_visible_to(self, user: User | None) -> bool:
        return self.is_readable_without_membership(user) or self.get_access_level(user) >= GUEST


@dataclass(eq=False, repr=False, kw_only=True)
class Group(Namespace):
    personal: bool = False


@dataclass(eq=False)
class Protection:
    """A protected branch rule. `name` may contain `*`; `push` and `merge` are minimum access levels."""

    id: int
    name: str
    push: int = MAINTAINER
    merge: int = MAINTAINER
    allow_force_push: bool = False

    def matches_branch(self, branch: str) -> bool:
        return re.fullmatch(re.escape(self.name).replace(r"\*", ".*"), branch) is not None


@dataclass(eq=False, repr=False, kw_only=True)
class Project(Namespace):
    repository: Repository
    lock: RLock = field(default_factory=RLock)
    options: Json = field(default_factory=lambda: dict(DEFAULT_PROJECT_OPTIONS))
    archived: bool = False
    can_author_approve: bool = True
    forked_from: Project | None = None
    forks: list[Project] = field(default_factory=list)
    protections: dict[str, Protection] = field(default_factory=dict)
    merge_requests: dict[int, MergeRequest] = field(default_factory=dict)
    issues: dict[int, Issue] = field(default_factory=dict)
    auto_merges: dict[MergeRequest, User] = field(default_factory=dict)
    hooks: dict[int, Hook] = field(default_factory=dict)
    pipelines: dict[int, Pipeline] = field(default_factory=dict)
    commit_comments: list[CommitComment] = field(default_factory=list)

    @property
    def http_url(self) -> str:
        return f"{self.web_url}.git"

    @property
    def default_branch(self) -> str:
        return self.repository.head

    def list_protections(self, branch: str) -> list[Protection]:
        return [rule for rule in list(self.protections.values()) if rule.matches_branch(branch)]

    def can_read_code(self, user: User | None) -> bool:
        return self.is_readable_without_membership(user) or self.get_access_level(user) >= PLANNER

    def can_push(self, user: User | None, branch: str, *, by_merging: bool = False) -> bool:
        """Return whether `user` can update `branch`. With `by_merging`, permission to merge also suffices."""
        access_level = self.get_access_level(user)
        if self.archived or access_level < DEVELOPER:
            return False
        rules = self.list_protections(branch)
        required_levels = [rule.push for rule in rules] + [rule.merge for rule in rules if by_merging]
        # Level 0 means "No one".
        return not rules or any(0 < required_level <= access_level for required_level in required_levels)


@dataclass(eq=False)
class CommitComment:
    id: int
    sha: str
    author: User
    body: str
    created_at: datetime


@dataclass(eq=False)
class Job:
    """A CI job, or a commit status when `external`."""

    id: int
    pipeline: Pipeline = field(repr=False)
    name: str
    user: User
    created_at: datetime
    status: str = "created"
    trace: str = ""
    stage: str = "test"
    allow_failure: bool = False
    external: bool = False
    retried: bool = False
    target_url: str | None = None
    description: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    downstream: Pipeline | None = field(default=None, repr=False)  # set on a trigger job
    depends_on_downstream: bool = False  # `strategy: depend`


@dataclass(eq=False)
class Pipeline:
    id: int
    iid: int
    project: Project
    ref: str
    sha: str
    source: str
    user: User
    created_at: datetime
    updated_at: datetime
    status: str = "created"
    jobs: list[Job] = field(default_factory=list)
    yaml_errors: str | None = None
    source_sha: str | None = None  # the merge request's head, if `sha` is a merged result
    trigger: Job | None = field(default=None, repr=False)  # set on a child pipeline

    @property
    def web_url(self) -> str:
        return f"{self.project.web_url}/-/pipelines/{self.id}"

    @property
    def latest_jobs(self) -> list[Job]:
        return [job for job in self.jobs if not job.retried]

    @property
    def finished_at(self) -> datetime | None:
        return self.updated_at if self.status in FINISHED_STATUSES else None


@dataclass(eq=False)
class Hook:
    """A project webhook. `options` maps each trigger, such as `push_events`, to whether it is enabled."""

    id: int
    project: Project
    url: str
    created_at: datetime
    options: Json
    token: str | None = field(default=None, repr=False)
    signing_token: str | None = field(default=None, repr=False)
    failure_count: int = 0
    disabled_until: datetime | None = None


@dataclass(eq=False)
class Award:
    """An emoji reaction."""

    id: int
    name: str
    user: User
    created_at: datetime


@dataclass(eq=False)
class Note:
    id: int
    item: Issuable
    author: User
    body: str
    discussion_id: str
    created_at: datetime
    updated_at: datetime
    type: str | None = None
    system: bool = False
    internal: bool = False
    position: Json | None = None
    resolved_by: User | None = None
    resolved_at: datetime | None = None
    awards: list[Award] = field(default_factory=list)

    @property
    def resolvable(self) -> bool:
        return self.type is not None and not self.system

    @property
    def web_url(self) -> str:
        return f"{self.item.web_url}#note_{self.id}"

    def is_visible_to(self, user: User | None) -> bool:
        return not self.internal or self.item.project.get_access_level(user) >= PLANNER


@dataclass(eq=False)
class LabelEvent:
    id: int
    user: User
    created_at: datetime
    label: Label
    action: str


@dataclass(eq=False)
class StateEvent:
    id: int
    user: User
    created_at: datetime
    state: str


@dataclass(eq=False, repr=False, kw_only=True)
class Issuable:
    """An issue or a merge request."""

    TYPE: ClassVar[str]
    KEY: ClassVar[str]  # the name in URLs and webhook payloads
    REFERENCE_PREFIX: ClassVar[str]
    METADATA_ACCESS_LEVEL: ClassVar[int]

    id: int
    iid: int
    project: Project
    author: User
    created_at: datetime
    updated_at: datetime
    title: str = ""
    description: str | None = None
    state: str = "opened"
    confidential: bool = False
    discussion_locked: bool | None = None
    updated_by: User | None = None
    closed_by: User | None = None
    closed_at: datetime | None = None
    labels: list[Label] = field(default_factory=list)
    assignees: list[User] = field(default_factory=list)
    notes: dict[int, Note] = field(default_factory=dict)
    discussions: dict[str, list[Note]] = field(default_factory=dict)
    label_events: list[LabelEvent] = field(default_factory=list)
    state_events: list[StateEvent] = field(default_factory=list)
    awards: list[Award] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.TYPE} {self.project.path}{self.reference}>"

    @property
    def instance(self) -> Instance:
        return self.project.instance

    @property
    def reference(self) -> str:
        return f"{self.REFERENCE_PREFIX}{self.iid}"

    @property
    def web_url(self) -> str:
        return f"{self.project.web_url}/-/{self.KEY}s/{self.iid}"

    @property
    def label_names(self) -> list[str]:
        return sorted(label.name for label in self.labels)

    @property
    def are_threads_resolved(self) -> bool:
        return all(note.resolved_at for note in list(self.notes.values()) if note.resolvable)

    def can_set_metadata(self, user: User | None) -> bool:
        return not self.project.archived and self.project.get_access_level(user) >= self.METADATA_ACCESS_LEVEL

    def can_edit(self, user: User | None) -> bool:
        return self.can_set_metadata(user) or (not self.project.archived and user in (self.author, *self.assignees))

    def is_visible_to(self, user: User | None) -> bool:
        return (
            not self.confidential
            or self.project.get_access_level(user) >= PLANNER
            or user in (self.author, *self.assignees)
        )


@dataclass(eq=False, repr=False, kw_only=True)
class Issue(Issuable):
    TYPE = "Issue"
    KEY = "issue"
    REFERENCE_PREFIX = "#"
    METADATA_ACCESS_LEVEL = PLANNER

    links: dict[int, tuple[Issue, str]] = field(default_factory=dict)  # link ID to linked issue and link type


@dataclass(eq=False)
class DiffVersion:
    """A merge request's diff at one head."""

    id: int
    created_at: datetime
    head: str
    base: str | None  # the merge base of `head` and `start`
    start: str | None  # the head of the target branch
    commits: list[Commit]
    diffs: list[FileDiff]


@dataclass(eq=False)
class DraftNote:
    """An unpublished review note, visible only to its author."""

    id: int
    author: User
    body: str
    position: Json | None
    discussion_id: str | None
    resolve_discussion: bool


@dataclass(eq=False, repr=False, kw_only=True)
class MergeRequest(Issuable):
    TYPE = "MergeRequest"
    KEY = "merge_request"
    REFERENCE_PREFIX = "!"
    METADATA_ACCESS_LEVEL = DEVELOPER

    source_project: Project
    source_branch: str
    target_branch: str
    versions: list[DiffVersion] = field(default_factory=list)
    prepared_at: datetime | None = None
    # The head and target SHAs from which `has_conflicts` and `is_behind_target` were last computed.
    checked_shas: tuple[str | None, str | None] | None = None
    has_conflicts: bool = False
    is_behind_target: bool = False
    reviewers: dict[User, str] = field(default_factory=dict)  # the values are review states
    approvals: dict[User, datetime] = field(default_factory=dict)
    drafts: dict[int, DraftNote] = field(default_factory=dict)
    squash: bool = False
    remove_source_branch: bool | None = None
    should_remove_source_branch: bool | None = None
    merge_message: str | None = None
    squash_message: str | None = None
    merge_commit_sha: str | None = None
    squash_commit_sha: str | None = None
    merge_error: str | None = None
    merged_by: User | None = None
    merged_at: datetime | None = None

    @property
    def draft(self) -> bool:
        return DRAFT_PREFIX.match(self.title) is not None

    @property
    def sha(self) -> str | None:
        return self.versions[-1].head if self.versions else None

    @property
    def commits(self) -> list[Commit]:
        return self.versions[-1].commits if self.versions else []

    @property
    def diffs(self) -> list[FileDiff]:
        return self.versions[-1].diffs if self.versions else []

    @property
    def source_branch_sha(self) -> str | None:
        return self.source_project.repository.branches.get(self.source_branch)

    @property
    def target_branch_sha(self) -> str | None:
        return self.project.repository.branches.get(self.target_branch)

    @property
    def head_ref(self) -> str:
        return f"refs/merge-requests/{self.iid}/head"

    @property
    def merge_ref(self) -> str:
        return f"refs/merge-requests/{self.iid}/merge"

    @property
    def pipelines(self) -> list[Pipeline]:
        """The pipelines of all diff versions, newest first, without child pipelines."""
        shas = {commit.sha for version in self.versions for commit in version.commits} | {self.sha}
        project_pipelines = reversed(list(self.source_project.pipelines.values()))
        refs = (self.source_branch, self.head_ref, self.merge_ref)
        return [
            pipeline
            for pipeline in project_pipelines
            if pipeline.ref in refs and (pipeline.source_sha or pipeline.sha) in shas and not pipeline.trigger
        ]

    @property
    def head_pipeline(self) -> Pipeline | None:
        """The pipeline of the head commit. Until one exists, GitLab reports that of an earlier head."""
        # A merge request pipeline takes precedence over a branch pipeline.
        pipelines = sorted(self.pipelines, key=lambda pipeline: pipeline.ref == self.source_branch)
        for pipeline in pipelines:
            if (pipeline.source_sha or pipeline.sha) == self.sha:
                return pipeline
        return next(iter(pipelines), None)

    def is_visible_to(self, user: User | None) -> bool:
        return self.project.can_read_code(user)
