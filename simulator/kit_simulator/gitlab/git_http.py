"""Serves git's smart HTTP protocol through `git http-backend`, and enforces GitLab's push rules."""

import gzip
import re
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from starlette.responses import PlainTextResponse, Response

from kit_simulator.gitlab import payloads
from kit_simulator.gitlab.actions import issuables, merging, pushes
from kit_simulator.gitlab.actions.edits import Edit
from kit_simulator.gitlab.errors import Refusal
from kit_simulator.gitlab.model import MergeRequest, Project
from kit_simulator.gitlab.repository import ZERO_SHA
from kit_simulator.gitlab.routing import RequestContext, register_route
from kit_simulator.gitlab.users import DEVELOPER, User

type RefUpdate = tuple[str, str, str]  # the ref or branch name, the old SHA and the new SHA

# A force push can be detected only after git has received the objects, so this check is a pre-receive hook.
PRE_RECEIVE_SCRIPT = """\
#!/bin/sh
while read -r old new ref; do
    case " $PROTECTED_REFS " in *" $ref "*)
        git merge-base --is-ancestor "$old" "$new" || REFUSAL=${REFUSAL:-$NO_FORCE};;
    esac
done
[ -z "$REFUSAL" ] || { printf 'GitLab: %s\\n' "$REFUSAL" >&2; exit 1; }
"""


def install_pre_receive_hook(directory: Path) -> None:
    (directory / "pre-receive").write_text(PRE_RECEIVE_SCRIPT)
    (directory / "pre-receive").chmod(0o755)


@register_route("GET", r"/(?P<path>.+?)(?:\.git)?/(?P<service>info/refs)")
@register_route("POST", r"/(?P<path>.+?)(?:\.git)?/(?P<service>git-upload-pack|git-receive-pack)")
def serve_git_request(context: RequestContext) -> Response:
    project = context.instance.paths.get(context.path_parameters["path"].lower())
    token = context.token
    is_push = "git-receive-pack" in (context.path_parameters["service"], context.get_string("service"))
    accepted_scopes = {"api", "write_repository"} | (set() if is_push else {"read_repository", "read_api"})
    is_token_valid = token and token.is_active(context.instance.get_time()) and accepted_scopes & set(token.scopes)
    if not is_token_valid and (token or is_push or not project or project.visibility != "public"):
        message = "HTTP Basic: Access denied. The token is incorrect, expired, or improperly scoped.\n"
        return PlainTextResponse(message, 401, {"WWW-Authenticate": 'Basic realm="GitLab"'})
    if not isinstance(project, Project) or not project.is_visible_to(context.viewer):
        message = "The project you were looking for could not be found or you don't have permission to view it.\n"
        return PlainTextResponse(message, 404)
    if not project.can_read_code(context.viewer):
        return PlainTextResponse("You are not allowed to download code from this project.\n", 403)
    if is_push and project.archived:
        return PlainTextResponse("You can't push code to an archived project.\n", 403)
    if is_push and project.get_access_level(context.user) < DEVELOPER:
        return PlainTextResponse("You are not allowed to push code to this project.\n", 403)
    try:
        body = (
            gzip.decompress(context.body) if context.request.headers.get("content-encoding") == "gzip" else context.body
        )
        updates, options = _parse_push_request(body) if is_push else ([], [])
    except ValueError, OSError, EOFError, zlib.error:
        return PlainTextResponse("The request is not in git's protocol.\n", 400)
    if not updates:
        return _run_http_backend(context, project, body, {})
    with project.lock:
        return _receive_push(context, project, body, updates, options)


def _run_http_backend(context: RequestContext, project: Project, body: bytes, environment: dict[str, str]) -> Response:
    """Run `git http-backend` as a CGI program. The pre-receive hook runs only if `environment` configures it."""
    request = context.request
    environment = environment | {
        "GIT_PROJECT_ROOT": str(context.instance.directory),
        "GIT_HTTP_EXPORT_ALL": "1",
        "GIT_PROTOCOL": request.headers.get("git-protocol", ""),
        "PATH_INFO": f"/{project.repository.path.name}/{context.path_parameters['service']}",
        "QUERY_STRING": request.url.query,
        "REQUEST_METHOD": request.method,
        "CONTENT_TYPE": request.headers.get("content-type", ""),
        "CONTENT_LENGTH": str(len(body)),
        "REMOTE_USER": context.viewer.username if context.viewer else "",
    }
    hook_arguments = ["-c", f"core.hooksPath={context.instance.directory}"] if "NO_FORCE" in environment else []
    _, output = project.repository.run_git(*hook_arguments, "http-backend", stdin=body, env=environment)
    header_block, _, content = output.partition(b"\r\n\r\n")
    headers = dict(line.split(": ", 1) for line in header_block.decode().splitlines())
    return Response(content, int(headers.pop("Status", "200")[:3]), headers)


def _parse_push_request(body: bytes) -> tuple[list[RefUpdate], list[str]]:
    """Return the ref updates and the push options in the pkt-lines that precede the packfile in `body`."""
    offset = 0

    def read_section() -> list[str]:
        nonlocal offset
        lines = []
        while (length := int(body[offset : offset + 4] or b"0", 16)) > 4:
            lines.append(body[offset + 4 : offset + length].decode().removesuffix("\n"))
            offset += length
        offset += 4
        return lines

    lines = read_section()
    updates = [match for line in lines if (match := re.match(r"([0-9a-f]{40}) ([0-9a-f]{40}) ([^\0]+)", line))]
    options = read_section() if any("push-options" in line.partition("\0")[2].split() for line in lines) else []
    return [(match[3], match[1], match[2]) for match in updates], options


def _receive_push(
    context: RequestContext, project: Project, body: bytes, updates: list[RefUpdate], options: list[str]
) -> Response:
    """Authorize and execute a push, then send its webhooks and apply its push options."""
    user = context.user
    repository = project.repository
    requested_updates = [
        (ref.removeprefix("refs/heads/"), old_sha, new_sha)
        for ref, old_sha, new_sha in updates
        if ref.startswith("refs/heads/")
    ]
    rejection_reason = next(
        filter(None, (pushes.get_rejection_reason(project, user, *change) for change in requested_updates)), ""
    )
    protected_refs = [
        f"refs/heads/{name}"
        for name, old_sha, _ in requested_updates
        if old_sha != ZERO_SHA and not pushes.can_force_push(project, name)
    ]
    hook_environment = {
        "REFUSAL": rejection_reason,
        "PROTECTED_REFS": " ".join(protected_refs),
        "NO_FORCE": pushes.FORCE_PUSH_MESSAGE,
    }
    old_branches = repository.branches
    old_tags = repository.tags
    response = _run_http_backend(context, project, body, hook_environment if rejection_reason or protected_refs else {})
    repository.reload_refs()
    limit = context.instance.settings.push_event_hooks_limit
    branch_updates = _diff_refs(old_branches, repository.branches)
    tag_updates = _diff_refs(old_tags, repository.tags)
    for name, old_sha, new_sha in branch_updates:
        pushes.handle_branch_update(
            project,
            user,
            name,
            old_sha,
            new_sha,
            sends_webhook=len(branch_updates) <= limit,
            skip_ci="ci.skip" in options,
        )
    if len(tag_updates) <= limit:
        for name, old_sha, new_sha in tag_updates:
            build_payload = partial(payloads.build_push_event, project, user, f"refs/tags/{name}", old_sha, new_sha, [])
            context.instance.webhooks.dispatch_event(project, "tag_push_events", build_payload)
    for name, _, new_sha in branch_updates:
        if new_sha != ZERO_SHA:
            # GitLab only prints a warning when it cannot honour a push option.
            with suppress(Refusal):
                _apply_push_options(project, user, name, options)
    return response


def _diff_refs(before: dict[str, str], after: dict[str, str]) -> list[RefUpdate]:
    names = sorted(before.keys() | after.keys())
    return [
        (name, before.get(name, ZERO_SHA), after.get(name, ZERO_SHA))
        for name in names
        if before.get(name) != after.get(name)
    ]


def _apply_push_options(project: Project, user: User, branch: str, options: list[str]) -> None:
    """Create or update the merge request of `branch` from the `merge_request.*` push options."""
    pairs = [
        (match[1], match[2] or "")
        for option in options
        if (match := re.fullmatch(r"(?:merge_request|mr)\.(\w+)(?:=(.*))?", option))
    ]
    values = dict(pairs)
    mr: MergeRequest | None = next(iter(pushes.list_open_merge_requests(project, branch)), None)
    if not values or (mr is None and "create" not in values):
        return
    title = values.get("title") or (
        mr.title if mr else project.repository.commit(project.repository.branches[branch]).title
    )
    edit = Edit(
        title=f"Draft: {title}" if "draft" in values and not (mr and mr.draft) else title,
        description=values.get("description"),
        add_labels=[value for name, value in pairs if name == "label"],
        remove_labels=[value for name, value in pairs if name == "unlabel"],
        assignees=[assignee] if (assignee := project.instance.find_user(values.get("assign", ""))) else None,
        target_branch=values.get("target"),
        remove_source_branch=True if "remove_source_branch" in values else None,
    )
    if mr:
        issuables.update_issuable(mr, user, edit)
    else:
        target = project.forked_from or project
        mr = issuables.create_merge_request(
            project, user, branch, target, values.get("target") or target.default_branch, edit
        )
    if values.keys() & {"auto_merge", "merge_when_pipeline_succeeds"} and merging.can_merge(mr, user):
        merging.enable_auto_merge(mr, user)
