"""Validates a project's CI configuration: its YAML syntax, and the user's access to each `include: project:`."""

import yaml

from kit_simulator.gitlab.model import Project
from kit_simulator.gitlab.users import User


def list_errors(project: Project, user: User, sha: str) -> list[str]:
    """Return the errors of the configuration at `sha` for a pipeline that `user` starts."""
    entry = project.repository.get_entry(sha, project.options["ci_config_path"] or ".gitlab-ci.yml")
    if entry is None:
        return ["Please provide content of .gitlab-ci.yml"]
    try:
        *_, document = [None, *yaml.load_all(project.repository.read_blob(entry.sha), yaml.BaseLoader)]
    except yaml.YAMLError as error:
        return [str(error).partition("\n")[0]]
    if not isinstance(document, dict):
        return ["Invalid configuration format"]
    includes = document.get("include", [])
    paths = [
        include["project"]
        for include in (includes if isinstance(includes, list) else [includes])
        if isinstance(include, dict) and "project" in include
    ]
    return [
        f"Project `{path}` not found or access denied!"
        for path in paths
        if not (
            isinstance(included := project.instance.paths.get(path.lower()), Project) and included.can_read_code(user)
        )
    ]
