"""GitLab's REST and GraphQL endpoints. Importing a module registers its routes."""

from kit_simulator.gitlab.api import (
    accounts,
    ci,
    graphql,
    hooks,
    issuables,
    labels,
    merge_requests,
    notes,
    projects,
    repository,
)

__all__ = [
    "accounts",
    "ci",
    "graphql",
    "hooks",
    "issuables",
    "labels",
    "merge_requests",
    "notes",
    "projects",
    "repository",
]
