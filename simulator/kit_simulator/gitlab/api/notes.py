"""Endpoints for notes, discussions, draft notes and award emoji."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from kit_simulator.gitlab import payloads
from kit_simulator.gitlab.actions import notes, reviews
from kit_simulator.gitlab.api import views
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import build_not_found_error, build_unauthorized_error
from kit_simulator.gitlab.model import Award, DraftNote, Note
from kit_simulator.gitlab.routing import RequestContext, build_json_response, register_api_route, require_found

NOTE_PATH = "ISSUABLE(?:/discussions/:discussion)?/notes/#note"
AWARDS_PATH = "ISSUABLE(?:/notes/#note)?/award_emoji"


def _get_path_note(context: RequestContext) -> Note:
    note = context.issuable.notes.get(context.get_path_id("note"))
    return require_found(note if note and note.is_visible_to(context.user) else None, "Note")


def _get_path_discussion(context: RequestContext) -> list[Note]:
    return notes.get_discussion(context.issuable, context.path_parameters["discussion"], context.user)


def _serialize_discussion(thread: list[Note]) -> Json:
    first_note = thread[0]
    resolution = {"resolved": all(note.resolved_at for note in thread)} if first_note.resolvable else {}
    body = {
        "id": first_note.discussion_id,
        "individual_note": first_note.type is None,
        "resolvable": first_note.resolvable,
    }
    return body | resolution | {"notes": [views.serialize_note(note) for note in thread]}


def _post_note(context: RequestContext, serialize: Callable[[Note], Json], **options: Any) -> Any:
    """Post the `body` parameter and serialize the note. Respond with 202 if the body had only quick actions."""
    head_sha = context.get_string("merge_request_diff_head_sha")
    result = notes.post_note(
        context.issuable, context.user, context.require_string("body"), head_sha=head_sha, **options
    )
    if result.note:
        return serialize(result.note)
    summary = [f"Applied /{name}." for name in result.commands]
    return build_json_response({"commands_changes": dict.fromkeys(result.commands, True), "summary": summary}, 202)


@register_api_route("GET", "ISSUABLE/notes")
def list_notes(context: RequestContext) -> Any:
    user = context.user
    column = context.get_choice("order_by", ("updated_at",), "created_at")
    activity = context.get_choice("activity_filter", ("only_comments", "only_activity"), "all_notes")
    rows = list(context.issuable.notes.values())
    if activity != "all_notes":
        rows = [note for note in rows if note.system == (activity == "only_activity")]
    rows.sort(
        key=lambda note: (getattr(note, column), note.id),
        reverse=context.get_choice("sort", ("asc",), "desc") == "desc",
    )
    return context.paginate(rows, views.serialize_note, is_visible=lambda note: note.is_visible_to(user))


@register_api_route("POST", "ISSUABLE/notes")
def create_note(context: RequestContext) -> Any:
    return _post_note(
        context,
        views.serialize_note,
        internal=bool(context.get_boolean("internal") or context.get_boolean("confidential")),
    )


@register_api_route("GET", NOTE_PATH)
def get_note(context: RequestContext) -> Json:
    return views.serialize_note(_get_path_note(context))


@register_api_route("PUT", NOTE_PATH)
def update_note(context: RequestContext) -> Json:
    note = _get_path_note(context)
    if "discussion" in context.path_parameters and (resolved := context.get_boolean("resolved")) is not None:
        notes.set_resolved([note], context.user, resolved)
    else:
        notes.update_note(note, context.user, context.require_string("body"))
    return views.serialize_note(note)


@register_api_route("DELETE", NOTE_PATH)
def delete_note(context: RequestContext) -> None:
    notes.delete_note(_get_path_note(context), context.user)


@register_api_route("GET", "ISSUABLE/discussions")
def list_discussions(context: RequestContext) -> Any:
    user = context.user
    return context.paginate(
        list(context.issuable.discussions.values()),
        _serialize_discussion,
        is_visible=lambda thread: thread[0].is_visible_to(user),
    )


@register_api_route("POST", "ISSUABLE/discussions")
def create_discussion(context: RequestContext) -> Any:
    return _post_note(
        context, lambda note: _serialize_discussion([note]), thread=True, position=context.get_object("position")
    )


@register_api_route("GET", "ISSUABLE/discussions/:discussion")
def get_discussion(context: RequestContext) -> Json:
    return _serialize_discussion(_get_path_discussion(context))


@register_api_route("PUT", "ISSUABLE/discussions/:discussion")
def resolve_discussion(context: RequestContext) -> Json:
    context.require_string("resolved")
    notes.set_resolved(_get_path_discussion(context), context.user, bool(context.get_boolean("resolved")))
    return _serialize_discussion(_get_path_discussion(context))


@register_api_route("GET", "ISSUABLE/discussions/:discussion/notes")
def list_replies(context: RequestContext) -> list[Json]:
    return [views.serialize_note(note) for note in _get_path_discussion(context)]


@register_api_route("POST", "ISSUABLE/discussions/:discussion/notes")
def create_reply(context: RequestContext) -> Any:
    return _post_note(context, views.serialize_note, reply_to=context.path_parameters["discussion"])


def _serialize_draft(context: RequestContext, draft: DraftNote) -> Json:
    return {
        "id": draft.id,
        "author_id": draft.author.id,
        "merge_request_id": context.mr.id,
        "resolve_discussion": draft.resolve_discussion,
        "discussion_id": draft.discussion_id,
        "note": draft.body,
        "commit_id": None,
        "line_code": None,
        "position": draft.position,
    }


def _get_path_draft(context: RequestContext) -> DraftNote:
    draft = context.mr.drafts.get(context.get_path_id("draft"))
    return require_found(draft if draft and draft.author is context.user else None)


@register_api_route("GET", "MR/draft_notes")
def list_drafts(context: RequestContext) -> list[Json]:
    return [_serialize_draft(context, draft) for draft in context.mr.drafts.values() if draft.author is context.user]


@register_api_route("POST", "MR/draft_notes")
def create_draft(context: RequestContext) -> Json:
    mr = context.mr
    body = context.require_string("note")
    reply_to = context.get_string("in_reply_to_discussion_id")
    if reply_to:
        notes.get_discussion(mr, reply_to, context.user)
    position = notes.normalize_position(mr, raw_position) if (raw_position := context.get_object("position")) else None
    draft = DraftNote(
        context.instance.allocate_id("draft"),
        context.user,
        body,
        position,
        reply_to,
        bool(context.get_boolean("resolve_discussion")),
    )
    mr.drafts[draft.id] = draft
    return _serialize_draft(context, draft)


@register_api_route("GET PUT", "MR/draft_notes/#draft")
def get_or_update_draft(context: RequestContext) -> Json:
    draft = _get_path_draft(context)
    if context.request.method == "PUT":
        draft.body = context.get_string("note") or draft.body
    return _serialize_draft(context, draft)


@register_api_route("DELETE", "MR/draft_notes/#draft")
def delete_draft(context: RequestContext) -> None:
    del context.mr.drafts[_get_path_draft(context).id]


@register_api_route("PUT", "MR/draft_notes/#draft/publish")
def publish_draft(context: RequestContext) -> None:
    notes.publish_draft(context.mr, _get_path_draft(context))


@register_api_route("POST", "MR/draft_notes/bulk_publish")
def publish_drafts(context: RequestContext) -> None:
    mr = context.mr
    supports_reviewer_state = context.instance.settings.is_version_at_least(19, 2)
    state = context.get_choice("reviewer_state", list(reviews.REVIEW_NOTES), "") if supports_reviewer_state else ""
    notes.publish_drafts(mr, context.user)
    if supports_reviewer_state and (summary := context.get_string("note")):
        notes.post_note(mr, context.user, summary)
    if state:
        reviews.submit_review(mr, context.user, state)


def _get_path_awards(context: RequestContext) -> list[Award]:
    return _get_path_note(context).awards if "note" in context.path_parameters else context.issuable.awards


def _serialize_award(context: RequestContext, award: Award) -> Json:
    is_note_award = "note" in context.path_parameters
    return {
        "id": award.id,
        "name": award.name,
        "user": views.serialize_user(context.instance, award.user),
        "created_at": award.created_at,
        "updated_at": award.created_at,
        "awardable_id": context.get_path_id("note") if is_note_award else context.issuable.id,
        "awardable_type": "Note" if is_note_award else context.issuable.TYPE,
        "url": None,
    }


def _get_path_award(context: RequestContext) -> Award:
    return require_found(
        next((award for award in _get_path_awards(context) if award.id == context.get_path_id("award")), None),
        "Award Emoji",
    )


def _send_emoji_event(context: RequestContext, award: Award, event_type: str) -> None:
    note = _get_path_note(context) if "note" in context.path_parameters else None
    if not context.issuable.confidential and not (note and note.internal):
        context.instance.webhooks.dispatch_event(
            context.project,
            "emoji_events",
            partial(payloads.build_emoji_event, award, context.issuable, note, event_type),
        )


@register_api_route("GET", AWARDS_PATH)
def list_awards(context: RequestContext) -> Any:
    return context.paginate(_get_path_awards(context), partial(_serialize_award, context))


@register_api_route("GET", AWARDS_PATH + "/#award")
def get_award(context: RequestContext) -> Json:
    return _serialize_award(context, _get_path_award(context))


@register_api_route("POST", AWARDS_PATH)
def create_award(context: RequestContext) -> Json:
    awards = _get_path_awards(context)
    name = context.require_string("name")
    name = {"+1": "thumbsup", "-1": "thumbsdown"}.get(name, name)
    if not re.fullmatch(r"[a-z0-9_-]+", name):
        raise build_not_found_error("Award Emoji Name is not a valid emoji name")
    if any((award.name, award.user) == (name, context.user) for award in awards):
        raise build_not_found_error("Award Emoji Name has already been taken")
    awards.append(Award(context.instance.allocate_id("award"), name, context.user, context.instance.get_time()))
    _send_emoji_event(context, awards[-1], "award")
    return _serialize_award(context, awards[-1])


@register_api_route("DELETE", AWARDS_PATH + "/#award")
def delete_award(context: RequestContext) -> None:
    award = _get_path_award(context)
    if award.user is not context.user and not context.user.admin:
        raise build_unauthorized_error()
    _get_path_awards(context).remove(award)
    _send_emoji_event(context, award, "revoke")
