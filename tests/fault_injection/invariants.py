"""Checks a finished run against the reliability guarantees, using the state of GitLab, the model and the host.

The product's database supplies only the attempts at jobs, and the jobs that remain in the queue. Each check yields
`(kind, description)` pairs. The kinds are:

    duplicate    an effect occurred more often than it was requested
    stalled      work did not reach a terminal status
    incorrect    the status disagrees with the status note, the approval or the branch
    unanswered   a mention or a command has no reply
    lost         a user's commit, label or status was overwritten
    unverified   a patch was approved without a verdict
    overlap      two workers acted in one lane at once
    exception    a job raised an exception
    leak         a lease, a process or a sandbox remains
"""

import asyncio
import itertools
import re
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

from kit_core.settings import load_settings
from kit_core.text.markers import parse_marker, strip_marker
from kit_worker.checkout import CheckoutManager, CheckoutSettings
from kit_worker.sandbox.backends.factory import create_sandbox_backend
from kit_worker.sandbox.settings import SandboxSettings
from tests.fault_injection.scenarios import run_server_git

CYCLE_LIMIT = 5
LOST_WORKER_TEXT = "Its worker stopped answering"
BLOCKED_NOTE_TEXT = "merge request is **blocked**"  # a reply to `@kit status` can also contain the last word
PROCESS_EXIT_TIMEOUT_SECONDS = 20  # `rm` deletes sandboxes in the background
FORWARD_STATUSES = ["planning", "developing", "review", "testing", "approved"]
_REWORK_STATUSES = ["changes-requested", "review"]
# The status history of each behavior if no user intervenes.
_EXPECTED_HISTORIES = frozendict(
    passing=FORWARD_STATUSES,
    failing_test=FORWARD_STATUSES,
    one_rejection=["planning", "developing", "review", *_REWORK_STATUSES, "testing", "approved"],
    blocked=["planning", "developing", "blocked"],
    endless_rejection=["planning", "developing", "review", *_REWORK_STATUSES * (CYCLE_LIMIT - 1), "blocked"],
)


def list_violations(harness):
    """Return a line of the form `kind: description` for each violation."""
    violations = [
        f"{kind}: {scenario.name} {scenario.merge_request}: {description}"
        for scenario in harness.scenarios
        for kind, description in _check_scenario(harness, scenario)
    ]
    for check in (_check_duplicates, _check_mutual_exclusion, _check_jobs, _check_host):
        violations += [f"{kind}: {description}" for kind, description in check(harness)]
    return violations


def _check_scenario(harness, scenario):
    if len(scenario.merge_requests) > 1 or len(scenario.issues) > 1:
        yield "duplicate", f"it has {scenario.merge_requests} and {scenario.issues}"
    if scenario.merge_request is None:
        yield "stalled", "no merge request was opened"
        return
    yield from _check_final_status(scenario)
    yield from _check_replies(scenario)
    yield from _check_effect_counts(scenario, harness.base_sha)
    yield from _check_user_changes(scenario)
    yield from _check_user_statuses(scenario)
    yield from _check_approvals(harness, scenario)


def _list_bot_notes(system, issuable):
    return [note for note in issuable.notes.values() if note.author is system.bot and not note.system]


def _list_blocked_notes(scenario):
    return [note for note in _list_bot_notes(scenario.system, scenario.merge_request) if BLOCKED_NOTE_TEXT in note.body]


def _list_lost_worker_notes(scenario):
    """Return the notes that block the merge request because its job lost too many workers."""
    return [note for note in _list_blocked_notes(scenario) if LOST_WORKER_TEXT in note.body]


def _check_final_status(scenario):
    system, merge_request, history = scenario.system, scenario.merge_request, scenario.status_history
    if not scenario.has_terminal_status:
        yield "stalled", f"its status is {scenario.statuses}, after {history}"
        return
    [status] = scenario.statuses
    note_bodies = [note.body for note in _list_bot_notes(system, merge_request)]
    status_notes = [body for body in note_bodies if parse_marker(body).get("note") == "status"]
    if not any(f"Kit Agency: {status}" in body and "is working" not in body for body in status_notes):
        yield "incorrect", f"it is {status}, and its status note is {status_notes}"
    if (system.bot in merge_request.approvals) != (status == "approved"):
        yield "incorrect", f"it is {status}, and its approvers are {list(merge_request.approvals)}"
    if status == "approved" and merge_request.draft:
        yield "incorrect", "it is approved and a draft"
    if status == "approved" and run_server_git(system, "ls-tree", merge_request.sha, f"src/{scenario.name}.bug"):
        yield "incorrect", "it is approved and fails the project's test"
    if status == "blocked" and not _has_valid_block_reason(scenario):
        yield "incorrect", f"it is blocked after {history}: {note_bodies[-1:]}"
    is_undisturbed = not scenario.intervention_count and not _list_lost_worker_notes(scenario)
    if is_undisturbed and history != _EXPECTED_HISTORIES[scenario.behavior]:
        yield "duplicate", f"no user intervened in the behavior {scenario.behavior}, and its statuses were {history}"


def _has_valid_block_reason(scenario):
    system, merge_request = scenario.system, scenario.merge_request
    last_event = next(event for event in reversed(merge_request.label_events) if event.label.name == "status::blocked")
    if last_event.user is not system.bot:
        return True
    reason = next((note.body for note in reversed(_list_blocked_notes(scenario))), "")
    if match := re.search(rf"failed (\d+) times. The last time: {LOST_WORKER_TEXT}", reason):
        query = "SELECT 1 FROM attempts WHERE lane = %s GROUP BY job_id HAVING count(*) > %s"
        return bool(system.execute_sql(query, merge_request.reference, int(match[1])))
    if "cycles of review and testing" in reason:
        earlier_statuses = reversed(scenario.status_history[:-1])
        counts_since_block = Counter(itertools.takewhile(lambda status: status != "blocked", earlier_statuses))
        return max(counts_since_block["review"], counts_since_block["testing"]) >= CYCLE_LIMIT
    return scenario.behavior == "blocked" and "The developer requests blocked" in reason


def _check_replies(scenario):
    for user_note in scenario.notes:
        replies = [reply.body for reply in scenario.merge_request.discussions[user_note.note.discussion_id][1:]]
        description = f"{user_note.note.body!r} has the replies {replies}"
        has_valid_reply = any(user_note.reply_text in body or LOST_WORKER_TEXT in body for body in replies)
        if len(replies) > user_note.reply_count:
            yield "duplicate", description
        elif user_note.reply_count and not has_valid_reply:
            yield "unanswered", description


def _check_effect_counts(scenario, base_sha):
    """Check that no effect occurred more often than the status history and the users' interventions requested."""
    system, merge_request = scenario.system, scenario.merge_request
    status_counts, intervention_count = Counter(scenario.status_history), scenario.intervention_count
    subjects = run_server_git(system, "log", "--format=%s", merge_request.source_branch_sha, f"^{base_sha}")
    work_commits = Counter(subject for subject in subjects if subject.startswith("Work on"))
    system_notes = Counter(
        note.body for note in merge_request.notes.values() if note.system and note.author is system.bot
    )
    rejection_count = status_counts["changes-requested"]
    for name, count, max_count in (
        ("developer commits", work_commits.total(), status_counts["developing"] + rejection_count),
        ("approvals", system_notes["approved this merge request"], 1 + intervention_count),
        ("requests for changes", system_notes["requested changes"], rejection_count + intervention_count),
        ("blocked notes", len(_list_blocked_notes(scenario)), 1 + intervention_count),
    ):
        if count > max_count:
            yield "duplicate", f"{count} {name}, where {max_count} is the maximum after {scenario.status_history}"
    for subject, count in work_commits.items():
        if count > 1:
            yield "duplicate", f"the commit {subject!r}"


def _check_user_changes(scenario):
    merge_request = scenario.merge_request
    for sha in set(scenario.commits) - set(
        run_server_git(scenario.system, "rev-list", merge_request.source_branch_sha)
    ):
        yield "lost", f"a user's commit {sha}"
    for label in set(scenario.user_labels) - set(merge_request.label_names):
        yield "lost", f"a user's label {label}"


def _check_user_statuses(scenario):
    """Check that the bot removed a user's status only after that status's turn, or after a newer action of a user."""
    system, merge_request = scenario.system, scenario.merge_request
    events = [event for event in merge_request.label_events if event.label.name.startswith("status::")]
    push_times = [
        note.created_at for note in merge_request.notes.values() if note.system and note.author is system.maintainer
    ]
    for index, event in enumerate(events):
        later_events = events[index + 1 :]
        removal = next((later for later in later_events if later.label is event.label), None)
        if event.user is system.bot or event.action != "add" or not removal or removal.user is not system.bot:
            continue
        status = event.label.name.removeprefix("status::")
        cause_times = [later.created_at for later in later_events if later.user is not system.bot]
        if status != "blocked":
            cause_times += [verdict.at for verdict in scenario.verdicts if verdict.status == status]
            cause_times += [note.created_at for note in _list_lost_worker_notes(scenario)]
        if status in ("testing", "approved"):
            cause_times += push_times
        if not any(event.created_at <= cause_time <= removal.created_at for cause_time in cause_times):
            yield "lost", f"a user's status {status}, in {scenario.status_history}"


def _check_approvals(harness, scenario):
    """Check that each approved commit has the patch of a commit that an agent had approved by then."""
    system, merge_request = harness.system, scenario.merge_request
    path = f"/merge_requests/{merge_request.iid}/approve"
    approvals = [(write.values["sha"], write.at) for write in harness.recorder.writes if write.path.endswith(path)]
    if system.bot in merge_request.approvals:
        approvals.append((merge_request.source_branch_sha, datetime.now(UTC)))

    def get_patch(sha):
        """Return the diff of `sha` against the target branch as it was before the merge."""
        target_shas = [
            push.sha
            for push in harness.pushes
            if push.branch == merge_request.target_branch and push.sha != merge_request.sha
        ]
        if merge_request.merge_commit_sha in target_shas:
            target_shas = target_shas[: target_shas.index(merge_request.merge_commit_sha)]
        target_sha = target_shas[-1] if target_shas else harness.base_sha
        return run_server_git(system, "diff", f"{target_sha}...{sha}", "--", ":!*notes.md")

    for sha, approved_at in approvals:
        passed_heads = {
            verdict.head
            for verdict in scenario.verdicts
            if verdict.requested_status == "approved" and verdict.at <= approved_at
        }
        if sha[:12] not in passed_heads and get_patch(sha) not in map(get_patch, passed_heads):
            yield "unverified", f"{sha} was approved, and only {passed_heads} had passed"


def _get_note_identity(issuable, note):
    """Return a text that is equal for two notes of `issuable` only if one duplicates the other."""
    marker, first_note = parse_marker(note.body), issuable.discussions[note.discussion_id][0]
    if marker.get("note") == "status":
        return "the status note"
    prefix = "" if first_note is note else f"under note {first_note.id}: "
    # A merge request can be blocked twice with the same text. `_check_effect_counts` limits those notes.
    return prefix + (marker["key"] if BLOCKED_NOTE_TEXT in note.body and "key" in marker else strip_marker(note.body))


def _check_duplicates(harness):
    system = harness.system
    issuables = [*system.project.merge_requests.values(), *system.project.issues.values()]
    counts = Counter(
        f"{_get_note_identity(issuable, note)!r} on {issuable.TYPE} {issuable.iid}"
        for issuable in issuables
        for note in _list_bot_notes(system, issuable)
    )
    counts.update(f"the {issuable.TYPE} {issuable.title.removeprefix('Draft: ')!r}" for issuable in issuables)
    counts.update(f"the push of {push.sha} to {push.branch}" for push in harness.pushes if push.user is system.bot)
    for description, count in counts.items():
        if count > 1:
            yield "duplicate", f"{count} times {description}"


def _can_write_to_lane(attempt, lane):
    """Return whether `attempt` may write to the merge request of `lane`, which is None for any other write."""
    return lane in (None, attempt["lane"].removeprefix("commands")) or "!" not in attempt["lane"]


def find_unfenced_writes(harness):
    """Return the writes during which their worker ran no job that may make them, by process id and lane."""
    merge_requests = harness.system.project.merge_requests.values()
    lanes_by_branch = {merge_request.source_branch: merge_request.reference for merge_request in merge_requests}
    attempts, unfenced_writes = harness.recorder.list_attempts(), {}
    for write in harness.recorder.writes:
        match = re.search(r"/merge_requests/(\d+)", write.path)
        lane = f"!{match[1]}" if match else lanes_by_branch.get(write.values.get("branch") or write.values.get("ref"))
        if not any(
            attempt["pid"] == write.worker.pid
            and attempt["started_at"] <= write.at <= (attempt["ended_at"] or write.at)
            and _can_write_to_lane(attempt, lane)
            for attempt in attempts
        ):
            unfenced_writes.setdefault((write.worker.pid, lane), []).append(write)
    return unfenced_writes


def _check_mutual_exclusion(harness):
    last_attempts = {}
    for attempt in harness.recorder.list_attempts():
        previous = last_attempts.get(attempt["lane"])
        if previous and (previous["ended_at"] is None or previous["ended_at"] > attempt["started_at"]):
            yield "overlap", f"{previous} and {attempt}"
        last_attempts[attempt["lane"]] = attempt
    for (pid, lane), writes in find_unfenced_writes(harness).items():
        # GitLab cannot refuse a request that a worker was sending when it was suspended, so each suspension allows one.
        allowed_count = sum(worker.pid == pid for worker in harness.suspended_workers)
        if sum("award_emoji" not in write.kind for write in writes) > allowed_count:
            descriptions = [f"{write.kind} at {write.at}" for write in writes]
            yield "overlap", f"worker {pid} wrote to {lane} without a lease: {descriptions}"


def _check_jobs(harness):
    execute_sql = harness.system.execute_sql
    for job in execute_sql("SELECT id, lane, flow, error FROM jobs WHERE error NOT IN ('', %s)", LOST_WORKER_TEXT):
        yield "exception", str(job)
    for job in execute_sql(
        "SELECT id, lane, flow, state, reason FROM jobs WHERE state = 'running' OR lease_until > now()"
    ):
        yield "leak", f"the lease of {job}"


def _check_host(harness):
    deadline = time.monotonic() + PROCESS_EXIT_TIMEOUT_SECONDS
    while (commands := harness.processes.list_descendants()) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid, command in commands.items():
        yield "leak", f"the process {pid}: {command}"
    sandbox_settings = load_settings(SandboxSettings)
    for directory in harness.processes.host_directories:
        backend = create_sandbox_backend(sandbox_settings, directory)
        checkouts = CheckoutManager(backend, sandbox_settings, load_settings(CheckoutSettings), ())
        # The files of a killed worker's test run remain until a later garbage collection.
        asyncio.run(checkouts.collect_garbage(datetime.now(UTC) + timedelta(days=1), ()))
        for name in asyncio.run(backend.list_volumes()):
            if not name.startswith(("l-", "p-")):  # a lane's and a project's volumes are persistent
                yield "leak", f"the sandbox {name}"
