"""Endpoints for project webhooks: settings, test deliveries, the delivery log and resending."""

import re
from datetime import timedelta
from typing import Any

import httpx

from kit_simulator.gitlab import payloads, webhooks
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal, build_parameter_error
from kit_simulator.gitlab.model import Hook, Issuable, Project
from kit_simulator.gitlab.repository import ZERO_SHA
from kit_simulator.gitlab.routing import RequestContext, register_api_route, require_found
from kit_simulator.gitlab.users import MAINTAINER, User
from kit_simulator.gitlab.webhooks import Delivery

# The API stores these triggers, but the simulator never sends their events.
UNIMPLEMENTED_TRIGGERS = ("wiki_page_events", "deployment_events", "releases_events", "feature_flag_events")
DEFAULT_OPTIONS: frozendict[str, Any] = frozendict(
    dict.fromkeys([*webhooks.EVENT_NAMES, *UNIMPLEMENTED_TRIGGERS], False),
    push_events=True,
    enable_ssl_verification=True,
)
STRING_OPTIONS = ("name", "description", "push_events_branch_filter")
MAX_MANUAL_DELIVERIES_PER_MINUTE = 5


def _get_path_hook(context: RequestContext) -> Hook:
    return require_found(context.project.hooks.get(context.get_path_id("hook")))


def _serialize_hook(hook: Hook) -> Json:
    token_flags = {"token_present": bool(hook.token), "signing_token_present": bool(hook.signing_token)}
    return {
        "id": hook.id,
        "url": hook.url,
        "project_id": hook.project.id,
        "created_at": hook.created_at,
        **dict.fromkeys(STRING_OPTIONS),
        **DEFAULT_OPTIONS,
        **hook.options,
        "alert_status": webhooks.get_alert_status(hook),
        "disabled_until": hook.disabled_until,
        "url_variables": [],
        "custom_headers": [],
        **(token_flags if hook.project.instance.settings.is_version_at_least(19, 0) else {}),
    }


def _save_hook(context: RequestContext, hook: Hook) -> Json:
    """Validate the request parameters, apply them to `hook`, store it and return its serialization."""
    url = context.get_string("url") or hook.url
    settings = context.instance.settings
    try:
        is_valid = httpx.URL(url).scheme in ("http", "https") and bool(httpx.URL(url).host)
    except httpx.InvalidURL:
        is_valid = False
    if not is_valid or (webhooks.is_local_url(url) and not settings.allow_local_webhooks):
        raise Refusal(422, "Invalid url given", key="error")
    signing_token = context.get_string("signing_token") if settings.is_version_at_least(19, 0) else None
    if signing_token and not re.fullmatch(r"whsec_[A-Za-z0-9+/]{43}=", signing_token):
        raise Refusal(422, {"signing_token": ["must be whsec_ followed by 32 bytes in base64"]})
    options: Json = {name: value for name in DEFAULT_OPTIONS if (value := context.get_boolean(name)) is not None}
    hook.options |= options | {name: context.get_string(name) for name in STRING_OPTIONS if name in context.values}
    # GitLab clears the secret token when the URL changes, unless the request includes a token.
    if "token" in context.values or url != hook.url:
        hook.token = context.get_string("token")
    hook.url = url
    if signing_token is not None:
        hook.signing_token = signing_token
    context.project.hooks[hook.id] = hook
    return _serialize_hook(hook)


@register_api_route("GET", "PROJECT/hooks", min_access_level=MAINTAINER)
def list_hooks(context: RequestContext) -> Any:
    return context.paginate(list(context.project.hooks.values()), _serialize_hook)


@register_api_route("POST", "PROJECT/hooks", min_access_level=MAINTAINER)
def create_hook(context: RequestContext) -> Json:
    return _save_hook(
        context,
        Hook(
            context.instance.allocate_id("hook"),
            context.project,
            context.require_string("url"),
            context.instance.get_time(),
            dict(DEFAULT_OPTIONS),
        ),
    )


@register_api_route("GET", "PROJECT/hooks/#hook", min_access_level=MAINTAINER)
def get_hook(context: RequestContext) -> Json:
    return _serialize_hook(_get_path_hook(context))


@register_api_route("PUT", "PROJECT/hooks/#hook", min_access_level=MAINTAINER)
def update_hook(context: RequestContext) -> Json:
    return _save_hook(context, _get_path_hook(context))


@register_api_route("DELETE", "PROJECT/hooks/#hook", min_access_level=MAINTAINER)
def delete_hook(context: RequestContext) -> None:
    del context.project.hooks[_get_path_hook(context).id]


def _build_test_payload(project: Project, user: User, trigger: str) -> Json:
    """Build the payload of GitLab's Test button: real project data, attributed to `user` and not marked as a test."""

    def get_newest(rows: list[Any], resource_name: str) -> Any:
        if not rows:
            raise Refusal(422, f"Ensure the project has {resource_name}.")
        return max(rows, key=lambda record: record.id)

    merge_requests = list(project.merge_requests.values())
    issues = list(project.issues.values())
    match trigger.removeprefix("confidential_"):
        case "push_events" | "tag_push_events":
            head_sha = project.repository.resolve_ref("HEAD")
            commits = project.repository.list_commits("-3", head_sha, "--") if head_sha else []
            ref = f"refs/heads/{project.default_branch}"
            before = commits[-1].sha if commits else ZERO_SHA
            event = payloads.build_push_event(project, user, ref, before, head_sha or ZERO_SHA, commits)
            sample_event = {key: value for key, value in event.items() if key not in ("user_username", "repository")}
            return event if head_sha else sample_event | {"project_id": 15, "project": event["project"] | {"id": 15}}
        case "merge_requests_events":
            return payloads.build_issuable_event(get_newest(merge_requests, "merge requests"), user, "open")
        case "issues_events":
            return payloads.build_issuable_event(get_newest(issues, "issues"), user, "open")
        case "note_events":
            issuables: list[Issuable] = [*merge_requests, *issues]
            notes = [note for issuable in issuables for note in issuable.notes.values() if not note.system]
            return payloads.build_note_event(get_newest(notes, "notes"), user, "create")
        case "pipeline_events":
            return payloads.build_pipeline_event(get_newest(list(project.pipelines.values()), "CI pipelines"))
        case "job_events":
            jobs = [job for pipeline in project.pipelines.values() for job in pipeline.jobs if not job.external]
            return payloads.build_job_event(get_newest(jobs, "CI jobs"))
    raise build_parameter_error("trigger does not have a valid value")


# The two routes that send a delivery do so without the project's lock, because the receiver may call the API.
@register_api_route("POST", "PROJECT/hooks/#hook/test/:trigger", min_access_level=MAINTAINER, holds_lock=False)
def send_test_delivery(context: RequestContext) -> Json:
    hook = _get_path_hook(context)
    trigger = context.path_parameters["trigger"]
    sender = context.instance.webhooks
    if trigger not in webhooks.EVENT_NAMES:
        raise build_parameter_error("trigger does not have a valid value")
    context.instance.enforce_rate_limit(("hook test", context.project, context.user), MAX_MANUAL_DELIVERIES_PER_MINUTE)
    with context.project.lock:
        body = sender.encode_payload(_build_test_payload(context.project, context.user, trigger))
    delivery = sender.send_delivery(Delivery(hook, trigger, body))
    if not delivery.is_successful:
        raise Refusal(422, delivery.error or delivery.response)
    return {"message": "201 Created"}


@register_api_route("POST", "PROJECT/hooks/#hook/events/#event/resend", min_access_level=MAINTAINER, holds_lock=False)
def resend_delivery(context: RequestContext) -> Json:
    original = require_found(
        next(
            (delivery for delivery in _list_recent_deliveries(context) if delivery.id == context.get_path_id("event")),
            None,
        )
    )
    context.instance.enforce_rate_limit(
        ("hook resend", context.project, context.user), MAX_MANUAL_DELIVERIES_PER_MINUTE
    )
    if original.url != original.hook.url:
        raise Refusal(422, "The hook URL has changed, and this log entry cannot be retried")
    return {"response_status": context.instance.webhooks.send_delivery(original).status}


def _list_recent_deliveries(context: RequestContext) -> list[Delivery]:
    hook = _get_path_hook(context)
    since = context.instance.get_time() - timedelta(days=7)
    return [
        delivery
        for delivery in context.instance.webhooks.deliveries[::-1]
        if delivery.hook is hook and (delivery.created_at or since) >= since
    ]


def _serialize_delivery(delivery: Delivery) -> Json:
    return {
        "id": delivery.id,
        "url": delivery.url,
        "trigger": delivery.trigger.replace("_events", "_hooks")
        .replace("requests", "request")
        .replace("issues", "issue"),
        "request_headers": {
            name: "[REDACTED]" if name == "X-Gitlab-Token" else value for name, value in delivery.headers.items()
        },
        "request_data": delivery.payload,
        "response_headers": delivery.response_headers,
        "response_body": delivery.response,
        "execution_duration": delivery.duration_seconds,
        "response_status": str(delivery.status or "internal error"),
        "created_at": delivery.created_at,
    }


@register_api_route("GET", "PROJECT/hooks/#hook/events", min_access_level=MAINTAINER)
def list_deliveries(context: RequestContext) -> Any:
    requested_statuses = set(context.get_strings("status") or [])
    status_classes = {2: "successful", 4: "client_failure", 5: "server_failure"}
    rows = [
        delivery
        for delivery in _list_recent_deliveries(context)
        if not requested_statuses
        or requested_statuses & {str(delivery.status), status_classes.get((delivery.status or 0) // 100)}
    ]
    return context.paginate(rows, _serialize_delivery, max_page_size=20)
