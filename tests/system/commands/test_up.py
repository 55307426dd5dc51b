"""`kit up PROJECT` with a Developer's token, which cannot list CI variables."""

import pytest

from kit_console.installation import connect_project_at_startup
from kit_core.errors import KitError


def connect_project(system, path, *, should_accept_variables=False):
    system.run_coroutine(
        connect_project_at_startup(system.installation, path, should_accept_variables=should_accept_variables)
    )


def list_connected_paths(system):
    return [row["path"] for row in system.execute_sql("SELECT path FROM projects")]


def test_project_without_ci_is_connected(system):
    system.gitlab.add_project("group/plain", {"README.md": "x"}, system.members)
    connect_project(system, "group/plain")
    assert "group/plain" in list_connected_paths(system)


def test_project_with_ci_is_connected_only_after_its_variables_are_accepted(system):
    project = system.gitlab.add_project("group/ci", {".gitlab-ci.yml": "a: {script: x}"}, system.members)
    with pytest.raises(KitError, match="kit connect group/ci"):
        connect_project(system, "group/ci")
    assert not project.labels
    assert "group/ci" not in list_connected_paths(system)

    connect_project(system, "group/ci", should_accept_variables=True)
    connect_project(system, "group/ci")  # a restart does not require the option again
    assert list_connected_paths(system).count("group/ci") == 1
