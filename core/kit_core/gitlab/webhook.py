"""Parses a webhook payload from any GitLab version into an `Event`. A malformed payload raises nothing."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from kit_core.domain.events import (
    BranchPushed,
    Event,
    IssuableChanged,
    NoteWritten,
    PipelineChanged,
    format_note_summary,
)
from kit_core.domain.gitlab import User
from kit_core.domain.references import IssuableReference
from kit_core.text.markers import parse_marker

_Id = Annotated[int, Field(gt=0, lt=2**63)]
_Sha = Annotated[str, Field(pattern=r"^[0-9a-f]{7,64}$")]
_ShortText = Annotated[str, Field(max_length=1000)]
_RECONCILED_CHANGES = ("reviewers", "target_branch", "description")
_MAX_SUMMARY_DETAIL_COUNT = 10


def _build_field(*paths: str, default: Any = None) -> Any:
    """Return a pydantic field that is read from the first of the dotted `paths` that the payload has."""
    return Field(default, validation_alias=AliasChoices(*(AliasPath(*path.split(".")) for path in paths)))


class _Label(BaseModel):
    title: _ShortText


# Validation stops at the first invalid element: an error for each would take hundreds of times the payload's memory.
_LabelList = Annotated[list[_Label], Field(fail_fast=True)]
_PathList = Annotated[list[str], Field(fail_fast=True)]


def _get_label_names(labels: _LabelList | None) -> tuple[str, ...]:
    return tuple(label.title for label in labels or ())


def _subtract_labels(labels: tuple[str, ...], excluded_labels: tuple[str, ...]) -> tuple[str, ...]:
    excluded = set(excluded_labels)
    return tuple(label for label in labels if label not in excluded)


class _Payload(BaseModel):
    """The fields that every kind of payload may have."""

    project_id: _Id | None = _build_field(
        "project.id", "project_id", "object_attributes.target_project_id", "object_attributes.project_id"
    )
    project_path: _ShortText | None = _build_field("project.path_with_namespace")
    default_branch: _ShortText | None = _build_field("project.default_branch")
    user_id: _Id | None = _build_field("user.id", "user_id")
    username: _ShortText | None = _build_field("user.username", "user_username")

    def build_event_fields(self, issuable: IssuableReference | None = None) -> dict[str, Any]:
        """Return the keyword arguments that all `Event` classes share."""
        return {
            "project_id": self.project_id,
            "project_path": self.project_path or "",
            "actor": User(self.user_id, self.username or "") if self.user_id or self.username else None,
            **({"issuable": issuable, "lane": str(issuable)} if issuable else {}),
        }


class _IssuablePayload(_Payload):
    object_kind: str
    iid: _Id = _build_field("object_attributes.iid", default=...)
    action: _ShortText | None = _build_field("object_attributes.action")
    state: _ShortText | None = _build_field("object_attributes.state")
    description: str | None = _build_field("object_attributes.description")
    updated_at: _ShortText | None = _build_field("object_attributes.updated_at")
    labels: _LabelList | None = _build_field("labels", "object_attributes.labels")
    previous_labels: _LabelList | None = _build_field("changes.labels.previous")
    current_labels: _LabelList | None = _build_field("changes.labels.current")
    changes: dict[str, Any] | None = None
    old_head_sha: str | None = _build_field("object_attributes.oldrev")  # Present only after a push.
    head_sha: _Sha | None = _build_field("object_attributes.last_commit.id")
    target_branch: _ShortText | None = _build_field("object_attributes.target_branch")
    merge_sha: _Sha | None = _build_field("object_attributes.merge_commit_sha")
    squash_sha: _Sha | None = _build_field("object_attributes.squash_commit_sha")


def _parse_issuable_event(data: Mapping[str, Any]) -> Event:
    payload = _IssuablePayload.model_validate(data)
    issuable = IssuableReference("!" if payload.object_kind == "merge_request" else "#", payload.iid)
    labels = _get_label_names(payload.current_labels if payload.labels is None else payload.labels)
    before, after = _get_label_names(payload.previous_labels), _get_label_names(payload.current_labels)
    if payload.action == "open":  # This payload has no changes.labels, even if the issuable was created with labels.
        before, after = (), labels
    added_labels, removed_labels = _subtract_labels(after, before), _subtract_labels(before, after)
    new_head = payload.head_sha if payload.old_head_sha else None
    details = [*(f"+{label}" for label in added_labels), *(f"-{label}" for label in removed_labels)]
    if new_head:
        details.append(f"new head {new_head[:8]}")
    changes = {name: value for name, value in (payload.changes or {}).items() if name in _RECONCILED_CHANGES}
    return IssuableChanged(
        **payload.build_event_fields(issuable),
        summary=" ".join([f"{issuable} {payload.action or 'event'}", *details[:_MAX_SUMMARY_DETAIL_COUNT]]),
        action=payload.action or "",
        labels=labels,
        is_open=payload.state not in ("closed", "merged"),
        is_work_item="item" in parse_marker(payload.description or ""),
        timestamp=payload.updated_at or "",
        added_labels=added_labels,
        removed_labels=removed_labels,
        new_head=new_head,
        requires_reconciliation=bool(changes) or payload.action in ("unapproved", "unapproval"),
        revision=hashlib.sha256(repr(changes).encode(errors="replace")).hexdigest()[:16],
        target_branch=payload.target_branch,
        default_branch=payload.default_branch,
        merged_sha=payload.merge_sha or payload.squash_sha or payload.head_sha,
    )


class _NotePayload(_Payload):
    id: _Id = _build_field("object_attributes.id", default=...)
    noteable_type: _ShortText = _build_field("object_attributes.noteable_type", default=...)
    body: str = _build_field("object_attributes.note", default=...)
    action: _ShortText | None = _build_field("object_attributes.action")
    author_id: _Id | None = _build_field("object_attributes.author_id")
    updated_at: _ShortText | None = _build_field("object_attributes.updated_at")
    is_internal: bool | None = _build_field("object_attributes.internal")
    is_system: bool | None = _build_field("object_attributes.system")
    note_type: _ShortText | None = _build_field("object_attributes.type")  # None for a note outside a thread.
    iid: _Id | None = _build_field("merge_request.iid", "issue.iid")
    state: _ShortText | None = _build_field("merge_request.state", "issue.state")
    description: str | None = _build_field("merge_request.description", "issue.description")
    labels: _LabelList | None = _build_field("merge_request.labels", "issue.labels")


def _parse_note_event(data: Mapping[str, Any]) -> Event:
    payload = _NotePayload.model_validate(data)
    if payload.is_system:
        return Event(**payload.build_event_fields(), summary="a system note")
    if payload.noteable_type not in ("MergeRequest", "Issue") or payload.iid is None:
        return Event(**payload.build_event_fields(), summary=f"a note on a {payload.noteable_type.lower()}")
    issuable = IssuableReference("!" if payload.noteable_type == "MergeRequest" else "#", payload.iid)
    is_edit = payload.action == "update"
    return NoteWritten(
        **payload.build_event_fields(issuable),
        summary=format_note_summary(payload.id, issuable, edited=is_edit),
        labels=None if payload.labels is None else _get_label_names(payload.labels),
        is_open=payload.state not in ("closed", "merged"),
        is_work_item="item" in parse_marker(payload.description or ""),
        note_id=payload.id,
        body=payload.body,
        author_id=payload.author_id,
        is_edit=is_edit,
        timestamp=payload.updated_at or "",
        is_internal=bool(payload.is_internal),
        is_in_thread=payload.note_type is not None,
    )


class _PushedCommit(BaseModel):
    id: _ShortText | None = None
    added: _PathList = []
    modified: _PathList = []
    removed: _PathList = []


class _PushPayload(_Payload):
    ref: _ShortText
    before: _Sha | None = None
    after: _Sha
    commits: Annotated[list[_PushedCommit], Field(fail_fast=True)] | None = None
    total_commits_count: int | None = None


def _parse_push_event(data: Mapping[str, Any]) -> Event:
    payload = _PushPayload.model_validate(data)
    branch, commits = payload.ref.removeprefix("refs/heads/"), payload.commits or []
    # A webhook test replays the last three commits with the oldest as `before`. A real push never lists that commit.
    if payload.before and any(commit.id == payload.before for commit in commits):
        return Event(**payload.build_event_fields(), summary="a test of the hook")
    sha = payload.after if payload.after.strip("0") else None  # All zeros if the branch was deleted.
    paths_by_commit = [(*commit.added, *commit.modified, *commit.removed) for commit in commits]
    has_all_paths = bool(commits) and all(paths_by_commit) and len(commits) == payload.total_commits_count
    return BranchPushed(
        **payload.build_event_fields(),
        summary=f"push of {sha[:8]} to {branch}" if sha else f"deletion of {branch}",
        branch=branch,
        sha=sha,
        before_sha=payload.before,
        default_branch=payload.default_branch,
        paths=tuple(path for paths in paths_by_commit for path in paths) if has_all_paths else None,
    )


class _PipelinePayload(_Payload):
    """A pipeline event or a CI job event, whose `object_kind` is "build"."""

    object_kind: str
    id: _Id = _build_field("object_attributes.id", "build_id", default=...)
    sha: _Sha = _build_field("object_attributes.sha", "sha", default=...)
    ref: _ShortText = _build_field("object_attributes.ref", "ref", default=...)
    status: _ShortText = _build_field("object_attributes.status", "build_status", default=...)
    source: _ShortText | None = _build_field("object_attributes.source")
    finished_at: _ShortText | None = _build_field("object_attributes.finished_at", "build_finished_at")


def _parse_pipeline_event(data: Mapping[str, Any]) -> Event:
    payload = _PipelinePayload.model_validate(data)
    display_kind = "pipeline" if payload.object_kind == "pipeline" else "CI job"
    return PipelineChanged(
        **payload.build_event_fields(),
        summary=f"{display_kind} {payload.id} {payload.status} on {payload.ref}",
        key=f"{payload.object_kind}:{payload.id}:{payload.status}:{payload.finished_at or ''}",
        sha=payload.sha,
        ref=payload.ref,
        status=payload.status,
        is_external=payload.source == "external",
    )


_PARSERS_BY_OBJECT_KIND: Mapping[str, Callable[[Mapping[str, Any]], Event]] = frozendict(
    merge_request=_parse_issuable_event,
    issue=_parse_issuable_event,
    note=_parse_note_event,
    push=_parse_push_event,
    pipeline=_parse_pipeline_event,
    build=_parse_pipeline_event,
)


def parse_webhook(payload: Mapping[str, Any]) -> Event:
    """Return the event in `payload`. An unsupported or malformed one gives a plain `Event` whose summary says so."""
    kind = payload.get("object_kind")
    kind = kind[:50] if isinstance(kind, str) else "unknown"
    try:
        if parse_event := _PARSERS_BY_OBJECT_KIND.get(kind):
            return parse_event(payload)
        return Event(**_Payload.model_validate(payload).build_event_fields(), summary=f"an event of the kind {kind}")
    except ValidationError as error:
        field_path = ".".join(map(str, error.errors()[0]["loc"]))
        return Event(summary=f"a {kind} event with a missing or unexpected {field_path}")
