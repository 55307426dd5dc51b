"""Endpoints for instance metadata, users, access tokens, groups and members."""

import secrets
from functools import partial
from typing import Any

from kit_simulator.gitlab.api import views
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error, build_not_found_error, build_parameter_error
from kit_simulator.gitlab.model import Group, Project
from kit_simulator.gitlab.routing import RequestContext, register_api_route, require_found
from kit_simulator.gitlab.users import MAINTAINER, OWNER, Token, User

VISIBILITIES = ("private", "internal", "public")
ACCESS_LEVELS = ("5", "10", "15", "20", "30", "40", "50")
LOCAL_WEBHOOKS_SETTING = "allow_local_requests_from_web_hooks_and_services"


@register_api_route("GET", "/(?:version|metadata)", requires_authentication=True)
def get_version(context: RequestContext) -> Json:
    settings = context.instance.settings
    kas = {"enabled": False, "externalUrl": None, "version": None}
    version = settings.version + ("-ee" if settings.premium else "")
    return {"version": version, "revision": "simulator", "kas": kas, "enterprise": settings.premium}


@register_api_route("GET PUT", "/application/settings")
def get_or_update_settings(context: RequestContext) -> Json:
    context.require_admin()
    if context.request.method == "PUT" and (is_allowed := context.get_boolean(LOCAL_WEBHOOKS_SETTING)) is not None:
        context.instance.settings.allow_local_webhooks = is_allowed
    return {"id": 1, LOCAL_WEBHOOKS_SETTING: context.instance.settings.allow_local_webhooks}


def _serialize_profile(context: RequestContext, user: User) -> Json:
    body = views.serialize_user(context.instance, user) | {"created_at": user.created_at, "bio": "", "bot": user.bot}
    if context.user is user or context.user.admin:
        body |= {"email": user.email, "commit_email": user.email, "external": False, "can_create_project": True}
    return body | ({"is_admin": user.admin} if context.user.admin else {})


def _get_path_user(context: RequestContext) -> User:
    return require_found(context.instance.users.get(context.get_path_id("user")), "User")


@register_api_route("GET", "/user")
def get_current_user(context: RequestContext) -> Json:
    return _serialize_profile(context, context.user)


@register_api_route("GET", "/users")
def list_users(context: RequestContext) -> Any:
    username = (context.get_string("username") or "").lower()
    search = (context.get_string("search") or "").lower()
    users = [
        user
        for user in reversed(list(context.instance.users.values()))
        if username in ("", user.username.lower()) and search in f"{user.username} {user.name}".lower()
    ]
    return context.paginate(
        users,
        partial(_serialize_profile, context) if context.user.admin else partial(views.serialize_user, context.instance),
    )


@register_api_route("GET", "/users/#user")
def get_user(context: RequestContext) -> Json:
    return _serialize_profile(context, _get_path_user(context))


@register_api_route("POST", "/users")
def create_user(context: RequestContext) -> Json:
    context.require_admin()
    user = context.instance.add_user(
        context.require_string("username"), admin=bool(context.get_boolean("admin")), name=context.get_string("name")
    )
    return _serialize_profile(context, user)


@register_api_route("DELETE", "/users/#user")
def delete_user(context: RequestContext) -> None:
    context.require_admin()
    context.instance.delete_user(_get_path_user(context))


def _serialize_token(context: RequestContext, token: Token) -> Json:
    return {
        "id": token.id,
        "name": token.name,
        "revoked": token.revoked,
        "created_at": token.created_at,
        "description": None,
        "scopes": token.scopes,
        "user_id": token.user.id,
        "last_used_at": context.instance.get_time(),
        "active": token.is_active(context.instance.get_time()),
        "expires_at": token.expires_at.date().isoformat(),
    }


def _issue_token(context: RequestContext, user: User) -> Json:
    token = context.instance.add_token(
        user,
        context.get_strings("scopes") or ["api"],
        context.get_datetime("expires_at"),
        context.require_string("name"),
    )
    return _serialize_token(context, token) | {"token": token.value}


@register_api_route("GET", "/personal_access_tokens/self", requires_authentication=True)
def get_current_token(context: RequestContext) -> Json:
    return _serialize_token(context, require_found(context.token))


@register_api_route("DELETE", "/personal_access_tokens/self")
def revoke_current_token(context: RequestContext) -> None:
    require_found(context.token).revoked = True


@register_api_route("POST", "/users/#user/personal_access_tokens")
def create_personal_token(context: RequestContext) -> Json:
    context.require_admin()
    return _issue_token(context, _get_path_user(context))


@register_api_route("POST", "NAMESPACE/access_tokens", min_access_level=MAINTAINER)
def create_bot_token(context: RequestContext) -> Json:
    namespace = context.namespace
    level = _parse_access_level(context, "40")
    kind = "project" if isinstance(namespace, Project) else "group"
    bot = context.instance.add_user(
        f"{kind}_{namespace.id}_bot_{secrets.token_hex(16)}", bot=True, name=context.require_string("name")
    )
    namespace.members[bot] = level
    return _issue_token(context, bot) | {"access_level": level}


def _serialize_group(group: Group) -> Json:
    full_name = " / ".join(ancestor.name for ancestor in group.hierarchy)
    return views.serialize_namespace(group) | {
        "full_name": full_name,
        "visibility": group.visibility,
        "created_at": group.created_at,
    }


@register_api_route("GET", "/(?P<kind>groups|namespaces)")
def list_groups(context: RequestContext) -> Any:
    search = (context.get_string("search") or "").lower()
    includes_personal = context.path_parameters["kind"] == "namespaces"
    groups = [
        group
        for group in list(context.instance.groups.values())
        if (
            group.is_visible_to(context.viewer)
            if context.get_boolean("all_available")
            else group.get_access_level(context.viewer)
        )
        and (includes_personal or not group.personal)
        and search in group.path.lower()
    ]
    return context.paginate(groups, _serialize_group)


@register_api_route("GET", "/(?:groups|namespaces)/:group")
def get_group(context: RequestContext) -> Json:
    return _serialize_group(context.find_group(context.path_parameters["group"]))


@register_api_route("GET", "/groups/:group/subgroups")
def list_subgroups(context: RequestContext) -> Any:
    parent = context.namespace
    groups = list(context.instance.groups.values())
    return context.paginate(
        [group for group in groups if group.parent is parent and group.is_visible_to(context.viewer)], _serialize_group
    )


@register_api_route("POST", "/groups")
def create_group(context: RequestContext) -> Json:
    parent = context.find_group(key) if (key := context.get_string("parent_id")) else None
    if parent and parent.get_access_level(context.user) < MAINTAINER:
        raise build_forbidden_error()
    visibility = context.get_choice("visibility", VISIBILITIES, "private")
    group = context.instance.add_group(
        context.require_string("path"), parent, visibility, context.require_string("name")
    )
    group.members[context.user] = OWNER
    return _serialize_group(group)


def _get_members(context: RequestContext) -> dict[User, int]:
    return context.namespace.get_all_members() if "all" in context.path_parameters else dict(context.namespace.members)


def _serialize_member(context: RequestContext, user: User, level: int) -> Json:
    return views.serialize_user(context.instance, user) | {
        "access_level": level,
        "created_at": user.created_at,
        "expires_at": None,
    }


def _parse_access_level(context: RequestContext, default: str | None = None) -> int:
    """Return the `access_level` parameter. Raise a 403 `Refusal` if it exceeds the level of the requesting user."""
    level = int(context.get_choice("access_level", ACCESS_LEVELS, default))
    if level > context.namespace.get_access_level(context.user):
        raise build_forbidden_error()
    return level


@register_api_route("GET", "NAMESPACE/members(?P<all>/all)?", requires_authentication=True)
def list_members(context: RequestContext) -> Any:
    members = _get_members(context)
    query = (context.get_string("query") or "").lower()
    ids = context.get_integers("user_ids")
    users = [
        user for user in members if query in f"{user.username} {user.name}".lower() and (not ids or user.id in ids)
    ]
    return context.paginate(
        sorted(users, key=lambda user: user.id), lambda user: _serialize_member(context, user, members[user])
    )


@register_api_route("GET", "PROJECT/users")
def list_project_users(context: RequestContext) -> Any:
    search = (context.get_string("search") or "").lower()
    users = [user for user in context.project.get_all_members() if search in user.username.lower()]
    return context.paginate(sorted(users, key=lambda user: user.id), partial(views.serialize_user, context.instance))


@register_api_route("GET", "NAMESPACE/members(?P<all>/all)?/#user", requires_authentication=True)
def get_member(context: RequestContext) -> Json:
    members = _get_members(context)
    user = context.instance.users.get(context.get_path_id("user"))
    if user is None or user not in members:
        raise build_not_found_error()
    return _serialize_member(context, user, members[user])


@register_api_route("POST", "NAMESPACE/members", min_access_level=MAINTAINER, allows_archived=True)
def add_member(context: RequestContext) -> Json:
    user_id = context.get_integer("user_id")
    username = context.get_string("username")
    if user_id is None and username is None:
        raise build_parameter_error("user_id, username are missing, exactly one parameter must be provided")
    user = require_found(
        context.instance.users.get(user_id) if user_id else context.instance.find_user(username or ""), "User"
    )
    if user in context.namespace.members:
        raise Refusal(409, "Member already exists")
    context.namespace.members[user] = _parse_access_level(context)
    return _serialize_member(context, user, context.namespace.members[user])


@register_api_route("PUT DELETE", "NAMESPACE/members/#user", min_access_level=MAINTAINER, allows_archived=True)
def update_or_remove_member(context: RequestContext) -> Json | None:
    user = _get_path_user(context)
    members = context.namespace.members
    if require_found(members.get(user)) > context.namespace.get_access_level(context.user):
        raise build_forbidden_error()
    if context.request.method == "DELETE":
        del members[user]
        return None
    members[user] = _parse_access_level(context)
    return _serialize_member(context, user, members[user])
