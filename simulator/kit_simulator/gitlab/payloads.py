"""Builds webhook payloads. Timestamps stay datetimes, which the sender formats according to `Settings.date_form`."""

from urllib.parse import urlsplit

from kit_simulator.gitlab import mergeability
from kit_simulator.gitlab.encoding import Json, format_legacy_date
from kit_simulator.gitlab.model import (
    Award,
    CommitComment,
    Issuable,
    Issue,
    Job,
    Label,
    MergeRequest,
    Note,
    Pipeline,
    Project,
)
from kit_simulator.gitlab.repository import ZERO_SHA, Commit
from kit_simulator.gitlab.users import User

STATE_IDS = frozendict(opened=1, closed=2, merged=3, locked=4)
MAX_PUSH_COMMIT_COUNT = 20


def get_ssh_url(project: Project) -> str:
    return f"git@{urlsplit(project.instance.url).hostname}:{project.path}.git"


def get_avatar_url(user: User, project: Project) -> str:
    return f"{project.instance.url}/-/avatars/{user.id}.svg"


def _get_user_id(user: User | None) -> int | None:
    return user.id if user else None


def _serialize_user(user: User, project: Project) -> Json:
    names = {"id": user.id, "name": user.name, "username": user.username}
    return names | {"avatar_url": get_avatar_url(user, project), "email": "[REDACTED]"}


def _serialize_repository(project: Project) -> Json:
    description = project.options["description"]
    return {"name": project.name, "url": get_ssh_url(project), "description": description, "homepage": project.web_url}


def _serialize_project(project: Project) -> Json:
    return _serialize_repository(project) | {
        "id": project.id,
        "web_url": project.web_url,
        "avatar_url": None,
        "git_ssh_url": get_ssh_url(project),
        "git_http_url": project.http_url,
        "namespace": project.parent and project.parent.name,
        "visibility_level": {"private": 0, "internal": 10, "public": 20}[project.visibility],
        "path_with_namespace": project.path,
        "default_branch": project.default_branch if project.repository.branches else None,
        "ci_config_path": project.options["ci_config_path"],
        "ssh_url": get_ssh_url(project),
        "http_url": project.http_url,
    }


def _serialize_labels(labels: list[Label]) -> list[Json]:
    return [
        {
            "id": label.id,
            "title": label.name,
            "color": label.color,
            "project_id": label.owner.id if isinstance(label.owner, Project) else None,
            "created_at": label.created_at,
            "updated_at": label.created_at,
            "template": False,
            "description": label.description,
            "type": "ProjectLabel" if isinstance(label.owner, Project) else "GroupLabel",
            "group_id": None if isinstance(label.owner, Project) else label.owner.id,
        }
        for label in sorted(labels, key=lambda label: label.name)
    ]


def _serialize_commit(commit: Commit, project: Project) -> Json:
    return {
        "id": commit.sha,
        "message": commit.message,
        "title": commit.title,
        "timestamp": commit.committer.time.isoformat(),
        "url": f"{project.web_url}/-/commit/{commit.sha}",
        "author": {"name": commit.author.name, "email": "[REDACTED]"},
    }


def _build_common_fields(kind: str, event_type: str, user: User, project: Project) -> Json:
    return {
        "object_kind": kind,
        "event_type": event_type,
        "user": _serialize_user(user, project),
        "project": _serialize_project(project),
    }


def _serialize_columns(issuable: Issuable) -> Json:
    """Return the fields that GitLab stores in the issuable's own table row and reports in `changes`."""
    columns: Json = {
        "title": issuable.title,
        "description": issuable.description,
        "state_id": STATE_IDS[issuable.state],
        "updated_at": issuable.updated_at,
        "updated_by_id": _get_user_id(issuable.updated_by),
    }
    if isinstance(issuable, MergeRequest):
        return columns | {
            "draft": issuable.draft,
            "target_branch": issuable.target_branch,
            "merge_commit_sha": issuable.merge_commit_sha,
            "prepared_at": issuable.prepared_at,
        }
    locked = issuable.discussion_locked
    return columns | {
        "confidential": issuable.confidential,
        "closed_at": issuable.closed_at,
        "discussion_locked": locked,
    }


def _serialize_associations(issuable: Issuable) -> Json:
    reviewers = issuable.reviewers if isinstance(issuable, MergeRequest) else {}
    return {
        "labels": _serialize_labels(issuable.labels),
        "assignees": [_serialize_user(user, issuable.project) for user in issuable.assignees],
        "reviewers": [_serialize_user(user, issuable.project) | {"state": state} for user, state in reviewers.items()],
    }


def capture_snapshot(issuable: Issuable) -> Json:
    """Return the current value of every field that the `changes` of a webhook can report."""
    return _serialize_columns(issuable) | _serialize_associations(issuable)


def _serialize_issuable(issuable: Issuable) -> Json:
    project = issuable.project
    attributes = _serialize_columns(issuable) | {
        "id": issuable.id,
        "iid": issuable.iid,
        "author_id": issuable.author.id,
        "assignee_id": _get_user_id(next(iter(issuable.assignees), None)),
        "assignee_ids": [user.id for user in issuable.assignees],
        "created_at": issuable.created_at,
        "state": issuable.state,
        "url": issuable.web_url,
        "labels": _serialize_labels(issuable.labels),
        **dict.fromkeys(("time_estimate", "time_change", "total_time_spent"), 0),
        **dict.fromkeys(("human_time_estimate", "human_time_change", "human_total_time_spent")),
        **dict.fromkeys(("milestone_id", "last_edited_at", "last_edited_by_id")),
    }
    if not isinstance(issuable, MergeRequest):
        null_fields = dict.fromkeys(("due_date", "moved_to_id", "duplicated_to_id", "relative_position"))
        return attributes | null_fields | {"project_id": project.id, "type": "Issue", "severity": "unknown"}
    pipeline = issuable.head_pipeline
    if project.instance.settings.is_version_at_least(19, 1):
        attributes |= {"merged_at": issuable.merged_at, "squash_commit_sha": issuable.squash_commit_sha}
    return attributes | {
        "source_branch": issuable.source_branch,
        "source_project_id": issuable.source_project.id,
        "target_project_id": project.id,
        "source": _serialize_project(issuable.source_project),
        "target": _serialize_project(project),
        "last_commit": _serialize_commit(project.repository.commit(issuable.sha), project) if issuable.sha else None,
        "head_pipeline_id": pipeline and pipeline.id,
        "work_in_progress": issuable.draft,
        "merge_status": mergeability.get_merge_status(issuable),
        "detailed_merge_status": mergeability.get_detailed_status(issuable),
        "merge_error": issuable.merge_error,
        "merge_params": {"force_remove_source_branch": "1" if issuable.remove_source_branch else "0"},
        "merge_user_id": _get_user_id(project.auto_merges.get(issuable)),
        "merge_when_pipeline_succeeds": issuable in project.auto_merges,
        "reviewer_ids": [user.id for user in issuable.reviewers],
        "blocking_discussions_resolved": has_resolved_blocking_discussions(issuable),
        "first_contribution": False,
        "approval_rules": [],
    }


def has_resolved_blocking_discussions(mr: MergeRequest) -> bool:
    return not mr.project.options["only_allow_merge_if_all_discussions_are_resolved"] or mr.are_threads_resolved


def build_issuable_event(
    issuable: Issuable, user: User, action: str, before: Json | None = None, oldrev: str | None = None
) -> Json:
    """Build an issue or merge request event. Its `changes` compare the issuable with the snapshot `before`."""
    after = capture_snapshot(issuable)
    changes = {
        key: {"previous": old, "current": after[key]} for key, old in (before or {}).items() if old != after[key]
    }
    return _build_common_fields(issuable.KEY, issuable.KEY, user, issuable.project) | {
        "object_attributes": _serialize_issuable(issuable)
        | {"action": action}
        | ({"oldrev": oldrev} if oldrev else {}),
        "labels": after["labels"],
        "changes": changes,
        "repository": _serialize_repository(issuable.project),
        **{key: after[key] for key in ("assignees", "reviewers") if after[key]},
    }


def get_issuable_trigger(issuable: Issuable) -> str:
    if isinstance(issuable, Issue):
        return "confidential_issues_events" if issuable.confidential else "issues_events"
    return "merge_requests_events"


def _serialize_note(note: Note) -> Json:
    return {
        "id": note.id,
        "note": note.body,
        "description": note.body,
        "noteable_type": note.item.TYPE,
        "noteable_id": note.item.id,
        "author_id": note.author.id,
        "project_id": note.item.project.id,
        "created_at": note.created_at,
        "updated_at": note.updated_at,
        "discussion_id": note.discussion_id,
        "type": note.type,
        "system": note.system,
        "internal": note.internal,
        "position": note.position,
        "original_position": note.position,
        "resolved_at": note.resolved_at,
        "resolved_by_id": _get_user_id(note.resolved_by),
        "url": note.web_url,
        **dict.fromkeys(("attachment", "change_position", "commit_id", "line_code", "st_diff")),
        **dict.fromkeys(("resolved_by_push", "updated_by_id")),
    }


def get_note_event_type(note: Note) -> str:
    return "confidential_note" if note.internal or note.item.confidential else "note"


def build_note_event(note: Note, user: User, action: str) -> Json:
    issuable = note.item
    return _build_common_fields("note", get_note_event_type(note), user, issuable.project) | {
        "project_id": issuable.project.id,
        "object_attributes": _serialize_note(note) | {"action": action},
        "repository": _serialize_repository(issuable.project),
        issuable.KEY: _serialize_issuable(issuable),
    }


def build_commit_comment_event(project: Project, comment: CommitComment) -> Json:
    commit = _serialize_commit(project.repository.commit(comment.sha), project)
    return _build_common_fields("note", "note", comment.author, project) | {
        "project_id": project.id,
        "object_attributes": {
            "id": comment.id,
            "note": comment.body,
            "noteable_type": "Commit",
            "noteable_id": None,
            "commit_id": comment.sha,
            "author_id": comment.author.id,
            "project_id": project.id,
            **dict.fromkeys(("created_at", "updated_at"), comment.created_at),
            "system": False,
            "action": "create",
            "url": f"{commit['url']}#note_{comment.id}",
        },
        "repository": _serialize_repository(project),
        "commit": commit,
    }


def build_emoji_event(award: Award, issuable: Issuable, note: Note | None, event_type: str) -> Json:
    target = note or issuable
    return _build_common_fields("emoji", event_type, award.user, issuable.project) | {
        "project_id": issuable.project.id,
        "object_attributes": {
            "id": award.id,
            "name": award.name,
            "user_id": award.user.id,
            "created_at": award.created_at,
            "updated_at": award.created_at,
            "awardable_type": "Note" if note else issuable.TYPE,
            "awardable_id": target.id,
            "awarded_on_url": target.web_url,
        },
        **({"note": _serialize_note(note)} if note else {}),
        issuable.KEY: _serialize_issuable(issuable),
    }


def build_push_event(project: Project, user: User, ref: str, before: str, after: str, commits: list[Commit]) -> Json:
    """Build a push or tag push event. `commits` is newest first; the payload lists the newest 20, oldest first."""
    kind = "push" if ref.startswith("refs/heads/") else "tag_push"
    listed_commits = commits[:MAX_PUSH_COMMIT_COUNT][::-1]
    changed_paths = project.repository.list_changed_paths(listed_commits) if listed_commits else {}
    project_fields = _serialize_project(project)
    return {
        "object_kind": kind,
        "event_name": kind,
        "before": before,
        "after": after,
        "ref": ref,
        "ref_protected": kind == "push" and bool(project.list_protections(ref.removeprefix("refs/heads/"))),
        "checkout_sha": None if after == ZERO_SHA else after,
        "message": None,
        "user_id": user.id,
        "user_name": user.name,
        "user_username": user.username,
        "user_email": None,
        "user_avatar": get_avatar_url(user, project),
        "project_id": project.id,
        "project": project_fields,
        "commits": [
            _serialize_commit(commit, project)
            | {
                key: [path for status, path in changed_paths[commit.sha] if status in statuses]
                for key, statuses in (("added", "A"), ("modified", "MT"), ("removed", "D"))
            }
            for commit in listed_commits
        ],
        "total_commits_count": len(commits),
        "push_options": {},
        "repository": _serialize_repository(project)
        | {key: project_fields[key] for key in ("git_http_url", "git_ssh_url", "visibility_level")},
    }


def _serialize_job(job: Job) -> Json:
    times = {"created_at": job.created_at, "started_at": job.started_at, "finished_at": job.finished_at}
    return {
        "id": job.id,
        "stage": job.stage,
        "name": job.name,
        "status": job.status,
        **{key: timestamp and format_legacy_date(timestamp) for key, timestamp in times.items()},
        **dict.fromkeys(("duration", "queued_duration", "runner", "environment")),
        "failure_reason": "script_failure" if job.status == "failed" else None,
        "when": "on_success",
        "manual": job.status == "manual",
        "allow_failure": job.allow_failure,
        "user": _serialize_user(job.user, job.pipeline.project),
        "artifacts_file": {"filename": None, "size": None},
    }


def build_job_event(job: Job) -> Json:
    """Build a job event.

    For a merge request pipeline, `ref` is the merge request ref, whereas a pipeline event has the source branch.
    """
    pipeline = job.pipeline
    project = job.pipeline.project
    job_fields = _serialize_job(job)
    included_keys = (
        "id",
        "name",
        "stage",
        "status",
        "created_at",
        "started_at",
        "finished_at",
        "duration",
        "allow_failure",
        "failure_reason",
    )
    return {
        "object_kind": "build",
        "ref": pipeline.ref,
        "tag": False,
        "before_sha": ZERO_SHA,
        "sha": pipeline.sha,
        **{f"build_{key}": job_fields[key] for key in included_keys},
        "pipeline_id": pipeline.id,
        "project_id": project.id,
        "user": job_fields["user"],
        "commit": {"id": pipeline.id, "sha": pipeline.sha, "status": pipeline.status},
        "project": _serialize_project(project),
        **dict.fromkeys(("runner", "environment")),
    }


def build_pipeline_event(pipeline: Pipeline) -> Json:
    project = pipeline.project
    # Only a merge request pipeline names its MR. A branch pipeline does not, even when the branch has one.
    mr = next((mr for mr in project.merge_requests.values() if pipeline.ref in (mr.head_ref, mr.merge_ref)), None)
    included_keys = (
        "id",
        "iid",
        "title",
        "source_branch",
        "source_project_id",
        "target_branch",
        "target_project_id",
        "state",
        "merge_status",
        "url",
        "detailed_merge_status",
    )
    attributes = _serialize_issuable(mr) if mr else {}
    return {
        "object_kind": "pipeline",
        "object_attributes": {
            "id": pipeline.id,
            "iid": pipeline.iid,
            "name": None,
            "ref": mr.source_branch if mr else pipeline.ref,
            "tag": False,
            "sha": pipeline.sha,
            "before_sha": ZERO_SHA,
            "source": pipeline.source,
            "status": pipeline.status,
            "detailed_status": "passed" if pipeline.status == "success" else pipeline.status,
            "stages": list(dict.fromkeys(job.stage for job in pipeline.jobs)),
            "created_at": pipeline.created_at,
            "finished_at": pipeline.finished_at,
            "duration": None,
            "queued_duration": None,
            "variables": [],
            "url": pipeline.web_url,
        },
        "merge_request": mr and {key: attributes[key] for key in included_keys},
        "user": _serialize_user(pipeline.user, project),
        "project": _serialize_project(project),
        "commit": _serialize_commit(project.repository.commit(pipeline.sha), project),
        "builds": [_serialize_job(job) for job in pipeline.latest_jobs if not job.external],
    }
