"""Routes an event to the jobs that it requests, or to the reason why it requests none.

An event is only a hint. Each job validates its causes in GitLab, so a wrong route costs requests and no model usage.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from kit_core.domain.causes import STATUS_TURN, Cause, CommitPayload, NotePayload, PipelinePayload
from kit_core.domain.config import Config
from kit_core.domain.events import BranchPushed, Event, IssuableChanged, IssuableEvent, NoteWritten, PipelineChanged
from kit_core.domain.jobs import JobKind, JobRequest, Routing
from kit_core.domain.paths import SLOPKIT_DIRECTORY
from kit_core.domain.reasons import Reason, ReasonCode
from kit_core.domain.status import (
    DESIGN_APPROVED_LABEL,
    KINDS_BY_LABEL,
    ROLE_FLOWS,
    STATUSES_BY_LABEL,
    Kind,
    Status,
    get_responsible_role,
)
from kit_core.policy.job_requests import (
    SPLIT_FLOWS,
    build_default_branch_request,
    build_halt_request,
    build_notes_request,
    build_reconcile_request,
    build_split_request,
    build_sync_request,
    build_turn_request,
)
from kit_core.text.mentions import has_bot_name, parse_mentions

NOTE_DEBOUNCE_SECONDS = 3.0  # so that the comments of one review start one run
MERGE_DEBOUNCE_SECONDS = 10.0
_FINISHED_PIPELINE_STATUSES = ("success", "failed", "canceled", "skipped", "manual")


@dataclass(frozen=True)
class RoutingConfig:
    """What routing needs to know of a project. All of it is stored, so the acceptor makes no GitLab request."""

    roles: frozenset[str] = frozenset()  # the project's own roles
    kinds_only: bool = False
    own_account_ids: frozenset[int] = frozenset()
    config: Config = field(default_factory=Config)
    default_branch: str | None = None

    @property
    def all_roles(self) -> list[str]:
        return [*ROLE_FLOWS, *sorted(self.roles - ROLE_FLOWS.keys())]


def route_event(event: Event, routing_config: RoutingConfig) -> Routing:
    if type(event) is Event:
        return Routing(Reason(ReasonCode.IRRELEVANT_EVENT, summary=event.summary))
    if (project_id := event.project_id) is None:
        return Routing(Reason(ReasonCode.NO_PROJECT))
    if isinstance(event, PipelineChanged):
        return _route_pipeline(project_id, event, routing_config)
    if isinstance(event, IssuableChanged):
        if event.issuable.is_merge_request:
            routing = _route_merge_request_change(project_id, event, routing_config)
        else:
            routing = _route_issue_change(project_id, event, routing_config)
        return replace(routing, expired_key_prefixes=_list_expired_key_prefixes(event))
    if isinstance(event, NoteWritten) and event.is_internal:
        return Routing(Reason(ReasonCode.INTERNAL_NOTE))
    if bot_reason := _get_bot_reason(event, routing_config):
        return Routing(bot_reason)
    if isinstance(event, NoteWritten):
        routing = _route_note(project_id, event, routing_config)
        return Routing(routing.reason, (*routing.jobs, *_build_export_requests(project_id, event, routing_config)))
    assert isinstance(event, BranchPushed)
    return _route_push(project_id, event, routing_config)


def _is_own_event(event: Event, routing_config: RoutingConfig) -> bool:
    author_id = event.author_id if isinstance(event, NoteWritten) else None
    return not routing_config.own_account_ids.isdisjoint((author_id, event.actor and event.actor.id))


def _get_bot_reason(event: Event, routing_config: RoutingConfig) -> Reason | None:
    """Return the reason to ignore `event` if its actor is a bot."""
    if _is_own_event(event, routing_config):
        return Reason(ReasonCode.OWN_ACCOUNT)
    if event.actor and has_bot_name(event.actor):
        return Reason(ReasonCode.BOT_ACCOUNT, username=event.actor.username)
    return None


def _is_workflow_label(label: str) -> bool:
    return label in KINDS_BY_LABEL or label in STATUSES_BY_LABEL


def _list_expired_key_prefixes(event: IssuableChanged) -> tuple[str, ...]:
    return (
        *(f"label:{label}:" for label in event.removed_labels if _is_workflow_label(label)),
        *(f"unlabel:{label}:" for label in event.added_labels if label == Status.BLOCKED.label),
    )


def _infer_kind_and_status(
    event: IssuableEvent, routing_config: RoutingConfig, added_labels: Sequence[str] = ()
) -> tuple[Kind | None, Status | None]:
    """Infer both from the payload's labels, preferring the last of `added_labels`. No kind means unmanaged."""
    labels = (*reversed(added_labels), *(event.labels or ()))
    kind = next(filter(None, map(KINDS_BY_LABEL.get, labels)), None)
    status = next(filter(None, map(STATUSES_BY_LABEL.get, labels)), None)
    if Status.BLOCKED.label in labels and STATUSES_BY_LABEL.keys().isdisjoint(added_labels):
        status = Status.BLOCKED
    if kind is None and routing_config.kinds_only:
        return None, None
    return kind or (Kind.TASK if status else None), status


def _route_pipeline(project_id: int, event: PipelineChanged, routing_config: RoutingConfig) -> Routing:
    if event.status not in _FINISHED_PIPELINE_STATUSES:
        return Routing(Reason(ReasonCode.PIPELINE_UNFINISHED, status=event.status))
    if event.is_external and _is_own_event(event, routing_config):
        return Routing(Reason(ReasonCode.OWN_PIPELINE))
    cause = Cause(event.key, PipelinePayload(sha=event.sha, ref=event.ref, has_failed=event.status == "failed"))
    return Routing(Reason(ReasonCode.PIPELINE_FINISHED), (JobRequest(project_id, JobKind.PIPELINE, "ci", (cause,)),))


def _route_issue_change(project_id: int, event: IssuableChanged, routing_config: RoutingConfig) -> Routing:
    if bot_reason := _get_bot_reason(event, routing_config):
        return Routing(bot_reason)
    if Kind.TASK.label not in event.added_labels or event.is_work_item or not event.is_open:
        return Routing(Reason(ReasonCode.ISSUE_NOT_LABELED))
    cause = Cause(f"label:{Kind.TASK.label}:{event.timestamp}")
    request = JobRequest(project_id, JobKind.ISSUE_TO_TASK, str(event.issuable), (cause,))
    return Routing(Reason(ReasonCode.ISSUE_LABELED), (request,))


def _route_merge_request_change(project_id: int, event: IssuableChanged, routing_config: RoutingConfig) -> Routing:
    kind, status = _infer_kind_and_status(event, routing_config, event.added_labels)
    if event.action in ("merge", "close"):
        return _route_merge_request_end(project_id, event, routing_config, kind)
    if not event.is_open:
        return Routing(Reason(ReasonCode.NOT_OPEN, subject="the merge request"))

    bot_reason = _get_bot_reason(event, routing_config)
    routing = Routing(bot_reason or Reason(ReasonCode.NO_RELEVANT_CHANGE))
    if kind and event.new_head:
        # After the bot's own push, the job that pushed is still updating the merge request.
        delay_seconds = NOTE_DEBOUNCE_SECONDS if _is_own_event(event, routing_config) else 0
        key = f"head:{event.new_head}:{event.timestamp}"
        request = build_reconcile_request(project_id, event.issuable, key, delay_seconds=delay_seconds)
        routing = Routing(Reason(ReasonCode.NEW_COMMITS), (request,))
    if bot_reason:
        label_routing = _route_bot_labels(project_id, event)
    else:
        label_routing = _route_user_change(project_id, event, routing_config, kind, status)
    return Routing(label_routing.reason, routing.jobs + label_routing.jobs) if label_routing else routing


def _route_bot_labels(project_id: int, event: IssuableChanged) -> Routing | None:
    """Request that `status::blocked` be restored if a bot removed it or added another status."""
    blocked_label = Status.BLOCKED.label
    added_labels = list(filter(_is_workflow_label, event.added_labels))
    has_second_status = added_labels and blocked_label not in added_labels and blocked_label in (event.labels or ())
    if blocked_label not in event.removed_labels and not has_second_status:
        return None
    key = f"unlabel:{blocked_label}:bot:{','.join(added_labels)}:{event.timestamp}"
    request = build_reconcile_request(project_id, event.issuable, key)
    return Routing(Reason(ReasonCode.BOT_CHANGED_BLOCKED_STATUS), (request,))


def _route_user_change(
    project_id: int, event: IssuableChanged, routing_config: RoutingConfig, kind: Kind | None, status: Status | None
) -> Routing | None:
    added_labels = list(filter(_is_workflow_label, event.added_labels))
    removed_labels = [
        label
        for label in event.removed_labels
        if label in KINDS_BY_LABEL or (label in STATUSES_BY_LABEL and (kind or not routing_config.kinds_only))
    ]
    is_design_approved = DESIGN_APPROVED_LABEL in event.added_labels
    if kind and added_labels:
        reason = Reason(ReasonCode.LABELS_ADDED, labels=", ".join(added_labels))
        key = f"label:{added_labels[-1]}:{event.timestamp}"
        if role := get_responsible_role(kind, status or Status.PLANNING):
            return Routing(reason, (build_turn_request(project_id, event.issuable, role, Cause(key, STATUS_TURN)),))
    elif removed_labels:
        reason = Reason(ReasonCode.LABELS_REMOVED, labels=", ".join(removed_labels))
        key = f"unlabel:{removed_labels[-1]}:{event.timestamp}"
    elif kind and (event.requires_reconciliation or event.action == "reopen" or is_design_approved):
        reason = Reason(ReasonCode.MERGE_REQUEST_CHANGED)
        key = f"{event.action}:{is_design_approved}:{event.revision}:{event.timestamp}"
    else:
        return None
    return Routing(reason, (build_reconcile_request(project_id, event.issuable, key),))


def _route_merge_request_end(
    project_id: int, event: IssuableChanged, routing_config: RoutingConfig, kind: Kind | None
) -> Routing:
    if not kind and (bot_reason := _get_bot_reason(event, routing_config)):
        return Routing(bot_reason)
    is_merged = event.action == "merge"
    requests = [build_halt_request(project_id, event.issuable, f"{event.action}:{event.timestamp}")] if kind else []
    if is_merged and event.target_branch == (event.default_branch or routing_config.default_branch):
        requests += _build_commit_requests(
            project_id,
            CommitPayload(sha=event.merged_sha or str(event.issuable)),
            routing_config,
            split_kinds=[kind] if kind in SPLIT_FLOWS else [],
            has_code_change=kind in (None, Kind.TASK),
        )
    code = ReasonCode.MERGE_REQUEST_ENDED if requests else ReasonCode.MERGE_REQUEST_ENDED_WITHOUT_WORK
    return Routing(Reason(code, state="merged" if is_merged else "closed"), tuple(requests))


def _build_commit_requests(
    project_id: int,
    commit: CommitPayload,
    routing_config: RoutingConfig,
    *,
    split_kinds: Iterable[Kind],
    has_code_change: bool,
) -> list[JobRequest]:
    """Return the jobs for a new `commit` of the default branch. A merge and its push are one cause."""
    cause = Cause(f"commit:{commit.sha}", commit)
    requests = [build_default_branch_request(project_id, cause)]
    requests += [build_split_request(project_id, kind, cause) for kind in split_kinds]
    if has_code_change and routing_config.config.docs != "off":
        requests.append(
            JobRequest(
                project_id, JobKind.DOCS, "docs", (cause,), role="documenter", delay_seconds=MERGE_DEBOUNCE_SECONDS
            )
        )
    return requests


def _route_push(project_id: int, event: BranchPushed, routing_config: RoutingConfig) -> Routing:
    if event.sha is None:
        return Routing(Reason(ReasonCode.BRANCH_DELETED))
    slopkit_paths = [path for path in event.paths or () if path.startswith(f"{SLOPKIT_DIRECTORY}/")]
    if event.branch != (event.default_branch or routing_config.default_branch):
        if event.paths is not None and not slopkit_paths:
            return Routing(Reason(ReasonCode.IRRELEVANT_PUSH))
        request = build_sync_request(project_id, event.branch, f"commit:{event.sha}")
        return Routing(Reason(ReasonCode.SLOPKIT_PUSH), (request,))
    file_names = {path.rpartition("/")[2].lower() for path in slopkit_paths}
    requests = _build_commit_requests(
        project_id,
        CommitPayload(sha=event.sha, before_sha=event.before_sha),
        routing_config,
        split_kinds=[kind for kind in SPLIT_FLOWS if f"{kind}.md" in file_names],
        has_code_change=event.paths is None or len(slopkit_paths) < len(event.paths),
    )
    return Routing(Reason(ReasonCode.DEFAULT_BRANCH_MOVED), tuple(requests))


def _build_export_requests(project_id: int, event: NoteWritten, routing_config: RoutingConfig) -> list[JobRequest]:
    """Return the job that copies a work item's comment to `notes.md`, if there is one."""
    if not event.is_work_item or event.is_from_api or routing_config.config.notes == "off":
        return []
    key = f"note:{event.note_id}"
    if event.is_edit:  # the timestamp distinguishes a return to an earlier text from a repeated delivery
        key += ":" + hashlib.sha256(f"{event.timestamp}\n{event.body}".encode(errors="replace")).hexdigest()[:16]
    return [build_notes_request(project_id, event.issuable, key)]


def _route_note(project_id: int, event: NoteWritten, routing_config: RoutingConfig) -> Routing:
    if event.is_edit:
        return Routing(Reason(ReasonCode.NOTE_EDITED))
    issuable, mentions = event.issuable, parse_mentions(event.body, routing_config.all_roles)
    requests: list[JobRequest] = []
    if mentions.command is not None or (mentions.misspelled_roles and not mentions.roles):
        cause = _build_note_cause(event, is_direct=False)
        requests.append(JobRequest(project_id, JobKind.COMMAND, issuable.command_lane, (cause,), is_mention=True))
        if not event.is_open or not mentions.roles:
            return Routing(Reason(ReasonCode.NOTE_HAS_COMMAND), tuple(requests))
    if not event.is_open:
        return Routing(Reason(ReasonCode.NOT_OPEN, subject=issuable))
    if mentions.roles:
        cause = _build_note_cause(event, is_direct=True)
        if issuable.is_merge_request:
            requests += [build_turn_request(project_id, issuable, role, cause) for role in mentions.roles]
        else:
            requests.append(JobRequest(project_id, JobKind.ISSUE_TO_TASK, str(issuable), (cause,), is_mention=True))
        names = ", ".join(f"@kit-{role}" for role in mentions.roles)
        return Routing(Reason(ReasonCode.NOTE_MENTIONS_ROLES, mentions=names), tuple(requests))
    if not issuable.is_merge_request:
        return Routing(Reason(ReasonCode.ISSUE_NOTE_WITHOUT_ROLE))
    if mentions.has_user_mention:
        return Routing(Reason(ReasonCode.NOTE_FOR_USERS))
    return _route_unaddressed_note(project_id, event, routing_config)


def _route_unaddressed_note(project_id: int, event: NoteWritten, routing_config: RoutingConfig) -> Routing:
    """Route a note with no mention to the status's role, and to the roles that it may answer."""
    kind, status = _infer_kind_and_status(event, routing_config)
    roles = [get_responsible_role(kind, status), event.previous_role] if kind else []
    causes = {role: _build_note_cause(event, is_direct=False) for role in roles if role}
    if event.thread_role:
        causes[event.thread_role] = _build_note_cause(event, is_direct=True)
    requests = []
    if not event.is_from_api and (kind or event.is_in_thread):  # only the API tells which role the note follows
        requests.append(build_reconcile_request(project_id, event.issuable, f"note:{event.note_id}"))
    for role, cause in causes.items():
        requests.append(
            build_turn_request(project_id, event.issuable, role, cause, delay_seconds=NOTE_DEBOUNCE_SECONDS)
        )
    if causes:
        return Routing(Reason(ReasonCode.NOTE_FOR_ROLES, roles=" and the ".join(causes)), tuple(requests))
    return Routing(
        Reason(ReasonCode.NOTE_MAY_ANSWER_AGENT if requests else ReasonCode.NOTE_WITHOUT_ROLE), tuple(requests)
    )


def _build_note_cause(event: NoteWritten, *, is_direct: bool) -> Cause[NotePayload]:
    return Cause(f"note:{event.note_id}", NotePayload(note_id=event.note_id, is_direct=is_direct))
