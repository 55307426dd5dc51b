"""Authorizes branch updates and applies their effects on merge requests, issues and webhooks."""

import html
import re
from collections.abc import Sequence
from functools import partial

from kit_simulator.gitlab import mergeability, payloads
from kit_simulator.gitlab.actions.timeline import add_system_note, send_issuable_event, set_state
from kit_simulator.gitlab.model import DRAFT_PREFIX, DiffVersion, Issue, MergeRequest, Project, Push
from kit_simulator.gitlab.repository import ZERO_SHA, Commit
from kit_simulator.gitlab.users import DEVELOPER, MAINTAINER, User

FORCE_PUSH_MESSAGE = "You are not allowed to force push code to a protected branch on this project."
_CLOSING_KEYWORDS = r"clos(?:e[sd]?|ing)|fix(?:e[sd]|ing)?|resolv(?:e[sd]?|ing)|implement(?:s|ed|ing)?"
_ISSUE_REFERENCE = r"(?:[\w./-]*#|https?://\S+?/-/(?:issues|work_items)/)\d{1,9}\b"
_CLOSING_PATTERN = re.compile(
    rf"(?i)\b(?:{_CLOSING_KEYWORDS}):? +((?:(?:issues? +)?{_ISSUE_REFERENCE}(?: *,? +and +| *,? *))+)"
)


def get_rejection_reason(project: Project, user: User, branch: str, old_sha: str, new_sha: str) -> str | None:
    """Return why `user` cannot update `branch` from `old_sha` to `new_sha`, or None. The caller checks force pushes."""
    if project.archived:
        return "You can't push code to an archived project."
    if project.get_access_level(user) < DEVELOPER:
        return "You are not allowed to push code to this project."
    if not project.repository.branches and project.get_access_level(user) < MAINTAINER:
        return "A default branch (e.g. main) does not yet exist for this project."
    if new_sha == ZERO_SHA and branch == project.default_branch:
        return "The default branch of a project cannot be deleted."
    if new_sha == ZERO_SHA and project.list_protections(branch):
        return "You can only delete protected branches using the web interface."
    if not project.can_push(user, branch, by_merging=old_sha == ZERO_SHA):
        return "You are not allowed to push code to protected branches on this project."
    return get_server_hook_rejection(project, user, branch)


def get_server_hook_rejection(project: Project, user: User, branch: str) -> str | None:
    fault = project.instance.faults.select_fault(("refuse_push",), branch, user=user)
    return str(fault.message) if fault else None


def can_force_push(project: Project, branch: str) -> bool:
    rules = project.list_protections(branch)
    return not rules or any(rule.allow_force_push for rule in rules)


def update_branch(project: Project, user: User, branch: str, sha: str, *, skip_ci: bool = False) -> None:
    """Point `branch` at `sha`, or delete it for `ZERO_SHA`, with the effects of a push."""
    old_sha = project.repository.branches.get(branch, ZERO_SHA)
    project.repository.set_ref(f"refs/heads/{branch}", sha)
    handle_branch_update(project, user, branch, old_sha, sha, skip_ci=skip_ci)


def handle_branch_update(
    project: Project,
    user: User,
    branch: str,
    old_sha: str,
    new_sha: str,
    *,
    sends_webhook: bool = True,
    skip_ci: bool = False,
) -> None:
    """Apply the effects of a completed ref update: webhooks, merge request updates, issue closing and listeners."""
    instance = project.instance
    repository = project.repository
    if project.default_branch not in repository.branches and new_sha != ZERO_SHA:
        repository.set_head(branch)
    if old_sha == ZERO_SHA and branch == project.default_branch:
        instance.protect_branch(project, branch)
    commits = _list_pushed_commits(project, branch, old_sha, new_sha)
    if sends_webhook:
        ref = f"refs/heads/{branch}"
        instance.webhooks.dispatch_event(
            project, "push_events", partial(payloads.build_push_event, project, user, ref, old_sha, new_sha, commits)
        )
    _update_merge_requests_by_target(project, user, branch, commits)
    if branch == project.default_branch:
        close_issues(project, user, [commit.message for commit in commits])
    for mr in list_open_merge_requests(project, branch):
        if new_sha == ZERO_SHA:
            set_state(mr, user, "closed")
        elif fault := instance.faults.select_fault(("lag_head",), branch):
            instance.background.start_task(partial(sync_with_source_branch, mr, user), fault)
        else:
            sync_with_source_branch(mr, user)
    if new_sha != ZERO_SHA:
        skip_ci |= bool(commits and re.search(r"(?i)\[(ci[ _-]skip|skip[ _-]ci)\]", commits[0].message))
        for listener in instance.push_listeners:
            listener(Push(project, user, branch, new_sha, skip_ci))


def list_open_merge_requests(project: Project, branch: str) -> list[MergeRequest]:
    """Return the open merge requests whose source is `branch` of `project`, including those in its upstream project."""
    targets = [project, *([project.forked_from] if project.forked_from else [])]
    return [
        mr
        for target in targets
        for mr in target.merge_requests.values()
        if mr.state == "opened" and mr.source_branch == branch and mr.source_project is project
    ]


def _list_pushed_commits(project: Project, branch: str, old_sha: str, new_sha: str) -> list[Commit]:
    if new_sha == ZERO_SHA:
        return []
    if old_sha == ZERO_SHA and branch != project.default_branch:
        old_sha = project.repository.branches[project.default_branch]
    return project.repository.list_commits(new_sha, *([] if old_sha == ZERO_SHA else [f"^{old_sha}"]), "--")


def _update_merge_requests_by_target(project: Project, user: User, branch: str, commits: list[Commit]) -> None:
    """Mark merge requests into `branch` as merged if `commits` has their head, or else refresh an affected diff."""
    pushed_shas = {commit.sha for commit in commits}
    for mr in list(project.merge_requests.values()):
        if mr.state != "opened" or mr.target_branch != branch:
            continue
        if mr.commits and mr.sha in pushed_shas:
            merge_shas = [commit.sha for commit in commits if mr.sha in commit.parents[1:]]
            mr.merge_commit_sha = merge_shas[-1] if merge_shas else None
            mark_merged(mr, user)
        elif any(commit.sha in pushed_shas for commit in mr.commits):
            build_version(mr)


def build_version(mr: MergeRequest) -> None:
    """Append a diff version for the current branch heads of `mr`, and refresh its mergeability."""
    head = mr.source_branch_sha
    target = mr.target_branch_sha
    repository = mr.project.repository
    if head:
        if mr.source_project is not mr.project:
            repository.fetch_refs(mr.source_project.repository, head)
        repository.set_ref(mr.head_ref, head)
        base = repository.find_merge_base(head, target) if target else None
        commits = repository.list_commits(head, f"^{target}", "--") if target else []
        diffs = repository.diff_commits(base or target, head) if target and commits else []
        mr.versions.append(
            DiffVersion(mr.instance.allocate_id("version"), mr.instance.get_time(), head, base, target, commits, diffs)
        )
    mergeability.refresh_mergeability(mr)


def sync_with_source_branch(mr: MergeRequest, user: User) -> None:
    """Update `mr` to the head of its source branch, with the system notes and the `update` webhook."""
    with mr.project.lock:
        if mr.state != "opened" or mr.prepared_at is None or mr.source_branch_sha in (None, mr.sha):
            return
        before = payloads.capture_snapshot(mr)
        oldrev = mr.sha
        known_shas = {commit.sha for commit in mr.commits}
        build_version(mr)
        mr.updated_at, mr.merge_error = mr.instance.get_time(), None
        mr.project.auto_merges.pop(mr, None)
        added_commits = [commit for commit in reversed(mr.commits) if commit.sha not in known_shas]
        if added_commits:
            rows = "".join(f"<li>{commit.sha[:8]} - {html.escape(commit.title)}</li>" for commit in added_commits)
            diff_url = f"{mr.web_url}/diffs?diff_id={mr.versions[-1].id}&start_sha={oldrev}"
            summary = f"added {len(added_commits)} commit{'s' * (len(added_commits) > 1)}"
            add_system_note(mr, user, f"{summary}\n\n<ul>{rows}</ul>\n\n[Compare with previous version]({diff_url})")
        draft_commits = [
            commit
            for commit in added_commits
            if DRAFT_PREFIX.match(commit.title) or re.search(r"(fixup|squash)! ", commit.title)
        ]
        if draft_commits and not mr.draft:
            mr.title = f"Draft: {mr.title}"
            add_system_note(mr, user, f"marked this merge request as **draft** from {draft_commits[0].sha}")
        send_issuable_event(mr, user, "update", before, oldrev or ZERO_SHA)


def mark_merged(mr: MergeRequest, user: User) -> None:
    mr.merged_by, mr.merged_at = user, mr.instance.get_time()
    mr.project.auto_merges.pop(mr, None)
    set_state(mr, user, "merged")
    close_issues(mr.project, user, list_closing_texts(mr))


def list_closing_texts(mr: MergeRequest) -> list[str]:
    """Return the texts in which GitLab searches for closing references when `mr` is merged."""
    if mr.target_branch != mr.project.default_branch:
        return []
    return [mr.title, mr.description or "", *(commit.message for commit in mr.commits)]


def find_closed_issues(project: Project, texts: Sequence[str]) -> list[Issue]:
    """Return the issues of `project` that `texts` reference with a closing keyword, as in `Closes #1`."""
    if not project.options["autoclose_referenced_issues"]:
        return []
    project_prefixes = (
        "#",
        f"{project.slug}#",
        f"{project.path}#",
        f"{project.web_url}/-/issues/",
        f"{project.web_url}/-/work_items/",
    )
    references = [
        ref
        for text in texts
        for reference_list in _CLOSING_PATTERN.findall(text)
        for ref in re.findall(_ISSUE_REFERENCE, reference_list)
    ]
    iids = [int(ref[len(prefix) :]) for ref in references if (prefix := ref.rstrip("0123456789")) in project_prefixes]
    return [project.issues[iid] for iid in dict.fromkeys(iids) if iid in project.issues]


def close_issues(project: Project, user: User, texts: Sequence[str]) -> None:
    for issue in find_closed_issues(project, texts):
        if issue.state == "opened":
            set_state(issue, user, "closed")
