"""A scenario is one task, with the actions of its users and the replies of its scripted agents."""

import itertools
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime

from kit_simulator.model import call_tool, reply_with_text
from tests.support.system_harness import call_set_status

ROLES = ("planner", "developer", "reviewer", "tester")
_COMMENT_SECTION = re.compile(
    r"(?:## Comments that ask for you|People have commented while you worked:)(.*?)(?=\n## |\Z)", re.DOTALL
)
_QUESTION = re.compile(r'thread="(\w+)">\n@kit-\w+ (Q\d+\?)')
_numbers = itertools.count(1)


@dataclass(frozen=True)
class RecordedVerdict:
    """A verdict that the model returned for `head`, in a turn of `status`."""

    role: str
    status: str
    head: str
    requested_status: str
    at: datetime


@dataclass(frozen=True)
class UserNote:
    """A user's `note`, which must get `reply_count` replies. A reply must contain `reply_text`."""

    note: object
    reply_count: int
    reply_text: str


@dataclass
class Scenario:
    """`behavior` selects the agents' replies.

    passing            every role passes the first commit
    one_rejection      the reviewer requires a second commit
    failing_test       the first commit fails the project's test
    blocked            the developer requests `blocked`
    endless_rejection  the reviewer rejects every commit
    """

    system: object
    behavior: str = "passing"
    name: str = field(default_factory=lambda: f"case{next(_numbers)}x")
    verdicts: list[RecordedVerdict] = field(default_factory=list)
    notes: list[UserNote] = field(default_factory=list)
    commits: list[str] = field(default_factory=list)  # those of users
    user_labels: list[str] = field(default_factory=list)
    intervention_count: int = 0  # users' pushes and changes of status

    def submit_work(self, origin="label", status=None):
        """Submit the task as a labelled merge request (`label`), an `issue` or a pushed task `file`. Returns self."""
        gitlab, project, user = self.system.gitlab, self.system.project, self.system.maintainer
        if origin == "issue":
            gitlab.add_issue(project, user, self.name, description="Do the work.", labels=["kit::task"])
            return self
        path = f".slopkit/plans/all/tasks/{self.name}/TASK.md" if origin == "file" else f"requests/{self.name}"
        self.commits.append(gitlab.commit(project, user, self.name, {path: f"# {self.name}\n\nDo the work.\n"}))
        if origin == "label":
            labels = ["kit::task", *([f"status::{status}"] if status else [])]
            gitlab.add_merge_request(project, user, self.name, f"Draft: {self.name}", labels=labels)
            self.intervention_count += bool(status)
        return self

    # The state in GitLab

    def _filter_by_title(self, issuables):
        return [issuable for issuable in list(issuables.values()) if self.name in issuable.title]

    @property
    def merge_requests(self):
        return self._filter_by_title(self.system.project.merge_requests)

    @property
    def issues(self):
        return self._filter_by_title(self.system.project.issues)

    @property
    def merge_request(self):
        return next(iter(self.merge_requests), None)

    @property
    def statuses(self):
        return _parse_statuses(self.merge_request.label_names if self.merge_request else ())

    @property
    def status_history(self):
        events = self.merge_request.label_events if self.merge_request else ()
        return _parse_statuses(event.label.name for event in events if event.action == "add")

    @property
    def has_terminal_status(self):
        return self.statuses in (["approved"], ["blocked"])

    # Users' actions

    def push_commit(self):
        system = self.system
        self.intervention_count += 1
        files = {f"users/{self.name}/{next(_numbers)}": "A user's work.\n"}
        sha = system.gitlab.commit(system.project, system.maintainer, self.merge_request.source_branch, files)
        self.commits.append(sha)

    def _post_note(self, text, *, reply_count, reply_text="", user=None):
        note = self.system.gitlab.add_note(self.merge_request, user or self.system.maintainer, text)
        self.notes.append(UserNote(note, reply_count, reply_text))

    def mention_role(self, role):
        question = f"Q{next(_numbers)}?"
        self._post_note(f"@kit-{role} {question}", reply_count=1, reply_text=f"On {question}")

    def mention_as_guest(self, role):
        self._post_note(f"@kit-{role} Q0?", reply_count=0, user=self.system.guest)

    def post_comment(self):
        self._post_note("A remark that needs no answer.", reply_count=0)

    def post_command(self):
        self._post_note("@kit status", reply_count=1)

    def add_label(self):
        self.user_labels.append(label := f"area-{next(_numbers) % 5}")
        self.system.gitlab.set_labels(self.merge_request, self.system.maintainer, add=[label])

    def set_status(self, status):
        self.intervention_count += 1
        self.system.gitlab.set_labels(self.merge_request, self.system.maintainer, add=[f"status::{status}"])

    def remove_blocked_label(self):
        self.intervention_count += 1
        self.system.gitlab.set_labels(self.merge_request, self.system.maintainer, remove=["status::blocked"])

    # Agents' replies

    def generate_reply(self, conversation):
        """Return the agent's next reply. It is derived from `conversation`, so a turn can be interrupted anywhere."""
        messages = _list_turn_messages(conversation)
        prompt = "\n## Next\n".join(message.text for message in messages if message.role == "user")
        answered_threads = {
            call.arguments["thread"]
            for message in messages
            for call in message.tool_calls
            if call.name == "reply" and "be posted" in call.result
        }
        for thread, question in _QUESTION.findall("".join(_COMMENT_SECTION.findall(prompt))):
            if thread not in answered_threads:
                return call_tool("reply", thread=thread, text=f"On {question} Yes.")
        match = re.search(r"The status is `(\S+)`, and you owe a verdict", prompt.rpartition("## Your turn")[2])
        if not match:
            return reply_with_text("NO_REPLY")
        role, status, head = conversation.role, match[1], re.findall(r"The checkout is on \S+ at (\w+)", prompt)[-1]
        has_run_shell = any(call.name == "shell" for call in conversation.tool_calls)
        if role == "developer" and self.behavior != "blocked" and not has_run_shell:
            command = self._build_commit_command(status, head, is_repair="The stage `test` failed" in prompt)
            return call_tool("shell", command=command)
        requested_status = self._choose_status(role, head, prompt)
        self.verdicts.append(RecordedVerdict(role, status, head, requested_status, datetime.now(UTC)))
        return call_set_status(requested_status, f"The {role} requests {requested_status} at {head}.")

    def _build_commit_command(self, status, head, *, is_repair):
        directory = f"src/{self.name}"
        if is_repair:
            return f"rm -f {directory}.bug; git add -A; git commit -m Repair; true"
        commands = [f"mkdir -p {directory}", f"echo work > {directory}/{head}"]
        if self.behavior == "failing_test" and status == "developing":
            commands.append(f"echo BUG > {directory}.bug")
        return "; ".join([*commands, "git add -A", f"git commit -m 'Work on {head}'", "true"])

    def _choose_status(self, role, head, prompt):
        match role:
            case "planner":
                return "developing"
            case "tester":
                return "approved"
            case "reviewer" if self._should_reject(head):
                return "changes-requested"
            case "reviewer":
                return "testing" if "- `testing`:" in prompt else "approved"
            case _:
                return "blocked" if self.behavior == "blocked" else "review"

    def _should_reject(self, head):
        if self.behavior == "one_rejection":  # each of the developer's commits adds one file
            return len(run_server_git(self.system, "ls-tree", head, f"src/{self.name}/")) < 2
        return self.behavior == "endless_rejection"


def _parse_statuses(labels):
    return [label.removeprefix("status::") for label in labels if label.startswith("status::")]


def _list_turn_messages(conversation):
    """Return the messages from the first prompt of the current turn on."""
    start_index = max(
        index
        for index, message in enumerate(conversation.messages)
        if message.role == "user" and "The checkout is on" in message.text
    )
    return conversation.messages[start_index:]


def run_server_git(system, *arguments):
    """Run git in the simulated GitLab's repository, and return the lines of its output."""
    return system.project.repository.run_git(*arguments)[1].decode().splitlines()
