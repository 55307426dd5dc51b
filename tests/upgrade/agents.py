"""The model's script. It tells conversations apart by case name, so it does not depend on the wording of prompts.

Each issue, merge request, work item and flow input of the scenario has the text "Case <name>" in its title.
"""

import itertools
import re
from collections import defaultdict, deque
from dataclasses import dataclass

from kit_simulator.model import call_tool, combine_replies, reply_with_text

UNNAMED_CASE = "unnamed"


def format_title(case):
    return f"Case {case}"


def parse_case(text):
    match = re.search(r"\bCase ([a-z]+(?:-[a-z]+)*)", text)
    return match[1] if match else UNNAMED_CASE


def set_status(status, summary="Done."):
    return call_tool("mr_set_status", status=status, summary=summary)


def commit_file(path, content, subject):
    write = f"mkdir -p $(dirname {path}) && printf %s '{content}' > {path}"
    return call_tool("shell", command=f"{write} && git add -A && git commit -qm '{subject}'")


@dataclass(frozen=True)
class ModelRequest:
    case: str
    role: str
    text: str  # all that the model was shown


class Agents:
    """Answers each request with the next reply that was added for its case and role, or else with a default."""

    def __init__(self):
        self.requests = []
        self._replies = defaultdict(deque)
        self._file_numbers = itertools.count(1)

    def add_replies(self, case, role, *replies):
        """A reply may be a function, which is called when its request arrives."""
        self._replies[case, role].extend(replies)

    def has_request(self, case, role):
        return any((request.case, request.role) == (case, role) for request in self.requests)

    def get_reply(self, conversation):
        role = conversation.role
        # A documentation pass is shown a diff, which may contain the titles of other cases.
        case = "docs" if role == "documenter" else parse_case("\n".join(conversation.prompts))
        self.requests.append(ModelRequest(case, role, conversation.text))
        if replies := self._replies[case, role]:
            reply = replies.popleft()
            return reply() if callable(reply) else reply
        return self._build_default_reply(case, role)

    def _build_default_reply(self, case, role):
        match role:
            case "planner":
                return set_status("developing", f"The plan of {case}.")
            case "developer":
                content = f"change {next(self._file_numbers)}"
                return combine_replies(commit_file(f"src/{case}.txt", content, "Implement"), set_status("review"))
            case "reviewer":
                return set_status("testing", f"The review of {case}.")
            case "tester":
                return set_status("approved", f"The test report of {case}.")
        return reply_with_text(f"The answer of the {role}.")
