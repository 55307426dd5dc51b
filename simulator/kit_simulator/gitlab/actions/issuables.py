"""Creates and updates issues and merge requests, including the quick actions in their descriptions."""

from functools import partial

from kit_simulator.gitlab.actions import edits, pushes, quick_actions
from kit_simulator.gitlab.actions.edits import Edit
from kit_simulator.gitlab.actions.timeline import send_issuable_event
from kit_simulator.gitlab.errors import Refusal, build_forbidden_error
from kit_simulator.gitlab.model import Issuable, Issue, MergeRequest, Project
from kit_simulator.gitlab.payloads import capture_snapshot
from kit_simulator.gitlab.users import DEVELOPER, User


def create_issue(project: Project, user: User, edit: Edit) -> Issue:
    if not project.options["issues_enabled"]:
        raise build_forbidden_error()
    now = project.instance.get_time()
    issue = Issue(id=0, iid=0, project=project, author=user, created_at=now, updated_at=now)
    _initialize_issuable(issue, user, edit)
    project.issues[issue.iid] = issue
    send_issuable_event(issue, user, "open")
    edits.run_deferred_actions(edit)
    return issue


def create_merge_request(
    source_project: Project, user: User, source_branch: str, target_project: Project, target_branch: str, edit: Edit
) -> MergeRequest:
    if source_project.get_access_level(user) < DEVELOPER or target_project.archived:
        raise build_forbidden_error()
    if target_project not in (source_project, source_project.forked_from):
        raise Refusal(422, ["Source project is not a fork of the target project"])
    instance = source_project.instance
    now = source_project.instance.get_time()
    mr = MergeRequest(
        id=0,
        iid=0,
        project=target_project,
        author=user,
        created_at=now,
        updated_at=now,
        source_project=source_project,
        source_branch=source_branch,
        target_branch=target_branch,
        squash=target_project.options["squash_option"] in ("always", "default_on"),
    )
    edits.validate_branches(mr, target_branch)
    if instance.settings.is_version_at_least(19, 0) and source_branch not in source_project.repository.branches:
        raise Refusal(400, {"source_branch": ["does not exist"]})
    _initialize_issuable(mr, user, edit)
    target_project.merge_requests[mr.iid] = mr
    if fault := instance.faults.select_fault(("lag_preparation",), source_branch):
        instance.background.start_task(partial(_prepare_merge_request, mr, edit), fault)
    else:
        _prepare_merge_request(mr, edit)
    return mr


def update_issuable(issuable: Issuable, user: User, edit: Edit) -> None:
    if not issuable.can_edit(user):
        raise build_forbidden_error()
    _interpret_description(issuable, user, edit)
    edits.apply_edit(issuable, user, edit)
    edits.run_deferred_actions(edit)


def _initialize_issuable(issuable: Issuable, user: User, edit: Edit) -> None:
    """Validate `edit`, then allocate the ID and IID of the new `issuable` and set its fields."""
    _interpret_description(issuable, user, edit)
    edits.validate_edit(edit)
    issuable.id, issuable.iid = (
        issuable.instance.allocate_id(issuable.KEY),
        issuable.instance.allocate_id(issuable.KEY, issuable.project),
    )
    edits.assign_fields(issuable, user, edit)


def _prepare_merge_request(mr: MergeRequest, edit: Edit) -> None:
    """Compute the first diff of `mr` and send its `open` webhook, which GitLab does in a background job."""
    with mr.project.lock:
        before = capture_snapshot(mr)
        pushes.build_version(mr)
        mr.prepared_at = mr.instance.get_time()
        send_issuable_event(mr, mr.author, "open", before)
        edits.run_deferred_actions(edit)


def _interpret_description(issuable: Issuable, user: User, edit: Edit) -> None:
    """Remove the quick actions from `edit.description` and add their effects to `edit`."""
    if edit.description is not None:
        edit.description, commands = quick_actions.extract_quick_actions(edit.description)
        quick_actions.apply_commands(issuable, user, commands, edit)
