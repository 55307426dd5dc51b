"""HTML pages that show projects, issues and merge requests, and comment, label and merge as a selected user."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from starlette.responses import RedirectResponse, Response

from kit_simulator.gitlab import mergeability
from kit_simulator.gitlab.actions import issuables, merging, notes
from kit_simulator.gitlab.actions.edits import Edit
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error, build_not_found_error
from kit_simulator.gitlab.model import Issuable, MergeRequest, Project
from kit_simulator.gitlab.rendering import render_page
from kit_simulator.gitlab.repository import EMPTY_TREE_SHA
from kit_simulator.gitlab.routing import Handler, RequestContext, register_route, require_found

PROJECT_PATH = r"/(?!api/|oauth/)(?P<project>[\w.-]+(?:/(?!-/)[\w.-]+)+)"
ISSUABLE_PATH = PROJECT_PATH + "/-/(?P<kind>merge_requests|issues)/#iid"
USER_COOKIE = "simulated_gitlab_user"
MAX_LISTED_COUNT = 200


def register_page(methods: str, pattern: str) -> Callable[[Handler], Handler]:
    """Return a decorator that registers a page handler.

    The viewer is the user in the `as` parameter or the cookie. The default is the human user with the highest access
    level.
    """

    def register(handler: Handler) -> Handler:
        def handle_request(context: RequestContext) -> Any:
            namespace = context.instance.paths.get(context.path_parameters.get("project", "").lower())
            selected_user = context.instance.find_user(
                context.get_string("as") or context.request.cookies.get(USER_COOKIE, "")
            )
            human_users = [user for user in list(context.instance.users.values()) if not user.bot]
            context.viewer = selected_user or max(
                human_users, key=lambda user: namespace.get_access_level(user) if namespace else 0, default=None
            )
            try:
                # The pages have no authentication, so cross-origin form submissions must be rejected.
                origin = context.request.headers.get("origin")
                if origin and urlsplit(origin).netloc != context.request.headers.get("host"):
                    raise build_forbidden_error("the form came from another site")
                response = handler(context)
            except Refusal as refusal:
                response = render_page(context, "refusal.html", refusal.status, title=str(*refusal.body.values()))
            if selected_user:
                response.set_cookie(USER_COOKIE, selected_user.username, samesite="lax")
            return response

        return register_route(methods, pattern)(handle_request)

    return register


@register_route("GET", r"/-/(?P<name>style\.css|live\.js)")
def get_asset(context: RequestContext) -> Response:
    name = context.path_parameters["name"]
    content = (files(__package__) / "templates" / name).read_bytes()
    return Response(content, media_type="text/css" if name.endswith(".css") else "text/javascript")


@register_route("GET", r"/-/avatars/#user\.svg")
def get_avatar(context: RequestContext) -> Response:
    user = require_found(context.instance.users.get(context.get_path_id("user")))
    circle = f'<circle cx="16" cy="16" r="16" fill="hsl({user.id * 77 % 360} 45% 42%)"/>'
    initial = user.username[0].upper()
    letter = f'<text x="16" y="22" text-anchor="middle" font-family="sans-serif" fill="#fff">{initial}</text>'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32">{circle}{letter}</svg>'
    return Response(svg, media_type="image/svg+xml")


@register_page("GET", "")
def show_home(context: RequestContext) -> Response:
    projects = [
        project for project in list(context.instance.projects.values()) if project.is_visible_to(context.viewer)
    ]
    return render_page(context, "home.html", title="Projects", projects=projects)


@register_page("GET", ISSUABLE_PATH + "(?:/diffs)?")
def show_issuable(context: RequestContext) -> Response:
    with context.project.lock:
        issuable = context.issuable
        mr = issuable if isinstance(issuable, MergeRequest) else None
        if mr:
            mergeability.refresh_mergeability(mr)
        threads = [thread for thread in issuable.discussions.values() if thread[0].is_visible_to(context.viewer)]
        timeline: list[tuple[str, Any]] = [
            *(("thread", thread) for thread in threads),
            *(("label", event) for event in issuable.label_events if not event.label.deleted),
            *(("state", event) for event in issuable.state_events),
        ]
        timeline.sort(key=lambda entry: (entry[1][0] if entry[0] == "thread" else entry[1]).created_at)
        return render_page(
            context,
            "issuable.html",
            title=issuable.title,
            project=issuable.project,
            issuable=issuable,
            mr=mr,
            merge_status=mr and mergeability.get_detailed_status(mr),
            timeline=timeline,
            labels=sorted(issuable.project.get_all_labels().keys() - set(issuable.label_names)),
        )


@register_page("POST", ISSUABLE_PATH)
def submit_issuable_form(context: RequestContext) -> Response:
    with context.project.lock:
        issuable = context.issuable
        _apply_form(context, issuable)
        merging.run_auto_merges(issuable.project)
    return RedirectResponse(issuable.web_url, 303)


def _apply_form(context: RequestContext, issuable: Issuable) -> None:
    """Post a note, merge or change labels, depending on the submitted fields."""
    if "body" in context.values:
        notes.post_note(
            issuable, context.user, context.require_string("body"), reply_to=context.get_string("reply_to") or None
        )
    elif isinstance(issuable, MergeRequest) and "merge" in context.values:
        if not merging.can_merge(issuable, context.user):
            raise build_forbidden_error("you may not merge into this branch")
        merging.validate_merge(issuable, context.user, context.get_string("merge"))
        if not merging.execute_merge(issuable, context.user):
            raise Refusal(422, issuable.merge_error)
    elif issuable.can_set_metadata(context.user):
        issuables.update_issuable(
            issuable,
            context.user,
            Edit(add_labels=context.get_strings("add") or [], remove_labels=context.get_strings("remove") or []),
        )
    else:
        raise build_forbidden_error("you may not change labels here")


def _require_readable_project(context: RequestContext) -> Project:
    if not context.project.can_read_code(context.viewer):
        raise build_forbidden_error()
    return context.project


@register_page("GET", PROJECT_PATH + "/-/commit/:sha")
def show_commit(context: RequestContext) -> Response:
    project = _require_readable_project(context)
    commit = project.repository.commit(
        require_found(project.repository.resolve_ref(context.path_parameters["sha"]), "Commit")
    )
    diffs = project.repository.diff_commits(commit.parents[0] if commit.parents else EMPTY_TREE_SHA, commit.sha)
    return render_page(context, "commit.html", title=commit.title, project=project, commit=commit, diffs=diffs)


@register_page("GET", PROJECT_PATH + "/-/blob/(?P<ref_and_path>.+)")
def show_file(context: RequestContext) -> Response:
    project = _require_readable_project(context)
    ref_and_path = context.path_parameters["ref_and_path"]
    repository = project.repository
    ref = next(
        (name for name in list(repository.branches) if ref_and_path.startswith(f"{name}/")),
        ref_and_path.partition("/")[0],
    )
    entry = repository.get_entry(require_found(repository.resolve_ref(ref), "Commit"), ref_and_path[len(ref) + 1 :])
    if entry is None or entry.type != "blob":
        raise build_not_found_error("File")
    text = repository.read_blob(entry.sha).decode(errors="replace")
    return render_page(context, "file.html", title=entry.path, project=project, text=text)


@register_page("GET", PROJECT_PATH + "(?:/-/(?:merge_requests|issues))?")
def show_project(context: RequestContext) -> Response:
    def list_newest(rows: list[Issuable]) -> list[Issuable]:
        return [issuable for issuable in reversed(rows) if issuable.is_visible_to(context.viewer)][:MAX_LISTED_COUNT]

    project = context.project
    with project.lock:
        lists = {
            "Merge requests": list_newest([*project.merge_requests.values()]),
            "Issues": list_newest([*project.issues.values()]),
        }
        return render_page(context, "project.html", title=project.path, project=project, lists=lists)
