"""A stateful GitLab Community Edition over HTTP, with real git. See docs/reference/simulator.md."""

from kit_simulator.gitlab.app import LoggedRequest
from kit_simulator.gitlab.errors import Refusal
from kit_simulator.gitlab.faults import Fault
from kit_simulator.gitlab.model import Group, Hook, Issue, MergeRequest, Note, Pipeline, Project
from kit_simulator.gitlab.simulator import GitLab
from kit_simulator.gitlab.users import User
from kit_simulator.gitlab.webhooks import Delivery

__all__ = [
    "Delivery",
    "Fault",
    "GitLab",
    "Group",
    "Hook",
    "Issue",
    "LoggedRequest",
    "MergeRequest",
    "Note",
    "Pipeline",
    "Project",
    "Refusal",
    "User",
]
