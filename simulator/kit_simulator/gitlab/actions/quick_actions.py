"""Parses and interprets quick actions. A known command is removed from the text even if the user cannot run it."""

import re
from functools import partial

from markdown_it import MarkdownIt

from kit_simulator.gitlab.actions import merging, reviews
from kit_simulator.gitlab.actions.edits import Edit
from kit_simulator.gitlab.model import DRAFT_PREFIX, Award, Issuable, MergeRequest
from kit_simulator.gitlab.users import User

type Command = tuple[str, str]  # the name and the argument

_COMMAND_PATTERN = re.compile(r"/(\w+)(?: (.*?))?\s*")
_MARKDOWN = MarkdownIt("commonmark").enable("table").disable("inline")
_ALIASES = frozendict(
    {
        "labels": "label",
        "remove_label": "unlabel",
        "reviewer": "assign_reviewer",
        "request_review": "assign_reviewer",
        "remove_reviewer": "unassign_reviewer",
        "react": "award",
    }
)
# Accepted and removed, but the simulator stores nothing that they would change.
_IGNORED_COMMANDS = """
    cc subscribe unsubscribe todo done estimate remove_estimate spend spent remove_time_spent milestone
    remove_milestone due remove_due_date copy_metadata move clone duplicate relate
"""
_IMPLEMENTED_COMMANDS = """
    close reopen title label unlabel relabel assign unassign reassign lock unlock confidential award approve
    unapprove draft ready rebase merge target_branch assign_reviewer unassign_reviewer submit_review request_changes
"""
_KNOWN_COMMANDS = {*_IGNORED_COMMANDS.split(), *_IMPLEMENTED_COMMANDS.split(), *_ALIASES}


def extract_quick_actions(text: str) -> tuple[str, list[Command]]:
    """Return `text` as GitLab stores it, and the commands in its top-level paragraphs."""
    text = text.replace("\r", "")
    if not re.search(r"(?m)^/", text):
        return text.rstrip(), []
    lines = text.split("\n")
    commands_by_line = {}
    for token in _MARKDOWN.parse(text):
        if token.type == "paragraph_open" and token.level == 0 and token.map:
            for line_index in range(*token.map):
                if (match := _COMMAND_PATTERN.fullmatch(lines[line_index])) and (
                    name := match[1].lower()
                ) in _KNOWN_COMMANDS:
                    commands_by_line[line_index] = (_ALIASES.get(name, name), (match[2] or "").strip())
    remaining_lines = [line for line_index, line in enumerate(lines) if line_index not in commands_by_line]
    return "\n".join(remaining_lines).rstrip(), list(commands_by_line.values())


def apply_commands(
    issuable: Issuable, user: User, commands: list[Command], edit: Edit, head_sha: str | None = None
) -> list[str]:
    """Add the effects of `commands` to `edit`, and return the names of the commands that apply."""
    applied_names = []
    for name, argument in commands:
        if name == "award" and argument:
            award = Award(
                issuable.instance.allocate_id("award"), argument.strip(":"), user, issuable.instance.get_time()
            )
            edit.deferred_actions.append(partial(issuable.awards.append, award))
        elif name not in _IGNORED_COMMANDS.split() and not (
            (issuable.can_edit(user) and _apply_edit_command(issuable, name, argument, edit))
            or (issuable.can_set_metadata(user) and _apply_metadata_command(issuable, user, name, argument, edit))
            or (
                isinstance(issuable, MergeRequest)
                and _apply_merge_request_command(issuable, user, name, argument, edit, head_sha)
            )
        ):
            continue
        applied_names.append(name)
    return applied_names


def _apply_edit_command(issuable: Issuable, name: str, argument: str, edit: Edit) -> bool:
    """Add a command that needs `can_edit` to `edit`. Return whether it applies."""
    title = edit.title or issuable.title
    is_mr = isinstance(issuable, MergeRequest)
    match name:
        case "close" | "reopen" if issuable.state == ("opened" if name == "close" else "closed"):
            edit.state_event = name
        case "title" if argument:
            edit.title = argument
        case "confidential" if not is_mr:
            edit.confidential = True
        case "draft" if is_mr and not DRAFT_PREFIX.match(title):
            edit.title = f"Draft: {title}"
        case "ready" if is_mr and DRAFT_PREFIX.match(title):
            edit.title = DRAFT_PREFIX.sub("", title)
        case "target_branch" if is_mr and argument in issuable.project.repository.branches:
            edit.target_branch = argument
        case _:
            return False
    return True


def _apply_metadata_command(issuable: Issuable, user: User, name: str, argument: str, edit: Edit) -> bool:
    """Add a label, assignment or lock command to `edit`. Return whether it applies."""
    words = [quoted or bare for quoted, bare in re.findall(r'[~@]?(?:"([^"]+)"|([^\s,]+))', argument)]
    labels = [word for word in words if word in issuable.project.get_all_labels()]
    named_users = [member for word in words if (member := user if word == "me" else issuable.instance.find_user(word))]
    reviewers = list(issuable.reviewers) if isinstance(issuable, MergeRequest) else None
    allows_multiple_users = issuable.instance.settings.premium
    match name:
        case "label" if labels:
            edit.add_labels += labels
        case "unlabel" if labels or not argument:
            edit.remove_labels += labels or issuable.label_names
        case "relabel" if labels:
            edit.labels = labels
        case "assign" | "reassign" if named_users:
            edit.assignees = [*(issuable.assignees if allows_multiple_users and name == "assign" else []), *named_users]
        case "unassign" if issuable.assignees:
            edit.assignees = [member for member in issuable.assignees if named_users and member not in named_users]
        case "assign_reviewer" if named_users and reviewers is not None:
            edit.reviewers = [*(reviewers if allows_multiple_users else []), *named_users]
        case "unassign_reviewer" if reviewers:
            edit.reviewers = [member for member in reviewers if named_users and member not in named_users]
        case "lock" | "unlock":
            edit.discussion_locked = name == "lock"
        case _:
            return False
    return True


def _apply_merge_request_command(
    mr: MergeRequest, user: User, name: str, argument: str, edit: Edit, head_sha: str | None
) -> bool:
    """Add an approval, review, rebase or merge command to `edit.deferred_actions`. Return whether it applies."""

    def merge_or_enable_auto_merge() -> None:
        if merging.validate_merge(mr, user, head_sha, is_auto_merge=True):
            merging.enable_auto_merge(mr, user)
        else:
            merging.execute_merge(mr, user)

    can_approve = reviews.can_approve(mr, user) and user not in mr.approvals
    match name, argument:
        case ("approve", _) | ("submit_review", "approve") if can_approve:
            edit.deferred_actions.append(partial(reviews.add_approval, mr, user))
        case "unapprove", _ if user in mr.approvals:
            edit.deferred_actions.append(partial(reviews.revoke_approval, mr, user))
        case "submit_review", "" | "reviewed" | "requested_changes":
            edit.deferred_actions.append(partial(reviews.submit_review, mr, user, argument or "reviewed"))
        case "request_changes", _ if user in mr.reviewers:
            edit.deferred_actions.append(partial(reviews.submit_review, mr, user, "requested_changes"))
        case "rebase", _ if mr.source_project.can_push(user, mr.source_branch):
            edit.deferred_actions.append(partial(merging.rebase_source_branch, mr, user))
        case "merge", _ if head_sha and head_sha == mr.sha and merging.can_merge(mr, user):
            edit.deferred_actions.append(merge_or_enable_auto_merge)
        case _:
            return False
    return True
