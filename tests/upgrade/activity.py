"""Measures what the bot did for each case, in GitLab and at the model, between two points in time."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from tests.upgrade import gitlab_state
from tests.upgrade.agents import parse_case

STATUS_NOTE_MARKER = re.compile(r"<!-- kit \S*\bnote=status\b")


@dataclass
class Activity:
    """The default value means that the bot did nothing. Edits of the status note and gate statuses do not count."""

    requests: list = field(default_factory=list)  # the role of each model request
    statuses: list = field(default_factory=list)  # each status label that was added
    commit_count: int = 0
    note_count: int = 0
    approval_count: int = 0
    unapproval_count: int = 0
    issue_count: int = 0
    merge_request_count: int = 0


@dataclass
class MergeRequestState:
    state: str
    status: str
    approvers: list
    gate: str | None
    sha: str
    status_notes: list


@dataclass
class Phase:
    """Every attribute is keyed by case."""

    activities: dict = field(default_factory=lambda: defaultdict(Activity))
    prompts: dict = field(default_factory=lambda: defaultdict(list))
    notes: dict = field(default_factory=lambda: defaultdict(list))
    commit_subjects: dict = field(default_factory=lambda: defaultdict(list))
    merge_requests: dict = field(default_factory=dict)


class ActivityMonitor:
    def __init__(self, installation):
        self._installation, self._bot_name = installation, installation.bot.username
        self._known_keys, self._request_count = set(), 0
        self.initial_phase = self.finish_phase()

    def finish_phase(self):
        """Return what has happened since the previous call."""
        phase = Phase()
        requests = self._installation.agents.requests[self._request_count :]
        self._request_count += len(requests)
        for request in requests:
            phase.activities[request.case].requests.append(request.role)
            phase.prompts[request.case].append(request.text)
        for project in self._installation.gitlab.state.projects.values():
            state = gitlab_state.export_project(project)
            for issue in state["issues"]:
                activity = self._add_issuable(phase, issue)
                activity.issue_count += self._is_new("issue", issue["id"]) and issue["author"] == self._bot_name
            for merge_request in state["merge_requests"]:
                activity = self._add_issuable(phase, merge_request)
                is_new = self._is_new("merge_request", merge_request["id"])
                activity.merge_request_count += is_new and merge_request["author"] == self._bot_name
                case = parse_case(merge_request["title"])
                subjects = self._list_new_commits(project.merge_requests[merge_request["iid"]])
                activity.commit_count += len(subjects)
                phase.commit_subjects[case] += subjects
                phase.merge_requests.setdefault(case, _get_merge_request_state(merge_request, state["pipelines"]))
        return phase

    def _is_new(self, *key):
        is_new = key not in self._known_keys
        self._known_keys.add(key)
        return is_new

    def _add_issuable(self, phase, issuable):
        case = parse_case(issuable["title"])
        activity = phase.activities[case]
        for event in issuable["resource_label_events"]:
            is_status = event["action"] == "add" and event["label"].startswith("status::")
            if self._is_new("label_event", event["id"]) and is_status and event["user"] == self._bot_name:
                activity.statuses.append(event["label"].removeprefix("status::"))
        for note in issuable["notes"]:
            if not self._is_new("note", note["id"]) or note["author"] != self._bot_name:
                continue
            if note["system"]:
                activity.approval_count += note["body"] == "approved this merge request"
                activity.unapproval_count += note["body"] == "unapproved this merge request"
            elif not STATUS_NOTE_MARKER.search(note["body"]):
                activity.note_count += 1
                phase.notes[case].append(note["body"])
        return activity

    def _list_new_commits(self, merge_request):
        """Return the subjects of the bot's new commits, oldest first. A user who rebases becomes the committer."""
        return [
            commit.title
            for commit in reversed(merge_request.commits)
            if self._is_new("commit", commit.sha) and commit.committer.email != self._installation.maintainer.email
        ]


def _get_merge_request_state(merge_request, pipelines):
    sha = merge_request["diff_refs"]["head_sha"]
    jobs = [job for pipeline in pipelines if pipeline["sha"] == sha for job in pipeline["jobs"]]
    gates = sorted((job for job in jobs if job["name"] == "kit/gate"), key=lambda job: job["id"])
    statuses = [label.removeprefix("status::") for label in merge_request["labels"] if label.startswith("status::")]
    return MergeRequestState(
        state=merge_request["state"],
        status=" ".join(statuses),
        approvers=list(merge_request["approved_by"]),
        gate=gates[-1]["status"] if gates else None,
        sha=sha,
        status_notes=[note["body"] for note in merge_request["notes"] if STATUS_NOTE_MARKER.search(note["body"])],
    )
