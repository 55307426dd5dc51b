"""Endpoints that issues and merge requests share (list, read, update, delete), and those only for issues."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kit_simulator.gitlab import mergeability
from kit_simulator.gitlab.actions import issuables, pushes
from kit_simulator.gitlab.actions.edits import Edit
from kit_simulator.gitlab.actions.timeline import add_system_note
from kit_simulator.gitlab.api import views
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error, build_not_found_error
from kit_simulator.gitlab.model import Issuable, Issue, MergeRequest, Project, StateEvent
from kit_simulator.gitlab.parameters import Parameters
from kit_simulator.gitlab.routing import RequestContext, register_api_route, require_found
from kit_simulator.gitlab.users import GUEST, OWNER, User

EDITABLE_PARAMETERS = (
    "title",
    "description",
    "labels",
    "add_labels",
    "remove_labels",
    "assignee_id",
    "assignee_ids",
    "reviewer_ids",
    "state_event",
    "confidential",
    "discussion_locked",
    "target_branch",
    "squash",
    "remove_source_branch",
    "milestone_id",
    "allow_collaboration",
    "due_date",
)
INVERSE_LINK_TYPES = frozendict(relates_to="relates_to", blocks="is_blocked_by", is_blocked_by="blocks")

type Filter = Callable[[Any], bool]


def parse_edit(context: RequestContext, *, is_issue: bool) -> Edit:
    def parse_users(name: str) -> list[User] | None:
        ids = context.get_integers(name)
        if ids is None:
            return None
        return [context.instance.users[user_id] for user_id in ids if user_id in context.instance.users]

    return Edit(
        title=context.get_string("title"),
        description=context.get_string("description"),
        labels=context.get_strings("labels"),
        add_labels=context.get_strings("add_labels") or [],
        remove_labels=context.get_strings("remove_labels") or [],
        assignees=parse_users("assignee_ids" if "assignee_ids" in context.values else "assignee_id"),
        reviewers=parse_users("reviewer_ids"),
        state_event=context.get_choice("state_event", ("close", "reopen"), "") or None,
        confidential=context.get_boolean("confidential") if is_issue else None,
        discussion_locked=context.get_boolean("discussion_locked"),
        target_branch=context.get_string("target_branch"),
        squash=context.get_boolean("squash"),
        remove_source_branch=context.get_boolean("remove_source_branch"),
    )


def _build_comparison_filter(attribute: str, compare: Callable[[Any, Any], bool], value: object) -> Filter:
    """Return a filter that compares `attribute` with `value`. An issuable without `attribute` passes."""
    return lambda issuable: not hasattr(issuable, attribute) or compare(getattr(issuable, attribute), value)


def _iter_user_filters(context: RequestContext, role: str, get_users: Callable[[Any], list[User]]) -> Iterator[Filter]:
    """Yield the filters for the parameters `<role>_username` and `<role>_id`. The ID may be `any` or `none`."""
    if names := {name.lower() for name in context.get_strings(f"{role}_username") or []}:
        yield lambda issuable: names <= {user.username.lower() for user in get_users(issuable)}
    if requested_id := (context.get_string(f"{role}_id") or "").lower():

        def matches_id(issuable: Issuable) -> bool:
            user_ids = [str(user.id) for user in get_users(issuable)]
            return requested_id in (["any", *user_ids] if user_ids else ["none"])

        yield matches_id


def _iter_filters(context: RequestContext, default_scope: str) -> Iterator[Filter]:
    """Yield a predicate for each filter parameter of the request, and one for visibility."""
    viewer = context.viewer
    if (state := context.get_choice("state", ("opened", "closed", "locked", "merged"), "all")) != "all":
        yield lambda issuable: issuable.state == state
    for column in ("created", "updated"):
        if after := context.get_datetime(f"{column}_after"):
            yield _build_comparison_filter(f"{column}_at", operator.ge, after)
        if before := context.get_datetime(f"{column}_before"):
            yield _build_comparison_filter(f"{column}_at", operator.le, before)
    if iids := set(context.get_integers("iids") or []):
        yield lambda issuable: issuable.iid in iids
    if labels := set(context.get_strings("labels") or []):
        # `labels=None` and `labels=Any` select by whether the issuable has any label.
        match min(labels).lower():
            case "none":
                yield lambda issuable: not issuable.labels
            case "any":
                yield lambda issuable: bool(issuable.labels)
            case _:
                yield lambda issuable: labels <= set(issuable.label_names)
    if excluded_labels := set(Parameters(context.get_object("not") or {}).get_strings("labels") or []):
        yield lambda issuable: not excluded_labels & set(issuable.label_names)
    for name in ("source_branch", "target_branch"):
        if branch := context.get_string(name):
            yield _build_comparison_filter(name, operator.eq, branch)
    if words := (context.get_string("search") or "").lower().replace('"', " ").split():
        fields = [
            name for name in context.get_strings("in") or ["title", "description"] if name in ("title", "description")
        ]
        yield lambda issuable: any(
            all(word in (getattr(issuable, name) or "").lower() for word in words) for name in fields
        )
    if (confidential := context.get_boolean("confidential")) is not None:
        yield lambda issuable: issuable.confidential == confidential
    if (draft := context.get_boolean("wip" if "wip" in context.values else "draft")) is not None:
        yield lambda issuable: getattr(issuable, "draft", draft) == draft
    yield from _iter_user_filters(context, "author", lambda issuable: [issuable.author])
    yield from _iter_user_filters(context, "assignee", lambda issuable: list(issuable.assignees))
    yield from _iter_user_filters(context, "reviewer", lambda issuable: list(getattr(issuable, "reviewers", [])))
    scope = (context.get_string("scope") or default_scope).replace("-", "_")
    if scope != "all":
        yield lambda issuable: context.user in (issuable.assignees if scope == "assigned_to_me" else [issuable.author])
    yield lambda issuable: issuable.is_visible_to(viewer)


@register_api_route("GET", "(?:/projects/:project|/groups/:group)?/(?P<kind>merge_requests|issues)")
def list_issuables(context: RequestContext) -> Any:
    kind = context.path_parameters["kind"]
    namespace = context.namespace if len(context.path_parameters) > 1 else None
    if isinstance(namespace, Project):
        if kind == "merge_requests" and not namespace.can_read_code(context.viewer):
            raise build_forbidden_error()
        projects = [namespace]
    else:
        all_projects = list(context.instance.projects.values())
        projects = [
            project
            for project in all_projects
            if project.is_visible_to(context.viewer) and (namespace is None or namespace in project.hierarchy)
        ]
    if kind == "issues":  # IssuesFinder leaves out the projects that have issues disabled; it does not answer 403
        projects = [project for project in projects if project.options["issues_enabled"]]
    rows: list[Issuable] = [issuable for project in projects for issuable in list(getattr(project, kind).values())]
    for predicate in _iter_filters(context, "all" if namespace else "created_by_me"):
        rows = list(filter(predicate, rows))
    column = context.get_choice("order_by", ("updated_at", "title", "merged_at"), "created_at")
    rows.sort(
        key=lambda issuable: (getattr(issuable, column, None) or issuable.created_at, issuable.id),
        reverse=context.get_choice("sort", ("asc", "desc"), "desc") == "desc",
    )
    return context.paginate(
        rows, partial(views.serialize_issuable, includes_label_details=context.get_boolean("with_labels_details"))
    )


@register_api_route("GET", "ISSUABLE")
def get_issuable(context: RequestContext) -> Json:
    issuable = context.issuable
    optional_fields: Json = {}
    if isinstance(issuable, MergeRequest):
        mergeability.refresh_mergeability(issuable)
        if context.get_boolean("include_rebase_in_progress"):
            optional_fields["rebase_in_progress"] = False
        if context.get_boolean("include_diverged_commits_count"):
            is_behind = issuable.is_behind_target and issuable.sha and issuable.target_branch_sha
            missing_commits = (
                issuable.project.repository.list_commits(f"{issuable.sha}..{issuable.target_branch_sha}", "--")
                if is_behind
                else []
            )
            optional_fields["diverged_commits_count"] = len(missing_commits)
    return views.serialize_issuable_details(issuable, context.viewer) | optional_fields


@register_api_route("PUT", "ISSUABLE")
def update_issuable(context: RequestContext) -> Json:
    issuable = context.issuable
    context.require_any(*EDITABLE_PARAMETERS)
    issuables.update_issuable(issuable, context.user, parse_edit(context, is_issue=isinstance(issuable, Issue)))
    return views.serialize_issuable_details(issuable, context.user)


@register_api_route("DELETE", "ISSUABLE", min_access_level=OWNER)
def delete_issuable(context: RequestContext) -> None:
    del getattr(context.project, context.path_parameters["kind"])[context.issuable.iid]


@register_api_route("GET", "ISSUABLE/participants")
def list_participants(context: RequestContext) -> Any:
    issuable = context.issuable
    users = [issuable.author, *issuable.assignees, *(note.author for note in issuable.notes.values())]
    return context.paginate(list(dict.fromkeys(users)), partial(views.serialize_user, context.instance))


@register_api_route("GET", "ISSUABLE/resource_state_events")
def list_state_events(context: RequestContext) -> Any:
    issuable = context.issuable

    def serialize_event(event: StateEvent) -> Json:
        return {
            "id": event.id,
            "user": views.serialize_user(context.instance, event.user),
            "created_at": event.created_at,
            "state": event.state,
            "resource_type": issuable.TYPE,
            "resource_id": issuable.id,
        }

    return context.paginate(issuable.state_events, serialize_event)


@register_api_route("POST", "PROJECT/issues")
def create_issue(context: RequestContext) -> Json:
    context.require_string("title")
    return views.serialize_issuable_details(
        issuables.create_issue(context.project, context.user, parse_edit(context, is_issue=True)), context.user
    )


@register_api_route("GET", "ISSUE/(?P<relation>closed_by|related_merge_requests)", reads_code=True)
def list_issue_merge_requests(context: RequestContext) -> Any:
    issue = context.issue
    project = context.project

    def is_related(mr: MergeRequest) -> bool:
        if issue in pushes.find_closed_issues(project, pushes.list_closing_texts(mr)):
            return True
        words = f"{mr.title} {mr.description}".replace(".", " ").replace(",", " ").split()
        return context.path_parameters["relation"] != "closed_by" and issue.reference in words

    return context.paginate(list(filter(is_related, project.merge_requests.values())), views.serialize_issuable)


@register_api_route("GET", "ISSUE/links")
def list_issue_links(context: RequestContext) -> list[Json]:
    links = list(context.issue.links.items())
    return [
        views.serialize_issuable(linked_issue) | {"issue_link_id": link_id, "link_type": link_type}
        for link_id, (linked_issue, link_type) in links
        if linked_issue.is_visible_to(context.viewer)
    ]


def _serialize_link(source: Issue, target: Issue, link_type: str) -> Json:
    return {
        "source_issue": views.serialize_issuable(source),
        "target_issue": views.serialize_issuable(target),
        "link_type": link_type,
    }


@register_api_route("POST", "ISSUE/links", min_access_level=GUEST)
def create_issue_link(context: RequestContext) -> Json:
    issue = context.issue
    link_type = context.get_choice("link_type", list(INVERSE_LINK_TYPES), "relates_to")
    context.require_string("target_issue_iid")
    target_issue = context.find_project(context.require_string("target_project_id")).issues.get(
        context.get_integer("target_issue_iid") or 0
    )
    if target_issue is None or target_issue is issue or not target_issue.is_visible_to(context.user):
        raise build_not_found_error()
    if link_type != "relates_to" and not context.instance.settings.premium:
        raise Refusal(403, "Blocked issues not available for current license")
    if any(linked is target_issue for linked, _ in issue.links.values()):
        raise Refusal(409, "Issue(s) already assigned")
    link_id = context.instance.allocate_id("link")
    issue.links[link_id], target_issue.links[link_id] = (
        (target_issue, link_type),
        (issue, INVERSE_LINK_TYPES[link_type]),
    )
    add_system_note(issue, context.user, f"marked this issue as related to {target_issue.reference}")
    add_system_note(target_issue, context.user, f"marked this issue as related to {issue.reference}")
    return _serialize_link(issue, target_issue, link_type) | {"id": link_id}


@register_api_route("DELETE", "ISSUE/links/#link", min_access_level=GUEST)
def delete_issue_link(context: RequestContext) -> Json:
    target_issue, link_type = require_found(context.issue.links.pop(context.get_path_id("link"), None))
    del target_issue.links[context.get_path_id("link")]
    return _serialize_link(context.issue, target_issue, link_type)
