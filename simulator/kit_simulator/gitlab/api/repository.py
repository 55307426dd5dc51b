"""Endpoints for branches, commits, files and comparisons."""

import base64
import hashlib
import re
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.responses import Response

from kit_simulator.gitlab import payloads
from kit_simulator.gitlab.actions import commits, pushes
from kit_simulator.gitlab.actions.commits import FileAction
from kit_simulator.gitlab.api import views
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error, build_not_found_error, build_parameter_error
from kit_simulator.gitlab.model import CommitComment
from kit_simulator.gitlab.parameters import Parameters
from kit_simulator.gitlab.repository import (
    EMPTY_TREE_SHA,
    ZERO_SHA,
    Commit,
    FileDiff,
    Signature,
    TreeEntry,
    is_valid_file_path,
)
from kit_simulator.gitlab.routing import RequestContext, build_json_response, register_api_route, require_found
from kit_simulator.gitlab.users import DEVELOPER, MAINTAINER

# Registers a GET route that reads only from git, and therefore needs no lock.
register_git_read_route = partial(register_api_route, "GET", reads_code=True, holds_lock=False)


def _resolve_revision(context: RequestContext, revision: str | None, resource_name: str = "Commit") -> str:
    return require_found(context.project.repository.resolve_ref(revision or "HEAD"), resource_name)


def get_path_commit(context: RequestContext) -> Commit:
    return context.project.repository.commit(_resolve_revision(context, context.path_parameters["sha"]))


def _serialize_branch(context: RequestContext, name: str) -> Json:
    project = context.project
    rules = project.list_protections(name)
    sha = require_found(project.repository.branches.get(name), "Branch")
    default_sha = project.repository.branches[project.default_branch]
    return {
        "name": name,
        "commit": views.serialize_commit(project, project.repository.commit(sha)),
        "merged": sha != default_sha and project.repository.find_merge_base(sha, default_sha) == sha,
        "protected": bool(rules),
        "developers_can_push": any(rule.push == DEVELOPER for rule in rules),
        "developers_can_merge": any(rule.merge == DEVELOPER for rule in rules),
        "can_push": project.can_push(context.viewer, name),
        "default": name == project.default_branch,
        "web_url": f"{project.web_url}/-/tree/{quote(name)}",
    }


@register_api_route("GET", "PROJECT/repository/branches", reads_code=True)
def list_branches(context: RequestContext) -> Any:
    # The search term is literal, except for a leading `^` and a trailing `$`.
    search = re.sub(r"^\\\^", "^", re.sub(r"\\\$$", "$", re.escape(context.get_string("search") or "")))
    names = [name for name in sorted(context.project.repository.branches) if re.search(search, name, re.IGNORECASE)]
    return context.paginate(names, partial(_serialize_branch, context))


@register_api_route("GET", "PROJECT/repository/branches/:branch", reads_code=True)
def get_branch(context: RequestContext) -> Json:
    return _serialize_branch(context, context.path_parameters["branch"])


@register_api_route("POST", "PROJECT/repository/branches", min_access_level=DEVELOPER)
def create_branch(context: RequestContext) -> Json:
    project = context.project
    name = context.require_string("branch")
    ref = context.require_string("ref")
    commits.validate_new_branch(project, name)
    if (sha := project.repository.resolve_ref(ref)) is None:
        raise Refusal(400, f"Failed to create branch '{name}': invalid reference name '{ref}'")
    if reason := pushes.get_rejection_reason(project, context.user, name, ZERO_SHA, sha):
        raise Refusal(400, reason)
    pushes.update_branch(project, context.user, name, sha)
    return _serialize_branch(context, name)


@register_api_route("DELETE", "PROJECT/repository/branches/:branch", min_access_level=DEVELOPER)
def delete_branch(context: RequestContext) -> None:
    project = context.project
    name = context.path_parameters["branch"]
    require_found(project.repository.branches.get(name), "Branch")
    if name == project.default_branch:
        raise Refusal(400, "The default branch of a project cannot be deleted.")
    if project.list_protections(name) and project.get_access_level(context.user) < MAINTAINER:
        raise build_forbidden_error()
    pushes.update_branch(project, context.user, name, ZERO_SHA)


@register_git_read_route("PROJECT/repository/tags")
def list_tags(context: RequestContext) -> Any:
    repository = context.project.repository

    def serialize_tag(name: str) -> Json:
        commit = views.serialize_commit(
            context.project, repository.commit(_resolve_revision(context, f"refs/tags/{name}"))
        )
        return {"name": name, "message": "", "target": repository.tags[name], "commit": commit, "protected": False}

    return context.paginate(sorted(repository.tags), serialize_tag)


@register_git_read_route("PROJECT/repository/tree")
def list_tree(context: RequestContext) -> Any:
    sha = _resolve_revision(context, context.get_string("ref"), "Tree")
    path = (context.get_string("path") or "").strip("/")
    if path and not is_valid_file_path(path):
        raise build_not_found_error("Tree")
    entries = context.project.repository.list_entries(
        sha, *([f"{path}/"] if path else []), recursive=bool(context.get_boolean("recursive"))
    )
    entries = [entry for entry in entries if not path or entry.path.startswith(f"{path}/")]
    if path and not entries:
        raise build_not_found_error("invalid revision or path")

    def serialize_entry(entry: TreeEntry) -> Json:
        name = entry.path.rpartition("/")[2]
        return {"id": entry.sha, "name": name, "type": entry.type, "path": entry.path, "mode": entry.mode}

    return context.paginate(sorted(entries, key=lambda entry: entry.type != "tree"), serialize_entry)


@register_git_read_route("PROJECT/repository/files/:path(?P<raw>/raw)?")
def get_file(context: RequestContext) -> Response:
    repository = context.project.repository
    path = context.path_parameters["path"]
    ref = context.get_string("ref") or "HEAD" if "raw" in context.path_parameters else context.require_string("ref")
    sha = _resolve_revision(context, ref)
    entry = repository.get_entry(sha, path)
    if entry is None or entry.type != "blob":
        raise build_not_found_error("File")
    content = repository.read_blob(entry.sha)
    metadata = {
        "file_name": path.rpartition("/")[2],
        "file_path": path,
        "size": len(content),
        "encoding": "base64",
        "content_sha256": hashlib.sha256(content).hexdigest(),
        "ref": ref,
        "blob_id": entry.sha,
        "commit_id": sha,
        "last_commit_id": repository.list_commits("-1", sha, "--", path)[0].sha,
        "execute_filemode": entry.mode == "100755",
    }
    headers = {
        f"X-Gitlab-{name.replace('_', '-')}": str(value).lower() if isinstance(value, bool) else quote(str(value))
        for name, value in metadata.items()
    }
    if "raw" in context.path_parameters:
        return Response(
            content, headers=headers, media_type="application/octet-stream" if b"\0" in content else "text/plain"
        )
    return build_json_response(metadata | {"content": base64.b64encode(content).decode()}, headers=headers)


@register_git_read_route("PROJECT/repository/blobs/(?P<sha>[0-9a-f]{40})(?P<raw>/raw)?")
def get_blob(context: RequestContext) -> Any:
    repository = context.project.repository
    sha = context.path_parameters["sha"]
    if b" blob " not in repository.run_git("cat-file", "--batch-check", stdin=sha.encode())[1]:
        raise build_not_found_error("Blob")
    content = repository.read_blob(sha)
    if "raw" in context.path_parameters:
        return Response(content, media_type="text/plain")
    return {"size": len(content), "encoding": "base64", "content": base64.b64encode(content).decode(), "sha": sha}


@register_git_read_route(r"PROJECT/repository/archive(?:\.(?P<format>tar\.gz|tar|zip))?")
def download_archive(context: RequestContext) -> Response:
    repository = context.project.repository
    sha = _resolve_revision(context, context.get_string("sha"))
    path = (context.get_string("path") or "").strip("/")
    paths = [require_found(repository.get_entry(sha, path), "File").path] if path else []
    options = f"--format={context.path_parameters.get('format', 'tar.gz')}", f"--prefix={context.project.slug}-{sha}/"
    return Response(
        repository.run_git("archive", *options, sha, "--", *paths)[1], media_type="application/octet-stream"
    )


def _parse_file_action(parameters: Parameters, action: str, path: str) -> FileAction:
    text = parameters.get_string("content")
    content = None
    if text is None and action == "update":
        raise build_parameter_error("content is missing")
    if text is not None:
        is_base64 = parameters.get_choice("encoding", ("text", "base64"), "text") == "base64"
        try:
            content = base64.b64decode(text) if is_base64 else text.encode()
        except ValueError:
            raise build_parameter_error("content is invalid") from None
    return FileAction(
        action,
        path,
        content,
        parameters.get_string("previous_path"),
        parameters.get_boolean("execute_filemode"),
        parameters.get_string("last_commit_id"),
    )


def _commit_actions(context: RequestContext, actions: list[FileAction]) -> str:
    user = context.user
    message = context.require_string("commit_message")
    if not message.strip():
        raise build_parameter_error("commit_message is empty")
    author = Signature(
        context.get_string("author_name") or user.name,
        context.get_string("author_email") or user.email,
        context.instance.get_time(),
    )
    start = context.get_string("start_sha") or context.get_string("start_branch")
    force = bool(context.get_boolean("force"))
    return commits.create_commit(
        context.project,
        user,
        context.require_string("branch"),
        message,
        actions,
        start=start,
        force=force,
        author=author,
    )


@register_api_route("POST PUT DELETE", "PROJECT/repository/files/:path")
def write_file(context: RequestContext) -> Json | None:
    action = {"POST": "create", "PUT": "update", "DELETE": "delete"}[context.request.method]
    _commit_actions(context, [_parse_file_action(context, action, context.path_parameters["path"])])
    return (
        None
        if action == "delete"
        else {"file_path": context.path_parameters["path"], "branch": context.get_string("branch")}
    )


def _diff_against_parent(context: RequestContext, commit: Commit) -> list[FileDiff]:
    return context.project.repository.diff_commits(commit.parents[0] if commit.parents else EMPTY_TREE_SHA, commit.sha)


def _serialize_commit_details(context: RequestContext, commit: Commit) -> Json:
    line_prefixes = [line[:1] for diff in _diff_against_parent(context, commit) for line in diff.patch.split("\n")]
    added_count = line_prefixes.count("+")
    deleted_count = line_prefixes.count("-")
    pipeline = next(
        (candidate for candidate in reversed(list(context.project.pipelines.values())) if candidate.sha == commit.sha),
        None,
    )
    return views.serialize_commit(context.project, commit) | {
        "stats": {"additions": added_count, "deletions": deleted_count, "total": added_count + deleted_count},
        "status": pipeline and pipeline.status,
        "project_id": context.project.id,
        "last_pipeline": pipeline and views.serialize_pipeline(pipeline),
    }


@register_api_route("POST", "PROJECT/repository/commits")
def create_commit(context: RequestContext) -> Json:
    kinds = ("create", "update", "move", "delete", "chmod")
    actions = [
        _parse_file_action(row, row.get_choice("action", kinds), row.require_string("file_path"))
        for row in context.require_objects("actions")
    ]
    return _serialize_commit_details(context, context.project.repository.commit(_commit_actions(context, actions)))


@register_git_read_route("PROJECT/repository/commits")
def list_commits(context: RequestContext) -> Any:
    repository = context.project.repository
    path = (context.get_string("path") or "").strip("/")
    range_shas = [repository.resolve_ref(name) for name in (context.get_string("ref_name") or "HEAD").split("..", 1)]
    arguments = ["--branches"] if context.get_boolean("all") else ["..".join(filter(None, range_shas))]
    arguments += [
        f"--{name}={timestamp.isoformat()}" for name in ("since", "until") if (timestamp := context.get_datetime(name))
    ]
    arguments += ["--first-parent"] if context.get_boolean("first_parent") else []
    is_valid = all(range_shas) and (not path or is_valid_file_path(path))
    rows = repository.list_commits(*arguments, "--", *([path] if path else [])) if is_valid else []
    return context.paginate(rows, partial(views.serialize_commit, context.project), includes_total=False)


@register_git_read_route("PROJECT/repository/commits/:sha")
def get_commit(context: RequestContext) -> Json:
    return _serialize_commit_details(context, get_path_commit(context))


@register_git_read_route("PROJECT/repository/commits/:sha/diff")
def get_commit_diff(context: RequestContext) -> Any:
    return context.paginate(
        _diff_against_parent(context, get_path_commit(context)),
        partial(views.serialize_diff, unidiff=context.get_boolean("unidiff")),
    )


def _serialize_comment(context: RequestContext, comment: CommitComment) -> Json:
    body = {
        "note": comment.body,
        "author": views.serialize_user(context.instance, comment.author),
        "created_at": comment.created_at,
    }
    return body | dict.fromkeys(("path", "line", "line_type"))


@register_api_route("GET", "PROJECT/repository/commits/:sha/comments", reads_code=True)
def list_commit_comments(context: RequestContext) -> Any:
    sha = get_path_commit(context).sha
    return context.paginate(
        [comment for comment in context.project.commit_comments if comment.sha == sha],
        partial(_serialize_comment, context),
    )


@register_api_route("POST", "PROJECT/repository/commits/:sha/comments", reads_code=True)
def create_commit_comment(context: RequestContext) -> Json:
    project = context.project
    sha = get_path_commit(context).sha
    body = context.require_string("note")
    if not body.strip():
        raise Refusal(400, {"note": ["can't be blank"]})
    comment = CommitComment(context.instance.allocate_id("note"), sha, context.user, body, context.instance.get_time())
    project.commit_comments.append(comment)
    context.instance.webhooks.dispatch_event(
        project, "note_events", partial(payloads.build_commit_comment_event, project, comment)
    )
    return _serialize_comment(context, comment)


@register_git_read_route("PROJECT/repository/commits/:sha/refs")
def list_commit_refs(context: RequestContext) -> Any:
    _, output = context.project.repository.run_git(
        "for-each-ref", "--format=%(refname)", "--contains", get_path_commit(context).sha
    )
    kinds = {"heads": "branch", "tags": "tag"}
    requested_type = context.get_choice("type", ("branch", "tag"), "all")
    refs = [
        {"type": kinds[kind], "name": name} for kind, name in re.findall(r"refs/(heads|tags)/(.+)", output.decode())
    ]
    return context.paginate([ref for ref in refs if requested_type in ("all", ref["type"])], dict)


@register_api_route("GET", "PROJECT/repository/commits/:sha/merge_requests", reads_code=True)
def list_commit_merge_requests(context: RequestContext) -> Any:
    sha = get_path_commit(context).sha
    state = context.get_string("state")
    rows = [
        mr
        for mr in context.project.merge_requests.values()
        if sha in (mr.merge_commit_sha, mr.squash_commit_sha, *(commit.sha for commit in mr.commits))
        and state in (None, mr.state)
    ]
    return context.paginate(rows, views.serialize_issuable)


@register_git_read_route("PROJECT/repository/compare")
def compare_refs(context: RequestContext) -> Json:
    project = context.project
    repository = context.project.repository
    from_sha = _resolve_revision(context, context.require_string("from"), "Ref")
    to_sha = _resolve_revision(context, context.require_string("to"), "Ref")
    base = from_sha if context.get_boolean("straight") else repository.find_merge_base(from_sha, to_sha) or from_sha
    listed_commits = [
        views.serialize_commit(project, commit)
        for commit in reversed(repository.list_commits(to_sha, f"^{from_sha}", "--"))
    ]
    diffs = repository.diff_commits(base, to_sha)
    limit = context.instance.settings.diff_max_files
    return {
        "commit": listed_commits[-1] if listed_commits else None,
        "commits": listed_commits,
        "diffs": [views.serialize_diff(diff, context.get_boolean("unidiff")) for diff in diffs[:limit]],
        "compare_timeout": len(diffs) > limit,
        "compare_same_ref": from_sha == to_sha,
        "web_url": f"{project.web_url}/-/compare/{from_sha}...{to_sha}",
    }


@register_git_read_route("PROJECT/repository/merge_base")
def get_merge_base(context: RequestContext) -> Json:
    repository = context.project.repository
    refs = context.get_strings("refs") or []
    if len(refs) < 2:
        raise Refusal(400, "Provide at least 2 refs")
    shas = {ref: repository.resolve_ref(ref) for ref in refs}
    if unknown_refs := [ref for ref, sha in shas.items() if not sha]:
        raise Refusal(400, f"Could not find ref: {', '.join(unknown_refs)}")
    base = require_found(repository.find_merge_base(*(str(shas[ref]) for ref in refs)), "Merge Base")
    return views.serialize_commit(context.project, repository.commit(base))
