"""Exports the simulator's state as JSON, and imports it again.

The keys follow GitLab's REST API where it has the field, and are part of the recordings. When an attribute of the
simulator is renamed, change the code here and keep the key.
"""

import itertools
from datetime import datetime

from kit_simulator.gitlab.actions import pushes
from kit_simulator.gitlab.model import Award, Issue, Job, LabelEvent, MergeRequest, Note, Pipeline

# Higher than every recorded id, since the product compares the ids of notes and label events.
FIRST_NEW_ID = 1_000_000


def export_project(project):
    """Return everything but the git objects of `project`."""
    with project.lock:
        return {
            "id": project.id,
            "path_with_namespace": project.path,
            "branches": dict(project.repository.branches),
            "protected_branches": [
                {"name": rule.name, "push_access_level": rule.push, "merge_access_level": rule.merge}
                for rule in project.protections.values()
            ],
            "labels": [
                {"name": label.name, "color": label.color, "description": label.description}
                for label in project.labels.values()
            ],
            "issues": [_export_issuable(issue) for issue in project.issues.values()],
            "merge_requests": [_export_merge_request(request) for request in project.merge_requests.values()],
            "pipelines": [_export_pipeline(pipeline) for pipeline in project.pipelines.values()],
        }


def export_repository(project):
    """Return all commits of `project` as a `git fast-import` stream."""
    for merge_request in project.merge_requests.values():
        for version in merge_request.versions:  # GitLab keeps each earlier head, also after a rebase
            project.repository.set_ref(f"refs/keep-around/{version.head}", version.head)
    return project.repository.run_git("fast-export", "--all")[1].decode()


def _format_time(time):
    return time and time.isoformat()


def _parse_time(text):
    return text and datetime.fromisoformat(text)


def _get_username(user):
    return user and user.username


def _export_awards(awardable):
    return [
        {"id": award.id, "name": award.name, "user": award.user.username, "created_at": _format_time(award.created_at)}
        for award in awardable.awards
    ]


def _export_note(note):
    return {
        "id": note.id,
        "discussion_id": note.discussion_id,
        "author": note.author.username,
        "body": note.body,
        "type": note.type,
        "system": note.system,
        "internal": note.internal,
        "position": note.position,
        "created_at": _format_time(note.created_at),
        "updated_at": _format_time(note.updated_at),
        "resolved_by": _get_username(note.resolved_by),
        "resolved_at": _format_time(note.resolved_at),
        "award_emoji": _export_awards(note),
    }


def _export_issuable(issuable):
    return {
        "id": issuable.id,
        "iid": issuable.iid,
        "title": issuable.title,
        "description": issuable.description,
        "author": issuable.author.username,
        "state": issuable.state,
        "labels": issuable.label_names,
        "created_at": _format_time(issuable.created_at),
        "updated_at": _format_time(issuable.updated_at),
        "closed_by": _get_username(issuable.closed_by),
        "closed_at": _format_time(issuable.closed_at),
        "award_emoji": _export_awards(issuable),
        "notes": [_export_note(note) for note in issuable.notes.values()],
        "resource_label_events": [
            {
                "id": event.id,
                "user": event.user.username,
                "created_at": _format_time(event.created_at),
                "label": event.label.name,
                "action": event.action,
            }
            for event in issuable.label_events
        ],
    }


def _export_merge_request(merge_request):
    return _export_issuable(merge_request) | {
        "source_branch": merge_request.source_branch,
        "target_branch": merge_request.target_branch,
        "diff_refs": {"head_sha": merge_request.sha, "start_sha": merge_request.versions[-1].start},
        "force_remove_source_branch": merge_request.remove_source_branch,
        "approved_by": {user.username: _format_time(time) for user, time in merge_request.approvals.items()},
        "reviewers": {user.username: state for user, state in merge_request.reviewers.items()},
        "merge_commit_sha": merge_request.merge_commit_sha,
        "merged_by": _get_username(merge_request.merged_by),
        "merged_at": _format_time(merge_request.merged_at),
    }


def _export_pipeline(pipeline):
    return {
        "id": pipeline.id,
        "iid": pipeline.iid,
        "ref": pipeline.ref,
        "sha": pipeline.sha,
        "source": pipeline.source,
        "status": pipeline.status,
        "user": pipeline.user.username,
        "created_at": _format_time(pipeline.created_at),
        "updated_at": _format_time(pipeline.updated_at),
        "jobs": [
            {
                "id": job.id,
                "name": job.name,
                "stage": job.stage,
                "status": job.status,
                "user": job.user.username,
                "trace": job.trace,
                "external": job.external,
                "retried": job.retried,
                "description": job.description,
                "target_url": job.target_url,
                "created_at": _format_time(job.created_at),
                "started_at": _format_time(job.started_at),
                "finished_at": _format_time(job.finished_at),
            }
            for job in pipeline.jobs
        ],
    }


def import_project(project, state, repository_stream):
    """Fill the empty `project` from the results of `export_project` and `export_repository`. No webhook is sent."""
    instance, repository = project.instance, project.repository
    repository.run_git("fast-import", "--quiet", stdin=repository_stream.encode())
    repository.reload_refs()
    for rule in state["protected_branches"]:
        protection = instance.protect_branch(project, rule["name"])
        protection.push, protection.merge = rule["push_access_level"], rule["merge_access_level"]
    for label in state["labels"]:
        instance.add_label(project, label["name"], label["color"], label["description"])
    for issue in state["issues"]:
        project.issues[issue["iid"]] = _import_issuable(Issue, project, issue)
    for merge_request in state["merge_requests"]:
        project.merge_requests[merge_request["iid"]] = _import_merge_request(project, merge_request)
    for pipeline in state["pipelines"]:
        project.pipelines[pipeline["id"]] = _import_pipeline(project, pipeline)
    for kind, key in (("issue", "issues"), ("merge_request", "merge_requests"), ("pipeline", "pipelines")):
        instance._id_sequences[kind, project] = itertools.count(len(state[key]) + 1)
    for kind in ("issue", "merge_request", "pipeline", "job", "note", "label_event", "award"):
        instance._id_sequences[kind, None] = itertools.count(FIRST_NEW_ID)


def _get_user(project, username):
    return username and project.instance.find_user(username)


def _import_awards(project, state):
    return [
        Award(award["id"], award["name"], _get_user(project, award["user"]), _parse_time(award["created_at"]))
        for award in state["award_emoji"]
    ]


def _import_note(issuable, state):
    project = issuable.project
    return Note(
        id=state["id"],
        item=issuable,
        discussion_id=state["discussion_id"],
        author=_get_user(project, state["author"]),
        body=state["body"],
        type=state["type"],
        system=state["system"],
        internal=state["internal"],
        position=state["position"],
        created_at=_parse_time(state["created_at"]),
        updated_at=_parse_time(state["updated_at"]),
        resolved_by=_get_user(project, state["resolved_by"]),
        resolved_at=_parse_time(state["resolved_at"]),
        awards=_import_awards(project, state),
    )


def _import_issuable(issuable_type, project, state, **attributes):
    issuable = issuable_type(
        id=state["id"],
        iid=state["iid"],
        project=project,
        title=state["title"],
        description=state["description"],
        author=_get_user(project, state["author"]),
        state=state["state"],
        labels=[project.labels[name] for name in state["labels"]],
        created_at=_parse_time(state["created_at"]),
        updated_at=_parse_time(state["updated_at"]),
        closed_by=_get_user(project, state["closed_by"]),
        closed_at=_parse_time(state["closed_at"]),
        awards=_import_awards(project, state),
        label_events=[
            LabelEvent(
                id=event["id"],
                user=_get_user(project, event["user"]),
                created_at=_parse_time(event["created_at"]),
                label=project.labels[event["label"]],
                action=event["action"],
            )
            for event in state["resource_label_events"]
        ],
        **attributes,
    )
    for note_state in state["notes"]:
        note = issuable.notes[note_state["id"]] = _import_note(issuable, note_state)
        issuable.discussions.setdefault(note.discussion_id, []).append(note)
    return issuable


def _import_merge_request(project, state):
    merge_request = _import_issuable(
        MergeRequest,
        project,
        state,
        source_project=project,
        source_branch=state["source_branch"],
        target_branch=state["target_branch"],
        prepared_at=_parse_time(state["created_at"]),
        remove_source_branch=state["force_remove_source_branch"],
        approvals={_get_user(project, name): _parse_time(time) for name, time in state["approved_by"].items()},
        reviewers={_get_user(project, name): review for name, review in state["reviewers"].items()},
        merge_commit_sha=state["merge_commit_sha"],
        merged_by=_get_user(project, state["merged_by"]),
        merged_at=_parse_time(state["merged_at"]),
    )
    # The simulator computes the diff from the two branch heads, so they are set to those of the recorded diff.
    version, repository = state["diff_refs"], project.repository
    branches = repository.branches
    repository.branches = {state["source_branch"]: version["head_sha"], state["target_branch"]: version["start_sha"]}
    pushes.build_version(merge_request)
    repository.branches = branches
    return merge_request


def _import_pipeline(project, state):
    pipeline = Pipeline(
        id=state["id"],
        iid=state["iid"],
        project=project,
        ref=state["ref"],
        sha=state["sha"],
        source=state["source"],
        status=state["status"],
        user=_get_user(project, state["user"]),
        created_at=_parse_time(state["created_at"]),
        updated_at=_parse_time(state["updated_at"]),
    )
    pipeline.jobs = [
        Job(
            id=job["id"],
            pipeline=pipeline,
            name=job["name"],
            stage=job["stage"],
            status=job["status"],
            user=_get_user(project, job["user"]),
            trace=job["trace"],
            external=job["external"],
            retried=job["retried"],
            description=job["description"],
            target_url=job["target_url"],
            created_at=_parse_time(job["created_at"]),
            started_at=_parse_time(job["started_at"]),
            finished_at=_parse_time(job["finished_at"]),
        )
        for job in state["jobs"]
    ]
    return pipeline
