"""Endpoints only for merge requests: diffs, approvals, reviewers, rebasing and merging."""

from functools import partial
from typing import Any

from starlette.responses import PlainTextResponse

from kit_simulator.gitlab.actions import issuables, merging, pushes, reviews
from kit_simulator.gitlab.api import views
from kit_simulator.gitlab.api.issuables import parse_edit
from kit_simulator.gitlab.encoding import Json
from kit_simulator.gitlab.errors import Refusal, build_parameter_error, build_unauthorized_error
from kit_simulator.gitlab.model import DiffVersion, MergeRequest
from kit_simulator.gitlab.repository import FileDiff
from kit_simulator.gitlab.routing import RequestContext, build_json_response, register_api_route, require_found


@register_api_route("POST", "PROJECT/merge_requests")
def create_merge_request(context: RequestContext) -> Json:
    if missing := [name for name in ("title", "source_branch", "target_branch") if not context.get_string(name)]:
        raise build_parameter_error(", ".join(f"{name} is missing" for name in missing))
    target = context.find_project(key) if (key := context.get_string("target_project_id")) else context.project
    source_branch = context.require_string("source_branch")
    target_branch = context.require_string("target_branch")
    mr = issuables.create_merge_request(
        context.project, context.user, source_branch, target, target_branch, parse_edit(context, is_issue=False)
    )
    return views.serialize_issuable_details(mr, context.user)


def _truncate_diffs(context: RequestContext, diffs: list[FileDiff]) -> list[FileDiff]:
    return diffs[: context.instance.settings.diff_max_files]


@register_api_route("GET", "MR/diffs")
def list_diffs(context: RequestContext) -> Any:
    return context.paginate(
        _truncate_diffs(context, context.mr.diffs),
        partial(views.serialize_diff, unidiff=context.get_boolean("unidiff")),
    )


@register_api_route("GET", "MR/raw_diffs")
def get_raw_diffs(context: RequestContext) -> Any:
    return PlainTextResponse(
        "".join(
            f"diff --git a/{diff.old_path} b/{diff.new_path}\n{views.format_unified_diff(diff)}"
            for diff in context.mr.diffs
        )
    )


@register_api_route("GET", "MR/changes")
def get_changes(context: RequestContext) -> Json:
    mr = context.mr
    listed_diffs = [
        views.serialize_diff(diff, context.get_boolean("unidiff")) for diff in _truncate_diffs(context, mr.diffs)
    ]
    return views.serialize_issuable_details(mr, context.viewer) | {
        "changes": listed_diffs,
        "overflow": len(listed_diffs) < len(mr.diffs),
    }


def _serialize_version(mr: MergeRequest, version: DiffVersion) -> Json:
    has_overflow = len(version.diffs) > mr.instance.settings.diff_max_files
    return {
        "id": version.id,
        "head_commit_sha": version.head,
        "base_commit_sha": version.base,
        "start_commit_sha": version.start,
        "created_at": version.created_at,
        "merge_request_id": mr.id,
        "state": "overflow" if has_overflow else "collected" if version.diffs else "empty",
        "real_size": str(len(version.diffs)),
    }


@register_api_route("GET", "MR/versions")
def list_versions(context: RequestContext) -> Any:
    return context.paginate(context.mr.versions[::-1], partial(_serialize_version, context.mr))


@register_api_route("GET", "MR/versions/#version")
def get_version(context: RequestContext) -> Json:
    version = require_found(
        next((version for version in context.mr.versions if version.id == context.get_path_id("version")), None)
    )
    return _serialize_version(context.mr, version) | {
        "commits": [views.serialize_commit(context.project, commit) for commit in version.commits],
        "diffs": [
            views.serialize_diff(diff, context.get_boolean("unidiff"))
            for diff in _truncate_diffs(context, version.diffs)
        ],
    }


@register_api_route("GET", "MR/commits")
def list_commits(context: RequestContext) -> Any:
    return context.paginate(context.mr.commits, partial(views.serialize_commit, context.project))


@register_api_route("GET", "MR/reviewers")
def list_reviewers(context: RequestContext) -> Any:
    mr = context.mr
    return context.paginate(
        list(mr.reviewers),
        lambda user: {
            "user": views.serialize_user(context.instance, user),
            "state": mr.reviewers[user],
            "created_at": mr.created_at,
        },
    )


@register_api_route("GET", "MR/pipelines")
def list_pipelines(context: RequestContext) -> Any:
    return context.paginate(context.mr.pipelines, views.serialize_pipeline, default_page_size=15)


@register_api_route("GET", "MR/closes_issues")
def list_closed_issues(context: RequestContext) -> Any:
    issues = pushes.find_closed_issues(context.project, pushes.list_closing_texts(context.mr))
    return context.paginate(
        [issue for issue in issues if issue.is_visible_to(context.viewer)], views.serialize_issuable
    )


@register_api_route("GET", "MR/approvals")
def get_approvals(context: RequestContext) -> Json:
    mr = context.mr
    user = context.user
    body = {
        # The Community Edition leaves these two out, but python-gitlab needs them to keep the object's ID.
        "id": mr.id,
        "iid": mr.iid,
        "user_has_approved": user in mr.approvals,
        "user_can_approve": reviews.can_approve(mr, user) and user not in mr.approvals,
        "approved": bool(mr.approvals),
        "approved_by": [
            {"user": views.serialize_user(context.instance, approver), "approved_at": approved_at}
            for approver, approved_at in mr.approvals.items()
        ],
    }
    # Without approval rules, the paid editions report every merge request as approved.
    premium_fields = {"approved": True, "approvals_required": 0, "approvals_left": 0}
    return body | premium_fields if context.instance.settings.premium else body


@register_api_route("POST", "MR/approve")
def approve_merge_request(context: RequestContext) -> Any:
    merging.validate_head_sha(context.mr, context.get_string("sha"))
    reviews.add_approval(context.mr, context.user)
    return get_approvals(context)


@register_api_route("POST", "MR/unapprove")
def revoke_approval(context: RequestContext) -> Any:
    reviews.revoke_approval(context.mr, context.user)
    return get_approvals(context)


@register_api_route("PUT", "MR/reset_approvals")
def reset_approvals(context: RequestContext) -> Any:
    if not context.user.bot or not reviews.can_approve(context.mr, context.user):
        raise build_unauthorized_error()
    context.mr.approvals.clear()
    return build_json_response(202, 202)


@register_api_route("PUT", "MR/rebase")
def rebase_merge_request(context: RequestContext) -> Any:
    merging.rebase_source_branch(context.mr, context.user, skip_ci=bool(context.get_boolean("skip_ci")))
    return build_json_response({"rebase_in_progress": True}, 202)


@register_api_route("PUT", "MR/merge")
def accept_merge_request(context: RequestContext) -> Json:
    mr = context.mr
    user = context.user
    is_auto_merge = bool(context.get_boolean("auto_merge") or context.get_boolean("merge_when_pipeline_succeeds"))
    must_wait = merging.validate_merge(mr, user, context.get_string("sha"), is_auto_merge=is_auto_merge)
    mr.squash = mr.squash if (squash := context.get_boolean("squash")) is None else squash
    mr.should_remove_source_branch = context.get_boolean("should_remove_source_branch")
    mr.merge_message, mr.squash_message = (
        context.get_string("merge_commit_message"),
        context.get_string("squash_commit_message"),
    )
    if must_wait:
        merging.enable_auto_merge(mr, user)
    elif not merging.execute_merge(mr, user):
        raise Refusal(422, "Branch cannot be merged")
    return views.serialize_issuable_details(mr, user)


@register_api_route("POST", "MR/cancel_merge_when_pipeline_succeeds")
def cancel_auto_merge(context: RequestContext) -> Json:
    if not merging.can_merge(context.mr, context.user):
        raise build_unauthorized_error()
    if context.project.auto_merges.pop(context.mr, None) is None:
        raise Refusal(406, "Can't cancel the automatic merge")
    return {"status": "success"}
