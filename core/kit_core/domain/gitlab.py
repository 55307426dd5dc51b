"""GitLab resources as immutable values, which the adapter builds from API responses."""

from dataclasses import dataclass
from datetime import datetime

from kit_core.domain.references import IssuableReference

DEVELOPER_ACCESS = 30
MAINTAINER_ACCESS = 40


@dataclass(frozen=True, slots=True)
class User:
    id: int | None  # old webhook payloads have none
    username: str


@dataclass(frozen=True, slots=True)
class Project:
    id: int
    path: str
    web_url: str
    default_branch: str | None  # None while the repository is empty
    archived: bool = False
    merge_method: str = "merge"
    pipeline_must_succeed: bool = False
    ci_config_path: str = ".gitlab-ci.yml"
    issues_enabled: bool = True
    ci_enabled: bool = True
    auto_devops_enabled: bool = False
    squash_by_default: bool = False
    remove_source_branch_by_default: bool = False


@dataclass(frozen=True, slots=True)
class DiffRefs:
    base_sha: str
    start_sha: str
    head_sha: str


@dataclass(frozen=True, slots=True)
class Pipeline:
    id: int
    sha: str
    status: str
    source: str
    web_url: str
    ref: str = ""
    has_config_error: bool = False


@dataclass(frozen=True, slots=True)
class PipelineJob:
    """A CI job or an external commit status, as GitLab lists a commit's statuses."""

    id: int
    name: str
    status: str
    allow_failure: bool
    web_url: str


@dataclass(frozen=True, slots=True)
class PipelineReport:
    """A pipeline with the latest run of each of its jobs, and the child pipelines that must not fail."""

    pipeline: Pipeline
    jobs: tuple[PipelineJob, ...] = ()
    children: tuple[PipelineReport, ...] = ()


@dataclass(frozen=True, slots=True)
class MergeRequest:
    iid: int
    title: str
    description: str
    state: str  # opened, closed, locked or merged
    draft: bool
    labels: tuple[str, ...]
    author: User | None
    source_branch: str
    target_branch: str
    sha: str | None
    is_from_fork: bool
    web_url: str
    created_at: datetime
    updated_at: datetime
    merged_sha: str | None = None  # what the target branch became, under any merge method
    merged_at: datetime | None = None
    merge_status: str = "unchecked"  # detailed_merge_status
    has_conflicts: bool = False
    reviewers: tuple[User, ...] = ()
    diff_refs: DiffRefs | None = None  # absent from lists, and while GitLab prepares the diff
    pipeline: Pipeline | None = None  # head_pipeline; absent from lists
    auto_merge: bool = False  # it merges by itself once its checks pass; a push cancels that
    squash_on_merge: bool = False  # the merge request's choice, or the project's if that overrides it
    has_blocking_threads: bool = False  # the project requires resolved threads, and one is unresolved

    @property
    def reference(self) -> IssuableReference:
        return IssuableReference("!", self.iid)


@dataclass(frozen=True, slots=True)
class Issue:
    iid: int
    title: str
    description: str
    state: str
    labels: tuple[str, ...]
    author: User | None
    confidential: bool
    web_url: str
    created_at: datetime
    updated_at: datetime
    notes_count: int = 0  # system notes do not count

    @property
    def reference(self) -> IssuableReference:
        return IssuableReference("#", self.iid)


@dataclass(frozen=True, slots=True)
class LabelEvent:
    id: int
    label: str | None  # None once the label is deleted
    added: bool
    user: User | None
    at: datetime


@dataclass(frozen=True, slots=True)
class Note:
    id: int
    discussion_id: str
    author: User | None
    body: str
    created_at: datetime
    updated_at: datetime
    system: bool = False
    internal: bool = False
    resolvable: bool = False
    resolved: bool = False
    resolved_by: User | None = None
    path: str | None = None  # set on a note on the diff
    line: int | None = None


@dataclass(frozen=True, slots=True)
class Branch:
    sha: str
    protected: bool
    can_push: bool  # for the token's user
