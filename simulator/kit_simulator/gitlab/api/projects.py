"""Endpoints for projects, their settings, forks and protected branches."""

import re
from functools import partial
from typing import Any

from kit_simulator.gitlab.actions import commits
from kit_simulator.gitlab.actions.commits import FileAction
from kit_simulator.gitlab.api import views
from kit_simulator.gitlab.api.accounts import VISIBILITIES
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error
from kit_simulator.gitlab.model import DEFAULT_PROJECT_OPTIONS, Group, Protection
from kit_simulator.gitlab.routing import RequestContext, build_json_response, register_api_route, require_found
from kit_simulator.gitlab.users import DEVELOPER, GUEST, MAINTAINER, OWNER

OPTION_CHOICES = frozendict(
    merge_method=("merge", "rebase_merge", "ff"), squash_option=("never", "always", "default_on", "default_off")
)
ACCESS_LEVEL_DESCRIPTIONS = frozendict(
    {0: "No one", 30: "Developers + Maintainers", 40: "Maintainers", 60: "Administrators"}
)


def _parse_project_options(context: RequestContext) -> Json:
    def parse_option(name: str) -> Any:
        if name in OPTION_CHOICES:
            return context.get_choice(name, OPTION_CHOICES[name])
        return (
            bool(context.get_boolean(name))
            if isinstance(DEFAULT_PROJECT_OPTIONS[name], bool)
            else context.get_string(name)
        )

    return {name: parse_option(name) for name in DEFAULT_PROJECT_OPTIONS if context.values.get(name) is not None}


def _get_target_namespace(context: RequestContext, *parameter_names: str) -> Group:
    """Return the group in the first of `parameter_names` that is set, or else the user's personal namespace."""
    key = next(filter(None, map(context.get_string, parameter_names)), None)
    group = context.find_group(key) if key else context.instance.ensure_personal_namespace(context.user)
    if group.get_access_level(context.user) < DEVELOPER:
        raise build_forbidden_error()
    return group


@register_api_route("GET", "(?:/groups/:group)?/projects")
def list_projects(context: RequestContext) -> Any:
    viewer = context.viewer
    group = context.namespace if "group" in context.path_parameters else None
    min_access_level = context.get_integer("min_access_level") or (
        OWNER if context.get_boolean("owned") else GUEST if context.get_boolean("membership") else 0
    )
    search = (context.get_string("search") or "").lower()
    archived = context.get_boolean("archived")
    id_after = context.get_integer("id_after") or 0
    includes_subgroups = context.get_boolean("include_subgroups")
    visibility = context.get_string("visibility")
    projects = [
        project
        for project in list(context.instance.projects.values())
        if project.is_visible_to(viewer)
        and project.get_access_level(viewer) >= min_access_level
        and search in project.path.lower()
        and archived in (None, project.archived)
        and visibility in (None, project.visibility)
        and project.id > id_after
        and (group is None or (group in project.hierarchy if includes_subgroups else project.parent is group))
    ]
    is_ordered_by_name = context.get_string("order_by") in ("name", "path")
    is_descending = context.get_choice("sort", ("asc", "desc"), "desc") == "desc"
    projects.sort(key=lambda project: (project.slug if is_ordered_by_name else "", project.id), reverse=is_descending)
    return context.paginate(projects, partial(views.serialize_project, viewer=viewer))


@register_api_route("POST", "/projects")
def create_project(context: RequestContext) -> Json:
    context.require_any("name", "path")
    name = context.get_string("name")
    options = _parse_project_options(context)
    branch = context.get_string("default_branch") or "main"
    slug = context.get_string("path") or re.sub(r"[^a-z0-9_.]+", "-", (name or "").lower()).strip("-")
    visibility = context.get_choice("visibility", VISIBILITIES, "private")
    project = context.instance.add_project(
        slug, _get_target_namespace(context, "namespace_id"), visibility, branch, name
    )
    with project.lock:
        project.members[context.user] = OWNER
        project.options |= options
        if context.get_boolean("initialize_with_readme"):
            readme = FileAction("create", "README.md", f"# {project.name}\n".encode())
            commits.create_commit(project, context.user, branch, "Initial commit", [readme])
    return views.serialize_project(project, context.user)


@register_api_route("GET", "PROJECT")
def get_project(context: RequestContext) -> Json:
    return views.serialize_project(context.project, context.viewer)


@register_api_route("PUT", "PROJECT", min_access_level=MAINTAINER)
def update_project(context: RequestContext) -> Json:
    project = context.project
    options = _parse_project_options(context)
    visibility = context.get_choice("visibility", VISIBILITIES, project.visibility)
    branch = context.get_string("default_branch")
    if branch and branch not in project.repository.branches:
        raise Refusal(400, {"base": [f"Could not change HEAD: branch '{branch}' does not exist"]})
    context.instance.move_project(project, project.parent, context.get_string("path") or project.slug)
    project.options |= options
    project.visibility, project.name = visibility, context.get_string("name") or project.name
    if branch:
        project.repository.set_head(branch)
    return views.serialize_project(project, context.user)


@register_api_route("DELETE", "PROJECT", min_access_level=OWNER, allows_archived=True)
def delete_project(context: RequestContext) -> Any:
    with context.instance.lock:
        del context.instance.projects[context.project.id]
        for path in [path for path, namespace in context.instance.paths.items() if namespace is context.project]:
            del context.instance.paths[path]
    return build_json_response({"message": "202 Accepted"}, 202)


@register_api_route("POST", "PROJECT/(?P<action>archive|unarchive)", min_access_level=OWNER, allows_archived=True)
def set_project_archived(context: RequestContext) -> Json:
    context.project.archived = context.path_parameters["action"] == "archive"
    return views.serialize_project(context.project, context.user)


@register_api_route("PUT", "PROJECT/transfer", min_access_level=OWNER)
def move_project(context: RequestContext) -> Json:
    context.require_string("namespace")
    context.instance.move_project(context.project, _get_target_namespace(context, "namespace"), context.project.slug)
    return views.serialize_project(context.project, context.user)


@register_api_route("POST", "PROJECT/fork", reads_code=True, allows_archived=True)
def create_fork(context: RequestContext) -> Json:
    upstream = context.project
    group = _get_target_namespace(context, "namespace_id", "namespace_path", "namespace")
    slug = context.get_string("path") or upstream.slug
    fork = context.instance.add_project(
        slug, group, upstream.visibility, upstream.default_branch, context.get_string("name")
    )
    # A merge request between them touches both, so a fork shares the lock of its upstream project.
    fork.lock = upstream.lock
    fork.forked_from = upstream
    fork.members[context.user] = OWNER
    upstream.forks.append(fork)
    if upstream.repository.branches:
        fork.repository.fetch_refs(upstream.repository, "refs/heads/*:refs/heads/*")
        fork.repository.reload_refs()
        context.instance.protect_branch(fork, fork.default_branch)
    return views.serialize_project(fork, context.user) | {"import_status": "finished"}


@register_api_route("GET POST", "PROJECT/approvals")
def get_or_update_approval_settings(context: RequestContext) -> Json:
    if not context.instance.settings.premium:
        raise Refusal(404, "404 Not Found", key="error")
    if (
        context.request.method == "POST"
        and (is_allowed := context.get_boolean("merge_requests_author_approval")) is not None
    ):
        if context.project.get_access_level(context.user) < MAINTAINER:
            raise build_forbidden_error()
        context.project.can_author_approve = is_allowed
    return {"merge_requests_author_approval": context.project.can_author_approve, "reset_approvals_on_push": False}


def _serialize_protection(rule: Protection) -> Json:
    def serialize_access_levels(level: int) -> list[Json]:
        return [{"id": rule.id, "access_level": level, "access_level_description": ACCESS_LEVEL_DESCRIPTIONS[level]}]

    return {
        "id": rule.id,
        "name": rule.name,
        "push_access_levels": serialize_access_levels(rule.push),
        "merge_access_levels": serialize_access_levels(rule.merge),
        "allow_force_push": rule.allow_force_push,
    }


def _get_path_protection(context: RequestContext) -> Protection:
    return require_found(context.project.protections.get(context.path_parameters["name"]))


@register_api_route("GET", "PROJECT/protected_branches", reads_code=True)
def list_protections(context: RequestContext) -> Any:
    return context.paginate(list(context.project.protections.values()), _serialize_protection)


@register_api_route("GET", "PROJECT/protected_branches/:name", reads_code=True)
def get_protection(context: RequestContext) -> Json:
    return _serialize_protection(_get_path_protection(context))


@register_api_route("POST", "PROJECT/protected_branches", min_access_level=MAINTAINER)
def protect_branch(context: RequestContext) -> Json:
    name = context.require_string("name")
    allows_force_push = bool(context.get_boolean("allow_force_push"))
    push_level, merge_level = (
        int(context.get_choice(f"{verb}_access_level", list(map(str, ACCESS_LEVEL_DESCRIPTIONS)), "40"))
        for verb in ("push", "merge")
    )
    if name in context.project.protections:
        raise Refusal(409, f"Protected branch '{name}' already exists")
    rule = context.instance.protect_branch(context.project, name)
    rule.push, rule.merge, rule.allow_force_push = push_level, merge_level, allows_force_push
    return _serialize_protection(rule)


@register_api_route("PATCH", "PROJECT/protected_branches/:name", min_access_level=MAINTAINER)
def update_protection(context: RequestContext) -> Json:
    rule = _get_path_protection(context)
    if (allows_force_push := context.get_boolean("allow_force_push")) is not None:
        rule.allow_force_push = allows_force_push
    return _serialize_protection(rule)


@register_api_route("DELETE", "PROJECT/protected_branches/:name", min_access_level=MAINTAINER)
def delete_protection(context: RequestContext) -> None:
    del context.project.protections[_get_path_protection(context).name]
