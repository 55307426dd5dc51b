"""Endpoints for labels and label events."""

import re
from functools import partial
from typing import Any

from kit_simulator.gitlab.api import views
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal
from kit_simulator.gitlab.model import Label, LabelEvent, Project
from kit_simulator.gitlab.routing import RequestContext, register_api_route, require_found
from kit_simulator.gitlab.users import PLANNER

COLOR_NAMES = frozendict(red="#FF0000", green="#008000", blue="#0000FF", orange="#FFA500", gray="#808080")


def _serialize_label(label: Label) -> Json:
    return views.serialize_label(label) | {
        "subscribed": False,
        "priority": None,
        "is_project_label": isinstance(label.owner, Project),
    }


def _find_label(context: RequestContext, labels: dict[str, Label]) -> Label:
    """Return the label that the request identifies by ID or by name. An ID takes precedence."""
    key = context.path_parameters.get("label") or context.get_string("label_id") or context.require_string("name")
    return require_found(next((label for label in labels.values() if str(label.id) == key), labels.get(key)), "Label")


def _get_searchable_labels(context: RequestContext) -> dict[str, Label]:
    return (
        context.namespace.labels
        if context.get_boolean("include_ancestor_groups") is False
        else context.namespace.get_all_labels()
    )


def _parse_color(text: str) -> str:
    if not re.fullmatch(r"#([0-9a-fA-F]{3}){1,2}", color := COLOR_NAMES.get(text.lower(), text)):
        raise Refusal(400, {"color": ["must be a valid color code"]})
    return color


def _validate_new_name(context: RequestContext, name: str) -> str:
    name = name.strip()
    if not name or "," in name or len(name) > 255:
        raise Refusal(400, {"title": ["is invalid"]})
    if name in context.namespace.get_all_labels():
        raise Refusal(409, "Label already exists")
    return name


@register_api_route("GET", "NAMESPACE/labels")
def list_labels(context: RequestContext) -> Any:
    labels = _get_searchable_labels(context)
    search = (context.get_string("search") or "").lower()
    return context.paginate([labels[name] for name in sorted(labels) if search in name.lower()], _serialize_label)


@register_api_route("GET", "NAMESPACE/labels/:label")
def get_label(context: RequestContext) -> Json:
    return _serialize_label(_find_label(context, _get_searchable_labels(context)))


@register_api_route("POST", "NAMESPACE/labels", min_access_level=PLANNER)
def create_label(context: RequestContext) -> Json:
    name = context.require_string("name")
    color = context.require_string("color")
    return _serialize_label(
        context.instance.add_label(
            context.namespace, _validate_new_name(context, name), _parse_color(color), context.get_string("description")
        )
    )


@register_api_route("PUT", "NAMESPACE/labels(?:/:label)?", min_access_level=PLANNER)
def update_label(context: RequestContext) -> Json:
    labels = context.namespace.labels
    label = _find_label(context, labels)
    context.require_any("new_name", "color", "description", "priority")
    color = _parse_color(context.get_string("color") or label.color)
    name = context.get_string("new_name") or label.name
    if name != label.name:
        name = _validate_new_name(context, name)
        labels[name] = labels.pop(label.name)
    label.name, label.color = name, color
    label.description = context.get_string("description") if "description" in context.values else label.description
    return _serialize_label(label)


@register_api_route("DELETE", "NAMESPACE/labels(?:/:label)?", min_access_level=PLANNER)
def delete_label(context: RequestContext) -> None:
    namespace = context.namespace
    label = namespace.labels.pop(_find_label(context, namespace.labels).name)
    label.deleted = True
    for project in [project for project in list(context.instance.projects.values()) if namespace in project.hierarchy]:
        with project.lock:
            for issuable in [*project.issues.values(), *project.merge_requests.values()]:
                issuable.labels = [other for other in issuable.labels if other is not label]


def _serialize_label_event(context: RequestContext, event: LabelEvent) -> Json:
    return {
        "id": event.id,
        "user": None if event.user.username == "ghost" else views.serialize_user(context.instance, event.user),
        "created_at": event.created_at,
        "resource_type": context.issuable.TYPE,
        "resource_id": context.issuable.id,
        "label": None if event.label.deleted else views.serialize_label(event.label),
        "action": event.action,
    }


@register_api_route("GET", "ISSUABLE/resource_label_events")
def list_label_events(context: RequestContext) -> Any:
    return context.paginate(context.issuable.label_events, partial(_serialize_label_event, context))


@register_api_route("GET", "ISSUABLE/resource_label_events/#event")
def get_label_event(context: RequestContext) -> Json:
    return _serialize_label_event(
        context,
        require_found(
            next((event for event in context.issuable.label_events if event.id == context.get_path_id("event")), None)
        ),
    )
