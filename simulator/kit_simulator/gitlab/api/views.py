"""Serializes records as REST API responses. No function here runs git."""

from kit_simulator.gitlab import mergeability, payloads
from kit_simulator.gitlab.actions import merging
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.model import Group, Instance, Issuable, Issue, Label, MergeRequest, Note, Pipeline, Project
from kit_simulator.gitlab.repository import ZERO_SHA, Commit, FileDiff
from kit_simulator.gitlab.users import User

MAX_PATCH_LENGTH = 200 * 1024


def serialize_user(instance: Instance, user: User) -> Json:
    return {
        "id": user.id,
        "username": user.username,
        "public_email": None,
        "name": user.name,
        "state": "blocked" if user.blocked else "active",
        "locked": False,
        "avatar_url": f"{instance.url}/-/avatars/{user.id}.svg",
        "web_url": f"{instance.url}/{user.username}",
    }


def serialize_optional_user(instance: Instance, user: User | None) -> Json | None:
    return serialize_user(instance, user) if user else None


def serialize_namespace(group: Group) -> Json:
    return {
        "id": group.id,
        "name": group.name,
        "path": group.slug,
        "kind": "user" if group.personal else "group",
        "full_path": group.path,
        "parent_id": group.parent and group.parent.id,
        "avatar_url": None,
        "web_url": group.web_url,
    }


def serialize_project(project: Project, viewer: User | None) -> Json:
    def serialize_access(level: int) -> Json | None:
        return {"access_level": level, "notification_level": 3} if level else None

    inherited_level = max(group.members.get(viewer, 0) for group in project.hierarchy[:-1]) if viewer else 0
    return {
        "id": project.id,
        "name": project.name,
        "name_with_namespace": " / ".join(level.name for level in project.hierarchy),
        "path": project.slug,
        "path_with_namespace": project.path,
        **dict.fromkeys(("created_at", "updated_at", "last_activity_at"), project.created_at),
        "default_branch": project.default_branch,
        "topics": [],
        "tag_list": [],
        "ssh_url_to_repo": payloads.get_ssh_url(project),
        "http_url_to_repo": project.http_url,
        "web_url": project.web_url,
        "avatar_url": None,
        "forks_count": len(project.forks),
        "star_count": 0,
        "namespace": project.parent and serialize_namespace(project.parent),
        "empty_repo": not project.repository.branches,
        "archived": project.archived,
        "visibility": project.visibility,
        "lfs_enabled": False,
        **{f"{feature}_access_level": "enabled" for feature in ("repository", "issues", "merge_requests", "builds")},
        **project.options,
        **({"forked_from_project": serialize_project(project.forked_from, viewer)} if project.forked_from else {}),
        "permissions": {
            "project_access": serialize_access(project.members.get(viewer, 0) if viewer else 0),
            "group_access": serialize_access(inherited_level),
        },
    }


def serialize_label(label: Label) -> Json:
    return {
        "id": label.id,
        "name": label.name,
        "description": label.description,
        "description_html": "",
        "text_color": "#FFFFFF",
        "color": label.color,
    }


def serialize_commit(project: Project, commit: Commit) -> Json:
    return {
        "id": commit.sha,
        "short_id": commit.sha[:8],
        "created_at": commit.committer.time,
        "parent_ids": commit.parents,
        "title": commit.title,
        "message": commit.message,
        "author_name": commit.author.name,
        "author_email": commit.author.email,
        "authored_date": commit.author.time,
        "committer_name": commit.committer.name,
        "committer_email": commit.committer.email,
        "committed_date": commit.committer.time,
        "trailers": {},
        "extended_trailers": {},
        "web_url": f"{project.web_url}/-/commit/{commit.sha}",
    }


def format_unified_diff(diff: FileDiff) -> str:
    if not diff.patch.startswith("@@"):
        return diff.patch
    old_path = "/dev/null" if diff.status == "A" else f"a/{diff.old_path}"
    new_path = "/dev/null" if diff.status == "D" else f"b/{diff.new_path}"
    return f"--- {old_path}\n+++ {new_path}\n{diff.patch}"


def serialize_diff(diff: FileDiff, unidiff: bool | None = False) -> Json:
    is_too_large = len(diff.patch) > MAX_PATCH_LENGTH
    return {
        "diff": "" if is_too_large else format_unified_diff(diff) if unidiff else diff.patch,
        "collapsed": False,
        "too_large": is_too_large,
        "new_path": diff.new_path,
        "old_path": diff.old_path,
        "a_mode": diff.old_mode,
        "b_mode": diff.new_mode,
        "new_file": diff.status == "A",
        "renamed_file": diff.status == "R",
        "deleted_file": diff.status == "D",
        "generated_file": False,
    }


def serialize_pipeline(pipeline: Pipeline) -> Json:
    return {
        "id": pipeline.id,
        "iid": pipeline.iid,
        "project_id": pipeline.project.id,
        "sha": pipeline.sha,
        "ref": pipeline.ref,
        "status": pipeline.status,
        "source": pipeline.source,
        "created_at": pipeline.created_at,
        "updated_at": pipeline.updated_at,
        "web_url": pipeline.web_url,
    }


def serialize_pipeline_details(pipeline: Pipeline) -> Json:
    status_text = "passed" if pipeline.status == "success" else pipeline.status
    return serialize_pipeline(pipeline) | {
        "before_sha": ZERO_SHA,
        "tag": False,
        "user": serialize_user(pipeline.project.instance, pipeline.user),
        "started_at": pipeline.created_at,
        "finished_at": pipeline.finished_at,
        "yaml_errors": pipeline.yaml_errors,
        **dict.fromkeys(("committed_at", "duration", "queued_duration", "coverage")),
        "detailed_status": {
            "icon": f"status_{pipeline.status}",
            "text": status_text,
            "label": status_text,
            "group": pipeline.status,
        },
    }


def serialize_note(note: Note) -> Json:
    instance = note.item.instance
    resolution = {
        "resolved": bool(note.resolved_at),
        "resolved_by": serialize_optional_user(instance, note.resolved_by),
        "resolved_at": note.resolved_at,
    }
    return {
        "id": note.id,
        "type": note.type,
        "body": note.body,
        "author": serialize_user(instance, note.author),
        "created_at": note.created_at,
        "updated_at": note.updated_at,
        "system": note.system,
        "noteable_id": note.item.id,
        "noteable_type": note.item.TYPE,
        "project_id": note.item.project.id,
        **({"commit_id": None, "position": note.position} if note.position else {}),
        "resolvable": note.resolvable,
        **(resolution if note.resolvable else {}),
        "confidential": note.internal,
        "internal": note.internal,
        "imported": False,
        "imported_from": "none",
        "noteable_iid": note.item.iid,
        "commands_changes": {},
    }


def serialize_issuable(issuable: Issuable, includes_label_details: bool | None = False) -> Json:
    """Serialize `issuable` as an element of a list response."""
    instance = issuable.instance
    award_names = [award.name for award in issuable.awards]
    assignees = [serialize_user(instance, user) for user in issuable.assignees]
    common_fields = {
        "id": issuable.id,
        "iid": issuable.iid,
        "project_id": issuable.project.id,
        "title": issuable.title,
        "description": issuable.description,
        "state": issuable.state,
        "created_at": issuable.created_at,
        "updated_at": issuable.updated_at,
        "closed_at": issuable.closed_at,
        "closed_by": serialize_optional_user(instance, issuable.closed_by),
        "labels": [serialize_label(attached_label) for attached_label in issuable.labels]
        if includes_label_details
        else issuable.label_names,
        "milestone": None,
        "author": serialize_user(instance, issuable.author),
        "assignees": assignees,
        "assignee": next(iter(assignees), None),
        "user_notes_count": sum(not note.system for note in list(issuable.notes.values())),
        "upvotes": award_names.count("thumbsup"),
        "downvotes": award_names.count("thumbsdown"),
        "discussion_locked": issuable.discussion_locked,
        "web_url": issuable.web_url,
        "references": {
            "short": issuable.reference,
            "relative": issuable.reference,
            "full": issuable.project.path + issuable.reference,
        },
        "time_stats": {
            "time_estimate": 0,
            "total_time_spent": 0,
            "human_time_estimate": None,
            "human_total_time_spent": None,
        },
        "task_completion_status": {"count": 0, "completed_count": 0},
        "imported": False,
        "imported_from": "none",
    }
    if isinstance(issuable, MergeRequest):
        return common_fields | _serialize_merge_request_fields(issuable)
    assert isinstance(issuable, Issue)
    return common_fields | {
        "type": "ISSUE",
        "issue_type": "issue",
        "confidential": issuable.confidential,
        "due_date": None,
        "moved_to_id": None,
    }


def _serialize_merge_request_fields(mr: MergeRequest) -> Json:
    instance = mr.instance
    status = mergeability.get_merge_status(mr)
    return {
        "merged_by": serialize_optional_user(instance, mr.merged_by),
        "merge_user": serialize_optional_user(instance, mr.merged_by or mr.project.auto_merges.get(mr)),
        "merged_at": mr.merged_at,
        "target_branch": mr.target_branch,
        "source_branch": mr.source_branch,
        "reviewers": [serialize_user(instance, user) for user in mr.reviewers],
        "source_project_id": mr.source_project.id,
        "target_project_id": mr.project.id,
        "draft": mr.draft,
        "work_in_progress": mr.draft,
        "merge_when_pipeline_succeeds": mr in mr.project.auto_merges,
        "merge_status": "checking" if status == "preparing" else status,
        "detailed_merge_status": mergeability.get_detailed_status(mr),
        "merge_after": None,
        "sha": mr.sha,
        "merge_commit_sha": mr.merge_commit_sha,
        "squash_commit_sha": mr.squash_commit_sha,
        "should_remove_source_branch": mr.should_remove_source_branch,
        "force_remove_source_branch": mr.remove_source_branch,
        "prepared_at": mr.prepared_at,
        "reference": mr.reference,
        "squash": mr.squash,
        "squash_on_merge": merging.should_squash(mr),
        # GitLab derives this from `merge_status`, so an MR with no commits has it too.
        "has_conflicts": status == "cannot_be_merged",
        "blocking_discussions_resolved": payloads.has_resolved_blocking_discussions(mr),
    }


def serialize_issuable_details(issuable: Issuable, viewer: User | None) -> Json:
    """Serialize `issuable` with the additional fields of a single-record response."""
    body = serialize_issuable(issuable) | {"subscribed": False}
    if not isinstance(issuable, MergeRequest):
        return body
    latest_version = issuable.versions[-1] if issuable.versions else None
    head_pipeline = issuable.head_pipeline
    max_file_count = issuable.instance.settings.diff_max_files
    return body | {
        "changes_count": None
        if not issuable.diffs
        else f"{max_file_count}+"
        if len(issuable.diffs) > max_file_count
        else str(len(issuable.diffs)),
        "pipeline": serialize_pipeline(head_pipeline) if head_pipeline and head_pipeline.sha == issuable.sha else None,
        "head_pipeline": head_pipeline and serialize_pipeline_details(head_pipeline),
        "diff_refs": latest_version
        and {"base_sha": latest_version.base, "head_sha": latest_version.head, "start_sha": latest_version.start},
        "merge_error": issuable.merge_error,
        "first_contribution": False,
        "user": {"can_merge": merging.can_merge(issuable, viewer)},
    }
